//! Reads and writes, with the expected bytes encoded by python-snap7.

use serde_json::{Map, Value, json};

use super::faults::FaultProxy;
use super::{
    Plc, Server, assert_write, run_script, start_gateway, wait_for_device_error, wait_for_readings,
};
use crate::support::{Gateway, Mosquitto};

/// The points of the data block that `plc.py` encodes.
const ALL_TYPES_PROFILE: &str = r#"
    [profiles.all_types]
    interval = "100ms"
    points = [
      { name = "real", address = "DBD0", type = "Real", write.read_back = true },
      { name = "int", address = "DBW4", type = "i16", scale = 0.1, write = true },
      { name = "bool", address = "DBX6.2", write = { read_back = true, read_modify_write = RMW } },
      { name = "sint", address = "DBB7", type = "SINT", write = true },
      { name = "word", address = "DBW8", type = "u16", write = true },
      { name = "dint", address = "DBD10", type = "i32", write = true },
      { name = "dword", address = "DBD14", type = "u32", write = true },
      { name = "lreal", address = "DBX18.0", type = "f64", write = true },
      { name = "lint", address = "DBB26", type = "i64", write = true },
      { name = "ulint", address = "DBD34", type = "u64", write = true },
      { name = "time", address = "DBD42", type = "time", write = true },
      { name = "ltime", address = "DBB46", type = "ltime", write = true },
      { name = "date", address = "DBW54", type = "date", write = true },
      { name = "tod", address = "DBD56", type = "time_of_day", write = true },
      { name = "dt", address = "DBB60", type = "date_and_time", write = true },
      { name = "dtl", address = "DBB68", type = "dtl", write = true },
      { name = "ldt", address = "DBB80", type = "ldt", write = true },
      { name = "string", address = "DBB88", type = "string", length = 8, write.read_back = true },
      { name = "wstring", address = "DBB98", type = "wstring", length = 3, write = true },
      { name = "chars", address = "DBB108", type = "char", length = 6, write = true },
      { name = "byte", address = "DBB114", write = true },
    ]
"#;

fn assert_every_type_is_read_and_written(server: Server) {
    let moment = "2027-01-31T23:59:58.125";
    let values = json!({
        "real": 230.2, "int": -6.8, "bool": true, "sint": -5, "word": 65000, "dint": -123456789,
        "dword": 4_000_000_000u32, "lreal": 1234.5678, "lint": i64::MIN + 1, "ulint": u64::MAX - 1,
        "time": 90_250, "ltime": 2_000_000_000, "date": "2027-01-31", "tod": "13:00:00.250",
        "dt": moment, "dtl": moment, "ldt": moment, "string": "Kühler 7", "wstring": "泵 Ж",
        "chars": "AB-1", "byte": 200,
    });
    let mut expected_block = run_script(&["encode"]);
    // The strings' declared lengths, and the bits next to `bool`.
    let mut empty_block = [0; 128];
    (empty_block[88], empty_block[99], empty_block[6]) = (8, 3, 0b1010);
    let shifted_block = [&[0; 10], &expected_block[..]].concat();
    let plc = Plc::start(
        server,
        &[
            ("1", &shifted_block),
            ("2", &empty_block),
            ("PE", &[0x08, 0, 0x36, 0]),
            ("PA", &[0, 0x81]),
            ("MK", &[0, 0, 0, 0, 0, 7]),
        ],
    );
    let profile = ALL_TYPES_PROFILE.replace("RMW", &(server == Server::Python).to_string());
    let gateway = start_gateway(
        plc.port,
        &format!(
            r#"
            devices.source = {{ profile = "all_types", db = 1, address_offset = 10 }}
            devices.target = {{ profile = "all_types", db = 2 }}
            devices.areas.points = [
              {{ name = "door", address = "I0.3" }},
              {{ name = "key", address = "E 0.4" }},
              {{ name = "volts", address = "%IW2", type = "Int", scale = 10, divisor = 27648 }},
              {{ name = "lamps", address = "QB1" }},
              {{ name = "step", address = "MW4", type = "u16", labels.7 = "rinse" }},
              {{ name = "logo", address = "VW18", type = "u16" }},
            ]
            {profile}
            "#
        ),
    );
    wait_for_readings(&gateway, "source", &values);
    let areas = json!({
        "door": true, "key": false, "volts": 5, "lamps": 0x81, "step": "rinse", "logo": 65000
    });
    wait_for_readings(&gateway, "areas", &areas);

    assert_write(&gateway, "target", values.clone(), "ok", "");
    wait_for_readings(&gateway, "target", &values);
    expected_block[6] |= 0b1010;
    assert_eq!(plc.read_data_block(2, 128), expected_block);
    assert_write(&gateway, "target", json!({ "bool": false }), "ok", "");
    assert_eq!(plc.read_data_block(2, 7)[6], 0b1010);
}

