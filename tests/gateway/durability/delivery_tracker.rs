//! A record, outside the gateway, of the events that it acknowledged and the events that arrived.

use std::assert_matches;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Filter, Packet, Subscribe};
use serde_json::Value;

use crate::support::{MqttClient, wait_until};

/// The event number, then random bytes that fill the WAL quickly: under 1 kB, or 300 kB for one
/// event in 2,000.
pub(super) fn build_payload(n: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(n);
    let length = match n % 2000 {
        1999 => 300_000,
        _ => random.usize(8..800),
    };
    let mut payload = vec![0; length];
    random.fill(&mut payload);
    payload[..8].copy_from_slice(&n.to_be_bytes());
    payload
}

#[derive(Clone, Default)]
pub(super) struct DeliveryTracker(Arc<Mutex<Deliveries>>);

#[derive(Default)]
pub(super) struct Deliveries {
    pub acknowledged: Vec<Range<u64>>,
    pub arrived: BTreeSet<u64>,
    pub duplicates: u64,
    pub gaps: Vec<Value>,
    violations: Vec<String>,
}

impl DeliveryTracker {
    /// Stores only event numbers, because a long campaign's payloads would not fit in memory.
    pub(super) fn subscribe(mut client: MqttClient) -> Self {
        let mut subscribe = Subscribe::new(Filter::new("site/#", QoS::AtMostOnce), None);
        subscribe.pkid = 1;
        client.send(Packet::Subscribe(subscribe));
        assert_matches!(client.receive().unwrap(), Packet::SubAck(_));
        let tracker = Self::default();
        let thread_tracker = tracker.clone();
        std::thread::spawn(move || {
            loop {
                match client.receive() {
                    Ok(Packet::Publish(publish)) => thread_tracker
                        .lock_deliveries()
                        .record_message(&publish.topic, &publish.payload),
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                    _ => return,
                }
            }
        });
        tracker
    }

    pub(super) fn lock_deliveries(&self) -> MutexGuard<'_, Deliveries> {
        self.0.lock().unwrap()
    }

    pub(super) fn expect_events(&self, acknowledged: Range<u64>) {
        self.lock_deliveries().acknowledged.push(acknowledged);
    }

    /// Waits for the event `last`, and counts the acknowledged ones that have not arrived.
    #[track_caller]
    pub(super) fn count_missing_up_to(&self, last: u64) -> u64 {
        wait_until("the last event", || {
            self.lock_deliveries().arrived.contains(&last)
        });
        let deliveries = self.lock_deliveries();
        assert_eq!(deliveries.violations, Vec::<String>::new());
        let acknowledged = deliveries.acknowledged.iter().cloned().flatten();
        acknowledged
            .filter(|n| !deliveries.arrived.contains(n))
            .count() as u64
    }

    /// The total count of the received gap events with `reason`.
    pub(super) fn sum_gap_counts(&self, reason: &str) -> u64 {
        let deliveries = self.lock_deliveries();
        let gaps = deliveries.gaps.iter().filter(|gap| gap["reason"] == reason);
        gaps.filter_map(|gap| gap["count"].as_u64()).sum()
    }
}

impl Deliveries {
    pub(super) fn acknowledged_count(&self) -> u64 {
        self.acknowledged
            .iter()
            .map(|range| range.end - range.start)
            .sum()
    }

    /// Like any event, a gap event may be delivered twice.
    fn record_gap(&mut self, gap: Value) {
        match self.gaps.iter().find(|known| known["id"] == gap["id"]) {
            Some(known) if known["count"] == gap["count"] => {}
            Some(known) => self.violations.push(format!("{known} became {gap}")),
            None => self.gaps.push(gap),
        }
    }

    pub(super) fn record_message(&mut self, topic: &[u8], bytes: &[u8]) {
        if topic == b"site/gap" {
            return self.record_gap(serde_json::from_slice(bytes).unwrap());
        }
        let n = bytes.first_chunk().map_or(0, |n| u64::from_be_bytes(*n));
        if bytes != build_payload(n) {
            self.violations.push(format!("{n} was altered"));
        } else if !self.arrived.insert(n) {
            self.duplicates += 1;
        } else if self.arrived.last() != Some(&n) {
            self.violations
                .push(format!("{n} first arrived out of order"));
        }
    }
}
