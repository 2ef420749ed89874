//! Adapts the `max_ack_pending` of a push consumer that the gateway created to the link.
//!
//! The server pushes a whole window at once. If that takes longer than `ack_wait` to cross the
//! link, it pushes the window again, and the copies soon take most of the bandwidth.

use std::time::Duration;

use async_nats::jetstream::consumer::Config;

use crate::connectors::nats::api::ConsumerInfo;

pub(crate) const INITIAL_WINDOW: i64 = 32;
const MIN_WINDOW: i64 = 4;
/// The server's default, for which `MAX_STUB_BYTES` is sized.
const MAX_WINDOW: i64 = 1000;
const MAX_GROWTH_FACTOR: f64 = 8.0;

/// The description repeats the window, so a value that an operator has set is recognized and kept.
pub(crate) fn set_window(config: &mut Config, window: i64) {
    config.max_ack_pending = window;
    config.description = Some(format_description(window));
}

/// Returns the consumer's config with a new window, if it needs one. `delay` is the round-trip
/// time of the request for `info`, whose response waited behind the pushed messages.
pub(crate) fn adapt_window(info: &ConsumerInfo, delay: Duration) -> Option<Config> {
    let config = &info.config;
    let window = config.max_ack_pending;
    if config.description != Some(format_description(window)) {
        return None;
    }
    let target_delay = config.ack_wait / 4;
    let factor = target_delay.div_duration_f64(delay).min(MAX_GROWTH_FACTOR);
    // Without a backlog the window is not full, and a short delay says nothing about the link.
    let should_change = factor < 0.5 || (factor > 2.0 && info.num_pending > 0);
    let new_window = ((window as f64 * factor) as i64).clamp(MIN_WINDOW, MAX_WINDOW);
    (should_change && new_window != window).then(|| {
        let mut config = config.clone();
        set_window(&mut config, new_window);
        config
    })
}

fn format_description(window: i64) -> String {
    format!("tagferry adapts max_ack_pending while it is {window}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_follows_the_delay_until_an_operator_sets_it() {
        let mut config = Config {
            ack_wait: Duration::from_secs(40),
            ..Config::default()
        };
        set_window(&mut config, 100);
        let get_window = |config: &Config, pending_count, seconds| {
            let info = ConsumerInfo::from_config(config, pending_count);
            Some(adapt_window(&info, Duration::from_secs(seconds))?.max_ack_pending)
        };
        assert_eq!(get_window(&config, 0, 1), None);
        let windows = [0, 4, 10, 40].map(|seconds| get_window(&config, 1, seconds));
        assert_eq!(windows, [Some(800), Some(250), None, Some(25)]);
        config.max_ack_pending = 7;
        assert_eq!(get_window(&config, 1, 1), None);
    }
}
