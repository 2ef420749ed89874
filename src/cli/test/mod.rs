//! `tagferry test`: runs sample events through a config's routes, without I/O.

mod case;
mod derived;
mod expectation;
mod settings;

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use self::case::{TestCase, load_tests};
use self::expectation::compare_effects;
use super::ConfigFile;
use super::terminal::escape_control_characters;
use super::variables::VariableArgs;
use crate::config::{ValidatedConfig, read_text};
use crate::control::validate_config;
use crate::simulator::{Simulator, TooManyWindowsError};

#[derive(Args)]
pub(super) struct TestArgs {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    variables: VariableArgs,
    /// TOML files of `[[tests]]`, each with an event and the messages that it must produce.
    #[arg(value_name = "TESTS", required = true)]
    test_files: Vec<PathBuf>,
}

pub(super) fn run(arguments: &TestArgs) -> anyhow::Result<()> {
    let config_path = arguments.file.resolve_path()?;
    let loader = arguments.variables.create_loader(config_path);
    let config = validate_config(&loader, &read_text(config_path)?)?;
    for warning in &config.warnings.0 {
        eprintln!("{warning}");
    }
    let (mut passed_count, mut failed_count) = (0, 0);
    for path in &arguments.test_files {
        for test in load_tests(path, &config)? {
            let diff = run_test(&config, &test).unwrap_or_else(|error| error.to_string());
            if diff.is_empty() {
                passed_count += 1;
                print_line(&format!("ok      {}", test.name));
            } else {
                failed_count += 1;
                let TestCase { name, line, .. } = &test;
                print_line(&format!("FAILED  {name} ({}:{line})", path.display()));
                diff.lines()
                    .for_each(|line| print_line(&format!("    {line}")));
            }
            for warning in &test.warnings {
                print_line(&format!("    warning: {warning}"));
            }
        }
    }
    print_line(&format!("{passed_count} passed, {failed_count} failed"));
    anyhow::ensure!(
        failed_count == 0,
        "{failed_count} of {} tests failed",
        passed_count + failed_count
    );
    Ok(())
}

/// Returns the diff, which is empty if the test passes.
fn run_test(config: &ValidatedConfig, test: &TestCase) -> Result<String, TooManyWindowsError> {
    let mut simulator = Simulator::new(config);
    for sample in &test.events {
        simulator.advance_clock(sample.timestamp.wall_ms)?;
        simulator.add_event(sample.clone());
    }
    match test.end_ms {
        Some(end_ms) => simulator.finish_at(end_ms)?,
        None => simulator.close_open_windows(),
    }
    let routed_events = simulator.take_routed_events();
    let effects = routed_events.iter().flat_map(|routed| &routed.effects);
    Ok(compare_effects(&test.expected, effects))
}

/// Ignores a closed pipe, since the exit code must still depend on every test.
fn print_line(text: &str) {
    let _ = writeln!(io::stdout(), "{}", escape_control_characters(text));
}
