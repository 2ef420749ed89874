//! Tests of the CLI commands that call a gateway's API or read its data directory.

mod retry;

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::api::create_bridge_config;
use crate::support::{
    Gateway, Mosquitto, MqttClient, build_tagferry_command, generate_payloads, reserve_port,
    wait_until,
};

#[track_caller]
fn run_expecting_success(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn run_expecting_failure(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn run_json_command(gateway: &Gateway, arguments: &[&str]) -> Value {
    serde_json::from_str(&run_expecting_success(
        gateway.build_command(&[arguments, &["--json"]].concat()),
    ))
    .unwrap()
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Starts a gateway whose output is unreachable, and connects a client to its listener.
fn start_with_unreachable_output(suffix: &str) -> (Gateway, MqttClient) {
    let port = reserve_port();
    let gateway = Gateway::start(
        &(create_bridge_config(port, &format!("mqtt://127.0.0.1:{}", reserve_port())) + suffix),
    );
    gateway.wait_for_value("/inputs/local/connected", true);
    (gateway, MqttClient::connect(port))
}

#[test]
fn status_shows_the_backlog_and_fails_without_a_running_gateway() {
    let (mut gateway, mut device) = start_with_unreachable_output("");
    device.publish_all("data", generate_payloads(0..7));
    assert_eq!(
        run_json_command(&gateway, &["status"])["outputs"]["cloud"]["queued"],
        7
    );
    let text = run_expecting_success(gateway.build_command(&["status"]));
    let row = text.lines().find(|line| line.starts_with("cloud")).unwrap();
    assert!(
        row.split_whitespace()
            .take(5)
            .eq(["cloud", "mqtt", "down", "0", "7"]),
        "{text}"
    );
    gateway.stop();
    assert!(
        run_expecting_failure(gateway.build_command(&["status"])).contains("no gateway is serving")
    );
}

#[test]
fn commands_pin_the_gateways_certificate() {
    let certificate =
        rcgen::generate_simple_self_signed(["elsewhere.example.com".to_owned()]).unwrap();
    let mut gateway =
        Gateway::prepare("[web]\nlisten = '127.0.0.1:0'\ntls = { cert = 'c.pem', key = 'k.pem' }");
    fs::write(gateway.directory().join("c.pem"), certificate.cert.pem()).unwrap();
    fs::write(
        gateway.directory().join("k.pem"),
        certificate.signing_key.serialize_pem(),
    )
    .unwrap();
    gateway.spawn();
    wait_until("the file web.url", || {
        gateway.get_data_dir().join("web.url").exists()
    });
    assert!(
        run_expecting_success(gateway.build_command(&["login"])).starts_with("https://127.0.0.1:")
    );

    let other_certificate = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    fs::write(
        gateway.get_data_dir().join("web.crt"),
        other_certificate.cert.pem(),
    )
    .unwrap();
    assert!(run_expecting_failure(gateway.build_command(&["status"])).contains("certificate"));
}

#[test]
fn a_non_loopback_address_serves_https_with_a_persistent_certificate() {
    let mut gateway = Gateway::prepare("[web]\nlisten = '0.0.0.0:0'");
    let certificates = [(); 2].map(|()| {
        gateway.spawn();
        wait_until("the file web.url", || {
            gateway.get_data_dir().join("web.url").exists()
        });
        assert!(
            run_expecting_success(gateway.build_command(&["login"]))
                .starts_with("https://127.0.0.1:")
        );
        gateway.stop();
        fs::read(gateway.get_data_dir().join("web.crt")).unwrap()
    });
    assert_eq!(certificates[0], certificates[1]);
}

#[test]
fn tail_prints_matching_events_and_escapes_control_characters() {
    let (gateway, mut device) = start_with_unreachable_output("");
    let arguments = [
        "tail",
        "local",
        "--match",
        "a/+",
        "--when",
        "msg.data.startsWith('hot')",
        "-n",
        "2",
    ];
    let mut tail = gateway
        .build_command(&arguments)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("`tagferry tail` to exit", || {
        for (topic, payload) in [("b/1", "hot"), ("a/1", "cold"), ("a/1", "hot\x1b[2J")] {
            device.publish(topic, payload);
        }
        tail.try_wait().unwrap().is_some()
    });
    let text = String::from_utf8(tail.wait_with_output().unwrap().stdout).unwrap();
    let events: Vec<_> = text
        .lines()
        .map(|line| line.split_once(' ').unwrap().1)
        .collect();
    assert_eq!(events, [r"local a/1 hot\u{1b}[2J"; 2]);
    assert!(
        run_expecting_failure(gateway.build_command(&["tail", "locl"]))
            .contains("did you mean `local`?")
    );
}

#[test]
fn apply_shows_the_diff_and_locates_errors_in_the_submitted_file() {
    let (gateway, _device) = start_with_unreachable_output("");
    let (original_config, new_config_path) = (
        fs::read_to_string(gateway.config_path()).unwrap(),
        gateway.directory().join("new.toml"),
    );
    let apply = |suffix: &[&str]| {
        gateway.build_command(&[&["apply", new_config_path.to_str().unwrap()], suffix].concat())
    };
    fs::write(&new_config_path, original_config.replace("to =", "too =")).unwrap();
    assert!(run_expecting_failure(apply(&[])).contains("new.toml:4:"));

    fs::write(&new_config_path, original_config.replace("cloud", "sky")).unwrap();
    assert!(run_expecting_success(apply(&["--dry-run"])).contains("+        outputs.sky"));
    assert_eq!(
        fs::read_to_string(gateway.config_path()).unwrap(),
        original_config
    );
    assert!(
        run_expecting_success(apply(&[])).contains("started outputs.sky\nstopped outputs.cloud\n")
    );

    fs::write(gateway.config_path(), original_config).unwrap();
    assert_eq!(
        run_json_command(&gateway, &["apply"])["started"],
        json!(["outputs.cloud"])
    );
}

#[test]
fn an_orphaned_queue_exports_identically_online_and_offline() {
    let (mut gateway, mut device) = start_with_unreachable_output("");
    device.publish_all("data", generate_payloads(0..3000).chain([vec![0xff]]));
    for entry in ["routes/all", "outputs/cloud"] {
        assert_eq!(
            gateway
                .call_api("DELETE", &format!("/api/v1/{entry}"), "")
                .status,
            200
        );
    }
    let queue = &run_json_command(&gateway, &["queue", "list"])["items"][0];
    assert_eq!(
        json!([queue["name"], queue["queued"], queue["orphaned"]]),
        json!(["cloud", 3001, true])
    );
    let exported = run_expecting_success(gateway.build_command(&["queue", "export", "cloud"]));
    let payloads = parse_json_lines(&exported)
        .into_iter()
        .map(|row| row["payload"].as_str().unwrap().as_bytes().to_vec());
    assert!(payloads.eq(generate_payloads(0..3000).chain([b"/w==".to_vec()])));

    gateway.kill();
    let mut offline_export = build_tagferry_command();
    offline_export
        .args(["queue", "export", "cloud", "--data-dir"])
        .arg(gateway.get_data_dir());
    assert_eq!(run_expecting_success(offline_export), exported);
    assert!(
        run_expecting_failure(gateway.build_command(&["queue", "drop", "cloud"])).contains("--yes")
    );
    assert_eq!(
        run_json_command(&gateway, &["queue", "drop", "cloud", "--yes"])["dropped"],
        3001
    );
    gateway.launch();
    assert_eq!(
        run_json_command(&gateway, &["queue", "list"])["items"],
        json!([])
    );
}

#[test]
fn dead_letters_are_retried_online_and_offline_after_a_route_fix() {
    let (broker, port) = (Mosquitto::start(), reserve_port());
    let received = broker.subscribe("data");
    let mut gateway = Gateway::start_connected(
        &create_bridge_config(port, &broker.url())
            .replace("to =", "when = 'msg.data.m >= 0', to ="),
    );
    MqttClient::connect(port).publish_all("data", generate_payloads(0..3));
    let dead_letters = parse_json_lines(&run_expecting_success(gateway.build_command(&[
        "queue",
        "export",
        "--dead-letters",
    ])));
    assert_eq!(
        (dead_letters.len(), &dead_letters[0]["source"]),
        (3, &json!("routes.all"))
    );
    let id = |index: usize| dead_letters[index]["id"].to_string();
    let page = gateway
        .call_api(
            "GET",
            &format!("/api/v1/dead-letters?after={}&limit=1", id(0)),
            "",
        )
        .parse_json();
    assert_eq!(
        page,
        json!({ "items": [dead_letters[1]], "next": dead_letters[1]["id"] })
    );

    let fixed_route = json!({ "from": ["local"], "when": "msg.data.n >= 0", "to": ["cloud"] });
    assert_eq!(
        gateway
            .call_api(
                "PUT",
                "/api/v1/routes/all",
                &json!({ "config": fixed_route }).to_string()
            )
            .status,
        200
    );
    assert_eq!(
        run_json_command(&gateway, &["queue", "retry", &id(0)])["retried"],
        1
    );
    assert_eq!(
        run_json_command(
            &gateway,
            &["queue", "drop", "--dead-letters", "--id", &id(1), "--yes"]
        )["dropped"],
        1
    );
    gateway.stop();
    assert_eq!(
        run_json_command(&gateway, &["queue", "retry"])["retried"],
        1
    );
    gateway.launch();
    assert_eq!(received.wait_for_sequence(2), [0, 2]);
    assert_eq!(gateway.get_counter("/dead_letters"), 0);
}
