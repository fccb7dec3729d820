//! `checkpoints` and `recover`.

use std::process::ExitCode;

use clap::Args;
use hotbed_client::Client;
use hotbed_protocol::{SandboxId, api};

use super::{
    args::{seconds, span},
    report::{Format, age},
};
use crate::output;

#[derive(Args)]
pub(crate) struct Checkpoints {
    /// The sandbox's id
    id: SandboxId,
    /// Take one now, and then this often: seconds, or a time such as 15m
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    every: Option<u32>,
    /// Take no more, and delete the last
    #[arg(long, conflicts_with = "every")]
    off: bool,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
}

impl Checkpoints {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let shown = match self.off || self.every.is_some() {
            true => client.set_checkpoints(&self.id, self.every).await?,
            false => client.checkpoints(&self.id).await?,
        };
        if output::wants_json(self.json) {
            output::print_json(&shown)?;
        } else {
            let every = shown.interval_seconds.map_or("off".into(), |seconds| span(seconds.into()));
            let last = shown.taken_at.map_or("none".into(), |at| format!("{} ago", age(at)));
            output::print_table(["EVERY", "LAST", "ERROR"], [[every, last, shown.error.unwrap_or_default()]])?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
#[command(
    after_help = "The new sandbox has an id of its own, and lacks all that the lost one did after its checkpoint."
)]
pub(crate) struct Recover {
    /// The id of the lost sandbox
    id: SandboxId,
    /// How long the new one runs [default: the timeout that the lost one was created with]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Recover {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let heir = client.recover(&self.id, api::Recover { timeout: self.timeout }).await?;
        self.format.changed(client, &heir.sandbox_id).await
    }
}
