//! The page, in a real browser.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tagferry::connectors::modbus::simulator;
use tokio::runtime::Runtime;

use crate::support::{Gateway, Mosquitto};

const MARKUP: &str = "<img/src=x/onerror=alert(1)>";
const PASSWORD: &str = "typed-into-the-form";

/// Runs a script in `tests/browser` against `gateway`, and panics with its output if it fails.
pub(crate) fn run_browser_script(file_name: &str, gateway: &Gateway, environment: &[(&str, &str)]) {
    let link = gateway
        .call_api("POST", "/api/v1/login-link", "")
        .parse_json();
    let output = Command::new("node")
        .arg(format!(
            "{}/tests/browser/{file_name}",
            env!("CARGO_MANIFEST_DIR")
        ))
        .env("LOGIN_LINK", link["url"].as_str().unwrap())
        .env("TOKEN", gateway.read_token())
        .envs(environment.iter().copied())
        .output()
        .expect("cannot start node; use tests/run");
    let log = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&log));
}

/// Serves a simulated meter, and returns its URL.
fn start_meter(runtime: &Runtime) -> String {
    let meter = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let meter_url = format!("tcp://{}", meter.local_addr().unwrap());
    runtime.spawn(simulator::serve_meter(meter));
    meter_url
}

#[test]
fn commissioning_and_rollback_work_from_the_page() {
    let runtime = Runtime::new().unwrap();
    let meter_url = start_meter(&runtime);
    let broker = Mosquitto::start();
    let readings = broker.subscribe("site/meter");
    let retained = Command::new("mosquitto_pub")
        .args([
            "-h",
            "127.0.0.1",
            "-p",
            &broker.port.to_string(),
            "-q",
            "1",
            "-r",
        ])
        .args(["-t", &format!("sensors/{MARKUP}")])
        .args(["-m", &json!({ "note": MARKUP }).to_string()])
        .status();
    assert!(retained.unwrap().success());
    let gateway = Gateway::start("");
    run_browser_script(
        "commission.js",
        &gateway,
        &[
            ("METER_URL", &meter_url),
            ("BROKER_URL", &broker.url()),
            ("MARKUP", MARKUP),
            ("PASSWORD", PASSWORD),
        ],
    );

    let first = readings.wait_for_count(1)[0].parse_json();
    assert_eq!(
        first["values"]["limit"], 42,
        "point added in the form and then written"
    );
    let frequency = first["values"]["frequency"].as_f64().unwrap();
    assert!((49.0..51.0).contains(&frequency), "imported: {first}");
    readings.wait_for_match(|message| message.parse_json()["bad"]["frequency"] == "exception_02");
    let after_rollback = broker.subscribe("site/meter");
    after_rollback
        .wait_for_match(|message| message.parse_json()["values"]["frequency"].is_number());
    let config = fs::read_to_string(gateway.config_path()).unwrap();
    assert!(config.contains(PASSWORD), "{config}");
}

#[test]
fn edge_processing_is_edited_and_previewed_from_the_page() {
    let runtime = Runtime::new().unwrap();
    let meter_url = start_meter(&runtime);
    // More alarm instances than fit on one page.
    let slots: String = (0..60)
        .map(|index| format!("devices.slot{index}.profile = 'slot'\n"))
        .collect();
    let gateway = Gateway::start(&format!(
        r#"
        [inputs.bus]
        type = "modbus"
        url = "{meter_url}"
        devices.meter.interval = "200ms"
        devices.meter.points = [{{ name = "limit", address = 12 }}, {{ name = "absent", address = 6000 }}]

        [profiles.slot]
        points = [{{ name = "load", expr = "a", sources.a = "bus/meter/limit" }}]

        [inputs.rack]
        type = "computed"
        {slots}

        [inputs.local]
        type = "mqtt-listener"
        listen = "127.0.0.1:0"

        [outputs.cloud]
        type = "mqtt"
        url = "mqtt://127.0.0.1"
        enabled = false
        "#
    ));
    run_browser_script("processing.js", &gateway, &[("MARKUP", MARKUP)]);

    let mut document = gateway
        .call_api("GET", "/api/v1/config.json", "")
        .parse_json();
    let config = document["config"].take();
    let sources = json!({ "a": "bus/meter/limit", "b": "bus/meter/limit" });
    assert_eq!(
        config["inputs"]["calc"]["devices"]["site"]["points"],
        json!([{ "name": "total", "units": "kW", "sources": sources, "expr": "a + b" }])
    );
    assert_eq!(
        config["routes"]["summary"]["aggregate"],
        json!({ "window": "1m", "points": { "total": ["last"] } })
    );
    assert_eq!(
        ["split", "retain", "priority"].map(|key| config["routes"]["each"][key].clone()),
        [json!("msg.data.readings"), json!(true), json!("high")]
    );
}

