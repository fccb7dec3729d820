//! `events`.

use std::process::ExitCode;

use clap::{Args, value_parser};
use hotbed_client::Client;
use hotbed_protocol::{SandboxId, api::Event};
use serde_json::json;

use super::following::{POLL, patiently};
use crate::output;

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed events -f | jq 'select(.data.reason == \"lost\")'")]
pub(crate) struct Events {
    /// Only this sandbox's
    sandbox: Option<SandboxId>,
    /// Go on printing what comes
    #[arg(short, long)]
    follow: bool,
    /// How many of the last events to begin with, up to 1000
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 100, value_parser = value_parser!(u16).range(..=1000))]
    tail: u16,
    /// Print a JSON event on each line even on a terminal
    #[arg(long)]
    json: bool,
}

impl Events {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let sandbox = self.sandbox.as_ref();
        let mut events = client.last_events(sandbox, self.tail.max(1)).await?;
        let mut last = events.last().map_or(0, |event| event.id);
        events.truncate(self.tail.into());
        loop {
            for event in &events {
                if output::wants_json(self.json) {
                    output::print_json_line(event)
                } else {
                    output::print(&text(event))
                }?;
                last = event.id;
            }
            if !self.follow {
                return Ok(ExitCode::SUCCESS);
            }
            if events.is_empty() {
                tokio::time::sleep(POLL).await;
            }
            events = patiently(true, async || client.events_after(sandbox, last).await).await?;
        }
    }
}

fn text(Event { kind, timestamp, data, .. }: &Event) -> String {
    let subject = data.sandbox_id.as_ref().map_or(&*data.build_id, SandboxId::as_str);
    let why = Vec::from_iter([&data.reason, &data.message].into_iter().flatten().map(String::as_str)).join(": ");
    let line =
        format!("{} {:19} {subject} {why}", timestamp.strftime("%F %T%.3f"), json!(kind).as_str().unwrap_or_default());
    output::harmless(line.trim_end()) + "\n"
}
