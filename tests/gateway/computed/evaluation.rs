//! Tests of validation and evaluation, on loaded configs with no running input.

use std::path::Path;
use std::sync::Arc;

use tagferry::config::{Loader, ValidatedConfig};
use tagferry::connectors::computed::evaluate_point;
use tagferry::points::{BadQuality, CurrentReading, Decimal, Value};

const BUS: &str = r#"
gateway.vars = { tariff = 0.25 }
inputs.local = { type = "mqtt-listener", listen = "127.0.0.1:1883" }
[inputs.bus]
type = "modbus"
url = "tcp://127.0.0.1:502"
devices.spare = { unit = 2, enabled = false, points = [{ name = "a", address = 0 }] }
devices.meter.points = [
  { name = "a", address = 0 },
  { name = "b", address = 1 },
  { name = "power", address = 2 },
  { name = "reset", address = 3, poll = false, write = true },
]
[inputs.calc]
type = "computed"
"#;

fn load_config(keys: &str) -> Result<ValidatedConfig, String> {
    let loader = Loader::new(Path::new("tagferry.toml"));
    let result = loader.load(&format!("{BUS}{keys}"));
    result.map_err(|report| report.to_string())
}

/// Returns the JSON text of `calc/site/result`, the reason why it is bad, or "pending".
fn evaluate_result(keys: &str, a: CurrentReading, b: CurrentReading) -> String {
    let snapshot = Arc::new(load_config(keys).unwrap().create_snapshot());
    let reference = "calc/site/result".parse().unwrap();
    let reading = evaluate_point(&snapshot, &reference, &|source| match &*source.point {
        "a" => a.clone(),
        _ => b.clone(),
    });
    match reading.unwrap() {
        CurrentReading::Available(Ok(value)) => value.to_string(),
        CurrentReading::Available(Err(quality)) => quality.to_string(),
        _ => "pending".to_owned(),
    }
}

fn format_point(expr: &str) -> String {
    let sources = "{ a = 'bus/meter/a', b = 'bus/meter/b' }";
    format!("devices.site.points = [{{ name = 'result', expr = '{expr}', sources = {sources} }}]")
}

fn create_integer(integer: i128) -> Value {
    Value::Number(Decimal::from_integer(integer))
}

fn to_available(value: Value) -> CurrentReading {
    CurrentReading::Available(Ok(value))
}

#[test]
fn results_are_printed_as_decimal_arithmetic_gives_them() {
    use Value::{Bool, F32, F64};
    let integer = create_integer;
    let (max_u64, long_text) = (i128::from(u64::MAX), Value::from_text("x".repeat(200)));
    for (expr, a, b, expected) in [
        ("a + b", F32(0.1), F32(0.2), "0.3"),
        ("a - b", F32(230.2), F32(230.1), "0.1"),
        ("a - b", F64(12_345_678.9), F64(12_345_678.8), "0.1"),
        ("a + b - 0.3", F64(0.1), F64(0.2), "0.0"),
        ("a - b >= 0.1", F32(230.2), F32(230.1), "true"),
        ("a * b", F32(230.1), F32(1.1), "253.11"),
        ("a * b", F32(0.1), integer(3), "0.3"),
        ("a * b", F32(0.0), integer(-3), "0.0"),
        ("a / b", integer(1), integer(3), "0.3333333333333333"),
        ("a / 2", integer(25), integer(0), "12.5"),
        ("a / 2", integer(24), integer(0), "12.0"),
        ("int(a / 2)", integer(25), integer(0), "12"),
        ("a * (1 / 2)", integer(25), integer(0), "12.5"),
        (
            "a / 1",
            integer(max_u64),
            integer(0),
            "18446744073709551615",
        ),
        ("a / b", integer(1), integer(0), "not_finite"),
        ("a / 2", F32(25.0), integer(0), "12.5"),
        ("a / 1e6", integer(1_234_000_001), integer(0), "1234.000001"),
        ("a + b", integer(1 << 53), integer(1), "9007199254740993"),
        (
            "a - b",
            integer(max_u64),
            integer(1),
            "18446744073709551614",
        ),
        ("a * gateway.vars.tariff", integer(10), integer(0), "2.5"),
        (
            "has(gateway.vars.fee) ? gateway.vars.fee : a",
            integer(1),
            integer(0),
            "1",
        ),
        (
            r#"a && b == "on""#,
            Bool(true),
            Value::from_text("on"),
            "true",
        ),
        ("a / b", F32(1.0), F32(0.0), "not_finite"),
        ("b > 0 ? a / b : null", F32(1.0), F32(0.0), "invalid"),
        ("a + b", Bool(true), integer(1), "expr_failed"),
        ("[a, b]", integer(1), integer(1), "expr_failed"),
        ("a + b", long_text.clone(), long_text, "expr_failed"),
    ] {
        let actual = evaluate_result(&format_point(expr), to_available(a), to_available(b));
        assert_eq!(actual, expected, "{expr}");
    }
}

