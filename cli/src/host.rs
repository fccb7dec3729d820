//! The commands that run on a node's own host.

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, Subcommand};

use crate::{
    doctor, env, output, serve,
    settings::{self, Flag, Settings},
};

#[derive(Subcommand)]
pub(crate) enum HostCommand {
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
        /// Only move all that this stopped node has to others, and exit. What is left after that time is paused
        #[arg(long, value_name = "SECONDS")]
        drain: Option<u32>,
    },
    /// Move a stopped node's catalog into the empty PostgreSQL database of pool_manager.database_url
    MoveCatalog(Place),
    /// Serve a node's disks and memory. The runner starts it.
    #[command(hide = true)]
    Store {
        #[arg(long)]
        data_dir: PathBuf,
    },
    /// Carry guests' outbound traffic. The runner starts it.
    #[command(hide = true)]
    Egress {
        #[arg(long)]
        socket: PathBuf,
    },
}

/// The flags of every command that reads the settings.
#[derive(Args)]
pub(crate) struct Place {
    /// The settings file [default: $HOTBED_CONFIG, else /etc/hotbed/hotbed.toml if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the node keeps everything [default: /var/lib/hotbed]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
}

impl Place {
    fn settings(self, others: impl IntoIterator<Item = Option<Flag>>) -> Result<Settings, settings::Error> {
        let data_dir = self.data_dir.map(|value| Flag { name: "--data-dir", key: "data_dir", value });
        Settings::load(self.config, &others.into_iter().chain([data_dir]).flatten().collect::<Vec<_>>())
    }
}

#[derive(Args)]
pub(crate) struct Listen {
    /// The address to serve on [default: 127.0.0.1:8080; :9090 for a pool manager, :9091 for a runner]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<String>,
    /// The address for /metrics, /live and /ready [default: none]
    #[arg(long, value_name = "IP:PORT")]
    metrics_listen: Option<String>,
}

impl Listen {
    fn sets(self, key: &'static str) -> [Option<Flag>; 2] {
        let metrics = |value| Flag { name: "--metrics-listen", key: "telemetry.metrics_listen", value };
        [self.listen.map(|value| Flag { name: "--listen", key, value }), self.metrics_listen.map(metrics)]
    }
}

#[derive(Args)]
pub(crate) struct Vmm {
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
pub(crate) struct LocalCa {
    /// Serve TLS with a certificate from a CA of the node's own; `hotbed env` says how to trust it
    #[arg(long)]
    local_ca: bool,
}

impl LocalCa {
    fn flag(self) -> Option<Flag> {
        self.local_ca.then(|| Flag { name: "--local-ca", key: "edge.local_ca", value: "true".into() })
    }
}

impl HostCommand {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Up { place, listen, vmm, local_ca, print_env } => serve::up(
                place.settings(listen.sets("edge.listen").into_iter().chain([vmm.flag(), local_ca.flag()]))?,
                print_env,
            ),
            Self::Env(place) => {
                output::print(&env::exports(&place.settings([])?.data_dir)?)?;
                Ok(ExitCode::SUCCESS)
            }
            Self::Doctor { place, listen, vmm } => {
                doctor::run(place.settings(listen.sets("edge.listen").into_iter().chain([vmm.flag()]))?)
            }
            Self::Prepare(place) => serve::prepare(place.settings([])?),
            Self::Edge { place, listen, local_ca, take_over } => {
                serve::edge(place.settings(listen.sets("edge.listen").into_iter().chain([local_ca.flag()]))?, take_over)
            }
            Self::PoolManager { place, listen } => {
                serve::pool_manager(place.settings(listen.sets("pool_manager.listen"))?)
            }
            Self::Runner { place, listen, vmm, drain } => {
                serve::runner(place.settings(listen.sets("runner.listen").into_iter().chain([vmm.flag()]))?, drain)
            }
            Self::MoveCatalog(place) => serve::cluster::move_catalog(place.settings([])?),
            Self::Store { data_dir } => serve::store(data_dir),
            Self::Egress { socket } => serve::egress(socket),
        }
    }
}
