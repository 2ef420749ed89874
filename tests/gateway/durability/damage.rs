//! Damage to each file outside `store/`, a read-only config directory, and format-1 data.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tagferry::store::kv::{KvStore, Limits};
use tempfile::TempDir;

use crate::support::{
    Disk, Gateway, Mosquitto, MqttClient, OtaBroker, OtaClient, generate_payloads, reserve_port,
    start_meter, wait_until,
};

const PATH_COUNT: u64 = 40;
const COMMAND: &str = r#"{"id":"c1","device":"meter","set":{"limit":50}}"#;

type Corruption = fn(&Path);

const CORRUPTIONS: [(&str, Corruption); 4] = [
    ("flipped", |file| {
        edit_file(file, |bytes| flip_middle_bit(bytes))
    }),
    ("zeroed", |file| edit_file(file, |bytes| bytes.fill(0))),
    ("truncated", |file| {
        edit_file(file, |bytes| bytes.truncate(find_middle_index(bytes)))
    }),
    ("deleted", |file| fs::remove_file(file).unwrap()),
];

fn edit_file(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

/// The index of the middle nonzero byte, since zeroes may be padding.
fn find_middle_index(bytes: &[u8]) -> usize {
    let nonzero_indices: Vec<_> = (0..bytes.len())
        .filter(|&index| bytes[index] != 0)
        .collect();
    nonzero_indices[nonzero_indices.len() / 2]
}

fn flip_middle_bit(bytes: &mut [u8]) {
    bytes[find_middle_index(bytes)] ^= 1;
}

fn list_files_recursively(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|it| it.unwrap().path());
    let expand_path = |path: PathBuf| {
        if path.is_dir() {
            list_files_recursively(&path)
        } else {
            vec![path]
        }
    };
    paths.flat_map(expand_path).collect()
}

fn copy_directory(from: &Path, to: &Path) {
    let status = Command::new("cp").arg("-aT").args([from, to]).status();
    assert!(status.unwrap().success());
}

fn get_items(gateway: &Gateway, path: &str) -> Vec<Value> {
    let page = gateway.call_api("GET", path, "").parse_json();
    page["items"].as_array().unwrap().clone()
}

fn format_pipeline_config(listener: u16, broker: &Mosquitto, meter: &str) -> String {
    format!(
        r#"
        [inputs.local]
        type = "mqtt-listener"
        listen = "127.0.0.1:{listener}"

        [inputs.sensors]
        type = "mqtt"
        url = "{}"
        topics = ["sensors/#"]

        [outputs.state]
        type = "state"

        [routes.items]
        from = ["local"]
        match = "items"
        path = 'item/{{{{ .msg.data.n }}}}'
        to = ["state"]

        [routes.commands]
        from = ["local"]
        match = "commands"
        to = ["bus"]

        {meter}
        "#,
        broker.url()
    )
}

/// A gateway that wrote every kind of file and was then killed. Its config directory is read-only.
struct PopulatedGateway {
    gateway: Gateway,
    writable_directory: TempDir,
    /// The MQTT input reads its saved subscriptions only once it connects.
    _broker: Mosquitto,
    _disk: Disk,
}

impl PopulatedGateway {
    fn create(disk: Disk) -> Self {
        let (hub, broker, writable_directory) = (
            OtaBroker::start_mqtt(),
            Mosquitto::start(),
            tempfile::tempdir().unwrap(),
        );
        let (operator, listener) = (OtaClient::new(&hub), reserve_port());
        let pipeline_config = format_pipeline_config(listener, &broker, &start_meter());
        let data_dir = format!(
            "[gateway]\ndata_dir = {:?}",
            writable_directory.path().join("data")
        );
        let local = operator
            .format_local_config("box", "2s")
            .replace("[gateway]", &data_dir);
        let mut gateway = Gateway::prepare_in(&disk.path(), &(local + &pipeline_config));
        symlink(
            writable_directory.path().join("log"),
            gateway.directory().join("gateway.log"),
        )
        .unwrap();
        disk.remount("ro");
        gateway.launch();
        gateway.wait_until_connected();
        gateway.wait_for_ota_connection();

        let pushed = pipeline_config + "[routes.pushed]\nfrom = ['sensors']\nto = ['state']\n";
        operator
            .push_config(&pushed, &["--gateway", "box", "--wait"])
            .unwrap();
        MqttClient::connect(listener).publish("commands", COMMAND);
        wait_until("the command", || {
            let is_command_file = |file: &PathBuf| file.to_string_lossy().contains("commands");
            list_files_recursively(&gateway.get_data_dir())
                .iter()
                .any(is_command_file)
        });
        // Two flushes, then a journal with many commits.
        for numbers in [0..10, 10..20, 20..PATH_COUNT] {
            gateway.stop();
            gateway.launch();
            gateway.wait_for_value("/inputs/local/connected", true);
            let mut device = MqttClient::connect(listener);
            for (n, item) in numbers.clone().zip(generate_payloads(numbers)) {
                device.publish("items", item);
                gateway.wait_for_value("/outputs/state/paths", n + 1);
            }
        }
        gateway.kill();
        // Remove the queue, so that redelivery cannot hide a loss in the state database.
        fs::remove_dir_all(gateway.get_data_dir().join("store")).unwrap();
        Self {
            gateway,
            writable_directory,
            _broker: broker,
            _disk: disk,
        }
    }

