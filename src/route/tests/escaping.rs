use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

fn render_name(output: &str, key: &str, template: &str, value: Value) -> Result<String, String> {
    let event = create_event("line.1", json!({ "x": value }).to_string());
    Ok(run_single_route(output, key, template, &event)?
        .unwrap()
        .topic
        .to_string())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_string_round_trips_through_json_and_path_escaping(
        text in "[\"\\\\{}\\[\\],:=;./ \n\u{0}\u{1}0a\u{2028}é😀]{0,12}",
    ) {
        let payload = json!({ "x": text, "list": [text] }).to_string();
        let expected = json!({ "quoted": format!("<{text}>"), "bare": text, text.clone() + "k": 1 });
        for value in [".msg.data.x", "index .msg.data.list 0"] {
            let template = r#"{"quoted": "<{{ X }}>", "bare": {{ X }}, "{{ X }}k": 1}"#;
            let result = render_data(&template.replace('X', value), &payload).unwrap();
            prop_assert_eq!(&serde_json::from_str::<Value>(&result).unwrap(), &expected);
        }
        let path = render_name("state", "path", r#".a[id="{{ .msg.data.x }}"]"#, text.clone().into());
        prop_assert_eq!(path, Ok(format!(".a[id={}]", json!(text))));
    }
}

#[test]
fn unquoted_value_preserves_type_and_precision() {
    for json in [
        "18446744073709551615",
        "-9223372036854775807",
        "1234567.5",
        "8.0",
        "true",
        "null",
        r#""9""#,
        r#"{"a":[1,"b c"]}"#,
    ] {
        for template in ["[{{ .msg.data }}]", "[{{ $x := .msg.data }}{{ $x }}]"] {
            assert_eq!(render_data(template, json), Ok(format!("[{json}]")));
        }
    }
}

#[test]
fn printf_result_cannot_inject_json() {
    let template = r#"{"a": {{ printf "%s" .msg.data.x }}}"#;
    for text in [r#"1, "admin": true"#, "[1]"] {
        let result = render_data(template, json!({ "x": text }).to_string());
        assert_eq!(result, Ok(format!(r#"{{"a": {}}}"#, json!(text))));
    }
    let after_backslash = r#"["{{ if true }}\{{ end }}{{ .msg.data }}"]"#;
    assert_fails(render_data(after_backslash, "n"), "cannot follow");
}

#[test]
fn escaping_follows_the_branch_that_was_taken() {
    let template =
        r#"[{{ if .msg.data.q }}"{{ end }}{{ .msg.data.x }}{{ if .msg.data.q }}"{{ end }}]"#;
    for quoted in [true, false] {
        let payload = json!({ "q": quoted, "x": "a\"" }).to_string();
        assert_eq!(render_data(template, payload).as_deref(), Ok(r#"["a\""]"#));
    }
}

#[test]
fn plain_text_is_not_escaped() {
    let payload = r#"{"x": "a \"b\""}"#;
    for (template, expected) in [
        ("[INFO] {{ .msg.data.x }}", r#"[INFO] a "b""#),
        ("{{ .msg.data.x }}", r#"a "b""#),
        ("", ""),
    ] {
        assert_eq!(render_data(template, payload).as_deref(), Ok(expected));
    }
    let forced = "format = 'text'\ndata";
    let text = run_single_route(
        "hub",
        forced,
        "[{{ .msg.input }}] [a]",
        &create_event("a", ""),
    );
    assert_eq!(text.unwrap().unwrap().payload, "[plant] [a]");
    let state = run_single_route(
        "state",
        "data",
        "{{ .msg.data.x }}",
        &create_event("a", payload),
    );
    assert_eq!(state.unwrap().unwrap().payload, r#""a \"b\"""#);
}

#[test]
fn binary_data_is_raw_in_text_and_base64_in_json() {
    let binary = create_event("a", b"\xff\x00");
    let result = |template| {
        run_single_route("hub", "data", template, &binary)
            .unwrap()
            .unwrap()
    };
    assert_eq!(result("{{ .msg.data }}").payload, binary.payload);
    assert_eq!(
        result(r#"[{{ .msg.data }},"{{ .msg.data }}",{{ b64enc .msg.data }}]"#).payload,
        r#"["/wA=","/wA=","/wA="]"#
    );
}

#[test]
fn a_missing_field_fails_wherever_it_would_be_printed() {
    for action in [
        ".msg.data.gone",
        ".msg.data.none",
        ".msg.data.none.deeper",
        "toJson .msg.data.gone",
        "print .msg.data.gone",
        "printf `%s` .msg.data.gone",
        "urlquery .msg.data.gone",
        "upper .msg.data.none",
        "add 1 .msg.data.gone",
        "index .msg.headers `Gone` 0",
        "with .msg.data }}{{ .gone }}{{ end",
    ] {
        let template = format!("a {{{{ {action} }}}}");
        assert_fails(render_data(&template, r#"{"none": null}"#), "| default");
    }
}

#[test]
fn topic_value_is_escaped_to_one_level_unless_multi_level() {
    for (template, expected) in [
        ("a/{{ .msg.data.x }}/c", "a/$b_c_d/c"),
        ("{{ .msg.data.x }}", "_b_c_d"),
        ("a/{{ lower .msg.data.x }}", "a/$b_c_d"),
        ("a/{{ .msg.data.x | levels }}", "a/$b/c.d"),
        ("a.{{ .msg.subject }}\n", "a.line.1"),
        ("{{ .msg.topic }}/a", "vendor/nats/line.1/a"),
        (r#"{{ .msg.subject | replace "." "/" }}"#, "line/1"),
        ("{{ .gateway.vars.site }}", "north/hall.2"),
    ] {
        let topic = render_name("hub", "topic", template, "$b/c.d".into());
        assert_eq!(topic.as_deref(), Ok(expected), "{template}");
    }
    let render_single_value = |value| render_name("hub", "topic", "{{ .msg.data.x }}", value);
    assert_fails(render_single_value("".into()), "empty");
    assert_fails(render_single_value(json!([1])), "a list or an object");
}

#[test]
fn unquoted_path_value_rejects_path_syntax() {
    let path = |value: &str| {
        render_name(
            "state",
            "path",
            ".{{ .msg.subject }}.{{ .msg.data.x }}",
            value.into(),
        )
    };
    assert_eq!(path("pump-1").as_deref(), Ok(".line.1.pump-1"));
    for value in ["a.b", "a[id=1]", "a\"", "a}", ""] {
        assert_fails(path(value), "put it in quotes");
    }
}

#[test]
fn line_breaks_in_header_values_are_replaced() {
    let event = create_event("a", json!({ "x": "a\r\nEvil: 1" }).to_string());
    let message = run_single_route("hub", "headers.Note", "{{ .msg.data.x }}", &event);
    let headers = message.unwrap().unwrap().headers;
    assert_eq!(headers.get("Note"), Some("a  Evil: 1"));
}

#[test]
fn rendering_is_limited_in_iterations_depth_and_size() {
    let text = "a".repeat(100_000);
    for (template, expected) in [
        ("{{ range 9999999999 }}{{ end }}", "the render"),
        ("{{ range 100 }}{{ $.msg.data }}{{ end }}", "over its limit"),
        ("{{ replace `a` .msg.data .msg.data }}", "would give over"),
        ("{{ split `` .msg.data }}", "would give over"),
        (
            "{{ $x := `a` }}{{ range 99 }}{{ $x = print $x $x }}{{ end }}",
            "larger",
        ),
        (
            "{{ define `t` }}{{ template `t` }}{{ end }}{{ template `t` }}",
            "depth",
        ),
    ] {
        assert_fails(
            render_data(template, &text).map(|result| result.len()),
            expected,
        );
    }
    let copy =
        |n| format!("r{n} = {{ from = ['plant'], to = ['hub'], data = '{{{{ .msg.data }}}}' }}\n");
    let copies = build_router(&(0..200).map(copy).collect::<String>());
    let steps = route_event(&copies, PLANT, &create_event("a", "a".repeat(1 << 20)));
    let stored = steps
        .iter()
        .filter(|step| matches!(step, RouteAction::Store { .. }));
    assert_eq!((stored.count(), steps.len()), (8, 200));
}
