//! What is kept in a VM's folder, so that another runner can adopt it.
//!
//! The files have to outlive a runner and not the host, so they are never synced.

use std::{fs, io, path::Path};

use hotbed_images::{
    Context,
    snapshot::{DiskShape, Platform},
    store::ExportName,
};
use hotbed_protocol::{LayerId, node::Resources};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Error;

const RECORD: &str = "vm.json";
/// What the VM's owner keeps. A VM without one is nobody's.
const NOTE: &str = "sandbox.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) platform: Platform,
    pub(super) control_version: u32,
    pub(super) resources: Resources,
    pub(super) uid: u32,
    pub(super) disk: ExportName,
    /// The disks after the root.
    #[serde(default)]
    pub(super) drives: Vec<ExportName>,
    /// Of each disk, the root first. Without any, it has a plain root.
    #[serde(default)]
    pub(super) shapes: Vec<DiskShape>,
    /// A guest that booted has none.
    pub(super) memory: Option<ExportName>,
    pub(super) memory_below: Option<Vec<LayerId>>,
}

impl Record {
    /// The root first.
    pub(super) fn disks(&self) -> impl Iterator<Item = &ExportName> {
        std::iter::once(&self.disk).chain(&self.drives)
    }

    /// Its disks and its memory.
    pub(super) fn exports(&self) -> Vec<ExportName> {
        self.disks().chain(&self.memory).cloned().collect()
    }

    pub(super) fn shape(&self, disk: usize) -> DiskShape {
        self.shapes.get(disk).cloned().unwrap_or_else(|| DiskShape::root(self.resources.disk_mib))
    }

    pub(super) fn write(&self, dir: &Path) -> Result<(), Error> {
        write(dir, RECORD, self)
    }

    pub(super) fn read(dir: &Path) -> Result<Option<Self>, Error> {
        read(dir, RECORD)
    }
}

pub(super) fn write_note(dir: &Path, note: &impl Serialize) -> Result<(), Error> {
    write(dir, NOTE, note)
}

pub(crate) fn read_note<T: DeserializeOwned>(dir: &Path) -> Result<Option<T>, Error> {
    read(dir, NOTE)
}

fn write(dir: &Path, name: &str, value: &impl Serialize) -> Result<(), Error> {
    let (path, next) = (dir.join(name), dir.join(format!("{name}.next")));
    let replace = || -> io::Result<()> {
        fs::write(&next, serde_json::to_vec(value)?)?;
        // Renaming over a file makes ext4 write the new one out, and an exchange does not.
        match renameat_with(CWD, &next, CWD, &path, RenameFlags::EXCHANGE) {
            Ok(()) => fs::remove_file(&next),
            Err(_) => fs::rename(&next, &path),
        }
    };
    Ok(replace().context("write", &path)?)
}

fn read<T: DeserializeOwned>(dir: &Path, name: &str) -> Result<Option<T>, Error> {
    let path = dir.join(name);
    match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => Ok(text.and_then(|text| Ok(serde_json::from_slice(&text)?)).context("read", &path)?),
    }
}
