//! A real InfluxDB 1 server.

use std::fs;

use serde_json::{Map, Value};
use tempfile::TempDir;

use super::{Process, build_server_command, reserve_port};

const ADMIN_PASSWORD: &str = "adm1n";

pub(crate) struct InfluxDb {
    process: Option<Process>,
    directory: TempDir,
    pub port: u16,
}

impl InfluxDb {
    /// Starts a server that has the database `site`.
    pub(crate) fn start() -> Self {
        Self::start_with_config("")
    }

    /// `http_settings` are keys of the `[http]` section.
    pub(crate) fn start_with_config(http_settings: &str) -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), reserve_port());
        let (path, rpc_port) = (directory.path().display(), reserve_port());
        let config = format!(
            "reporting-enabled = false\nreporting-disabled = true\n\
             bind-address = '127.0.0.1:{rpc_port}'\n\
             [meta]\ndir = '{path}/meta'\n\
             [data]\ndir = '{path}/data'\nwal-dir = '{path}/wal'\n\
             [monitor]\nstore-enabled = false\n\
             [http]\nbind-address = '127.0.0.1:{port}'\nlog-enabled = false\n{http_settings}\n"
        );
        fs::write(directory.path().join("influxdb.conf"), config).unwrap();
        let mut server = Self {
            process: None,
            directory,
            port,
        };
        server.launch();
        server.query_rows(&format!(
            "CREATE USER admin WITH PASSWORD '{ADMIN_PASSWORD}' WITH ALL PRIVILEGES"
        ));
        server.query_rows("CREATE DATABASE site");
        server
    }

    pub(crate) fn launch(&mut self) {
        let directory = self.directory.path();
        let mut command = build_server_command("influxd");
        command.arg("-config").arg(directory.join("influxdb.conf"));
        let process = Process::spawn(&mut command, &directory.join("influxdb.log"));
        self.process.insert(process).wait_for_port(self.port);
    }

    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    pub(crate) fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// Returns the config keys of an output that writes to the database `site`.
    pub(crate) fn format_output(&self) -> String {
        let port = self.port;
        format!("type = 'influxdb'\nurl = 'http://127.0.0.1:{port}'\ndatabase = 'site'")
    }

    /// Runs a statement in `site`. Each row is an object without nulls, with `time` in nanoseconds.
    #[track_caller]
    pub(crate) fn query_rows(&self, statement: &str) -> Vec<Value> {
        let request = ureq::post(self.format_url("query")).query("epoch", "ns");
        let mut response = request.send_form([("q", statement)]).unwrap();
        let json: Value = serde_json::from_reader(response.body_mut().as_reader()).unwrap();
        let result = &json["results"][0];
        assert!(result["error"].is_null(), "{statement}: {result}");
        let mut rows = Vec::new();
        for series in result["series"].as_array().into_iter().flatten() {
            let columns = series["columns"].as_array().unwrap();
            for values in series["values"].as_array().into_iter().flatten() {
                let cells = columns.iter().zip(values.as_array().unwrap());
                let cells = cells
                    .filter(|(_, value)| !value.is_null())
                    .map(|(name, value)| (name.as_str().unwrap().to_owned(), value.clone()));
                rows.push(Map::from_iter(cells).into());
            }
        }
        rows
    }

    pub(crate) fn write_lines(&self, lines: &str) {
        ureq::post(self.format_url("write")).send(lines).unwrap();
    }

    fn format_url(&self, path: &str) -> String {
        let port = self.port;
        format!("http://127.0.0.1:{port}/{path}?db=site&u=admin&p={ADMIN_PASSWORD}")
    }
}
