//! `template install`: the templates whose files this program carries.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::ExitCode,
};

use anyhow::Context;
use clap::{Args, builder::PossibleValuesParser};
use hotbed_client::Client;
use serde::Deserialize;
use tempfile::TempDir;

use super::{
    args::{segment, variable},
    build::{DOCKERFILE, recipe},
    building::{Options, Plan},
};
use crate::dockerfile::Goal;

/// Each file below `templates/`: its path there, its mode and its content.
const FILES: &[(&str, u32, &[u8])] = include!(concat!(env!("OUT_DIR"), "/templates.rs"));
const SETTINGS_FILE: &str = "template.toml";

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed template install code-interpreter-v1 --build-arg PIP_INDEX_URL")]
pub(super) struct Install {
    /// Which one
    #[arg(value_parser = PossibleValuesParser::new(names()))]
    template: String,
    /// Build it under another NAME or NAME:TAG
    #[arg(short = 't', long, value_parser = segment)]
    name: Option<String>,
    /// Give an ARG of its Dockerfile a value; NAME alone passes on its value here (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    build_arg: Vec<(String, String)>,
    #[command(flatten)]
    options: Options,
}

/// What a template has unless a flag says otherwise.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
    disk_mib: Option<u32>,
}

impl Install {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (plan, _folder) = self.plan()?;
        plan.run(client).await
    }

    fn plan(self) -> anyhow::Result<(Plan, TempDir)> {
        let Self { template, name, build_arg, mut options } = self;
        let folder = write_out(&template).context("cannot write the template's files to a temporary folder")?;
        let settings: Settings = toml::from_str(&fs::read_to_string(folder.path().join(SETTINGS_FILE))?)?;
        options.start_cmd = options.start_cmd.or(settings.start_cmd);
        options.ready_cmd = options.ready_cmd.or(settings.ready_cmd);
        options.size.cpus = options.size.cpus.or(settings.cpus);
        options.size.memory = options.size.memory.or(settings.memory_mib);
        options.size.disk = options.size.disk.or(settings.disk_mib);
        let title = format!("templates/{template}/{DOCKERFILE}");
        let recipe = recipe(folder.path(), &folder.path().join(DOCKERFILE), &title, build_arg, Goal::Template)?;
        Ok((Plan::new(name.unwrap_or(template), recipe, Some(&title), options)?, folder))
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter_map(|(path, ..)| path.split_once('/').filter(|(_, file)| *file == SETTINGS_FILE)).map(|it| it.0)
}

/// The modes are set whatever the umask, since they go into the template.
fn write_out(template: &str) -> std::io::Result<TempDir> {
    let folder = tempfile::tempdir()?;
    for (path, mode, content) in FILES {
        let Ok(inner) = Path::new(path).strip_prefix(template) else { continue };
        for parent in inner.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
            fs::create_dir_all(folder.path().join(parent))?;
            fs::set_permissions(folder.path().join(parent), Permissions::from_mode(0o755))?;
        }
        fs::write(folder.path().join(inner), content)?;
        fs::set_permissions(folder.path().join(inner), Permissions::from_mode(*mode))?;
    }
    Ok(folder)
}
