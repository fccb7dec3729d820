//! A build's context: the folder that `COPY` takes its files from. Nothing outside it is ever read.

mod ignore;
#[cfg(test)]
mod tests;
mod upload;

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, bail, ensure};

pub(crate) use self::{
    ignore::{Ignore, pattern},
    upload::{Content, Entry, Summary, Upload},
};

pub(crate) struct Context {
    /// With no link in it.
    root: PathBuf,
    ignore: Ignore,
}

/// A file or a folder that a source names.
pub(crate) struct Match {
    /// The name that its copy gets. The context itself has none.
    pub(crate) name: Option<PathBuf>,
    /// Where it is in the context, with links followed.
    inner: PathBuf,
    pub(crate) is_folder: bool,
}

impl Context {
    pub(crate) fn open(folder: &Path, ignore: Ignore) -> anyhow::Result<Self> {
        let root = folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))?;
        ensure!(root.is_dir(), "{} is not a folder", folder.display());
        Ok(Self { root, ignore })
    }

    /// What `source` names, in the order of the names. Only a glob may name nothing.
    pub(crate) fn find(&self, source: &str) -> anyhow::Result<Vec<Match>> {
        let Some(parts) = plain_parts(source) else { bail!("{source:?} is outside the context") };
        let mut paths = vec![PathBuf::new()];
        for part in parts {
            let mut deeper = Vec::new();
            for path in paths {
                deeper.extend(self.names_in(&path, part)?.into_iter().map(|name| path.join(name)));
            }
            paths = deeper;
        }
        let (mut matches, mut left_out) = (Vec::new(), false);
        for path in paths {
            let Some(inner) = self.follow(&path)? else { continue };
            let is_folder = self.root.join(&inner).is_dir();
            let is_hidden_link = path != inner && self.ignore.excludes(&path);
            let shows_some = || anyhow::Ok(is_folder && !self.walk(&inner, Path::new(""))?.is_empty());
            if is_hidden_link || (self.ignore.excludes(&inner) && !shows_some()?) {
                left_out = true;
            } else {
                matches.push(Match { name: path.file_name().map(Into::into), inner, is_folder });
            }
        }
        if matches.is_empty() && !is_glob(source) {
            ensure!(!left_out, "{source:?} is left out of the context by .dockerignore");
            bail!("there is no {source:?} in the context, {}", self.root.display());
        }
        Ok(matches)
    }

    /// A file as an entry of the folder `under`, or all that is in a folder as its entries.
    pub(crate) fn entries(&self, found: &Match, under: &Path) -> anyhow::Result<Vec<Entry>> {
        match &found.name {
            Some(name) if !found.is_folder => {
                let entry = self.entry(&found.inner, under.join(name))?;
                Ok(vec![entry.with_context(|| format!("{} is neither a file nor a folder", name.display()))?])
            }
            _ => self.walk(&found.inner, under),
        }
    }

    pub(crate) fn path_of(&self, found: &Match) -> PathBuf {
        self.root.join(&found.inner)
    }

    /// The names in a folder that one part of a source may stand for.
    fn names_in(&self, folder: &Path, part: &str) -> anyhow::Result<Vec<PathBuf>> {
        let mut names = Vec::new();
        if is_glob(part)
            && let Some(folder) = self.follow(folder)?.filter(|inner| self.root.join(inner).is_dir())
        {
            let glob = pattern(part, true)?;
            names.extend(self.list(&folder)?.into_iter().filter(|name| glob.is_match(name)));
        }
        // A name such as `[id].tsx` is meant as it stands, if it matches nothing else.
        Ok(if names.is_empty() { vec![part.into()] } else { names })
    }

    /// Where a path leads, if to anything.
    fn follow(&self, path: &Path) -> anyhow::Result<Option<PathBuf>> {
        match self.root.join(path).canonicalize() {
            Ok(real) => match real.strip_prefix(&self.root) {
                Ok(inner) => Ok(Some(inner.into())),
                Err(_) if self.ignore.excludes(path) => Ok(None),
                Err(_) => bail!("{path:?} leads out of the context through a link"),
            },
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    fn list(&self, inner: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let folder = self.root.join(inner);
        let names = fs::read_dir(&folder).and_then(|names| names.map(|entry| Ok(entry?.file_name().into())).collect());
        let mut names: Vec<PathBuf> = names.with_context(|| format!("cannot read {}", folder.display()))?;
        names.sort();
        Ok(names)
    }

    /// Links stay links. A folder that is left out still comes along if something in it is let in again.
    fn walk(&self, folder: &Path, under: &Path) -> anyhow::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for name in self.list(folder)? {
            let (inner, name) = (folder.join(&name), under.join(&name));
            let excluded = self.ignore.excludes(&inner);
            if excluded && !self.ignore.may_admit_below(&inner) {
                continue;
            }
            let Some(entry) = self.entry(&inner, name)? else { continue };
            let below = if entry.content == Content::Folder { self.walk(&inner, &entry.name)? } else { Vec::new() };
            if !excluded || !below.is_empty() {
                entries.push(entry);
                entries.extend(below);
            }
        }
        Ok(entries)
    }

    /// Sockets, pipes and devices have none.
    fn entry(&self, inner: &Path, name: PathBuf) -> anyhow::Result<Option<Entry>> {
        let path = self.root.join(inner);
        let describe = || {
            let metadata = path.symlink_metadata()?;
            let content = match metadata.file_type() {
                kind if kind.is_dir() => Content::Folder,
                kind if kind.is_file() => Content::File { path: path.clone(), size: metadata.len() },
                kind if kind.is_symlink() => Content::Link(path.read_link()?),
                _ => return Ok(None),
            };
            let modified = metadata.modified().unwrap_or_else(|_| SystemTime::now());
            io::Result::Ok(Some(Entry { name, mode: metadata.permissions().mode() & 0o7777, modified, content }))
        };
        describe().with_context(|| format!("cannot read {}", path.display()))
    }
}

fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// The parts of a path below the context, which a `/` in front also stands for. None if it climbs out.
fn plain_parts(path: &str) -> Option<Vec<&str>> {
    let mut parts = Vec::new();
    for part in Path::new(path).components() {
        match part {
            Component::Normal(part) => parts.push(part.to_str()?),
            Component::ParentDir => drop(parts.pop()?),
            _ => {}
        }
    }
    Some(parts)
}