#[test]
fn every_type_and_area_works_with_the_python_server() {
    assert_every_type_is_read_and_written(Server::Python);
}

#[test]
fn every_type_and_area_works_with_the_native_server() {
    assert_every_type_is_read_and_written(Server::Native(240));
}

#[test]
fn reads_are_merged_within_the_negotiated_pdu_size() {
    let words: Vec<u8> = (0..4000u16).flat_map(u16::to_be_bytes).collect();
    // 500 adjacent words, and then 60 that are too far apart to merge.
    let indexes = (0..500).chain((0..60).map(|index| 1000 + index * 50));
    let format_point = |index| {
        format!(
            "{{ name = 'w{index}', address = 'DB1.DBW{}', type = 'u16' }},",
            index * 2
        )
    };
    let points: String = indexes.clone().map(format_point).collect();
    let expected: Map<_, _> = indexes.map(|it| (format!("w{it}"), it.into())).collect();
    // At 240 bytes a response carries 222 bytes, and a request 19 items.
    for (pdu_size, expected_request_count) in [(240, 8), (960, 5)] {
        let plc = Plc::start(Server::Native(pdu_size), &[("1", &words)]);
        let proxy = FaultProxy::start(plc.port);
        let keys =
            format!("timeout = '60s'\ndevices.d = {{ interval = '1h', points = [{points}] }}");
        let gateway = start_gateway(proxy.port, &keys);
        wait_for_readings(&gateway, "d", &expected.clone().into());
        let exchanges = proxy.list_exchanges();
        assert_eq!(exchanges.len(), 2 + expected_request_count, "{pdu_size}");
        let max_frame_size = usize::from(pdu_size) + 7;
        assert!(
            exchanges
                .iter()
                .flatten()
                .all(|frame| frame.len() <= max_frame_size)
        );
    }
}

#[test]
fn a_bad_address_costs_only_its_point_until_the_block_is_loaded() {
    for server in [Server::Python, Server::Native(480)] {
        let plc = Plc::start(server, &[("1", &[0, 1, 0, 2, 3])]);
        let gateway = start_gateway(
            plc.port,
            r#"
            devices.d.interval = "100ms"
            devices.d.points = [
              { name = "first", address = "DB1.DBW0", type = "u16", write = true },
              { name = "second", address = "DB1.DBW2", type = "u16" },
              { name = "last", address = "DB1.DBB4" },
              { name = "straddling", address = "DB1.DBW4", type = "u16" },
              { name = "beyond", address = "DB1.DBW8", type = "u16", write = true },
            ]
            devices.absent = { interval = "100ms", points = [{ name = "p", address = "DB9.DBB0" }] }
            "#,
        );
        let out_of_range = json!({ "bad": "exception_05" });
        let mut expected = json!({
            "first": 1, "second": 2, "last": 3, "straddling": out_of_range, "beyond": out_of_range
        });
        wait_for_readings(&gateway, "d", &expected);
        wait_for_readings(
            &gateway,
            "absent",
            &json!({ "p": { "bad": "exception_0a" } }),
        );
        wait_for_device_error(&gateway, "d", "at DB1.DBW");
        wait_for_device_error(&gateway, "d", "Optimized block access");
        gateway.wait_for_status("/inputs/plc/devices/absent", |device| {
            device["polls"].as_u64() > Some(3) && device["online"] == true
        });
        let values = json!([{ "first": 9 }, { "beyond": 1 }, { "first": 8 }]);
        assert_write(&gateway, "d", values, "failed", "writing `beyond`");
        expected["first"] = 9.into();
        wait_for_readings(&gateway, "d", &expected);

        let port = plc.port;
        drop(plc);
        wait_for_readings(
            &gateway,
            "absent",
            &json!({ "p": { "bad": "unreachable" } }),
        );
        let _plc = Plc::start_on(port, server, &[("9", &[5])]);
        wait_for_readings(&gateway, "absent", &json!({ "p": 5 }));
    }
}

