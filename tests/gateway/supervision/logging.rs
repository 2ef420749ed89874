//! The text and JSON log formats.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};
use tagferry::cli::logging::{LogFormat, init_logging};
use tagferry::config::Loader;
use tagferry::runtime;

use super::{CONNECTOR_TYPES, FAILING_RUN_COUNT};
use crate::support::{Gateway, Mosquitto, MqttClient, Process, reserve_port, wait_until};

/// Set in the child process of the panic test.
const CHILD_VARIABLE: &str = "TAGFERRY_TEST_PANIC_CHILD";

#[track_caller]
fn parse_json_log(log: &str) -> Vec<Value> {
    let parse_line = |line| {
        let entry: Value =
            serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        let fields = [
            &entry["timestamp"],
            &entry["level"],
            &entry["fields"]["message"],
        ];
        assert!(fields.iter().all(|field| field.is_string()), "{line}");
        entry
    };
    log.lines().map(parse_line).collect()
}

fn filter_entries<'a>(entries: &'a [Value], message: &str) -> Vec<&'a Value> {
    entries
        .iter()
        .filter(|entry| entry["fields"]["message"] == message)
        .collect()
}

fn create_span(id: &str, connector_type: &str) -> Value {
    json!({ "name": "connector", "id": id, "type": connector_type })
}

fn create_stopped_broker() -> Mosquitto {
    let mut broker = Mosquitto::start();
    // Mosquitto can miss a SIGTERM that arrives before it has served a client.
    drop(broker.connect_client());
    broker.stop();
    broker
}

fn format_config(listener_port: u16, broker: &Mosquitto, output_keys: &str) -> String {
    format!(
        "gateway.max_message = '1KiB'\n\
         inputs.local = {{ type = 'mqtt-listener', listen = '127.0.0.1:{listener_port}' }}\n\
         outputs.cloud = {{ type = 'mqtt', url = '{}', reconnect_delay = '50ms'{output_keys} }}\n\
         routes.all = {{ from = ['local'], to = ['cloud'] }}\n",
        broker.url()
    )
}

#[test]
fn every_json_line_parses_and_connector_events_carry_the_id() {
    let (mut broker, port) = (Mosquitto::start(), reserve_port());
    let mut gateway = Gateway::prepare(&format_config(port, &broker, ""));
    gateway.flags = ["--log", "debug", "--log-format", "json"]
        .map(Into::into)
        .into();
    gateway.launch();
    gateway.wait_until_connected();
    gateway.write_config(&format_config(port, &broker, ", headers = false"));
    assert_eq!(
        gateway.call_api("POST", "/api/v1/config/reload", "").status,
        200
    );
    gateway.wait_until_connected();
    broker.stop();
    gateway.wait_for_alarm("outputs.cloud", "disconnected", true);
    gateway.stop();

    let entries = parse_json_log(&gateway.read_log());
    let output_span = create_span("outputs.cloud", "mqtt");
    let spans = [
        create_span("inputs.local", "mqtt-listener"),
        output_span.clone(),
    ];
    for message in ["starting", "connected", "stopped"] {
        let found = filter_entries(&entries, message);
        assert!(
            found.iter().all(|entry| spans.contains(&entry["span"])),
            "{found:?}"
        );
        for span in &spans {
            assert!(
                found.iter().any(|entry| entry["span"] == *span),
                "no `{message}` in {span}"
            );
        }
    }
    for message in ["not connected", "waiting before the restart"] {
        assert_eq!(filter_entries(&entries, message)[0]["span"], output_span);
    }
    let applied = filter_entries(&entries, "applied a config")[0];
    assert_eq!(applied["span"]["name"], "config_change");
    assert_eq!(applied["fields"]["restarted"], "outputs.cloud");
    assert_eq!(
        filter_entries(&entries, "flushing the store")[0]["span"]["name"],
        "ingest"
    );
}

#[test]
fn backpressure_is_logged_when_it_begins_and_when_it_ends() {
    let (mut broker, port) = (create_stopped_broker(), reserve_port());
    let keys = ", max_reconnect_delay = '50ms', queue.max_size = '1MiB'";
    let mut gateway = Gateway::prepare(&format_config(port, &broker, keys));
    gateway.flags = ["--log", "debug", "--log-format", "json"]
        .map(Into::into)
        .into();
    gateway.launch();
    gateway.wait_for_value("/inputs/local/connected", true);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // Random bytes do not compress.
            let create_payload = |_| Vec::from_iter((0..1000).map(|_| fastrand::u8(..)));
            MqttClient::connect(port).publish_all("data", (0..3000).map(create_payload))
        });
        wait_until("the start of backpressure", || {
            gateway.read_log().contains("backpressure began")
        });
        broker.launch();
    });
    gateway.stop();

    let entries = parse_json_log(&gateway.read_log());
    for message in ["backpressure began", "backpressure ended"] {
        let found = filter_entries(&entries, message);
        let entry = found
            .iter()
            .find(|entry| entry["fields"]["full_queue"] == "cloud");
        assert_eq!(entry.expect(message)["span"]["id"], "inputs.local");
    }
}

