//! What `pull`, `build` and `template install` share: their flags, and a build from its start to its report.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use clap::{Args, builder::NonEmptyStringValueParser};
use hotbed_client::{Client, Error};
use hotbed_protocol::api::{NewTemplate, OpenedBuild, StartBuild};
use indicatif::ProgressBar;
use serde_json::json;

use super::{
    build_files::Hashed,
    build_log::{self, Followed, Follower},
    login::Login,
    machine::Size,
    report::{Format, print_ids},
    signals::Stops,
};
use crate::{
    dockerfile::{Origin, Recipe},
    output,
};

#[derive(Args)]
pub(super) struct Options {
    /// Give the build this tag too (repeatable)
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    tag: Vec<String>,
    /// A shell command that is already running in each of its sandboxes
    #[arg(long, value_name = "COMMAND")]
    pub(super) start_cmd: Option<String>,
    /// A shell command that succeeds once that one is ready [default: a wait of 20s]
    #[arg(long, value_name = "COMMAND")]
    pub(super) ready_cmd: Option<String>,
    /// Do every step again, and send every file again
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    pub(super) size: Size,
    #[command(flatten)]
    pub(super) login: Login,
}

/// A build of which the node has heard nothing yet.
pub(super) struct Plan {
    new: NewTemplate,
    start: StartBuild,
    files: Vec<Hashed>,
    /// Where each step was written.
    places: Vec<String>,
    format: Format,
}

/// A recipe whose files have been hashed.
pub(super) struct Read {
    /// What it starts from, and its steps.
    pub(super) start: StartBuild,
    pub(super) files: Vec<Hashed>,
    /// Where each step was written.
    pub(super) places: Vec<String>,
}

impl Read {
    /// `dockerfile` is what to call the one that the recipe came from, if it did.
    pub(super) fn new(
        recipe: Recipe,
        dockerfile: Option<&str>,
        login: &Login,
        format: &Format,
    ) -> anyhow::Result<Self> {
        let mut start = StartBuild {
            from_image_registry: login.credentials()?,
            default_user: dockerfile.map(|_| "root".into()),
            ..StartBuild::default()
        };
        let is_in_registry = matches!(recipe.from, Origin::Image(_));
        ensure!(is_in_registry || start.from_image_registry.is_none(), "--username is for an image in a registry");
        for note in recipe.notes.iter().filter(|_| !format.quiet) {
            writeln!(io::stderr(), "note: {}", output::harmless(note)).map_err(output::write_failed)?;
        }

        let (bar, mut files) = (bar(format, "reading"), Vec::new());
        let mut hash = |upload| {
            let hashed = Hashed::new(upload, &bar)?;
            let hash = hashed.summary.hash.clone();
            files.push(hashed);
            io::Result::Ok(hash)
        };
        match recipe.from {
            Origin::Image(image) => start.from_image = Some(image),
            Origin::Template(template) => start.from_template = Some(template),
            Origin::Archive(upload) => start.from_archive = Some(hash(upload)?),
        }
        let mut places = Vec::new();
        for mut step in recipe.steps {
            step.step.files_hash = step.files.map(&mut hash).transpose()?;
            start.steps.get_or_insert_default().push(step.step);
            places.push(format!("{}: line {}", dockerfile.unwrap_or_default(), step.line));
        }
        Ok(Self { start, files, places })
    }
}

/// Shows a build's log until it ends, and returns why the node says that it failed.
pub(super) async fn follow(
    client: &Client,
    followed: Followed<'_>,
    places: &[String],
    format: &Format,
) -> anyhow::Result<Option<anyhow::Error>> {
    let follower = Follower { client, followed, waits: true, bar: bar(format, "waiting for its turn") };
    let info = follower.run(|entry| if format.quiet { Ok(()) } else { build_log::to_stderr(entry) }).await?;
    for reason in info.reason.iter().filter(|_| format.quiet) {
        reason.log_entries.iter().try_for_each(build_log::to_stderr)?;
    }
    Ok(build_log::failure(&info, |number| places.get(number.checked_sub(1)?).cloned()))
}

impl Plan {
    /// This reads all of the recipe's files.
    pub(super) fn new(
        name: String,
        recipe: Recipe,
        dockerfile: Option<&str>,
        options: Options,
    ) -> anyhow::Result<Self> {
        let Options { tag, start_cmd, ready_cmd, no_cache, format, size, login } = options;
        let Read { start, files, places } = Read::new(recipe, dockerfile, &login, &format)?;
        let start = StartBuild { force: Some(no_cache), start_cmd, ready_cmd, keep_env: Some(true), ..start };
        let new = NewTemplate {
            name: Some(name),
            tags: Some(tag).filter(|tags| !tags.is_empty()),
            cpu_count: size.cpus,
            memory_mb: size.memory,
            disk_size_mb: size.disk,
            ..NewTemplate::default()
        };
        Ok(Self { new, start, files, places, format })
    }

    /// Prints what would be sent, less the login.
    pub(super) fn print(self) -> anyhow::Result<ExitCode> {
        output::print_json(&StartBuild { from_image_registry: None, ..self.start })?;
        Ok(ExitCode::SUCCESS)
    }

    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let mut stops = Stops::catch()?;
        let opened = tokio::select! {
            opened = client.open_build(&self.new) => opened?,
            stop = stops.next() => return Ok(stop.exit_code().into()),
        };
        let OpenedBuild { template_id: template, build_id: build, .. } = &opened;
        let outcome = tokio::select! {
            outcome = self.carry_out(client, template, build) => outcome.map(Ok),
            stop = stops.next() => Ok(Err(stop)),
        };
        let given_up = match outcome {
            Ok(Ok(None)) => return self.report(&opened),
            Ok(Ok(Some(failure))) => return Err(failure),
            Ok(Err(stop)) => Ok(stop.exit_code().into()),
            Err(error) => Err(error),
        };
        let cancelled = tokio::select! {
            cancelled = client.cancel_build(template, build) => cancelled,
            _ = stops.next() => return given_up,
        };
        // A node that has refused to start a build has ended it too.
        let has_ended = given_up.is_err() && matches!(cancelled, Err(Error::Refused { status: 404 | 409, .. }));
        if !has_ended && let Err(error) = cancelled.with_context(|| format!("cannot cancel build {build}")) {
            output::report(&error);
        }
        given_up
    }

    /// Returns why the node says that the build failed. After any other error, the build has not ended.
    async fn carry_out(&self, client: &Client, template: &str, build: &str) -> anyhow::Result<Option<anyhow::Error>> {
        for files in &self.files {
            let link = client.upload_link(template, &files.summary.hash).await?;
            files.send(client, &link, self.start.force == Some(true), &bar(&self.format, "uploading")).await?;
        }
        client.start_build(template, build, &self.start).await?;
        follow(client, Followed::Build { template, build }, &self.places, &self.format).await
    }

    fn report(&self, opened: &OpenedBuild) -> anyhow::Result<ExitCode> {
        let OpenedBuild { template_id, build_id, tags, .. } = opened;
        let name = self.new.name.as_deref().and_then(|name| name.split(':').next()).unwrap_or(template_id);
        if self.format.quiet {
            print_ids([format!("{name}:{build_id}")])?;
        } else if self.format.wants_json() {
            output::print_json(&json!({"templateID": template_id, "buildID": build_id, "name": name, "tags": tags}))?;
        } else {
            print_ids(tags.iter().map(|tag| format!("built {name}:{tag}")))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) fn bar(format: &Format, message: &str) -> ProgressBar {
    if format.quiet { ProgressBar::hidden() } else { build_log::spinner(message) }
}
