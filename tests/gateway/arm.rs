//! Tests for the cross-compiled builds and their packages. `cross/check` runs them with an emulated
//! build in `TAGFERRY_COMMAND`.

use std::process::Command;

use crate::support::{
    Gateway, Mosquitto, MqttClient, Process, Proxy, build_tagferry_command, reserve_port,
};

/// Returns enough data to fill several segments, with a remainder in the write-ahead log.
fn generate_random_payloads() -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(8);
    let payload = |length| {
        let mut bytes = vec![0; length];
        random.fill(&mut bytes);
        bytes
    };
    (0..2500).map(payload).collect()
}

#[test]
fn a_queue_written_by_the_host_build_drains_on_the_target_build() {
    let (broker, port, payloads) = (
        Mosquitto::start(),
        reserve_port(),
        generate_random_payloads(),
    );
    let (received, proxy) = (broker.subscribe("data"), Proxy::start(broker.port));
    proxy.refuse_connections();
    let mut gateway = Gateway::prepare(&format!(
        r#"
        inputs.local = {{ type = "mqtt-listener", listen = "127.0.0.1:{port}" }}
        outputs.cloud = {{ type = "mqtt", url = "mqtt://127.0.0.1:{}" }}
        routes.all = {{ from = ["local"], to = ["cloud"] }}
        "#,
        proxy.port
    ));

    let mut native = Command::new(env!("CARGO_BIN_EXE_tagferry"));
    native.args(["run", "--config"]).arg(gateway.config_path());
    let mut writer = Process::spawn(&mut native, &gateway.directory().join("writer.log"));
    writer.wait_for_port(port);
    let acknowledged_count = MqttClient::connect(port).publish_all("data", payloads.clone());
    assert_eq!(acknowledged_count, payloads.len() as u64);
    drop(writer);

    proxy.restore();
    gateway.launch();
    let messages = received.wait_for_count(payloads.len());
    assert!(
        messages
            .iter()
            .map(|message| &message.payload)
            .eq(&payloads)
    );
    gateway.wait_for_value("/outputs/cloud/queued", 0);
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
}

#[test]
fn gateway_queue_size_is_the_default_for_outputs() {
    let closed_port = reserve_port();
    let gateway = Gateway::start(&format!(
        r#"
        gateway.queue_size = "2MiB"
        outputs.usual = {{ type = "mqtt", url = "mqtt://127.0.0.1:{closed_port}" }}
        outputs.own = {{ type = "mqtt", url = "mqtt://127.0.0.1:{closed_port}", queue.max_size = "3MiB" }}
        "#
    ));
    gateway.wait_for_value("/outputs/usual/queue_limit_bytes", 2 << 20);
    gateway.wait_for_value("/outputs/own/queue_limit_bytes", 3 << 20);
}

#[test]
fn each_clone_accepts_the_first_login_once_and_returns_a_unique_token() {
    let log_in = |gateway: &Gateway, password: &str| {
        let body = serde_json::json!({ "token": password }).to_string();
        let json = [("Content-Type", "application/json")];
        gateway.send_request("POST", "/api/v1/login", &json, &body)
    };
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, b"printed"));
    let tokens = [(); 2].map(|()| {
        let mut gateway = Gateway::prepare("");
        std::fs::write(gateway.directory().join("first-login.sha256"), &digest).unwrap();
        gateway.launch();
        let token = gateway.read_token();
        assert_eq!(log_in(&gateway, &digest).status, 401);
        assert_eq!(log_in(&gateway, "printed").parse_json()["token"], token);
        gateway.stop();
        gateway.launch();
        assert_eq!(log_in(&gateway, "printed").status, 401);
        assert_eq!(log_in(&gateway, &token).status, 204);
        token
    });
    assert_ne!(tokens[0], tokens[1]);
}

#[test]
fn the_man_page_and_the_completions_cover_each_commands_options() {
    for (arguments, expected) in [
        (&["man"][..], [".SS tagferry run\n", r"\-\-config"]),
        (&["completions", "bash"], ["complete -F", "--config"]),
    ] {
        let output = build_tagferry_command().args(arguments).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(expected.iter().all(|part| text.contains(part)), "{text}");
    }
}
