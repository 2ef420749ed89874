//! `tagferry man` and `tagferry completions`, which generate files for the packages.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use super::{Cli, DEFAULT_CONFIG};

/// Prints one man page for all commands.
pub(crate) fn print_man_page() -> anyhow::Result<()> {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let (page, mut out) = (Man::new(command.clone()), io::stdout().lock());
    page.render_title(&mut out)?;
    page.render_name_section(&mut out)?;
    page.render_synopsis_section(&mut out)?;
    page.render_options_section(&mut out)?;
    writeln!(out, ".SH COMMANDS")?;
    describe_subcommands(&command, &mut out)?;
    writeln!(out, ".SH FILES\n.TP\n{DEFAULT_CONFIG}\nThe config.")?;
    Ok(())
}

fn describe_subcommands(command: &Command, out: &mut impl Write) -> io::Result<()> {
    for inner in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        if inner.has_subcommands() {
            describe_subcommands(inner, out)?;
            continue;
        }
        let (page, mut text) = (Man::new(inner.clone()), Vec::new());
        page.render_description_section(&mut text)?;
        page.render_options_section(&mut text)?;
        writeln!(out, ".SS {}", inner.get_bin_name().unwrap_or_default())?;
        for line in String::from_utf8_lossy(&text).lines() {
            // A subcommand's headings would end the enclosing section.
            writeln!(
                out,
                "{}",
                if line.starts_with(".SH") { ".PP" } else { line }
            )?;
        }
    }
    Ok(())
}

pub(crate) fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // Buffered, because the generator panics if it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tagferry", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
