//! Writes to the state database, and the values that they must leave.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::json;

use crate::support::{Gateway, MqttClient};

/// Complete readings all go to one path, so they fill the WAL without growing the database.
pub(super) const CONFIG: &str = r#"
    [outputs.state]
    type = "state"

    [routes.numbers]
    from = ["local"]
    match = "reading"
    path = 'series/{{ .msg.data.series }}'
    data = '{{ .msg.data.n }}'
    to = ["state"]

    [routes.latest]
    from = ["local"]
    match = "reading"
    to = ["state"]
"#;

/// For each path, the last number that was acknowledged and the last that was sent.
#[derive(Default)]
pub(super) struct StateWrites(BTreeMap<String, RangeInclusive<u64>>);

impl StateWrites {
    /// Writes 1 to `count` to a separate path per series, so that no later series can hide a loss.
    /// Stops early if the connection closes.
    pub(super) fn write_series(&mut self, mut device: MqttClient, series: u64, count: u64) {
        device.max_in_flight = 4;
        let mut sent = 0;
        let readings = (1..=count).map(|n| {
            sent = n;
            let reading = json!({ "series": series, "n": n, "note": "x".repeat(8000) });
            reading.to_string().into_bytes()
        });
        let acknowledged = device.publish_all("reading", readings);
        self.0
            .insert(format!("series/{series}"), acknowledged..=sent);
    }

    /// Returns how many writes were acknowledged.
    pub(super) fn assert_persisted(&self, gateway: &Gateway) -> u64 {
        gateway.wait_for_value("/outputs/state/queued", 0);
        for (path, allowed) in &self.0 {
            let target = format!("/api/v1/state?limit=1&prefix={path}");
            let item = &gateway.call_api("GET", &target, "").parse_json()["items"][0];
            let found = item["data"].as_u64().filter(|_| item["path"] == *path);
            assert!(
                allowed.contains(&found.unwrap_or(0)),
                "{path} is {item}, not in {allowed:?}"
            );
        }
        self.0.values().map(RangeInclusive::start).sum()
    }
}
