//! The demo's uplink: an MQTT listener that starts and stops periodically, and checks the meter's
//! counter for gaps.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::config::Loader;
use crate::connector::{
    Backpressure, CommitFuture, DirectSender, EventSink, GatewayContext, Input, InputContext,
    SendResult, StatusReporter,
};
use crate::model::{Address, ConnectorId, Event};

const UPTIME: Duration = Duration::from_secs(4);
const DOWNTIME: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub(super) struct MockBroker {
    address: SocketAddr,
    counters: Mutex<DeliveryCounters>,
}

#[derive(Default)]
struct DeliveryCounters {
    highest: u64,
    arrived: u64,
}

impl MockBroker {
    pub(super) fn start(address: SocketAddr, directory: &Path) -> anyhow::Result<Arc<Self>> {
        let config = format!("inputs.uplink = {{ type = 'mqtt-listener', listen = '{address}' }}");
        let listener = Loader::new(directory)
            .load(&config)?
            .inputs
            .remove(0)
            .connector;
        let gateway_context = GatewayContext::new(
            "mock-broker".into(),
            String::new(),
            directory.to_owned(),
            MAX_MESSAGE_BYTES,
        );
        let broker = Arc::new(Self {
            address,
            counters: Mutex::default(),
        });
        tokio::task::spawn_local(
            broker
                .clone()
                .run_with_outages(listener, Arc::new(gateway_context)),
        );
        Ok(broker)
    }

    pub(super) fn url(&self) -> anyhow::Result<Address> {
        format!("mqtt://{}", self.address)
            .parse()
            .map_err(anyhow::Error::msg)
    }

    /// The meter's counter starts at 1, so without a gap it equals the number of readings.
    pub(super) fn format_result(&self) -> String {
        let DeliveryCounters { highest, arrived } = *self.counters.lock();
        match highest - arrived {
            0 => format!("arrived {arrived:>4}, no gap"),
            missing => format!("arrived {arrived:>4}, {missing} MISSING"),
        }
    }

    async fn run_with_outages(
        self: Arc<Self>,
        listener: Arc<dyn Input>,
        gateway_context: Arc<GatewayContext>,
    ) {
        let reporter = StatusReporter::new(ConnectorId::input("uplink"));
        loop {
            let stop = CancellationToken::new();
            let context = InputContext {
                sink: self.clone(),
                direct_receiver: DirectSender::new(reporter.clone(), |_, _| false).open_receiver(),
                reporter: reporter.clone(),
                gateway_context: gateway_context.clone(),
                stop: stop.clone(),
                buffer_bytes: MAX_MESSAGE_BYTES,
            };
            let switch_off = async {
                sleep(UPTIME).await;
                stop.cancel();
            };
            if let (Err(error), ()) = tokio::join!(listener.run(context), switch_off) {
                tracing::error!(error = %error, "the simulated uplink failed");
            }
            sleep(DOWNTIME).await;
        }
    }
}

impl EventSink for MockBroker {
    fn send(&self, events: Vec<Event>, _: Backpressure) -> LocalBoxFuture<'_, SendResult> {
        let mut counters = self.counters.lock();
        for event in events {
            let reading: serde_json::Value =
                serde_json::from_slice(&event.payload).unwrap_or_default();
            if let Some(counter) = reading["values"]["counter"]
                .as_u64()
                .filter(|counter| *counter > counters.highest)
            {
                *counters = DeliveryCounters {
                    highest: counter,
                    arrived: counters.arrived + 1,
                };
            }
        }
        let (sender, commit) = CommitFuture::channel();
        let _ = sender.send(Ok(()));
        let retry = Vec::new();
        Box::pin(async {
            SendResult {
                commit,
                retry_indices: retry,
            }
        })
    }

    fn skip_oversize(&self, _: &str, _: usize) {}
}
