//! `template ls`, `template logs`, `template rm` and `template install`.

use std::{io, process::ExitCode};

use anyhow::Context;
use clap::{Args, Subcommand};
use hotbed_client::Client;
use hotbed_protocol::api::{BuildLogEntry, BuildStatus, Template};
use indicatif::ProgressBar;

use super::{
    args::segment,
    build_log::{self, Follower},
    install::Install,
    report::{Format, age, print_ids, remove_each},
};
use crate::output;

#[derive(Subcommand)]
enum Action {
    /// List templates
    Ls(Format),
    /// Show the log of a build
    Logs(Logs),
    /// Delete templates, with all their builds
    Rm {
        /// Their names or ids
        #[arg(required = true, value_name = "TEMPLATE", value_parser = segment)]
        templates: Vec<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
    /// Build a template that comes with Hotbed
    Install(Box<Install>),
}

#[derive(Args)]
pub(crate) struct Templates {
    #[command(subcommand)]
    action: Action,
}

impl Templates {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Ls(format) => Ok(print(&format, &client.templates().await?).map(|()| ExitCode::SUCCESS)?),
            Action::Logs(logs) => logs.run(client).await,
            Action::Rm { templates, json } => {
                remove_each(&templates, "templateID", json, async |id| client.delete_template(id).await).await
            }
            Action::Install(install) => install.run(client).await,
        }
    }
}

#[derive(Args)]
struct Logs {
    /// Its name or id, or NAME:TAG for the build with that tag
    #[arg(value_parser = segment)]
    template: String,
    /// A build's id [default: the newest]
    #[arg(value_parser = segment)]
    build: Option<String>,
    /// Go on until the build has ended, and fail if it does. Ctrl-C leaves it running
    #[arg(short, long)]
    follow: bool,
    /// Print JSON, an entry on each line, even on a terminal
    #[arg(long)]
    json: bool,
}

impl Logs {
    async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (template, tag) = self.template.split_once(':').map_or((&*self.template, None), |it| (it.0, Some(it.1)));
        let build = match self.build {
            Some(build) => build,
            None => {
                let tag = tag.map(str::to_ascii_lowercase);
                let mut builds = client.builds(template).await?;
                builds
                    .retain(|build| tag.as_ref().is_none_or(|tag| build.tags.contains(tag) || build.build_id == *tag));
                let newest = builds.into_iter().rev().max_by_key(|build| build.created_at);
                newest.with_context(|| format!("{} has no build", self.template))?.build_id
            }
        };
        let show = |entry: &BuildLogEntry| {
            if output::wants_json(self.json) {
                output::print_json_line(entry)
            } else {
                output::print(&build_log::text(entry))
            }
        };
        let bar = if self.follow { build_log::spinner("waiting for its turn") } else { ProgressBar::hidden() };
        let info = Follower {
            client,
            followed: build_log::Followed::Build { template, build: &build },
            waits: self.follow,
            bar,
        }
        .run(show)
        .await?;
        match build_log::failure(&info, |_| None) {
            Some(failure) if self.follow => return Err(failure),
            Some(failure) => output::report(&failure),
            None => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(format: &Format, templates: &[Template]) -> io::Result<()> {
    let row = |Template { summary, cpu_count, memory_mb, disk_size_mb, .. }: &Template| {
        let status = match summary.build_status {
            BuildStatus::Waiting => "waiting",
            BuildStatus::Building => "building",
            BuildStatus::Ready => "ready",
            BuildStatus::Error => "error",
        };
        [
            summary.template_id.clone(),
            summary.names.join(" "),
            cpu_count.to_string(),
            format!("{memory_mb} MiB"),
            format!("{disk_size_mb} MiB"),
            summary.build_count.to_string(),
            status.to_owned(),
            age(summary.updated_at),
        ]
    };
    if format.quiet {
        print_ids(templates.iter().map(|template| &template.summary.template_id))
    } else if format.wants_json() {
        output::print_json(&templates)
    } else {
        let header = ["ID", "NAME", "CPUS", "MEMORY", "DISK", "BUILDS", "LAST BUILD", "AGE"];
        output::print_table(header, templates.iter().map(row))
    }
}
