//! `snapshot create`, `snapshot ls` and `snapshot rm`.

use std::{io, process::ExitCode};

use clap::{Subcommand, builder::NonEmptyStringValueParser};
use hotbed_client::Client;
use hotbed_protocol::{
    SandboxId,
    api::{NewSnapshot, Snapshot},
    node::Durability,
};

use super::{
    args::durability,
    report::{Format, age, level, print_ids, remove_each},
};
use crate::output;

#[derive(Subcommand)]
enum Action {
    /// Keep a running sandbox's files, memory and processes, for `hotbed start` and `hotbed rollback`
    Create {
        /// The sandbox's id
        id: SandboxId,
        /// NAME or NAME:TAG. One that is in use moves to the new snapshot
        name: Option<String>,
        /// Keep only the files, so that sandboxes boot from it afresh
        #[arg(long)]
        disk_only: bool,
        /// Return once it is this safe: in the node's memory, on its disk, or also hashed [default: committed]
        #[arg(long, value_name = "LEVEL", value_parser = durability())]
        wait: Option<Durability>,
        #[command(flatten)]
        format: Format,
    },
    /// List snapshots
    Ls {
        /// Only those that were taken of this sandbox
        #[arg(long, value_name = "ID")]
        sandbox: Option<SandboxId>,
        /// Only those with this name
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Delete snapshots. Sandboxes that came from them go on
    Rm {
        /// Their ids or names
        #[arg(required = true, value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
        snapshots: Vec<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Snapshots {
    #[command(subcommand)]
    action: Action,
}

impl Snapshots {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Create { id, name, disk_only, wait, format } => {
                let new = NewSnapshot { name, memory: Some(!disk_only), durability: wait };
                let snapshot = client.snapshot(&id, &new).await?.made;
                if format.wants_json() && !format.quiet {
                    output::print_json(&snapshot)?;
                } else {
                    print(&format, &[snapshot])?;
                }
            }
            Action::Ls { sandbox, name, format } => {
                print(&format, &client.snapshots(sandbox.as_ref(), name.as_deref()).await?)?;
            }
            Action::Rm { snapshots, json } => {
                return remove_each(&snapshots, "snapshotID", json, async |id| client.delete_snapshot(id).await).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(format: &Format, snapshots: &[Snapshot]) -> io::Result<()> {
    let row = |snapshot: &Snapshot| {
        let Snapshot { snapshot_id, sandbox_id, created_at, durability, .. } = snapshot;
        [snapshot_id.clone(), sandbox_id.to_string(), age(*created_at), level(*durability).to_owned()]
    };
    if format.quiet {
        print_ids(snapshots.iter().map(|snapshot| &snapshot.snapshot_id))
    } else if format.wants_json() {
        output::print_json(&snapshots)
    } else {
        output::print_table(["ID", "SANDBOX", "AGE", "DURABILITY"], snapshots.iter().map(row))
    }
}
