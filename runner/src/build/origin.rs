//! What a build starts from, and what it inherits.

use std::{collections::BTreeMap, sync::Arc};

use hotbed_images::{oci, snapshot::Purpose};
use hotbed_protocol::{
    SnapshotId,
    builder::{Context, Order},
    node::{BuildOrigin, MAX_DRIVES, Resources},
};

use super::{
    Job, function,
    guest::Guest,
    source, steps, unpack,
    workshop::{Ground, Workshop, growth_for, too_small},
};
use crate::{
    Error,
    library::{Disk, Key, Stored, ids},
};

pub(super) enum Origin<'a> {
    Image { image: Arc<oci::Image>, user: &'a str, install_tools: bool, force: bool },
    Snapshot { stored: Arc<Stored>, user: &'a str, workdir: &'a Option<String> },
}

/// All that a snapshot will have but its root disk.
pub(super) struct Draft {
    /// That of the next step, and in the end of the start command.
    pub(super) context: Context,
    /// The variables of its sandboxes' commands.
    pub(super) env: BTreeMap<String, String>,
    pub(super) drives: Vec<Disk>,
    pub(super) start: Option<String>,
    pub(super) ready: Option<String>,
}

impl Draft {
    fn new(job: &Job, context: Context) -> Self {
        let (start, ready) = (job.order.start.clone(), job.order.ready.clone());
        Self { env: context.env.clone(), context, drives: Vec::new(), start, ready }
    }

    pub(super) fn add_drives(&mut self, drives: Vec<Disk>) -> Result<(), Error> {
        self.drives.extend(drives);
        if self.drives.len() > MAX_DRIVES {
            return Err(Error::Build(format!("a sandbox has at most {MAX_DRIVES} drives beside its root")));
        }
        Ok(())
    }
}

impl<'a> Origin<'a> {
    pub(super) async fn open(job: &'a Job) -> Result<Self, Error> {
        Ok(match &job.order.from {
            BuildOrigin::Image { source, user, install_tools, force } => {
                let image = source::open(job, source).await?;
                Self::Image { image, user, install_tools: *install_tools, force: *force }
            }
            BuildOrigin::Snapshot { id, user, workdir } => {
                Self::Snapshot { stored: find(job, id.as_ref()).await?, user, workdir }
            }
        })
    }

    pub(super) fn fingerprint(&self) -> &str {
        match self {
            Self::Image { image, .. } => &image.digest,
            Self::Snapshot { stored, .. } => stored.id.as_str(),
        }
    }

    /// Readies the root disk for the first step.
    pub(super) async fn lay_out(self, job: &'a Job) -> Result<(Workshop<'a>, Draft), Error> {
        match self {
            Self::Image { image, user, install_tools, force } => {
                from_image(job, &image, user, install_tools, force).await
            }
            Self::Snapshot { stored, user, workdir } => from_snapshot(job, &stored, user, workdir.clone()).await,
        }
    }
}

async fn find(job: &Job, id: Option<&SnapshotId>) -> Result<Arc<Stored>, Error> {
    let library = &job.node.library;
    let found = match id {
        Some(id) => library.find(&Key::Snapshot(id.clone())).await?,
        None => library.snapshots().into_iter().find(|stored| matches!(stored.purpose, Purpose::Builtin { .. })),
    };
    found.ok_or_else(|| Error::Build("the template that the build starts from does not exist any more".into()))
}

fn guest_size(job: &Job, usual: Resources) -> Resources {
    let order = &job.order;
    Resources {
        vcpus: order.vcpus.unwrap_or(usual.vcpus),
        memory_mib: order.memory_mib.unwrap_or(usual.memory_mib),
        disk_mib: order.disk_mib.unwrap_or(usual.disk_mib),
    }
}

