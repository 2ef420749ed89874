//! Fault isolation between connectors. No real connector panics or hangs on demand, so these tests
//! run the library with an additional connector type that does.

mod logging;
mod logins;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

use schemars::JsonSchema;
use serde::Deserialize;
use tagferry::config::Loader;
use tagferry::connector::{
    AcceptedMessages, Backpressure, BuildContext, ConnectorError, ConnectorFactory, ConnectorType,
    GatewayContext, Input, InputCapabilities, InputContext, NoConnection, PageSettings, RunFuture,
    Settings,
};
use tagferry::connectors::mqtt;
use tagferry::model::Event;
use tagferry::model::topic::TopicSyntax;
use tagferry::runtime::{self, Gateway};

use crate::support::{Mosquitto, MqttClient, generate_payloads, reserve_port, wait_until};

const FAILING_RUN_COUNT: u32 = 2;
const CONNECTOR_TYPES: &[ConnectorType] = &[
    mqtt::CLIENT_TYPE,
    mqtt::LISTENER_TYPE,
    ConnectorType {
        name: "faulty",
        title: "Faulty",
        input: Some(ConnectorFactory::from_settings::<FaultyInput>()),
        output: None,
        server: None,
        ota: None,
        page: PageSettings::DEFAULT,
    },
];

/// Fails in its first runs, and then sends a `recovered` event.
#[derive(Deserialize, JsonSchema)]
struct FaultyInput {
    fault: String,
    #[serde(skip)]
    run_count: AtomicU32,
}

impl Settings<dyn Input> for FaultyInput {
    type Connection = NoConnection;

    fn build(self, _: NoConnection, _: &mut BuildContext<'_, '_>) -> Option<Arc<dyn Input>> {
        Some(Arc::new(self))
    }
}

impl Input for FaultyInput {
    fn capabilities(&self) -> InputCapabilities {
        InputCapabilities {
            ingress: "faulty",
            topic_syntax: TopicSyntax::Mqtt,
            accepts: AcceptedMessages::Replies,
            has_reply_addresses: false,
            endpoints: Vec::new(),
            filters: Vec::new(),
            base_memory_bytes: 0,
            message_copies: 0,
        }
    }

    fn run(&self, context: InputContext) -> RunFuture<'_> {
        Box::pin(async move {
            context.reporter.set_connected();
            if self.run_count.fetch_add(1, SeqCst) < FAILING_RUN_COUNT {
                match self.fault.as_str() {
                    "error" => return Err(ConnectorError::unreachable("on purpose")),
                    "panic" => panic!("on purpose"),
                    "wait" => std::future::pending().await,
                    _ => loop {
                        thread::park();
                    },
                }
            }
            context
                .sink
                .send(
                    vec![Event::new("recovered", "")],
                    Backpressure::WaitForMemory,
                )
                .await;
            context
                .reporter
                .wait_with_heartbeat(context.stop.cancelled())
                .await;
            Ok(())
        })
    }

    fn test_connection<'a>(&'a self, _: &'a GatewayContext) -> RunFuture<'a> {
        Box::pin(async { Ok(()) })
    }
}

fn assert_isolated_restart(fault: &str) {
    let (broker, port, directory) = (
        Mosquitto::start(),
        reserve_port(),
        tempfile::tempdir().unwrap(),
    );
    let (data, recovered) = (broker.subscribe("data"), broker.subscribe("recovered"));
    let config = format!(
        r#"
        gateway.hang_timeout = "3s"
        inputs.faulty = {{ type = "faulty", fault = "{fault}", reconnect_delay = "200ms" }}
        inputs.local = {{ type = "mqtt-listener", listen = "127.0.0.1:{port}" }}
        outputs.cloud = {{ type = "mqtt", url = "{}" }}
        routes.all = {{ from = ["faulty", "local"], to = ["cloud"] }}
        "#,
        broker.url()
    );
    let loader =
        Loader::new(&directory.path().join("tagferry.toml")).with_connector_types(CONNECTOR_TYPES);
    let validated_config = loader.load(&config).unwrap();
    let (started, handle) = mpsc::sync_channel(1);
    let (stop, stopping) = tokio::sync::oneshot::channel::<()>();
    let system = thread::spawn(move || {
        runtime::block_on(async {
            let gateway = Gateway::start(validated_config).unwrap();
            started.send(gateway.clone()).unwrap();
            let _ = stopping.await;
            gateway.shutdown().await;
        });
    });
    let gateway = handle.recv().unwrap();

    wait_until("the listener", || {
        gateway.get_status().inputs["local"].connector.connected
    });
    let (mut client, mut sent_count) = (MqttClient::connect(port), 0);
    wait_until("the faulty input to recover", || {
        assert_eq!(
            client.publish_all("data", generate_payloads(sent_count..sent_count + 1)),
            1
        );
        sent_count += 1;
        data.wait_for_count(sent_count as usize);
        !recovered.to_vec().is_empty()
    });

    let status = gateway.get_status();
    assert_eq!(
        status.inputs["faulty"].connector.restarts,
        u64::from(FAILING_RUN_COUNT)
    );
    assert_eq!(status.inputs["local"].connector.restarts, 0);
    assert_eq!(status.outputs["cloud"].connector.restarts, 0);
    drop(stop);
    system.join().unwrap();
}

#[test]
fn a_connector_that_returns_an_error_is_restarted_in_isolation() {
    assert_isolated_restart("error");
}

#[test]
fn a_connector_that_panics_is_restarted_in_isolation() {
    assert_isolated_restart("panic");
}

#[test]
fn a_connector_without_heartbeats_is_restarted_in_isolation() {
    assert_isolated_restart("wait");
}

#[test]
fn a_connector_that_blocks_its_thread_is_restarted_in_isolation() {
    assert_isolated_restart("block");
}
