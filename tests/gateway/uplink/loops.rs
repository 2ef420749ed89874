//! Tests of loop detection, with configs that would otherwise forward a message indefinitely.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::{fs, io, thread};

use crate::support::{Gateway, Mosquitto, MqttClient, NatsServer, generate_payloads, reserve_port};

/// The resolver reads this as 127.0.0.1 without a DNS query.
const LOOPBACK_ALIAS: &str = "0x7f000001";
/// Two hosts for 127.0.0.1 that a certificate can name. Only the second is sent as SNI.
const TLS_HOSTS: [&str; 2] = ["[::ffff:127.0.0.1]", "localhost"];

const LOOP_DROP_COUNTER: &str = "dropped_by_reason/loop";

fn format_mqtt_input(name: &str, broker: &Mosquitto) -> String {
    format!(
        "[inputs.{name}]\ntype = 'mqtt'\nurl = '{}'\ntopics = ['site/#']\n",
        broker.url()
    )
}

fn format_mqtt_output(name: &str, broker: &Mosquitto) -> String {
    let url = format!("mqtt://localhost:{}", broker.port);
    format!("[outputs.{name}]\ntype = 'mqtt'\nurl = '{url}'\nheaders = false\ngap_topic = ''\n")
}

fn format_route(from: &str, to: &[&str]) -> String {
    format!("[routes.{from}_on]\nfrom = ['{from}']\nto = {to:?}\n")
}

#[test]
fn a_loop_on_one_broker_forwards_once_and_other_outputs_receive_the_echo() {
    let (broker, archive) = (Mosquitto::start(), Mosquitto::start());
    let (received, archived) = (broker.subscribe("site/#"), archive.subscribe("site/#"));
    let config = [
        format_mqtt_input("source", &broker),
        format_mqtt_output("back", &broker),
        format_mqtt_output("archive", &archive),
        format_route("source", &["back", "archive"]),
    ];
    let gateway = Gateway::start_connected(&config.concat());
    broker
        .connect_client()
        .publish_all("site/door", vec![b"open".to_vec(); 50]);

    gateway.wait_for_value(&format!("/inputs/source/{LOOP_DROP_COUNTER}"), 50);
    gateway.wait_for_value("/outputs/back/queued", 0);
    assert_eq!(gateway.get_counter("/outputs/back/delivered"), 50);
    assert_eq!(
        (
            received.wait_for_count(100).len(),
            archived.wait_for_count(100).len()
        ),
        (100, 100)
    );
}

#[test]
fn a_two_way_bridge_between_mqtt_and_nats_delivers_each_message_once() {
    let (broker, nats_server) = (Mosquitto::start(), NatsServer::start());
    let (mqtt_messages, nats_messages) = (
        broker.subscribe("site/#"),
        nats_server.client().subscribe("site.>"),
    );
    let nats = format!("type = 'nats'\nservers = ['{}']", nats_server.url());
    let config = [
        format_mqtt_input("from_mqtt", &broker),
        format_mqtt_output("to_mqtt", &broker),
        format!("[inputs.from_nats]\n{nats}\nsubjects = ['site.>']\n"),
        format!("[outputs.to_nats]\n{nats}\njetstream = false\ngap_topic = ''\n"),
        format_route("from_mqtt", &["to_nats"]),
        format_route("from_nats", &["to_mqtt"]),
        "topic = 'site/b'\n".to_owned(),
    ];
    let gateway = Gateway::start_connected(&config.concat());
    broker
        .connect_client()
        .publish_all("site/a", generate_payloads(0..300));
    nats_server
        .client()
        .publish_all("site.b", generate_payloads(300..500));

    gateway.wait_for_value(&format!("/inputs/from_nats/{LOOP_DROP_COUNTER}"), 300);
    gateway.wait_for_value(&format!("/inputs/from_mqtt/{LOOP_DROP_COUNTER}"), 200);
    assert_eq!(
        (
            mqtt_messages.wait_for_count(500).len(),
            nats_messages.wait_for_count(500).len()
        ),
        (500, 500)
    );
}

/// Relays `site/#` from `source_url` to `destination_url`. `settings` apply to both ends.
fn start_relay(source_url: &str, destination_url: &str, settings: &str) -> Gateway {
    Gateway::start_connected(&format!(
        "[inputs.source]\ntype = 'mqtt'\nurl = '{source_url}'\ntopics = ['site/#']\n{settings}\n\
         [outputs.back]\ntype = 'mqtt'\nurl = '{destination_url}'\ngap_topic = ''\n{settings}\n{}",
        format_route("source", &["back"])
    ))
}

#[track_caller]
fn assert_loop_ends(gateway: &Gateway, message_count: u64, delivered_count: u64) {
    gateway.wait_for_value(
        &format!("/inputs/source/{LOOP_DROP_COUNTER}"),
        message_count,
    );
    gateway.wait_for_value("/outputs/back/queued", 0);
    gateway.wait_for_value("/outputs/back/delivered", delivered_count);
}

/// Each duplicate is published after the previous one is delivered, so a falsely detected loop
/// would drop it.
#[track_caller]
fn assert_duplicates_are_relayed(gateway: &Gateway, source: &Mosquitto, destination: &Mosquitto) {
    let (received, mut device) = (destination.subscribe("site/#"), source.connect_client());
    for count in 1..=5 {
        device.publish("site/door", "open");
        gateway.wait_for_value("/inputs/source/received", count);
        assert_eq!(gateway.get_counter("/inputs/source/dropped"), 0);
        received.wait_for_count(count);
    }
}

