//! `tagferry test`, and the other commands that need no gateway.

mod diagnostics;

use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::{Gateway, build_tagferry_command};

const CONFIG: &str = r#"
[gateway]
id = "gw"
vars = { limit = 50, serial = "0" }

[inputs.local]
type = "mqtt-listener"
listen = "127.0.0.1:1883"
users = { plug = { file = "secrets/missing" } }

[inputs.bus]
type = "modbus"
url = "tcp://127.0.0.1:1502"
devices.meter.points = [{ name = "energy", address = 0, write = {} }]

[outputs]
cloud = { type = "mqtt", url = "mqtt://127.0.0.1:1884", password = { file = "secrets/missing" }, username = "gw" }
hub = { type = "nats", servers = ["nats://127.0.0.1:4222"] }
hook = { type = "http", url = "http://127.0.0.1:8080/in?sig=S3CRET", token = { env = "TAGFERRY_UNSET" } }
db = { type = "state", namespace = "site" }

[routes.hot]
from = ["local"]
match = "site/+"
when = 'msg.data.t > gateway.vars.limit'
topic = 'alerts/{{ .msg.subject | trimPrefix "site/" }}'
to = ["cloud"]

[routes.raw]
from = ["local"]
match = "raw/#"
pass_headers = ["Trace"]
to = ["hub", "hook", "db"]

[routes.each]
from = ["local"]
match = "list"
split = "msg.data"
retain = true
priority = "high"
to = ["cloud"]

[routes.ping]
from = ["local"]
match = "ping"
reply.data = '{"qos": {{ .msg.meta.qos }}, "time": "{{ .msg.time }}", "serial": {{ .gateway.vars.serial }}}'

[routes.write]
from = ["local"]
match = "write"
to = ["bus"]

[routes.minute]
from = ["bus"]
match = "bus/+"
aggregate = { window = "1m", points.energy = ["max", "count"] }
data = '{"end": "{{ .msg.data.time }}", "max": {{ .msg.data.values.energy_max | default -1 }}}'
to = ["cloud"]
"#;

const HOT_TEST: &str = r#"
[[tests]]
name = "hot readings are forwarded"
input = "local"
subject = "site/probe"
payload = '{"t": 60, "id": 1}'
expected = [{ output = "cloud", topic = "alerts/probe", payload = '{"id":1.0,"t":60}' }]
"#;

