//! One disk on its way through a build. Each stage of it is taken from the cache, or else made by a builder.

use hotbed_images::snapshot::{DiskShape, Purpose, hash};
use hotbed_protocol::{
    SnapshotId,
    builder::{Order, Space},
    guest::{CONTROL_PORT, Mount},
    node::Resources,
};
use serde::Serialize;

use super::{
    Job,
    builder::{self, Archive},
    guest::{Guest, unbooted},
    job::Turn,
};
use crate::{
    error::{Doing, Error},
    library::{Disk, Key, Lease},
};

/// Raise this when the same stage should leave another disk.
const REVISION: u32 = 1;
/// A package manager needs this much, however small the template's guests are.
const LEAST_MEMORY_MIB: u32 = 512;
/// What a filesystem grows by.
const GROUP_MIB: u32 = 128;
const KEY_LEN: usize = 48;

/// What a disk starts as.
pub(super) struct Ground {
    /// Stands for its bytes.
    pub(super) name: String,
    pub(super) layers: Vec<Lease>,
    pub(super) size_mib: u32,
}

pub(super) struct Workshop<'a> {
    job: &'a Job,
    /// Its `disk_mib` is the most that the disk can grow to.
    bounds: Resources,
    /// Stands for the tenant, the ground and every stage so far. Tenants share no stage, since whoever names a layer's
    /// digest would otherwise be given its files.
    key: SnapshotId,
    layers: Vec<Lease>,
    size_mib: u32,
    free_mib: Option<u32>,
    is_forced: bool,
    builder: Option<Guest>,
    /// Kept until the next is taken, so that of several equal builds one stays in front and the others never boot.
    turn: Option<Turn>,
}

/// A stage that is not cached.
#[must_use]
pub(super) struct Stage(SnapshotId);

/// How much a disk has to grow by for `free_mib` more of free space. Its tables take a few parts in a hundred.
pub(super) fn growth_for(free_mib: u32) -> u32 {
    free_mib.saturating_add(free_mib / 16).min(1 << 30).next_multiple_of(GROUP_MIB)
}

fn key_of(parts: impl Serialize) -> SnapshotId {
    hash(serde_json::json!(parts).to_string())[..KEY_LEN].parse().expect("hex digits make an id")
}

impl<'a> Workshop<'a> {
    pub(super) fn new(job: &'a Job, bounds: Resources, ground: Ground) -> Self {
        let (key, Ground { layers, size_mib, .. }) = (key_of((REVISION, &job.order.tenant, &ground.name)), ground);
        Self { job, bounds, key, layers, size_mib, free_mib: None, is_forced: false, builder: None, turn: None }
    }

    /// The size of a guest with the disk as it is now.
    pub(super) fn resources(&self) -> Resources {
        Resources { disk_mib: self.size_mib, ..self.bounds }
    }

    /// From here on the cache is written and not read.
    pub(super) fn force(&mut self) {
        self.is_forced = true;
    }

    /// Moves on to the stage that `what` describes, if that is cached. If not, it is the caller's to make and keep.
    pub(super) async fn enter(&mut self, what: impl Serialize) -> Result<Option<Stage>, Error> {
        let (node, key) = (&self.job.node, key_of((&self.key, what)));
        if self.is_forced {
            // Whoever has the next turn may be slow, and is no follower of this build.
            self.turn = None;
        }
        self.turn = Some(node.works.turn(&key).await);
        let cached = if self.is_forced { None } else { node.library.find(&Key::Step(key.clone())).await? };
        let Some((stored, Purpose::Step { free_mib })) = cached.as_ref().map(|stored| (stored, &stored.purpose)) else {
            return Ok(Some(Stage(key)));
        };
        let size_mib = stored.resources.disk_mib;
        if size_mib > self.bounds.disk_mib {
            return Err(too_small(size_mib, self.bounds.disk_mib));
        }
        self.layers = stored.disk_image().disks.into_iter().flat_map(|disk| disk.layers).collect();
        (self.key, self.size_mib, self.free_mib) = (key, size_mib, Some(*free_mib));
        (self.builder, self.turn) = (None, None);
        Ok(None)
    }

