//! The errors and warnings of `tagferry check` and `tagferry test` for common mistakes.

use std::fs;

use serde_json::Value;

use super::{CONFIG, HOT_TEST, run_command, run_tests};
use crate::support::Gateway;

const SOLAR_SITE: &str = include_str!("../../../config/recipes/solar-site.toml");
const BUS: &str = "
[inputs.bus]
type = 'modbus'
url = 'tcp://127.0.0.1:1502'
devices.a.points = [{ name = 'power', address = 0 }]
";

fn run_check(config: &str, options: &[&str]) -> (i32, String) {
    run_command(&Gateway::prepare(config), &[&["check"], options].concat())
}

#[track_caller]
fn assert_check_reports(config: &str, options: &[&str], expected_code: i32, expected: &[&str]) {
    let (code, text) = run_check(config, options);
    assert_eq!(code, expected_code, "{text}");
    for part in expected {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

#[test]
fn a_variable_that_is_neither_defined_nor_used_is_rejected() {
    let expected = ["`--var` sets `max_celcius`", "did you mean `max_celsius`?"];
    assert_check_reports(SOLAR_SITE, &["--var", "max_celcius=90"], 1, &expected);
    let (code, text) = run_tests(&Gateway::prepare(CONFIG), HOT_TEST, &["--var", "limt=1"]);
    assert!(
        code == 1 && text.contains("did you mean `limit`?"),
        "{text}"
    );

    let format_route = |keys: &str| {
        format!("outputs.db.type = 'state'\nroutes.all = {{ from = ['bus'], to = ['db'], {keys} }}")
    };
    for usage in [
        "gateway.vars.limit = 1".to_owned(),
        format_route("path = 'a/${vars.limit}'"),
        format_route("when = 'gateway.vars.limit-1 > 0'"),
        format_route(r#"when = 'gateway.vars["limit"] > 0'"#),
        format_route("data = '{{ .gateway.vars.limit }}'"),
        "inputs.calc = { type = 'computed', devices.a.points = [{ name = 'p', expr = 'gateway.vars.limit' }] }".to_owned(),
    ] {
        let config = format!("# gateway.vars.limt\n{usage}{BUS}");
        assert_check_reports(&config, &["--var", "limit=2"], 0, &[]);
        assert_check_reports(&config, &["--var", "limt=2"], 1, &["`--var` sets `limt`"]);
    }
    let config = format_route("data = '{{ toJson .gateway.vars }}'") + BUS;
    assert_check_reports(&config, &["--var", "limit=2"], 0, &[]);
}

#[test]
fn an_alarm_that_compares_a_number_with_a_text_variable_is_rejected() {
    let expected = [
        "error: alarms.overheat.raise: `inverters/east/temperature`",
        "error: alarms.overheat.clear:",
        "`gateway.vars.max_celsius` is text",
    ];
    let quoted = SOLAR_SITE.replace("max_celsius = 80", "max_celsius = \"80\"");
    assert_check_reports(&quoted, &[], 1, &expected);
    assert_check_reports(SOLAR_SITE, &["--var", "max_celsius=80,5"], 1, &expected);
    let (code, text) = run_check(SOLAR_SITE, &["--var", "max_celsius=80.5"]);
    assert!(code == 0 && !text.contains("warning"), "{text}");

    for conditions in [
        "raise = 'true', clear = 'value < gateway.vars.limit'",
        "raise = 'value > 100 && value < gateway.vars.limit'",
    ] {
        let config = format!("alarms.high = {{ point = 'bus/a/power', {conditions} }}{BUS}");
        assert_check_reports(&config, &["--var", "limit=x"], 1, &["is text"]);
    }
    let computed = quoted.replace("inverters/+/temperature", "totals/site/production");
    assert_check_reports(&computed, &[], 0, &["warning: alarms.overheat.raise:"]);
}

#[test]
fn a_test_names_the_alarm_condition_that_failed() {
    let gateway = Gateway::prepare(&format!(
        "alarms.high = {{ point = 'bus/a/power', raise = 'value > 1' }}
         outputs.db.type = 'state'
         routes.alarms = {{ from = ['gateway.alarms'], to = ['db'] }}{BUS}"
    ));
    let tests = "[[tests]]\nname = 'a'\ninput = 'bus'\nsubject = 'bus/a'\nderived_events = true\n\
                 payload.values.power = '5'\nexpected = [{ output = 'db' }]";
    let (code, text) = run_tests(&gateway, tests, &[]);
    let expected = "warning: alarms.high: bus/a/power: `raise` failed: `>` does not work on";
    assert!(code == 1 && text.contains(expected), "{text}");
}

#[test]
fn an_input_whose_points_are_read_needs_no_route() {
    let computed = "inputs.calc = { type = 'computed', enabled = true, devices.a.points = [\
                    { name = 'p', expr = 'x', sources.x = 'bus/a/power' }, \
                    { name = 'q', expr = 'x', sources.x = 'calc/a/p' }] }";
    let alarm = "alarms.high = { point = '+/a/power', raise = 'value > 1', enabled = true }";
    for reader in [computed, alarm] {
        for is_enabled in [true, false] {
            let config = reader.replace("true", &is_enabled.to_string()) + BUS;
            let (code, text) = run_check(&config, &[]);
            let has_warning = text.contains("inputs.bus: no route reads");
            assert!(code == 0 && has_warning != is_enabled, "{config}\n{text}");
        }
    }
    let expected = ["inputs.calc: no route reads"];
    assert_check_reports(&format!("{computed}{BUS}"), &[], 0, &expected);
}

#[test]
fn a_synonym_and_a_foreign_wildcard_get_a_hint() {
    for name in ["mean", "average"] {
        let config = SOLAR_SITE.replace("avg", name);
        assert_check_reports(&config, &[], 1, &["did you mean `avg`?"]);
    }
    for pattern in [
        "inverters/*/temperature",
        "*/east/power",
        "inverters/east/#",
    ] {
        let config = SOLAR_SITE.replace("inverters/+/temperature", pattern);
        assert_check_reports(&config, &[], 1, &["the only wildcard is `+`"]);
    }
}

#[test]
fn a_latin_1_byte_is_reported_with_its_line_and_column() {
    let gateway = Gateway::prepare(CONFIG);
    let bytes = b"# \xc3\xa4\r\n\r\n# \xc3\xa4 80 \xb0C\r\n";
    fs::write(gateway.directory().join("tests.toml"), bytes).unwrap();
    let (code, text) = run_command(&gateway, &["test", "tests.toml"]);
    let expected = "tests.toml: invalid UTF-8 at line 3, column 8; save it as UTF-8";
    assert!(code == 1 && text.contains(expected), "{text}");

    fs::write(gateway.config_path(), bytes).unwrap();
    let mut command = gateway.build_command(&["check", "--json"]);
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(report["diagnostics"][0]["line"], 3, "{report}");
    assert_eq!(report["diagnostics"][0]["column"], 8, "{report}");
}
