//! Runs the gateway binary, and controls it through its CLI and HTTP API.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{Process, TEST_TIMEOUT, reserve_port, wait_for};

/// Builds a command for the compiled binary, or for `TAGFERRY_COMMAND` if it is set, such as an
/// emulator with an ARM build.
pub(crate) fn build_tagferry_command() -> Command {
    let Ok(command_line) = std::env::var("TAGFERRY_COMMAND") else {
        return Command::new(env!("CARGO_BIN_EXE_tagferry"));
    };
    let mut words = command_line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub(crate) struct Gateway {
    process: Option<Process>,
    directory: TempDir,
    web_port: u16,
    /// Environment variables for every start.
    pub env: Vec<(OsString, OsString)>,
    /// Command-line flags for every start.
    pub flags: Vec<OsString>,
}

#[derive(Debug)]
pub(crate) struct HttpResponse {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

impl HttpResponse {
    #[track_caller]
    pub(crate) fn parse_json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

impl Gateway {
    /// Writes `config` to a new temporary directory, without starting the gateway.
    pub(crate) fn prepare(config: &str) -> Self {
        Self::prepare_in(&std::env::temp_dir(), config)
    }

    /// Like `prepare`, with the directory under `parent`.
    pub(crate) fn prepare_in(parent: &Path, config: &str) -> Self {
        let gateway = Self {
            process: None,
            directory: tempfile::tempdir_in(parent).unwrap(),
            web_port: reserve_port(),
            env: Vec::new(),
            flags: Vec::new(),
        };
        gateway.write_config(config);
        gateway
    }

    /// Starts a gateway with `config`, and waits until its API port accepts connections.
    pub(crate) fn start(config: &str) -> Self {
        let mut gateway = Self::prepare(config);
        gateway.launch();
        gateway
    }

    /// Starts a gateway with `config`, and waits until every enabled connector is connected.
    pub(crate) fn start_connected(config: &str) -> Self {
        let gateway = Self::start(config);
        gateway.wait_until_connected();
        gateway
    }

    /// Writes the config file. Adds a `[web]` section with this gateway's port if `config` has
    /// none.
    pub(crate) fn write_config(&self, config: &str) {
        let web_section = format!("\n[web]\nlisten = \"127.0.0.1:{}\"\n", self.web_port);
        let web_section = if config.contains("[web]") {
            ""
        } else {
            &web_section
        };
        fs::write(self.config_path(), format!("{config}{web_section}")).unwrap();
    }

    /// Starts the process with the directory's current contents, and returns immediately.
    pub(crate) fn spawn(&mut self) {
        self.process = None;
        let mut command = self.build_command(&["run"]);
        command.args(&self.flags).envs(self.env.iter().cloned());
        self.process = Some(Process::spawn(
            &mut command,
            &self.directory().join("gateway.log"),
        ));
    }

    /// Like `spawn`, and waits until the API port accepts connections.
    pub(crate) fn launch(&mut self) {
        self.spawn();
        self.wait_until_listening();
    }

    pub(crate) fn wait_until_listening(&mut self) {
        self.process.as_mut().unwrap().wait_for_port(self.web_port);
    }

    /// Sends SIGTERM, and asserts that the exit code is 0.
    pub(crate) fn stop(&mut self) {
        let process = self.process.as_mut().unwrap();
        process.send_signal(Signal::TERM);
        assert_eq!(process.wait().code(), Some(0));
        self.process = None;
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    pub(crate) fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// Builds the command `tagferry ARGUMENTS --config FILE`.
    pub(crate) fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_tagferry_command();
        command
            .args(arguments)
            .arg("--config")
            .arg(self.config_path());
        command
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn config_path(&self) -> PathBuf {
        self.directory().join("tagferry.toml")
    }

    /// Reads the data directory's path from the config file.
    pub(crate) fn get_data_dir(&self) -> PathBuf {
        let config: Option<toml::Table> = fs::read_to_string(self.config_path())
            .ok()
            // Parsing a large config would dominate the measured time of a request.
            .filter(|text| text.contains("data_dir"))
            .and_then(|text| text.parse().ok());
        let configured_path = config
            .as_ref()
            .and_then(|config| config.get("gateway")?.get("data_dir")?.as_str());
        self.directory().join(configured_path.unwrap_or("data"))
    }

    pub(crate) fn read_log(&self) -> String {
        fs::read_to_string(self.directory().join("gateway.log")).unwrap()
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.web_port)
    }

    pub(crate) fn read_token(&self) -> String {
        let path = self.get_data_dir().join("admin.token");
        wait_for("the token", || fs::read_to_string(&path).ok())
            .trim()
            .to_owned()
    }

    /// Sends an HTTP request with only the given `headers`, without the admin token.
    pub(crate) fn send_request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> HttpResponse {
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(TEST_TIMEOUT))
            .build()
            .new_agent();
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(self.url() + path);
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        HttpResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body
                .with_config()
                .lossy_utf8(true)
                .read_to_string()
                .unwrap(),
        }
    }

    /// Sends an HTTP request with the admin token.
    pub(crate) fn call_api(&self, method: &str, path: &str, body: &str) -> HttpResponse {
        let bearer = format!("Bearer {}", self.read_token());
        self.send_request(method, path, &[("Authorization", &bearer)], body)
    }

    pub(crate) fn get_status(&self) -> Value {
        self.call_api("GET", "/api/v1/status", "").parse_json()
    }

    /// Fetches the status counter at the JSON `pointer`, such as `/outputs/cloud/queued`.
    #[track_caller]
    pub(crate) fn get_counter(&self, pointer: &str) -> u64 {
        self.get_status()
            .pointer(pointer)
            .and_then(Value::as_u64)
            .expect(pointer)
    }

    /// Waits until the status field at `pointer` satisfies `predicate`, and returns it.
    #[track_caller]
    pub(crate) fn wait_for_status(
        &self,
        pointer: &str,
        predicate: impl Fn(&Value) -> bool,
    ) -> Value {
        let mut last_status = LastStatus(Value::Null);
        wait_for(pointer, || {
            last_status.0 = self.get_status();
            last_status
                .0
                .pointer(pointer)
                .filter(|value| predicate(value))
                .cloned()
        })
    }

    #[track_caller]
    pub(crate) fn wait_for_value(&self, pointer: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        self.wait_for_status(pointer, |value| *value == expected);
    }

    /// Waits until the `error` of a connector such as `/outputs/cloud` contains `text`.
    #[track_caller]
    pub(crate) fn wait_for_error(&self, connector: &str, text: &str) {
        let contains_text =
            |error: &Value| error.as_str().is_some_and(|error| error.contains(text));
        self.wait_for_status(&format!("{connector}/error"), contains_text);
    }

    /// Waits until the alarm `name` of a `source` such as `outputs.cloud` is raised or cleared,
    /// according to `is_raised`.
    #[track_caller]
    pub(crate) fn wait_for_alarm(&self, source: &str, name: &str, is_raised: bool) {
        let is_match = |alarm: &Value| alarm["source"] == source && alarm["name"] == name;
        self.wait_for_status("/alarms", |alarms| {
            alarms.as_array().unwrap().iter().any(is_match) == is_raised
        });
    }

    #[track_caller]
    pub(crate) fn wait_until_connected(&self) {
        self.wait_for_status("", |status| {
            (["inputs", "outputs", "servers"].iter())
                .flat_map(|group| status[group].as_object().unwrap().values())
                .all(|connector| connector["connected"] == connector["enabled"])
        });
    }
}

/// The last fetched status, which is printed if the wait panics.
struct LastStatus(Value);

impl Drop for LastStatus {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- last status\n{}", self.0);
        }
    }
}