#[test]
fn the_quality_of_a_source_propagates_through_dependent_points() {
    use CurrentReading::{Available, Pending, Stale};
    let keys = "devices.site.points = [
          { name = 'result', expr = 'sum * 2', sources.sum = 'calc/inner/sum' },
        ]
        devices.inner.sources = { a = 'bus/meter/a', b = 'bus/meter/b', unused = 'bus/spare/a' }
        devices.inner.points = [{ name = 'sum', expr = 'a + b' }]";
    let (good, bad) = (
        to_available(create_integer(3)),
        Available(Err(BadQuality::Timeout)),
    );
    for (a, b, expected) in [
        (&good, &good, "12"),
        (&good, &bad, "source_bad"),
        (&Stale, &good, "source_stale"),
        (&good, &Pending, "pending"),
        (&Pending, &bad, "source_bad"),
    ] {
        assert_eq!(evaluate_result(keys, a.clone(), b.clone()), expected);
    }
    let keys = keys.replace("a + b", "a + unused");
    assert_eq!(
        evaluate_result(&keys, good.clone(), good),
        "source_disabled"
    );
    let warnings = load_config(&keys).unwrap().warnings.to_string();
    assert!(
        warnings.contains("`bus/spare/a` has no value"),
        "{warnings}"
    );
}

#[test]
fn a_profile_takes_its_sources_from_each_device() {
    let keys = "devices.other = { profile = 'double', sources.x = 'bus/meter/a' }
        devices.site = { profile = 'double', sources.x = 'bus/meter/b' }
        [profiles.double]
        points = [{ name = 'result', expr = '2 * x' }]";
    let [a, b] = [1, 5].map(|integer| to_available(create_integer(integer)));
    assert_eq!(evaluate_result(keys, a, b), "10");
}

#[test]
fn each_invalid_point_is_an_error_that_names_the_cause() {
    for (keys, expected) in [
        (
            "expr = 'x', sources.x = 'buss/meter/a'",
            "did you mean `bus`?",
        ),
        (
            "expr = 'x', sources.x = 'bus/metre/a'",
            "did you mean `meter`?",
        ),
        (
            "expr = 'x', sources.x = 'bus/meter/powr'",
            "did you mean `power`?",
        ),
        (
            "expr = 'x', sources.x = 'bus/meter/reset'",
            "`poll = false`",
        ),
        ("expr = 'x', sources.x = 'local/meter/a'", "has no points"),
        ("expr = 'x', sources.x = 'bus/+/a'", "has a wildcard"),
        (
            "expr = 'x', sources.x = 'bus.meter.a'",
            "`input/device/point`",
        ),
        (
            "expr = '1', sources.a-1 = 'bus/meter/a'",
            "`a-1` cannot name a source",
        ),
        (
            "expr = 'y', sources.x = 'bus/meter/a'",
            "unknown variable `y`",
        ),
        ("expr = 'gateway.vars.tarif'", "did you mean `tariff`?"),
        ("expr = '1', write = true", "cannot be written"),
        ("expr = '1', max_age = '0s'", "`max_age` of 0"),
        ("units = 'W'", "`expr` is missing"),
        (
            "expr = 'x', sources.x = 'calc/site/p'",
            "calc/site/p -> calc/site/p",
        ),
    ] {
        let keys = format!("devices.site.points = [{{ name = 'p', {keys} }}]");
        let report = load_config(&keys).err().unwrap();
        assert!(report.contains(expected), "{report}");
        assert!(
            report.contains("inputs.calc.devices.site.points[0]"),
            "{report}"
        );
    }
}

#[test]
fn a_cycle_through_another_input_is_named() {
    let keys = "devices.site.points = [
          { name = 'outside', expr = 'x', sources.x = 'calc/site/first' },
          { name = 'first', expr = 'x', sources.x = 'other/site/second' },
        ]
        [inputs.other]
        type = 'computed'
        devices.site.points = [{ name = 'second', expr = 'x', sources.x = 'calc/site/first' }]";
    let report = load_config(keys).err().unwrap();
    let expected = "cycle: calc/site/first -> other/site/second -> calc/site/first";
    assert!(report.contains(expected), "{report}");
}
