//! The `hotbed` command: a node's roles, and the verbs that use one.

mod auth;
mod context;
mod dockerfile;
#[cfg(feature = "server")]
mod doctor;
#[cfg(feature = "server")]
mod env;
mod forward;
#[cfg(feature = "server")]
mod host;
mod manual;
mod output;
#[cfg(feature = "server")]
mod serve;
#[cfg(feature = "server")]
mod settings;
mod text_file;
mod verbs;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

/// The exit code of a command whose reader has gone, as a shell reports death by SIGPIPE.
const CLOSED_PIPE: u8 = 128 + 13;

const EXAMPLE: &str = "\
Example, with `sudo hotbed up` running in another terminal:
  eval \"$(sudo hotbed env)\"
  id=$(hotbed start -q)
  hotbed exec \"$id\" -- python3 -c 'print(6 * 7)'
  hotbed rm \"$id\"

The sandbox commands find their node through E2B_API_URL or E2B_DOMAIN, and show it E2B_API_KEY.
Without those, they use what `hotbed auth login` has kept.";

/// Runs untrusted code in microVMs, behind E2B's API.
#[derive(Parser)]
#[command(version, after_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Host(host::HostCommand),
    #[command(flatten)]
    Verb(verbs::Verb),
    /// Carry TCP connections from local ports to a sandbox's
    PortForward(forward::PortForward),
    /// Keep the address and the key of a cluster, for the commands that use one
    Auth(auth::Auth),
    /// Print the script that completes this command in a shell
    Completions(manual::Completions),
    /// Print the manual page, or write one for each command
    Man(manual::Man),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            #[cfg(feature = "server")]
            Self::Host(command) => command.run(),
            Self::Verb(verb) => verb.run(),
            Self::PortForward(verb) => verb.run(),
            Self::Auth(command) => command.run(),
            Self::Completions(command) => command.run(Cli::command()),
            Self::Man(command) => command.run(Cli::command()),
        }
    }
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let failure = match &command {
        Command::Verb(verb) => verb.failure(),
        _ => ExitCode::FAILURE,
    };
    command.run().unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(output::is_closed_pipe) {
            return CLOSED_PIPE.into();
        }
        output::report(&error);
        failure
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Cli::command().debug_assert();
    }
}
