//! Each expected result is the output of Go 1.26's `text/template`, with `date` as `Time.Format`.

use super::*;

#[rustfmt::skip]
const CASES: &[(&str, &str)] = &[
    (r#"{{ `C:\temp\new` }}"#,
        r#"C:\temp\new"#),
    (r#"{{ `\d+\.\x"` | len }}"#,
        r#"8"#),
    (r#"{{ "\a\v\101\x41\u00e9abcdef\U0001F600!" | printf "%q" }}"#,
        r#""\a\vAAéabcdef😀!""#),
    (r#"{{ "\x41beef \u0041 0041" }}"#,
        r#"Abeef A 0041"#),
    (r#"{{ "\xff\377" | len }} {{ '\n' }} {{ '\'' }} {{ '\377' }} {{ 'é' }} {{ '"' }}"#,
        r#"2 10 39 255 233 34"#),
    (r#"{{ print 1 2 }}|{{ print "a" 1 2 "b" "c" true 2.5 }}|{{ print }}|{{ print 25.0 }}"#,
        r#"1 2|a1 2bctrue 2.5||25"#),
    (r#"{{ println 1 "a" "b" | printf "%q" }}"#,
        r#""1 a b\n""#),
    (r#"{{ urlquery 1 2 "a&" }} {{ html 1 2 "<" }} {{ js 1 2 "'" }}"#,
        r#"1+2a%26 1 2&lt; 1 2\'"#),
    (r#"{{ printf "%.2v" -3.14159 }}"#,
        r#"-3.1"#),
    (r#"{{ printf "%v|%8v|%-6v|%07v|%+v|% v|%v|%v" 1.5 -2.25 3 -3.5 4.5 5 1e-7 1e21 }}"#,
        r#"1.5|   -2.25|3     |-0003.5|4.5| 5|1e-07|1e+21"#),
    (r#"{{ printf "%8.3v|%.1v|%v|%5v|%.2v" 1234.5 0.25 true true "abc" }}"#,
        r#"1.23e+03|0.2|true| true|ab"#),
    (r#"{{ printf "%[2]d %[1]s %d" "a" 2 }}"#,
        r#"2 a 2"#),
    (r#"{{ printf "%*d|%-*d|%*d|%.*f|%[1]*[2]d" 4 1 4 2 -4 3 1 2.55 }}"#,
        r#"   1|2   |3   |2.5|   1"#),
    (r#"{{ printf "%U %#U %O %#o %c %b %#x %X %+d %05d %.3d" 233 233 8 8 65 5 255 255 1 -42 7 }}"#,
        r#"U+00E9 U+00E9 'é' 0o10 010 A 101 0xff FF +1 -0042 007"#),
    (r#"{{ printf "%e %.2E %g %G %6.2f %.f %+.1f" 1234.5 1234.5 1e-7 1e-7 3.14159 2.5 0.05 }}"#,
        r#"1.234500e+03 1.23E+03 1e-07 1E-07   3.14 2 +0.1"#),
    (r#"{{ printf "%5s|%-5s|%.1s|%q|%x|% X|%5t|%5%|é" "é" "b" "éa" "a\n" "hi" "hi" true }}"#,
        r#"    é|b    |é|"a\n"|6869|68 69| true|%|é"#),
    (r#"{{ printf "%x|% #X|%6x|%.1x" "\xff\x01" "\xff\x01" "\xff" "\xff\x01" }}"#,
        r#"ff01|0XFF 0X01|    ff|ff"#),
    (r#"{{ printf "%T %T %T %T" 1 1.5 "a" true }}"#,
        r#"int float64 string bool"#),
    (r#"{{ printf "%s%3s" "\xff" "\xfe" | printf "%x" }}"#,
        r#"ff2020fe"#),
    (r#"{{ slice "abcd" 1 3 }} {{ slice "abcd" 2 }} {{ index "abc" 1 }} {{ slice "é" 1 | len }}"#,
        r#"bc cd 98 1"#),
    (r#"{{ range $i := 3 }}{{ $i }}{{ end }}"#,
        r#"012"#),
    (r#"{{ date `Month Janet Mon Jan January Monday MonX` `2027-03-04T05:06:07.089Z` }}"#,
        r#"Month Janet Thu Mar March Thursday ThuX"#),
    (r#"{{ date `__2 002 _2 06 3:4:5 PM pm MST` `2027-03-04T05:06:07.089Z` }}"#,
        r#" 63 063  4 27 5:6:7 AM am UTC"#),
    (r#"{{ date `Z07:00:00 Z070000 -07:00:00 -070000 -0700 Z07` `2027-03-04T05:06:07.089Z` }}"#,
        r#"Z Z +00:00:00 +000000 +0000 Z"#),
    (r#"{{ date `05.000000000000 05.9 05,999 .001 100% é` `2027-03-04T05:06:07.089Z` }}"#,
        r#"07.089000000 07 07,089 .003 300% é"#),
];

#[test]
fn literals_printing_and_date_layouts_match_go() {
    assert_renders(CASES);
}

#[test]
fn raw_string_keeps_line_feeds_and_drops_carriage_returns() {
    assert_renders(&[("{{ `a\r\nb\\` }}", "a\nb\\")]);
}

#[test]
fn invalid_format_or_escape_is_an_error() {
    for (template, expected) in [
        ("{{ printf `%d %d` 1 }}", "needs value 2, but has 1"),
        ("{{ printf `%d` 1 2 }}", "1 verbs for 2 values"),
        ("{{ printf `%[0]d` 1 }}", "invalid index"),
        ("{{ printf `%d%` 1 }}", "ends in %"),
        ("{{ printf `%9999999d` 1 }}", "at most 1000000"),
    ] {
        assert_fails(render_data(template, ""), expected);
    }
    let (_, issues) =
        compile_routes(r#"r = { from = ['plant'], to = ['hub'], data = '{{ "C:\dir" }}' }"#);
    assert!(
        issues.iter().any(|issue| issue.contains("invalid escape")),
        "{issues:?}"
    );
}

#[test]
fn time_functions_read_any_iso_8601_offset() {
    for time in [
        "2027-01-02T13:00:00+01",
        "20270102T130000+0100",
        "2027-01-02 12:00Z",
    ] {
        let result = render_data("{{ unixMilli .msg.data }} {{ date `15` .msg.data }}", time);
        assert_eq!(result.as_deref(), Ok("1798891200000 12"), "{time}");
    }
    assert_fails(
        render_data("{{ unixMilli .msg.data }}", "2027-01-02T13:00:00"),
        "no UTC offset",
    );
}
