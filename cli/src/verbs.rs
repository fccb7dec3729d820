//! The commands that use a node, through its public API alone.

mod archive;
mod args;
mod build;
mod build_files;
mod build_log;
mod building;
mod capture;
mod checkpoints;
mod command;
mod connect;
mod download;
mod events;
mod exec;
mod following;
mod functions;
mod install;
mod keys;
mod login;
mod machine;
mod network;
mod nodes;
mod pull;
mod report;
mod reserve;
mod sandboxes;
mod signals;
mod snapshots;
mod templates;
mod tenants;
mod transfer;
mod upload;
mod webhooks;

use std::process::ExitCode;

use clap::Subcommand;
use hotbed_client::Client;

/// What `exec` and `connect` exit with when they fail themselves, so that a script can tell that from a command's 1.
const OWN_FAILURE: u8 = 125;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Start a sandbox
    Start(Box<sandboxes::Start>),
    /// Run a command in a sandbox, with this stdin, stdout, stderr and exit code
    Exec(exec::Exec),
    /// Open a shell in a sandbox, in this terminal
    Connect(connect::Connect),
    /// List sandboxes, newest first
    Ls(sandboxes::List),
    /// Copy a file or a folder into a sandbox
    Upload(upload::Upload),
    /// Copy a file or a folder out of a sandbox
    Download(download::Download),
    /// Pause a sandbox, with its processes and memory
    Pause(capture::Pause),
    /// Run a paused sandbox again
    Resume(capture::Resume),
    /// Start copies of a running sandbox, with its files, memory and processes
    Fork(capture::Fork),
    /// Take, list and delete snapshots
    Snapshot(snapshots::Snapshots),
    /// Return a sandbox to one of its snapshots
    Rollback(capture::Rollback),
    /// Show a sandbox's last checkpoint, or say how often to take one
    Checkpoints(checkpoints::Checkpoints),
    /// Start a new sandbox from the last checkpoint of one that was lost
    Recover(checkpoints::Recover),
    /// Set how much longer a sandbox runs
    Timeout(sandboxes::Timeout),
    /// Show a sandbox's network settings, or change what it may reach
    Network(network::Network),
    /// Delete sandboxes, running or paused
    Rm(sandboxes::Remove),
    /// Make a template from an image
    Pull(pull::Pull),
    /// Make a template from a Dockerfile
    Build(build::Build),
    /// List, delete and install templates, and show their builds' logs
    Template(templates::Templates),
    /// Have warm VMs of a template or a function made ahead of a batch
    Reserve(reserve::Reserve),
    /// Deploy, invoke and manage functions
    Fn(Box<functions::Functions>),
    /// Show what has happened to sandboxes and builds, or follow it
    Events(events::Events),
    /// Have events posted to a URL
    Webhook(webhooks::Webhooks),
    /// List, cordon, drain and remove the nodes of a cluster
    Node(nodes::Nodes),
    /// Manage tenants and their quotas
    Tenant(tenants::Tenants),
    /// Make, list and revoke API keys
    Key(keys::Keys),
}

impl Verb {
    /// The exit code that reports an error from [`Self::run`].
    pub(crate) fn failure(&self) -> ExitCode {
        if matches!(self, Self::Exec(_) | Self::Connect(_)) { OWN_FAILURE.into() } else { ExitCode::FAILURE }
    }

    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Build(verb) if verb.dry_run => verb.plan()?.print(),
            Self::Fn(verb) if verb.is_dry_run() => verb.print_plan(),
            verb => verb.run_on(&crate::auth::client()?),
        }
    }

    fn run_on(self, client: &Client) -> anyhow::Result<ExitCode> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            match self {
                Self::Start(verb) => verb.run(client).await,
                Self::Exec(verb) => verb.run(client).await,
                Self::Connect(verb) => verb.run(client).await,
                Self::Ls(verb) => verb.run(client).await,
                Self::Upload(verb) => verb.run(client).await,
                Self::Download(verb) => verb.run(client).await,
                Self::Pause(verb) => verb.run(client).await,
                Self::Resume(verb) => verb.run(client).await,
                Self::Fork(verb) => verb.run(client).await,
                Self::Snapshot(verb) => verb.run(client).await,
                Self::Rollback(verb) => verb.run(client).await,
                Self::Checkpoints(verb) => verb.run(client).await,
                Self::Recover(verb) => verb.run(client).await,
                Self::Events(verb) => verb.run(client).await,
                Self::Webhook(verb) => verb.run(client).await,
                Self::Node(verb) => verb.run(client).await,
                Self::Timeout(verb) => verb.run(client).await,
                Self::Network(verb) => verb.run(client).await,
                Self::Rm(verb) => verb.run(client).await,
                Self::Pull(verb) => verb.run(client).await,
                Self::Build(verb) => verb.run(client).await,
                Self::Template(verb) => verb.run(client).await,
                Self::Reserve(verb) => verb.run(client).await,
                Self::Fn(verb) => verb.run(client).await,
                Self::Tenant(verb) => verb.run(client).await,
                Self::Key(verb) => verb.run(client).await,
            }
        });
        // A read of stdin cannot be cancelled, and an orderly shutdown would wait for it.
        runtime.shutdown_background();
        outcome
    }
}
