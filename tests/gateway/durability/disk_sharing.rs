//! Whatever fills the disk, a connected output with an empty queue is unaffected.

use std::thread;

use tempfile::NamedTempFile;

use super::connect_device;
use crate::support::{
    Disk, Gateway, MessageLog, Mosquitto, generate_payloads, reserve_port, start_meter,
};

const POLL_COUNT: usize = 40;
const FILL_EVENT_BYTES: usize = 64 << 10;
/// More than the disk holds.
const FILL_EVENT_COUNT: u64 = 1000;

/// A 96 MiB disk, half used. The output `live` gets polls, alarms and the events on `live/events`.
struct Fixture {
    gateway: Gateway,
    received: MessageLog,
    base_config: String,
    listener_port: u16,
    _broker: Mosquitto,
    _other_data: NamedTempFile,
    disk: Disk,
}

impl Fixture {
    fn start(extra_config: &str) -> Option<Self> {
        let disk = Disk::new(96)?;
        let other_data = disk.allocate_file(disk.get_free_bytes() / 2);
        let (broker, listener_port) = (Mosquitto::start(), reserve_port());
        let base_config = format!(
            "[gateway]\ndata_dir = {:?}\n{}\n\
             [inputs.local]\ntype = 'mqtt-listener'\nlisten = '127.0.0.1:{listener_port}'\n\
             [outputs.live]\ntype = 'mqtt'\nurl = '{}'\n\
             [routes.polls]\nfrom = ['bus']\ntopic = 'live/polls'\nto = ['live']\n\
             [routes.alarms]\nfrom = ['gateway.alarms']\ntopic = 'live/alarms'\nto = ['live']\n\
             [routes.events]\nfrom = ['local']\nmatch = 'live/events'\nto = ['live']\n",
            disk.path().join("data"),
            start_meter(),
            broker.url(),
        );
        Some(Self {
            received: broker.subscribe("live/#"),
            gateway: Gateway::start(&(base_config.clone() + extra_config)),
            base_config,
            listener_port,
            _broker: broker,
            _other_data: other_data,
            disk,
        })
    }

    /// Publishes incompressible events until all are acknowledged or the gateway stops.
    fn spawn_load(&self, topic: &str, event_count: u64) -> thread::JoinHandle<u64> {
        let (mut device, topic) = (connect_device(self.listener_port), topic.to_owned());
        device.max_in_flight = 4;
        let payloads = (0..event_count).map(|_| {
            let mut payload = vec![0; FILL_EVENT_BYTES];
            fastrand::fill(&mut payload);
            payload
        });
        thread::spawn(move || device.publish_all(&topic, payloads))
    }

    fn fill_queue(&self, output: &str) {
        self.spawn_load(output, FILL_EVENT_COUNT);
        self.gateway
            .wait_for_alarm(&format!("outputs.{output}"), "queue_full", true);
    }

    fn wait_for_alarm_event(&self, source: &str, alarm: &str) {
        self.received.wait_for_match(|message| {
            message.topic == "live/alarms"
                && (message.parse_json()["source"] == source
                    && message.parse_json()["alarm"] == alarm)
        });
    }

    fn assert_live_output_is_unaffected(&self) {
        let count_polls = || {
            let messages = self.received.to_vec().into_iter();
            messages.filter(|it| it.topic == "live/polls").count()
        };
        let expected_count = count_polls() + POLL_COUNT;
        crate::support::wait_until("the polls", || count_polls() >= expected_count);
        let mut device = connect_device(self.listener_port);
        assert_eq!(
            device.publish_all("live/events", generate_payloads(0..500)),
            500
        );
        self.received.wait_for_match(|message| {
            message.topic == "live/events" && message.parse_number() == 499
        });
        assert_eq!(self.gateway.get_counter("/outputs/live/dropped"), 0);
        assert!(!self.gateway.read_log().contains("cannot write"));
    }
}

/// An output that never connects, and a route to it from the topic `name`.
fn build_down_output(name: &str, queue_keys: &str) -> String {
    format!(
        "[outputs.{name}]\ntype = 'mqtt'\nurl = 'mqtt://127.0.0.1:{}'\nqueue = {{ {queue_keys} }}\n\
         [routes.to-{name}]\nfrom = ['local']\nmatch = '{name}'\nto = ['{name}']\n",
        reserve_port()
    )
}

#[test]
fn a_full_queue_leaves_disk_space_for_another_output_and_for_alarm_events() {
    let Some(fixture) = Fixture::start(&build_down_output("down", "")) else {
        return;
    };
    fixture.fill_queue("down");
    fixture.assert_live_output_is_unaffected();
    fixture.wait_for_alarm_event("outputs.down", "queue_full");
    fixture.wait_for_alarm_event("store", "disk_full");
    assert!(fixture.gateway.get_counter("/outputs/down/queue_bytes") > 12 << 20);
}

#[test]
fn dead_letters_and_many_full_queues_of_both_kinds_leave_each_output_its_reserve() {
    let mut config = "[routes.failing]\nfrom = ['local']\nmatch = 'failing'\n\
                      when = 'msg.data.missing > 0'\nto = ['block0']\n"
        .to_owned();
    for index in 0..3 {
        config += &build_down_output(&format!("block{index}"), "");
        config += &build_down_output(&format!("ring{index}"), "when_full = 'drop-oldest'");
    }
    let Some(fixture) = Fixture::start(&config) else {
        return;
    };
    for (topic, event_count) in [
        ("failing", 300),
        ("ring0", 120),
        ("ring1", 40),
        ("ring2", 40),
    ] {
        let acknowledged = fixture.spawn_load(topic, event_count).join().unwrap();
        assert_eq!(acknowledged, event_count);
    }
    assert!(fixture.gateway.get_counter("/dead_letters_dropped") > 0);
    fixture
        .gateway
        .wait_for_alarm("outputs.ring2", "dropping", true);
    for output in ["block0", "block1", "block2"] {
        fixture.fill_queue(output);
    }
    fixture.assert_live_output_is_unaffected();
    for output in ["block0", "block1", "block2", "ring0", "ring1", "ring2"] {
        let pointer = format!("/outputs/{output}/queue_bytes");
        let queue_bytes = fixture.gateway.get_counter(&pointer);
        assert!(
            queue_bytes > 300 << 10,
            "{output} holds {queue_bytes} bytes"
        );
    }
}

#[test]
fn an_output_works_when_an_orphaned_queue_and_other_files_have_taken_its_reserve() {
    let Some(mut fixture) = Fixture::start(&build_down_output("down", "")) else {
        return;
    };
    fixture.fill_queue("down");
    fixture.gateway.kill();
    // This leaves less than the headroom of 16 MiB.
    let _filler = fixture
        .disk
        .allocate_file(fixture.disk.get_free_bytes() - (13 << 20));
    fixture.gateway.write_config(&fixture.base_config);
    fixture.gateway.launch();
    fixture.assert_live_output_is_unaffected();
    assert!(
        fixture
            .gateway
            .get_counter("/orphaned_queues/down/queue_bytes")
            > 12 << 20
    );
}
