//! `pause`, `resume`, `fork` and `rollback`.

use std::process::ExitCode;

use anyhow::anyhow;
use clap::{Args, value_parser};
use hotbed_client::Client;
use hotbed_protocol::{
    SandboxId, api,
    node::{Durability, MAX_CHILDREN},
};

use super::{
    args::{durability, seconds},
    report::{Format, describe, print_ids},
};
use crate::output;

#[derive(Args)]
#[command(after_help = "A paused sandbox has no deadline, and holds no RAM once it is saved.")]
pub(crate) struct Pause {
    /// The sandbox's id
    id: SandboxId,
    /// Keep only its files, so that resuming boots it afresh
    #[arg(long)]
    disk_only: bool,
    /// Return once the pause is this safe: in the node's memory, on its disk, or in the repository [default: local]
    #[arg(long, value_name = "LEVEL", value_parser = durability())]
    wait: Option<Durability>,
    #[command(flatten)]
    format: Format,
}

impl Pause {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let pause = api::Pause { memory: Some(!self.disk_only), durability: self.wait, ..api::Pause::default() };
        client.pause(&self.id, &pause).await?;
        self.format.changed(client, &self.id).await
    }
}

#[derive(Args)]
pub(crate) struct Resume {
    /// The sandbox's id
    id: SandboxId,
    /// How long it runs: seconds, or a time such as 15m or 1h30m
    #[arg(short, long, value_name = "TIME", value_parser = seconds, default_value = "5m")]
    timeout: u32,
    /// Boot it from its files, and discard its saved processes and memory
    #[arg(long)]
    disk_only: bool,
    /// Boot it even if files that only its memory has cannot be written out first
    #[arg(long, requires = "disk_only")]
    allow_unsynced_disk: bool,
    #[command(flatten)]
    format: Format,
}

impl Resume {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let memory = self.disk_only.then_some(false);
        let allow_unsynced_disk = self.allow_unsynced_disk.then_some(true);
        let resume = api::Resume { timeout: Some(self.timeout), memory, allow_unsynced_disk, ..Default::default() };
        client.resume(&self.id, &resume).await?;
        self.format.changed(client, &self.id).await
    }
}

#[derive(Args)]
#[command(after_help = "\
The children that started are printed, even if others failed.

Example:
  for child in $(hotbed fork ID -q -n 4); do hotbed exec -n $child -- ./rollout & done; wait")]
pub(crate) struct Fork {
    /// The id of a running sandbox
    id: SandboxId,
    /// How many children to start, from 1 to 100
    #[arg(short = 'n', long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_CHILDREN as i64))]
    count: u32,
    /// How long each runs: seconds, or a time such as 15m or 1h30m
    #[arg(short, long, value_name = "TIME", value_parser = seconds, default_value = "5m")]
    timeout: u32,
    #[command(flatten)]
    format: Format,
}

impl Fork {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let forked = client.fork(&self.id, &api::Fork { timeout: Some(self.timeout), count: Some(self.count) }).await?;
        for error in forked.made.iter().filter_map(|child| child.error.as_ref()) {
            output::report(&anyhow!("a child did not start: {}", error.message));
        }
        let ids: Vec<_> = forked.made.iter().filter_map(|child| Some(&child.sandbox.as_ref()?.sandbox_id)).collect();
        let mut whole = ids.len() == forked.made.len();
        if self.format.quiet {
            print_ids(ids)?;
        } else {
            let mut children = Vec::new();
            for id in ids {
                match describe(client, id).await {
                    Ok(child) => children.push(child),
                    Err(error) => {
                        output::report(&error);
                        whole = false;
                    }
                }
            }
            self.format.sandboxes(&children)?;
        }
        Ok(if whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

#[derive(Args)]
#[command(after_help = "The sandbox keeps its id and tokens, and runs afterwards. All that it did since is discarded.")]
pub(crate) struct Rollback {
    /// The sandbox's id
    id: SandboxId,
    /// The id or name of a snapshot that was taken of it
    snapshot: String,
    /// How long it runs from now [default: a running sandbox keeps its deadline]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Rollback {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        client.rollback(&self.id, &api::Rollback { snapshot_id: self.snapshot, timeout: self.timeout }).await?;
        self.format.changed(client, &self.id).await
    }
}
