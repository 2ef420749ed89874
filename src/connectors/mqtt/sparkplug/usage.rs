//! Adds metrics and values to the table within its limits. The config bounds its own points, so
//! they do not count.

use std::collections::BinaryHeap;

use super::device::{Device, MetricState};
use super::sample::SampleError;
use super::value::{SampleValue, get_catalog_type};

/// The table's memory for each of `max_metrics`, on average, with its name and any text.
pub(super) const BYTES_PER_METRIC: usize = 192;
/// The table's memory for a configured point, whose name is in the catalog.
pub(super) const BYTES_PER_POINT: usize = size_of::<MetricState>() + size_of::<u32>();
const METRIC_OVERHEAD_BYTES: usize = size_of::<(Box<str>, MetricState)>() + 32;
const DEVICE_OVERHEAD_BYTES: usize = size_of::<(String, Device)>() + 32;

#[derive(Clone, Default)]
pub(super) struct Usage {
    pub max_metrics: usize,
    metric_count: usize,
    last_alias: u32,
    /// Of the definitions.
    bytes: usize,
    /// Of the current values that are text.
    text_bytes: usize,
}

impl Usage {
    fn has_capacity(&self, bytes: usize) -> bool {
        self.bytes + bytes <= self.max_metrics * BYTES_PER_METRIC
    }

    fn reserve_bytes(&mut self, bytes: usize) -> Result<(), SampleError> {
        let max_metrics = self.max_metrics;
        if self.metric_count >= max_metrics || !self.has_capacity(bytes) {
            return Err(SampleError::TooManyMetrics { max_metrics });
        }
        self.bytes += bytes;
        Ok(())
    }

    pub(super) fn reserve_device(&mut self, name: &str) -> Result<(), SampleError> {
        self.reserve_bytes(DEVICE_OVERHEAD_BYTES + 2 * name.len())
    }

    pub(super) fn reserve_metric(
        &mut self,
        device: &Device,
        name: &str,
    ) -> Result<(), SampleError> {
        if (device.source.as_ref()).is_none_or(|it| it.find_point(name).is_none()) {
            self.reserve_bytes(METRIC_OVERHEAD_BYTES + name.len())?;
            self.metric_count += 1;
        }
        Ok(())
    }

    pub(super) fn add_metric(
        &mut self,
        device: &mut Device,
        name: &str,
    ) -> Result<usize, SampleError> {
        self.reserve_metric(device, name)?;
        let point = device.source.as_ref().and_then(|it| it.find_point(name));
        self.last_alias += 1;
        let metric = MetricState {
            alias: self.last_alias,
            datatype: point.and_then(|point| get_catalog_type(point.data_type)),
            current: None,
            position: None,
            is_shown_bad: false,
            is_shown_unsynchronized: false,
        };
        device.has_outdated_birth = true;
        Ok(device.metrics.add_metric(name, metric))
    }

    /// Adds the device's points. Until a sample has one of them, these are the writable
    /// ones, so a device that is only sent as aggregates does not list its raw points.
    pub(super) fn add_catalog_points(&mut self, device: &mut Device) {
        let Some(source) = device.source.clone() else {
            return;
        };
        let points = &source.descriptor.point_set.points;
        if device.has_all_points {
            device.metrics.reserve_metrics(points.len());
        }
        for point in points {
            if (device.has_all_points || point.write.is_some())
                && device.metrics.find_index(&point.name).is_none()
            {
                let _ = self.add_metric(device, &point.name);
            }
        }
    }

    /// Discards the device's longest text values over `max_kept_bytes`, up to a total of at least
    /// `min_bytes`. Returns whether it has discarded any.
    pub(super) fn discard_longest_texts(
        &mut self,
        device: &mut Device,
        min_bytes: usize,
        max_kept_bytes: usize,
    ) -> bool {
        let states = device.metrics.get_states().iter().enumerate();
        let mut texts = BinaryHeap::from_iter(states.filter_map(|(index, state)| {
            let bytes = state.current.as_ref()?.0.get_heap_bytes();
            (bytes > max_kept_bytes).then_some((bytes, index))
        }));
        let mut discarded_bytes = 0;
        while discarded_bytes < min_bytes
            && let Some((bytes, index)) = texts.pop()
        {
            device.metrics[index].current = None;
            discarded_bytes += bytes;
        }
        self.text_bytes = self.text_bytes.saturating_sub(discarded_bytes);
        discarded_bytes > 0
    }

    /// Text that does not fit is not kept, and the next birth has a null for it.
    pub(super) fn set_current(
        &mut self,
        metric: &mut MetricState,
        value: &SampleValue,
        time_ms: u64,
    ) {
        if let Some((old_value, _)) = metric.current.take() {
            self.text_bytes = self.text_bytes.saturating_sub(old_value.get_heap_bytes());
        }
        let bytes = value.get_heap_bytes();
        if bytes == 0 || self.has_capacity(self.text_bytes + bytes) {
            self.text_bytes += bytes;
            metric.current = Some((value.clone(), time_ms));
        }
    }
}