    /// Has the builder change the disk. After a failure the disk is as the last stage left it.
    pub(super) async fn carry_out(&mut self, order: &Order, archive: Option<Archive>) -> Result<Space, Error> {
        let mut guest = match self.builder.take() {
            Some(guest) => guest,
            None => {
                let resources = Resources { memory_mib: self.bounds.memory_mib.max(LEAST_MEMORY_MIB), ..self.bounds };
                let disks = vec![self.disk(resources.disk_mib, None)];
                Guest::start(self.job, &unbooted(self.job, resources, disks), true).await?
            }
        };
        let (envd, log) = (guest.vm.envd.clone(), &self.job.log);
        let work = async {
            let stream = envd.slot().connect(CONTROL_PORT).await.doing("connect to the builder")?;
            builder::carry_out(stream, order, archive, log).await
        };
        let space = guest.attend(work).await?;
        if !(self.size_mib.min(GROUP_MIB)..=self.bounds.disk_mib).contains(&space.size_mib) {
            return Err(Error::Envd(format!("the builder says that its disk has {} MiB", space.size_mib)));
        }
        self.builder = Some(guest);
        Ok(space)
    }

    /// Seals what the builder has done since the last stage, and caches it.
    pub(super) async fn keep(&mut self, Stage(key): Stage, space: Space) -> Result<(), Error> {
        if let Some(guest) = &mut self.builder {
            self.layers = guest.vm.capture_quiet_disks().await?.into_iter().flat_map(|disk| disk.layers).collect();
        }
        (self.size_mib, self.free_mib) = (space.size_mib.max(self.size_mib), Some(space.free_mib));
        let (library, entry) = (&self.job.node.library, Key::Step(key.clone()));
        if self.is_forced {
            library.discard(entry.clone()).await?;
        }
        let image = unbooted(self.job, self.resources(), vec![self.disk(self.size_mib, None)]);
        library.keep(entry, image, Purpose::Step { free_mib: space.free_mib });
        self.key = key;
        Ok(())
    }

    /// Makes a stage of orders that have no archive, unless it is cached. Says whether it was.
    pub(super) async fn stage(&mut self, orders: &[Order]) -> Result<bool, Error> {
        let Some(stage) = self.enter(orders).await? else { return Ok(true) };
        let mut space = Space { size_mib: self.size_mib, free_mib: 0 };
        for order in orders {
            space = self.carry_out(order, None).await?;
        }
        self.keep(stage, space).await.map(|()| false)
    }

    /// Grows the disk to `mib`, and then gives the builder `more` orders.
    pub(super) async fn grow(&mut self, mib: u32, more: &[Order]) -> Result<(), Error> {
        if self.size_mib > mib {
            return Err(too_small(self.size_mib, mib));
        }
        if self.size_mib < mib || !more.is_empty() {
            self.stage(&[&[Order::Grow { mib }], more].concat()).await?;
        }
        // ext4 leaves out a last group that is too small for its own tables.
        self.size_mib = self.size_mib.max(mib);
        Ok(())
    }

    /// Grows the disk until it has this much free.
    pub(super) async fn make_room(&mut self, free_mib: u32) -> Result<(), Error> {
        if free_mib > 0 && self.free_mib.is_none() {
            self.stage(&[Order::Grow { mib: self.size_mib }]).await?;
        }
        let lack = free_mib.saturating_sub(self.free_mib.unwrap_or(0));
        self.grow(self.size_mib.saturating_add(growth_for(lack)).min(self.bounds.disk_mib), &[]).await
    }

    /// Ends the builder, and gives the disk.
    pub(super) fn finish(self, mount: Option<Mount>) -> Disk {
        self.disk(self.size_mib, mount)
    }

    fn disk(&self, mib: u32, mount: Option<Mount>) -> Disk {
        Disk {
            shape: DiskShape { shared: self.layers.len(), mount, ..DiskShape::root(mib) },
            layers: self.layers.clone(),
        }
    }
}

pub(super) fn too_small(needed_mib: u32, asked_mib: u32) -> Error {
    Error::Build(format!(
        "the disk cannot have {asked_mib} MiB, since what it starts from has {needed_mib} MiB; raise diskSizeMB"
    ))
}
