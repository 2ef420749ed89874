use serde_json::{Value, json};

use super::Formula;

/// Returns the result, or the message that a user would see.
fn evaluate_formula(source: &str, x: Value) -> Result<Value, String> {
    let formula = Formula::compile(source, &["x"]).map_err(|error| error.to_string())?;
    formula.eval(&[("x", x)]).map_err(|error| error.to_string())
}

#[test]
fn formulas_compute_on_json_values() {
    for (source, x, expected) in [
        ("x + 1", json!(41), json!(42)),
        ("x % 2", json!(7), json!(1)),
        ("x / 2", json!(7), json!(3)),
        ("x * 1.5 - 1", json!(20), json!(29.0)),
        ("x", json!(u64::MAX), json!(u64::MAX)),
        ("x - 1", json!(i64::MAX), json!(i64::MAX - 1)),
        ("x['a-b'].c[1]", json!({"a-b": {"c": [1, 2]}}), json!(2)),
        ("x.map(x, x * 2)", json!([1, 2]), json!([2, 4])),
        ("x.exists_one(n, n > 1)", json!([1, 2]), json!(true)),
        ("x.lowerAscii() + '!'", json!("AB"), json!("ab!")),
        (
            "x.replace('a', 'b').split(',')",
            json!("a,c"),
            json!(["b", "c"]),
        ),
        ("math.abs(x)", json!(-3), json!(3)),
        ("math.greatest(x, 5)", json!(3), json!(5)),
        ("x.matches('^a\\\\d+$')", json!("a12"), json!(true)),
        ("matches(x, '^b')", json!("a12"), json!(false)),
        ("type(x) == string", json!("a"), json!(true)),
        ("x.?a.orValue(5)", json!({}), json!(5)),
        ("has(x.a) && !has(x.b.c)", json!({"a": null}), json!(true)),
        ("x.gone > 1 || true", json!({}), json!(true)),
    ] {
        assert_eq!(evaluate_formula(source, x), Ok(expected), "{source}");
    }
}

#[test]
fn invalid_expressions_fail_to_compile() {
    for (source, expected) in [
        ("y + 1", "unknown variable `y`"),
        ("[1].all(n, m > 0)", "unknown variable `m`"),
        ("x.shout()", "unknown function `shout`"),
        ("x = 1", "not valid CEL at 1:3"),
        ("x.matches('(')", "unclosed group"),
        (" ", "needs 1 to"),
    ] {
        let error = Formula::compile(source, &["x"]).unwrap_err().to_string();
        assert!(error.contains(expected), "{source}: {error}");
    }
}

#[test]
fn errors_name_the_field_or_types_but_not_values() {
    let missing_error = evaluate_formula("x.a.b > 1", json!({"a": {}})).unwrap_err();
    assert!(
        missing_error.starts_with("`x.a.b` is missing"),
        "{missing_error}"
    );
    let type_error = evaluate_formula("x + 1", json!("secret")).unwrap_err();
    assert_eq!(type_error, "`+` does not work on string and int");
    assert!(
        evaluate_formula("x / 0.0", json!(1))
            .unwrap_err()
            .contains("finite")
    );
}

#[test]
fn nesting_depth_is_limited() {
    let sum = |terms| vec!["x"; terms].join("+");
    assert_eq!(evaluate_formula(&sum(40), json!(1)), Ok(json!(40)));
    for source in [sum(41), sum(8000), "(".repeat(8000), "!".repeat(16_000)] {
        assert!(evaluate_formula(&source, json!(1)).is_err());
    }
}

#[test]
fn loops_are_limited_in_iterations_and_allocated_bytes() {
    let numbers: Value = (0..1000).collect();
    let iteration_error =
        evaluate_formula("x.all(a, x.all(b, x.all(c, true)))", numbers.clone()).unwrap_err();
    assert!(
        iteration_error.contains("iteration budget") || iteration_error.contains("ran for"),
        "{iteration_error}"
    );
    let size_error = evaluate_formula("x.map(a, x)", numbers).unwrap_err();
    assert!(size_error.contains("bytes of lists"), "{size_error}");
    for source in ["x.split(',')", "x.replace(',', x)"] {
        let size_error = evaluate_formula(source, ",".repeat(100_000).into()).unwrap_err();
        assert!(size_error.contains("would be over"), "{size_error}");
    }
}
