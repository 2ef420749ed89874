//! Failover, shared connections, and invalid settings.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FAST_RECONNECT, INPUT, StreamFixture, assert_received_in_order, format_relay_config};
use crate::support::{Gateway, NatsServer, Proxy, generate_payloads, reserve_port, wait_until};

/// The names of the clients that a server's monitoring lists.
fn fetch_client_names(http_port: u16) -> Vec<String> {
    let agent = ureq::Agent::config_builder()
        .proxy(None)
        .build()
        .new_agent();
    let mut response = agent
        .get(format!("http://127.0.0.1:{http_port}/connz"))
        .call()
        .unwrap();
    let list: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
    let clients = list["connections"].as_array().unwrap().iter();
    let mut names = Vec::from_iter(clients.filter_map(|it| it["name"].as_str().map(String::from)));
    names.sort();
    names
}

#[test]
fn failover_skips_unreachable_and_unresponsive_servers() {
    let (hub, first, second) = (
        StreamFixture::start(),
        NatsServer::start(),
        NatsServer::start(),
    );
    let (proxy, unused_port) = (Proxy::start(first.port), reserve_port());
    let input = "subjects = ['a']\nkeep_alive = '500ms'\ntimeout = '2s'";
    let list = format!(
        r#"1:{unused_port}", "nats://127.0.0.1:{}", "{}""#,
        proxy.port,
        second.url()
    );
    let config = format_relay_config(unused_port, input, hub.server.port, "")
        .replace(&format!(r#"1:{unused_port}""#), &list);
    let gateway = Gateway::start_connected(&config);
    first.client().publish_all("a", generate_payloads(0..1));
    hub.received.wait_for_count(1);

    proxy.discard_traffic();
    gateway.wait_for_status("/inputs/source/restarts", |restarts| *restarts != 0);
    gateway.wait_until_connected();
    second.client().publish_all("a", generate_payloads(1..2));
    assert_received_in_order(&hub.received, 0..2);
}

#[test]
fn restarts_in_an_outage_leak_no_threads() {
    let config = format_relay_config(reserve_port(), "subjects = ['a']", reserve_port(), "")
        .replace("'200ms'", "'50ms'");
    let gateway = Gateway::start(&config);
    let threads_after = |restarts: u64| {
        gateway.wait_for_status("/inputs/source/restarts", |it| it.as_u64() > Some(restarts));
        gateway.process().read_status_field("Threads")
    };
    let early = threads_after(2);
    assert!(threads_after(30) < early + 8);
    gateway.wait_for_error(INPUT, "refused");
}

#[test]
fn the_outputs_of_a_named_connection_share_a_socket_until_its_settings_change() {
    let monitor = reserve_port();
    let server = NatsServer::start_with_config(&format!("http: 127.0.0.1:{monitor}"));
    let proxy = Proxy::start(server.port);
    let config = |name: &str, enabled: bool| {
        format!(
            r#"
            gateway.id = "box"
            connections.hub = {{ type = "nats", servers = ["127.0.0.1:{}"] {name} }}
            inputs.own = {{ type = "nats", servers = ["{}"], subjects = ["b"] }}
            routes.all = {{ from = ["source", "own"], to = ["sink"], topic = "out.a" }}
            routes.unused = {{ from = ["own"], to = ["idle"] }}
            [outputs.idle]
            type = "nats"
            connection = "hub"
            enabled = {enabled}
            {FAST_RECONNECT}
            [inputs.source]
            type = "nats"
            connection = "hub"
            subjects = ["a"]
            enabled = {enabled}
            {FAST_RECONNECT}
            [outputs.sink]
            type = "nats"
            connection = "hub"
            enabled = {enabled}
            {FAST_RECONNECT}
            "#,
            proxy.port,
            server.url()
        )
    };
    let gateway = Gateway::start_connected(&config("", true));
    let wait_clients =
        |names: &[&str]| wait_until("the clients", || fetch_client_names(monitor) == names);
    // One socket for the input, and one for both outputs.
    wait_clients(&["tagferry-box-hub", "tagferry-box-hub", "tagferry-box-own"]);

    // Without a stream, every publish of the output fails.
    let mut publisher = server.client();
    publisher.publish_all("a", generate_payloads(0..1));
    gateway.wait_for_status("/outputs/sink/failures", |it| it.as_u64() > Some(3));
    assert_eq!(
        (
            gateway.get_counter("/inputs/source/restarts"),
            proxy.count_connections()
        ),
        (0, 2)
    );
    publisher.create_stream("OUT", &["out.>"]);
    let received = publisher.collect_stream("OUT");
    received.wait_for_count(1);

    proxy.reset_connections();
    gateway.wait_for_value("/inputs/source/restarts", 1);
    gateway.wait_until_connected();
    publisher.publish_all("a", generate_payloads(1..2));
    assert_received_in_order(&received, 0..2);
    assert_eq!(proxy.count_connections(), 4);

    for (name, enabled, clients) in [
        (
            ", client_name = 'renamed'",
            true,
            &["renamed", "renamed", "tagferry-box-own"][..],
        ),
        ("", false, &["tagferry-box-own"]),
    ] {
        gateway.write_config(&config(name, enabled));
        gateway.process().send_signal(Signal::HUP);
        wait_clients(clients);
    }
}

#[test]
fn a_malformed_header_does_not_interrupt_the_other_users_of_a_named_connection() {
    for jetstream in [false, true] {
        let mut streams = StreamFixture::start();
        let gateway = Gateway::start_connected(&format!(
            r#"
            connections.hub = {{ type = "nats", servers = ["{}"] }}
            inputs.other = {{ type = "nats", connection = "hub", subjects = ["b"] }}
            outputs.sink = {{ type = "nats", connection = "hub" }}
            routes.all = {{ from = ["other"], to = ["sink"], topic = "out.a" }}
            routes.unused = {{ from = ["source"], to = ["sink"], when = "false" }}
            [inputs.source]
            type = "nats"
            connection = "hub"
            subjects = ["in.a"]
            jetstream = {jetstream}
            {FAST_RECONNECT}
            "#,
            streams.server.url()
        ));
        streams
            .admin
            .send("in.a", "", &[("Not a name", "x")], b"{}");
        streams.admin.publish_all("b", generate_payloads(0..100));
        gateway.wait_for_status("/inputs/source/restarts", |restarts| *restarts != 0);
        gateway.wait_until_connected();
        for connector in ["/inputs/other", "/outputs/sink"] {
            assert_eq!(gateway.get_counter(&format!("{connector}/restarts")), 0);
        }
        assert_received_in_order(&streams.received, 0..100);
        let dropped_count = gateway.get_counter("/inputs/source/dropped");
        assert_eq!(dropped_count, u64::from(!jetstream));
    }
}

#[test]
fn invalid_settings_are_rejected_with_a_hint() {
    for (input, expected) in [
        ("", "at least one subject"),
        ("subjects = ['a.>.b']", "must come last"),
        (
            "subjects = ['a']\ntoken = 't'\nusername = 'u'",
            "only one of",
        ),
        (
            "subjects = ['a']\ntls = { folder = 'x', ca = 'y' }",
            "not both",
        ),
        (
            "subjects = ['a']\njetstream = true\nclient_name = 'a.b'",
            "without spaces",
        ),
        (
            "subjects = ['a']\njetstream = true\nqueue_group = 'g'",
            "same `client_name`",
        ),
        (
            "subjects = ['a']\njetstream.mode = 'poll'",
            "did you mean `pull`",
        ),
        ("subjects = ['a']\njetstream.batch_size = 0", "batch_size"),
        ("jetstream.consumer = 'c'", "name the `stream`"),
    ] {
        let gateway = Gateway::prepare(&format_relay_config(
            reserve_port(),
            input,
            reserve_port(),
            "",
        ));
        let output = gateway.build_command(&["check"]).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            !output.status.success() && text.contains(expected),
            "{text}"
        );
    }
}

#[test]
fn the_connection_test_distinguishes_unreachable_unauthorized_and_missing_stream() {
    let server = NatsServer::start_with_config("authorization { token: sesame }");
    let gateway = Gateway::start(&format_relay_config(
        reserve_port(),
        "subjects = ['a']",
        reserve_port(),
        "",
    ));
    let detect = |port: u16, token: &str, jetstream: bool| {
        let servers = [format!("127.0.0.1:{port}")];
        let config = json!({
            "type": "nats", "servers": servers, "token": token, "subjects": ["a"], "jetstream": jetstream,
        });
        let body = json!({ "config": config }).to_string();
        let result = gateway
            .call_api("POST", "/api/v1/inputs/source/detect", &body)
            .parse_json();
        json!([
            result["reachable"],
            result["authenticated"],
            result["error"].is_string()
        ])
    };
    assert_eq!(
        detect(reserve_port(), "sesame", false),
        json!([false, false, true])
    );
    assert_eq!(
        detect(server.port, "wrong", false),
        json!([true, false, true])
    );
    assert_eq!(
        detect(server.port, "sesame", true),
        json!([true, true, true])
    );
    assert_eq!(
        detect(server.port, "sesame", false),
        json!([true, true, false])
    );
}
