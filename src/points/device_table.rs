//! The [`PointTable`] of every driver.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::catalog::Catalog;
use super::config::DriverPoint;
use super::decimal::Decimal;
use super::device::Device;
use super::freshness::{PollActivity, ReadingState};
use super::observer::PollObserver;
use super::table::{LatestValue, PointTable, ValuesPage, ValuesQuery};
use super::value::Reading;
use crate::model::{DeviceStatus, Timestamp};

/// The enabled devices of one input. `P` is the driver's point type.
pub struct DeviceTable<P> {
    devices: Vec<Device<P>>,
    catalog: watch::Sender<Catalog>,
    activity: Mutex<Option<PollActivity>>,
}

impl<P> DeviceTable<P> {
    pub fn new(devices: Vec<Device<P>>, omitted_devices: Vec<String>) -> Self {
        let descriptors = devices.iter().map(|device| device.descriptor.clone());
        let catalog = watch::Sender::new(Catalog {
            devices: descriptors.collect(),
            omitted_devices,
        });
        Self {
            devices,
            catalog,
            activity: Mutex::new(None),
        }
    }

    pub(crate) fn record_activity(&self, activity: PollActivity) {
        *self.activity.lock() = Some(activity);
    }

    pub fn devices(&self) -> &[Device<P>] {
        &self.devices
    }
}

impl<P: DriverPoint> PointTable for DeviceTable<P> {
    fn watch_catalog(&self) -> watch::Receiver<Catalog> {
        self.catalog.subscribe()
    }

    fn get_reading(&self, device_name: &str, point_name: &str) -> Option<(Timestamp, Reading)> {
        let device = self
            .devices
            .iter()
            .find(|device| device.name() == device_name)?;
        let point_index = device.point_set().find_index(point_name)?;
        device.get_readings(&[point_index]).pop()?
    }

    fn get_reading_state(&self, device_index: usize, point_index: usize) -> ReadingState {
        let activity = *self.activity.lock();
        self.devices[device_index].get_reading_state(point_index, activity)
    }

    fn get_reading_states(
        &self,
        device_index: usize,
        point_indexes: &[usize],
    ) -> Vec<ReadingState> {
        let activity = *self.activity.lock();
        self.devices[device_index].get_reading_states(point_indexes, activity)
    }

    fn get_labels(&self, device_index: usize, point_index: usize) -> &[(i128, String)] {
        self.devices[device_index].map.points[point_index].labels()
    }

    fn set_observer(&self, device_index: usize, observer: Arc<dyn PollObserver>) {
        self.devices[device_index].set_observer(observer);
    }

    fn request_full_report(&self) {
        self.devices.iter().for_each(Device::request_full_report);
    }

    fn list_device_statuses(&self) -> Vec<(String, DeviceStatus)> {
        let devices = self.devices.iter();
        devices
            .map(|device| (device.name().to_owned(), device.get_status()))
            .collect()
    }

    fn query_values(&self, query: &ValuesQuery<'_>) -> ValuesPage {
        let (mut total, mut points) = (0, Vec::new());
        let search = query.search.to_lowercase();
        let is_match = |name: &str| search.is_empty() || name.to_lowercase().contains(&search);
        let is_selected =
            |device: &&Device<P>| query.device.is_none_or(|name| name == device.name());
        for device in self.devices.iter().filter(is_selected) {
            let descriptors = &device.point_set().points;
            let matches: Vec<usize> = (0..descriptors.len())
                .filter(|index| is_match(&descriptors[*index].name))
                .collect();
            let [start, end] = [query.offset, query.offset.saturating_add(query.limit)]
                .map(|position| position.saturating_sub(total).min(matches.len()));
            let page = &matches[start..end];
            let readings = page.iter().zip(device.get_readings(page));
            points.extend(readings.map(|(index, reading)| describe_point(device, *index, reading)));
            total += matches.len();
        }
        ValuesPage { total, points }
    }
}

fn describe_point<P: DriverPoint>(
    device: &Device<P>,
    point_index: usize,
    latest: Option<(Timestamp, Reading)>,
) -> LatestValue {
    let descriptor = &device.point_set().points[point_index];
    let point = &device.map.points[point_index];
    let limits = descriptor
        .write
        .as_ref()
        .map_or_default(|write| write.limits);
    let (time, reading) = latest.unzip();
    LatestValue {
        device: device.name().to_owned(),
        name: descriptor.name.to_string(),
        address: point.describe_address(),
        type_name: point.get_type_name(),
        value: reading
            .as_ref()
            .and_then(|reading| Some(reading.as_ref().ok()?.to_json())),
        bad: reading.and_then(|reading| Some(reading.err()?.to_string())),
        time: time.map(|time| time.to_rfc3339()),
        units: descriptor.units.as_deref().map(str::to_owned),
        writable: descriptor.write.is_some(),
        min: limits.min.map(Decimal::to_f64),
        max: limits.max.map(Decimal::to_f64),
    }
}
