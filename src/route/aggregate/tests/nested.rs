//! Values in lists and nested objects.

use super::*;

#[test]
fn a_nested_value_has_the_functions_of_its_nearest_named_parent() {
    let keys = r#"points = { ENERGY = ['max'], 'ENERGY/Total' = ['delta'], 'ENERGY/Raw' = [], 'Wifi/RSSI' = ['min'] }"#;
    let payloads = [(5, 10), (9, 12)].map(|(power, total)| {
        let energy = json!({ "Power": [power], "Total": total, "Raw": [1] });
        json!({ "ENERGY": energy, "ENERGY2": [1], "Wifi": { "RSSI": -power, "Channel": 1 } })
            .to_string()
    });
    let window = aggregate_payloads(keys, &payloads.each_ref().map(String::as_str));
    let window: Value = serde_json::from_str(&window).unwrap();
    assert_eq!(
        window["values"],
        json!({ "ENERGY/Power/0_max": 9, "ENERGY/Total_delta": 2, "Wifi/RSSI_min": -9 })
    );
}

#[test]
fn a_list_over_the_limit_fails_the_route_unless_it_is_excluded() {
    let values = json!({ "t": 1, "wave": [vec![0; 4097]] });
    let point_event = json!({ "device": "d", "values": values });
    for (payload, is_point_event) in [(values, false), (point_event, true)] {
        let check_with = |keys| {
            let settings = Fixture::new(keys).settings;
            check_payload(payload.to_string().as_bytes(), is_point_event, &settings)
        };
        assert!(matches!(check_with(""), Err(PayloadError::Flatten(_))));
        for keys in [
            "points.t = ['avg']",
            "functions = ['avg']\npoints.wave = []",
            "functions = ['avg']\npoints.'wave/0' = []",
        ] {
            check_with(keys).unwrap();
            let mut fixture = Fixture::new(keys);
            fixture.add_payloads(0, &[&payload.to_string()]);
            assert_eq!(fixture.advance_to(62)[0]["values"], json!({ "t_avg": 1.0 }));
            assert_eq!(fixture.refused_count, 0);
        }
    }
}

#[test]
fn a_bad_array_point_is_reported_through_its_elements() {
    let good = r#"{"device":"d","values":{"wave":[4]},"bad":{}}"#;
    let bad = r#"{"device":"d","values":{},"bad":{"wave":"timeout"}}"#;
    let mut fixture = Fixture::new("functions = ['max']");
    let cases: [(&[&str], _, _); 5] = [
        (&[bad], json!({}), json!({ "wave_max": "timeout" })),
        (&[good], json!({ "wave/0_max": 4 }), json!({})),
        (&[bad], json!({}), json!({ "wave/0_max": "timeout" })),
        (&[bad, good], json!({ "wave/0_max": 4 }), json!({})),
        (&[], json!({}), json!({ "wave/0_max": "no_samples" })),
    ];
    for (minute, (payloads, values, bad)) in (0..).zip(cases) {
        fixture.add_payloads(minute * 60 + 10, payloads);
        let window = &fixture.advance_to(minute * 60 + 62)[0];
        assert_eq!((&window["values"], &window["bad"]), (&values, &bad));
    }
}
