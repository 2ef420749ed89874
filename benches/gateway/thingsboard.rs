//! ThingsBoard Gateway, configured for minimum CPU usage: maximum-size block reads, one message per
//! device, SQLite storage, and no statistics, report strategy or verbose logging.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{MessageLog, Mosquitto, Process};

const REQUEST_TOPIC_PREFIX: &str = "v1/devices/me/rpc/request/";
const RESPONSE_TOPIC_PREFIX: &str = "v1/devices/me/rpc/response/";

pub(crate) struct ThingsBoard {
    pub process: Process,
    pub telemetry: MessageLog,
    _uplink: Mosquitto,
    _directory: TempDir,
}

impl ThingsBoard {
    pub(crate) fn start(slave_port: u16, device_count: u32, point_count: u32) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let resolve_path = |name| directory.path().join(name);
        // It subscribes to topics that it publishes on, and the platform would not echo them.
        let acl =
            format!("topic #\nuser peer\ntopic write #\ntopic read {RESPONSE_TOPIC_PREFIX}+\n");
        fs::write(resolve_path("rights"), acl).unwrap();
        let uplink = Mosquitto::start_with_config(&format!(
            "allow_anonymous true\nacl_file {}",
            resolve_path("rights").display()
        ));
        for (name, config) in [
            ("tb_gateway.json", build_gateway_config(uplink.port)),
            (
                "modbus.json",
                build_modbus_config(slave_port, device_count, point_count),
            ),
            (
                "logs.json",
                json!({ "version": 1, "disable_existing_loggers": false }),
            ),
        ] {
            fs::write(resolve_path(name), config.to_string()).unwrap();
        }
        let requests = uplink.subscribe(&format!("{REQUEST_TOPIC_PREFIX}+"));
        let telemetry = uplink.subscribe("v1/gateway/telemetry");

        let root = env!("CARGO_MANIFEST_DIR");
        let mut command = Command::new(format!("{root}/target/peers/thingsboard/bin/python"));
        command.arg(format!("{root}/benches/peers/thingsboard.py"));
        // Environment variables with generic names such as `host` would override its config.
        command.env_clear().current_dir(&directory);
        let process = Process::spawn(&mut command, &resolve_path("thingsboard.log"));

        // It sends no telemetry until the platform responds to `getSessionLimits`.
        let request =
            requests.wait_for_match(|request| request.parse_json()["method"] == "getSessionLimits");
        let limits =
            json!({ "rateLimits": {}, "maxPayloadSize": 1 << 20, "maxInflightMessages": 1000 });
        let response = request
            .topic
            .replace(REQUEST_TOPIC_PREFIX, RESPONSE_TOPIC_PREFIX);
        uplink
            .connect_client()
            .publish(&response, limits.to_string());
        Self {
            process,
            telemetry,
            _uplink: uplink,
            _directory: directory,
        }
    }
}

fn build_gateway_config(uplink_port: u16) -> Value {
    json!({
        "thingsboard": {
            "host": "127.0.0.1",
            "port": uplink_port,
            "security": { "type": "accessToken", "accessToken": "peer" },
            "qos": 1,
            "remoteShell": false,
            "remoteConfiguration": false,
            "syncDevicesSharedAttributesOnConnect": false,
            "statistics": { "enable": false, "enableCustom": false },
            "reportStrategy": { "type": "DISABLED" },
        },
        "storage": { "type": "sqlite", "data_file_path": "./data/" },
        "grpc": { "enabled": false },
        "connectors": [{ "name": "bus", "type": "modbus", "configuration": "modbus.json" }],
    })
}

fn build_modbus_config(slave_port: u16, device_count: u32, point_count: u32) -> Value {
    let build_device = |unit| {
        json!({
            "deviceName": format!("d{unit}"),
            "unitId": unit,
            "type": "tcp",
            "method": "socket",
            "host": "127.0.0.1",
            "port": slave_port,
            "byteOrder": "BIG",
            "wordOrder": "BIG",
            "pollPeriod": 1000,
            "attributes": [],
            "timeseries": [{
                "tag": "p${address}",
                "type": "32float",
                "functionCode": 3,
                "objectsCount": 2,
                "address": format!("0-{}", point_count * 2 - 1),
                "maxRegistersPerRequest": 124,
            }],
        })
    };
    json!({ "logLevel": "ERROR", "master": { "slaves": (1..=device_count).map(build_device).collect::<Vec<_>>() } })
}
