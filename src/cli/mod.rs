//! The command line.

mod api_client;
mod apply;
mod audit;
mod backup;
mod check;
mod clone_detection;
mod demo;
mod file_owner;
pub mod logging;
mod manual;
mod modbus;
#[cfg(feature = "opcua")]
mod opcua;
mod ota;
mod profiles;
mod queue;
mod run;
mod server_map;
mod status;
mod tail;
mod terminal;
mod test;
mod variables;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use self::logging::LogFormat;
use crate::config::{Report, ValidatedConfig};
use crate::control::StartupConfig;
use crate::runtime::block_on;

/// Forwards Modbus, MQTT and NATS events through a power-safe queue to an uplink.
#[derive(Parser)]
#[command(name = "tagferry", version)]
struct Cli {
    /// The log level: error, warn, info, debug or trace.
    #[arg(long, global = true, env = "TAGFERRY_LOG", value_name = "LEVEL")]
    log: Option<tracing::Level>,
    /// The format of the log on standard error.
    #[arg(
        long,
        global = true,
        env = "TAGFERRY_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a demo with a simulated meter and uplink. It needs no other software.
    Demo(demo::Demo),
    /// Run the gateway. SIGHUP reloads the config; SIGTERM drains and exits.
    Run(run::RunArgs),
    /// Check a config, and list every error with its location. Opens no connection.
    Check(check::CheckArgs),
    /// Run sample events through the routes of a config, and compare the results. Opens no connection.
    Test(test::TestArgs),
    /// List the built-in device profiles, or the points of one.
    Profiles(profiles::ProfilesArgs),
    /// Print the register map of a server in the config, as CSV.
    ServerMap(server_map::ServerMapArgs),
    /// Show a running gateway's inputs, routes, outputs, servers and alarms.
    Status(api_client::GatewayArguments),
    /// Print events as they arrive.
    Tail(tail::Tail),
    /// List the recorded writes to points, newest first.
    Audit(audit::AuditArgs),
    /// Change a running gateway's config, restarting only what differs.
    Apply(apply::Apply),
    /// Write the config and every file that it names to one encrypted file.
    Backup(backup::BackupArguments),
    /// Apply a backup to a running or a stopped gateway, which keeps its own `[web]` and `data_dir`.
    Restore(backup::RestoreArguments),
    /// List, export, retry or drop queued events, on a running or a stopped gateway.
    Queue(queue::Queue),
    /// Print a single-use login link for the page.
    Login(api_client::GatewayArguments),
    /// Commission Modbus devices: read registers, scan a bus, import a register map.
    #[command(subcommand)]
    Modbus(modbus::Command),
    /// Commission OPC UA servers: list endpoints and certificates, browse nodes.
    #[cfg(feature = "opcua")]
    #[command(subcommand)]
    Opcua(opcua::Command),
    /// Sign configs, and push them to gateways through a broker.
    #[command(subcommand)]
    Ota(Box<ota::Command>),
    /// Print the man page.
    #[command(hide = true)]
    Man,
    /// Print the completions for a shell.
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct ConfigFile {
    /// The config file.
    #[arg(short, long, global = true, env = "TAGFERRY_CONFIG", value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
}

const DEFAULT_CONFIG: &str = "/etc/tagferry/tagferry.toml";

impl ConfigFile {
    fn resolve_path(&self) -> anyhow::Result<&Path> {
        anyhow::ensure!(
            self.config != Path::new(DEFAULT_CONFIG) || self.config.try_exists().unwrap_or(true),
            "there is no {DEFAULT_CONFIG}; name a config with --config or TAGFERRY_CONFIG"
        );
        Ok(&self.config)
    }

    fn load(&self) -> anyhow::Result<ValidatedConfig> {
        Ok(StartupConfig::load(self.resolve_path()?)?.1)
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let default_level = match cli.command {
        Command::Run(_) => tracing::Level::INFO,
        _ => tracing::Level::ERROR,
    };
    logging::init_logging(cli.log.unwrap_or(default_level), cli.log_format);
    let outcome = match cli.command {
        Command::Demo(demo) => demo::run(demo),
        Command::Ota(command) => ota::run(*command),
        Command::Modbus(command) => modbus::run(command),
        #[cfg(feature = "opcua")]
        Command::Opcua(command) => opcua::run(command),
        Command::Run(service) => run::run(&service),
        Command::Check(arguments) => check::run(&arguments),
        Command::Test(arguments) => test::run(&arguments),
        Command::Profiles(arguments) => profiles::run(&arguments),
        Command::ServerMap(arguments) => server_map::run(&arguments),
        Command::Status(target) => block_on(status::run(&target)),
        Command::Tail(tail) => block_on(tail::run(&tail)),
        Command::Audit(arguments) => block_on(audit::run(&arguments)),
        Command::Apply(apply) => block_on(apply::run(&apply)),
        Command::Backup(arguments) => backup::create_backup(&arguments),
        Command::Restore(arguments) => block_on(backup::restore_backup(&arguments)),
        Command::Queue(queue) => block_on(queue::run(&queue)),
        Command::Login(target) => block_on(status::print_login_link(&target)),
        Command::Man => manual::print_man_page(),
        Command::Completions { shell } => manual::print_completions(shell),
    };
    outcome.map_or_else(
        |error| report_error(&error, cli.log_format),
        |()| ExitCode::SUCCESS,
    )
}

fn report_error(error: &anyhow::Error, log_format: LogFormat) -> ExitCode {
    // As in `tagferry tail | head`.
    if error
        .downcast_ref()
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let message = format!("{error:#}");
    // A config's diagnostics have their severity after their location, whichever error wraps them.
    let has_severity = message.contains(": error: ");
    // Unlike `eprintln!`, `writeln!` does not panic if the disk is full.
    let _ = match (log_format, error.downcast_ref::<Report>()) {
        (LogFormat::Json, _) => {
            tracing::error!(error = message, "fatal error");
            Ok(())
        }
        (LogFormat::Text, Some(report)) => writeln!(io::stderr(), "{report}"),
        (LogFormat::Text, None) if has_severity => writeln!(io::stderr(), "{message}"),
        (LogFormat::Text, None) => writeln!(io::stderr(), "error: {message}"),
    };
    ExitCode::FAILURE
}
