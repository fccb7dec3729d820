//! The `hotbed` command: a node's roles, and the verbs that use one.

mod context;
mod dockerfile;
mod doctor;
mod env;
mod forward;
mod output;
mod serve;
mod settings;
mod verbs;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};

use crate::settings::{Flag, Settings};

/// The exit code of a command whose reader has gone, as a shell reports death by SIGPIPE.
const CLOSED_PIPE: u8 = 128 + 13;

const EXAMPLE: &str = "\
Example, with `sudo hotbed up` running in another terminal:
  eval \"$(sudo hotbed env)\"
  id=$(hotbed start -q)
  hotbed exec \"$id\" -- python3 -c 'print(6 * 7)'
  hotbed rm \"$id\"

The sandbox commands find their node through E2B_API_URL or E2B_DOMAIN, and show it E2B_API_KEY.";

/// Runs untrusted code in microVMs, behind E2B's API.
#[derive(Parser)]
#[command(version, after_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node with every role, on one port (needs root)
    Up {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        listen: Listen,
        #[command(flatten)]
        vmm: Vmm,
        #[command(flatten)]
        local_ca: LocalCa,
        /// Print the lines of `hotbed env` once the node is ready
        #[arg(long)]
        print_env: bool,
    },
    /// Print the export lines that point clients at this host's node
    #[command(after_help = "Example:\n  eval \"$(sudo hotbed env)\"")]
    Env(Place),
    /// Show what this host lacks, and how to fix it
    Doctor {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        listen: Listen,
        #[command(flatten)]
        vmm: Vmm,
    },
    #[command(flatten)]
    Verb(verbs::Verb),
    /// Carry TCP connections from local ports to a sandbox's
    PortForward(forward::PortForward),
    /// Build the guest kernel and the base image, without serving
    Prepare(Place),
    /// Run only the edge, which takes clients' traffic
    Edge {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        listen: Listen,
        #[command(flatten)]
        local_ca: LocalCa,
        /// Take the port from the edge that serves it, which then finishes its requests and exits
        #[arg(long)]
        take_over: bool,
    },
    /// Run only the pool manager, which serves the API and keeps the catalog
    PoolManager {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        listen: Listen,
    },
    /// Run only the runner, which owns this host's VMs
    Runner {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        listen: Listen,
        #[command(flatten)]
        vmm: Vmm,
    },
    /// Move a stopped node's catalog into the empty PostgreSQL database of pool_manager.database_url
    MoveCatalog(Place),
    /// Serve a node's disks and memory. The runner starts it.
    #[command(hide = true)]
    Store {
        #[arg(long)]
        data_dir: PathBuf,
    },
}

/// The flags of every command that reads the settings.
#[derive(Args)]
struct Place {
    /// The settings file [default: $HOTBED_CONFIG, else /etc/hotbed/hotbed.toml if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the node keeps everything [default: /var/lib/hotbed]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
}

impl Place {
    fn settings<const N: usize>(self, others: [Option<Flag>; N]) -> Result<Settings, settings::Error> {
        let data_dir = self.data_dir.map(|value| Flag { name: "--data-dir", key: "data_dir", value });
        Settings::load(self.config, &others.into_iter().chain([data_dir]).flatten().collect::<Vec<_>>())
    }
}

#[derive(Args)]
struct Listen {
    /// The address to serve on [default: 127.0.0.1:8080; :9090 for a pool manager, :9091 for a runner]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<String>,
}

impl Listen {
    fn sets(self, key: &'static str) -> Option<Flag> {
        self.listen.map(|value| Flag { name: "--listen", key, value })
    }
}

#[derive(Args)]
struct Vmm {
    /// What runs the guests: auto, firecracker or qemu [default: auto]
    #[arg(long)]
    vmm: Option<String>,
}

impl Vmm {
    fn flag(self) -> Option<Flag> {
        self.vmm.map(|value| Flag { name: "--vmm", key: "runner.vmm", value })
    }
}

#[derive(Args)]
struct LocalCa {
    /// Serve TLS with a certificate from a CA of the node's own; `hotbed env` says how to trust it
    #[arg(long)]
    local_ca: bool,
}

impl LocalCa {
    fn flag(self) -> Option<Flag> {
        self.local_ca.then(|| Flag { name: "--local-ca", key: "edge.local_ca", value: "true".into() })
    }
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Up { place, listen, vmm, local_ca, print_env } => {
                serve::up(place.settings([listen.sets("edge.listen"), vmm.flag(), local_ca.flag()])?, print_env)
            }
            Self::Env(place) => {
                output::print(&env::exports(&place.settings([])?.data_dir)?)?;
                Ok(ExitCode::SUCCESS)
            }
            Self::Doctor { place, listen, vmm } => {
                doctor::run(place.settings([listen.sets("edge.listen"), vmm.flag()])?)
            }
            Self::Verb(verb) => verb.run(),
            Self::PortForward(verb) => verb.run(),
            Self::Prepare(place) => serve::prepare(place.settings([])?),
            Self::Edge { place, listen, local_ca, take_over } => {
                serve::edge(place.settings([listen.sets("edge.listen"), local_ca.flag()])?, take_over)
            }
            Self::PoolManager { place, listen } => {
                serve::pool_manager(place.settings([listen.sets("pool_manager.listen")])?)
            }
            Self::Runner { place, listen, vmm } => {
                serve::runner(place.settings([listen.sets("runner.listen"), vmm.flag()])?)
            }
            Self::MoveCatalog(place) => serve::cluster::move_catalog(place.settings([])?),
            Self::Store { data_dir } => serve::store(data_dir),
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
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Cli::command().debug_assert();
    }
}
