//! Changing the config of a running gateway.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Gateway, HttpResponse, Mosquitto, MqttClient, Proxy, generate_payloads, reserve_port,
    wait_until,
};

const CONFIG_PATH: &str = "/api/v1/config";

/// An output with a secret, which never connects.
fn create_offline_output_config() -> String {
    format!(
        "# Pump house\n\n[outputs.cloud]\ntype = \"mqtt\"\nurl = \"mqtt://127.0.0.1:{}\"\n\
         username = \"ann\"\npassword = \"hunter2\"   # from IT\nkeep_alive = \"30s\"\n",
        reserve_port()
    )
}

fn read_config_file(gateway: &Gateway) -> String {
    fs::read_to_string(gateway.config_path()).unwrap()
}

#[track_caller]
fn expect_accepted(response: HttpResponse) -> Value {
    assert_eq!(response.status, 200, "{}", response.body);
    response.parse_json()
}

/// Asserts status 422, and returns the key of the first diagnostic.
#[track_caller]
fn expect_rejected_key(response: HttpResponse) -> Value {
    assert_eq!(response.status, 422, "{}", response.body);
    response.parse_json()["diagnostics"][0]["key"].take()
}

fn get_config_and_etag(gateway: &Gateway) -> (String, String) {
    let response = gateway.call_api("GET", CONFIG_PATH, "");
    (
        response.body,
        response.headers["etag"].to_str().unwrap().to_owned(),
    )
}

fn put_with_precondition(
    gateway: &Gateway,
    condition: (&str, &str),
    path: &str,
    body: &str,
) -> HttpResponse {
    let bearer = format!("Bearer {}", gateway.read_token());
    gateway.send_request("PUT", path, &[("Authorization", &bearer), condition], body)
}

#[test]
fn fifty_changes_under_load_lose_no_event_and_restart_no_other_connector() {
    let broker = Mosquitto::start();
    let subscribers = ["steady/#", "busy/#"].map(|filter| broker.subscribe(filter));
    let (port, steady_proxy) = (reserve_port(), Proxy::start(broker.port));
    let gateway = Gateway::start_connected(&format!(
        r#"
        inputs.local = {{ type = "mqtt-listener", listen = "127.0.0.1:{port}" }}
        outputs.steady = {{ type = "mqtt", url = "mqtt://127.0.0.1:{}" }}
        outputs.busy = {{ type = "mqtt", url = "{}", keep_alive = "100s" }}
        routes.steady = {{ from = ["local"], topic = "steady/n", to = ["steady"] }}
        routes.busy = {{ from = ["local"], topic = "busy/n", to = ["busy"] }}
        "#,
        steady_proxy.port,
        broker.url(),
    ));
    let is_done = AtomicBool::new(false);
    let (sent, acknowledged) = std::thread::scope(|scope| {
        // The client never reconnects, so one closed connection would leave events unacknowledged.
        let publisher = scope.spawn(|| {
            let mut client = MqttClient::connect(port);
            client.max_in_flight = 20;
            let mut sent = 0;
            let load = generate_payloads(0..u64::MAX).take_while(|_| !is_done.load(Relaxed));
            let acknowledged = client.publish_all("n", load.inspect(|_| sent += 1));
            (sent, acknowledged)
        });
        let changes =
            scope.spawn(|| (0..50).for_each(|round| change_under_load(&gateway, &broker, round)));
        let outcome = changes.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
        publisher.join().unwrap()
    });
    assert_eq!(sent, acknowledged);
    for subscriber in &subscribers {
        assert_eq!(
            subscriber.wait_for_sequence(sent - 1),
            Vec::from_iter(0..sent)
        );
    }
    assert_eq!(steady_proxy.count_connections(), 1);
    assert_eq!(gateway.get_counter("/outputs/steady/restarts"), 0);
}