    /// Starts the gateway and returns its persistent data, keyed by the path that stores each part.
    fn read_persistent_data(&mut self) -> Value {
        fs::write(self.writable_directory.path().join("log"), "").unwrap();
        let gateway = &mut self.gateway;
        gateway.launch();
        gateway.wait_for_value("/outputs/state/connected", true);
        gateway.wait_for_value("/inputs/sensors/connected", true);
        let revision = |n| {
            let response = gateway.call_api("GET", &format!("/api/v1/history/{n}"), "");
            (response.status == 200).then(|| response.parse_json()["time"].clone())
        };
        let state = get_items(gateway, "/api/v1/state");
        let persistent_data = json!({
            "state": state.iter().map(|item| &item["data"]).collect::<Vec<_>>(),
            "config/history/1": revision(1),
            "config/history/2": revision(2),
            "config/live": gateway.call_api("GET", "/api/v1/config", "").body,
            "routes": gateway.get_status()["routes"].as_object().unwrap().len(),
            "ota": gateway.call_api("GET", "/api/v1/ota", "").parse_json()["revision"],
            "instance": fs::read_to_string(gateway.get_data_dir().join("instance")).unwrap(),
        });
        gateway.kill();
        persistent_data
    }
}

#[test]
fn damage_to_any_file_is_contained_and_any_loss_is_logged() {
    let Some(disk) = Disk::new(16) else { return };
    let mut populated = PopulatedGateway::create(disk);
    let (data, pristine_directory) = (
        populated.gateway.get_data_dir(),
        populated.writable_directory.path().join("sound"),
    );
    copy_directory(&data, &pristine_directory);
    let expected_data = populated.read_persistent_data();
    assert_eq!(
        expected_data["state"].as_array().unwrap().len() as u64,
        PATH_COUNT
    );
    assert_eq!(expected_data["routes"], 3);
    assert!(
        expected_data
            .as_object()
            .unwrap()
            .values()
            .all(|it| !it.is_null()),
        "{expected_data}"
    );

    let mut failures = Vec::new();
    for file in list_files_recursively(&pristine_directory) {
        let name = file
            .strip_prefix(&pristine_directory)
            .unwrap()
            .to_str()
            .unwrap();
        let is_empty = fs::metadata(&file).unwrap().len() == 0;
        let applies = |(damage, _): &(&str, Corruption)| !is_empty || *damage == "deleted";
        for (damage, corrupt) in CORRUPTIONS.into_iter().filter(applies) {
            fs::remove_dir_all(&data).unwrap();
            copy_directory(&pristine_directory, &data);
            corrupt(&data.join(name));
            let recovered_data = populated.read_persistent_data();
            let log = populated.gateway.read_log();
            for (storage_path, expected_value) in expected_data.as_object().unwrap() {
                let is_loss_allowed = match storage_path.as_str() {
                    "state" => name.starts_with("state/journal") && log.contains("may be missing"),
                    _ if name == format!("{storage_path}.toml") => log.contains(name),
                    _ => false,
                };
                if recovered_data[storage_path] != *expected_value && !is_loss_allowed {
                    failures.push(format!(
                        "{name} {damage}: {storage_path} is {}",
                        recovered_data[storage_path]
                    ));
                }
            }
            if (name.starts_with("kv/") || name.starts_with("modbus")) && !log.contains(name) {
                failures.push(format!("{name} {damage}: not reported"));
            }
        }
        println!("{name}");
    }
    assert_eq!(failures, Vec::<String>::new());
}

#[test]
fn damaged_config_falls_back_to_the_last_good_one_and_is_repairable_by_api() {
    let mut gateway = Gateway::prepare("[outputs.first]\ntype = 'state'");
    gateway.flags = vec!["--last-good".into(), gateway.get_data_dir().into()];
    let file = gateway.config_path();
    let valid_config = fs::read_to_string(&file).unwrap().replace("first", "last");
    let repair_config = |gateway: &Gateway| {
        assert_eq!(
            gateway
                .call_api("PUT", "/api/v1/config", &valid_config)
                .status,
            200
        );
        gateway.wait_for_alarm("config", "invalid_file", false);
        assert_eq!(fs::read_to_string(&file).unwrap(), valid_config);
    };
    gateway.launch();
    repair_config(&gateway);

    let invalid_config = valid_config.replace("type", "tpye");
    let corrupt_contents: [Option<&[u8]>; 5] = [
        Some(invalid_config.as_bytes()),
        Some(b""),
        Some(&[0; 64]),
        Some(&[0xff; 64]),
        None,
    ];
    for bytes in corrupt_contents {
        gateway.kill();
        let corrupt = |bytes| fs::write(&file, bytes);
        bytes
            .map_or_else(|| fs::remove_file(&file), corrupt)
            .unwrap();
        gateway.launch();
        gateway.wait_for_alarm("config", "invalid_file", true);
        gateway.wait_for_value("/outputs/last/connected", true);
        assert_eq!(fs::read(&file).ok().as_deref(), bytes);
        repair_config(&gateway);
    }

    gateway.kill();
    fs::write(&file, invalid_config).unwrap();
    let manual_run = gateway.build_command(&["run"]).output().unwrap();
    assert_eq!(manual_run.status.code(), Some(1));
}

