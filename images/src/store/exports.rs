//! The table of a store's exports. Each has a record on disk, from which the next store reopens it.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    mem::ManuallyDrop,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use hotbed_protocol::LayerId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Connection, Layout, Transport,
    fuse::{Content, Mount},
    stalls::Stalls,
    ublk::{self, Device, Target},
    wire::ExportId,
};
use crate::{
    Context, Error, files,
    layer::{Disk, LayerDir, Stack},
};

/// It is written before the export is announced, and never changes. A store of a later release reads it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Memory { layers: Vec<LayerId>, size: u64 },
    Disk { name: LayerId, size: u64, ublk_device: Option<u32> },
}

type StackKey = (Vec<LayerId>, u64);
type Devices = HashMap<ExportId, (Device, Arc<Disk>)>;

/// Sandboxes of one snapshot share one map of its layers.
struct Stacks {
    layers: Arc<LayerDir>,
    open: Mutex<HashMap<StackKey, Weak<Stack>>>,
}

pub(super) struct Exports {
    layout: Layout,
    stacks: Stacks,
    stalls: Arc<Stalls>,
    pub(super) mount: Mount,
    devices: Mutex<Devices>,
}

impl Exports {
    /// With a connection that an earlier store has left, it goes on serving that store's exports.
    pub(super) fn open(
        layout: &Layout,
        layers: Arc<LayerDir>,
        stalls: Arc<Stalls>,
        inherited: Option<Connection>,
    ) -> Result<Self, Error> {
        files::create_private_dir(&layout.records)?;
        let stacks = Stacks { layers, open: Mutex::default() };
        // Dropping a disk or a device deletes it. After a failure here they must stay for the next attempt.
        let mut reopened = ManuallyDrop::new(Reopened::default());
        if inherited.is_some() {
            reopened.fill(layout, &stacks, &stalls)?;
        }
        let mount = Mount::serve(&layout.mount, inherited, reopened.files.clone(), stalls.clone())?;
        let devices = ManuallyDrop::into_inner(reopened).devices;
        Ok(Self { layout: layout.clone(), stacks, stalls, mount, devices: Mutex::new(devices) })
    }

    /// Where an export is, if it is open. A client whose store died before it answered asks again.
    fn path_of(&self, export: ExportId) -> Option<PathBuf> {
        let device = self.devices.lock().get(&export).map(|(device, _)| device.path());
        device.or_else(|| self.mount.get(export).map(|_| self.mount.path_of(export)))
    }

    pub(super) fn open_memory(&self, export: ExportId, layers: Vec<LayerId>, size: u64) -> Result<PathBuf, Error> {
        let stack = self.stacks.get((layers.clone(), size))?;
        if self.path_of(export).is_none() {
            self.record(export, &Record::Memory { layers, size })?;
            self.mount.add(export, Content::Memory(stack));
        }
        Ok(self.mount.path_of(export))
    }

    pub(super) fn open_disk(
        &self,
        export: ExportId,
        layers: Vec<LayerId>,
        size: u64,
        transport: Transport,
    ) -> Result<PathBuf, Error> {
        if let Some(path) = self.path_of(export) {
            return Ok(path);
        }
        let disk = Arc::new(Disk::open(self.stacks.layers.clone(), self.stacks.get((layers, size))?)?);
        let name = disk.name().clone();
        if transport == Transport::Fuse {
            self.record(export, &Record::Disk { name, size, ublk_device: None })?;
            self.mount.add(export, Content::Disk(disk));
            return Ok(self.mount.path_of(export));
        }
        let device =
            Device::add(Target { export, disk: disk.clone(), stalls: self.stalls.clone() }, self.layout.tag())?;
        self.record(export, &Record::Disk { name, size, ublk_device: Some(device.number) })?;
        let path = device.path();
        self.devices.lock().insert(export, (device, disk));
        Ok(path)
    }

    pub(super) fn disk(&self, export: ExportId) -> Result<Arc<Disk>, Error> {
        let on_device = self.devices.lock().get(&export).map(|(_, disk)| Content::Disk(disk.clone()));
        match on_device.or_else(|| self.mount.get(export)) {
            Some(Content::Disk(disk)) => Ok(disk),
            _ => Err(Error::Store(format!("export {export} is not a disk"))),
        }
    }

    pub(super) fn rebase(&self, export: ExportId, layers: Vec<LayerId>) -> Result<(), Error> {
        let disk = self.disk(export)?;
        disk.rebase(self.stacks.get((layers, disk.size()))?)
    }

