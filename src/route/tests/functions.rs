mod binary;
mod go_semantics;

use super::*;

const PAYLOAD: &str = r#"{"t": 21, "v": 1234567.5, "zero": 0.0, "big": 9007199254740993,
    "name": " Pump A ", "device-id": "42", "tags": ["a", "b"], "at": 1700000000.25,
    "rows": [{"id": 1, "msg": "x"}, {"id": 2, "msg": "y"}], "map": {"z": 1.50, "a": 2}}"#;

#[track_caller]
fn assert_renders(cases: &[(&str, &str)]) {
    for (template, expected) in cases {
        let template = template.replace("@.", ".msg.data.");
        assert_eq!(
            render_data(&template, PAYLOAD).as_deref(),
            Ok(*expected),
            "{template}"
        );
    }
}

#[test]
fn go_syntax_works_as_in_go() {
    assert_renders(&[
        ("a {{- /* }} */ -}} b{{\"}}\"}} {{- 1 -}} \n c", "ab}}1c"),
        ("{ {{- `a` }}:{{@.t}}}", r#"{"a":21}"#),
        (
            r#"[{{ range $i, $row := @.rows }}{{ if $i }},{{ end }}"{{ .msg }}{{ $row.id }}{{ $.msg.input }}"{{ end }}]"#,
            r#"["x1plant","y2plant"]"#,
        ),
        (
            "{{ with @.gone }}a{{ else }}{{ @.t }}{{ end }} {{ @.t }}",
            "21 21",
        ),
        (
            "{{ with @.gone }}a{{ else }}{{ with @.map }}{{ .a }}{{ end }}{{ end }}",
            "2",
        ),
        (
            "{{ if @.zero }}a{{ else if gt @.v 8 }}{{ @.t }}{{ end }}",
            "21",
        ),
        ("{{ (index @.rows 1).id }}{{ len @.tags }}", "22"),
        ("{{ $n:=1 }}{{ $n = add $n .5 }}{{ $n }}", "1.5"),
        (
            r#"{{ index .msg.data "device-id" }} {{ "a" | index .msg.data "map" }}"#,
            "42 2",
        ),
        (r#"{{ index .msg.headers "x-nats-subject" 0 }}"#, "a.b"),
        (
            "{{ define `t` }}{{ .gateway.id }}{{ end }}{{ template `t` . }}",
            "gw-7",
        ),
        ("{{ @.map | index @.map | default `none` }}", "none"),
        ("{{ range @.tags }}{{ . }}{{ break }}{{ end }}", "a"),
    ]);
}

#[test]
fn string_functions_render_expected_results() {
    assert_renders(&[
        ("{{ @.name | trim | upper | replace ` ` `_` }}", "PUMP_A"),
        (
            "{{ `abc` | trimPrefix `a` | trimSuffix `c` }}{{ trunc 1 `éa` }}",
            "bé",
        ),
        ("{{ split `.` .msg.subject | join `-` }}", "a-b"),
        (
            "{{ contains `m` @.name }} {{ hasPrefix `x` @.name }} {{ hasSuffix 1 @.t }}",
            "true false true",
        ),
        ("{{ @.gone | default `x` }} {{ @.zero | default 5 }}", "x 0"),
        ("{{ index .msg.headers `Gone` 0 | default `none` }}", "none"),
        (
            "{{ b64enc `é` }} {{ b64dec `w6k=` }} {{ urlquery `a b` }}",
            "w6k= é a+b",
        ),
        (
            "[{{ quote @.t }},{{ toString @.t }},{{ printf `%q` `a` }}]",
            r#"["21","21","a"]"#,
        ),
    ]);
}

#[test]
fn number_functions_stay_exact_and_print_as_json() {
    assert_renders(&[
        (
            "{{ add @.big 2 }} {{ sub 1 @.t }} {{ mod @.t 2 }}",
            "9007199254740995 -20 1",
        ),
        (
            "{{ div @.t 2 }} {{ div @.t 3 }} {{ mul @.t 0.5 }}",
            "10.5 7 10.5",
        ),
        ("{{ min @.t 3 }} {{ max @.t 3 }} {{ abs -2 }}", "3 21 2"),
        (
            "{{ round 2.567 2 }} {{ round 2.5 }} {{ floor 2.5 }} {{ ceil 2.1 }}",
            "2.57 3 2 3",
        ),
        (
            "[{{ index .msg.data `device-id` | int }},{{ float @.t }}]",
            "[42,21.0]",
        ),
        ("[{{ printf `%.2f` @.t }}]", "[21.00]"),
        (
            "{{ printf `%04x %v%%` @.t @.v }} {{ print @.v }}",
            "0015 1234567.5% 1234567.5",
        ),
    ]);
    assert_fails(render_data("{{ div 1 0 }}", ""), "divided by zero");
    assert_fails(
        render_data("{{ mul .msg.data .msg.data }}", "9007199254740993"),
        "out of range",
    );
    assert_fails(render_data("{{ printf `%d` 1.5 }}", ""), "needs an integer");
}

#[test]
fn time_functions_render_expected_results() {
    assert_renders(&[
        (
            "{{ .msg.time }} {{ .msg.time_unsure }}",
            "2027-01-02T12:00:00.000Z false",
        ),
        (
            "{{ unixEpoch .msg.time }} {{ unixMilli .msg.time }}",
            "1798891200 1798891200000",
        ),
        ("{{ fromUnix @.at }}", "2023-11-14T22:13:20.250Z"),
        (
            "{{ fromUnixMilli 5 | date `Mon 2 Jan 2006, 15:04:05.000 %` }}",
            "Thu 1 Jan 1970, 00:00:00.005 %",
        ),
        (
            "{{ date `2006-01-02T15:04:05Z07:00` .msg.time }}",
            "2027-01-02T12:00:00Z",
        ),
        (
            "{{ fromUnix @.at | date `05.999999999Z07 05,00 02.01.2006` }}",
            "20.25Z 20,25 14.11.2023",
        ),
        (
            "{{ date `Jan _2 05.999-07 a_2006` .msg.time }}",
            "Jan  2 00+00 a_2027",
        ),
        ("{{ len now }}", "24"),
    ]);
}

#[test]
fn field_hash_equals_hash_of_its_rendered_json() {
    let hash = hex::encode(ring::digest::digest(
        &ring::digest::SHA256,
        br#"{"z":1.50,"a":2}"#,
    ));
    let expected = format!(r#"["sha256:{hash}",{{"z":1.50,"a":2}}]"#);
    assert_renders(&[
        (r#"["sha256:{{ sha256 @.map }}",{{ @.map }}]"#, &expected),
        (
            r#"["sha256:{{ @.map | toJson | sha256 }}",{{ toJson @.map }}]"#,
            &expected,
        ),
        (
            "{{ dict `b` @.tags `a` (list 1 nil) | toJson }}",
            r#"{"a":[1,null],"b":["a","b"]}"#,
        ),
    ]);
}

#[test]
fn a_loop_can_look_up_each_of_thousands_of_points() {
    let values: serde_json::Value = (0..3000).map(|n| (format!("p{n}"), n)).collect();
    let template = "[{{ range $name, $_ := .msg.data }}\
        {{ sub (len $.msg.data) (index $.msg.data $name) }},{{ end }}0]";
    let result = render_data(template, values.to_string()).unwrap();
    let differences: Vec<u64> = serde_json::from_str(&result).unwrap();
    assert_eq!(differences.iter().sum::<u64>(), 4_501_500);
}
