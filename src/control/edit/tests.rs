use serde_json::{Value, json};

use super::*;
use crate::control::local_keys::LOCAL_SECTIONS;

const BUS: &str = r#"# Pump house

# The meter bus
[inputs.bus]
type = "modbus"   # by the door
timeout = "1s"    # it is slow

[inputs.bus.devices.meter]
points = [   # from the manual
  { name = "a", address = 0x10, scale = 1.0 },   # about a
  # above b
  { name = "b", address = 2 },   # about b
  { name = "c", address = 4, invalid = [0x7fffffffffffffff] }   # about c
]

# Uplink
[outputs.cloud]
topics = ["a", "b"]
"#;

fn create_entry_name(section: &str, name: &str) -> EntryName {
    EntryName {
        section: section.into(),
        name: name.into(),
    }
}

fn parse_settings(config: &Value) -> Option<EntrySettings> {
    serde_json::from_str(&format!("{config:#}")).unwrap()
}

fn edit_entry(text: &str, section: &str, name: &str, change: impl FnOnce(&mut Value)) -> String {
    let mut config = toml::from_str::<Value>(text).unwrap()[section][name].take();
    change(&mut config);
    let entry = Entry {
        enabled: Some(true),
        config: parse_settings(&config),
    };
    put_entry(text, &create_entry_name(section, name), entry, false).unwrap()
}

fn edit_points(change: impl FnOnce(&mut Vec<Value>)) -> String {
    edit_entry(BUS, "inputs", "bus", |bus| {
        change(bus["devices"]["meter"]["points"].as_array_mut().unwrap())
    })
}

#[test]
fn browser_number_formatting_is_not_a_change() {
    let text = edit_points(|points| {
        points[0]["scale"] = json!(1);
        points[2]["invalid"][0] = json!(9_223_372_036_854_776_000_u64);
    });
    assert_eq!(text, BUS);
}

#[test]
fn changing_a_value_preserves_its_comment_and_line_endings() {
    for text in [BUS.to_owned(), BUS.replace('\n', "\r\n")] {
        let changed = edit_entry(&text, "inputs", "bus", |bus| bus["timeout"] = json!("2s"));
        assert_eq!(changed, text.replace("1s", "2s"));
    }
}

#[test]
fn point_comments_survive_removal_append_and_rename() {
    let without_a = edit_points(|points| drop(points.remove(0)));
    assert_eq!(
        without_a,
        BUS.replace(
            "  { name = \"a\", address = 0x10, scale = 1.0 },   # about a\n",
            ""
        )
    );

    let longer = edit_points(|points| points.push(json!({ "name": "d" })));
    assert_eq!(
        longer,
        BUS.replace("   # about c\n", ",   # about c\n  { name = \"d\" }\n")
    );

    let renamed = edit_points(|points| points[1]["name"] = json!("z"));
    assert_eq!(renamed, BUS.replace("name = \"b\"", "name = \"z\""));
}

#[test]
fn random_point_edits_produce_the_submitted_list() {
    let mut random = fastrand::Rng::with_seed(3);
    let point = |n| format!("  {{ name = 'p{n}', address = {n} }}, # about p{n}\n");
    let list = String::from_iter((0..12).map(point));
    let text = format!("[profiles.meter]\npoints = [\n{list}]\n");
    for _ in 0..200 {
        let mut expected = Value::Null;
        let text = edit_entry(&text, "profiles", "meter", |profile| {
            let points = profile["points"].as_array_mut().unwrap();
            for _ in 0..3 {
                let [a, b] = [(); 2].map(|()| random.usize(..points.len()));
                match random.u8(..5) {
                    0 => points.swap(a, b),
                    1 => points.insert(a, json!({ "name": format!("new{b}") })),
                    2 => points.insert(a, points[b].clone()),
                    3 => points[a]["address"] = 99.into(),
                    _ => drop(points.remove(a)),
                }
            }
            expected = profile.clone();
        });
        let actual: Value = toml::from_str(&text).unwrap();
        assert_eq!(actual["profiles"]["meter"], expected, "{text}");
    }
}

#[test]
fn single_line_list_stays_on_one_line() {
    let text = edit_entry(BUS, "outputs", "cloud", |cloud| {
        cloud["topics"] = json!(["b", "c"])
    });
    assert_eq!(text, BUS.replace(r#"["a", "b"]"#, r#"["b", "c"]"#));
}

#[test]
fn every_toml_table_syntax_is_editable() {
    let expected =
        json!({ "a": { "b": [{ "name": "y", "c": { "d": 1 } }, { "name": "x" }] }, "e": "\"\n" });
    for text in [
        "",
        "inputs.bus.a.b = 1",
        "inputs = { bus = { a = { b = [] } } }",
        "[[inputs.bus.a.b]]\nname = 'x'\n[other]\n[[inputs.bus.a.b]]\nname = 'y'\n[inputs.bus.a.b.c]\nd = 2",
    ] {
        let entry = Entry {
            enabled: None,
            config: parse_settings(&expected),
        };
        let text = put_entry(text, &create_entry_name("inputs", "bus"), entry, false).unwrap();
        assert_eq!(
            toml::from_str::<Value>(&text).unwrap()["inputs"]["bus"],
            expected,
            "{text}"
        );
    }
}

#[test]
fn removing_an_entry_removes_only_its_own_comments() {
    let text = remove_entry(BUS, &create_entry_name("inputs", "bus")).unwrap();
    assert_eq!(
        text,
        "# Pump house\n\n# Uplink\n[outputs.cloud]\ntopics = [\"a\", \"b\"]\n"
    );
}

#[test]
fn pushed_document_gets_the_local_sections() {
    let own = "[gateway] # mine\nid = 'a'\n[inputs.old]\n[gateway.vars]\nx = 1\n";
    let pushed = "routes.r.to = []\n[web]\nlisten = 'x'\n[inputs.new]\n[gateway]\nid = 'b'\n";
    let text = copy_keys(pushed, own, LOCAL_SECTIONS).unwrap();
    let expected = json!({
        "gateway": { "id": "a", "vars": { "x": 1 } },
        "routes": { "r": { "to": [] } },
        "inputs": { "new": {} },
    });
    assert_eq!(toml::from_str::<Value>(&text).unwrap(), expected);
    assert!(text.contains("# mine"));
}