/// Returns the exit code, and the output with the directory removed from file names.
fn run_command(gateway: &Gateway, arguments: &[&str]) -> (i32, String) {
    let mut command = gateway.build_command(arguments);
    let output = command.current_dir(gateway.directory()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let directory = format!("{}/", gateway.directory().display());
    (output.status.code().unwrap(), text.replace(&directory, ""))
}

fn run_tests(gateway: &Gateway, tests: &str, options: &[&str]) -> (i32, String) {
    fs::write(gateway.directory().join("tests.toml"), tests).unwrap();
    run_command(gateway, &[&["test", "tests.toml"], options].concat())
}

#[track_caller]
fn assert_passes(tests: &str, options: &[&str]) {
    let (code, text) = run_tests(&Gateway::prepare(CONFIG), tests, options);
    let summary = format!("{} passed, 0 failed", tests.matches("[[tests]]").count());
    assert!(code == 0 && text.contains(&summary), "{text}");
}

#[track_caller]
fn assert_fails(tests: &str, expected: &[&str]) {
    let (code, text) = run_tests(&Gateway::prepare(CONFIG), tests, &[]);
    assert_eq!(code, 1, "{text}");
    for part in expected {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

#[test]
fn a_passing_test_needs_no_server_secret_or_data_directory() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    let config = CONFIG.replace("127.0.0.1:1884", &address);
    let gateway = Gateway::prepare(&config.replace("127.0.0.1:1883", &address));
    let saved_on_windows = format!("\u{feff}{}", HOT_TEST.replace('\n', "\r\n"));
    for tests in [HOT_TEST, &saved_on_windows] {
        let expected = "ok      hot readings are forwarded\n1 passed, 0 failed\n";
        assert_eq!(run_tests(&gateway, tests, &[]), (0, expected.to_owned()));
    }
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
    assert!(!gateway.get_data_dir().exists());
}

#[test]
fn every_kind_of_difference_fails_with_a_diff() {
    let change = |old, new| HOT_TEST.replace(old, new);
    assert_fails(
        &(HOT_TEST.to_owned() + &change(r#""t":60"#, r#""t":61"#)),
        &[
            "FAILED  hot readings are forwarded (tests.toml:10)",
            "messages to `cloud`: 1 expected (-), 1 actual (+)",
            "-    \"t\": 61\n    +    \"t\": 60\n",
            "1 passed, 1 failed",
        ],
    );
    assert_fails(
        &change("alerts/probe", "alerts/x"),
        &["+  topic: \"alerts/probe\""],
    );
    assert_fails(
        &change("\"cloud\"", "\"hub\""),
        &["`hub`: 1 expected (-), 0 actual"],
    );
    assert_fails(
        &change("\"t\": 60", "\"t\": 6"),
        &["`cloud`: 1 expected (-), 0 actual"],
    );
    assert_fails(
        &change("topic =", "retain = true, topic ="),
        &["+  retain: false"],
    );
    assert_fails(
        &change("topic =", "headers.A = 'b', topic ="),
        &["+  header A: []"],
    );
    let filtered = change("expected = [", "expected = [] # ");
    assert_fails(&filtered, &["`cloud`: 0 expected (-), 1 actual"]);
    assert_fails(
        &filtered.replace("\"t\": 60, ", ""),
        &["failures of `hot`", "when: "],
    );
    let template = "[[tests]]\nname = 'a'\ninput = 'local'\n";
    assert_fails(
        &format!(
            "{template}subject = 'site/a'\nexpected = [{{ failed = 'hot', error = 'other' }}]"
        ),
        &["-  error: \"other\""],
    );
    assert_fails(
        &format!(
            "{template}subject = 'list'\npayload = [1, 2]\n\
             expected = [{{ output = 'cloud', payload = 2 }}, {{ output = 'cloud', payload = 1 }}]"
        ),
        &["2 expected (-), 2 actual"],
    );
    assert_fails(
        &format!(
            "{template}subject = 'raw/a'\npayload_hex = 'ff'\n\
             expected = [{{ output = 'db' }}, {{ output = 'hub' }}, {{ output = 'hook' }}]"
        ),
        &["messages to `db`", "not binary data"],
    );
}

#[test]
fn tests_see_what_each_destination_receives() {
    let tests = r#"
        [[tests]]
        name = "binary"
        input = "local"
        subject = "raw/Air PM2.5"
        payload_hex = "00 ff 0x0935"
        headers = { Trace = ["a", "b"], Other = "c" }
        expected = [
          { output = "db", error = "binary data" },
          { output = "hub", topic = "raw.Air_PM2.5", payload_hex = "00ff0935", headers = { trace = ["a", "b"], Other = [] } },
          { output = "hook", url = "http://127.0.0.1:8080/in?sig=********", headers.Content-Type = "application/octet-stream" },
        ]

        [[tests]]
        name = "state"
        input = "local"
        subject = "raw/door"
        payload = "open"
        expected = [
          { output = "db", path = '.namespace{.name=="site"}.raw/door', payload = '"open"' },
          { output = "hub", payload = "open" },
          { output = "hook" },
        ]

        [[tests]]
        name = "split"
        input = "local"
        subject = "list"
        payload = [{ a = 1 }, 2]
        expected = [
          { output = "cloud", payload = { a = 1 }, retain = true, priority = "high" },
          { output = "cloud", payload = "2" },
        ]

        [[tests]]
        name = "reply"
        input = "local"
        subject = "ping"
        reply_to = "inbox"
        meta.qos = 2
        time = 2027-03-04T07:06:07+02:00
        expected = [{ reply = true, topic = "inbox", payload = { qos = 2, time = "2027-03-04T05:06:07.000Z", serial = "0" } }]

        [[tests]]
        name = "command"
        input = "local"
        subject = "write"
        reply_to = "inbox"
        payload = { id = 1, device = "meter", set.energy = 0 }
        expected = [{ output = "bus", payload = '{"id":1,"device":"meter","set":{"energy":0}}', reply_to = "inbox" }]

        [[tests]]
        name = "filtered and failed"
        input = "local"
        subject = "site/probe"
        events = [{ payload.t = 50 }, { payload = "{}" }, { payload = "{" }]
        expected = [{ failed = "hot", error = "when" }, { failed = "hot" }]
    "#;
    assert_passes(tests, &[]);
}

#[test]
fn timed_events_fill_and_close_windows() {
    let create_test = |keys: &str, expected: &[(&str, i32)]| {
        let expected = expected.iter().map(|(end, max)| {
            format!("{{ output = 'cloud', payload = {{ end = '2027-01-02T{end}:00.000Z', max = {max} }} }}")
        });
        format!(
            "[[tests]]\nname = 'a'\ninput = 'bus'\nsubject = 'bus/meter'\n{keys}\nexpected = [{}]\n",
            Vec::from_iter(expected).join(", ")
        )
    };
    let events = "time = '2027-01-02T12:00:00Z'\nevents = [
        { at = '10s', payload = { device = 'meter', values.energy = 7 } },
        { at = '59s', payload = { device = 'meter', values.energy = 5 } },
        { time = 2027-01-02T12:02:00Z, payload = { device = 'meter', values.energy = 9 } },
    ]";
    let windows = [("12:01", 7), ("12:02", -1), ("12:03", 9), ("12:04", -1)];
    let tests = [
        create_test(events, &windows[..3]),
        create_test(&format!("{events}\nuntil = '2m 59s'"), &windows[..2]),
        create_test(&format!("{events}\nuntil = '4m'"), &windows),
        create_test(
            "payload = { device = 'meter', time = '2027-01-02T08:30:05Z', values.energy = 3 }",
            &[("08:31", 3)],
        ),
    ];
    assert_passes(&tests.concat(), &[]);
}

#[test]
fn polls_derive_computed_points_and_alarms_on_request() {
    let gateway = Gateway::prepare(
        r#"
        outputs.cloud = { type = "mqtt", url = "mqtt://127.0.0.1:1884" }
        alarms.overload = { point = "calc/site/total", raise = "value > 10", delay = "5s" }

        [inputs.bus]
        type = "modbus"
        url = "tcp://127.0.0.1:1502"
        devices.a = { unit = 1, points = [{ name = "power", address = 0 }] }
        devices.b = { unit = 2, points = [{ name = "power", address = 0 }] }

        [inputs.calc]
        type = "computed"
        devices.site.points = [{ name = "total", expr = "a + b", sources = { a = "bus/a/power", b = "bus/b/power" } }]

        [routes]
        total = { from = ["calc"], data = "{{ toJson .msg.data.values }}", to = ["cloud"] }
        alarm = { from = ["gateway.alarms"], data = "{{ .msg.data.state }} {{ .msg.time }}", to = ["cloud"] }
        "#,
    );
    let tests = r#"
        [[tests]]
        name = "overload"
        input = "bus"
        subject = "bus/a"
        derived_events = true
        events = [
          { at = "0s", payload.values.power = 1 },
          { at = "1s", payload.values.power = 5.5 },
          { at = "1s", subject = "bus/b", payload.values.power = 6 },
          { at = "6s", payload.values.power = 7 },
          { at = "7s", payload.bad.power = "timeout" },
          { at = "8s", payload.values.power = 0 },
        ]
        expected = [
          { output = "cloud", payload.total = 11.5 },
          { output = "cloud", payload.total = 13 },
          { output = "cloud", payload = "raised 2027-01-01T00:00:06.000Z" },
          { output = "cloud", payload = "{}" },
          { output = "cloud", payload.total = 6 },
          { output = "cloud", payload = "cleared 2027-01-01T00:00:08.000Z" },
        ]
    "#;
    let (code, text) = run_tests(&gateway, tests, &[]);
    assert_eq!(code, 0, "{text}");
    let (_, text) = run_tests(&gateway, &tests.replace("= true", "= false"), &[]);
    assert!(text.contains("6 expected (-), 0 actual"), "{text}");
    let (code, text) = run_tests(&gateway, &tests.replace("bad.power", "bad.powr"), &[]);
    assert!(
        code == 1 && text.contains("did you mean `power`?"),
        "{text}"
    );
}

#[test]
fn an_invalid_test_file_is_rejected_with_its_line() {
    #[rustfmt::skip]
    let cases = [
        ("[[tests]]", "[[test]]", "tests.toml:2:3: error: test: unknown key `test`; did you mean `tests`?"),
        ("subject", "subjct", "tests.toml:5:1: error: tests[0].subjct: unknown key `subjct`; did you mean `subject`?"),
        ("topic", "topik", "tests.toml:7:33: error: tests[0].expected[0].topik: unknown key"),
        ("\"local\"", "\"locl\"", "tests.toml:4:1: error: tests[0].input: the config has no input `locl`; did you mean `local`?"),
        ("\"cloud\"", "\"clod\"", "no output `clod`; did you mean `cloud`?"),
        ("output = \"cloud\", ", "", "set exactly one of"),
        ("expected =", "# ", "`expected` is missing"),
        ("\npayload =", "\npayload_hex =", "tests.toml:6:1: error: tests[0].payload_hex: the payload is not hex"),
        ("input =", "time = 2027-01-02\ninput =", "tests.toml:4:1: error: tests[0].time: `2027-01-02` is not a time"),
        ("input =", "events = []\ninput =", "`events` is empty"),
        ("\"site/probe\"", "\"site/probe", "tests.toml:5:"),
        (HOT_TEST, "# Nothing yet\n", "the file has no test"),
    ];
    for (old, new, expected) in cases {
        assert_fails(&HOT_TEST.replace(old, new), &[expected]);
    }
}

#[test]
fn a_variable_on_the_command_line_overrides_the_config() {
    let tests = HOT_TEST.replace("expected = [", "expected = [] # ")
        + "[[tests]]\nname = 'a'\ninput = 'local'\nsubject = 'ping'\nreply_to = 'inbox'\n\
           expected = [{ reply = true, payload = { qos = 1, time = '2027-01-01T00:00:00.000Z', serial = '1.10' } }]";
    let options = [
        "--var",
        "limit=1",
        "--var",
        "limit=60",
        "--var",
        "serial=1.10",
    ];
    assert_passes(&tests, &options);

    let gateway = Gateway::prepare(
        "outputs.cloud = { type = 'mqtt', url = 'mqtt://${vars.host}', qos = '${vars.qos}', client_id = '${vars.id}' }",
    );
    let check = |variables: [&str; 3]| {
        let options = variables.map(|it| ["--var", it]).concat();
        run_command(&gateway, &[&["check"], &options[..]].concat())
    };
    for id in [
        "id=a=b",
        "id=\"12\"",
        "id=12 # east",
        "id=2027-01-02",
        "id=007",
    ] {
        let (code, text) = check(["host=127.0.0.1", "qos=2", id]);
        assert_eq!(code, 0, "{text}");
    }
    let (code, text) = check(["hots=127.0.0.1", "qos=3", "id=a"]);
    assert!(code == 1 && text.contains("`host` is not set"), "{text}");
    assert!(text.contains("outputs.cloud.qos"), "{text}");
    assert!(check(["host", "qos=2", "id=a"]).1.contains("NAME=VALUE"));
}

#[test]
fn check_prints_its_diagnostics_as_json() {
    let gateway = Gateway::prepare(CONFIG);
    let check = || {
        let mut command = gateway.build_command(&["check", "--json"]);
        let output = command.output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        (output.status.code().unwrap(), report)
    };
    assert_eq!(check(), (0, json!({ "valid": true, "diagnostics": [] })));
    gateway.write_config("[gateway]\n  memroy = 1");
    let diagnostic = json!({
        "file": gateway.config_path(),
        "line": 2,
        "column": 3,
        "key": ["gateway", "memroy"],
        "severity": "error",
        "message": "unknown key `memroy`; did you mean `memory`?",
    });
    assert_eq!(
        check(),
        (1, json!({ "valid": false, "diagnostics": [diagnostic] }))
    );
    fs::remove_file(gateway.config_path()).unwrap();
    let (code, report) = check();
    let message = report["diagnostics"][0]["message"].as_str().unwrap();
    assert!(code == 1 && message.starts_with("cannot read"), "{report}");
}

#[test]
fn profiles_lists_the_built_in_profiles_and_their_points() {
    let run = |arguments: &[&str]| {
        let mut command = build_tagferry_command();
        let output = command.arg("profiles").args(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.success(), text)
    };
    let document: Value = serde_json::from_str(&run(&["--json"]).1).unwrap();
    let profiles = document["profiles"].as_array().unwrap();
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config/profiles")).unwrap();
    assert_eq!(profiles.len(), files.count());
    let list = run(&[]).1;
    for profile in profiles {
        assert!(list.contains(profile["name"].as_str().unwrap()), "{list}");
    }
    assert_eq!(profiles[0]["type"], "modbus");
    let voltage = json!({ "name": "voltage", "address": 0, "type": "f32", "units": "V" });
    assert_eq!(profiles[0]["points"][0], voltage);

    let text = run(&["eastron-sdm120"]).1;
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(
        words.contains(r#"voltage V address = 0, type = "f32""#),
        "{text}"
    );
    let (is_success, text) = run(&["eastron-sdm12"]);
    assert!(
        !is_success && text.contains("did you mean `eastron-sdm120`?"),
        "{text}"
    );
}
