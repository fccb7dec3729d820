//! `pull`: a template from an image in a registry, or in a file or a folder here.

use std::{path::Path, process::ExitCode};

use anyhow::{Context as _, ensure};
use clap::{Args, builder::NonEmptyStringValueParser};
use hotbed_client::Client;
use hotbed_protocol::image::Reference;

use super::{
    args::segment,
    building::{Options, Plan},
};
use crate::{
    context::{Context, Ignore, Upload},
    dockerfile::{Origin, Recipe},
};

const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];
/// One of these is at the top of an OCI layout, and the other at the top of what `docker save` writes.
const MARKS: [&str; 2] = ["oci-layout", "manifest.json"];
/// How much of a digest stands in for a tag.
const SHORT_DIGEST: usize = 12;

const HELP: &str = "\
The log goes to stderr. Ctrl-C cancels the build, and the name's earlier build stays in service.

Examples:
  hotbed pull python:3.13 && hotbed start python:3.13
  hotbed pull ghcr.io/team/app:v2 --name app --username bot --password-env TOKEN
  docker save app -o app.tar && hotbed pull ./app.tar";

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Pull {
    /// An image's name, or the path of an OCI layout (a folder or a tar) or of a `docker save` archive
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    image: String,
    /// The template to build: NAME or NAME:TAG [default: team-app:v2 for ghcr.io/team/app:v2, app for app.tar]
    #[arg(short = 't', long, value_parser = segment)]
    name: Option<String>,
    #[command(flatten)]
    options: Options,
}

impl Pull {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (from, name) = if is_local(&self.image) {
            let upload = local(Path::new(&self.image)).with_context(|| format!("cannot read {}", self.image))?;
            (Origin::Archive(upload), name_of_file(Path::new(&self.image)))
        } else {
            let name = name_of_image(&self.image.parse()?);
            (Origin::Image(self.image), Some(name))
        };
        let name = self.name.or(name).context("no name can be made from that path; give one with --name")?;
        let recipe = Recipe { from, steps: Vec::new(), notes: Vec::new(), main: Default::default() };
        Plan::new(name, recipe, None, self.options)?.run(client).await
    }
}

/// A folder here that happens to be called `python` does not hide that image.
pub(super) fn is_local(image: &str) -> bool {
    image.starts_with(['.', '/'])
        || image.ends_with('/')
        || ARCHIVE_ENDINGS.iter().any(|ending| image.ends_with(ending))
        || Path::new(image).join(MARKS[0]).exists()
}

pub(super) fn local(path: &Path) -> anyhow::Result<Upload> {
    let path = path.canonicalize()?;
    let metadata = path.metadata()?;
    if metadata.is_file() {
        ensure!(metadata.len() > 0, "it is empty");
        return Ok(Upload::Archive { path, size: metadata.len() });
    }
    ensure!(metadata.is_dir(), "it is neither a file nor a folder; save the image to a file first");
    ensure!(MARKS.iter().any(|mark| path.join(mark).is_file()), "it is not an OCI layout: it has no {}", MARKS[0]);
    let folder = Context::open(&path, Ignore::default())?;
    let whole = folder.find(".")?.pop().context("it is gone")?;
    folder.entries(&whole, Path::new("")).map(Upload::Entries)
}

fn name_of_image(reference: &Reference) -> String {
    let name = plain(reference.repository.strip_prefix("library/").unwrap_or(&reference.repository));
    let digest = reference.digest.as_deref().and_then(|digest| digest.strip_prefix("sha256:")?.get(..SHORT_DIGEST));
    match reference.tag.as_deref().or(digest) {
        None | Some("latest") => name,
        Some(tag) => format!("{name}:{}", tag.to_ascii_lowercase()),
    }
}

fn name_of_file(path: &Path) -> Option<String> {
    let path = std::path::absolute(path).ok()?;
    let name = path.file_name()?.to_string_lossy();
    let stem = ARCHIVE_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    Some(plain(stem)).filter(|name| !name.is_empty())
}

/// With dashes for what a template's name cannot hold.
fn plain(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_is_named_after_its_image() {
        let pinned = format!("app@sha256:{}", "ab".repeat(32));
        for (image, name) in [
            ("python", "python"),
            ("python:3.13-slim", "python:3.13-slim"),
            ("ghcr.io/team/my.app:V2", "team-my-app:v2"),
            (&pinned, "app:abababababab"),
        ] {
            assert_eq!(name_of_image(&image.parse().unwrap()), name);
        }
    }

    #[test]
    fn a_template_is_named_after_its_file() {
        let names = ["./My App.tar.gz", "/srv/layout/", "/", "./日本.tar"].map(|path| name_of_file(Path::new(path)));
        assert_eq!(names, [Some("my-app".into()), Some("layout".into()), None, None]);
    }

    #[test]
    fn a_plain_folder_does_not_hide_an_image() {
        assert!(Path::new("src").is_dir() && !is_local("src"));
        assert!(["./src", "/src", "src/", "out/app.tar"].into_iter().all(is_local));
    }
}
