use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::*;
use crate::route::tests::conditions::assert_condition_holds;

const FRAME: &[u8] = b"\xff\xfe\x80\x01\x02\x03\x04\x05\x41\xbb\x33\x33";

fn render_bytes(template: &str, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let result = run_single_route("hub", "data", template, &create_event("a", payload));
    result.unwrap().unwrap().payload.to_vec()
}

#[test]
fn encoders_see_every_byte_of_a_payload_that_looks_like_json_or_text() {
    for payload in [
        &b"\x09\x35"[..],
        b"5\0",
        b"\"A\"",
        b"\xef\xbb\xbfON\0",
        b"1e999",
        b"",
        FRAME,
    ] {
        let (base64, hex) = (BASE64_STANDARD.encode(payload), hex::encode(payload));
        let hash = hex::encode(digest(&SHA256, payload));
        for template in [
            "{{ b64enc X }} {{ hexenc X }} {{ sha256 X }}",
            "{{ $a := X | b64enc }}{{ $a }} {{ (X | hexenc) }} {{ X | sha256 }}",
        ] {
            for field in [".msg.data", ".msg.bytes"] {
                let result = render_data(&template.replace('X', field), payload);
                assert_eq!(result, Ok(format!("{base64} {hex} {hash}")));
            }
        }
        assert_eq!(render_bytes("{{ .msg.bytes }}", payload), payload);
        assert_eq!(
            render_data("[{{ .msg.bytes }}]", payload),
            Ok(format!(r#"["{base64}"]"#))
        );
        let condition =
            format!("base64.encode(msg.data) == '{base64}' && msg.bytes.hexenc() == '{hex}'");
        assert_condition_holds(&condition, payload);
    }
}

#[test]
fn hash_of_an_object_matches_its_compact_json_and_hash_of_bytes_matches_the_payload() {
    let payload = r#"{"a": 1}"#;
    let [compact, raw] =
        [r#"{"a":1}"#, payload].map(|text| hex::encode(digest(&SHA256, text.as_bytes())));
    let result = render_data(
        "{{ sha256 .msg.data }} {{ sha256 .msg.bytes }} {{ b64enc .msg.data }}",
        payload,
    );
    assert_eq!(
        result,
        Ok(format!(
            "{compact} {raw} {}",
            BASE64_STANDARD.encode(payload)
        ))
    );
}

#[test]
fn decoded_bytes_are_printed_unchanged_in_plain_text() {
    for (template, payload) in [
        ("{{ b64dec `CAEQ/w==` }}", ""),
        ("{{ b64dec .msg.data }}", "CAEQ_w\r\n"),
        ("{{ b64dec .msg.data }}", r#""CAEQ\/w==""#),
        (
            "{{ $x := b64dec .msg.data.x }}{{ $x }}",
            r#"{"x": "CAEQ/w=="}"#,
        ),
        ("{{ hexdec .msg.data }}", "0x08 01:10-FF\0"),
        (r#"{{ print "\b\x01" (hexdec `10ff`) }}"#, ""),
        ("{{ printf `%c%s` 8 (hexdec `0110ff`) }}", ""),
    ] {
        assert_eq!(
            render_bytes(template, payload),
            b"\x08\x01\x10\xff",
            "{template}"
        );
    }
    // This hex is also a JSON number.
    assert_eq!(render_bytes("{{ hexdec .msg.data }}", "12e4"), b"\x12\xe4");
    assert_condition_holds("hexdec(msg.data).u8(1) == 0xe4", "12e4");
}

#[test]
fn numbers_are_read_alike_in_conditions_and_templates() {
    for (function, offset, expected) in [
        ("u8", 0, "255"),
        ("i8", 0, "-1"),
        ("u16be", 0, "65534"),
        ("u16le", 0, "65279"),
        ("i16be", 0, "-2"),
        ("i16le", 1, "-32514"),
        ("u24be", 2, "8388866"),
        ("i24be", 2, "-8388350"),
        ("i24le", 0, "-8323329"),
        ("u32le", 3, "67305985"),
        ("i32be", 0, "-98303"),
        ("u40be", 3, "4328719365"),
        ("i48be", 0, "-6442384893"),
        ("u64be", 0, "18446321865573204997"),
        ("i64be", 0, "-422208136346619"),
        ("u64le", 0, "361417177246531327"),
        ("f32be", 8, "23.4"),
    ] {
        let template = format!("{{{{ {function} {offset} .msg.bytes }}}}");
        assert_eq!(
            render_data(&template, FRAME).as_deref(),
            Ok(expected),
            "{function}"
        );
        let method = format!("string(msg.bytes.{function}({offset})) == '{expected}'");
        assert_condition_holds(
            &format!("{method} && {function}(msg.data, {offset}) != 0"),
            FRAME,
        );
    }
    let floats = [
        &(-1.25_f64).to_be_bytes()[..],
        &0.1_f64.to_le_bytes(),
        &0.1_f32.to_le_bytes(),
    ]
    .concat();
    let template = "{{ f64be 0 .msg.bytes }} {{ f64le 8 .msg.bytes }} {{ .msg.bytes | f32le 16 }}";
    assert_eq!(
        render_data(template, floats).as_deref(),
        Ok("-1.25 0.1 0.1")
    );
}

#[test]
fn slices_and_bit_fields_select_parts_of_a_frame() {
    for (template, expected) in [
        (
            "{{ slice .msg.bytes 3 5 | hexenc }} {{ .msg.bytes | slice 10 | hexenc }}",
            "0102 3333",
        ),
        ("[{{ slice .msg.bytes 10 }}]", r#"["MzM="]"#),
        ("{{ eq (slice .msg.bytes 3 5) (hexdec `0102`) }}", "true"),
        ("{{ len .msg.bytes }} {{ index .msg.bytes 2 }}", "12 128"),
        (
            "{{ u16be 1 .msg.bytes | bits 4 8 }} {{ signedBits 4 4 0xe0 }} {{ bits 0 64 -1 }}",
            "232 -2 18446744073709551615",
        ),
        (
            "{{ range $i := len (slice .msg.bytes 0 2) }}{{ u8 $i $.msg.bytes }};{{ end }}",
            "255;254;",
        ),
        ("{{ list 1 2 | u16be 0 }}", "258"),
    ] {
        assert_eq!(
            render_data(template, FRAME).as_deref(),
            Ok(expected),
            "{template}"
        );
    }
    for condition in [
        r"msg.bytes.slice(3, 5) == b'\x01\x02' && slice(msg.bytes, 10) == hexdec('3333')",
        "msg.bytes.u16be(1).bits(4, 8) == 232 && signedBits(0xe0, 4, 4) == -2",
        "msg.bytes.u8(0) / 10 == 25.5 && u16be([1, 2], 0) == 258",
        "math.bitAnd(msg.bytes.u64be(0), 0xff) == 5 && size(msg.bytes) == 12",
    ] {
        assert_condition_holds(condition, FRAME);
    }
}

#[test]
fn invalid_read_fails_the_route_with_the_offset_and_length() {
    let event = create_event("a", FRAME);
    let past_end = "offset 11 with length 2 is out of range: the data has 12 bytes";
    for (template, condition, expected) in [
        ("u16be 11 .msg.bytes", "msg.bytes.u16be(11) > 0", past_end),
        (
            "slice .msg.bytes 11 13",
            "msg.bytes.slice(11, 13) == b''",
            past_end,
        ),
        (
            "u8 -1 .msg.bytes",
            "msg.bytes.u8(-1) > 0",
            "offset -1 with length 1",
        ),
        ("f32be 0 .msg.bytes", "msg.bytes.f32be(0) > 0", "NaN"),
        (
            "bits 60 5 1",
            "bits(1, 60, 5) > 0",
            "bit offset 60 with width 5",
        ),
        ("hexdec `123`", "hexdec('123') == b''", "not hex"),
        ("b64dec `*`", "b64dec('*') == b''", "not base64"),
    ] {
        assert_fails(
            render_data(&format!("{{{{ {template} }}}}"), FRAME),
            expected,
        );
        assert_fails(run_single_route("hub", "when", condition, &event), expected);
    }
    assert_fails(
        render_data("{{ range .msg.bytes }}{{ end }}", FRAME),
        "cannot iterate over binary",
    );
    assert_fails(
        render_data("{{ range hexdec `ff` }}{{ end }}", ""),
        "cannot iterate over binary",
    );
    let encoded = create_event("a", r#"{"x": "CAEQ"}"#);
    assert_fails(
        render_data("{{ u8 0 .msg.data.x }}", &encoded.payload),
        "decode it with `b64dec`",
    );
    assert_fails(
        run_single_route("hub", "when", "msg.data.x.u8(0) > 0", &encoded),
        "string and int",
    );
}

#[test]
fn documented_lorawan_routes_produce_the_documented_reading() {
    let page = include_str!("../../../../docs/binary-payloads.md");
    let get_block = |fence| {
        page.split(fence)
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let router = build_router(&get_block("```toml").replace("[routes.", "["));
    let expected: Value = serde_json::from_str(get_block("```json")).unwrap();
    let frame = BASE64_STANDARD.encode(b"\xcb\xf6\xf5\xc6\x03\x76");
    for (subject, payload) in [
        (
            "v3/site/devices/a1/up",
            json!({"end_device_ids": {"device_id": "a1"}, "uplink_message": {"f_port": 2, "frm_payload": frame}}),
        ),
        (
            "application/7/device/a1/event/up",
            json!({"deviceInfo": {"devEui": "a1"}, "fPort": 2, "data": frame}),
        ),
    ] {
        let actions = route_event(&router, LOCAL, &create_event(subject, payload.to_string()));
        let [RouteAction::Store { message, .. }] = &actions[..] else {
            panic!("{actions:?}");
        };
        assert_eq!(message.topic, "sensors/a1");
        assert_eq!(
            serde_json::from_slice::<Value>(&message.payload).unwrap(),
            expected
        );
    }
}
