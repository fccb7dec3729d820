//! `reserve`: warm VMs for a batch that is about to start.

use std::{process::ExitCode, time::Duration};

use anyhow::ensure;
use clap::Args;
use hotbed_client::Client;
use hotbed_protocol::api;

use super::{
    args::{seconds, segment},
    build_log::spinner,
};
use crate::output;

const POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed reserve base 50 --wait && python rollouts.py")]
pub(crate) struct Reserve {
    /// The template, or with --function the function
    #[arg(value_parser = segment)]
    name: String,
    /// How many. Each start uses one up, and 0 ends the reservation
    count: u32,
    /// NAME is a function
    #[arg(long)]
    function: bool,
    /// After how long the rest lapse [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u32>,
    /// Return only once they are ready
    #[arg(long)]
    wait: bool,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
}

impl Reserve {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (name, asked) = (&self.name, api::Reserve { count: self.count, timeout: self.timeout });
        let mut pool =
            if self.function { client.reserve_function(name, asked).await } else { client.reserve(name, asked).await }?;
        let bar = self.wait.then(|| spinner("warming"));
        while let Some(bar) = bar.as_ref().filter(|_| pool.warm < pool.reserved.unwrap_or(self.count)) {
            ensure!(pool.reserved.is_some(), "the reservation has ended, with {} warm VMs ready", pool.warm);
            bar.set_message(format!("{} of {} are ready", pool.warm, self.count));
            tokio::time::sleep(POLL).await;
            pool = if self.function { client.function_pool(name).await } else { client.pool(name).await }?;
        }
        drop(bar);
        if output::wants_json(self.json) {
            output::print_json(&pool)?;
        } else {
            output::print_table(
                ["RESERVED", "WANTED", "READY"],
                [[pool.reserved.unwrap_or(0), pool.size, pool.warm].map(|count| count.to_string())],
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
