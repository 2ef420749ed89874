use super::*;

#[test]
fn padding_around_json_is_ignored() {
    for (prefix, suffix) in [
        (&b""[..], &b"\0"[..]),
        (b"", b"\r\n\0\0\0"),
        (b"\xef\xbb\xbf", b"\0"),
        (b"\x02", b"\x03"),
        (b"\0", b"\0\xff\xff\x1a"),
    ] {
        let payload = [prefix, br#"{"temp":17.1}"#, suffix].concat();
        assert_condition_holds("has(msg.data.temp) && msg.data.temp == 17.1", &payload);
        let result = render_data("{{ .msg.data.temp | default 0 }}", &payload);
        assert_eq!(result.as_deref(), Ok("17.1"));
    }
    assert_condition_holds("msg.data == 17.1", b"17.1\0");
    assert_condition_holds("msg.data == 'ON'", b"\xef\xbb\xbfON\0");
    assert_condition_holds("size(msg.data) == 2", b"\x01\0");
    assert_condition_holds(r"msg.data == b'5\xff'", b"5\xff");
}

#[test]
fn naming_a_field_of_invalid_json_fails_with_the_position() {
    for (payload, reason) in [
        (
            &br#"{"temp":17.1,"flow":5.}"#[..],
            "invalid number at line 1 column 23",
        ),
        (
            b"\n {\"temp\":17.1",
            "EOF while parsing an object at line 2 column 13",
        ),
        (
            b"{\"temp\":1}\0x",
            "trailing characters at line 1 column 11",
        ),
        (b"{\"temp\":\"17\xb0\"}", "invalid UTF-8 at byte offset 11"),
        (b"\xff\xfe{\0}\0", "it is UTF-16"),
        (b"online", "expected value at line 1 column 1"),
        (b"", "it is empty"),
    ] {
        let expected = format!("the payload is not valid JSON: {reason}");
        for condition in [
            "has(msg.data.temp)",
            "msg.data.temp > 1",
            "'temp' in msg.data",
            "msg.data.?temp.orValue(0) > 1",
            "msg.data[msg.input] > 1",
        ] {
            assert_fails(
                evaluate_condition(condition, &create_event("a", payload)),
                &expected,
            );
        }
        for action in [
            ".msg.data.temp",
            "toJson .msg.data.temp",
            ".msg.data.temp | default 0",
            "if .msg.data.temp }}{{ end",
            "index .msg.data .msg.input | default 0",
            "index .msg.data 0 | default 0",
            "range .msg.data }}{{ end",
            "$d := .msg.data }}{{ index $d `temp` | default 0",
        ] {
            assert_fails(
                render_data(&format!("{{{{ {action} }}}}"), payload),
                &expected,
            );
        }
    }
}

#[test]
fn a_route_that_does_not_evaluate_a_field_accepts_any_payload() {
    let event = create_event("a", "online");
    for (condition, expected) in [
        ("msg.data == 'online' || msg.data.state == 'online'", true),
        ("type(msg.data) == map && has(msg.data.state)", false),
    ] {
        assert_eq!(evaluate_condition(condition, &event), Ok(expected));
    }
    let template =
        "{{ if eq .msg.data `online` }}1{{ else }}{{ .msg.data.state | default 0 }}{{ end }}";
    assert_eq!(render_data(template, "online").as_deref(), Ok("1"));
    assert_eq!(
        render_data("{{ .msg.data }}", "{broken").as_deref(),
        Ok("{broken")
    );
    assert_condition_holds("!has(msg.data.state)", "21.5");
}
