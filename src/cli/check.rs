//! `tagferry check`.

use std::io::{self, Write};

use clap::Args;
use serde_json::json;

use super::ConfigFile;
use super::variables::VariableArgs;
use crate::config::{Diagnostic, InvalidUtf8Error, Report, ValidatedConfig};
use crate::control::{LoadError, StartupConfig};
use crate::model::{ConfigPath, Severity};

#[derive(Args)]
pub(super) struct CheckArgs {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    variables: VariableArgs,
    /// Print the errors and warnings as JSON, on standard output.
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &CheckArgs) -> anyhow::Result<()> {
    let file_name = arguments.file.config.display().to_string();
    let result = load_config(arguments);
    if arguments.json {
        return print_json(file_name, result);
    }
    let config = result?;
    for warning in &config.warnings.0 {
        eprintln!("{warning}");
    }
    let count = |number: usize, noun: &str| {
        format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
    };
    let servers = match config.servers.len() {
        0 => String::new(),
        server_count => format!(", {}", count(server_count, "server")),
    };
    println!(
        "{file_name} is valid: {}, {}, {}{servers}",
        count(config.inputs.len(), "input"),
        count(config.routes.len(), "route"),
        count(config.outputs.len(), "output"),
    );
    Ok(())
}

fn load_config(arguments: &CheckArgs) -> anyhow::Result<ValidatedConfig> {
    let path = arguments.file.resolve_path()?;
    let loader = arguments.variables.create_loader(path);
    Ok(StartupConfig::load_with(path, loader)?.1)
}

fn print_json(file_name: String, result: anyhow::Result<ValidatedConfig>) -> anyhow::Result<()> {
    let is_valid = result.is_ok();
    let diagnostics = match result {
        Ok(config) => config.warnings,
        Err(error) => match error.downcast_ref() {
            Some(LoadError::Invalid(report)) => report.clone(),
            load_error => {
                let (line, column) = load_error.and_then(locate_invalid_utf8).unwrap_or((1, 1));
                Report(vec![Diagnostic {
                    file: file_name.clone(),
                    line,
                    column,
                    key: ConfigPath::default(),
                    severity: Severity::Error,
                    message: error.to_string(),
                }])
            }
        },
    };
    let document = json!({ "valid": is_valid, "diagnostics": diagnostics });
    let write_result = writeln!(io::stdout(), "{document:#}");
    // A closed pipe counts as success, and must not hide an invalid config.
    anyhow::ensure!(is_valid, "{file_name} is invalid");
    Ok(write_result?)
}

/// Returns the line and column of the first invalid byte.
fn locate_invalid_utf8(error: &LoadError) -> Option<(usize, usize)> {
    let LoadError::Read(error) = error else {
        return None;
    };
    let error: &InvalidUtf8Error = error.get_ref()?.downcast_ref()?;
    Some((error.line, error.column))
}
