use super::*;

#[test]
fn a_whole_number_gives_one_result_however_it_is_printed() {
    for number in ["25", "25.0", "2.5e1", "250E-1"] {
        let payload =
            format!(r#"{{"x": {number}, "list": [{number}], "rows": [{{"x": {number}}}]}}"#);
        for condition in [
            "@ / 10 > 2.2 && @ / 10 == 2.5 && 50 / @ == 2 && (@ + 1) / 4 == 6.5",
            "@ % 2 == 1 && @ % 2.5 == 0 && (@ / 10) % 1 == 0.5 && @ + 1u == 26",
            "int(@) / 10 == 2 && 25 / 10 == 2 && size(msg.data.list) / 2 == 0",
            "@ == 25 && @ == 25.0 && @ in [25] && @ in [25.0] && {25: true}[@]",
            "[1, 2][@ - 24] == 2 && 'abc'.charAt(@ - 24) == 'b' && string(@) == '25'",
            "math.round(@) == 25 && math.floor(@) == 25 && math.ceil(@) == 25",
            "math.trunc(@) == 25 && math.isFinite(@) && !math.isNaN(@) && !math.isInf(@)",
            "math.abs(-@) / 10 == 2.5 && math.sign(@) == 1 && math.sqrt(@) == 5",
            "math.greatest(@, 1) / 10 == 2.5 && math.least(@, 30.5) == 25",
            "math.bitAnd(@, 9) == 9 && math.bitOr(@, 2) == 27 && math.bitXor(@, 1) == 24",
            "math.bitNot(@) == -26 && math.bitShiftLeft(1, @) == 33554432",
            "math.bitShiftRight(math.round(@ / 2), 1) == 6",
            "type(@) == double && type(@) == int && timestamp(@).getSeconds() == 25",
        ] {
            for field in ["msg.data.x", "msg.data.list[0]", "msg.data.?x.orValue(0)"] {
                assert_condition_holds(&condition.replace('@', field), &payload);
            }
            let in_loop = format!(
                "msg.data.rows.all(row, {})",
                condition.replace('@', "row.x")
            );
            assert_condition_holds(&in_loop, &payload);
        }
        let template = "{{ add @ 1 }} {{ div @ 10 }} {{ mod @ 2 }} {{ round @ 1 }} {{ print @ }} \
            {{ printf `%d %v` @ @ }} {{ eq @ 25 }} {{ index (dict `25` `a`) @ }} \
            {{ trunc @ `b` }} {{ range @ }}{{ break }}{{ end }}{{ range $i := (@) }}{{ end }}";
        let result = render_data(&template.replace('@', ".msg.data.x"), &payload);
        assert_eq!(result.as_deref(), Ok("26 2.5 1 25 25 25 25 true a b "));
    }
}

#[test]
fn large_integers_stay_exact() {
    for number in [
        "9007199254740993",
        "9007199254740993.0",
        "9.007199254740993e15",
    ] {
        let payload = format!(r#"{{"x": {number}, "list": ["1e18", -{number}]}}"#);
        let condition = "string(msg.data.x + 2) == '9007199254740995' && msg.data.x % 2 == 1 \
            && string(msg.data.x * 3 / 3) == '9007199254740993' && msg.data.list[0] == '1e18' \
            && string(math.round(msg.data.list[1])) == '-9007199254740993'";
        assert_condition_holds(condition, &payload);
        let result = render_data("{{ add .msg.data.x 2 }}", &payload);
        assert_eq!(result.as_deref(), Ok("9007199254740995"));
    }
    let maximum = u64::MAX.to_string();
    assert_condition_holds("string(msg.data - 1) == '18446744073709551614'", &maximum);
    assert_condition_holds("msg.data * 10 > 1e20 && msg.data % 10 == 5", &maximum);
}

#[test]
fn division_by_a_payloads_zero_fails_however_it_is_printed() {
    for zero in ["0", "0.0", "-0"] {
        let result = evaluate_condition("1.5 / msg.data > 1", &create_event("a", zero));
        assert_fails(result, "division by zero");
    }
}

#[test]
fn numbers_from_the_config_keep_their_type() {
    assert_condition_holds("gateway.vars.limit / 3 == 2", "");
}

#[test]
fn timestamp_accessors_use_utc_unless_given_a_zone() {
    for condition in [
        "timestamp('2027-03-04T05:06:07+02:00').getHours() == 3",
        "timestamp(msg.data).getFullYear() == 2026 && timestamp(msg.data).getMonth() == 11",
        "timestamp(msg.data).getDate() == 31 && timestamp(msg.data).getMinutes() == 45",
        "(timestamp(msg.data) + duration('1h')).getHours() == 19",
        "timestamp(msg.data).getHours('Europe/Paris') == 19",
        "timestamp('2027-01-02T13:00:00+01') == timestamp(1798891200)",
        "timestamp(1798891200.25).getMilliseconds() == 250",
    ] {
        assert_condition_holds(condition, "2027-01-01T00:15:00+05:30");
    }
    let event = create_event("a", "1798891200000");
    assert_fails(
        evaluate_condition("timestamp(msg.data).getHours() > 1", &event),
        "in seconds",
    );
}
