//! Detects hardware that keeps the time while the gateway is powered off.

use std::fs;
use std::path::Path;

use super::ClockReading;

/// A reset or stopped RTC has a larger error than this.
const MAX_RTC_ERROR_MS: i64 = 5 * 60_000;
/// Without NTP, the RTC and the system clock drift apart by up to 200 ppm of the uptime.
const DRIFT_DIVISOR: i64 = 5000;
/// Below any usable backup cell. An empty battery socket reads close to 0.
const MIN_BATTERY_MICROVOLTS: i64 = 1_000_000;

/// Whether the system time comes from a hypervisor, or from an RTC that kept it.
pub(crate) fn detect_rtc(sysfs: &Path, now: ClockReading) -> bool {
    let sources = sysfs.join("devices/system/clocksource/clocksource0/available_clocksource");
    let sources = fs::read_to_string(sources).unwrap_or_default();
    let is_virtual = ["kvm", "hyperv", "xen"]
        .iter()
        .any(|vm| sources.contains(vm));
    is_virtual || has_kept_time(&sysfs.join("class/rtc/rtc0"), now)
}

/// `hctosys` says only that the kernel could read the RTC at boot. A Raspberry Pi 5 with no
/// battery reads 1970 from it, and the init system then restores the date of the last shutdown. So
/// the RTC must also agree with the system clock, and have a battery if its driver measures one.
fn has_kept_time(rtc: &Path, now: ClockReading) -> bool {
    let read_number = |name| {
        fs::read_to_string(rtc.join(name))
            .ok()?
            .trim()
            .parse::<i64>()
            .ok()
    };
    let tolerance_ms = MAX_RTC_ERROR_MS + now.uptime_ms / DRIFT_DIVISOR;
    read_number("hctosys") == Some(1)
        && read_number("since_epoch")
            .is_some_and(|seconds| (seconds * 1000 - now.wall_ms).abs() <= tolerance_ms)
        && read_number("battery_voltage").is_none_or(|voltage| voltage >= MIN_BATTERY_MICROVOLTS)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_SECONDS: i64 = 1_800_000_000;

    fn detect_with(attributes: &[(&str, i64)], uptime_seconds: i64) -> bool {
        let sysfs = tempfile::tempdir().unwrap();
        let rtc = sysfs.path().join("class/rtc/rtc0");
        fs::create_dir_all(&rtc).unwrap();
        for (name, value) in attributes {
            fs::write(rtc.join(name), format!("{value}\n")).unwrap();
        }
        let now = ClockReading {
            wall_ms: NOW_SECONDS * 1000,
            uptime_ms: uptime_seconds * 1000,
        };
        detect_rtc(sysfs.path(), now)
    }

    #[test]
    fn raspberry_pi_5_rtc_is_trusted_only_with_a_working_battery() {
        let detect = |seconds, microvolts| {
            let attributes = [
                ("hctosys", 1),
                ("since_epoch", seconds),
                ("battery_voltage", microvolts),
            ];
            detect_with(&attributes, 20)
        };
        assert!(!detect(29, 0), "no battery");
        assert!(!detect(NOW_SECONDS, 0), "no battery, after a warm reboot");
        assert!(!detect(29, 3_000_000), "a battery that was discharged");
        assert!(detect(NOW_SECONDS, 3_000_000));
    }

    #[test]
    fn generic_rtc_is_trusted_only_if_it_set_and_matches_the_system_clock() {
        let detect = |hctosys, seconds, uptime_seconds| {
            detect_with(
                &[("hctosys", hctosys), ("since_epoch", seconds)],
                uptime_seconds,
            )
        };
        assert!(detect(1, NOW_SECONDS - 1, 20));
        assert!(!detect(0, NOW_SECONDS, 20));
        assert!(!detect(1, NOW_SECONDS - 1800, 20));
        assert!(
            detect(1, NOW_SECONDS - 1800, 365 * 86_400),
            "a year of drift"
        );
        assert!(
            !detect_with(&[("hctosys", 1)], 20),
            "an RTC that cannot be read"
        );
    }
}
