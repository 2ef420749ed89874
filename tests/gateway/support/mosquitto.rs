//! A real Mosquitto broker.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::{MessageLog, MqttClient, Process, build_server_command, reserve_port};

pub(crate) struct Mosquitto {
    process: Option<Process>,
    directory: TempDir,
    pub port: u16,
}

impl Mosquitto {
    /// Starts a broker that allows anonymous clients and has unlimited subscriber queues.
    pub(crate) fn start() -> Self {
        Self::start_with_config("allow_anonymous true")
    }

    /// Starts a broker with `settings` after the `listener` line of its config.
    pub(crate) fn start_with_config(settings: &str) -> Self {
        let mut broker = Self {
            process: None,
            directory: tempfile::tempdir().unwrap(),
            port: reserve_port(),
        };
        broker.write_config(settings);
        broker.launch();
        broker
    }

    /// Writes the config file, which takes effect at the next `launch`.
    pub(crate) fn write_config(&self, settings: &str) {
        // Without `user root`, Mosquitto drops root privileges and cannot read the test's files.
        let config = format!(
            "user root\nmax_queued_messages 0\nset_tcp_nodelay true\npersistence_location {}/\n\
             listener {} 127.0.0.1\n{settings}\n",
            self.directory().display(),
            self.port
        );
        fs::write(self.directory().join("mosquitto.conf"), config).unwrap();
    }

    pub(crate) fn launch(&mut self) {
        let mut command = build_server_command("mosquitto");
        command
            .arg("-c")
            .arg(self.directory().join("mosquitto.conf"));
        let process = Process::spawn(&mut command, &self.directory().join("mosquitto.log"));
        self.process.insert(process).wait_for_port(self.port);
    }

    /// Stops the broker with SIGTERM. Sessions persist only with `persistence true`.
    pub(crate) fn stop(&mut self) {
        self.process.take().unwrap().terminate();
    }

    pub(crate) fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn url(&self) -> String {
        format!("mqtt://127.0.0.1:{}", self.port)
    }

    pub(crate) fn connect_client(&self) -> MqttClient {
        MqttClient::connect(self.port)
    }

    pub(crate) fn subscribe(&self, filter: &str) -> MessageLog {
        self.connect_client().subscribe(filter)
    }
}
