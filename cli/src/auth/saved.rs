//! The file in which a login is kept.

use std::{
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use anyhow::{Context, anyhow};
use hotbed_protocol::Secret;
use serde::{Deserialize, Serialize};

use crate::text_file::read_toml;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Saved {
    pub(super) url: String,
    pub(super) key: Secret,
}

fn path() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(given.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("hotbed/auth.toml"))
}

impl Saved {
    pub(super) fn load() -> anyhow::Result<Option<Self>> {
        let Some(path) = path().filter(|path| path.exists()) else { return Ok(None) };
        let text = read_toml(&path).with_context(|| format!("cannot read {}", path.display()))?;
        // The parser's message may quote the key.
        let Self { url, key } = toml::from_str(&text).map_err(|error| {
            let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
            let (file, line) = (path.display(), 1 + before.matches('\n').count());
            anyhow!("{file}, line {line}: it must have url and key, each in quotes; `hotbed auth login` writes it anew")
        })?;
        Ok(Some(Self { url: url.trim().into(), key: key.expose().trim().to_owned().into() }))
    }

    /// Only its owner can read the file, and it is replaced whole.
    pub(super) fn store(&self) -> anyhow::Result<PathBuf> {
        let path = path().context("there is no home folder; set XDG_CONFIG_HOME")?;
        let (folder, text) = (path.parent().unwrap_or(&path), toml::to_string(self)?);
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            io::Result::Ok(file.persist(&path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Says whether there was one.
    pub(super) fn remove() -> anyhow::Result<bool> {
        let Some(path) = path().filter(|path| path.exists()) else { return Ok(false) };
        fs::remove_file(&path).map(|()| true).with_context(|| format!("cannot remove {}", path.display()))
    }
}
