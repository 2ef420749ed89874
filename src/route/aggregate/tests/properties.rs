//! Windows compared with a naive reference, over seeded kills, gaps and clock steps.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::model::Message;

const WINDOW_MS: i64 = 10_000;
const GRACE_MS: i64 = 2000;
const DEVICES: [&str; 3] = ["a", "b", "c"];
const COUNTER_RANGE: i64 = 1 << 32;

/// The gateway's use of the aggregator. Only `aggregator` and `next_seq` are lost in a kill.
struct Gateway {
    settings: AggregateSettings,
    aggregator: Aggregator,
    next_seq: usize,
    sample_log: Vec<Sample>,
    truncated_sample_count: usize,
    window_log: Vec<Message>,
    windows: Vec<Value>,
}

impl Gateway {
    fn restart(&mut self) {
        self.aggregator = Aggregator::default();
        self.aggregator.set_max_series(100);
        for state in &self.window_log {
            let end_seq = self.sample_log.len() as u64;
            self.aggregator.restore_state(state, end_seq).unwrap();
        }
        self.aggregator.update_usage(ROUTE, &self.settings);
        self.next_seq = self.truncated_sample_count;
    }

    /// Returns `false` if a kill ends it after `max_commit_count` commits.
    fn run(&mut self, now: Timestamp, mut max_commit_count: u32) -> bool {
        let mut commit = |step: Step| {
            if step.state.is_some() {
                max_commit_count = max_commit_count.checked_sub(1)?;
            }
            self.windows.extend(step.closed.as_ref().map(parse_window));
            self.window_log.extend(step.state);
            Some(())
        };
        for (seq, sample) in self.sample_log.iter().enumerate().skip(self.next_seq) {
            if commit(
                self.aggregator
                    .add_sample(seq as u64, sample, &self.settings),
            )
            .is_none()
            {
                return false;
            }
        }
        self.next_seq = self.sample_log.len();
        let deadline_ms = self.aggregator.find_deadline_ms(ROUTE, &self.settings, now);
        deadline_ms.is_none_or(|deadline_ms| deadline_ms > now.wall_ms)
            || (0..self.aggregator.count_devices(ROUTE)).all(|index| {
                commit(
                    self.aggregator
                        .close_if_due((ROUTE, index), &self.settings, (now, now)),
                )
                .is_some()
            })
    }

    /// A crash can leave a compaction incomplete at each of these points.
    fn compact_logs(&mut self, random: &mut Rng) {
        let (old_count, progress) = (self.window_log.len(), random.usize(..6));
        self.window_log
            .extend(self.aggregator.encode_states().take(progress));
        if progress >= 4 {
            self.truncated_sample_count = self.next_seq;
        }
        if progress == 5 {
            self.window_log.drain(..old_count);
        }
    }
}

