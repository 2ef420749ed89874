//! The `state` output and its API.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use url::form_urlencoded::byte_serialize;

use crate::support::{Disk, Gateway, MqttClient, generate_payloads, reserve_port};

const ROOT: &str = r#".namespace{.name=="eda"}"#;

/// Topic `items` is stored by `n` in a namespace, `gone` deletes there, and `raw/#` is stored by topic.
fn start_gateway() -> (Gateway, MqttClient) {
    start_gateway_in("data".as_ref())
}

fn start_gateway_in(data_dir: &Path) -> (Gateway, MqttClient) {
    let port = reserve_port();
    let gateway = Gateway::start_connected(&format!(
        r#"
        [gateway]
        data_dir = {data_dir:?}

        [inputs.local]
        type = "mqtt-listener"
        listen = "127.0.0.1:{port}"

        [outputs.eda]
        type = "state"
        reconnect_delay = "50ms"
        namespace = "eda"

        [outputs.plain]
        type = "state"

        [routes.items]
        from = ["local"]
        match = "items"
        path = '.items[id="{{{{ .msg.data.n }}}}"]'
        to = ["eda"]

        [routes.gone]
        from = ["local"]
        match = "gone"
        path = '.items[id="{{{{ .msg.data.n }}}}"]'
        data = ""
        to = ["eda"]

        [routes.raw]
        from = ["local"]
        match = "raw/#"
        to = ["plain"]
        "#
    ));
    (gateway, MqttClient::connect(port))
}

fn format_state_url(name: &str, value: &str) -> String {
    format!("/api/v1/state?{name}={}", url_encode(value))
}

fn url_encode(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}

/// Returns the paths and values of all pages.
fn list_entries(gateway: &Gateway, prefix: &str) -> Vec<(String, Value)> {
    let (mut entries, mut after) = (Vec::new(), String::new());
    loop {
        let page = gateway
            .call_api("GET", &(format_state_url("prefix", prefix) + &after), "")
            .parse_json();
        let items = page["items"].as_array().unwrap().iter();
        entries.extend(items.map(|item| {
            (
                item["path"].as_str().unwrap().to_owned(),
                item["data"].clone(),
            )
        }));
        match page["next"].as_str() {
            Some(next) => after = format!("&after={}", url_encode(next)),
            None => return entries,
        }
    }
}

