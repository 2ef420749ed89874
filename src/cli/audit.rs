//! `tagferry audit`.

use clap::Args;
use serde_json::{Value, json};
use url::form_urlencoded;

use super::api_client::GatewayArguments;
use super::terminal::format_table;
use crate::connectors::http::client::Method;

#[derive(Args)]
pub(super) struct AuditArgs {
    /// Only the writes to this point, as input/device/point. A level may be +.
    point: Option<String>,
    /// Show at most this many records.
    #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Only records with a lower number.
    #[arg(long, value_name = "SEQ")]
    before: Option<u64>,
    #[command(flatten)]
    target: GatewayArguments,
}

pub(crate) async fn run(arguments: &AuditArgs) -> anyhow::Result<()> {
    let mut client = arguments.target.connect().await?;
    let (mut items, mut next) = (Vec::new(), arguments.before);
    let max_count = arguments.count as usize;
    while items.len() < max_count {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("limit", &(max_count - items.len()).to_string())
            .extend_pairs(arguments.point.iter().map(|point| ("point", point)))
            .extend_pairs(next.map(|seq| ("before", seq.to_string())))
            .finish();
        let path = format!("/audit?{query}");
        let page = client.call(Method::GET, &path, "").await?;
        items.extend(page["items"].as_array().into_iter().flatten().cloned());
        next = page["next"].as_u64();
        if next.is_none() {
            break;
        }
    }
    let response = json!({ "items": items, "next": next });
    arguments.target.print_response(&response, || {
        let header = [
            "SEQ",
            "TIME",
            "ORIGIN",
            "POINT",
            "OLD",
            "REQUESTED",
            "WRITTEN",
            "RESULT",
        ];
        let table = format_table(header, items.iter().map(format_row));
        Ok(match next {
            _ if items.is_empty() => "no writes are recorded".to_owned(),
            Some(seq) => format!("{table}for older records, add --before {seq}"),
            None => table,
        })
    })
}

fn format_row(record: &Value) -> [String; 8] {
    let get_text = |key: &str| record[key].as_str().unwrap_or("-").to_owned();
    let format_value = |key: &str| match &record[key] {
        Value::Null => "-".to_owned(),
        value => value.to_string(),
    };
    let origin = ["user", "client_id", "address", "topic"]
        .into_iter()
        .filter_map(|key| Some(format!(" {key}={}", record["origin"][key].as_str()?)));
    let source = record["origin"]["source"].as_str().unwrap_or("-");
    let clock_note = record.get("time_unsure").map_or("", |_| " (clock unset)");
    let error = record["error"].as_str().map(|error| format!(": {error}"));
    let omitted = record.get("omitted");
    let omitted = omitted.map(|count| format!(" ({count} more were not recorded)"));
    [
        format_value("seq"),
        get_text("time") + clock_note,
        source.to_owned() + &origin.collect::<String>(),
        get_text("point"),
        format_value("old"),
        format_value("requested"),
        format_value("written"),
        get_text("result") + &error.unwrap_or_default() + &omitted.unwrap_or_default(),
    ]
}
