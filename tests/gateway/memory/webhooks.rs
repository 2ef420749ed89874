//! The memory of a webhook's idle connections.

use std::time::Duration;

use crate::support::web_server::{MAX_BODY_BYTES, WebServer, respond_ok};
use crate::webhook::start_webhook_gateway;

const CONNECTION_COUNT: usize = 32;
/// What the memory budget has for each connection.
const CONNECTION_KIB: u64 = 256;

#[test]
fn a_connection_does_not_keep_a_buffer_of_its_largest_body() {
    let server = WebServer::start(|request| {
        // The latency makes the output use all its connections.
        std::thread::sleep(Duration::from_millis(10));
        respond_ok(request)
    });
    let settings = format!("max_in_flight = {CONNECTION_COUNT}");
    let (gateway, mut device) = start_webhook_gateway(server.port, &settings);
    let idle_heap_kib = gateway.process().read_status_field("RssAnon");
    // A random number of small bodies precedes each large one, so that its connection varies.
    let mut rng = fastrand::Rng::with_seed(1);
    let payloads = (0..100).flat_map(|_| {
        let small_payloads = vec![b"1".to_vec(); rng.usize(1..CONNECTION_COUNT)];
        small_payloads
            .into_iter()
            .chain([vec![b'1'; MAX_BODY_BYTES]])
    });
    let event_count = device.publish_all("site/a", payloads);
    gateway.wait_for_value("/outputs/cloud/delivered", event_count);

    let heap_kib = gateway.process().read_status_field("RssAnon");
    let growth_kib = heap_kib.saturating_sub(idle_heap_kib);
    let connection_count = server.get_connection_count();
    println!("{growth_kib} KiB for {connection_count} connections");
    assert!(connection_count > CONNECTION_COUNT as u64 / 2);
    assert!(
        growth_kib < connection_count * CONNECTION_KIB,
        "{growth_kib} KiB"
    );
}