fn format_item_path(id: &str) -> String {
    format!(r#"{ROOT}.items[id="{id}"]"#)
}

#[test]
fn latest_value_is_stored_by_path_and_ids_are_escaped() {
    let (gateway, mut client) = start_gateway();
    let value_with_quotes = json!({ "n": "x\"].other[id=\"1" });
    client.publish("items", r#"{"n":1,"v":"old"}"#);
    client.publish("items", r#"{"n":1,"v":18446744073709551615}"#);
    client.publish("items", value_with_quotes.to_string());
    gateway.wait_for_value("/outputs/eda/delivered", 3);
    let expected = [
        (format_item_path("1"), json!({ "n": 1, "v": u64::MAX })),
        (format_item_path(r#"x\"].other[id=\"1"#), value_with_quotes),
    ];
    assert_eq!(list_entries(&gateway, ROOT), expected);

    let page = gateway
        .call_api("GET", "/api/v1/state?limit=1", "")
        .parse_json();
    assert_eq!(page["next"], format_item_path("1"));
    chrono::DateTime::parse_from_rfc3339(page["items"][0]["updated"].as_str().unwrap()).unwrap();
    assert_eq!(
        gateway.send_request("GET", "/api/v1/state", &[], "").status,
        401
    );
}

#[test]
fn text_is_stored_as_a_string_and_binary_is_dead_lettered() {
    let (gateway, mut client) = start_gateway();
    client.publish("raw/blob", [0xff, 0]);
    client.publish("raw/door", "OPEN");
    gateway.wait_for_value("/outputs/plain/delivered", 1);
    gateway.wait_for_value("/dead_letters", 1);
    assert_eq!(
        list_entries(&gateway, ""),
        [("raw/door".to_owned(), json!("OPEN"))]
    );
}

#[test]
fn deletions_by_a_route_and_by_the_api_are_durable() {
    let (mut gateway, mut client) = start_gateway();
    client.publish_all("items", generate_payloads(8..13));
    client.publish("gone", r#"{"n":8}"#);
    gateway.wait_for_value("/outputs/eda/delivered", 6);
    gateway.stop();
    gateway.launch();

    let delete = |url: &str| gateway.call_api("DELETE", url, "");
    assert_eq!(delete("/api/v1/state").status, 400);
    assert_eq!(delete("/api/v1/state?path=a&prefix=").status, 400);
    assert_eq!(
        delete(&format_state_url("path", &format_item_path("8"))).parse_json()["deleted"],
        0
    );
    assert_eq!(
        delete(&format_state_url("path", &format_item_path("10"))).parse_json()["deleted"],
        1
    );
    let prefix = format!(r#"{ROOT}.items[id="1"#);
    assert_eq!(
        delete(&format_state_url("prefix", &prefix)).parse_json()["deleted"],
        2
    );
    gateway.kill();
    gateway.launch();
    assert_eq!(
        list_entries(&gateway, ""),
        [(format_item_path("9"), json!({ "n": 9 }))]
    );
}

#[test]
fn every_acknowledged_path_survives_a_kill() {
    let (mut gateway, mut client) = start_gateway();
    assert_eq!(
        client.publish_all("items", generate_payloads(0..10_000)),
        10_000
    );
    gateway.kill();
    gateway.launch();
    gateway.wait_for_value("/outputs/eda/paths", 10_000);
    let mut expected: Vec<_> = (0..10_000)
        .map(|n| (format_item_path(&n.to_string()), json!({ "n": n })))
        .collect();
    expected.sort_by(|a, b| a.0.cmp(&b.0));
    assert!(list_entries(&gateway, ROOT) == expected);
}

#[test]
fn delivered_paths_survive_a_power_cut() {
    let Some(disk) = Disk::new(128) else { return };
    // Before the first flush, and after several.
    for range in [0..50, 50..9000, 9000..9001] {
        let (mut gateway, mut client) = start_gateway_in(&disk.path());
        client.publish_all("items", generate_payloads(range.clone()));
        gateway.wait_for_value("/outputs/eda/paths", range.end);
        disk.cut_power();
        gateway.kill();
        disk.power_on();

        // Remove the queue, so that redelivery cannot hide a loss.
        fs::remove_dir_all(disk.path().join("store")).unwrap();
        gateway.launch();
        assert_eq!(list_entries(&gateway, ROOT).len() as u64, range.end);
        assert!(!gateway.read_log().contains("found damage"));
    }
}

#[test]
fn queries_work_on_a_full_disk_and_writes_resume_afterwards() {
    let Some(disk) = Disk::new(64) else { return };
    let (mut gateway, mut client) = start_gateway_in(&disk.path());
    client.publish_all("items", generate_payloads(0..50));
    gateway.wait_for_value("/outputs/eda/delivered", 50);
    gateway.kill();
    let filler = disk.fill();
    gateway.launch();
    assert_eq!(list_entries(&gateway, ROOT).len(), 50);
    drop(filler);
    gateway.wait_until_connected();
    let deleted = gateway.call_api(
        "DELETE",
        &format_state_url("path", &format_item_path("7")),
        "",
    );
    assert_eq!(deleted.parse_json()["deleted"], 1);
}

#[test]
fn a_zeroed_run_is_rebuilt_and_reported() {
    let (mut gateway, mut client) = start_gateway();
    client.publish_all("items", generate_payloads(0..50));
    gateway.wait_for_value("/outputs/eda/delivered", 50);
    gateway.stop();
    let files = fs::read_dir(gateway.get_data_dir().join("state")).unwrap();
    let files = files.map(|file| file.unwrap().path());
    let copies: Vec<PathBuf> = files
        .filter(|path| path.to_string_lossy().contains("/run-"))
        .collect();
    assert_eq!(copies.len(), 2);
    fs::write(&copies[0], [0; 500]).unwrap();

    gateway.launch();
    gateway.wait_for_status("/alarms", |alarms| {
        alarms.to_string().contains("nothing was lost")
    });
    assert_eq!(list_entries(&gateway, "").len(), 50);
}

#[test]
fn query_without_a_state_output_returns_an_empty_page() {
    let gateway = Gateway::start("");
    let page = gateway
        .call_api("GET", "/api/v1/state?prefix=", "")
        .parse_json();
    assert_eq!(page, json!({ "items": [], "next": null }));
    assert!(!gateway.get_data_dir().join("state").exists());
    // The config history's index is in an internal namespace, which the page above omits.
    assert!(gateway.get_data_dir().join("kv/config-history").exists());
}
