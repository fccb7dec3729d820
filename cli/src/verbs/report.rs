//! How the verbs print sandboxes, and the outcome of a removal.

use std::{collections::BTreeSet, fmt::Display, io, process::ExitCode};

use anyhow::{Context, anyhow};
use clap::Args;
use futures_util::{StreamExt, stream};
use hotbed_client::Client;
use hotbed_protocol::{
    SandboxId,
    api::{SandboxDetail, SandboxState},
    node::Durability,
};
use indicatif::BinaryBytes;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::args::span;
use crate::output;

const REMOVALS_AT_ONCE: usize = 8;
/// In characters. JSON has the labels whole.
const METADATA_WIDTH: usize = 60;

#[derive(Args)]
pub(super) struct Format {
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
    /// Print only ids, one a line
    #[arg(short, long, conflicts_with = "json")]
    pub(super) quiet: bool,
}

impl Format {
    /// Prints a sandbox that a verb has just changed.
    pub(super) async fn changed(&self, client: &Client, id: &SandboxId) -> anyhow::Result<ExitCode> {
        if self.quiet {
            print_ids([id])?;
        } else if self.wants_json() {
            output::print_json(&describe(client, id).await?)?;
        } else {
            self.sandboxes(&[describe(client, id).await?])?;
        }
        Ok(ExitCode::SUCCESS)
    }

    pub(super) fn sandboxes(&self, details: &[SandboxDetail]) -> io::Result<()> {
        if self.quiet {
            print_ids(details.iter().map(|detail| &detail.sandbox.sandbox_id))
        } else if self.wants_json() {
            output::print_json(&details)
        } else {
            let header = ["ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "STORED", "AGE", "ENDS IN", "METADATA"];
            output::print_table(header, details.iter().map(row))
        }
    }

    /// Prints one thing as `list` prints many, but not as an array.
    pub(super) fn one<T: Serialize>(&self, thing: T, list: fn(&Self, &[T]) -> io::Result<()>) -> io::Result<()> {
        if self.wants_json() && !self.quiet { output::print_json(&thing) } else { list(self, &[thing]) }
    }

    pub(super) fn wants_json(&self) -> bool {
        output::wants_json(self.json)
    }
}

/// A sandbox without its tokens: output ends up in logs, and no verb needs to be given one.
pub(super) async fn describe(client: &Client, id: &SandboxId) -> anyhow::Result<SandboxDetail> {
    let detail = client.get(id).await.with_context(|| format!("that worked, but {id} cannot be described"))?;
    Ok(detail.without_tokens())
}

pub(super) fn print_ids(ids: impl IntoIterator<Item: Display>) -> io::Result<()> {
    output::print(&ids.into_iter().map(|id| output::harmless(&id.to_string()) + "\n").collect::<String>())
}

/// The API's word for a level.
pub(super) fn level(durability: Durability) -> &'static str {
    match durability {
        Durability::Resident => "resident",
        Durability::Local => "local",
        Durability::Committed => "committed",
    }
}

pub(super) fn age(time: Timestamp) -> String {
    span(Timestamp::now().duration_since(time).as_secs())
}

fn row(detail: &SandboxDetail) -> [String; 9] {
    let sandbox = &detail.sandbox;
    let (state, end) = match (detail.state, &detail.durability_error, detail.durability) {
        (SandboxState::Running, ..) if detail.stalled.is_some() => {
            ("running (stalled)".to_owned(), Some(detail.end_at))
        }
        (SandboxState::Running, ..) => ("running".to_owned(), Some(detail.end_at)),
        (SandboxState::Paused, Some(_), _) => ("paused (error)".to_owned(), detail.expires_at),
        (SandboxState::Paused, None, Some(safe)) => (format!("paused ({})", level(safe)), detail.expires_at),
        (SandboxState::Paused, None, None) => ("paused".to_owned(), detail.expires_at),
    };
    let mut labels = detail.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ");
    if let Some((cut, _)) = labels.char_indices().nth(METADATA_WIDTH) {
        labels.replace_range(cut.., "…");
    }
    [
        sandbox.sandbox_id.to_string(),
        sandbox.alias.as_ref().unwrap_or(&sandbox.template_id).clone(),
        state,
        sandbox.cpu_count.to_string(),
        format!("{} MiB", sandbox.memory_mb),
        detail.stored_bytes.map_or("-".to_owned(), |bytes| BinaryBytes(bytes).to_string()),
        age(detail.started_at),
        end.map_or("never".to_owned(), |end| span(end.duration_since(Timestamp::now()).as_secs())),
        labels,
    ]
}

/// Removes each of `ids` once, whatever happens to the others, and prints those that went. `key` names one in JSON.
pub(super) async fn remove_each<Id: Display + Ord>(
    ids: &[Id],
    key: &str,
    json: bool,
    remove: impl AsyncFn(&Id) -> Result<(), hotbed_client::Error>,
) -> anyhow::Result<ExitCode> {
    let mut seen = BTreeSet::new();
    let ids: Vec<_> = ids.iter().filter(|id| seen.insert(*id)).collect();
    let mut outcomes = stream::iter(&ids).map(async |id| (id, remove(id).await)).buffered(REMOVALS_AT_ONCE);
    let mut removed = Vec::new();
    while let Some((id, outcome)) = outcomes.next().await {
        match outcome {
            Ok(()) => removed.push(id.to_string()),
            Err(error) => output::report(&anyhow!(error).context(format!("cannot remove {id}"))),
        }
    }
    if output::wants_json(json) {
        output::print_json(&removed.iter().map(|id| json!({key: id})).collect::<Vec<_>>())?;
    } else {
        print_ids(removed.iter().map(|id| format!("removed {id}")))?;
    }
    Ok(if removed.len() == ids.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
