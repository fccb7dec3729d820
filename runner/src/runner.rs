//! A runner from its start to its stop.

use std::{
    fs::{self, File, TryLockError},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use axum::serve::ListenerExt;
use hotbed_images::{Context, files, guest::Progress, layer::LayerDir, snapshot::SnapshotDir, store::Layout};
use hotbed_protocol::{NodeId, Secret};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{
    GuestSettings, Settings, api,
    base::Ingredients,
    error::{Doing, Error, blocking},
    host::{self, Host},
    node::Node,
    report::Reporter,
    store::{self, CurrentStore},
    vm::{self, Launcher},
};

const NODE_ID_FILE: &str = "node-id";

/// What a runner is given.
pub struct Setup {
    /// The `[runner]` settings.
    pub settings: Settings,
    /// The `[guest]` settings.
    pub guest: GuestSettings,
    /// Where the node keeps everything.
    pub data_dir: PathBuf,
    /// The statically linked envd that goes into the guest.
    pub envd: &'static [u8],
    /// Makes a command that runs [`hotbed_images::store::serve`] on the data directory that it is given.
    pub store_command: fn(&Path) -> Command,
    /// Shows the slow steps of the start.
    pub progress: Arc<dyn Progress + Send>,
}

/// A runner that has its data directory to itself, and has chosen its VMM.
pub struct Runner {
    setup: Setup,
    host: Host,
    _lock: File,
}

impl Runner {
    /// Checks the host and takes the data directory. It starts nothing.
    pub async fn open(mut setup: Setup) -> Result<Self, Error> {
        setup.settings.check().map_err(Error::Setting)?;
        setup.guest.check().map_err(Error::Setting)?;
        host::require_root()?;
        host::require_devices()?;
        files::create_private_dir(&setup.data_dir.join("run"))?;
        setup.data_dir = setup.data_dir.canonicalize().context("find", &setup.data_dir)?;
        let lock = lock(&setup.data_dir)?;
        let host = Host::probe(&setup.settings, &setup.guest.assets_dir(&setup.data_dir), &*setup.progress).await?;
        Ok(Self { setup, host, _lock: lock })
    }

    /// The VMM and the disk export, with the reasons for them, as lines for the operator.
    pub fn summary(&self) -> Vec<String> {
        self.host.summary()
    }

    /// Frees what the last run left, prepares `base`, and serves until `stop`. Then it ends every VM and the store.
    pub async fn serve(
        self,
        listener: TcpListener,
        pool_manager: SocketAddr,
        cluster_token: Secret,
        stop: CancellationToken,
    ) -> Result<(), Error> {
        let Self { setup, host, _lock } = self;
        let (data_dir, guest, envd, progress) =
            (setup.data_dir.clone(), setup.guest.clone(), setup.envd, setup.progress.clone());
        let gathered = blocking(move || {
            vm::free_leftovers(&vms_dir(&data_dir))?;
            store::end(&Layout::new(&data_dir))?;
            Ingredients::gather(guest, &data_dir, envd, &*progress)
        });
        let ingredients = match gathered.await {
            Err(Error::Images(hotbed_images::Error::Cancelled)) => return Ok(()),
            other => other?,
        };

        let (data_dir, store_command, stop_store) =
            (setup.data_dir.clone(), setup.store_command, CancellationToken::new());
        let command = Box::new(move || store_command(&data_dir));
        let (store, supervise) = store::start(Layout::new(&setup.data_dir), command, stop_store.clone()).await?;
        let run = async {
            let _stop_store = stop_store.drop_guard();
            let address = listener.local_addr().doing("read the listening address")?;
            match stop.run_until_cancelled(prepare(setup, host, ingredients, store, address, stop.clone())).await {
                Some(node) => run(Arc::new(node?), listener, pool_manager, cluster_token).await,
                None => Ok(()),
            }
        };
        tokio::join!(run, supervise).0
    }
}

async fn prepare(
    setup: Setup,
    host: Host,
    ingredients: Ingredients,
    store: CurrentStore,
    address: SocketAddr,
    stopping: CancellationToken,
) -> Result<Node, Error> {
    let Setup { settings, data_dir, progress, .. } = setup;
    let launcher = Arc::new(Launcher {
        vmm: host.vmm.clone(),
        transport: host.transport,
        store,
        dir: vms_dir(&data_dir),
        jail_uid: settings.jail_uid,
        min_free_memory_mib: settings.min_free_memory_mib,
        patience: Duration::from_secs(settings.boot_timeout_s.into()),
    });
    let layers = Arc::new(LayerDir::new(Layout::new(&data_dir).layers));
    let base =
        ingredients.snapshot(&launcher, layers, SnapshotDir::new(data_dir.join("snapshots")), &*progress).await?;
    Ok(Node {
        id: node_id(&data_dir)?,
        address,
        host,
        max_sandboxes: settings.max_sandboxes,
        launcher,
        snapshots: [(base.id.clone(), Arc::new(base))].into(),
        pool: Default::default(),
        stopping,
        tasks: Default::default(),
        news: Default::default(),
        sandboxes: Default::default(),
    })
}

async fn run(node: Arc<Node>, listener: TcpListener, pool_manager: SocketAddr, token: Secret) -> Result<(), Error> {
    let reporter = Reporter::new(pool_manager, token.clone())?;
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::select! {
        served = axum::serve(listener, api::router(node.clone(), token)) => served.doing("serve")?,
        () = node.pool.keep_full(&node.launcher, || node.news.notify_one()) => {}
        () = reporter.keep_reporting(&node) => {}
        () = node.stopping.cancelled() => {}
    }
    node.tasks.close();
    node.tasks.wait().await;
    // Without it, the pool manager learns the same from the first report of the next start.
    let _ = tokio::time::timeout(Duration::from_secs(2), reporter.report(&node)).await;
    Ok(())
}

fn vms_dir(data_dir: &Path) -> PathBuf {
    data_dir.join("run/vms")
}

fn lock(data_dir: &Path) -> Result<File, Error> {
    let path = data_dir.join("run/lock");
    let file = File::create(&path).context("create", &path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::DataDirInUse(data_dir.to_owned())),
        locked => Ok(locked.map(|()| file).context("lock", &path)?),
    }
}

fn node_id(data_dir: &Path) -> Result<NodeId, Error> {
    let path = data_dir.join(NODE_ID_FILE);
    if !path.exists() {
        files::write_durably(data_dir, NODE_ID_FILE, NodeId::random().as_str().as_bytes())?;
    }
    let text = fs::read_to_string(&path).context("read", &path)?;
    Ok(text.trim().parse().map_err(std::io::Error::other).context("read", &path)?)
}
