//! The snapshot of the `base` template, which each node makes for itself.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use hotbed_images::{
    guest::{self, Assets, BUILD_TOOLS, KEYRING, Progress},
    snapshot::{DiskShape, Purpose, hash},
    store::Export,
};
use hotbed_protocol::{SnapshotId, guest::CONTROL_VERSION, node::Durability};

use crate::{
    GuestSettings, Setup,
    error::{Error, blocking, describe},
    host::{self, lacks},
    library::{Disk, Image, Key, Stored, ids},
    node::Node,
    pool::stand_in,
    vm::{Urgency, step},
    vmm::BootFiles,
};

pub(crate) const NAME: &str = "base";

/// Raise this when the same guest should be booted or warmed in another way.
const REVISION: u32 = 3;
/// What this reads is in the snapshot's memory, once for all sandboxes. Without it each would read it from its disk.
const WARM_UP: &str = "uname -a && ls -l / && cat /etc/os-release && python3 -c 'import json, os, re' && sudo true && \
                       git --version && sync";

/// Builds the guest's kernel and base image, unless they have been built. It blocks.
pub fn prepare_assets(settings: &GuestSettings, data_dir: &Path, progress: &dyn Progress) -> Result<(), Error> {
    assets(settings, data_dir, progress).map(drop)
}

fn assets(settings: &GuestSettings, data_dir: &Path, progress: &dyn Progress) -> Result<Assets, Error> {
    settings.check().map_err(Error::Setting)?;
    let (cache, recipe) = (settings.assets_dir(data_dir), settings.recipe());
    if Assets::find(&cache, &recipe).is_none() {
        host::require_root()?;
        require_build_tools()?;
    }
    Ok(Assets::prepare(&cache, &recipe, progress)?)
}

pub(crate) fn require_build_tools() -> Result<(), Error> {
    let tools = BUILD_TOOLS.into_iter().chain([(KEYRING, "debian-archive-keyring")]);
    let (missing, packages): (Vec<_>, Vec<_>) = tools.filter(|(tool, _)| host::locate(tool.as_ref()).is_none()).unzip();
    if missing.is_empty() {
        return Ok(());
    }
    let problem = format!("building the guest needs {}", missing.join(", "));
    Err(lacks(problem, format!("sudo apt-get install {}", packages.join(" "))))
}

/// Where the files that guests boot from are. They are large, and read only for a boot.
pub(crate) struct BootSource {
    pub(crate) assets: Assets,
    own_kernel: Option<PathBuf>,
    envd: &'static [u8],
}

impl BootSource {
    /// Finds or builds the assets. It blocks.
    fn find(
        settings: &GuestSettings,
        data_dir: &Path,
        envd: &'static [u8],
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        Ok(Self { assets: assets(settings, data_dir, progress)?, own_kernel: settings.kernel.clone(), envd })
    }

    /// It blocks.
    pub(crate) fn read(&self, arguments: &'static str) -> Result<BootFiles, Error> {
        let (kernel, modules) = match &self.own_kernel {
            Some(kernel) => (kernel.clone(), None),
            None => (self.assets.kernel(), Some(self.assets.boot_modules())),
        };
        Ok(BootFiles {
            kernel: guest::unpack_kernel(&kernel)?,
            initramfs: guest::initramfs(self.envd, modules.as_deref())?,
            arguments,
        })
    }
}

/// Makes sure that the library has the snapshot of this guest, envd and VMM, and no older one. For as long as the result
/// is held, the snapshot's memory stays in the page cache, also while it has no VM.
pub(crate) async fn prepare(node: &Node, setup: &Arc<Setup>) -> Result<Arc<Export>, Error> {
    let (launcher, own_setup, resources) = (node.launcher.clone(), setup.clone(), setup.guest.resources());
    let gather = blocking(move || {
        let boot = BootSource::find(&own_setup.guest, &own_setup.data_dir, own_setup.envd, &*own_setup.progress)?;
        let _ = launcher.layers.prepacked.set((boot.assets.root_layer.clone(), boot.assets.packs()));
        let _ = launcher.boot.set(boot);
        let (files, assets) = (launcher.boot()?.read("")?, &launcher.boot()?.assets);
        let (platform, root) = (launcher.platforms.current(&files.kernel), launcher.layers.lease(&assets.root_layer));
        launcher.layers.dir.link_from(&assets.layers(), &root.id)?;
        let recipe =
            hash(serde_json::json!((REVISION, &platform, hash(&files.initramfs), &root.id, resources)).to_string());
        let (memory, state) = Default::default();
        let disks = vec![Disk { shape: DiskShape::root(resources.disk_mib), layers: vec![root] }];
        let unbooted = Image { platform, control_version: CONTROL_VERSION, resources, memory, disks, state };
        Ok::<_, Error>((Purpose::Builtin { recipe }, unbooted))
    });
    let (purpose, unbooted) = gather.await?;

    let mut current = None;
    for stored in node.library.snapshots().into_iter().filter(|it| matches!(it.purpose, Purpose::Builtin { .. })) {
        match stored.image().await {
            Ok(image) if stored.purpose == purpose && current.is_none() && is_whole(node, &image).await => {
                current = Some(image)
            }
            _ => node.library.discard(Key::Snapshot(stored.id.clone())).await?,
        }
    }
    let image = match current {
        Some(image) => image,
        None => {
            setup.progress.step("Booting the guest and taking its snapshot");
            build(node, &unbooted, purpose).await?.image().await?
        }
    };
    let store = node.launcher.store.clone();
    blocking(move || store.memory(ids(&image.memory), resources).map(|(memory, _)| memory)).await
}

/// Leaves out the base image, which a new snapshot would not mend.
async fn is_whole(node: &Node, image: &Image) -> bool {
    let own = image.memory.iter().chain(image.disks[0].layers.iter().skip(1)).cloned().collect();
    let damage = node.launcher.damage(own).await;
    damage.inspect(|damage| tracing::warn!("`{NAME}` is made again: {}", describe(damage))).is_none()
}

async fn build(node: &Node, unbooted: &Image, purpose: Purpose) -> Result<Arc<Stored>, Error> {
    let mut vm = node.launcher.launch(unbooted, Urgency::Now).await?;
    let warm_up = async {
        vm.envd.adopt(&stand_in(), true).await?;
        vm.envd.use_terminal().await?;
        vm.envd.run(&["-l", "-c", WARM_UP], || ()).await
    };
    step(&vm.process, node.launcher.patience, "warming the guest up", warm_up).await?;
    vm.halt(false).await?;
    let stored = node.library.keep(Key::Snapshot(SnapshotId::random()), vm.capture_stopped(true).await?, purpose);
    drop(vm);
    stored.reach(Durability::Local).await.map(|_| stored)
}