#[test]
fn a_fatal_start_error_is_one_json_entry() {
    let gateway =
        Gateway::prepare("outputs.cloud = { type = 'mqtt', urll = 'mqtt://127.0.0.1:1' }");
    let mut command = gateway.build_command(&["run"]);
    let output = command.env("TAGFERRY_LOG_FORMAT", "json").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let entries = parse_json_log(&String::from_utf8(output.stderr).unwrap());
    assert_eq!(entries.len(), 1);
    assert_eq!(entries[0]["level"], "ERROR");
    let error = entries[0]["fields"]["error"].as_str().unwrap();
    assert!(error.contains("did you mean `url`?"), "{error}");
}

/// Logging is global, so the test runs itself in a child process and reads its standard error.
#[test]
fn a_connector_panic_is_a_json_entry_with_the_id_at_the_error_level() {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return run_panicking_input();
    }
    let test_name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", &test_name])
        .env(CHILD_VARIABLE, "1");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let entries = parse_json_log(&String::from_utf8(output.stderr).unwrap());
    let panics = filter_entries(&entries, "thread panicked");
    assert_eq!(panics.len(), FAILING_RUN_COUNT as usize);
    for entry in panics {
        assert_eq!(entry["span"], create_span("inputs.faulty", "faulty"));
        assert_eq!(entry["fields"]["payload"], "on purpose");
    }
}

fn run_panicking_input() {
    init_logging(tracing::Level::ERROR, LogFormat::Json);
    let directory = tempfile::tempdir().unwrap();
    let config = "inputs.faulty = { type = 'faulty', fault = 'panic', reconnect_delay = '10ms' }";
    let loader =
        Loader::new(&directory.path().join("tagferry.toml")).with_connector_types(CONNECTOR_TYPES);
    let validated_config = loader.load(config).unwrap();
    runtime::block_on(async {
        let gateway = runtime::Gateway::start(validated_config).unwrap();
        let handle = gateway.clone();
        let has_recovered = move || handle.get_status().inputs["faulty"].received > 0;
        let wait = move || wait_until("the input to recover", &has_recovered);
        tokio::task::spawn_blocking(wait).await.unwrap();
        gateway.shutdown().await;
    });
}

#[test]
fn text_lines_name_the_connector_at_the_warn_level_and_escape_line_breaks() {
    let (broker, port) = (create_stopped_broker(), reserve_port());
    let mut gateway = Gateway::prepare(&format_config(port, &broker, ""));
    gateway.flags = ["--log", "warn"].map(Into::into).into();
    gateway.launch();
    gateway.wait_for_value("/inputs/local/connected", true);
    MqttClient::connect(port).publish_all("a\nforged", [vec![b'x'; 2048]]);
    gateway.wait_for_value("/inputs/local/dropped", 1);
    gateway.wait_for_alarm("outputs.cloud", "disconnected", true);
    gateway.stop();

    let log = gateway.read_log();
    assert!(
        log.contains("WARN connector{id=outputs.cloud type=mqtt}: not connected"),
        "{log}"
    );
    let lines: Vec<_> = log.lines().filter(|line| line.contains("forged")).collect();
    assert_eq!(lines.len(), 1, "{log}");
    let prefix = "WARN connector{id=inputs.local type=mqtt-listener}: dropped events";
    assert!(
        lines[0].contains(prefix) && lines[0].contains(r"a\nforged"),
        "{log}"
    );
}

#[test]
fn a_log_on_a_full_disk_causes_no_panic() {
    let broker = Mosquitto::start();
    for format in ["text", "json"] {
        let (port, received) = (reserve_port(), broker.subscribe(format));
        let gateway = Gateway::prepare(&format_config(port, &broker, ""));
        let mut command = gateway.build_command(&["run", "--log", "debug", "--log-format", format]);
        // Every write to `/dev/full` fails with ENOSPC.
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec \"$@\" 2>/dev/full", "sh"]);
        shell.arg(command.get_program()).args(command.get_args());
        let mut process = Process::spawn(&mut shell, &gateway.directory().join("stdout.log"));
        process.wait_for_port(port);
        MqttClient::connect(port).publish(format, "payload");
        received.wait_for_count(1);
        assert_eq!(process.terminate().code(), Some(0));

        fs::write(gateway.config_path(), "invalid").unwrap();
        let full_device = File::options().write(true).open("/dev/full").unwrap();
        assert_eq!(
            command.stderr(full_device).status().unwrap().code(),
            Some(1)
        );
    }
}
