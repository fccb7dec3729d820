//! The journal of a writable disk, from which the next store reopens it.
//!
//! It is one line of JSON for each change to the disk's map, written before the change is acknowledged. It has to outlive
//! a process and not the host, so it is never synced.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use hotbed_protocol::LayerId;
use serde::{Deserialize, Serialize};

use super::index::Kind;
use crate::{Context, Error};

/// A journal is rewritten once it has grown to four times its last rewrite, plus this.
const SLACK: u64 = 1 << 20;

/// A store of a later release reads these, so a variant is only ever added.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Change {
    /// These are the sealed layers, the lowest first.
    Below(Vec<LayerId>),
    /// Writes go to a new open layer, which will be sealed under this id.
    Open(LayerId),
    /// The newest open layer has data or zeros from the first offset to the second.
    Set(u64, u64, Kind),
    /// The oldest open layer has become the topmost sealed one.
    Sealed,
}

#[derive(Debug)]
pub(super) struct Journal {
    file: File,
    path: PathBuf,
    /// Where the next line goes. A line that failed halfway is overwritten.
    len: u64,
    rewrite_at: u64,
}

impl Journal {
    /// Replaces whatever is at `path`, in one step.
    pub(super) fn create(path: PathBuf, changes: impl IntoIterator<Item = Change>) -> Result<Self, Error> {
        let next = path.with_extension("next");
        let write = || {
            let lines: Vec<u8> = changes.into_iter().flat_map(|change| line(&change)).collect();
            let mut file = File::create(&next)?;
            file.write_all(&lines)?;
            fs::rename(&next, &path).map(|()| (file, lines.len() as u64))
        };
        let (file, len) = write().context("write", &path).inspect_err(|_| drop(fs::remove_file(&next)))?;
        Ok(Self { file, path, len, rewrite_at: 4 * len + SLACK })
    }

    /// Opens the journal at `path`, with its changes. It writes nothing, since the host's disk may be full.
    pub(super) fn reopen(path: PathBuf) -> Result<(Self, Vec<Change>), Error> {
        let text = fs::read(&path).context("read", &path)?;
        // What follows the last newline was never acknowledged.
        let len = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let changes = serde_json::Deserializer::from_slice(&text[..len]).into_iter().collect::<Result<_, _>>();
        let changes = changes.map_err(|error| Error::damaged(&path, error))?;
        let file = File::options().write(true).open(&path).context("open", &path)?;
        Ok((Self { file, path, len: len as u64, rewrite_at: len as u64 + SLACK }, changes))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn append(&mut self, change: &Change) -> Result<(), Error> {
        let line = line(change);
        self.file.write_all_at(&line, self.len).context("write", &self.path)?;
        self.len += line.len() as u64;
        Ok(())
    }

    pub(super) fn is_long(&self) -> bool {
        self.len >= self.rewrite_at
    }

    /// Starts again from `changes`, which have the same effect as all so far. After a failure it only stays long.
    pub(super) fn rewrite(&mut self, changes: impl IntoIterator<Item = Change>) {
        match Self::create(self.path.clone(), changes) {
            Ok(shorter) => *self = shorter,
            Err(_) => self.rewrite_at = self.len + SLACK,
        }
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

fn line(change: &Change) -> Vec<u8> {
    let mut line = serde_json::to_vec(change).expect("a change is plain data");
    line.push(b'\n');
    line
}
