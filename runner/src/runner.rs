//! A runner from its start to its stop.

mod parts;

use std::{
    fs::File,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use hotbed_images::{
    Context, files,
    guest::Progress,
    oci::RegistrySettings,
    peers::PeerSettings,
    repository::{CacheSettings, RepositorySettings},
    store::{Configuration, Layout},
};
use hotbed_link::{Link, Listener};
use hotbed_protocol::Secret;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::parts::{assemble, launcher, lock, look_around};
use crate::{
    GuestSettings, LimitSettings, MemorySettings, NetworkSettings, Settings, api, base,
    build::{self, Works},
    confine::Confinement,
    departure::Departure,
    error::{Doing, Error, blocking},
    host::{self, Host},
    measure,
    net::egress::EgressProxies,
    node::Node,
    peers::Peers,
    pressure, recovery,
    report::Reporter,
    store, tunnel,
    tunnel::carrier::CarrierSettings,
};

/// What becomes of the running sandboxes when the runner is told to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnStop {
    /// They are paused, and the next start resumes them.
    Pause,
    /// They go on, with the store, and the next start adopts them.
    Leave,
}

/// What a runner is given.
pub struct Setup {
    /// The `[runner]` settings.
    pub settings: Settings,
    /// The `[guest]` settings.
    pub guest: GuestSettings,
    /// The `[network]` settings.
    pub network: NetworkSettings,
    /// The `[limits]` settings.
    pub limits: LimitSettings,
    /// The `[memory]` settings.
    pub memory: MemorySettings,
    /// The `[registries]` settings.
    pub registries: RegistrySettings,
    /// The `[repository]` settings.
    pub repository: RepositorySettings,
    /// The `[cache]` settings.
    pub cache: CacheSettings,
    /// What encrypts, in the repository, the snapshots that hold secrets.
    pub secret_key: Secret,
    /// Where the node keeps everything.
    pub data_dir: PathBuf,
    /// The statically linked envd that goes into the guest.
    pub envd: &'static [u8],
    /// Makes a command that runs [`hotbed_images::store::serve`] on the data directory that it is given.
    pub store_command: fn(&Path) -> Command,
    /// Makes a command that runs [`serve_egress`](crate::serve_egress) on the socket that it is given.
    pub egress_command: fn(&Path) -> Command,
    /// Shows the slow steps of the start.
    pub progress: Arc<dyn Progress + Send>,
    /// What a stop does to the sandboxes.
    pub on_stop: OnStop,
}

/// A runner that has its data directory to itself, and has chosen its VMM.
pub struct Runner {
    setup: Setup,
    host: Host,
    confinement: Confined,
    link: Link,
    peers: PeerSettings,
    leaves_within: Option<Duration>,
    _lock: File,
}

/// Removes the node's cgroups when the runner ends, however it does.
struct Confined(Arc<Confinement>);

impl Drop for Confined {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Runner {
    /// Checks the host and takes the data directory. It starts nothing.
    pub async fn open(mut setup: Setup) -> Result<Self, Error> {
        setup.settings.check().and(setup.guest.check()).map_err(Error::Setting)?;
        setup.network.check().and(setup.limits.check()).and(setup.memory.check()).map_err(Error::Setting)?;
        setup.repository.check_whole().and(setup.cache.check()).map_err(Error::Setting)?;
        host::require_root()?;
        host::require_devices()?;
        files::create_private_dir(&setup.data_dir.join("run"))?;
        setup.data_dir = setup.data_dir.canonicalize().context("find", &setup.data_dir)?;
        let lock = lock(&setup.data_dir)?;
        let assets_dir = setup.guest.assets_dir(&setup.data_dir);
        let host = Host::probe(&setup.settings, &setup.data_dir, &assets_dir, &*setup.progress).await?;
        let confinement = Confined(Arc::new(Confinement::open(&setup.limits, &setup.settings, &setup.data_dir)?));
        Ok(Self {
            setup,
            host,
            confinement,
            link: Link::default(),
            peers: PeerSettings::default(),
            leaves_within: None,
            _lock: lock,
        })
    }

    /// The same, serving only those whom `link` admits.
    pub fn with_link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// The same, with these settings for sharing chunks with other runners.
    pub fn with_peers(self, peers: PeerSettings) -> Self {
        Self { peers, ..self }
    }

    /// The same, which only drains its node and stops. It fails if anything is left after `limit`, which is then paused.
    pub fn leaving(self, limit: Duration) -> Self {
        Self { leaves_within: Some(limit), ..self }
    }

    /// The VMM, the disk export and the cgroups, with the reasons for them, as lines for the operator.
    pub fn summary(&self) -> Vec<String> {
        self.host.summary().into_iter().chain([self.confinement.0.summary()]).collect()
    }

