//! Tests of poll scheduling, profiles and reporting.

use std::net::TcpListener;
use std::time::Duration;

use serde_json::{Value, json};
use tagferry::connectors::modbus::simulator;

use super::Fixture;
use super::mock_slave::{Framing, MockSlave};
use crate::support::{Gateway, Mosquitto, NatsServer, Proxy, reserve_port, wait_until};

#[test]
fn a_poll_merges_reads_and_emits_one_event_with_values_and_quality() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    slave.set_registers(0, &[0x7fc0, 0, 0x42c8, 0, 0x0044, 0x8000, 0x6481]);
    slave.set_registers(10, &[0x2710, 0xffff]);
    let fixture = Fixture::start(
        &slave.url(),
        r#"
        [inputs.bus.devices.meter]
        interval = "50ms"
        one_based = true
        points = [
          { name = "unwritten", address = 1, type = "f32" },
          { name = 'say "ü"', address = 3, type = "f32" },
          { name = "temp", address = 5, type = "i16", scale = 0.1 },
          { name = "night", address = 6, type = "i16", scale = 0.1, invalid = [0x8000] },
          { name = "bit13", address = 7, type = "bool", bit = 13 },
          { name = "bit14", address = 7, type = "bool", bit = 14 },
          { name = "power", address = 11, type = "i16", scale_factor = 12 },
        ]
        "#,
    );
    let time = fixture.wait_for_first_event("meter")["time"].clone();
    let text = fixture.events.to_vec()[0]
        .to_text()
        .replace(r#","time_unsure":true"#, "");
    let values =
        r#""values":{"say \"ü\"":100.0,"temp":6.8,"bit13":true,"bit14":true,"power":1000.0}"#;
    let bad = r#""bad":{"unwritten":"not_finite","night":"invalid"}"#;
    assert_eq!(
        text,
        format!(r#"{{"device":"meter","time":{time},{values},{bad}}}"#)
    );

    slave.set_registers(6, &[0x2481]);
    slave.set_registers(11, &[0xfffe]);
    let event = fixture
        .wait_for_latest_value("meter", "/values/power", 100.0)
        .pop()
        .unwrap();
    assert_eq!(
        [&event["values"]["bit13"], &event["values"]["bit14"]],
        [true, false]
    );
    assert!(
        slave
            .requests()
            .iter()
            .all(|request| (request.address(), request.count()) == (0, 12))
    );
}

#[test]
fn points_follow_their_own_interval_or_their_groups() {
    let fixture = Fixture::start(
        &MockSlave::start_without_faults(Framing::Tcp).url(),
        r#"
        [inputs.bus.devices.meter]
        interval = "300ms"
        groups.nameplate.interval = "1h"
        points = [
          { name = "fast", address = 1, interval = "30ms" },
          { name = "usual", address = 2 },
          { name = "serial", address = 3, group = "nameplate" },
          { name = "reset", address = 4, poll = false, write = true },
        ]
        "#,
    );
    let count = |events: &[Value], name: &str| {
        events
            .iter()
            .filter(|event| event["values"].get(name).is_some())
            .count()
    };
    let events = fixture.wait_for_events("meter", |events| count(events, "usual") > 3);
    assert_eq!(events[0]["values"].as_object().unwrap().len(), 3);
    assert_eq!([count(&events, "serial"), count(&events, "reset")], [1, 0]);
    assert!(count(&events, "fast") > count(&events, "usual"));
}

#[test]
fn on_change_reports_steps_past_the_deadband_bad_quality_and_heartbeats() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    slave.set_registers(0, &[200]);
    let fixture = Fixture::start(
        &slave.url(),
        r#"
        [inputs.bus.devices.meter]
        interval = "10ms"
        report = "on_change"
        points = [
          { name = "temp", address = 0, scale = 0.1, deadband = 0.3, invalid = [0xFFFF] },
          { name = "still", address = 1 },
        ]
        [inputs.bus.devices.steady]
        interval = "100ms"
        report = "on_change"
        heartbeat = "300ms"
        points = [{ name = "still", address = 1 }]
        "#,
    );
    slave.wait_for_requests(4);
    for raw in [202, 203, 204, 201, 0xffff, 204] {
        slave.set_registers(0, &[raw]);
        wait_until("a poll", || slave.wait_for_requests(1)[0].address() == 0);
    }
    let events = fixture.wait_for_events("meter", |events| events.len() >= 4);
    let reported: Vec<_> = events
        .iter()
        .map(|event| [&event["values"], &event["bad"]])
        .collect();
    let expected = json!([
        [{ "temp": 20.0, "still": 1 }, {}],
        [{ "temp": 20.4 }, {}],
        [{}, { "temp": "invalid" }],
        [{ "temp": 20.4 }, {}],
    ]);
    assert_eq!(json!(reported), expected);
    assert_eq!(
        fixture.wait_for_events("steady", |events| events.len() > 2)[2]["values"]["still"],
        1
    );
}

