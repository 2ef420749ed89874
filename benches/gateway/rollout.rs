//! Duration of an OTA rollout to 20 gateways in waves.

use std::time::Instant;

use crate::report::Report;
use crate::support::{Gateway, Mosquitto, OtaBroker, OtaClient, reserve_port};

const GATEWAY_COUNT: u32 = 20;

pub(crate) fn measure_rollout(report: &mut Report) {
    for (name, hub) in [
        ("NATS", OtaBroker::start_nats()),
        ("MQTT", OtaBroker::start_mqtt()),
    ] {
        let (ota_client, uplink) = (OtaClient::new(&hub), Mosquitto::start());
        let format_output =
            |port| format!("[outputs.cloud]\ntype = 'mqtt'\nurl = 'mqtt://127.0.0.1:{port}'\n");
        let start_gateway = |index| {
            Gateway::start_connected(
                &(ota_client.format_local_config(&format!("box-{index}"), "4s")
                    + &format_output(uplink.port)),
            )
        };
        let gateways: Vec<_> = (0..GATEWAY_COUNT).map(start_gateway).collect();
        gateways.iter().for_each(Gateway::wait_for_ota_connection);

        let workload = format!("Rollout to 20 gateways over {name}, 4 s trial");
        for (metric, config, expects_success) in [
            (
                "three waves, s",
                format_output(uplink.port) + "keep_alive = '45s'",
                true,
            ),
            (
                "a bad push stopped at the first, s",
                format_output(reserve_port()),
                false,
            ),
        ] {
            let start = Instant::now();
            assert_eq!(
                ota_client
                    .push_config(&config, &["--group", "pumps"])
                    .is_ok(),
                expects_success
            );
            report.record_metric(&workload, metric, start.elapsed().as_secs_f64());
        }
    }
}
