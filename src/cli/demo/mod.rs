//! `tagferry demo`: a gateway with a simulated meter and uplink, in one process.

mod mock_broker;

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Args;
use tokio::net::TcpListener;
use tokio::task::spawn_local;

use super::api_client::ApiClient;
use super::run;
use crate::config::WebSettings;
use crate::connectors::http::client::Method;
use crate::connectors::modbus::simulator;
use crate::model::status::{OutputStatus, Status};
use crate::model::{Address, ConfigDuration};
use crate::runtime;
use crate::runtime::Gateway;
use crate::util::atomic_file;
use mock_broker::MockBroker;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BAR_WIDTH: u64 = 40;

#[derive(Args)]
pub(super) struct Demo {
    /// Send to your own broker or webhook: mqtt://, mqtts://, nats://, tls://, http:// or https://.
    #[arg(long, value_name = "URL")]
    to: Option<Address>,
    /// Stop after this long. Default: at Ctrl-C.
    #[arg(long, value_name = "DURATION")]
    duration: Option<ConfigDuration>,
}

pub(crate) fn run(demo: Demo) -> anyhow::Result<()> {
    // /tmp is often tmpfs, on which a queue is not durable.
    let directory = tempfile::Builder::new()
        .prefix("tagferry-demo-")
        .tempdir_in("/var/tmp")
        .or_else(|_| tempfile::tempdir())?;
    let config = directory.path().join("tagferry.toml");
    runtime::block_on(async {
        let meter = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (uplink, mock_broker) = match &demo.to {
            Some(address) => (address.clone(), None),
            None => {
                let mock_broker = MockBroker::start(find_free_address()?, directory.path())?;
                (mock_broker.url()?, Some(mock_broker))
            }
        };
        atomic_file::write(
            &config,
            build_config_text(meter.local_addr()?, &uplink)?.as_bytes(),
        )?;
        spawn_local(simulator::serve_meter(meter));
        run::serve(&config, None, async |gateway| {
            print_introduction(gateway, &config, &uplink, mock_broker.is_some()).await?;
            print_progress(gateway, mock_broker, demo.duration).await
        })
        .await
    })
}

fn find_free_address() -> std::io::Result<SocketAddr> {
    std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()
}

fn build_config_text(meter: SocketAddr, uplink: &Address) -> anyhow::Result<String> {
    let default_address = WebSettings::default().listen;
    let page = std::net::TcpListener::bind(default_address)
        .map_or_else(|_| find_free_address(), |_| Ok(default_address))?;
    let input = simulator::format_input_config("bus", meter, POLL_INTERVAL);
    let url = toml::Value::from(uplink.url().as_str());
    let destination = match uplink.scheme() {
        Some("mqtt" | "mqtts") => format!("type = \"mqtt\"\nurl = {url}"),
        Some("http" | "https") => format!("type = \"http\"\nurl = {url}"),
        Some("nats" | "tls") => {
            format!(
                "type = \"nats\"\nservers = [{url}]\njetstream = false # so that no stream is needed"
            )
        }
        _ => bail!("start --to with mqtt://, mqtts://, nats://, tls://, http:// or https://"),
    };
    Ok(format!(
        r#"[gateway]
id = "demo"
poll_commit_delay = "100ms"

[web]
listen = "{page}"

{input}
[outputs.uplink]
{destination}
reconnect_delay = "1s"
max_reconnect_delay = "1s"

[routes.readings]
from = ["bus"]
match = "bus/meter"
to = ["uplink"]
"#
    ))
}

async fn print_introduction(
    gateway: &Gateway,
    config: &Path,
    uplink: &Address,
    is_mock_broker: bool,
) -> anyhow::Result<()> {
    let data_dir = &gateway.get_context().data_dir;
    let page_is_up = async {
        loop {
            match ApiClient::connect_local(data_dir).await {
                Ok(client) => return client,
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    let mut client = tokio::time::timeout(Duration::from_secs(30), page_is_up)
        .await
        .context("the page did not start")?;
    let link = client.call(Method::POST, "/login-link", "").await?;
    let destination = if is_mock_broker {
        "a simulated MQTT broker with periodic outages. Watch the backlog grow, and drain with no gap".to_owned()
    } else {
        format!("{uplink}, on the topic bus/meter (the subject bus.meter)")
    };
    let caveat = match cfg!(debug_assertions) {
        true => {
            "This is a debug build, so it takes more memory than the budget that the page shows.\n"
        }
        false => "",
    };
    Ok(writeln!(
        stdout(),
        "A simulated meter is polled over Modbus TCP. Its readings are synced to disk, and sent to\n\
         {destination}.\n\n  Page:   {}\n  Config: {}\n\n{caveat}Ctrl-C stops it and removes its files.\n",
        link["url"].as_str().unwrap_or_default(),
        config.display(),
    )?)
}

async fn print_progress(
    gateway: &Gateway,
    mock_broker: Option<Arc<MockBroker>>,
    duration: Option<ConfigDuration>,
) -> anyhow::Result<()> {
    let started = Instant::now();
    while duration.is_none_or(|duration| started.elapsed() < duration.0) {
        tokio::time::sleep(LINE_INTERVAL).await;
        // Either may have been removed on the page.
        let Status {
            inputs, outputs, ..
        } = gateway.get_status();
        let polled = inputs.get("bus").map_or(0, |bus| bus.received);
        let Some(OutputStatus {
            connector,
            queue,
            delivered,
            ..
        }) = outputs.get("uplink")
        else {
            continue;
        };
        let outcome = match (&mock_broker, &connector.error) {
            (Some(mock_broker), _) => mock_broker.format_result(),
            (None, Some(error)) => error.clone(),
            (None, None) => format!("delivered {delivered:>4}"),
        };
        writeln!(
            stdout(),
            "{:>4}s  uplink {}  polled {polled:>4}  {outcome}  queued {:>3} {}",
            started.elapsed().as_secs(),
            if connector.connected { "up  " } else { "DOWN" },
            queue.queued,
            "█".repeat(queue.queued.min(MAX_BAR_WIDTH) as usize),
        )?;
    }
    Ok(())
}
