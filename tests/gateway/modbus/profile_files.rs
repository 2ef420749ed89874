//! Tests with a profile file that is missing or corrupt at startup.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::Fixture;
use super::mock_slave::{Framing, MockSlave};
use crate::support::{Gateway, NatsServer};

const PROFILE: &str = "groups.slow.interval = '1s'\npoints = [{ name = 'rpm', address = 7 }]";
const DEVICES: &str = r#"
devices.plain = { unit = 1, interval = "50ms", points = [{ name = "v", address = 3 }] }
devices.fan = { unit = 2, enabled = true, profile = "fan", points = [{ name = "own", address = 8, group = "slow" }] }
[profiles.fan]
file = "fan.toml"
"#;

/// A stopped gateway that has run once with a valid profile file.
fn prepare_fixture(slave: &MockSlave) -> Fixture {
    let nats = NatsServer::start();
    let mut gateway = Gateway::prepare(&Fixture::format_config(&nats, &slave.url(), DEVICES));
    fs::write(gateway.directory().join("fan.toml"), PROFILE).unwrap();
    gateway.launch();
    gateway.wait_for_value("/inputs/bus/devices/fan/online", true);
    gateway.wait_for_value("/outputs/hub/queued", 0);
    gateway.stop();
    let events = nats.client().subscribe("bus.>");
    Fixture {
        gateway,
        events,
        nats,
    }
}

fn enable_last_good(gateway: &mut Gateway) {
    gateway.flags = vec!["--last-good".into(), gateway.get_data_dir().into()];
}

#[test]
fn a_missing_or_damaged_profile_file_stops_only_its_devices_and_raises_an_alarm() {
    let corruptions: [fn(&Path); 4] = [
        |file| fs::remove_file(file).unwrap(),
        |file| fs::write(file, [0xff; 40]).unwrap(),
        |file| fs::write(file, &PROFILE[..40]).unwrap(),
        |file| fs::write(file, PROFILE.replace("address", "addresr")).unwrap(),
    ];
    for (index, corrupt_file) in corruptions.into_iter().enumerate() {
        let slave = MockSlave::start_without_faults(Framing::Tcp);
        let mut fixture = prepare_fixture(&slave);
        let file = fixture.gateway.directory().join("fan.toml");
        corrupt_file(&file);
        if index % 2 == 1 {
            enable_last_good(&mut fixture.gateway);
        }
        fixture.gateway.launch();
        fixture
            .gateway
            .wait_for_alarm("profiles.fan", "invalid_file", true);
        assert!(
            fixture.gateway.get_status()["alarms"]
                .to_string()
                .contains("fan.toml")
        );
        assert_eq!(
            fixture.wait_for_first_event("plain")["values"],
            json!({ "v": 3 })
        );
        assert!(
            slave
                .wait_for_requests(5)
                .iter()
                .all(|request| request.unit == 1)
        );

        let check = fixture.gateway.build_command(&["check"]).output().unwrap();
        let output_text = String::from_utf8([check.stdout, check.stderr].concat()).unwrap();
        assert!(
            !check.status.success() && output_text.contains("fan.toml"),
            "{output_text}"
        );
        let config = fixture.gateway.call_api("GET", "/api/v1/config", "").body;
        let change =
            fixture
                .gateway
                .call_api("PUT", "/api/v1/config", &config.replace("50ms", "60ms"));
        assert!(
            change.status >= 400 && change.body.contains("fan.toml"),
            "{change:?}"
        );

        fs::write(&file, PROFILE).unwrap();
        fixture
            .gateway
            .process()
            .send_signal(rustix::process::Signal::HUP);
        fixture
            .gateway
            .wait_for_alarm("profiles.fan", "invalid_file", false);
        fixture
            .gateway
            .wait_for_value("/inputs/bus/devices/fan/online", true);
    }
}

#[test]
fn a_complete_last_good_config_is_preferred_to_an_edit_that_names_a_missing_file() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let Fixture { gateway, .. } = &mut prepare_fixture(&slave);
    let config = fs::read_to_string(gateway.config_path()).unwrap();
    gateway.write_config(&config.replace("fan.toml", "misspelt.toml"));
    enable_last_good(gateway);
    gateway.launch();
    gateway.wait_for_alarm("config", "invalid_file", true);
    gateway.wait_for_value("/inputs/bus/devices/fan/online", true);
}

#[test]
fn an_error_in_an_inline_profile_still_stops_the_start() {
    let gateway = Gateway::prepare("profiles.a.file = 'missing.toml'\nprofiles.b.intervall = '1s'");
    let run = gateway.build_command(&["run"]).output().unwrap();
    let output_text = String::from_utf8(run.stderr).unwrap();
    assert!(
        !run.status.success() && output_text.contains("intervall"),
        "{output_text}"
    );
}
