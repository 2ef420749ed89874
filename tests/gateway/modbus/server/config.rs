//! Config errors, edits through the API, and the exported register map.

use serde_json::json;

use super::{Fixture, wait_for_response};
use crate::support::Gateway;

const DEVICE: &str = r#"devices.plc.points = [
  { name = "count", address = 1, units = "°C", write = { min = -5, max = 40 } },
  { name = "level", address = 2, type = "f32" },
  { name = "serial", address = 4, type = "string", registers = 2 },
  { name = "reset", address = 6, poll = false, write = true, labels = { 1 = "now" } },
]"#;

fn check_config(server_keys: &str) -> Result<(), String> {
    let gateway = Gateway::prepare(&format!(
        "[inputs.bus]\ntype = 'modbus'\nurl = 'tcp://127.0.0.1:1'\n{DEVICE}\n\
         [servers.hmi]\ntype = 'modbus'\n{server_keys}\n"
    ));
    let output = gateway.build_command(&["check"]).output().unwrap();
    output
        .status
        .success()
        .ok_or(String::from_utf8(output.stderr).unwrap())
}

#[test]
fn an_unsafe_or_ambiguous_server_is_a_config_error() {
    #[rustfmt::skip]
    let points = [
        ("level', address = 0, type = 'f32' }, { source = 'bus/plc/count', address = 1", "overlaps `bus/plc/level` (points[0]), which occupies 0 to 1"),
        ("count', address = 0, bits = 4 }, { source = 'bus/plc/count', address = 0, bit = 3", "overlaps"),
        ("count', table = 'coil', address = 0 }, { source = 'bus/plc/count', table = 'coil', address = 0", "overlaps"),
        ("levle', address = 0", "did you mean `level`?"),
        ("count', adress = 0", "did you mean `address`?"),
        ("level', address = 65535, type = 'f32'", "allows 0 to 65534"),
        ("count', address = 400001", "omit a table prefix"),
        ("level', address = 0", "has fractions"),
        ("serial', address = 0, type = 'u32'", "is text"),
        ("count', address = 0, type = 'string', registers = 2", "is not text"),
        ("level', address = 0, type = 'f32', write = true", "is read-only"),
        ("count', table = 'input', address = 0, write = true", "only the `holding` and `coil`"),
        ("reset', address = 0", "`poll = false`"),
    ];
    let points =
        points.map(|(keys, error)| (format!("points = [{{ source = 'bus/plc/{keys} }}]"), error));
    let keys = [
        ("listen = '0.0.0.0:5020'", "add `allow"),
        ("listen = '[::]:5020'\nallow = []", "add `allow"),
        ("allow = ['192.0.2.7/24']", "host bits"),
        ("max_clients = 0", "give 1 to 256"),
        ("idle_timeout = '0s'", "greater than zero"),
    ];
    for (keys, expected) in points
        .into_iter()
        .chain(keys.map(|(keys, error)| (keys.to_owned(), error)))
    {
        let errors = check_config(&keys).expect_err(&keys);
        assert!(
            errors.contains(expected) && errors.contains("servers.hmi."),
            "{keys}: {errors}"
        );
    }
    assert_eq!(
        check_config("listen = '0.0.0.0:5020'\nallow = ['192.0.2.0/24']"),
        Ok(())
    );
}

#[test]
fn only_an_input_that_is_neither_routed_nor_served_gets_a_warning() {
    let gateway = Gateway::prepare(&format!(
        "inputs.local = {{ type = 'mqtt-listener' }}\n{}",
        super::format_config(
            "tcp://127.0.0.1:1",
            DEVICE,
            5020,
            "points = [{ source = 'bus/plc/count', address = 0 }]"
        )
    ));
    let output = gateway.build_command(&["check"]).output().unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(
        warnings.contains("inputs.local: no route reads") && !warnings.contains("inputs.bus"),
        "{warnings}"
    );
}

#[test]
fn a_long_map_is_served_and_can_be_edited_through_the_api() {
    let points = (0..2000).map(|n| format!("{{ source = 'bus/plc/count', address = {n} }},\n"));
    let fixture = Fixture::start(
        DEVICE,
        &format!("points = [\n{}]", points.collect::<String>()),
    );
    wait_for_response(&mut fixture.connect(), "03 07CF 0001", "03 02 0001");
    let call_api = |method, body: &str| {
        fixture
            .gateway
            .call_api(method, "/api/v1/servers/hmi", body)
    };
    let mut entry = call_api("GET", "").parse_json();
    entry["config"]["points"][1999]["divisor"] = 10.into();
    assert_eq!(
        call_api("PUT", &entry.to_string()).parse_json()["restarted"],
        json!(["servers.hmi"])
    );
    fixture.gateway.wait_until_connected();
    wait_for_response(&mut fixture.connect(), "03 07CE 0002", "03 04 0001 000A");
    assert_eq!(
        call_api("PUT", r#"{"enabled": false}"#).parse_json()["stopped"],
        json!(["servers.hmi"])
    );
    assert_eq!(call_api("DELETE", "").status, 200);
    assert_eq!(fixture.gateway.get_status()["servers"], json!({}));
}

#[test]
fn the_register_map_is_exported_with_text_that_is_no_formula() {
    let fixture = Fixture::start(
        DEVICE,
        r#"
        order = "CDAB"
        points = [
          { source = "bus/plc/count", address = 10, type = "i16", scale = 0.1, offset = -5, write = true, description = '=1+1, "x"' },
          { source = "bus/plc/level", table = "input", address = 0, type = "f32" },
          { source = "bus/plc/reset", table = "coil", address = 7, write = true },
        ]"#,
    );
    let expected = "\u{feff}name,table,wire address,modicon number,type,registers,order,bit,bits,layout,\
        multiplier,divisor,offset,units,access,min,max,labels,description\n\
        bus/plc/reset,coil,7,000008,bool,,,,,,,,,,W,,,1=now,\n\
        bus/plc/level,input,0,300001,f32,2,CDAB,,,,,,,,R,,,,\n\
        bus/plc/count,holding,10,400011,i16,1,CDAB,,,,0.1,,-5.0,°C,RW,-5.0,40.0,,\"'=1+1, \"\"x\"\"\"\n";
    let get_map = |name| {
        fixture
            .gateway
            .call_api("GET", &format!("/api/v1/servers/{name}/map"), "")
    };
    assert_eq!(get_map("hmi").body, expected);
    assert_eq!(get_map("other").status, 404);
    let output = fixture
        .gateway
        .build_command(&["server-map"])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}
