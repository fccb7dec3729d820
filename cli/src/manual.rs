//! `hotbed completions` and `hotbed man`, which are made from the commands' own definitions.

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::{Args, Command};
use clap_complete::Shell;

use crate::output;

#[derive(Args)]
#[command(after_help = "Example:\n  source <(hotbed completions bash)")]
pub(crate) struct Completions {
    /// Which shell
    shell: Shell,
}

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed man | man -l -")]
pub(crate) struct Man {
    /// Write hotbed.1, and a page for each command, into this folder
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

impl Completions {
    pub(crate) fn run(self, mut command: Command) -> anyhow::Result<ExitCode> {
        // The library panics on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "hotbed", &mut script);
        output::print(&String::from_utf8(script)?)?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Man {
    pub(crate) fn run(self, command: Command) -> anyhow::Result<ExitCode> {
        if let Some(folder) = self.into {
            let written = fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(command, &folder));
            written.with_context(|| format!("cannot write the pages into {}", folder.display()))?;
        } else {
            let mut page = Vec::new();
            clap_mangen::Man::new(command).render(&mut page)?;
            output::print(&String::from_utf8(page)?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
