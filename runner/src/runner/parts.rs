//! Making a node's parts from its settings and its data directory.

use std::{
    fs::{self, File, TryLockError},
    net::SocketAddr,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use hotbed_images::{Context, files, store::Layout};
use hotbed_protocol::NodeId;
use rustix::process::Signal;
use tokio::sync::{Semaphore, SetOnce};
use tokio_util::sync::CancellationToken;

use super::Setup;
use crate::{
    admission::Admission,
    build::Works,
    confine::Confinement,
    error::Error,
    host::Host,
    library::{Library, Plan},
    net::egress::{EgressProxies, spare_connection},
    node::Node,
    peers::Peers,
    process::Recorded,
    store::{Predecessor, Store},
    vm::{self, Launcher},
};

const NODE_ID_FILE: &str = "node-id";
/// Counts the runner's starts. Each one's revisions begin above those of the one before.
const STARTS_FILE: &str = "starts";
const REVISION_BITS_OF_A_START: u32 = 40;

/// Finds what is stored, and what is left of the last store. It blocks.
pub(super) fn look_around(setup: &Setup, confinement: &Confinement) -> Result<(Library, Predecessor), Error> {
    let (layout, vms) = (Layout::new(&setup.data_dir), vms_dir(&setup.data_dir));
    let predecessor = Predecessor::find(&layout, || spare_connection(&setup.data_dir));
    if matches!(predecessor, Predecessor::Nothing) {
        // A VMM cannot end while it waits for a block device, nor a block device go while a VMM has it open.
        Recorded::all_in(&vms)?.iter().for_each(|vmm| vmm.signal(Signal::KILL));
        layout.clean()?;
        files::entries(&vms)?.iter().try_for_each(|dir| vm::free(dir))?;
    }
    vm::sweep(confinement, &vms);
    let library = Library::open(Plan {
        data_dir: setup.data_dir.clone(),
        node: update(&setup.data_dir, NODE_ID_FILE, |id: Option<NodeId>| id.is_none().then(NodeId::random))?,
        max_layers: setup.settings.max_layers,
        repository: &setup.repository,
        cache: &setup.cache,
        secret_key: Some(setup.secret_key.clone()),
    })?;
    Ok((library, predecessor.make_way(&vms)?))
}

pub(super) fn launcher(
    setup: &Setup,
    host: &Host,
    confinement: Arc<Confinement>,
    library: &Library,
    store: Arc<Store>,
    egress: Arc<EgressProxies>,
) -> Launcher {
    let Setup { settings, data_dir, .. } = setup;
    Launcher {
        platforms: host.platforms.clone(),
        transport: host.transport,
        store,
        layers: library.layers.clone(),
        boot: SetOnce::new(),
        dir: vms_dir(data_dir),
        egress,
        confinement,
        min_free_memory_mib: settings.min_free_memory_mib,
        patience: Duration::from_secs(settings.boot_timeout_s.into()),
        freeze_limit: Duration::from_millis(settings.freeze_timeout_ms.into()),
        staging: Arc::new(Semaphore::new(settings.staging_mib as usize)),
        // Staging in memory is right on every filesystem, and a full disk must not keep the node from starting.
        exact_holes: library.layers.dir.has_exact_holes().unwrap_or(false),
        first_reads: Arc::default(),
    }
}

pub(super) fn assemble(
    setup: &Setup,
    host: Host,
    launcher: Launcher,
    library: Library,
    works: Works,
    (address, peers): (SocketAddr, Peers),
    stopping: CancellationToken,
) -> Result<Node, Error> {
    let Setup { settings, data_dir, .. } = setup;
    let starts = update(data_dir, STARTS_FILE, |starts: Option<u64>| Some(starts.unwrap_or(0) + 1))?;
    Ok(Node {
        id: library.node.clone(),
        address,
        labels: settings.labels.clone(),
        peers,
        host,
        admission: Admission::new(
            settings.clone(),
            setup.memory.clone(),
            data_dir.clone(),
            launcher.store.reserved_bytes.clone(),
        ),
        launcher: Arc::new(launcher),
        library: Arc::new(library),
        pool: Default::default(),
        functions: Default::default(),
        works,
        linger: Duration::from_millis(settings.pause_linger_ms.into()),
        on_stop: setup.on_stop,
        stopping,
        tasks: Default::default(),
        news: Default::default(),
        revision: (starts << REVISION_BITS_OF_A_START).into(),
        has_base: false.into(),
        unsaved: 0.into(),
        sandboxes: Default::default(),
    })
}

fn vms_dir(data_dir: &Path) -> PathBuf {
    data_dir.join("run/vms")
}

pub(super) fn lock(data_dir: &Path) -> Result<File, Error> {
    let path = data_dir.join("run/lock");
    let file = File::create(&path).context("create", &path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::DataDirInUse(data_dir.to_owned())),
        locked => Ok(locked.map(|()| file).context("lock", &path)?),
    }
}

/// The value in a small file, after `change` has had the chance to replace it. It must replace a missing one.
fn update<T>(dir: &Path, name: &str, change: impl FnOnce(Option<T>) -> Option<T>) -> Result<T, Error>
where
    T: FromStr<Err: std::error::Error + Send + Sync + 'static> + ToString,
{
    let path = dir.join(name);
    let read = || {
        fs::read_to_string(&path)
            .and_then(|text| text.trim().parse().map_err(std::io::Error::other))
            .context("read", &path)
    };
    if let Some(new) = change(path.exists().then(read).transpose()?) {
        files::write_durably(dir, name, new.to_string().as_bytes())?;
    }
    Ok(read()?)
}
