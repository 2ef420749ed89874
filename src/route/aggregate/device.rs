//! The open window of one device in one route, and the event that reports it.

use std::collections::HashSet;
use std::io::Write;

use bytestring::ByteString;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::aggregator::Usage;
use super::sample::{Sample, SampleTime};
use super::series::{ALLOCATION_OVERHEAD_BYTES, Series};
use super::settings::{AggregateSettings, Function};
use super::window::{CloseReason, Window};
use crate::model::{DeliveryMetadata, Event, Timestamp, UNSYNCHRONIZED_MARKER, WindowOrigin};
use crate::points::{JsonReading, Readings, list_path_prefixes};

/// A series without samples is reported as bad for this long, and for at least one window.
const MAX_REPORTED_IDLE_MS: u32 = 3_600_000;
/// A counter without samples is kept for this long, so that its next delta covers the gap.
const MAX_COUNTER_IDLE_MS: u32 = 30 * 24 * 3_600_000;
/// An entry's hash, and its slot in the hash table.
const MAP_ENTRY_BYTES: usize = 24;

/// The store writes this to disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Device {
    pub route: Box<str>,
    /// Separated by NUL, which no name or topic contains: the input, the subject, the topic, its
    /// dotless form, and the device's name. Each of the last three may be empty.
    labels: Box<str>,
    /// Samples with a lower sequence number are already included.
    pub next_seq: u64,
    pub window: Window,
    series: IndexMap<Box<str>, Series>,
}

/// An event for [`crate::route::Router::route_event`].
#[derive(Debug, Clone)]
pub(crate) struct ClosedWindow {
    pub input: String,
    pub event: Event,
    pub has_samples: bool,
    pub has_acknowledged_samples: bool,
}

