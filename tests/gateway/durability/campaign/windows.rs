//! A counter that is published through a route with `aggregate`, and the windows that it must give.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::{MessageLog, Mosquitto, MqttClient};

pub(super) struct CounterWindows {
    /// The last value that was acknowledged. The counter starts at 1.
    acknowledged_value: u64,
    /// How often a reading was sent and not acknowledged, after which it is sent again.
    resend_count: u64,
    received: MessageLog,
    broker: Mosquitto,
}

impl CounterWindows {
    pub(super) fn start() -> Self {
        let broker = Mosquitto::start();
        Self {
            acknowledged_value: 0,
            resend_count: 0,
            received: broker.subscribe("counter"),
            broker,
        }
    }

    pub(super) fn format_config(&self) -> String {
        format!(
            "[outputs.windows]\ntype = 'mqtt'\nurl = '{}'\n\
             [routes.windows]\nfrom = ['local']\nmatch = 'counter'\nto = ['windows']\n\
             aggregate = {{ window = '100ms', points.n = ['count', 'first', 'last', 'delta'] }}\n",
            self.broker.url()
        )
    }

    /// Publishes `count` readings, one at a time. Stops early if the connection closes.
    pub(super) fn publish_readings(&mut self, mut device: MqttClient, count: u64) {
        device.max_in_flight = 1;
        let first_value = self.acknowledged_value + 1;
        // The padding makes the gateway compact its logs often.
        let readings = (first_value..first_value + count).map(|n| {
            json!({ "n": n, "note": "x".repeat(8000) })
                .to_string()
                .into_bytes()
        });
        let acknowledged_count = device.publish_all("counter", readings);
        self.acknowledged_value += acknowledged_count;
        self.resend_count += u64::from(acknowledged_count < count);
    }

    /// Returns the number of windows with samples.
    pub(super) fn assert_complete(&mut self, device: MqttClient) -> usize {
        self.publish_readings(device, 2);
        let total = self.acknowledged_value;
        self.received
            .wait_for_match(|message| message.parse_json()["values"]["n_last"] == total);
        let (mut by_id, mut windows) = (BTreeMap::new(), Vec::<Value>::new());
        for message in self.received.to_vec() {
            let id = message.get_header("x-tagferry-id").unwrap().to_owned();
            match by_id.insert(id, message.payload.clone()) {
                Some(earlier_payload) => assert_eq!(earlier_payload, message.payload),
                None => windows.push(message.parse_json()),
            }
        }
        let times = BTreeSet::from_iter(windows.iter().map(|it| it["time"].as_str()));
        assert_eq!(times.len(), windows.len(), "a window has two ids");
        windows.retain(|window| window["bad"] == json!({}));
        let (mut previous_last, mut repeat_count, mut delta_sum) = (0, 0, 0);
        for window in &windows {
            let [count, first, last, delta] = ["n_count", "n_first", "n_last", "n_delta"]
                .map(|name| window["values"][name].as_u64().unwrap());
            assert!(
                (previous_last..=previous_last + 1).contains(&first),
                "{window}"
            );
            assert!(count >= last - previous_last, "{window}");
            repeat_count += count - (last - previous_last);
            (previous_last, delta_sum) = (last, delta_sum + delta);
        }
        assert!(repeat_count <= self.resend_count);
        assert_eq!(delta_sum, total - 1);
        windows.len()
    }
}
