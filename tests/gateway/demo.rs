//! Tests of `tagferry demo`.

use std::path::Path;

use tempfile::TempDir;

use crate::support::{Mosquitto, NatsServer, Process, build_tagferry_command, wait_for};

fn start_demo(arguments: &[&str]) -> (Process, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let process = Process::spawn(
        build_tagferry_command().arg("demo").args(arguments),
        &directory.path().join("demo.log"),
    );
    (process, directory)
}

/// Parses the number that follows `label` in `line`.
fn parse_number_after(line: &str, label: &str) -> Option<u64> {
    let remainder = line.split_once(label)?.1.trim_start();
    remainder.split([' ', ',']).next()?.parse().ok()
}

#[test]
fn the_backlog_grows_during_an_outage_and_drains_with_no_gap() {
    let (process, _directory) = start_demo(&[]);
    let log = wait_for("the backlog to drain after an outage", || {
        let log = process.read_log();
        let mut lines = log.lines();
        let outage = lines
            .find(|line| line.contains("DOWN") && parse_number_after(line, "queued") >= Some(10))?;
        let expected_count =
            parse_number_after(outage, "arrived")? + parse_number_after(outage, "queued")?;
        lines
            .any(|line| parse_number_after(line, "arrived") >= Some(expected_count))
            .then(|| log.clone())
    });
    assert!(log.contains("no gap") && !log.contains("MISSING"), "{log}");
    assert!(log.contains("Page:   http://127.0.0.1:"), "{log}");

    let config = log
        .lines()
        .find_map(|line| line.strip_prefix("  Config: "))
        .unwrap();
    assert!(Path::new(config).exists());
    assert!(process.terminate().success());
    assert!(!Path::new(config).exists());
}

#[test]
fn the_demo_sends_to_the_broker_given_by_to() {
    let (broker, server) = (Mosquitto::start(), NatsServer::start());
    let message_logs = [
        broker.subscribe("bus/meter"),
        server.client().subscribe("bus.meter"),
    ];
    for (url, message_log) in [broker.url(), server.url()].iter().zip(message_logs) {
        let (process, _directory) = start_demo(&["--to", url]);
        assert_eq!(
            message_log.wait_for_count(2)[1].parse_json()["values"]["counter"],
            2
        );
        assert!(process.terminate().success());
    }
}