#[test]
fn cli_connects_after_certificate_or_key_damage() {
    let mut gateway = Gateway::prepare("[web]\nlisten = '0.0.0.0:0'");
    let data = gateway.get_data_dir();
    let mut assert_served = || {
        gateway.spawn();
        wait_until("the URL", || data.join("web.url").exists());
        let output = gateway.build_command(&["status"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        gateway.stop();
    };
    assert_served();
    for name in ["web.crt", "web.key"] {
        for (_, corrupt) in CORRUPTIONS {
            corrupt(&data.join(name));
            assert_served();
        }
    }
}

/// The fixture is from a gateway that was killed. Do not regenerate it.
#[test]
fn format_1_state_and_history_open_without_loss() {
    let mut gateway = Gateway::prepare("[outputs.state]\ntype = 'state'");
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gateway/durability/format-1");
    copy_directory(&fixture, &gateway.get_data_dir());
    gateway.launch();
    let actual_items = get_items(&gateway, "/api/v1/state").into_iter();
    let expected = [10, 12, 13, 14, 15].map(|n| json!([format!("item/{n}"), { "n": n }]));
    assert_eq!(
        Vec::from_iter(actual_items.map(|it| json!([it["path"], it["data"]]))),
        expected
    );

    let origins = get_items(&gateway, "/api/v1/history").into_iter();
    let origins = Vec::from_iter(origins.map(|mut it| it["origin"].take()));
    assert_eq!(origins, ["start", "api", "start"]);
    assert!(
        gateway
            .call_api("GET", "/api/v1/history/2", "")
            .body
            .contains("# Second")
    );
    assert_eq!(
        fs::read(gateway.get_data_dir().join("instance")).unwrap(),
        fs::read(fixture.join("instance")).unwrap()
    );
    assert!(
        !gateway.read_log().contains("damage"),
        "{}",
        gateway.read_log()
    );
}

/// The fixture has the files of a format-1 gateway that confirmed one push, and that saw its clock
/// step by an hour. Its history index lists the revisions 1 and 2.
#[test]
fn small_format_1_files_are_imported_and_removed_once_the_disk_has_room() {
    let Some(disk) = Disk::new(16) else { return };
    let (hub, data_dir) = (OtaBroker::start_mqtt(), disk.path().join("data"));
    let settings = format!("[gateway]\nrtc = true\ndata_dir = {data_dir:?}");
    let enrollment_config = OtaClient::new(&hub).format_local_config("box", "2s");
    let mut gateway = Gateway::prepare(&enrollment_config.replace("[gateway]", &settings));
    gateway.launch();
    gateway.stop();
    for directory in ["kv", "config/history"] {
        fs::remove_dir_all(data_dir.join(directory)).unwrap();
    }
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gateway/durability");
    let fixture = fixture.join("format-1-small-files");
    copy_directory(&fixture, &data_dir);
    let count_format_1_files = || {
        let is_present = |file: &PathBuf| {
            let name = file.strip_prefix(&fixture).unwrap();
            data_dir.join(name).exists()
        };
        list_files_recursively(&fixture)
            .into_iter()
            .filter(is_present)
            .count()
    };
    let mut assert_after_restart = |format_1_file_count| {
        gateway.launch();
        wait_until("the revision of the last push", || {
            gateway.call_api("GET", "/api/v1/ota", "").parse_json()["revision"]
                == 1_799_373_294_916_u64
        });
        wait_until("the import", || {
            count_format_1_files() == format_1_file_count
        });
        gateway.stop();
    };

    let filler = disk.fill();
    assert_after_restart(6);
    drop(filler);
    assert_after_restart(0);
    assert_after_restart(0);

    gateway.launch();
    assert_eq!(get_items(&gateway, "/api/v1/history")[0]["number"], 3);
    let parse_first_step = |json: Vec<u8>| {
        let step = serde_json::from_slice::<Value>(&json).unwrap()["steps"][0].take();
        assert!(step.is_object());
        step
    };
    let clock = KvStore::new_read_only(&data_dir).get_namespace("clock", Limits::SINGLE_VALUE);
    assert_eq!(
        parse_first_step(clock.get("steps").unwrap().unwrap()),
        parse_first_step(fs::read(fixture.join("clock-steps")).unwrap())
    );
}
