//! `tagferry tail`.

use std::io::{self, Write};

use clap::Args;
use serde_json::Value;
use url::form_urlencoded;

use super::api_client::GatewayArguments;
use super::terminal::escape_control_characters;

#[derive(Args)]
pub(super) struct Tail {
    /// Only this input's events.
    input: Option<String>,
    /// Only subjects that match this filter, with MQTT or NATS wildcards.
    #[arg(short = 'm', long = "match", value_name = "FILTER")]
    subject: Option<String>,
    /// Only events with this text in the subject or payload.
    #[arg(long, value_name = "TEXT")]
    contains: Option<String>,
    /// Only events for which this CEL condition is true, as in a route.
    #[arg(short, long, value_name = "CEL")]
    when: Option<String>,
    /// Stop after this many events.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    target: GatewayArguments,
}

pub(crate) async fn run(tail: &Tail) -> anyhow::Result<()> {
    let filter = [
        ("input", &tail.input),
        ("match", &tail.subject),
        ("contains", &tail.contains),
        ("when", &tail.when),
    ];
    let given = filter
        .iter()
        .filter_map(|(name, value)| Some((name, value.as_ref()?)));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given)
        .finish();
    let mut remaining_count = tail.count.unwrap_or(u64::MAX);
    let print = |line: &[u8]| {
        let event: Value = serde_json::from_slice(line)?;
        if let Some(skipped) = event.get("skipped") {
            eprintln!("({skipped} events came too fast to be shown)");
            return Ok(true);
        }
        let text = if tail.target.json {
            event.to_string()
        } else {
            format_event(&event)
        };
        writeln!(io::stdout(), "{text}")?;
        remaining_count -= 1;
        Ok(remaining_count > 0)
    };
    tail.target
        .connect()
        .await?
        .read_lines(&format!("/tail?{query}"), print)
        .await
}

fn format_event(event: &Value) -> String {
    let [time, input, subject, payload] =
        ["time", "input", "subject", "payload"].map(|key| event[key].as_str().unwrap_or(""));
    let encoding = if event["encoding"] == "base64" {
        "base64:"
    } else {
        ""
    };
    let truncation_note = if event["truncated"] == true {
        format!("... ({} bytes)", event["size"])
    } else {
        String::new()
    };
    escape_control_characters(&format!(
        "{time} {input} {subject} {encoding}{payload}{truncation_note}"
    ))
}
