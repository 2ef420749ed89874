//! Deltas across rollovers, resets and repeated readings.

use super::*;

#[test]
fn a_counter_has_the_right_delta_across_each_kind_of_decrease() {
    let cases = [
        ("65530 65535 4", "10"),
        ("65000 65500 400", "936"),
        ("4294967290 5", "11"),
        ("32760 32767 -32765", "11"),
        ("429496729.0 429496729.5 0.3", "0.9"),
        ("999990 999999 3", "13"),
        // Resets.
        ("1000 1010 3 13", "23"),
        ("60000 60010 5", "15"),
        ("990 995 2", "7"),
        // A replaced meter.
        ("5000000 5000010 40000 40010", "20"),
        // A device that reports 0 while it starts.
        ("1000000 1000010 0 0 1000030", "30"),
        ("1000000 0 1000030", "30"),
        ("10 11 12 0 13", "3"),
        ("99970 99980 0 99990 100030", "60"),
        ("98000 98500 0 98900 99400 99900 100400", "2400"),
        // One reading that is far too high.
        ("52000 52010 200000 52030", "30"),
        // Jitter, and redelivered messages.
        ("1000.5 1000.4 1000.5 1000.6", "0.1"),
        ("100 101 102 100 101 102 103", "3"),
        ("65400 65500 64 65500 64", "200"),
        ("65400 65500 64 164 65400 65500 64 164 264", "400"),
        ("-100 -101 -99", "1"),
    ];
    for (readings, expected) in cases {
        let payloads = Vec::from_iter(readings.split(' '));
        let window = aggregate_payloads("functions = ['delta']", &payloads);
        assert!(
            window.contains(&format!(r#"_delta":{expected}}}"#)),
            "{readings}: {window}"
        );
    }
}

#[test]
fn a_counter_that_stays_lower_counts_from_its_new_value() {
    let mut fixture = Fixture::new("functions = ['delta']");
    for (second, value) in [
        (0, "1000"),
        (1, "900"),
        (30, "910"),
        (70, "920"),
        (80, "930"),
    ] {
        fixture.add_payloads(second, &[value]);
    }
    let windows = fixture.advance_to(122);
    let deltas = Vec::from_iter(windows.iter().map(|it| &it["values"]["value_delta"]));
    assert_eq!(deltas, [0, 30]);
}

#[test]
fn a_rollover_during_a_gap_in_fast_polls_is_counted() {
    let mut fixture = Fixture::new("functions = ['delta']");
    for (time_ms, value) in [(0, "65136"), (200, "65336"), (2000, "1600")] {
        fixture.add_sample(&create_sample("t", create_timestamp(time_ms), value));
    }
    assert_eq!(fixture.advance_to(62)[0]["values"]["value_delta"], 2000);
}

#[test]
fn withheld_samples_that_follow_newer_ones_add_nothing() {
    let mut fixture = Fixture::new("functions = ['delta']");
    for (second, value) in [(0, 1000), (200, 1200), (10, 1010), (100, 1100), (210, 1210)] {
        fixture.add_sample(&Sample {
            is_withheld: (10..=100).contains(&second),
            ..create_sample("t", create_timestamp(second * 1000), &value.to_string())
        });
    }
    let windows = fixture.advance_to(242);
    let deltas = windows
        .iter()
        .map(|it| it["values"]["value_delta"].as_u64());
    assert_eq!(deltas.sum::<Option<u64>>(), Some(210));
}
