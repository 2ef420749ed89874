//! A full queue, a full, read-only or failing disk, a damaged store, and a second process.

use std::fs;

use super::{Fixture, assert_recovered_through_sled};
use crate::support::{Disk, Gateway, Process, wait_until};

const QUEUED: &str = "/outputs/cloud/queued";

#[test]
fn a_full_queue_applies_backpressure_and_loses_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let mut gateway_context = Fixture::start(directory.path(), r#"max_size = "64KiB""#);
    let load = gateway_context.start_load(1500);
    gateway_context
        .gateway
        .wait_for_alarm("outputs.cloud", "queue_full", true);
    assert!(
        gateway_context
            .gateway
            .get_counter("/outputs/cloud/queue_bytes")
            < 66 << 10
    );
    assert!(!load.0.is_finished());

    gateway_context.link.restore();
    assert_eq!(gateway_context.finish_load(load), 0..1500);
    assert_eq!(gateway_context.count_missing_events(), 0);
    assert_eq!(
        gateway_context
            .gateway
            .get_counter("/outputs/cloud/dropped"),
        0
    );
}

#[test]
fn drop_oldest_keeps_the_newest_and_reports_the_dropped_count_in_a_gap() {
    let directory = tempfile::tempdir().unwrap();
    let queue = r#"max_size = "64KiB", when_full = "drop-oldest""#;
    let mut gateway_context = Fixture::start(directory.path(), queue);
    gateway_context.publish(1500);
    gateway_context
        .gateway
        .wait_for_status("/outputs/cloud/queue_bytes", |bytes| {
            (32 << 10..=64 << 10).contains(&bytes.as_u64().unwrap())
        });
    let dropped = 1500 - gateway_context.gateway.get_counter(QUEUED);
    gateway_context.link.restore();
    gateway_context.gateway.wait_for_value(QUEUED, 0);

    assert_eq!(gateway_context.count_missing_events(), dropped);
    assert_eq!(
        gateway_context.tracker.lock_deliveries().arrived.first(),
        Some(&dropped)
    );
    gateway_context
        .gateway
        .wait_for_value("/outputs/cloud/dropped", dropped);
    wait_until("the gap", || {
        gateway_context.tracker.sum_gap_counts("overwritten") == dropped
    });
}

