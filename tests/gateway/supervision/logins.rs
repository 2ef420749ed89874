//! Failed logins back off past `max_reconnect_delay`, and a local fix is tried at once.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{
    Gateway, Mosquitto, NatsServer, OtaBroker, OtaClient, Proxy, build_server_command,
    issue_certificates, wait_until,
};

/// With this delay, only a retry that is triggered by a change happens before the test times out.
const LONG_DELAY: &str = "reconnect_delay = '1h'";

/// A TLS broker that accepts the user `box` with the password `right`.
struct SecureBroker {
    broker: Mosquitto,
    directory: TempDir,
}

impl SecureBroker {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        issue_certificates(directory.path());
        set_password(directory.path(), "right");
        let path = directory.path().display();
        let broker = Mosquitto::start_with_config(&format!(
            "password_file {path}/passwords\ncertfile {path}/server.pem\nkeyfile {path}/server.key"
        ));
        Self { broker, directory }
    }

    /// Returns connection keys that read the file `password` and the directory `tls`.
    fn format_connection(port: u16) -> String {
        format!(
            "type = 'mqtt'\nurl = 'mqtts://127.0.0.1:{port}'\nusername = 'box'\n\
             password.file = 'password'\ntls.folder = 'tls'\n"
        )
    }

    fn prepare_gateway(&self, config: &str, password: &str) -> Gateway {
        let gateway = Gateway::prepare(config);
        fs::write(gateway.directory().join("password"), password).unwrap();
        fs::create_dir(gateway.directory().join("tls")).unwrap();
        install_certificates(self.directory.path(), &gateway);
        gateway
    }

    fn prepare_output(&self, password: &str) -> Gateway {
        let connection = Self::format_connection(self.broker.port);
        self.prepare_gateway(
            &format!("[outputs.cloud]\n{connection}{LONG_DELAY}\n"),
            password,
        )
    }
}

fn set_password(directory: &Path, password: &str) {
    let mut command = build_server_command("mosquitto_passwd");
    command.args(["-c", "-b"]).arg(directory.join("passwords"));
    assert!(command.args(["box", password]).status().unwrap().success());
}

fn install_certificates(directory: &Path, gateway: &Gateway) {
    for (source, target) in [
        ("ca.pem", "ca.crt"),
        ("client.pem", "tls.crt"),
        ("client.key", "tls.key"),
    ] {
        fs::copy(
            directory.join(source),
            gateway.directory().join("tls").join(target),
        )
        .unwrap();
    }
}

#[test]
fn a_wrong_password_backs_off_past_max_reconnect_delay() {
    let broker = SecureBroker::start();
    let proxy = Proxy::start(broker.broker.port);
    let config = format!(
        "[outputs.cloud]\n{}version = '5'\nreconnect_delay = '10ms'\nmax_reconnect_delay = '10ms'\n",
        SecureBroker::format_connection(proxy.port)
    );
    let mut gateway = broker.prepare_gateway(&config, "wrong");
    let start_time = Instant::now();
    gateway.launch();
    gateway.wait_for_alarm("outputs.cloud", "unauthorized", true);
    wait_until("the tenth attempt", || proxy.count_connections() >= 10);

    // Each delay is at least three quarters of 10 ms, doubled for every earlier failure.
    let delay_count = u32::try_from(proxy.count_connections()).unwrap() - 1;
    let min_duration = Duration::from_micros(7_500) * (2u32.saturating_pow(delay_count) - 1);
    assert!(start_time.elapsed() >= min_duration, "{delay_count} delays");
}

#[test]
fn a_changed_password_file_is_tried_at_once_by_inputs_and_outputs() {
    let broker = SecureBroker::start();
    let config = format!(
        "[connections.hub]\n{}\
         [inputs.commands]\ntype = 'mqtt'\nconnection = 'hub'\ntopics = ['commands']\n{LONG_DELAY}\n\
         [outputs.cloud]\ntype = 'mqtt'\nconnection = 'hub'\n{LONG_DELAY}\n",
        SecureBroker::format_connection(broker.broker.port)
    );
    let mut gateway = broker.prepare_gateway(&config, "wrong");
    gateway.launch();
    gateway.wait_for_alarm("inputs.commands", "unauthorized", true);
    gateway.wait_for_alarm("outputs.cloud", "unauthorized", true);
    fs::write(gateway.directory().join("password"), "right").unwrap();
    gateway.wait_until_connected();
}