fn change_under_load(gateway: &Gateway, broker: &Mosquitto, round: u64) {
    let received = gateway.get_counter("/inputs/local/received");
    gateway.wait_for_status("/inputs/local/received", |now| {
        now.as_u64() > Some(received)
    });
    let put = |path: &str, config: Value| {
        gateway.call_api("PUT", path, &json!({ "config": config }).to_string())
    };
    let mqtt =
        json!({ "type": "mqtt", "url": broker.url(), "keep_alive": format!("{}s", 10 + round) });
    let (response, expected) = match round % 5 {
        0 => (
            put("/api/v1/outputs/extra", mqtt),
            json!([["outputs.extra"], [], []]),
        ),
        1 => (
            put("/api/v1/outputs/busy", mqtt),
            json!([[], ["outputs.busy"], []]),
        ),
        2 => (
            gateway.call_api("DELETE", "/api/v1/outputs/extra", ""),
            json!([[], [], ["outputs.extra"]]),
        ),
        3 => {
            let route =
                json!({ "from": ["local"], "topic": format!("busy/{round}"), "to": ["busy"] });
            (put("/api/v1/routes/busy", route), json!([[], [], []]))
        }
        _ => {
            let text = get_config_and_etag(gateway)
                .0
                .replace(&format!("\"{}s\"", 7 + round), "\"100s\"");
            (
                gateway.call_api("PUT", CONFIG_PATH, &text),
                json!([[], ["outputs.busy"], []]),
            )
        }
    };
    let change = expect_accepted(response);
    assert_eq!(change["changed"], true);
    assert_eq!(
        json!([change["started"], change["restarted"], change["stopped"]]),
        expected
    );
}

#[test]
fn entry_round_trip_preserves_secrets_and_comments_and_leaks_no_secret() {
    let gateway = Gateway::start(&create_offline_output_config());
    let before = read_config_file(&gateway);
    let same =
        expect_accepted(gateway.call_api("PUT", CONFIG_PATH, &get_config_and_etag(&gateway).0));
    assert_eq!(
        (&same["changed"], &same["restarted"]),
        (&json!(false), &json!([]))
    );

    let mut entry = expect_accepted(gateway.call_api("GET", "/api/v1/outputs/cloud", ""));
    assert_eq!(entry["config"]["password"], "********");
    entry["config"]["keep_alive"] = json!("45s");
    let change =
        expect_accepted(gateway.call_api("PUT", "/api/v1/outputs/cloud", &entry.to_string()));
    assert_eq!(read_config_file(&gateway), before.replace("30s", "45s"));
    assert!(
        change["diff"]
            .as_str()
            .unwrap()
            .contains("+keep_alive = \"45s\"")
    );

    let wrong_type = read_config_file(&gateway)
        + "[inputs.plant]\ntype = 'nats'\nsubjects = ['a']\ntls = 'nats://a:hunter2@b'\n";
    let mut response_text =
        gateway.call_api("PUT", CONFIG_PATH, &wrong_type).body + &change.to_string();
    for path in [
        "config",
        "config.json",
        "history/1",
        "history/2",
        "diagnostics",
        "status",
    ] {
        let response = gateway.call_api("GET", &format!("/api/v1/{path}"), "");
        assert_eq!(response.status, 200);
        response_text += &response.body;
    }
    assert!(!(response_text + &gateway.read_log()).contains("hunter2"));
}

#[test]
fn stored_secret_is_not_sent_to_a_new_address() {
    let gateway = Gateway::start(&create_offline_output_config());
    let other_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut entry = expect_accepted(gateway.call_api("GET", "/api/v1/outputs/cloud", ""));
    entry["config"]["url"] = json!(format!("mqtt://{}", other_listener.local_addr().unwrap()));
    for (method, path) in [
        ("PUT", "/api/v1/outputs/cloud"),
        ("POST", "/api/v1/outputs/cloud/detect"),
    ] {
        let key = expect_rejected_key(gateway.call_api(method, path, &entry.to_string()));
        assert_eq!(key, json!(["outputs", "cloud", "password"]));
    }
    other_listener.set_nonblocking(true).unwrap();
    assert!(other_listener.accept().is_err());
}

