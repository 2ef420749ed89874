//! Uplink bytes per event, with and without batching.

use crate::edges::{format_mqtt_output, start_listener_gateway};
use crate::payloads::PayloadKind;
use crate::publisher::{DEFAULT_WINDOW, Publisher};
use crate::report::Report;
use crate::report::Target::AtLeast;
use crate::sink::Sink;
use crate::support::reserve_port;

const EVENT_COUNT: u64 = 20_000;

fn measure_bytes_per_event(output_keys: &str) -> f64 {
    let uplink_port = reserve_port();
    let sink = Sink::listen(uplink_port);
    let (gateway, port) = start_listener_gateway(&format_mqtt_output(uplink_port, output_keys, ""));
    Publisher::connect(port, PayloadKind::Readings, 0).publish(0..EVENT_COUNT, DEFAULT_WINDOW);
    gateway.wait_for_value("/outputs/cloud/delivered", EVENT_COUNT);
    let decompressed = sink
        .take_unnumbered_payloads()
        .into_iter()
        .map(|batch| zstd::decode_all(&batch[..]).unwrap());
    let line_count = decompressed.flatten().filter(|byte| *byte == b'\n').count() as u64;
    match line_count {
        0 => sink.wait_for_all(EVENT_COUNT),
        _ => assert_eq!(line_count, EVENT_COUNT),
    }
    sink.received_bytes() as f64 / EVENT_COUNT as f64
}

pub(crate) fn measure_uplink_bytes(report: &mut Report) {
    let workload = "Uplink bytes per meter reading";
    let unbatched_bytes = measure_bytes_per_event("headers = false");
    let batched_bytes =
        measure_bytes_per_event("batch = { max_events = 100, compression = 'zstd' }");
    report.record_metric(
        workload,
        "one event per message",
        measure_bytes_per_event(""),
    );
    report.record_metric(
        workload,
        "one event per message, without headers",
        unbatched_bytes,
    );
    report.record_metric(workload, "100 events per message, zstd", batched_bytes);
    report.record_with_target(
        workload,
        "times fewer than without headers",
        unbatched_bytes / batched_bytes,
        AtLeast(5.0),
    );
}
