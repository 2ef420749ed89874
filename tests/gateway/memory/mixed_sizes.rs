//! Outputs that hold small and large messages at the same time.

use super::heap_peak::track_heap_peak;
use super::{API_KIB, FORWARDING_PROGRAM_KIB, measure_peak_kib};
use crate::support::{Gateway, Mosquitto, MqttClient, Proxy, reserve_port};

const OUTPUT_COUNT: usize = 20;
const PAYLOAD_SIZES: [usize; 4] = [120_000, 120_000, 120_000, 1 << 20];

#[test]
fn outputs_that_stall_on_mixed_message_sizes_stay_within_the_budget() {
    let (broker, port) = (Mosquitto::start(), reserve_port());
    let proxy = Proxy::start(broker.port);
    let format_output = |n| {
        format!(
            "outputs.o{n} = {{ type = 'mqtt', url = 'mqtt://127.0.0.1:{}', reconnect_delay = '50ms' }}\n\
             routes.r{n} = {{ from = ['local'], match = 'site/{n}', to = ['o{n}'] }}\n",
            proxy.port
        )
    };
    let gateway = Gateway::start_connected(&format!(
        "inputs.local = {{ type = 'mqtt-listener', listen = '127.0.0.1:{port}' }}\n{}",
        String::from_iter((0..OUTPUT_COUNT).map(format_output))
    ));
    track_heap_peak(&gateway);
    let mut rng = fastrand::Rng::with_seed(1);
    // Compressible, so that each output has a decompressor and its own copy of a message.
    let payloads = PAYLOAD_SIZES.map(|size| Vec::from_iter((0..size).map(|_| rng.u8(..64))));
    let mut device = MqttClient::connect(port);
    // The first round widens the outputs' windows, and the others stall.
    for (skipped_count, should_stall) in [(0, false), (1, true), (2, true)] {
        if should_stall {
            proxy.discard_responses();
        }
        for n in 0..OUTPUT_COUNT {
            let payloads = payloads.iter().skip(skipped_count).cloned();
            device.publish_all(&format!("site/{n}"), payloads);
        }
        if should_stall {
            proxy.restore();
            proxy.reset_connections();
        }
        for n in 0..OUTPUT_COUNT {
            gateway.wait_for_value(&format!("/outputs/o{n}/queued"), 0);
        }
    }

    let peak_kib = measure_peak_kib(&gateway, FORWARDING_PROGRAM_KIB);
    let budget_kib = (gateway.get_counter("/gateway/memory_limit_bytes") >> 10) - API_KIB;
    println!("peak: {peak_kib} of {budget_kib} KiB");
    assert!(peak_kib <= budget_kib, "{peak_kib} of {budget_kib} KiB");
}