#[test]
fn invalid_change_is_rejected_with_its_key_and_has_no_effect() {
    let gateway = Gateway::start(&create_offline_output_config());
    let outside = tempfile::NamedTempFile::new().unwrap();
    let (before, text) = (read_config_file(&gateway), get_config_and_etag(&gateway).0);
    let password = json!(["outputs", "cloud", "password"]);
    for (old, new, key) in [
        ("30s", "soon", json!(["outputs", "cloud", "keep_alive"])),
        (
            "listen = \"127.0.0.1",
            "listen = \"127.0.0.2",
            json!(["web"]),
        ),
        (
            "# Pump house",
            "gateway.data_dir = 'other'",
            json!(["gateway", "data_dir"]),
        ),
        (
            "# Pump house",
            "gateway.allow_env = ['MINE']",
            json!(["gateway", "allow_env"]),
        ),
        ("\"********\"", "{ env = 'MINE' }", password.clone()),
        (
            "\"********\"",
            "{ file = 'data/admin.token' }",
            password.clone(),
        ),
        (
            "\"********\"",
            &format!("{{ file = {:?} }}", outside.path()),
            password.clone(),
        ),
    ] {
        assert_eq!(
            expect_rejected_key(gateway.call_api("PUT", CONFIG_PATH, &text.replace(old, new))),
            key
        );
    }
    let bearer = format!("Bearer {}", gateway.read_token());
    let as_curl = [
        ("Authorization", &*bearer),
        ("Content-Type", "application/x-www-form-urlencoded"),
    ];
    assert_eq!(
        gateway
            .send_request("PUT", CONFIG_PATH, &as_curl, &text.replace('\n', ""))
            .status,
        400
    );
    let dry_run =
        expect_accepted(gateway.call_api("DELETE", "/api/v1/outputs/cloud?dry_run=true", ""));
    assert!(
        dry_run["diff"]
            .as_str()
            .unwrap()
            .contains("-[outputs.cloud]")
    );
    assert_eq!(
        gateway
            .call_api("DELETE", "/api/v1/outputs/cloud?dryrun=true", "")
            .status,
        400
    );
    assert_eq!(
        put_with_precondition(
            &gateway,
            ("If-None-Match", "*"),
            "/api/v1/outputs/cloud",
            "{}"
        )
        .status,
        412
    );
    assert_eq!(read_config_file(&gateway), before);
    assert_eq!(gateway.get_status()["outputs"]["cloud"]["enabled"], true);
}

