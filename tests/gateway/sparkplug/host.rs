//! Runs `host.py`, a host application on a decoder that is independent of the gateway's.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Process, wait_for};

fn build_host_command(subcommand: &str, port: u16) -> Command {
    let root = env!("CARGO_MANIFEST_DIR");
    let mut command = Command::new(format!("{root}/target/tools/pysparkplug/bin/python"));
    command.arg(format!("{root}/tests/gateway/sparkplug/host.py"));
    command.args([subcommand, &port.to_string()]);
    command
}

/// Publishes `payload`, which is in the JSON form of Protocol Buffers.
pub(crate) fn send_command(port: u16, topic: &str, payload: &Value, is_retained: bool) {
    let mut command = build_host_command("send", port);
    command.args([topic, &payload.to_string()]);
    let status = command.args(is_retained.then_some("retain")).status();
    assert!(status.unwrap().success());
}

pub(crate) struct Host {
    process: Option<Process>,
    directory: TempDir,
    port: u16,
    id: Option<&'static str>,
}

impl Host {
    /// A host with an `id` publishes STATE.
    pub(crate) fn start(port: u16, id: Option<&'static str>) -> Self {
        let mut host = Self {
            process: None,
            directory: tempfile::tempdir().unwrap(),
            port,
            id,
        };
        std::fs::write(host.directory.path().join("log"), "").unwrap();
        host.launch();
        host
    }

    /// The messages of earlier processes are kept.
    pub(crate) fn launch(&mut self) {
        let start_count = self.list_messages("READY").len();
        let mut command = build_host_command("run", self.port);
        let log_path = self.directory.path().join("log");
        self.process = Some(Process::spawn(command.args(self.id), &log_path));
        self.wait_for_messages("READY", start_count + 1);
    }

    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    pub(crate) fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// Panics if any message violates the specification.
    pub(crate) fn list_all_messages(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(self.directory.path().join("log")).unwrap();
        let lines = log.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        let parse_line = |line| {
            let message: Value = serde_json::from_str(line).expect(&log);
            assert_eq!(message["violations"], serde_json::json!([]), "{line}");
            message
        };
        lines.map(parse_line).collect()
    }

    pub(crate) fn list_messages(&self, message_type: &str) -> Vec<Value> {
        let mut messages = self.list_all_messages();
        messages.retain(|message| message["type"] == message_type);
        messages
    }

    #[track_caller]
    pub(crate) fn wait_for_messages(&self, message_type: &str, count: usize) -> Vec<Value> {
        wait_for(&format!("{count} of {message_type}"), || {
            Some(self.list_messages(message_type)).filter(|it| it.len() >= count)
        })
    }

    /// Each value of the metric `name` in a DDATA, in order of arrival.
    pub(crate) fn list_updates(&self, name: &str) -> Vec<Value> {
        let messages = self.list_messages("DDATA");
        let metrics = messages.iter().map(|message| find_metric(message, name));
        metrics.filter(|it| !it.is_null()).collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_update(&self, name: &str, matches: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("an update of {name}"), || {
            self.list_updates(name).into_iter().find(&matches)
        })
    }

    /// The values of the metric `n`, in order of arrival.
    pub(crate) fn list_numbers(&self) -> Vec<u64> {
        let updates = self.list_updates("n");
        Vec::from_iter(
            updates
                .iter()
                .map(|it| it["value"].as_f64().unwrap() as u64),
        )
    }

    /// Waits until the metric `n` has had each value below `count`, and no other.
    #[track_caller]
    pub(crate) fn wait_for_numbers(&self, count: u64) {
        wait_for(&format!("the numbers below {count}"), || {
            let numbers = BTreeSet::from_iter(self.list_numbers());
            numbers.into_iter().eq(0..count).then_some(())
        });
    }

    pub(crate) fn list_bd_seqs(&self, message_type: &str) -> Vec<u64> {
        let get_bd_seq = |it: &Value| find_metric(it, "bdSeq")["value"].as_u64().unwrap();
        Vec::from_iter(self.list_messages(message_type).iter().map(get_bd_seq))
    }
}

/// Null if `message` has no metric `name`.
pub(crate) fn find_metric(message: &Value, name: &str) -> Value {
    let mut metrics = message["metrics"].as_array().unwrap().iter();
    (metrics.find(|metric| metric["name"] == name).cloned()).unwrap_or_default()
}
