//! From an OCI image to a disk.

use std::{
    collections::VecDeque,
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use hotbed_images::{
    Context,
    guest::BLANK_MIB,
    oci::{self, Blob, Image},
    snapshot::hash,
};
use hotbed_protocol::{
    builder::Order,
    node::{DriveOrder, Resources},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Job,
    workshop::{Ground, Workshop, growth_for, too_small},
};
use crate::{
    error::{Doing, Error, blocking},
    library::Disk,
};

/// How many layers are downloaded at a time.
const AHEAD: usize = 3;
/// How many times its stored size an image may unpack to, beyond the usual disk, when no size is asked for.
const EXPANSION: u64 = 4;
const MAX_DISK_MIB: u32 = 1 << 20;

/// A workshop whose disk holds the image's files, and the size that the disk is to have.
///
/// The toolkit goes below an image's own layers, where all images share it.
pub(super) async fn image<'a>(
    job: &'a Job,
    image: &Arc<Image>,
    guest: Resources,
    asked_mib: Option<u32>,
    is_root: bool,
) -> Result<(Workshop<'a>, u32), Error> {
    let usual_mib = job.node.works.defaults.disk_mib;
    let spare_mib = if is_root { growth_for(job.order.min_free_disk_mib) } else { 0 };
    let bounds = |mib: u32| Resources { disk_mib: mib.saturating_add(spare_mib), ..guest };

    if let Some(descriptor) = image.overlaybd().await? {
        job.log.info("Its layers are overlaybd's, and will be read on demand").await;
        let size_mib = u32::try_from(descriptor.size >> 20).ok().filter(|&mib| mib <= MAX_DISK_MIB);
        let size_mib = size_mib.ok_or_else(|| Error::Build(format!("the image's disk is over {MAX_DISK_MIB} MiB")))?;
        let wanted_mib = asked_mib.unwrap_or(if is_root { size_mib.max(usual_mib) } else { size_mib });
        if wanted_mib < size_mib {
            return Err(too_small(size_mib, wanted_mib));
        }
        let (name, layers) = (hash(serde_json::json!(descriptor).to_string()), job.node.library.layers.clone());
        let layer = blocking(move || layers.dir.add_overlaybd(&descriptor).map(|id| layers.lease(&id))).await?;
        let mut workshop = Workshop::new(job, bounds(wanted_mib), Ground { name, layers: vec![layer], size_mib });
        if is_root {
            equip(job, &mut workshop).await?;
        }
        return Ok((workshop, wanted_mib));
    }

    let stored_mib = image.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size)) >> 20;
    let most_mib = (u64::from(usual_mib) + EXPANSION * stored_mib).min(MAX_DISK_MIB.into()) as u32;
    let most_mib = asked_mib.unwrap_or(most_mib.next_multiple_of(1024));
    if most_mib < BLANK_MIB {
        return Err(too_small(BLANK_MIB, most_mib));
    }
    let mut workshop = Workshop::new(job, bounds(most_mib), blank(job).await?);
    if is_root {
        equip(job, &mut workshop).await?;
    }
    apply_layers(job, &mut workshop, image).await?;
    // A large image keeps as much room to work in as half the usual disk.
    let roomy_mib = usual_mib.max(workshop.resources().disk_mib + usual_mib / 2).min(most_mib);
    Ok((workshop, asked_mib.unwrap_or(roomy_mib)))
}

pub(super) async fn drive(job: &Job, order: &DriveOrder, source: Arc<Image>) -> Result<Disk, Error> {
    job.log.info(&format!("Making the drive for {}", order.mount.path)).await;
    let (mut workshop, mib) = image(job, &source, job.node.works.defaults, order.size_mib, false).await?;
    if order.size_mib.is_some() || !order.mount.read_only {
        workshop.grow(mib, &[]).await?;
    }
    Ok(workshop.finish(Some(order.mount.clone())))
}

