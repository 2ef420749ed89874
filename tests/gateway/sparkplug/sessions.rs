//! bdSeq, the primary host, failover, and delivery across faults.

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::Publish;
use rustix::process::Signal;
use serde_json::json;

use super::host::{Host, send_command};
use super::{prepare_node, start_connected_node};
use crate::support::{Mosquitto, MqttClient, Proxy, generate_payloads, reserve_port, wait_until};
use crate::uplink::launch_gateway;

/// `Host` fails the test on any gap in `seq`.
fn deliver_across_faults(host_id: Option<&'static str>, version: &str) {
    let broker = Mosquitto::start();
    let (mut host, link) = (Host::start(broker.port, host_id), Proxy::start(broker.port));
    let primary_host = host_id.map_or_default(|id| format!("primary_host_id = '{id}'"));
    let settings = format!("timeout = '2s'\nversion = '{version}'\n{primary_host}");
    let (mut gateway, port) = prepare_node(link.port, &settings);
    gateway.launch();
    gateway.wait_until_connected();
    let mut count = 0;
    let mut publish_events = || {
        let payloads = generate_payloads(count..count + 150);
        assert_eq!(MqttClient::connect(port).publish_all("a", payloads), 150);
        count += 150;
        count
    };

    publish_events();
    link.refuse_connections();
    let total = publish_events();
    link.restore();
    host.wait_for_numbers(total);

    let connection_count = link.count_connections();
    link.discard_traffic();
    let total = publish_events();
    wait_until("a timeout", || link.count_connections() > connection_count);
    link.restore();
    host.wait_for_numbers(total);

    // The broker confirms these events, and they die with the host. So does the gateway's memory.
    for kills_gateway in [false, true] {
        host.process().send_signal(Signal::STOP);
        let total = publish_events();
        gateway.wait_for_value("/outputs/cloud/queued", 0);
        if kills_gateway {
            gateway.kill();
        }
        host.kill();
        host.launch();
        if kills_gateway {
            gateway.launch();
            host.wait_for_numbers(total);
        }
        host.wait_for_numbers(publish_events());
    }

    let total = publish_events();
    gateway.kill();
    gateway.launch();
    host.wait_for_numbers(total);
    assert_eq!(gateway.get_counter("/dead_letters"), 0);
}

#[test]
fn a_primary_host_gets_every_sample_across_cuts_kills_and_its_own_restarts() {
    deliver_across_faults(Some("scada"), "5");
}

#[test]
fn a_host_that_requests_rebirths_gets_every_sample_across_the_same_faults() {
    deliver_across_faults(None, "3.1.1");
}

#[test]
fn bd_seq_rises_with_each_connect_and_matches_the_death() {
    let broker = Mosquitto::start();
    let (host, link) = (Host::start(broker.port, None), Proxy::start(broker.port));
    let (mut gateway, _) = start_connected_node(link.port, "version = '3.1.1'");
    let rebirth = json!({"metrics": [{"name": "Node Control/Rebirth", "boolean_value": true}]});
    send_command(broker.port, "spBv1.0/plant/NCMD/gw", &rebirth, false);
    host.wait_for_messages("NBIRTH", 2);
    link.reset_connections();
    host.wait_for_messages("NBIRTH", 3);
    gateway.kill();
    gateway.launch();
    gateway.wait_until_connected();
    gateway.stop();

    host.wait_for_messages("NDEATH", 3);
    assert_eq!(host.list_bd_seqs("NBIRTH"), [0, 0, 1, 2]);
    assert_eq!(host.list_bd_seqs("NDEATH"), [0, 1, 2]);
}

#[test]
fn only_a_current_state_of_the_primary_host_starts_or_ends_a_session() {
    let broker = Mosquitto::start();
    let (observer, mut client) = (Host::start(broker.port, None), broker.connect_client());
    let mut publish_state = |host_id: &str, online: bool, timestamp: u64| {
        let payload = json!({"online": online, "timestamp": timestamp}).to_string();
        let topic = format!("spBv1.0/STATE/{host_id}");
        let mut publish = Publish::new(topic, QoS::AtLeastOnce, payload, None);
        publish.retain = true;
        client.send_all([publish]);
    };
    publish_state("other", true, 100);
    publish_state("scada", false, 100);
    let (gateway, _) = launch_gateway(prepare_node(broker.port, "primary_host_id = 'scada'"));
    gateway.wait_for_error("/outputs/cloud", "waiting for the primary host");
    assert!(observer.list_messages("NBIRTH").is_empty());

    publish_state("scada", true, 200);
    observer.wait_for_messages("NBIRTH", 1);
    publish_state("scada", false, 100);
    publish_state("scada", true, 300);
    observer.wait_for_messages("NBIRTH", 2);
    assert_eq!(observer.list_bd_seqs("NBIRTH"), [0, 0]);
    assert!(observer.list_messages("NDEATH").is_empty());
    publish_state("scada", false, 300);
    observer.wait_for_messages("NDEATH", 1);
    gateway.wait_for_value("/outputs/cloud/connected", false);
}

#[test]
fn the_node_follows_its_primary_host_to_another_broker() {
    let (first, second) = (Mosquitto::start(), Mosquitto::start());
    let mut first_host = Host::start(first.port, Some("scada"));
    let settings = format!(
        "primary_host_id = 'scada'\nfailover_urls = ['{}', '{}']",
        first.url(),
        second.url()
    );
    let (_gateway, mut device) = start_connected_node(reserve_port(), &settings);
    device.publish_all("a", generate_payloads(0..10));
    first_host.wait_for_numbers(10);
    let second_host = Host::start(second.port, Some("scada"));
    first_host.kill();
    device.publish_all("a", generate_payloads(10..20));

    second_host.wait_for_numbers(20);
    assert_eq!(first_host.list_bd_seqs("NBIRTH"), [0]);
    assert_eq!(second_host.list_bd_seqs("NBIRTH"), [1]);
}