#[test]
fn stale_etag_is_rejected_and_unread_file_edit_is_not_overwritten() {
    let gateway = Gateway::start(&create_offline_output_config());
    let (text, first_etag) = get_config_and_etag(&gateway);
    expect_accepted(put_with_precondition(
        &gateway,
        ("If-Match", &first_etag),
        CONFIG_PATH,
        &text.replace("30s", "31s"),
    ));
    assert_eq!(
        put_with_precondition(&gateway, ("If-Match", &first_etag), CONFIG_PATH, &text).status,
        412
    );

    let second_etag = get_config_and_etag(&gateway).1;
    let edited_text = read_config_file(&gateway).replace("31s", "32s");
    fs::write(gateway.config_path(), &edited_text).unwrap();
    assert_eq!(
        put_with_precondition(&gateway, ("If-Match", &second_etag), CONFIG_PATH, &text).status,
        412
    );
    assert_eq!(gateway.call_api("PUT", CONFIG_PATH, &text).status, 409);
    assert_eq!(
        gateway
            .call_api("PUT", "/api/v1/outputs/cloud", r#"{"enabled":false}"#)
            .status,
        409
    );
    assert_eq!(read_config_file(&gateway), edited_text);

    let document = expect_accepted(gateway.call_api("GET", "/api/v1/config.json", ""));
    assert!(
        document["unapplied"]
            .as_str()
            .unwrap()
            .contains("+keep_alive = \"32s\"")
    );
    let precondition = ("If-Match", document["revision"].as_str().unwrap());
    expect_accepted(put_with_precondition(
        &gateway,
        precondition,
        "/api/v1/outputs/cloud",
        r#"{"enabled":false}"#,
    ));
    assert_eq!(
        read_config_file(&gateway),
        edited_text.replace("\"32s\"\n", "\"32s\"\nenabled = false\n")
    );
    assert_eq!(gateway.get_status()["outputs"]["cloud"]["enabled"], false);
}

#[test]
fn sighup_applies_a_valid_file_and_raises_an_alarm_for_an_invalid_one() {
    let gateway = Gateway::start(&create_offline_output_config());
    let valid_text = read_config_file(&gateway);
    let reload = |text: String| {
        fs::write(gateway.config_path(), text).unwrap();
        gateway.process().send_signal(Signal::HUP);
    };
    reload(valid_text.replace("\"hunter2\"", "hunter2"));
    gateway.wait_for_alarm("config", "invalid_file", true);
    assert!(gateway.get_status()["outputs"]["cloud"].is_object());
    assert!(!(get_config_and_etag(&gateway).0 + &gateway.read_log()).contains("hunter2"));

    reload(
        valid_text
            .replace("cloud", "sky")
            .replace("listen = \"127.0.0.1", "listen = \"127.0.0.2"),
    );
    gateway.wait_for_status("/outputs/sky", Value::is_object);
    gateway.wait_for_alarm("config", "invalid_file", false);
    wait_until("the warning", || {
        gateway
            .read_log()
            .contains("web: this change takes effect at the next start")
    });
}

#[test]
fn history_survives_a_kill_and_rollback_restores_the_secret() {
    let mut gateway = Gateway::start(&create_offline_output_config());
    let first = read_config_file(&gateway);
    expect_accepted(gateway.call_api("DELETE", "/api/v1/outputs/cloud", ""));
    gateway.kill();
    gateway.launch();
    assert_eq!(gateway.get_status()["outputs"], json!({}));

    let change = expect_accepted(gateway.call_api("POST", "/api/v1/history/1/rollback", ""));
    assert_eq!(
        (&change["started"], read_config_file(&gateway)),
        (&json!(["outputs.cloud"]), first)
    );
    let history = expect_accepted(gateway.call_api("GET", "/api/v1/history", ""));
    let rows = history["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["number"], it["origin"], it["current"]]));
    assert_eq!(
        Value::from_iter(rows),
        json!([
            [3, "rollback to 1", true],
            [2, "api", false],
            [1, "start", false]
        ])
    );
}

#[test]
fn deleted_revision_is_logged_once_and_its_number_is_not_reused() {
    let mut gateway = Gateway::start(&create_offline_output_config());
    for seconds in ["31s", "32s", "33s"] {
        let text = get_config_and_etag(&gateway).0 + &format!("# {seconds}\n");
        expect_accepted(gateway.call_api("PUT", CONFIG_PATH, &text));
    }
    gateway.stop();
    let files = [1, 2, 3, 4].map(|n| format!("config/history/{n}.toml"));
    for deleted_index in [0, 1, 3] {
        fs::remove_file(gateway.get_data_dir().join(&files[deleted_index])).unwrap();
    }
    for _ in 0..2 {
        gateway.launch();
        let history = expect_accepted(gateway.call_api("GET", "/api/v1/history", ""));
        let numbers = history["items"].as_array().unwrap().iter();
        assert_eq!(Vec::from_iter(numbers.map(|it| &it["number"])), [5, 3]);
        gateway.stop();
    }
    let reports = files.map(|file| {
        gateway
            .read_log()
            .matches(&format!("{file} is missing"))
            .count()
    });
    assert_eq!(reports, [1, 1, 0, 1]);
}

#[test]
fn saving_one_of_ten_thousand_points_uses_bounded_memory_and_changes_one_line() {
    let point = |n| format!("{{ name = 'p{n}', address = {n}, scale = 10.0, units = 'V' }},\n");
    let points = String::from_iter((0..100).map(point));
    let devices = (0..100).map(|n| format!("devices.d{n}.points = [\n{points}]\n"));
    let gateway = Gateway::start(&format!(
        "[inputs.bus]\ntype = 'modbus'\nurl = 'tcp://127.0.0.1:{}'\nenabled = false\n{}",
        reserve_port(),
        String::from_iter(devices)
    ));
    let before = read_config_file(&gateway);
    let mut entry = expect_accepted(gateway.call_api("GET", "/api/v1/inputs/bus", ""));
    entry["config"]["devices"]["d0"]["points"][77]["address"] = 777.into();
    let browser_json = entry.to_string().replace("10.0", "10");

    // This resets the peak resident size to the current size.
    let process = gateway.process();
    fs::write(format!("/proc/{}/clear_refs", process.pid()), "5").unwrap();
    let baseline_kib = process.read_status_field("VmHWM");
    expect_accepted(gateway.call_api("PUT", "/api/v1/inputs/bus", &browser_json));
    let extra_kib = process.read_status_field("VmHWM") - baseline_kib;
    assert!(extra_kib < 14 * 1024, "{extra_kib} KiB");
    assert!(read_config_file(&gateway) == before.replacen("address = 77,", "address = 777,", 1));
}