    pub(super) fn close(&self, export: ExportId) -> Result<(), Error> {
        files::remove(&self.record_path(export))?;
        // Removing a device waits for the kernel, and so for its requests. It happens outside the lock.
        self.stalls.set_abandoned(export, true);
        let device = self.devices.lock().remove(&export);
        drop(device);
        self.mount.remove(export);
        self.stalls.set_abandoned(export, false);
        Ok(())
    }

    pub(super) fn close_all_but(&self, kept: &[ExportId]) -> Result<(), Error> {
        let all = recorded(&self.layout)?.into_iter().map(|(export, _)| export);
        all.filter(|export| !kept.contains(export)).try_for_each(|export| self.close(export))
    }

    fn record(&self, export: ExportId, record: &Record) -> Result<(), Error> {
        let path = self.record_path(export);
        let text = serde_json::to_vec(record).context("encode", &path)?;
        fs::write(&path, text).context("write", &path).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    fn record_path(&self, export: ExportId) -> PathBuf {
        self.layout.records.join(export.to_string())
    }
}

fn recorded(layout: &Layout) -> Result<Vec<(ExportId, PathBuf)>, Error> {
    let named = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, path));
    Ok(files::entries(&layout.records)?.into_iter().filter_map(named).collect())
}

/// The exports of a store that has died.
#[derive(Default)]
struct Reopened {
    files: HashMap<ExportId, Content>,
    devices: Devices,
}

impl Reopened {
    /// Reopens every export that has a record, and frees what the dead store was in the middle of opening or closing.
    fn fill(&mut self, layout: &Layout, stacks: &Stacks, stalls: &Arc<Stalls>) -> Result<(), Error> {
        let mut in_use = BTreeSet::new();
        for (export, path) in recorded(layout)? {
            let (content, ublk_device) = match reopen(&path, stacks) {
                Ok(Some(reopened)) => reopened,
                Ok(None) => {
                    files::remove(&path)?;
                    continue;
                }
                // The other guests must not wait for this one.
                Err(error) if matches!(error, Error::Damaged { .. }) || error.errno() == libc::ENOENT => {
                    tracing::error!("an export cannot be reopened, so its guest's requests fail: {}", error.describe());
                    continue;
                }
                Err(error) => return Err(error),
            };
            self.files.insert(export, content.clone());
            let Content::Disk(disk) = content else { continue };
            in_use.extend(disk.scratch_files());
            if let Some(number) = ublk_device {
                let device = Device::recover(Target { export, disk: disk.clone(), stalls: stalls.clone() }, number)?;
                self.devices.insert(export, (device, disk));
                self.files.remove(&export);
            }
        }
        ublk::remove_devices(layout.tag(), &Vec::from_iter(self.devices.values().map(|(device, _)| device.number)))?;
        stacks.layers.remove_scratch_files_but(&in_use)
    }
}

/// Gives nothing for a record that was cut short, whose export was never announced.
fn reopen(path: &Path, stacks: &Stacks) -> Result<Option<(Content, Option<u32>)>, Error> {
    let text = fs::read(path).context("read", path)?;
    Ok(Some(match serde_json::from_slice(&text) {
        Err(error) if error.is_eof() => return Ok(None),
        Err(error) => return Err(Error::damaged(path, error)),
        Ok(Record::Memory { layers, size }) => (Content::Memory(stacks.get((layers, size))?), None),
        Ok(Record::Disk { name, size, ublk_device }) => {
            let disk = Disk::reopen(stacks.layers.clone(), name, |layers| stacks.get((layers, size)))?;
            (Content::Disk(Arc::new(disk)), ublk_device)
        }
    }))
}

impl Stacks {
    fn get(&self, key: StackKey) -> Result<Arc<Stack>, Error> {
        if let Some(stack) = self.open.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(stack);
        }
        let stack = Arc::new(match key.0.split_first() {
            // The lowest layer is a template's. It has the most extents by far, and is usually mapped already.
            Some((lowest, rest @ [_, ..])) => {
                self.layers.stack_on(Stack::clone(&*self.get((vec![lowest.clone()], key.1))?), rest)?
            }
            _ => self.layers.stack(&key.0, key.1)?,
        });
        let mut open = self.open.lock();
        open.retain(|_, stack| stack.strong_count() > 0);
        open.insert(key, Arc::downgrade(&stack));
        Ok(stack)
    }
}