#[test]
fn a_string_may_exceed_the_pdu_size_but_not_its_declared_length() {
    let create_string = |declared_length: u8, text: &str| {
        let mut bytes = [&[declared_length, text.len() as u8], text.as_bytes()].concat();
        bytes.resize(256, b'#');
        bytes
    };
    let long_text = "0123456789".repeat(25);
    let block = [(254, &*long_text), (254, "short"), (4, "abc")]
        .map(|(declared_length, text)| create_string(declared_length, text))
        .concat();
    let plc = Plc::start(Server::Native(240), &[("1", &block)]);
    let gateway = start_gateway(
        plc.port,
        r#"
        devices.d.points = [
          { name = "long", address = "DB1.DBB0", type = "string", length = 254, write = true },
          { name = "short", address = "DB1.DBB256", type = "string", length = 254, write = true },
          { name = "small", address = "P#DB1.DBX512.0", type = "string", length = 20, write = true },
        ]
        "#,
    );
    let expected = json!({ "long": long_text, "short": "short", "small": "abc" });
    wait_for_readings(&gateway, "d", &expected);
    for (values, error) in [
        (json!({ "short": "a", "long": long_text }), "carries 212"),
        (json!({ "short": "a", "small": "abcde" }), "at most 4"),
    ] {
        assert_write(&gateway, "d", values, "refused", error);
    }
    assert_eq!(plc.read_data_block(1, block.len()), block);
    assert_write(&gateway, "d", json!({ "small": "" }), "ok", "");
    assert_eq!(plc.read_data_block(1, 515)[512..], *b"\x04\0a");
}

#[test]
fn the_recipe_reports_changes_and_limits_the_setpoint() {
    let mut block = [0; 32];
    block[..4].copy_from_slice(&2.5f32.to_be_bytes());
    block[4..14].copy_from_slice(b"\x00\x32\x04\x00\x14\x04B-17");
    let plc = Plc::start(Server::Python, &[("1", &block), ("PE", &[0, 0, 0x36, 0])]);
    let broker = Mosquitto::start();
    let events = broker.subscribe("site/tank");
    let recipe = include_str!("../../../config/recipes/s7-to-mqtt.toml")
        .replace("127.0.0.1:102", &format!("127.0.0.1:{}", plc.port))
        .replace("127.0.0.1:1883", &format!("127.0.0.1:{}", broker.port));
    let gateway = Gateway::start(&recipe);
    let get_values = |index: usize| -> Value {
        events.wait_for_count(index + 1)[index].parse_json()["values"].take()
    };
    let expected =
        json!({ "level": 2.5, "setpoint": 50, "open": true, "batch": "B-17", "pressure": 8 });
    assert_eq!(get_values(0), expected);
    assert_write(&gateway, "tank", json!({ "setpoint": 96 }), "refused", "95");
    assert_write(&gateway, "tank", json!({ "setpoint": 70 }), "ok", "");
    assert_eq!(get_values(1), json!({ "setpoint": 70 }));
}