/// The good readings `(level, total)` of one device in one window, between two clock steps.
type Readings = BTreeMap<(&'static str, u32, i64), Vec<(i64, i64)>>;

fn format_end(window_index: i64) -> String {
    create_timestamp((window_index + 1) * WINDOW_MS).to_rfc3339()
}

fn compute_expected(readings: &Readings, device: &str) -> Vec<(String, Value)> {
    let mut previous_total = None;
    let windows = readings.iter().filter(|(key, _)| key.0 == device);
    let expected = windows.map(|((_, _, index), readings)| {
        let levels = Vec::from_iter(readings.iter().map(|it| it.0));
        let (sum, count) = (levels.iter().sum::<i64>(), levels.len());
        let total = readings[count - 1].1;
        let values = json!({
            "level_min": levels.iter().min(),
            "level_max": levels.iter().max(),
            "level_avg": sum as f64 / count as f64,
            "level_sum": sum,
            "level_count": count,
            "level_first": levels[0],
            "level_last": levels[count - 1],
            "energy_delta": total - previous_total.replace(total).unwrap_or(readings[0].1),
        });
        (format_end(*index), values)
    });
    expected.collect()
}

fn check_random_history(seed: u64, has_faults: bool) {
    let random = &mut Rng::with_seed(seed);
    let keys = "window = '10s'\npoints.energy = ['delta']\n\
                points.level = ['min', 'max', 'avg', 'sum', 'count', 'first', 'last']";
    let mut gateway = Gateway {
        settings: toml::from_str(keys).unwrap(),
        aggregator: Aggregator::default(),
        next_seq: 0,
        sample_log: Vec::new(),
        truncated_sample_count: 0,
        window_log: Vec::new(),
        windows: Vec::new(),
    };
    gateway.restart();
    let (mut readings, mut running_ends) = (Readings::new(), BTreeSet::new());
    let (mut now_ms, mut step_count) = (1_800_000_000_000, 0);
    let mut totals = [COUNTER_RANGE - 2000; DEVICES.len()];
    let mut silent_ticks = [0; DEVICES.len()];
    for _ in 0..400 {
        now_ms += random.i64(0..1500);
        if has_faults && random.u8(..60) == 0 {
            now_ms += random.i64(3_600_000..900_000_000) * [1, -1][random.usize(..2)];
            step_count += 1;
        }
        let (now, window_index) = (create_timestamp(now_ms), now_ms / WINDOW_MS);
        running_ends.extend([window_index, (now_ms - GRACE_MS) / WINDOW_MS].map(format_end));
        for (index, device) in DEVICES.into_iter().enumerate() {
            if silent_ticks[index] > 0 || random.u8(..50) == 0 {
                silent_ticks[index] = if silent_ticks[index] > 0 {
                    silent_ticks[index] - 1
                } else {
                    40
                };
                continue;
            }
            totals[index] += random.i64(0..100);
            let (level, energy) = (random.i64(-500..500), totals[index] % COUNTER_RANGE);
            let payload = if random.u8(..4) == 0 {
                json!({ "level": null, "energy": null })
            } else {
                let key = (device, step_count, window_index);
                readings
                    .entry(key)
                    .or_default()
                    .push((level, totals[index]));
                json!({ "level": level, "energy": energy })
            };
            gateway
                .sample_log
                .push(create_sample(device, now, &payload.to_string()));
        }
        let is_killed = has_faults && random.u8(..10) == 0;
        let is_complete = gateway.run(now, if is_killed { random.u32(..3) } else { u32::MAX });
        if is_complete && random.u8(..20) == 0 {
            gateway.compact_logs(random);
        }
        if is_killed {
            gateway.restart();
            now_ms += [0, random.i64(0..60_000)][random.usize(..2)];
        } else {
            let is_due = |key: &&(_, u32, i64)| {
                key.1 < step_count || (key.2 + 1) * WINDOW_MS + GRACE_MS <= now_ms
            };
            let good_windows = gateway.windows.iter().filter(|it| it["bad"] == json!({}));
            assert!(
                good_windows.count() >= readings.keys().filter(is_due).count(),
                "seed {seed}"
            );
        }
    }
    let final_ms = (now_ms / WINDOW_MS + 1) * WINDOW_MS + GRACE_MS;
    for time_ms in (now_ms..final_ms).step_by(1000).chain([final_ms]) {
        running_ends.insert(format_end((time_ms - GRACE_MS) / WINDOW_MS));
        gateway.run(create_timestamp(time_ms), u32::MAX);
    }

    for device in DEVICES {
        let windows = Vec::from_iter(gateway.windows.iter().filter(|it| it["device"] == device));
        let get_end = |window: &&Value| window["time"].as_str().unwrap().to_owned();
        let good_windows = windows.iter().filter(|it| it["bad"] == json!({}));
        let actual = Vec::from_iter(good_windows.map(|it| (get_end(it), it["values"].clone())));
        assert_eq!(actual, compute_expected(&readings, device), "seed {seed}");
        let ends = BTreeSet::from_iter(windows.iter().map(get_end));
        assert_eq!(
            ends.len(),
            windows.len(),
            "seed {seed}: a window was emitted twice"
        );
        assert!(
            ends.is_subset(&running_ends),
            "seed {seed}: a window was invented"
        );
        if !has_faults {
            let last_end = format_end(now_ms / WINDOW_MS);
            let expected = running_ends.range(ends.first().unwrap().clone()..=last_end);
            assert!(
                ends.iter().eq(expected),
                "seed {seed}: a window was skipped"
            );
        }
    }
}

#[test]
fn every_window_is_emitted_on_time_while_devices_are_silent() {
    (0..20).for_each(|seed| check_random_history(seed, false));
}

#[test]
fn windows_match_the_reference_over_kills_gaps_and_clock_steps() {
    (0..60).for_each(|seed| check_random_history(seed, true));
}
