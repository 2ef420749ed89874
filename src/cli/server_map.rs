//! `tagferry server-map`.

use std::io::{self, Write};

use anyhow::bail;
use clap::Args;

use super::ConfigFile;
use crate::model::format_suggestion;

#[derive(Args)]
pub(super) struct ServerMapArgs {
    #[command(flatten)]
    file: ConfigFile,
    /// The name in `[servers.NAME]`. It is optional if the config has one server.
    server: Option<String>,
}

pub(super) fn run(arguments: &ServerMapArgs) -> anyhow::Result<()> {
    let config = arguments.file.load()?;
    let list_names = || config.servers.iter().map(|server| server.name.as_str());
    let server = match (&arguments.server, &config.servers[..]) {
        (_, []) => bail!("the config has no `[servers.NAME]` section"),
        (None, [server]) => server,
        (None, _) => bail!("name a server: {}", Vec::from_iter(list_names()).join(", ")),
        (Some(name), _) => match config.find_server(name) {
            Some(server) => server,
            None => bail!(
                "no server `{name}`; {}",
                format_suggestion(name, list_names())
            ),
        },
    };
    let csv = server.connector.export_map(&config.create_snapshot())?;
    Ok(io::stdout().write_all(&csv)?)
}