#[test]
fn a_device_inherits_and_overrides_its_profile() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    slave.set_registers(0, &[0x4366, 0x3333]);
    let fixture = Fixture::start(
        &slave.url(),
        r#"
        devices.shipped = { profile = "eastron-sdm630" }
        devices.plain = { profile = "own" }
        devices.moved = { profile = "own", address_offset = 100 }
        devices.off = { profile = "own", unit = 2, enabled = false }
        devices.swapped = { profile = "own", order = "CDAB", one_based = false, points = [
          { name = "b", address = 20, scale = 2 }, { name = "c", address = 21 },
        ] }
        [profiles.own]
        unit = 9
        one_based = true
        points = [{ name = "a", address = 11, type = "u32" }, { name = "b", address = 21 }]
        "#,
    );
    assert_eq!(
        fixture.wait_for_first_event("shipped")["values"]["voltage_l1"],
        230.2
    );
    assert_eq!(
        fixture.wait_for_first_event("plain")["values"],
        json!({ "a": 0x000a_000b, "b": 20 })
    );
    assert_eq!(
        fixture.wait_for_first_event("swapped")["values"],
        json!({ "a": 0x000b_000a, "b": 40, "c": 21 })
    );
    assert_eq!(fixture.wait_for_first_event("moved")["values"]["b"], 120);
    for request in slave.requests() {
        assert!(request.count() <= 80 && request.unit == if request.pdu[0] == 4 { 1 } else { 9 });
    }
}

#[test]
fn a_reload_and_a_connection_test_reuse_the_socket() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let meter = |address| {
        format!(
            "devices.meter = {{ interval = '50ms', points = [{{ name = 'a', address = {address} }}] }}"
        )
    };
    let fixture = Fixture::start(&slave.url(), &meter(1));
    fixture.wait_for_first_event("meter");
    let test_result = fixture
        .gateway
        .call_api("POST", "/api/v1/inputs/bus/detect", "")
        .parse_json();
    assert_eq!(
        test_result,
        json!({ "reachable": true, "authenticated": true, "error": null })
    );

    fixture.gateway.write_config(&Fixture::format_config(
        &fixture.nats,
        &slave.url(),
        &meter(2),
    ));
    fixture
        .gateway
        .process()
        .send_signal(rustix::process::Signal::HUP);
    fixture.wait_for_latest_value("meter", "/values/a", 2);
    assert_eq!(slave.connection_times().len(), 1);
}

#[test]
fn simulator_polls_reach_both_outputs_in_order_after_a_black_hole() {
    let listener = TcpListener::bind(("127.0.0.1", reserve_port())).unwrap();
    listener.set_nonblocking(true).unwrap();
    let input = simulator::format_input_config(
        "bus",
        listener.local_addr().unwrap(),
        Duration::from_millis(20),
    );
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(async { simulator::serve_meter(listener.try_into().unwrap()).await });

    let (broker, hub) = (Mosquitto::start(), NatsServer::start());
    hub.client().create_stream("events", &["bus.>"]);
    let inboxes = [
        broker.subscribe("bus/meter"),
        hub.client().collect_stream("events"),
    ];
    let proxies = [Proxy::start(broker.port), Proxy::start(hub.port)];
    let [cloud, hub] = proxies.each_ref().map(|link| link.port);
    let gateway = Gateway::start_connected(&format!(
        r#"
        outputs.cloud = {{ type = "mqtt", url = "mqtt://127.0.0.1:{cloud}", reconnect_delay = "50ms" }}
        outputs.hub = {{ type = "nats", servers = ["127.0.0.1:{hub}"], reconnect_delay = "50ms" }}
        routes.all = {{ from = ["bus"], match = "bus/meter", to = ["cloud", "hub"] }}
        {}"#,
        input.replacen("url", "timeout = '60s'\nurl", 1)
    ));
    inboxes[0].wait_for_count(1);
    proxies.iter().for_each(Proxy::discard_traffic);
    let last = gateway.get_counter("/inputs/bus/received") + 75;
    gateway.wait_for_status("/inputs/bus/received", |count| count.as_u64() > Some(last));
    for link in &proxies {
        link.reset_connections();
        link.restore();
    }

    let [over_mqtt, over_nats] = inboxes.map(|inbox| {
        inbox.wait_for_match(|event| event.parse_json()["values"]["counter"] == last);
        let mut seen = std::collections::HashSet::new();
        let deduplicated = inbox
            .to_vec()
            .into_iter()
            .filter(|event| seen.insert(event.payload.clone()));
        deduplicated.take(last as usize).collect::<Vec<_>>()
    });
    assert!(
        over_mqtt
            .iter()
            .map(|event| event.parse_json()["values"]["counter"].as_u64().unwrap())
            .eq(1..=last)
    );
    assert!(
        over_mqtt
            .iter()
            .map(|event| &event.payload)
            .eq(over_nats.iter().map(|event| &event.payload))
    );
    assert_eq!(
        over_nats[0].get_header("x-tagferry-ingress"),
        Some("modbus")
    );
}
