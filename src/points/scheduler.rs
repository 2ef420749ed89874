//! Decides which device of a connection is polled next. It reads no clock.

use std::time::{Duration, Instant};

use super::poll::Poll;

/// First polls are spread over a device's shortest interval, or over this if it is shorter.
const MAX_STAGGER: Duration = Duration::from_secs(1);
/// Online devices get this many times the connection time that probes of offline devices take.
const ONLINE_TIME_RATIO: u32 = 4;

pub struct PollScheduler {
    devices: Vec<DeviceSchedule>,
    /// No device is probed before this.
    probes_allowed_at: Instant,
}

struct DeviceSchedule {
    groups: Vec<GroupSchedule>,
    /// `Some` while the device is offline.
    probe_at: Option<Instant>,
    /// `Some` if the last poll requested a follow-up.
    follow_up_at: Option<Instant>,
}

struct GroupSchedule {
    interval: Duration,
    due_at: Instant,
}

impl PollScheduler {
    /// `intervals` has the interval of each poll group of each device.
    pub fn new(intervals: Vec<Vec<Duration>>, start: Instant) -> Self {
        let device_count = intervals.len() as u32;
        let devices = (0..).zip(intervals).map(|(index, intervals)| {
            let shortest = intervals.iter().min().copied().unwrap_or_default();
            let due_at = start + shortest.min(MAX_STAGGER) * index / device_count;
            let groups = intervals
                .into_iter()
                .map(|interval| GroupSchedule { interval, due_at });
            DeviceSchedule {
                groups: groups.collect(),
                probe_at: None,
                follow_up_at: None,
            }
        });
        Self {
            devices: devices.collect(),
            probes_allowed_at: start,
        }
    }

    /// Makes the first poll of every device due at `start`, instead of spreading them.
    pub fn align_first_polls(&mut self, start: Instant) {
        for group in self
            .devices
            .iter_mut()
            .flat_map(|device| &mut device.groups)
        {
            group.due_at = start;
        }
    }

    /// The time and the device index of the earliest poll. `None` if no point is polled.
    pub fn find_next_poll(&self) -> Option<(Instant, usize)> {
        let polls = self
            .devices
            .iter()
            .enumerate()
            .filter_map(|(index, device)| {
                let due_at = device.groups.iter().map(|group| group.due_at).min()?;
                let due_at = device.follow_up_at.map_or(due_at, |at| at.min(due_at));
                let probe_at = device.probe_at.map(|at| at.max(self.probes_allowed_at));
                Some((probe_at.map_or(due_at, |at| at.max(due_at)), index))
            });
        polls.min()
    }

    /// Resets `poll` to the groups that are due at `now`, or to all groups if `is_probe`, and
    /// schedules their next poll. Intervals that have already elapsed are skipped.
    pub fn begin_poll(
        &mut self,
        device_index: usize,
        is_probe: bool,
        now: Instant,
        poll: &mut Poll,
    ) {
        poll.reset(is_probe);
        poll.due_at = self.devices[device_index]
            .follow_up_at
            .take()
            .filter(|at| *at <= now);
        for (group_index, group) in self.devices[device_index].groups.iter_mut().enumerate() {
            let delay = now.checked_duration_since(group.due_at);
            if is_probe || delay.is_some() {
                poll.group_indexes.push(group_index);
            }
            if let Some(delay) = delay {
                let skipped_count = delay.as_nanos() / group.interval.as_nanos();
                let skipped_count = u32::try_from(skipped_count).unwrap_or(u32::MAX);
                group.due_at += group.interval * skipped_count.saturating_add(1);
                poll.due_at = poll.due_at.max(Some(group.due_at - group.interval));
                poll.skipped_count += if is_probe { 0 } else { skipped_count.into() };
            }
        }
    }

    /// Schedules the follow-up of a `poll` that ended at `now`, if it requested one.
    pub fn schedule_follow_up(&mut self, device_index: usize, poll: &Poll, now: Instant) {
        self.devices[device_index].follow_up_at = poll.follow_up_delay.map(|delay| now + delay);
    }

    /// Defers the device's polls until `probe_at`, or with `None` resumes its normal schedule.
    pub fn set_probe_time(&mut self, device_index: usize, probe_at: Option<Instant>) {
        self.devices[device_index].probe_at = probe_at;
    }

    /// Defers all probes after one that ended at `now` and blocked online devices for `duration`.
    pub fn throttle_probes(&mut self, now: Instant, duration: Duration) {
        self.probes_allowed_at = now + duration * ONLINE_TIME_RATIO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn late_poll_skips_elapsed_intervals_and_covers_only_due_groups() {
        let (start, mut poll) = (Instant::now(), Poll::default());
        let mut scheduler = PollScheduler::new(vec![vec![SECOND, 60 * SECOND]], start);
        scheduler.begin_poll(0, false, start, &mut poll);
        assert_eq!((poll.group_indexes(), poll.skipped_count), (&[0, 1][..], 0));
        scheduler.begin_poll(0, false, start + SECOND * 7 / 2, &mut poll);
        assert_eq!((poll.group_indexes(), poll.skipped_count), (&[0][..], 2));
        assert_eq!(scheduler.find_next_poll(), Some((start + 4 * SECOND, 0)));
    }

    #[test]
    fn probe_is_throttled_and_covers_all_groups() {
        let (start, mut poll) = (Instant::now(), Poll::default());
        let mut scheduler = PollScheduler::new(vec![vec![SECOND, 60 * SECOND], vec![]], start);
        scheduler.begin_poll(0, false, start, &mut poll);
        scheduler.set_probe_time(0, Some(start + 2 * SECOND));
        assert_eq!(scheduler.find_next_poll(), Some((start + 2 * SECOND, 0)));
        scheduler.throttle_probes(start, 2 * SECOND);
        assert_eq!(scheduler.find_next_poll(), Some((start + 8 * SECOND, 0)));
        scheduler.begin_poll(0, true, start + 8 * SECOND, &mut poll);
        assert_eq!((poll.group_indexes(), poll.skipped_count), (&[0, 1][..], 0));
    }
}
