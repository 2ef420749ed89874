//! Clusters and leaf nodes.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use super::{FAST_RECONNECT, INPUT, StreamFixture, assert_received_in_order, format_relay_config};
use crate::support::{Gateway, NatsServer, Proxy, reserve_port, wait_for, wait_until};

/// Sends a request with a short timeout, because a cluster without a leader does not respond.
fn try_request(server: &NatsServer, subject: &str, payload: &str) -> Option<Value> {
    let mut socket = TcpStream::connect(("127.0.0.1", server.port)).ok()?;
    socket.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
    let (inbox, size) = (format!("_INBOX.{}", fastrand::u64(..)), payload.len());
    let request =
        format!("CONNECT {{}}\r\nSUB {inbox} 1\r\nPUB {subject} {inbox} {size}\r\n{payload}\r\n");
    socket.write_all(request.as_bytes()).ok()?;
    let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
    let response: Value = lines.find_map(|line| serde_json::from_str(&line).ok())?;
    response["error"].is_null().then_some(response)
}

fn retry_request(server: &NatsServer, subject: &str, payload: &Value) -> Value {
    let payload = if payload.is_null() {
        String::new()
    } else {
        payload.to_string()
    };
    wait_for(subject, || try_request(server, subject, &payload))
}

#[test]
fn a_shared_consumer_loses_nothing_when_a_server_and_a_gateway_are_killed() {
    const MESSAGES_PER_PHASE: u64 = 300;
    let (mut servers, hub) = (
        Vec::from(NatsServer::start_cluster()),
        StreamFixture::start(),
    );
    let stream = json!({ "name": "WORK", "subjects": ["work"], "num_replicas": 3 });
    retry_request(&servers[0], "$JS.API.STREAM.CREATE.WORK", &stream);
    let uplink = Proxy::start(hub.server.port);
    uplink.refuse_connections();
    let mut gateways = [0, 1, 2].map(|first| {
        let urls = Vec::from_iter((0..3).map(|n| servers[(first + n) % 3].url()));
        let config = format!(
            r#"
            [inputs.source]
            type = "nats"
            servers = {urls:?}
            timeout = "2s"
            subjects = ["work"]
            topic_prefix = "out"
            client_name = "shared"
            jetstream = {{ batch_size = 5, ack_wait = "2s", pull_timeout = "1s" }}
            {FAST_RECONNECT}
            [outputs.sink]
            type = "nats"
            servers = ["127.0.0.1:{}"]
            {FAST_RECONNECT}
            [routes.all]
            from = ["source"]
            to = ["sink"]
            "#,
            uplink.port
        );
        let gateway = Gateway::start(&config);
        gateway.wait_for_value("/inputs/source/connected", true);
        gateway
    });
    let store = |server: &NatsServer, phase: u64| {
        for n in phase * MESSAGES_PER_PHASE..(phase + 1) * MESSAGES_PER_PHASE {
            retry_request(server, "work", &json!({ "n": n }));
        }
    };
    store(&servers[0], 0);
    for gateway in &gateways {
        gateway.wait_for_status("/outputs/sink/queued", |queued| queued.as_u64() > Some(0));
    }

    // Kills a gateway that has the only copy of its backlog, and the consumer's leader.
    let info = retry_request(
        &servers[0],
        "$JS.API.CONSUMER.INFO.WORK.shared",
        &Value::Null,
    );
    let name = format!(
        "server_name: {}\n",
        info["cluster"]["leader"].as_str().unwrap()
    );
    let is_leader = |server: &NatsServer| {
        std::fs::read_to_string(server.directory().join("nats.conf"))
            .unwrap()
            .contains(&name)
    };
    let mut leader = servers.remove(servers.iter().position(is_leader).unwrap());
    std::thread::scope(|scope| {
        let before = gateways[0].get_counter("/inputs/source/received");
        scope.spawn(|| store(&servers[0], 1));
        gateways[0].wait_for_status("/inputs/source/received", |now| now.as_u64() > Some(before));
        gateways[0].kill();
        leader.kill();
    });
    store(&servers[1], 2);
    uplink.restore();
    gateways[0].launch();

    wait_until("every message", || {
        let received =
            BTreeSet::from_iter(hub.received.to_vec().iter().map(|it| it.parse_number()));
        received.into_iter().eq(0..3 * MESSAGES_PER_PHASE)
    });
}

#[test]
fn a_domain_reaches_the_hubs_streams_through_a_leaf_node() {
    let port = reserve_port();
    let hub = NatsServer::start_with_config(&format!(
        "jetstream {{ domain: hub }}\nleafnodes {{ listen: 127.0.0.1:{port} }}"
    ));
    // The streams exist before the leaf connects, so its initial interest includes their subjects.
    let mut hub = StreamFixture::with_server(hub);
    let leaf = NatsServer::start_with_config(&format!(
        "jetstream {{ domain: edge }}\nleafnodes {{ remotes: [{{ url: 'nats://127.0.0.1:{port}' }}] }}"
    ));
    retry_request(&leaf, "$JS.hub.API.INFO", &Value::Null);
    hub.store_messages(0..100);
    let config = |domain: &str| {
        let input = format!("subjects = ['in.>']\njetstream = true\nclient_name = 'c'\n{domain}");
        format_relay_config(leaf.port, &input, leaf.port, domain)
    };
    Gateway::start(&config("")).wait_for_error(INPUT, "stream not found");

    let gateway = Gateway::start_connected(&config("jetstream_domain = 'hub'"));
    assert_received_in_order(&hub.received, 0..100);
    gateway.wait_for_value("/outputs/sink/delivered", 100);
    wait_until("the acknowledgements", || {
        hub.fetch_consumer_info("c")["ack_floor"]["stream_seq"] == 100
    });
}
