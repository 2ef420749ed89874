//! `tagferry check`, and `tagferry run` with an invalid config.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use crate::support::{Gateway, build_tagferry_command};

const VALID_CONFIG: &str = r#"
[inputs.local]
type = "mqtt-listener"
listen = "127.0.0.1:1883"

[outputs.cloud]
type = "mqtt"
url = "mqtt://broker.example.com"

[routes.all]
from = ["local"]
to = ["cloud"]
"#;

const POLLED_INPUT: &str = "inputs.bus = { type = 'modbus', url = 'tcp://127.0.0.1:502', \
    devices.a = { unit = 1, interval = '10s', points = [{ name = 'p', address = 0 }] } }";

/// Returns whether `check` succeeded, and its output with the directory removed from file names.
fn run_check(gateway: &Gateway) -> (bool, String) {
    let output = gateway.build_command(&["check"]).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (
        output.status.success(),
        text.replace(&format!("{}/", gateway.directory().display()), ""),
    )
}

#[track_caller]
fn assert_rejected(config: &str, expected: &[&str]) {
    let (passed, text) = run_check(&Gateway::prepare(config));
    assert!(!passed, "{text}");
    for part in expected {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

#[test]
fn valid_config_passes_without_connecting_or_creating_data_directory() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let gateway = Gateway::prepare(&VALID_CONFIG.replace(
        "broker.example.com",
        &server.local_addr().unwrap().to_string(),
    ));
    let (passed, text) = run_check(&gateway);
    assert!(passed, "{text}");
    assert_eq!(text, "tagferry.toml is valid: 1 input, 1 route, 1 output\n");
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
    assert!(!gateway.get_data_dir().exists());
}

#[test]
fn every_error_is_listed_with_file_line_column_key_and_hint() {
    let config = VALID_CONFIG
        .replace("listen =", "lisen =")
        .replace(
            "type = \"mqtt\"",
            "type = \"mqtt\"\nqueue = { max_size = \"lots\", when_ful = \"block\" }",
        )
        .replace("to = [\"cloud\"]", "to = [\"clod\"]");
    assert_rejected(
        &config,
        &[
            "tagferry.toml:4:1: error: inputs.local.lisen: unknown key `lisen`; did you mean `listen`?",
            "tagferry.toml:8:11: error: outputs.cloud.queue.max_size: `lots` is not a size; write it like",
            "tagferry.toml:8:30: error: outputs.cloud.queue.when_ful: unknown key `when_ful`; did you mean `when_full`?",
            "tagferry.toml:13:",
            "did you mean `cloud`?",
        ],
    );
}

#[test]
fn misspelled_sections_types_and_connections_get_a_suggestion() {
    assert_rejected("[input.a]\ntype = 'mqtt'", &["did you mean `inputs`?"]);
    assert_rejected(
        "[inputs.a]\ntype = 'MQTT'",
        &[":2:1:", "did you mean `mqtt`?"],
    );
    assert_rejected("[outputs.a]\ntype = 'mqtt'", &[":1:", "`url` is missing"]);
    assert_rejected("[[inputs]]\ntype = 'mqtt'", &["must be a table"]);
    assert_rejected("[outputs.'../a']\ntype = 'state'", &["letters, digits"]);
    assert_rejected(
        "[connections.hub]\ntype = 'nats'\nservers = ['a:1']\n[outputs.a]\ntype = 'nats'\nconnection = 'hubb'",
        &["did you mean `hub`?"],
    );
}

#[test]
fn markdown_code_fence_is_reported() {
    assert_rejected("```toml\n[outputs.a]\ntype = 'state'\n```", &["Markdown"]);
}

#[test]
fn syntax_error_has_location_and_omits_the_secret_on_its_line() {
    let (passed, text) = run_check(&Gateway::prepare("[outputs.a]\npassword = “hunter2”\n"));
    assert!(
        !passed && text.contains("tagferry.toml:2:") && text.contains("curly quotes"),
        "{text}"
    );
    assert!(!text.contains("hunter2"), "{text}");
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    let (passed, text) = run_check(&Gateway::prepare(&format!(
        "\u{feff}{}",
        VALID_CONFIG.replace('\n', "\r\n")
    )));
    assert!(passed, "{text}");
}

#[test]
fn insufficient_memory_is_rejected_with_the_required_size() {
    assert_rejected(
        &format!("[gateway]\nmemory = '8MiB'\n{VALID_CONFIG}"),
        &["gateway.memory", "set `memory = "],
    );
}

#[test]
fn required_and_default_memory_grow_with_max_message_and_output_count() {
    let outputs = |count| -> String {
        let output = |n| format!("outputs.o{n} = {{ type = 'state' }}\n");
        (0..count).map(output).collect()
    };
    let config = |count, memory| {
        format!(
            "{}[gateway]\nmax_message = '8MiB'\n{memory}",
            outputs(count)
        )
    };
    assert_rejected(&config(1, "memory = '32MiB'"), &[r#"memory = "61MiB""#]);
    assert_rejected(&config(2, "memory = '61MiB'"), &[r#"memory = "72MiB""#]);
    for (config, mib) in [(outputs(1), 32), (config(2, ""), 72)] {
        let status = Gateway::start(&config).get_status();
        assert_eq!(status["gateway"]["memory_limit_bytes"], mib << 20);
    }
}

#[test]
fn the_points_that_are_routed_to_sparkplug_count_against_the_memory() {
    let points = (0..1000).map(|index| format!("{{ name = 'p{index}', address = {index} }},"));
    let devices = (1..=100).map(|it| format!("devices.d{it} = {{ unit = {it}, profile = 'p' }}\n"));
    let config = format!(
        "[gateway]\nmemory = '32MiB'\n[profiles.p]\npoints = [{}]\n\
         [inputs.bus]\ntype = 'modbus'\nurl = 'tcp://127.0.0.1:502'\n{}\
         [outputs.scada]\ntype = 'sparkplug'\nurl = 'mqtt://127.0.0.1'\ngroup_id = 'plant'\n",
        String::from_iter(points),
        String::from_iter(devices),
    );
    let route = "[routes.all]\nfrom = ['bus']\nto = ['scada']\n";
    let (is_valid, output) = run_check(&Gateway::prepare(&format!("{config}{route}")));
    assert!(is_valid, "{output}");
    // This is enough only without the route.
    let config = config.replace("32MiB", "26MiB");
    let (is_valid, output) = run_check(&Gateway::prepare(&config));
    assert!(is_valid, "{output}");
    assert_rejected(&(config + route), &["gateway.memory"]);
}

#[test]
fn two_connectors_cannot_share_an_edge_node_id_or_a_listening_address() {
    let output = "{ type = 'sparkplug', url = 'mqtt://127.0.0.1', group_id = 'plant' }";
    let config = format!("outputs.a = {output}\noutputs.b = {output}");
    assert_rejected(&config, &["`outputs.a` already uses the edge node `plant/"]);
    let (is_valid, text) = run_check(&Gateway::prepare(&config.replacen("plant", "other", 1)));
    assert!(is_valid, "{text}");

    let server = "{ type = 'modbus', listen = '127.0.0.1:5020', points = [{ source = 'bus/a/p', address = 0 }] }";
    let config = format!("{POLLED_INPUT}\nservers.a = {server}\nservers.b = {server}");
    assert_rejected(
        &config,
        &["`servers.a` already uses the address 127.0.0.1:5020"],
    );
}

#[test]
fn a_server_warns_of_a_max_age_below_the_poll_interval() {
    for (max_age, is_warning_expected) in [("5s", true), ("15s", false)] {
        let (is_valid, text) = run_check(&Gateway::prepare(&format!(
            "{POLLED_INPUT}\n[servers.a]\ntype = 'modbus'\nlisten = '127.0.0.1:5020'\n\
             max_age = '{max_age}'\npoints = [{{ source = 'bus/a/p', address = 0 }}]"
        )));
        assert!(is_valid, "{text}");
        assert_eq!(
            text.contains("polled every 10s"),
            is_warning_expected,
            "{text}"
        );
    }
}

#[test]
fn an_influxdb_url_with_the_path_of_the_api_is_rejected() {
    for path in ["write", "api/v2", "api/v2/", "api/v2/write"] {
        let config = format!(
            "[outputs.db]\ntype = 'influxdb'\nurl = 'http://127.0.0.1:8086/{path}'\ndatabase = 'a'"
        );
        assert_rejected(&config, &["only the server's address"]);
    }
}

#[test]
fn one_connector_of_every_type_fits_in_32_mib() {
    let config = r#"
        [gateway]
        memory = "32MiB"
        [inputs]
        bus = { type = "modbus", url = "tcp://127.0.0.1:502", devices.a = { unit = 1, points = [{ name = "a", address = 0, write = true }] } }
        local = { type = "mqtt-listener", listen = "127.0.0.1:1883" }
        sensors = { type = "mqtt", url = "mqtt://127.0.0.1:1884", topics = ["sensors/#"] }
        plant = { type = "nats", servers = ["127.0.0.1:4222"], subjects = ["factory.>"] }
        orders = { type = "nats", servers = ["127.0.0.1:4222"], subjects = ["orders.*"], jetstream = { mode = "pull" } }
        [outputs]
        cloud = { type = "mqtt", url = "mqtt://127.0.0.1:1885" }
        hub = { type = "nats", servers = ["127.0.0.1:4222"] }
        hook = { type = "http", url = "http://127.0.0.1:9000/events" }
        state = { type = "state" }
    "#;
    let (passed, text) = run_check(&Gateway::prepare(config));
    assert!(passed, "{text}");
}

#[test]
fn config_over_the_size_limit_is_rejected() {
    assert_rejected(&"# padding\n".repeat(300_000), &["over the limit of 2MiB"]);
}

#[test]
fn variables_expand_to_strings_and_numbers_and_unknown_variable_is_reported() {
    let config = r#"
        [gateway.vars]
        host = "meter.example.com"
        unit = 7

        [inputs.bus]
        type = "modbus"
        url = "tcp://${vars.host}:502"
        devices.meter = { unit = "${vars.unit}", points = [{ name = "a", address = 0, type = "u16" }] }
    "#;
    let (passed, text) = run_check(&Gateway::prepare(config));
    assert!(passed, "{text}");
    assert_rejected(
        &config.replace("vars.unit", "vars.unt"),
        &["`unt` is not set", "did you mean `unit`?"],
    );
}

#[test]
fn error_in_profile_file_is_located_in_that_file() {
    let gateway = Gateway::prepare(
        "[profiles.meter]\nfile = 'meter.toml'\n\
         [inputs.bus]\ntype = 'modbus'\nurl = 'tcp://meter.example.com'\n\
         devices.a = { unit = 1, profile = 'meter' }",
    );
    let profile = "points = [\n  { name = 'a', adress = 0, type = 'u16' },\n]";
    fs::write(gateway.directory().join("meter.toml"), profile).unwrap();
    let (passed, text) = run_check(&gateway);
    assert!(!passed, "{text}");
    assert!(text.starts_with("meter.toml:2:17: error"), "{text}");
}

#[test]
fn errors_in_long_point_list_have_correct_line_numbers() {
    let points: String = (0..2000)
        .map(|n| format!("{{ name = 'p{n}', address = {n} }},\n"))
        .collect();
    let config = format!(
        "gateway.vars.last = 1999\n[inputs.bus]\ntype = 'modbus'\nurl = 'tcp://meter.example.com'\n\
         devices.a.unit = 1\ndevices.a.points = [\n{}]",
        points.replace("= 1999", "= '${vars.last}'")
    );
    let (passed, text) = run_check(&Gateway::prepare(&config));
    assert!(passed, "{text}");
    assert_rejected(
        &config
            .replace("'p7', address", "'p7', adress")
            .replace("= 1500 ", "= 'x' "),
        &[
            ":14:1: error: inputs.bus.devices.a.points[7].adress: unknown key `adress`; did you mean `address`?",
            ":1507:1:",
        ],
    );
}

#[test]
fn run_exits_on_invalid_config_without_creating_data_directory() {
    let gateway = Gateway::prepare(&VALID_CONFIG.replace("url =", "uri ="));
    let output = gateway.build_command(&["run"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("did you mean `url`?"));
    assert!(!gateway.get_data_dir().exists());
}

#[test]
fn the_shipped_example_is_valid() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/example.toml");
    let output = build_tagferry_command()
        .args(["check", "--config"])
        .arg(example)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