async fn blank(job: &Job) -> Result<Ground, Error> {
    let launcher = job.node.launcher.clone();
    blocking(move || {
        let assets = &launcher.boot()?.assets;
        let layer = launcher.layers.lease(&assets.blank_layer);
        launcher.layers.dir.link_from(&assets.layers(), &layer.id)?;
        Ok::<_, Error>(Ground { name: "blank".into(), layers: vec![layer], size_mib: BLANK_MIB })
    })
    .await
}

async fn equip(job: &Job, workshop: &mut Workshop<'_>) -> Result<(), Error> {
    let path = job.node.launcher.boot()?.assets.toolkit();
    let (digest, toolkit) = blocking(move || fs::read(&path).context("read", &path).map(|it| (hash(&it), it))).await?;
    if let Some(stage) = workshop.enter((Order::Equip, digest)).await? {
        let archive = move |out: &mut dyn std::io::Write| {
            out.write_all(&toolkit).map_err(|error| oci::Error::Unavailable(error.to_string()))
        };
        let space = workshop.carry_out(&Order::Equip, Some(Box::new(archive))).await?;
        workshop.keep(stage, space).await?;
    }
    Ok(())
}

async fn apply_layers(job: &Job, workshop: &mut Workshop<'_>, image: &Arc<Image>) -> Result<(), Error> {
    let (mut downloads, count) = (None, image.layers.len());
    for (place, layer) in image.layers.iter().enumerate() {
        let name = format!("Layer {} of {count}, {}", place + 1, layer.diff_id.get(..19).unwrap_or(&layer.diff_id));
        let Some(stage) = workshop.enter((Order::Unpack, &layer.diff_id)).await? else {
            job.log.info(&format!("{name}: cached")).await;
            downloads = None;
            continue;
        };
        job.log.info(&format!("{name}: unpacking {:.1} MiB", layer.size as f64 / f64::from(1 << 20))).await;
        let blob = downloads.get_or_insert_with(|| Downloads::new(image, place)).next(job).await?;
        let unpacked = workshop.carry_out(&Order::Unpack, Some(Box::new(move |out| blob.unpack(out)))).await;
        let space = unpacked.map_err(|error| match error {
            Error::Build(reason) => Error::Build(format!("layer {} cannot be unpacked: {reason}", layer.diff_id)),
            other => other,
        })?;
        workshop.keep(stage, space).await?;
    }
    Ok(())
}

/// An image's layers from one of them on, downloaded ahead of their use.
struct Downloads {
    image: Arc<Image>,
    /// The first layer that has not been asked for.
    next: usize,
    running: VecDeque<AbortOnDropHandle<Result<Blob, oci::Error>>>,
    done: Arc<AtomicU64>,
    total: u64,
}

impl Downloads {
    fn new(image: &Arc<Image>, first: usize) -> Self {
        let total = image.layers[first..].iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        Self { image: image.clone(), next: first, running: VecDeque::new(), done: Arc::default(), total }
    }

    async fn next(&mut self, job: &Job) -> Result<Blob, Error> {
        while self.running.len() < AHEAD && self.next < self.image.layers.len() {
            let (image, place, total, done) = (self.image.clone(), self.next, self.total, self.done.clone());
            let (log, scratch) = (job.log.clone(), job.node.works.scratch.clone());
            let on_bytes = move |bytes| {
                let before = done.fetch_add(bytes, Ordering::Relaxed);
                if before >> 20 != (before + bytes) >> 20 || before + bytes >= total {
                    log.progress((before + bytes).min(total), total);
                }
            };
            let download = async move { image.fetch(place, &scratch, &on_bytes).await };
            self.running.push_back(AbortOnDropHandle::new(tokio::spawn(download)));
            self.next += 1;
        }
        let first = self.running.pop_front().ok_or_else(|| Error::Build("the image has no more layers".into()))?;
        Ok(first.await.doing("download a layer")??)
    }
}
