//! Tests that memory stays within the budget, and that a config which cannot is refused.

mod clients;
mod configs;
mod generated;
mod heap_peak;
mod mixed_sizes;
mod record_permits;
mod requests;
mod webhooks;

use std::sync::LazyLock;

use self::heap_peak::{read_heap_peak_kib, track_heap_peak};
use crate::support::{Gateway, Mosquitto, MqttClient, Proxy, reserve_port};

const OUTPUT_COUNT: usize = 6;
const MESSAGE_COUNT: u64 = 8;
/// Idle RSS of the release binary with these connectors. A debug build uses far more.
const IDLE_RSS_KIB: u64 = 12 << 10;
/// The release binary's program pages and initial heap: while it forwards, and while it loads a
/// config.
const FORWARDING_PROGRAM_KIB: u64 = 11 << 10;
const LOADING_PROGRAM_KIB: u64 = 15 << 10;
/// The part of a default budget that only requests and config changes use.
const API_KIB: u64 = 6 << 10;

/// Most of it is the debug binary's relocations.
static INITIAL_HEAP_KIB: LazyLock<u64> =
    LazyLock::new(|| Gateway::start("").process().read_status_field("RssAnon"));

/// The peak RSS of the binary in `TAGFERRY_COMMAND`, which must be a release build. For the debug
/// build, it is the growth of the heap and `program_kib`.
fn measure_peak_kib(gateway: &Gateway, program_kib: u64) -> u64 {
    match std::env::var_os("TAGFERRY_COMMAND") {
        Some(_) => gateway.process().read_status_field("VmHWM"),
        None => (read_heap_peak_kib(gateway) + program_kib).saturating_sub(*INITIAL_HEAP_KIB),
    }
}

#[track_caller]
fn assert_within_budget(gateway: &Gateway, program_kib: u64) {
    let peak_kib = measure_peak_kib(gateway, program_kib);
    let budget_kib = gateway.get_counter("/gateway/memory_limit_bytes") >> 10;
    println!("peak: {peak_kib} of {budget_kib} KiB");
    assert!(peak_kib <= budget_kib, "{peak_kib} of {budget_kib} KiB");
}

/// A listener `local` with the given extra keys, and an output `cloud` that cannot connect.
fn format_connectors(port: u16, listener_keys: &str) -> String {
    format!(
        "inputs.local = {{ type = 'mqtt-listener', listen = '127.0.0.1:{port}', {listener_keys} }}\n\
         outputs.cloud = {{ type = 'mqtt', url = 'mqtt://127.0.0.1:{}' }}\n",
        reserve_port()
    )
}

/// Replaces `old` with `new` in the config, through the API.
#[track_caller]
fn change_config(gateway: &Gateway, old: &str, new: &str) {
    let text = std::fs::read_to_string(gateway.config_path()).unwrap();
    assert!(text.contains(old));
    let response = gateway.call_api("PUT", "/api/v1/config", &text.replace(old, new));
    assert_eq!(response.status, 200, "{}", response.body);
}

/// `byte_mask` selects the random bits of each payload byte.
fn stall_outputs_on_large_messages(byte_mask: u8) {
    let (broker, port) = (Mosquitto::start(), reserve_port());
    let proxy = Proxy::start(broker.port);
    let format_output = |n| {
        format!(
            "outputs.o{n} = {{ type = 'mqtt', url = 'mqtt://127.0.0.1:{}', reconnect_delay = '50ms' }}\n\
             routes.r{n} = {{ from = ['local'], to = ['o{n}'] }}\n",
            proxy.port
        )
    };
    let gateway = Gateway::start_connected(&format!(
        "gateway.max_message = '4MiB'\n\
         inputs.local = {{ type = 'mqtt-listener', listen = '127.0.0.1:{port}' }}\n{}",
        String::from_iter((0..OUTPUT_COUNT).map(format_output))
    ));
    let process = gateway.process();
    track_heap_peak(&gateway);
    let idle_heap_kib = process.read_status_field("RssAnon");
    proxy.discard_responses();
    let mut random_payload = vec![0; 4 << 20];
    fastrand::Rng::with_seed(1).fill(&mut random_payload);
    random_payload
        .iter_mut()
        .for_each(|byte| *byte &= byte_mask);
    let payloads = (0..MESSAGE_COUNT).map(|_| random_payload.clone());
    let acknowledged_count = MqttClient::connect(port).publish_all("large", payloads);
    assert_eq!(acknowledged_count, MESSAGE_COUNT);
    proxy.restore();
    proxy.reset_connections();
    for n in 0..OUTPUT_COUNT {
        gateway.wait_for_value(&format!("/outputs/o{n}/delivered"), MESSAGE_COUNT);
    }

    let peak_heap_kib = read_heap_peak_kib(&gateway);
    let peak_kib = match std::env::var_os("TAGFERRY_COMMAND") {
        Some(_) => process.read_status_field("VmHWM"),
        None => IDLE_RSS_KIB + peak_heap_kib - idle_heap_kib,
    };
    let budget_kib = (gateway.get_counter("/gateway/memory_limit_bytes") >> 10) - API_KIB;
    println!("peak: {peak_kib} of {budget_kib} KiB");
    assert!(peak_kib <= budget_kib, "{peak_kib} of {budget_kib} KiB");
}

#[test]
fn outputs_that_all_stall_on_large_messages_stay_within_the_budget() {
    stall_outputs_on_large_messages(0xff);
}

#[test]
fn outputs_that_all_decompress_large_messages_stay_within_the_budget() {
    stall_outputs_on_large_messages(0x3f);
}
