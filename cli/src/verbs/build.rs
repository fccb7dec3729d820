//! `build`: a template from a Dockerfile.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, ensure};
use clap::Args;
use hotbed_client::Client;

use super::{
    args::{segment, variable},
    building::{Options, Plan},
    transfer::STDIO,
};
use crate::{
    context::{Context, Ignore},
    dockerfile::{self, Goal, Recipe, read_text},
};

pub(super) const DOCKERFILE: &str = "Dockerfile";
pub(super) const IGNORE_FILE: &str = ".dockerignore";

const HELP: &str = "\
The log goes to stderr. Ctrl-C cancels the build, and the name's earlier build stays in service.

Examples:
  hotbed build -t app --build-arg VERSION=2 --memory 4GiB
  hotbed build ./web -t web:v1 --start-cmd 'npm start' --ready-cmd 'curl -fs localhost:3000'";

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Build {
    /// The folder that COPY takes its files from
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The template to build: NAME or NAME:TAG
    #[arg(short = 't', long, value_parser = segment, required_unless_present = "dry_run")]
    name: Option<String>,
    /// The Dockerfile, or - for stdin [default: CONTEXT/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Give an ARG its value; NAME alone passes on its value here (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    build_arg: Vec<(String, String)>,
    /// Print the steps as JSON, and build nothing. This needs no node
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    options: Options,
}

impl Build {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        self.plan()?.run(client).await
    }

    pub(super) fn plan(self) -> anyhow::Result<Plan> {
        let file = self.file.unwrap_or_else(|| self.context.join(DOCKERFILE));
        let is_stdin = file == Path::new(STDIO);
        ensure!(!is_stdin || !self.options.login.password_stdin, "stdin cannot hold a Dockerfile and a password");
        let title = if is_stdin { "stdin".into() } else { file.strip_prefix(".").unwrap_or(&file).to_string_lossy() };
        let recipe = recipe(&self.context, &file, &title, self.build_arg, Goal::Template)?;
        Plan::new(self.name.unwrap_or_default(), recipe, Some(&title), self.options)
    }
}

/// Reads a Dockerfile, which errors call `title`.
pub(super) fn recipe(
    folder: &Path,
    file: &Path,
    title: &str,
    args: Vec<(String, String)>,
    goal: Goal,
) -> anyhow::Result<Recipe> {
    let context = Context::open(folder, ignore(folder, file)?)?;
    let text = if file == Path::new(STDIO) { read_text(io::stdin()) } else { text_of(file) };
    let text = text.with_context(|| format!("cannot read {title}"))?;
    dockerfile::read(&text, &context, &args.into_iter().collect(), goal).context(title.to_owned())
}

/// A Dockerfile's own list, such as `web.Dockerfile.dockerignore`, comes before the context's.
fn ignore(folder: &Path, dockerfile: &Path) -> anyhow::Result<Ignore> {
    let mut own = dockerfile.as_os_str().to_owned();
    own.push(IGNORE_FILE);
    let Some(file) = [own.into(), folder.join(IGNORE_FILE)].into_iter().find(|file: &PathBuf| file.exists()) else {
        return Ok(Ignore::default());
    };
    text_of(&file).and_then(|text| Ignore::parse(&text)).with_context(|| format!("cannot read {}", file.display()))
}

pub(super) fn text_of(file: &Path) -> anyhow::Result<String> {
    read_text(File::open(file)?)
}