#[test]
fn a_changed_certificate_is_tried_at_once() {
    let broker = SecureBroker::start();
    let mut gateway = broker.prepare_output("right");
    let other_directory = tempfile::tempdir().unwrap();
    issue_certificates(other_directory.path());
    install_certificates(other_directory.path(), &gateway);
    gateway.launch();
    gateway.wait_for_error("/outputs/cloud", "TLS");
    install_certificates(broker.directory.path(), &gateway);
    gateway.wait_until_connected();
}

#[test]
fn a_reload_retries_a_failed_login_at_once() {
    let mut broker = SecureBroker::start();
    let mut gateway = broker.prepare_output("new");
    gateway.launch();
    gateway.wait_for_alarm("outputs.cloud", "unauthorized", true);
    broker.broker.stop();
    set_password(broker.directory.path(), "new");
    broker.broker.launch();
    assert_eq!(
        gateway.call_api("POST", "/api/v1/config/reload", "").status,
        200
    );
    gateway.wait_until_connected();
}

#[test]
fn a_sighup_with_unchanged_text_and_no_secret_files_retries_failed_logins_at_once() {
    let directory = tempfile::tempdir().unwrap();
    set_password(directory.path(), "old");
    let path = directory.path().display();
    let mut broker = Mosquitto::start_with_config(&format!("password_file {path}/passwords"));
    let connection = format!(
        "type = 'mqtt'\nurl = '{}'\nusername = 'box'\npassword = 'new'\n{LONG_DELAY}\n",
        broker.url()
    );
    let gateway = Gateway::start(&format!(
        "[inputs.commands]\ntopics = ['commands']\n{connection}[outputs.cloud]\n{connection}"
    ));
    gateway.wait_for_alarm("inputs.commands", "unauthorized", true);
    gateway.wait_for_alarm("outputs.cloud", "unauthorized", true);
    broker.stop();
    set_password(directory.path(), "new");
    broker.launch();
    gateway.process().send_signal(Signal::HUP);
    gateway.wait_until_connected();
}

#[test]
fn a_reload_with_unchanged_text_retries_the_ota_login_at_once() {
    let server = NatsServer::start_with_config("authorization { token: right }");
    let proxy = Proxy::start(server.port);
    let ota_broker = OtaBroker::Nats(server);
    let mut ota_client = OtaClient::new(&ota_broker);
    ota_client.url = format!("nats://127.0.0.1:{}", proxy.port);
    let gateway =
        Gateway::start(&(ota_client.format_local_config("box", "1m") + "token = 'wrong'"));

    // Without the reloads, the delays before the tenth attempt add up to more than ten minutes.
    wait_until("the tenth attempt", || {
        assert_eq!(
            gateway.call_api("POST", "/api/v1/config/reload", "").status,
            200
        );
        proxy.count_connections() >= 10
    });
}

#[test]
fn setting_the_clock_retries_a_failed_handshake_at_once() {
    let broker = SecureBroker::start();
    let mut gateway = broker.prepare_output("right");
    // The test certificates are valid from 1975.
    gateway.enable_fake_clock("@1971-01-01 00:00:00");
    gateway.launch();
    gateway.wait_for_alarm("outputs.cloud", "clock_fault", true);
    gateway.set_clock("+0");
    gateway.wait_until_connected();
}

#[test]
fn the_ota_connection_tries_a_changed_token_file_at_once() {
    let server = NatsServer::start_with_config("authorization { token: right }");
    let proxy = Proxy::start(server.port);
    let ota_broker = OtaBroker::Nats(server);
    let mut ota_client = OtaClient::new(&ota_broker);
    ota_client.url = format!("nats://127.0.0.1:{}", proxy.port);
    let mut gateway =
        Gateway::prepare(&(ota_client.format_local_config("box", "1m") + "token.file = 'token'"));
    fs::write(gateway.directory().join("token"), "wrong").unwrap();
    gateway.launch();

    // The delay after the fourth attempt is at least 12 s.
    wait_until("the fourth attempt", || proxy.count_connections() >= 4);
    let change_time = Instant::now();
    fs::write(gateway.directory().join("token"), "right").unwrap();
    gateway.wait_for_ota_connection();
    assert!(change_time.elapsed() < Duration::from_secs(10));
}
