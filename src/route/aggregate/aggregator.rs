//! The open windows of all routes, within one limit.

use std::io;

use bytes::Bytes;
use indexmap::IndexMap;

use super::device::{ClosedWindow, Device};
use super::sample::Sample;
use super::settings::AggregateSettings;
use super::window::{CloseReason, shift_timestamp};
use crate::model::{Message, Timestamp};
use crate::points::Readings;

/// The memory for each series of the limit. A device, a counter or a text takes more than a series.
pub(crate) const BYTES_PER_SERIES: usize = 384;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Usage {
    pub series_count: usize,
    pub bytes: usize,
}

#[derive(Default)]
struct RouteWindows {
    /// By input, topic and name.
    devices: IndexMap<Box<str>, Device>,
    usage: Usage,
}

/// The outcome of an operation on one device. To be durable, `state` must be committed together
/// with the results of routing `closed`.
#[derive(Default)]
pub(crate) struct Step {
    pub closed: Option<ClosedWindow>,
    /// For [`Aggregator::restore_state`].
    pub state: Option<Message>,
    /// The readings of new series that were over the limit.
    pub refused_count: u64,
}

#[derive(Default)]
pub(crate) struct Aggregator {
    routes: IndexMap<String, RouteWindows>,
    max_series: usize,
}

impl Aggregator {
    /// Series that exist already are kept.
    pub(crate) fn set_max_series(&mut self, max_series: usize) {
        self.max_series = max_series;
    }

    /// The routes that have windows.
    pub(crate) fn list_routes(&self) -> Vec<String> {
        self.routes.keys().cloned().collect()
    }

    pub(crate) fn count_devices(&self, route: &str) -> usize {
        self.routes.get(route).map_or(0, |it| it.devices.len())
    }

    pub(crate) fn count_series(&self, route: &str) -> usize {
        self.routes.get(route).map_or(0, |it| it.usage.series_count)
    }

    pub(crate) fn get_memory_bytes(&self) -> usize {
        self.get_total_usage().bytes
    }

    fn get_total_usage(&self) -> Usage {
        let usages = self.routes.values().map(|route| route.usage);
        usages.fold(Usage::default(), Usage::add_usage)
    }

    /// `seq` must increase from one sample to the next. A sample that a restored state includes
    /// is ignored.
    pub(crate) fn add_sample(
        &mut self,
        seq: u64,
        sample: &Sample,
        settings: &AggregateSettings,
    ) -> Step {
        let Some(readings) = Readings::parse(&sample.payload) else {
            return Step::default();
        };
        let name = readings.get_device().unwrap_or_default();
        let key = [&sample.input, &sample.origin.topic, name].join("\0");
        let (mut total, max_series) = (self.get_total_usage(), self.max_series);
        let route = self.get_or_create_route(&sample.origin.route);
        let length_ms = settings.get_window_ms();
        // A new device is charged together with its first series.
        let mut uncharged_bytes = 0;
        let index = route.devices.get_index_of(&*key).unwrap_or_else(|| {
            let device = Device::new(sample, name, length_ms);
            uncharged_bytes = device.get_own_bytes();
            route.devices.insert_full(key.into(), device).0
        });
        let device = &mut route.devices[index];
        if seq < device.next_seq {
            return Step::default();
        }
        device.next_seq = seq + 1;
        device.window.set_length(length_ms, sample.stored_at);
        let closed = device
            .window
            .find_close_reason(sample.time, sample.stored_at)
            .filter(|_| uncharged_bytes == 0)
            .and_then(|reason| device.close_window(reason, settings, sample.time));
        device.window.has_samples = true;
        device.window.has_acknowledged_samples |= sample.is_acknowledged;
        let refused_count =
            device.add_readings(&readings, settings, sample.get_time(), |mut usage| {
                usage.bytes += uncharged_bytes;
                let new_total = total.add_usage(usage);
                let is_within_limit = usage.bytes == 0
                    || (new_total.series_count <= max_series
                        && new_total.bytes <= max_series.saturating_mul(BYTES_PER_SERIES));
                if is_within_limit {
                    (total, route.usage) = (new_total, route.usage.add_usage(usage));
                    uncharged_bytes = 0;
                }
                is_within_limit
            });
        let state = closed.is_some().then(|| route.encode_state(index));
        if uncharged_bytes > 0 {
            route.devices.pop();
        }
        Step {
            closed,
            state,
            refused_count,
        }
    }

