//! The snapshot of the `base` template, which each node makes for itself.

use std::{collections::HashSet, path::Path, sync::Arc};

use hotbed_images::{
    guest::{self, Assets, BUILD_TOOLS, KEYRING, Progress},
    layer::LayerDir,
    snapshot::{DiskLayers, Manifest, Platform, Snapshot, SnapshotDir, hash},
};
use hotbed_protocol::guest::Request;

use crate::{
    GuestSettings,
    error::{Error, blocking, describe},
    host::{self, lacks},
    pool::stand_in,
    vm::{Launcher, Source, Urgency, starting},
    vmm::BootFiles,
};

pub(crate) const NAME: &str = "base";

/// Raise this when the same guest should be booted or warmed in another way.
const REVISION: u32 = 1;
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

/// Everything that `base` is made from.
pub(crate) struct Ingredients {
    assets: Assets,
    boot: Arc<BootFiles>,
    settings: GuestSettings,
}

impl Ingredients {
    /// Finds or builds them. It blocks.
    pub(crate) fn gather(
        settings: GuestSettings,
        data_dir: &Path,
        envd: &[u8],
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let assets = assets(&settings, data_dir, progress)?;
        let (kernel, modules) = match &settings.kernel {
            Some(kernel) => (kernel.clone(), None),
            None => (assets.kernel(), Some(assets.boot_modules())),
        };
        let boot = BootFiles {
            kernel: guest::unpack_kernel(&kernel)?,
            initramfs: guest::initramfs(envd, modules.as_deref())?,
        };
        Ok(Self { assets, boot: Arc::new(boot), settings })
    }

    /// The stored snapshot that was made from these, or else a new one. Those made from others are removed.
    pub(crate) async fn snapshot(
        self,
        launcher: &Arc<Launcher>,
        layers: Arc<LayerDir>,
        snapshots: SnapshotDir,
        progress: &dyn Progress,
    ) -> Result<Snapshot, Error> {
        let Self { assets, boot, settings } = self;
        let platform = Platform {
            vmm: launcher.vmm.name().into(),
            vmm_version: launcher.vmm.version().to_string(),
            devices: launcher.vmm.devices(),
            cpu: host::cpu_model(),
            kernel: hash(&boot.kernel),
        };
        let resources = settings.resources();
        let inputs = (REVISION, &platform, hash(&boot.initramfs), &assets.root_layer, resources);
        let recipe = hash(serde_json::json!(inputs).to_string());
        if let Some(snapshot) = keep_only(&recipe, &layers, &snapshots)? {
            return Ok(snapshot);
        }

        progress.step("Booting the guest and taking its snapshot");
        layers.link_from(&assets.layers(), &assets.root_layer)?;
        let mut disk = DiskLayers { size: settings.recipe().disk_size, layers: vec![assets.root_layer] };
        let mut vm = launcher.launch(Source::Boot { files: boot, resources, disk: disk.clone() }, Urgency::Now).await?;
        let control_version =
            starting(&vm.process, launcher.patience, "the guest's boot", vm.envd.wait_until_up()).await?;
        let memory = layers.scratch_file()?;
        let capture = async {
            vm.envd.adopt(stand_in(), true).await?;
            vm.envd.run(WARM_UP, || ()).await?;
            vm.envd.call(&Request::Freeze).await?;
            vm.machine.pause().await?;
            vm.machine.capture(memory.path()).await
        };
        let state = starting(&vm.process, launcher.patience, "taking the guest's snapshot", capture).await?;
        let export = vm.disk.upgrade().ok_or(Error::StoreDown)?;
        blocking(move || {
            disk.layers.push(export.seal()?);
            drop((export, vm));
            let memory = vec![layers.import(memory)?];
            let manifest =
                Manifest { platform, control_version, resources, memory, disks: vec![disk], recipe: Some(recipe) };
            manifest.layers().try_for_each(|layer| layers.commit(layer))?;
            snapshots.save(manifest, state)
        })
        .await
    }
}

/// Returns the snapshot of `recipe` if it opens. Removes the other snapshots that a node made by itself, the unfinished
/// ones, and then the layers that no snapshot refers to. What it cannot read, it leaves.
fn keep_only(recipe: &str, layers: &LayerDir, snapshots: &SnapshotDir) -> Result<Option<Snapshot>, Error> {
    let opens = |manifest: &Manifest| manifest.layers().all(|id| layers.stack(std::slice::from_ref(id), 0).is_ok());
    let (mut found, mut in_use, mut all_read) = (None, HashSet::new(), true);
    for id in snapshots.ids()? {
        match snapshots.load(&id) {
            Ok(Some(snapshot)) if snapshot.manifest.recipe.is_none() => {
                in_use.extend(snapshot.manifest.layers().cloned())
            }
            Ok(Some(snapshot)) if snapshot.manifest.recipe.as_deref() == Some(recipe) && opens(&snapshot.manifest) => {
                in_use.extend(snapshot.manifest.layers().cloned());
                found = Some(snapshot);
            }
            Ok(_) => snapshots.remove(&id)?,
            Err(error) => {
                tracing::warn!("a snapshot is passed over: {}", describe(&error));
                all_read = false;
            }
        }
    }
    if all_read {
        layers.retain(&in_use)?;
    }
    Ok(found)
}