    /// Takes over what the last run left, prepares `base`, and serves until `stop`.
    pub async fn serve(
        self,
        listener: TcpListener,
        pool_manager: SocketAddr,
        cluster_token: Secret,
        stop: CancellationToken,
    ) -> Result<(), Error> {
        let Self { _lock, mut setup, host, confinement, link, peers, leaves_within } = self;
        let drain_s = match (setup.on_stop, leaves_within) {
            (OnStop::Leave, None) => setup.settings.drain_on_stop_s,
            _ => 0,
        };
        // While the node drains, it works as if it had not been told to stop.
        let (told, stop) = (stop.clone(), if drain_s > 0 { CancellationToken::new() } else { stop });
        setup.on_stop = if drain_s > 0 || leaves_within.is_some() { OnStop::Pause } else { setup.on_stop };
        let (setup, address) = (Arc::new(setup), listener.local_addr().doing("read the listening address")?);
        let (own_setup, reporter) = (setup.clone(), Reporter::new(pool_manager, cluster_token.clone())?);
        let own_confinement = confinement.0.clone();
        let (library, predecessor) = blocking(move || look_around(&own_setup, &own_confinement)).await?;

        let (own_setup, stop_store) = (setup.clone(), CancellationToken::new());
        let command = Box::new(move || (own_setup.store_command)(&own_setup.data_dir));
        let (repository, cache, registries) = (setup.repository.clone(), setup.cache.clone(), setup.registries.clone());
        let recipe = store::Recipe {
            command,
            settings: Configuration { repository, cache, registries, secret_key: Some(setup.secret_key.clone()) },
        };
        let (store, supervise) =
            store::start(Layout::new(&setup.data_dir), predecessor, recipe, stop_store.clone()).await?;
        let mut proxies = None;
        let run = async {
            let _stop_store = stop_store.drop_guard();
            let carrier =
                link.is_encrypted().then(|| CarrierSettings { cluster_token: cluster_token.clone(), runner: address });
            let egress =
                EgressProxies::start(&setup.data_dir, &setup.network, carrier, setup.egress_command, store.clone());
            let egress = proxies.insert(egress.await?).clone();
            let launcher = launcher(&setup, &host, confinement.0.clone(), &library, store.clone(), egress.clone());
            let works = Works::new(&setup, pool_manager, cluster_token.clone())?;
            let place = (address, Peers::new(&peers, address, cluster_token.clone()));
            let node = Arc::new(assemble(&setup, host, launcher, library, works, place, stop.child_token())?);
            let departure = Departure { node: &node.id, data_dir: &setup.data_dir, reporter: &reporter };
            let depart = async {
                if let Some(limit) = leaves_within {
                    return departure.drain(limit).await;
                }
                told.run_until_cancelled(departure.come_back()).await;
                told.cancelled().await;
                if drain_s > 0
                    && let Err(error) = departure.drain(Duration::from_secs(drain_s.into())).await
                {
                    tracing::warn!("{error}");
                }
                Ok(())
            };
            let live = async {
                let interrupted = recovery::recover(&node).await?;
                let work = work(&node, &setup, interrupted, Listener::new(listener, link), cluster_token);
                // From here on it reports, whatever else it is busy with. Silence would have its node given up.
                let serve = async {
                    tokio::select! {
                        worked = work => worked,
                        departed = depart => departed,
                        () = reporter.keep_reporting(&node) => Ok(()),
                        () = reporter.keep_telling(&node.functions.logbook) => Ok(()),
                    }
                };
                let served = stop.run_until_cancelled(serve).await;
                let wound_down = wind_down(&node, &reporter).await;
                served.unwrap_or(Ok(())).and(wound_down)
            };
            tokio::select! { outcome = live => outcome, () = egress.keep_running() => Ok(()) }
        };
        let (outcome, ()) = tokio::join!(run, supervise);
        if let Some(proxies) = proxies.filter(|_| !store.is_needed()) {
            proxies.end_all().await;
        }
        outcome
    }
}

/// Serves the node's sandboxes, and meanwhile prepares `base`. It returns only after a failure.
async fn work(
    node: &Arc<Node>,
    setup: &Arc<Setup>,
    mut interrupted: Vec<recovery::Interrupted>,
    mut listener: Listener,
    cluster_token: Secret,
) -> Result<(), Error> {
    if node.launcher.store.connection().is_none() {
        interrupted.extend(recovery::replace_store(node).await?);
    }
    let prepare = async {
        let _base = match base::prepare(node, setup).await {
            Err(Error::Images(hotbed_images::Error::Cancelled)) => return std::future::pending().await,
            prepared => prepared?,
        };
        node.has_base.store(true, Ordering::Release);
        node.news.notify_one();
        build::recapture_recent(node).await;
        std::future::pending().await
    };
    let serve = async {
        // Requests wait in the listener's queue, so none finds these sandboxes paused.
        recovery::resume(interrupted).await;
        tunnel::lend::start(node.clone(), cluster_token.clone());
        let tunnels = listener.divert_tunnels();
        tokio::select! {
            served = axum::serve(listener, api::router(node.clone(), cluster_token)) => served.doing("serve"),
            () = node.launcher.egress.pass_tunnels(tunnels) => Ok(()),
            failure = prepare => failure,
        }
    };
    let announce_readiness = async {
        let mut readiness = node.library.enrollment.readiness();
        while readiness.changed().await.is_ok() {
            node.news.notify_one();
        }
    };
    tokio::select! {
        failure = serve => failure,
        () = announce_readiness => Ok(()),
        () = node.pool.keep_full(node) => Ok(()),
        () = node.library.keep_house(&node.works.registries) => Ok(()),
        () = pressure::keep_watch(node) => Ok(()),
        () = measure::keep_measuring(node) => Ok(()),
    }
}

/// Fails if anything that was to be saved is not on disk.
async fn wind_down(node: &Node, reporter: &Reporter) -> Result<(), Error> {
    node.stopping.cancel();
    node.pool.set_targets([]);
    node.tasks.close();
    node.tasks.wait().await;
    let unsaved = node.library.settle().await + node.unsaved.load(Ordering::Relaxed);
    // Without it, the pool manager learns the same from the first report of the next start.
    let (report, logbook) = (node.report(), &node.functions.logbook);
    let last_words = async { tokio::join!(reporter.send(&report), reporter.tell(logbook)) };
    let _ = tokio::time::timeout(Duration::from_secs(2), last_words).await;
    if unsaved == 0 { Ok(()) } else { Err(Error::LeftUnsaved(unsaved)) }
}
