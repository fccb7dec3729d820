//! `webhook create`, `webhook ls`, `webhook retry` and `webhook rm`.

use std::{io, process::ExitCode};

use anyhow::Context;
use clap::{Args, Subcommand};
use hotbed_client::Client;
use hotbed_protocol::api::{EventType, NewWebhook, Webhook};
use serde_json::json;

use super::{
    args::segment,
    report::{Format, print_ids, remove_each},
};
use crate::output;

#[derive(Subcommand)]
enum Action {
    /// Post the events from now on to a URL. The secret that signs them is shown only this once
    Create {
        /// Where to
        url: String,
        /// Only these, such as sandbox.ended,build.failed
        #[arg(long, value_name = "TYPES", value_delimiter = ',', value_parser = event_type)]
        events: Vec<EventType>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
    /// List webhooks, and what each has yet to take
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Send at once what a webhook has not taken, also what was given up
    Retry {
        /// Its id
        #[arg(value_parser = segment)]
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete webhooks, with what they have not taken
    Rm {
        /// Their ids
        #[arg(required = true, value_name = "ID", value_parser = segment)]
        ids: Vec<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed webhook create https://example.com/hook --events sandbox.ended")]
pub(crate) struct Webhooks {
    #[command(subcommand)]
    action: Action,
}

fn event_type(text: &str) -> serde_json::Result<EventType> {
    serde_json::from_value(text.into())
}

impl Webhooks {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Create { url, events, json } => {
                let made = client.create_webhook(&NewWebhook { url, events }).await?;
                let secret = made.secret.as_ref().context("the node's reply lacks the secret")?.expose();
                if output::wants_json(json) {
                    output::print_json(&made)?;
                } else {
                    print_ids([&format!("Webhook {}. Its secret is not shown again:", made.webhook_id), secret])?;
                }
            }
            Action::Ls { format } => print(&format, &client.webhooks().await?)?,
            Action::Retry { id, format } => format.one(client.retry_webhook(&id).await?, print)?,
            Action::Rm { ids, json } => {
                return remove_each(&ids, "webhookID", json, async |id| client.delete_webhook(id).await).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(format: &Format, webhooks: &[Webhook]) -> io::Result<()> {
    let row = |Webhook { webhook_id, url, events, pending, failed, error, .. }: &Webhook| {
        let events = Vec::from_iter(events.iter().filter_map(|kind| json!(kind).as_str().map(str::to_owned)));
        let events = if events.is_empty() { "all".into() } else { events.join(",") };
        [
            webhook_id.clone(),
            url.clone(),
            events,
            pending.to_string(),
            failed.to_string(),
            error.clone().unwrap_or_default(),
        ]
    };
    if format.quiet {
        print_ids(webhooks.iter().map(|webhook| &webhook.webhook_id))
    } else if format.wants_json() {
        output::print_json(&webhooks)
    } else {
        output::print_table(["ID", "URL", "EVENTS", "PENDING", "FAILED", "ERROR"], webhooks.iter().map(row))
    }
}
