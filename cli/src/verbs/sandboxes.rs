//! `start`, `ls`, `timeout` and `rm`.

use std::{collections::BTreeSet, io, process::ExitCode};

use anyhow::{Context, anyhow};
use clap::Args;
use futures_util::{StreamExt, stream};
use hotbed_client::{Client, Filter};
use hotbed_protocol::{
    SandboxId,
    api::{BASE_TEMPLATE, NewSandbox, SandboxDetail, SandboxState},
};
use jiff::Timestamp;
use serde_json::json;

use super::args::{pair, seconds, span, variable};
use crate::output;

const KILLS_AT_ONCE: usize = 8;
/// In characters. JSON has the labels whole.
const METADATA_WIDTH: usize = 60;

#[derive(Args)]
struct Format {
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
    /// Print only ids, one a line
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

impl Format {
    fn one(&self, mut detail: SandboxDetail) -> io::Result<()> {
        // Output ends up in logs, and no other verb needs to be given the token.
        detail.sandbox.envd_access_token = None;
        if self.wants_json() { output::print_json(&detail) } else { self.many(&[detail]) }
    }

    fn many(&self, details: &[SandboxDetail]) -> io::Result<()> {
        if self.wants_json() {
            output::print_json(&details)
        } else if self.quiet {
            output::print(&details.iter().map(|detail| format!("{}\n", detail.sandbox.sandbox_id)).collect::<String>())
        } else {
            let header = ["ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "AGE", "ENDS IN", "METADATA"];
            output::print_table(header, details.iter().map(row))
        }
    }

    fn wants_json(&self) -> bool {
        !self.quiet && output::wants_json(self.json)
    }
}

fn row(detail: &SandboxDetail) -> [String; 8] {
    let (sandbox, now) = (&detail.sandbox, Timestamp::now());
    let (state, left) = match detail.state {
        SandboxState::Running => ("running", span(detail.end_at.duration_since(now).as_secs())),
        SandboxState::Paused => ("paused", "-".to_owned()),
    };
    let mut labels = detail.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ");
    if let Some((cut, _)) = labels.char_indices().nth(METADATA_WIDTH) {
        labels.replace_range(cut.., "…");
    }
    [
        sandbox.sandbox_id.to_string(),
        sandbox.alias.as_ref().unwrap_or(&sandbox.template_id).clone(),
        state.to_owned(),
        sandbox.cpu_count.to_string(),
        format!("{} MiB", sandbox.memory_mb),
        span(now.duration_since(detail.started_at).as_secs()),
        left,
        labels,
    ]
}

#[derive(Args)]
#[command(after_help = "Example:\n  id=$(hotbed start -q --timeout 1h -e MODE=test -m task=42)")]
pub(crate) struct Start {
    /// A template's name or id
    #[arg(default_value = BASE_TEMPLATE)]
    template: String,
    /// How long it lives: seconds, or a time such as 15m or 1h30m [default: 5m]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u32>,
    /// Set a variable for every command; NAME alone passes on its value here (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Add a label that `ls` can filter by (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
}

impl Start {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let new = NewSandbox {
            template_id: self.template,
            timeout: self.timeout,
            env_vars: Some(self.env.into_iter().collect()),
            metadata: Some(self.metadata.into_iter().collect()),
            ..NewSandbox::default()
        };
        let id = client.create(&new).await?.sandbox.sandbox_id;
        if self.format.quiet {
            output::print(&format!("{id}\n"))?;
        } else {
            self.format.one(client.get(&id).await.with_context(|| format!("started {id}, but cannot describe it"))?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed ls -q -m task=42 | xargs -r hotbed rm")]
pub(crate) struct List {
    /// Only those with this label (repeatable; all must match)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Only those of this template
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    template: Option<String>,
    /// Only those in this state
    #[arg(long, value_delimiter = ',', value_parser = ["running", "paused"])]
    state: Vec<String>,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let mut filter = Filter { states: self.state, template: self.template, ..Filter::default() };
        for (key, value) in self.metadata {
            // Keeping only the last value would list, and perhaps then remove, more than was asked for.
            let earlier = filter.metadata.insert(key.clone(), value.clone());
            anyhow::ensure!(earlier.is_none_or(|earlier| earlier == value), "no sandbox has two values for {key:?}");
        }
        self.format.many(&client.list(&filter).await?)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub(crate) struct Timeout {
    /// The sandbox's id
    id: SandboxId,
    /// From now, which may be sooner than before: seconds, or a time such as 15m or 1h30m
    #[arg(value_parser = seconds)]
    time: u32,
    #[command(flatten)]
    format: Format,
}

impl Timeout {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        client.set_timeout(&self.id, self.time).await?;
        self.format.one(client.get(&self.id).await.context("set the timeout, but cannot describe the sandbox")?)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
#[command(after_help = "A failure does not stop the others. Those that were ended are printed.")]
pub(crate) struct Remove {
    /// The sandboxes' ids
    #[arg(required = true, value_name = "ID")]
    ids: Vec<SandboxId>,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
}

impl Remove {
    pub(super) async fn run(mut self, client: &Client) -> anyhow::Result<ExitCode> {
        let mut seen = BTreeSet::new();
        self.ids.retain(|id| seen.insert(id.clone()));
        let mut kills = stream::iter(&self.ids).map(async |id| (id, client.kill(id).await)).buffered(KILLS_AT_ONCE);
        let mut removed = Vec::new();
        while let Some((id, outcome)) = kills.next().await {
            match outcome {
                Ok(()) => removed.push(id),
                Err(error) => output::report(&anyhow!(error).context(format!("cannot remove {id}"))),
            }
        }
        if output::wants_json(self.json) {
            output::print_json(&removed.iter().map(|id| json!({"sandboxID": id})).collect::<Vec<_>>())?;
        } else {
            output::print(&removed.iter().map(|id| format!("removed {id}\n")).collect::<String>())?;
        }
        Ok(if removed.len() == self.ids.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