#[test]
fn a_queue_stops_at_the_disks_headroom_and_can_still_drain() {
    let Some(disk) = Disk::new(16) else { return };
    let mut gateway_context = Fixture::start(&disk.path().join("data"), r#"max_size = "1GiB""#);
    let load = gateway_context.start_load(30_000);
    gateway_context
        .gateway
        .wait_for_alarm("store", "disk_full", true);
    gateway_context.link.restore();
    assert_eq!(gateway_context.finish_load(load), 0..30_000);
    assert_eq!(gateway_context.count_missing_events(), 0);
    assert!(!gateway_context.gateway.read_log().contains("cannot write"));
}

#[test]
fn the_gateway_starts_drains_and_recovers_on_a_full_disk() {
    let Some(disk) = Disk::new(32) else { return };
    let mut gateway_context = Fixture::start(&disk.path().join("data"), "");
    gateway_context.publish(1500);
    let load = gateway_context.start_load(5000);
    let filler = disk.fill();
    gateway_context.gateway.kill();
    let last = gateway_context.finish_load(load).end - 1;
    let _rest = disk.fill();

    gateway_context.gateway.launch();
    gateway_context
        .gateway
        .wait_for_alarm("store", "disk_full", true);
    gateway_context.link.restore();
    assert_eq!(gateway_context.tracker.count_missing_up_to(last), 0);
    drop(filler);
    assert_eq!(gateway_context.count_missing_events(), 0);
    gateway_context
        .gateway
        .wait_for_alarm("store", "store_failing", false);
    assert_eq!(
        gateway_context
            .gateway
            .get_counter("/outputs/cloud/dropped"),
        0
    );
}

#[test]
fn write_errors_stop_acknowledgements_but_not_draining() {
    let Some(disk) = Disk::new(64) else { return };
    let mut gateway_context = Fixture::start(&disk.path().join("data"), "");
    gateway_context.publish(500);
    wait_until("the disk to reject writes", || disk.set_immutable(true));
    let load = gateway_context.start_load(10);
    assert!(gateway_context.finish_load(load).is_empty());
    gateway_context
        .gateway
        .wait_for_alarm("store", "store_failing", true);
    gateway_context.link.restore();
    assert_eq!(gateway_context.tracker.count_missing_up_to(499), 0);

    assert!(disk.set_immutable(false));
    gateway_context
        .gateway
        .wait_for_alarm("store", "store_failing", false);
    assert_eq!(gateway_context.count_missing_events(), 0);
    assert_eq!(gateway_context.tracker.lock_deliveries().duplicates, 0);
}

#[test]
fn the_gateway_starts_and_drains_on_a_read_only_disk_after_a_crash() {
    let Some(disk) = Disk::new(64) else { return };
    let mut gateway_context = Fixture::start(&disk.path().join("data"), "");
    gateway_context.publish(1500);
    gateway_context.gateway.kill();
    disk.remount("ro");
    gateway_context.link.restore();
    gateway_context.gateway.launch();
    assert_eq!(gateway_context.tracker.count_missing_up_to(1499), 0);
    assert_recovered_through_sled(&gateway_context.gateway);
    gateway_context
        .gateway
        .wait_for_alarm("store", "store_failing", true);

    disk.remount("rw");
    assert_eq!(gateway_context.count_missing_events(), 0);
}

#[test]
fn a_failed_sync_is_never_acknowledged() {
    let Some(backing_disk) = Disk::new(64) else {
        return;
    };
    let disk = Disk::new_in(&backing_disk.path(), 256);
    let mut gateway_context = Fixture::start(&disk.path().join("data"), "");
    gateway_context.publish(500);
    let filler = backing_disk.fill();
    let load = gateway_context.start_load(100_000);
    assert!(gateway_context.finish_load(load).count() < 100_000);
    gateway_context
        .gateway
        .wait_for_alarm("store", "store_failing", true);

    disk.cut_power();
    gateway_context.gateway.kill();
    drop(filler);
    disk.power_on();
    gateway_context.gateway.launch();
    assert_eq!(gateway_context.count_missing_events(), 0);
}

#[test]
fn a_damaged_store_starts_keeps_the_rest_and_reports_the_loss() {
    let directory = tempfile::tempdir().unwrap();
    let mut gateway_context = Fixture::start(directory.path(), "");
    gateway_context.publish(1500);
    gateway_context.gateway.stop();
    let mut segments = fs::read_dir(directory.path().join("store/queues/cloud")).unwrap();
    let segment_path = segments.next().unwrap().unwrap().path();
    let mut bytes = fs::read(&segment_path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(segment_path, bytes).unwrap();

    gateway_context.gateway.launch();
    let missing = gateway_context.count_missing_events();
    assert!((1..500).contains(&missing), "{missing}");
    gateway_context
        .gateway
        .wait_for_value("/outputs/cloud/dropped", missing);
    gateway_context
        .gateway
        .wait_for_alarm("store", "store_damaged", true);
    wait_until("the gap", || {
        gateway_context.tracker.sum_gap_counts("damaged") == missing
    });
}

#[test]
fn a_wal_with_a_damaged_sled_header_is_salvaged_without_loss() {
    let directory = tempfile::tempdir().unwrap();
    let mut gateway_context = Fixture::start(directory.path(), "");
    gateway_context.publish(100);
    gateway_context.gateway.kill();
    let entries = fs::read_dir(directory.path().join("store")).unwrap();
    let mut log_paths = entries.map(|entry| entry.unwrap().path().join("db"));
    let log_path = log_paths.find(|path| path.exists()).unwrap();
    let mut bytes = fs::read(&log_path).unwrap();
    bytes[0] ^= 1;
    fs::write(log_path, bytes).unwrap();

    gateway_context.gateway.launch();
    assert_eq!(gateway_context.count_missing_events(), 0);
    let log = gateway_context.gateway.read_log();
    assert!(
        log.contains("recovered a WAL generation by salvage"),
        "{log}"
    );
    assert!(
        log.contains("invalid sled segment header at offset 0"),
        "{log}"
    );
}

#[test]
fn a_second_gateway_on_the_same_directory_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let mut gateway_context = Fixture::start(directory.path(), "");
    gateway_context.publish(10);
    let second = Gateway::prepare(&format!("[gateway]\ndata_dir = {:?}", directory.path()));
    let log = second.directory().join("gateway.log");
    let mut process = Process::spawn(&mut second.build_command(&["run"]), &log);
    assert!(!process.wait().success());
    assert!(process.read_log().contains("in use by another tagferry"));
    assert_eq!(gateway_context.count_missing_events(), 0);
}
