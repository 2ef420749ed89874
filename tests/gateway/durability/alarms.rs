//! Point alarms are raised once and cleared once, whenever the gateway is killed or loses power.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{create_seeded_rng, read_env_setting};
use crate::support::{
    Disk, Gateway, MessageLog, Mosquitto, Proxy, start_meter, wait_for, wait_until,
};

/// The alarm `period-N` changes state at every Nth poll.
const PERIODS: [u64; 4] = [1, 2, 7, 40];
/// These are raised by the first poll. A second event for one shows that its state was lost.
const CONSTANT_INSTANCE_COUNT: usize = 8;

/// Everything but the alarms.
fn format_config(broker_port: u16) -> String {
    format!(
        "[outputs.cloud]\ntype = 'mqtt'\nurl = 'mqtt://127.0.0.1:{}'\n\
         reconnect_delay = '50ms'\nmax_reconnect_delay = '100ms'\n\
         [routes.alarms]\nfrom = ['gateway.alarms']\nwhen = 'has(msg.data.severity)'\n\
         to = ['cloud']\n{}",
        broker_port,
        start_meter().replace("\"50ms\"", "\"10ms\""),
    )
}

fn format_alarms() -> String {
    let periodic_alarms = PERIODS.map(|period| {
        format!(
            "[alarms.period-{period}]\npoint = 'bus/meter/counter'\n\
             raise = 'value % {} < {period}'\n",
            2 * period
        )
    });
    periodic_alarms.concat() + "[alarms.constant]\npoint = 'bus/+/+'\nraise = 'true'\n"
}

/// For each alarm and source, the `state` of its events, without the duplicates of a record.
fn collect_states(received: &MessageLog) -> BTreeMap<(String, String), Vec<String>> {
    let (mut ids, mut states) = (HashSet::new(), BTreeMap::<_, Vec<_>>::new());
    for message in received.to_vec() {
        if ids.insert(message.get_header("x-tagferry-id").unwrap().to_owned()) {
            let event = message.parse_json();
            let [alarm, source, state] =
                ["alarm", "source", "state"].map(|key| event[key].as_str().unwrap().to_owned());
            states.entry((alarm, source)).or_default().push(state);
        }
    }
    states
}

/// Call it once the alarms are removed from the config.
fn verify_and_count_events(gateway: &Gateway, received: &MessageLog) -> usize {
    let states = wait_for("a last `cleared` event for every instance", || {
        let is_drained = gateway.get_counter("/outputs/cloud/queued") == 0;
        Some(collect_states(received)).filter(|states| {
            is_drained
                && states.len() == PERIODS.len() + CONSTANT_INSTANCE_COUNT
                && states.values().all(|it| it.last().unwrap() == "cleared")
        })
    });
    for (instance, states) in &states {
        let expected = ["raised", "cleared"].into_iter().cycle().take(states.len());
        assert!(states.iter().eq(expected), "{instance:?}: {states:?}");
        assert!(
            instance.0 != "constant" || states.len() == 2,
            "{instance:?}"
        );
    }
    let event_count: usize = states.values().map(Vec::len).sum();
    assert!(event_count > 2 * states.len());
    event_count
}

fn assert_events_alternate(disk: Option<&Disk>) {
    let (broker, mut random) = (Mosquitto::start(), create_seeded_rng());
    let (link, received) = (
        Proxy::start(broker.port),
        broker.subscribe("tagferry/+/alarm"),
    );
    let config = format_config(link.port);
    let parent = disk.map_or_else(std::env::temp_dir, Disk::path);
    let mut gateway = Gateway::prepare_in(&parent, &(config.clone() + &format_alarms()));
    let sync_config = || disk.map(|it| rustix::fs::syncfs(File::open(it.path()).unwrap()).unwrap());
    let crash_gateway = |gateway: &mut Gateway| {
        disk.inspect(|disk| disk.cut_power());
        gateway.kill();
        disk.inspect(|disk| disk.power_on());
    };
    sync_config();
    let mut startup_duration = Duration::from_millis(50);
    let round_count = read_env_setting("TAGFERRY_ROUNDS", 9);
    for round in 0..round_count {
        match round % 5 {
            0..2 => link.refuse_connections(),
            _ => link.restore(),
        }
        if round % 3 == 2 {
            gateway.spawn();
            sleep(startup_duration.mul_f64(random.f64()));
        } else {
            let started_at = Instant::now();
            gateway.launch();
            startup_duration = started_at.elapsed();
            gateway.wait_for_status("/inputs/bus/received", |count| count.as_u64() > Some(4));
            sleep(Duration::from_millis(random.u64(..200)));
        }
        crash_gateway(&mut gateway);
    }

    // Removing the alarms clears the active ones, so every sequence must end with `cleared`.
    link.restore();
    gateway.write_config(&config);
    sync_config();
    gateway.spawn();
    sleep(startup_duration.mul_f64(1.5 * random.f64()));
    crash_gateway(&mut gateway);
    gateway.launch();
    let event_count = verify_and_count_events(&gateway, &received);
    println!("{} crashes: {event_count} alarm events", round_count + 1);
}

#[test]
fn alarm_events_alternate_across_kills() {
    assert_events_alternate(None);
}

#[test]
fn alarm_events_alternate_across_power_cuts() {
    let Some(disk) = Disk::new(512) else { return };
    assert_events_alternate(Some(&disk));
}

#[test]
fn alarm_events_are_committed_once_after_write_errors() {
    let Some(disk) = Disk::new(64) else { return };
    let broker = Mosquitto::start();
    let received = broker.subscribe("tagferry/+/alarm");
    let data_dir = disk.path().join("data");
    let config = format!(
        "gateway.data_dir = {data_dir:?}\n{}",
        format_config(broker.port)
    );
    let mut gateway = Gateway::start(&(config.clone() + &format_alarms()));
    received.wait_for_count(CONSTANT_INSTANCE_COUNT);
    wait_until("the disk to reject writes", || disk.set_immutable(true));
    gateway.wait_for_alarm("gateway", "point_alarms_failing", true);
    wait_until("the disk to accept writes", || disk.set_immutable(false));
    gateway.wait_for_alarm("gateway", "point_alarms_failing", false);
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
    gateway.stop();

    disk.remount("ro");
    gateway.launch();
    gateway.wait_for_alarm("gateway", "point_alarms_failing", true);
    disk.remount("rw");
    gateway.wait_for_alarm("gateway", "point_alarms_failing", false);
    gateway.write_config(&config);
    assert_eq!(
        gateway.call_api("POST", "/api/v1/config/reload", "").status,
        200
    );
    verify_and_count_events(&gateway, &received);
}