#[test]
fn a_server_is_added_and_its_map_exported_from_the_page() {
    let runtime = Runtime::new().unwrap();
    let gateway = Gateway::start(&format!(
        "[inputs.bus]\ntype = 'modbus'\nurl = '{}'\n\
         devices.meter.points = [{{ name = 'limit', address = 12, write = true }}]\n",
        start_meter(&runtime)
    ));
    let listen = format!("127.0.0.1:{}", crate::support::reserve_port());
    run_browser_script("server.js", &gateway, &[("LISTEN", &listen)]);

    let entry = gateway
        .call_api("GET", "/api/v1/servers/hmi", "")
        .parse_json();
    let points = json!([
        { "source": "bus/meter/limit", "address": 0, "type": "f32", "write": true },
        { "source": "bus/meter/limit", "address": 2 },
    ]);
    assert_eq!(
        entry["config"],
        json!({ "type": "modbus", "listen": listen, "points": points })
    );
}

#[test]
fn saving_an_entry_preserves_an_omitted_point_list() {
    let gateway = Gateway::start(
        r#"
        [inputs.bus]
        type = "modbus"
        url = "rtu:///dev/null"
        enabled = false
        devices.a.points = [{ name = "v", address = 8 }] # kept
        "#,
    );
    let read_input = |query: &str| -> Value {
        let path = format!("/api/v1/config.json{query}");
        gateway.call_api("GET", &path, "").parse_json()["config"]["inputs"]["bus"].take()
    };
    let put_input = |name: &str, config: &Value| {
        let body = json!({ "config": config }).to_string();
        gateway
            .call_api("PUT", &format!("/api/v1/inputs/{name}"), &body)
            .status
    };
    let mut bus = read_input("?points=false");
    assert_eq!(bus["devices"]["a"]["points"], "unchanged");
    bus["devices"]["a"]["unit"] = 7.into();
    assert_eq!(
        [put_input("bus", &bus), put_input("copy", &bus)],
        [200, 422]
    );
    let device = json!({ "points": [{ "name": "v", "address": 8 }], "unit": 7 });
    assert_eq!(read_input("")["devices"]["a"], device);
}

#[test]
fn connector_types_report_their_capabilities_and_a_public_extension() {
    let gateway = Gateway::start("");
    let response = gateway
        .call_api("GET", "/api/v1/connector-types", "")
        .parse_json();
    let connector_types = response["items"].as_array().unwrap();
    let find_type = |name: &str| {
        connector_types
            .iter()
            .find(|item| item["name"] == name)
            .unwrap()
    };
    let get_capabilities = |name: &str| {
        ["has_input", "has_output", "has_points"].map(|field| find_type(name)[field].clone())
    };
    assert_eq!(get_capabilities("modbus"), [true, false, true]);
    assert_eq!(get_capabilities("mqtt"), [true, true, false]);
    assert_eq!(get_capabilities("http"), [false, true, false]);
    assert_eq!(find_type("mqtt")["extension"], Value::Null);

    let url = find_type("modbus")["extension"].as_str().unwrap();
    let module = gateway.send_request("GET", &format!("/{url}"), &[], "");
    assert_eq!(module.status, 200);
    assert!(module.body.contains("export default"), "{module:?}");
}

#[test]
fn route_targets_are_outputs_and_inputs_that_accept_messages() {
    let gateway = Gateway::start(
        r#"
        inputs.bus = { type = "modbus", url = "rtu:///dev/null", enabled = false }
        inputs.local = { type = "mqtt-listener", listen = "127.0.0.1:0", enabled = false }
        inputs.remote = { type = "mqtt", url = "mqtt://127.0.0.1", topics = ["a"], enabled = false }
        inputs.totals = { type = "computed", devices.site.points = [{ name = "one", expr = "1" }] }
        outputs.latest = { type = "state" }
        "#,
    );
    let targets = gateway
        .call_api("GET", "/api/v1/route-targets", "")
        .parse_json();
    assert_eq!(targets["items"], json!(["latest", "bus", "local"]));
}