/// Starts a broker with a TLS listener on `tls_port`, and returns it with the config keys that
/// trust it. Brokers with the same `directory` share a certificate.
fn start_tls_broker(directory: &Path, tls_port: u16) -> (Mosquitto, String) {
    let [certificate, key] = ["server.pem", "server.key"].map(|name| directory.join(name));
    if !certificate.exists() {
        let names = TLS_HOSTS.map(|host| host.trim_matches(['[', ']']).to_owned());
        let issued = rcgen::generate_simple_self_signed(names).unwrap();
        fs::write(&certificate, issued.cert.pem()).unwrap();
        fs::write(&key, issued.signing_key.serialize_pem()).unwrap();
    }
    let broker = Mosquitto::start_with_config(&format!(
        "allow_anonymous true\nlistener {tls_port} 127.0.0.1\ncertfile {}\nkeyfile {}",
        certificate.display(),
        key.display()
    ));
    (
        broker,
        format!("tls.ca = {certificate:?}\nreconnect_delay = '50ms'"),
    )
}

/// Starts a proxy that selects the server by the SNI in the TLS handshake, and returns its port.
fn start_sni_proxy(named_port: u16, default_port: u16) -> u16 {
    let port = reserve_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let mut client_hello = [0; 2048];
            let length = client.peek(&mut client_hello).unwrap_or(0);
            let has_name = String::from_utf8_lossy(&client_hello[..length]).contains(TLS_HOSTS[1]);
            let server_port = if has_name { named_port } else { default_port };
            let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else {
                continue;
            };
            for sockets in [[&client, &server], [&server, &client]] {
                let [mut from, mut to] = sockets.map(|socket| socket.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    port
}

#[test]
fn two_names_for_one_broker_do_not_hide_a_loop() {
    let broker = Mosquitto::start();
    let alias_url = format!("mqtt://{LOOPBACK_ALIAS}:{}", broker.port);
    let gateway = start_relay(&broker.url(), &alias_url, "version = '3.1.1'");
    broker
        .connect_client()
        .publish_all("site/door", vec![b"open".to_vec(); 50]);
    assert_loop_ends(&gateway, 50, 50);
}

#[test]
fn two_names_for_one_tls_broker_are_detected_at_the_first_echo() {
    let (directory, port) = (tempfile::tempdir().unwrap(), reserve_port());
    let (broker, tls) = start_tls_broker(directory.path(), port);
    let [source_url, destination_url] = TLS_HOSTS.map(|host| format!("mqtts://{host}:{port}"));
    let gateway = start_relay(&source_url, &destination_url, &tls);
    broker.connect_client().publish("site/door", "first");
    assert_loop_ends(&gateway, 1, 2);
    broker
        .connect_client()
        .publish_all("site/door", generate_payloads(0..50));
    assert_loop_ends(&gateway, 51, 52);
}

#[test]
fn two_names_for_one_nats_server_do_not_hide_a_loop() {
    let nats_server = NatsServer::start();
    let gateway = Gateway::start_connected(&format!(
        "inputs.source = {{ type = 'nats', servers = ['{}'], subjects = ['site.>'] }}\n\
         outputs.back = {{ type = 'nats', servers = ['{}'], jetstream = false, gap_topic = '' }}\n{}",
        nats_server.url(),
        nats_server.url().replace("127.0.0.1", LOOPBACK_ALIAS),
        format_route("source", &["back"])
    ));
    nats_server
        .client()
        .publish_all("site.door", generate_payloads(0..50));
    assert_loop_ends(&gateway, 50, 50);
}

#[test]
fn an_output_to_another_address_of_the_gateways_own_listener_is_a_loop() {
    let port = reserve_port();
    let gateway = Gateway::start_connected(&format!(
        "inputs.source = {{ type = 'mqtt-listener', listen = '0.0.0.0:{port}', allow_anonymous = true }}\n\
         outputs.back = {{ type = 'mqtt', url = 'mqtt://127.0.0.2:{port}', reconnect_delay = '50ms' }}\n{}",
        format_route("source", &["back"])
    ));
    MqttClient::connect(port).publish_all("site/door", generate_payloads(0..50));
    assert_loop_ends(&gateway, 50, 50);
}

#[test]
fn two_brokers_on_one_port_of_two_local_addresses_are_not_a_loop() {
    let source = Mosquitto::start();
    let port = source.port;
    let destination =
        Mosquitto::start_with_config(&format!("allow_anonymous true\nlistener {port} 127.0.0.2"));
    let gateway = start_relay(&source.url(), &format!("mqtt://127.0.0.2:{port}"), "");
    assert_duplicates_are_relayed(&gateway, &source, &destination);
}

#[test]
fn two_tls_brokers_behind_one_address_are_not_a_loop() {
    let directory = tempfile::tempdir().unwrap();
    let ports = [reserve_port(), reserve_port()];
    let [(source, tls), (destination, _)] =
        ports.map(|port| start_tls_broker(directory.path(), port));
    let port = start_sni_proxy(ports[1], ports[0]);
    let [source_url, destination_url] = TLS_HOSTS.map(|host| format!("mqtts://{host}:{port}"));
    let gateway = start_relay(&source_url, &destination_url, &tls);
    assert_duplicates_are_relayed(&gateway, &source, &destination);
}