async fn from_image<'a>(
    job: &'a Job,
    image: &Arc<oci::Image>,
    user: &str,
    install_tools: bool,
    force: bool,
) -> Result<(Workshop<'a>, Draft), Error> {
    let guest = guest_size(job, job.node.works.defaults);
    let (mut workshop, disk_mib) = unpack::image(job, image, guest, job.order.disk_mib, true).await?;
    // The layers are named by their content, so doing them again would only store them twice.
    if force {
        workshop.force();
    }
    let config = &image.config;
    let context = Context {
        user: config.user.clone().unwrap_or_else(|| user.into()),
        workdir: config.workdir.as_deref().map(|path| steps::resolve("/", path)),
        env: config.env.iter().cloned().collect(),
    };
    steps::check_env(&context.env)?;
    let mut orders = vec![Order::Prepare, Order::AddUser { user: context.user.clone() }];
    orders.extend(context.workdir.is_some().then(|| Order::MakeWorkdir { context: context.clone() }));
    workshop.grow(disk_mib, &orders).await?;

    if install_tools {
        match workshop.stage(&[Order::InstallTools { env: context.env.clone() }]).await {
            // A host with no way to the image's mirror can still build. The next build tries again.
            Err(Error::Build(reason)) => {
                job.log
                    .warn(&format!(
                        "Going on without sudo, curl, git or CA certificates where the image lacks them: {reason}"
                    ))
                    .await;
            }
            other => drop(other?),
        }
    }
    let mut draft = Draft::new(job, context);
    if let Some(order) = &job.order.function {
        draft.start = function::command(&order.entry, &config.entrypoint, &config.args);
    }
    Ok((workshop, draft))
}

async fn from_snapshot<'a>(
    job: &'a Job,
    stored: &Arc<Stored>,
    user: &str,
    workdir: Option<String>,
) -> Result<(Workshop<'a>, Draft), Error> {
    let (guest, size_mib) = (guest_size(job, stored.resources), stored.resources.disk_mib);
    if guest.disk_mib < size_mib {
        return Err(too_small(size_mib, guest.disk_mib));
    }
    let mut draft = inherit(job, stored, user, workdir);
    if let Some(order) = &job.order.function {
        draft.start = function::command(&order.entry, &[], &[]).or(draft.start);
    }
    let (name, mut disks) = resting_disks(job, stored).await?;
    let layers = disks.drain(..disks.len().min(1)).flat_map(|root| root.layers).collect();
    draft.add_drives(disks)?;
    let bounds =
        Resources { disk_mib: guest.disk_mib.saturating_add(growth_for(job.order.min_free_disk_mib)), ..guest };
    let mut workshop = Workshop::new(job, bounds, Ground { name, layers, size_mib });
    workshop.grow(guest.disk_mib, &[]).await?;
    Ok((workshop, draft))
}

/// What a build takes over from the snapshot that it starts from, but for the disks.
fn inherit(job: &Job, stored: &Stored, user: &str, workdir: Option<String>) -> Draft {
    let mut draft = Draft::new(job, Context { user: user.into(), workdir, env: stored.purpose.env() });
    if let Purpose::Built { build_env, start, ready, .. } = &stored.purpose {
        draft.context.env = build_env.clone();
        if draft.start.is_none() {
            (draft.start, draft.ready) = (start.clone(), draft.ready.or_else(|| ready.clone()));
        }
    }
    draft
}

/// A built snapshot's root disk and all else, as its build had them just before the boot.
pub(super) fn as_it_was_built(
    job: &Job,
    stored: &Stored,
    user: &str,
    workdir: Option<String>,
) -> Result<(Disk, Draft), Error> {
    let (mut draft, mut disks) = (inherit(job, stored, user, workdir), unbooted_disks(stored).into_iter());
    let root = disks.next().ok_or_else(|| Error::Unsupported("the snapshot has no disk".into()))?;
    draft.add_drives(disks.collect())?;
    Ok((root, draft))
}

/// As they were before its boot, so that its start command finds no trace of an earlier run.
fn unbooted_disks(stored: &Stored) -> Vec<Disk> {
    let mut disks = stored.disk_image().disks;
    disks.iter_mut().for_each(|disk| disk.layers.truncate(disk.shape.shared));
    disks
}

/// A snapshot's disks with nothing left in a guest's cache, and a name for the root's bytes.
async fn resting_disks(job: &Job, stored: &Arc<Stored>) -> Result<(String, Vec<Disk>), Error> {
    let Purpose::Taken { synced, .. } = stored.purpose else {
        let disks = unbooted_disks(stored);
        let root = disks.first().map(|root| ids(&root.layers));
        return Ok((serde_json::json!(root).to_string(), disks));
    };
    let mut image = if synced { stored.disk_image() } else { stored.image().await? };
    if !image.memory.is_empty() {
        let mut guest = Guest::start(job, &image, false).await?;
        guest.vm.machine.resume().await?;
        guest.vm.halt(true).await?;
        image = guest.vm.capture_stopped(false).await?;
    }
    image.disks.iter_mut().for_each(|disk| disk.shape.shared = disk.layers.len());
    Ok((stored.id.to_string(), image.disks))
}