impl Device {
    pub(super) fn new(sample: &Sample, name: &str, length_ms: i64) -> Self {
        let origin = &sample.origin;
        let labels = [
            &sample.input,
            &sample.subject,
            &origin.topic,
            origin.dotless_topic.as_deref().unwrap_or_default(),
            name,
        ];
        Self {
            route: Box::from(&*origin.route),
            labels: labels.map(|it| it.replace('\0', "_")).join("\0").into(),
            next_seq: 0,
            window: Window::new(sample.time, length_ms),
            series: IndexMap::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    /// Without its series.
    pub(super) fn get_own_bytes(&self) -> usize {
        size_of::<(Box<str>, Self)>()
            + MAP_ENTRY_BYTES
            + 2 * (self.route.len() + self.labels.len())
            + 6 * ALLOCATION_OVERHEAD_BYTES
    }

    pub(super) fn get_usage(&self, settings: &AggregateSettings) -> Usage {
        let series_bytes = self.series.iter().map(|(point, series)| {
            get_series_bytes(point, settings.get_functions(point), series.is_text)
        });
        Usage {
            series_count: self.series.len(),
            bytes: self.get_own_bytes() + series_bytes.sum::<usize>(),
        }
    }

    /// Adds `readings` to the open window. `reserve` gets the usage of each new series, and
    /// returns whether it is within the limit. Returns the number of refused readings.
    pub(super) fn add_readings(
        &mut self,
        readings: &Readings<'_>,
        settings: &AggregateSettings,
        time: SampleTime,
        mut reserve: impl FnMut(Usage) -> bool,
    ) -> u64 {
        let (mut next_index, mut refused_count) = (0, 0);
        let old_count = self.series.len();
        let is_selected = |name: &str| settings.selects_field(name);
        let result = readings.visit_selected_fields(is_selected, |point, mut reading| {
            let functions = settings.get_functions(point);
            if functions.is_empty() {
                return;
            }
            let is_text = matches!(reading, JsonReading::Text(_));
            // A device usually sends its points in the same order, which spares the hashing.
            let index = match self.series.get_index(next_index) {
                Some((name, _)) if **name == *point => Some(next_index),
                _ => self.series.get_index_of(point),
            };
            let index = index.or_else(|| {
                let bytes = get_series_bytes(point, functions, false);
                let series_count = 1;
                reserve(Usage {
                    series_count,
                    bytes,
                })
                .then(|| {
                    if self.series.capacity() == 0 {
                        self.series.reserve_exact(1);
                    }
                    self.series.insert_full(point.into(), Series::default()).0
                })
            });
            let Some(index) = index else {
                return refused_count += 1;
            };
            if is_text && !self.series[index].is_text {
                let bytes = Series::get_heap_bytes(functions, true)
                    - Series::get_heap_bytes(functions, false);
                let series_count = 0;
                if !reserve(Usage {
                    series_count,
                    bytes,
                }) {
                    (reading, refused_count) =
                        (JsonReading::Bad("series_limit"), refused_count + 1);
                }
            }
            self.series[index].add_reading(reading, functions, time);
            next_index = index + 1;
        });
        // The route has checked the payload, but possibly with earlier settings.
        refused_count += u64::from(result.is_err());
        // Shrinking after each single new series would take quadratic time.
        if self.series.len() > old_count + old_count / 8 {
            self.series.shrink_to_fit();
        }
        refused_count
    }

    /// Replaces the open window by the one that contains `time`. Returns `None` if it has nothing
    /// to report.
    pub(super) fn close_window(
        &mut self,
        reason: CloseReason,
        settings: &AggregateSettings,
        time: Timestamp,
    ) -> Option<ClosedWindow> {
        let closed = (reason == CloseReason::Ended || self.window.has_samples)
            .then(|| self.create_closed_window(settings))
            .flatten();
        let length_ms = self.window.length_ms as u32;
        self.series.retain(|point, series| {
            series.reset(length_ms);
            let max_idle_ms = match series.has_counter() {
                true => MAX_COUNTER_IDLE_MS,
                false => MAX_REPORTED_IDLE_MS,
            };
            series.idle_ms < max_idle_ms && !settings.get_functions(point).is_empty()
        });
        self.series.shrink_to_fit();
        self.window = Window::new(time, settings.get_window_ms());
        closed
    }

    fn create_closed_window(&self, settings: &AggregateSettings) -> Option<ClosedWindow> {
        let [input, subject, topic, dotless_topic, name] =
            <[&str; 5]>::try_from(Vec::from_iter(self.labels.split('\0'))).ok()?;
        let origin = WindowOrigin {
            route: ByteString::from(&*self.route),
            topic: topic.into(),
            dotless_topic: (!dotless_topic.is_empty()).then(|| dotless_topic.into()),
        };
        let payload = self.encode_results(if name.is_empty() { topic } else { name }, settings)?;
        Some(ClosedWindow {
            input: input.to_owned(),
            event: Event {
                meta: DeliveryMetadata::Window(Box::new(origin)),
                timestamp: Some(self.window.end),
                ..Event::new(subject, payload)
            },
            has_samples: self.window.has_samples,
            has_acknowledged_samples: self.window.has_acknowledged_samples,
        })
    }

    /// The series with the reason why `point`, whose own is `series`, has no sample in the window.
    fn find_bad_parent(&self, point: &str, series: &Series) -> Option<&Series> {
        if series.has_sample() {
            return None;
        }
        let mut parents = list_path_prefixes(point).filter_map(|path| self.series.get(path));
        parents.find(|parent| parent.has_sample() && !parent.has_good_sample())
    }

    /// Encodes `{"device", "time", "values", "bad"}`.
    fn encode_results(&self, name: &str, settings: &AggregateSettings) -> Option<Vec<u8>> {
        let (mut values, mut bad) = (Vec::new(), Vec::new());
        let is_reported = |(_, series): &(_, &Series)| series.idle_ms < MAX_REPORTED_IDLE_MS;
        let reported_series = self.series.iter().filter(is_reported);
        let parents: HashSet<_> = (reported_series.clone())
            .flat_map(|(point, _)| list_path_prefixes(point).skip(1))
            .collect();
        for (point, series) in reported_series {
            // A bad list or object has a series of its own, but is reported through its values.
            if !series.has_good_sample() && parents.contains(&**point) {
                continue;
            }
            let quoted_point = Json::from(&**point).to_string();
            let key_start = &quoted_point[..quoted_point.len() - 1];
            // Functions that are meant for all points do not make every text field a bad number.
            let omits_numeric_functions =
                series.is_text && !series.has_numbers() && !settings.points.contains_key(&**point);
            let result_series = self.find_bad_parent(point, series).unwrap_or(series);
            for function in settings.get_functions(point) {
                if omits_numeric_functions && !function.accepts_text() {
                    continue;
                }
                let (start, suffix) = (values.len(), function.name());
                for part in [key_start, "_", suffix, "\":"] {
                    values.extend_from_slice(part.as_bytes());
                }
                match result_series.write_result(*function, &mut values) {
                    Ok(()) => values.push(b','),
                    Err(reason) => {
                        bad.extend(values.drain(start..));
                        let _ = write!(bad, r#""{reason}","#);
                    }
                }
            }
        }
        // Removes the last comma of each list.
        values.pop().or(bad.pop())?;
        let end = self.window.end;
        let marker = match end.is_synchronized() {
            true => "",
            false => UNSYNCHRONIZED_MARKER,
        };
        let (name, time) = (Json::from(name), end.to_rfc3339());
        let start = format!(r#"{{"device":{name},"time":"{time}"{marker},"values":{{"#);
        Some([start.as_bytes(), &values, br#"},"bad":{"#, &bad, b"}}"].concat())
    }
}

fn get_series_bytes(point: &str, functions: &[Function], is_text: bool) -> usize {
    size_of::<(Box<str>, Series)>()
        + MAP_ENTRY_BYTES
        + point.len()
        + ALLOCATION_OVERHEAD_BYTES
        + Series::get_heap_bytes(functions, is_text)
}