    /// The earliest wall-clock time at which a window of `route` must close, if the clock reads
    /// `now`.
    pub(crate) fn find_deadline_ms(
        &mut self,
        route: &str,
        settings: &AggregateSettings,
        now: Timestamp,
    ) -> Option<i64> {
        let devices = self.routes.get_mut(route)?.devices.values_mut();
        let deadlines = devices.map(|Device { window, .. }| {
            window.set_length(settings.get_window_ms(), now);
            match window.find_close_reason(now, now) {
                Some(CloseReason::Interrupted) => now.wall_ms,
                Some(CloseReason::Ended) | None => window.end.wall_ms + window.get_grace_ms(),
            }
        });
        deadlines.min()
    }

    /// Closes the window of one device if it is due. Every sample that was stored before `cutoff`
    /// must have been added, and none that was stored after `now`.
    pub(crate) fn close_if_due(
        &mut self,
        (route, device_index): (&str, usize),
        settings: &AggregateSettings,
        (cutoff, now): (Timestamp, Timestamp),
    ) -> Step {
        let route = &mut self.routes[route];
        let device = &mut route.devices[device_index];
        // The clock may have been stepped back between the two readings.
        let cutoff = if now.wall_ms < cutoff.wall_ms {
            now
        } else {
            cutoff
        };
        let time = shift_timestamp(cutoff, -device.window.get_grace_ms());
        let closed = match device.window.find_close_reason(time, now) {
            Some(reason @ CloseReason::Ended) => device.close_window(reason, settings, time),
            Some(reason @ CloseReason::Interrupted) => device.close_window(reason, settings, now),
            None => None,
        };
        Step {
            state: closed.is_some().then(|| route.encode_state(device_index)),
            closed,
            refused_count: 0,
        }
    }

    /// Closes the window of one device before its end. One without samples is not reported.
    pub(crate) fn close_early(
        &mut self,
        (route, device_index): (&str, usize),
        settings: &AggregateSettings,
        now: Timestamp,
    ) -> Step {
        let route = &mut self.routes[route];
        let device = &mut route.devices[device_index];
        Step {
            closed: device.close_window(CloseReason::Interrupted, settings, now),
            state: Some(route.encode_state(device_index)),
            refused_count: 0,
        }
    }

    /// Frees the devices of `route` that have no series left, which changes device indexes. Every
    /// stored sample must have been added, or those of a freed device would count again.
    pub(crate) fn remove_idle_devices(&mut self, route: &str, settings: &AggregateSettings) {
        if let Some(route) = self.routes.get_mut(route) {
            route.devices.retain(|_, device| !device.is_empty());
            route.devices.shrink_to_fit();
        }
        self.update_usage(route, settings);
    }

    pub(crate) fn update_usage(&mut self, route: &str, settings: &AggregateSettings) {
        if let Some(route) = self.routes.get_mut(route) {
            let usages = route.devices.values().map(|it| it.get_usage(settings));
            route.usage = usages.fold(Usage::default(), Usage::add_usage);
        }
    }

    pub(crate) fn remove_route(&mut self, route: &str) {
        self.routes.shift_remove(route);
    }

    /// The state of every device.
    pub(crate) fn encode_states(&self) -> impl Iterator<Item = Message> {
        let routes = self.routes.values();
        routes.flat_map(|route| (0..route.devices.len()).map(|index| route.encode_state(index)))
    }

    /// Replaces the state of one device. `end_seq` is the sequence number of the next new sample,
    /// which damage to the store can lower. Call `update_usage` after the last state.
    pub(crate) fn restore_state(&mut self, state: &Message, end_seq: u64) -> io::Result<()> {
        let mut device: Device = postcard::from_bytes(&state.payload).map_err(io::Error::other)?;
        device.next_seq = device.next_seq.min(end_seq);
        let route = self.get_or_create_route(&device.route);
        route.devices.insert(Box::from(&*state.topic), device);
        Ok(())
    }

    fn get_or_create_route(&mut self, name: &str) -> &mut RouteWindows {
        let index = self.routes.get_index_of(name).unwrap_or_else(|| {
            let route = RouteWindows::default();
            self.routes.insert_full(name.to_owned(), route).0
        });
        &mut self.routes[index]
    }
}

impl RouteWindows {
    fn encode_state(&self, device_index: usize) -> Message {
        let payload = postcard::to_vec(&self.devices[device_index])
            .expect("a device has only fields that postcard supports");
        Message::new(&*self.devices.keys()[device_index], Bytes::from(payload))
    }
}

impl Usage {
    fn add_usage(self, other: Self) -> Self {
        Self {
            series_count: self.series_count + other.series_count,
            bytes: self.bytes + other.bytes,
        }
    }
}
