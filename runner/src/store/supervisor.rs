//! Keeping a store process running. When one dies, or is of another release, the next takes its exports over.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    process::Command,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use hotbed_images::store::{Client, Configuration, Connection, Layout};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::Store;
use crate::{
    error::{Doing, Error, blocking, describe, longer},
    helper,
    process::{Suspended, Watched, wait_until_gone},
};

/// How often the store is asked what its guests wait for.
const STALL_POLL: Duration = Duration::from_millis(500);

/// What it takes to start a store.
pub(crate) struct Recipe {
    /// Makes the command that runs one.
    pub(crate) command: Box<dyn Fn() -> Command + Send + Sync>,
    pub(crate) settings: Configuration,
}

/// What the last runner's store has left.
pub(crate) enum Predecessor {
    /// No mount, and so no VM that could go on.
    Nothing,
    /// It runs, with its mount if that can be taken over.
    Running(Pid, Option<Connection>),
    /// It has ended, and its guests wait.
    Dead(Connection),
}

impl Predecessor {
    /// `spare` finds the copy of the FUSE connection that another process has kept. It blocks.
    pub(crate) fn find(layout: &Layout, spare: impl FnOnce() -> Option<Connection>) -> Self {
        let client = Client::new(layout);
        match client.process().and_then(|process| Ok((process, client.connection(process)?))) {
            Ok((process, connection)) => Self::Running(process, connection),
            Err(_) => spare().map_or(Self::Nothing, Self::Dead),
        }
    }

    /// Ends a store whose program is not this one, so that a new one takes over. The VMMs in the folder `vms` stand
    /// still meanwhile, since an old kernel would fail the requests that the store has in hand. It blocks.
    pub(crate) fn make_way(self, vms: &Path) -> Result<Self, Error> {
        let (process, connection) = match self {
            Self::Running(process, Some(connection)) if !runs_this_program(process) => (process, connection),
            other => return Ok(other),
        };
        let descriptor = pidfd_open(process, PidfdFlags::empty()).doing("watch the store")?;
        let Some(_suspended) = Suspended::all_in(vms)? else {
            tracing::warn!("the store is not upgraded until the runner's next start, since a guest is waiting for it");
            return Ok(Self::Running(process, Some(connection)));
        };
        let _ = pidfd_send_signal(&descriptor, Signal::KILL);
        wait_until_gone(&descriptor, "ending the store")?;
        tracing::info!("a store of this release takes over");
        Ok(Self::Dead(connection))
    }
}

fn runs_this_program(process: Pid) -> bool {
    let file = |path: String| fs::metadata(path).map(|about| (about.dev(), about.ino())).ok();
    file(format!("/proc/{}/exe", process.as_raw_nonzero())) == file("/proc/self/exe".into())
}

struct Supervisor {
    layout: Layout,
    recipe: Recipe,
    store: Arc<Store>,
}

/// Uses the predecessor, or starts a store. The future that it returns starts another whenever that one dies, until
/// `stop`. Then it ends this runner's VMs, and the store unless others need it.
pub(crate) async fn start(
    layout: Layout,
    predecessor: Predecessor,
    recipe: Recipe,
    stop: CancellationToken,
) -> Result<(Arc<Store>, impl Future<Output = ()>), Error> {
    let needed = !matches!(predecessor, Predecessor::Nothing);
    let (running, connection) = match predecessor {
        Predecessor::Nothing => (None, None),
        Predecessor::Running(process, connection) => (Some(process), connection),
        Predecessor::Dead(connection) => (None, Some(connection)),
    };
    let (replacements, requests) = mpsc::channel(1);
    let store = Arc::new(Store {
        client: Client::new(&layout),
        kill_vms: CancellationToken::new(),
        vms: TaskTracker::new(),
        reserved_bytes: Arc::default(),
        memories: Default::default(),
        needed: needed.into(),
        connection: connection.map(Arc::new).into(),
        generation: 0.into(),
        stalls: watch::Sender::default(),
        replacements,
    });
    let supervisor = Supervisor { layout, recipe, store: store.clone() };
    let process = match running {
        Some(process) => {
            supervisor.configure().await?;
            Watched::other(pidfd_open(process, PidfdFlags::empty()).doing("watch the store")?)?
        }
        None => supervisor.spawn().await?,
    };
    Ok((store, supervisor.run(process, requests, stop)))
}

impl Supervisor {
    async fn run(
        self,
        mut process: Watched,
        requests: mpsc::Receiver<oneshot::Sender<Result<(), Error>>>,
        stop: CancellationToken,
    ) {
        // A VM cannot end while it waits for a store, so one is kept running until the last has.
        let vms_freed = async {
            stop.cancelled().await;
            self.store.kill_vms.cancel();
            self.store.vms.close();
            self.store.vms.wait().await;
        };
        tokio::select! {
            () = vms_freed => {}
            () = self.keep_running(&mut process, requests) => {}
            () = self.follow_stalls() => {}
        }
        if !self.store.is_needed()
            && let Err(error) = self.end(&mut process).await
        {
            tracing::error!("cannot clean up after the store: {}", describe(&error));
        }
    }

    async fn keep_running(
        &self,
        process: &mut Watched,
        mut requests: mpsc::Receiver<oneshot::Sender<Result<(), Error>>>,
    ) {
        loop {
            tokio::select! {
                exit = process.wait() => tracing::error!("the store ended ({}); guests wait for the next", exit.status),
                Some(reply) = requests.recv() => {
                    let replaced = async {
                        self.end(process).await?;
                        *process = self.spawn().await?;
                        Ok(())
                    };
                    let _ = reply.send(replaced.await);
                    continue;
                }
            }
            if self.store.connection().is_none() {
                tracing::error!("that store could not be taken over, so its VMs are lost");
                self.store.kill_vms.cancel();
                let _ = self.end(process).await;
            }
            let mut backoff = Duration::ZERO;
            *process = loop {
                match self.spawn().await {
                    Ok(next) => break next,
                    Err(error) => tracing::error!("cannot restart the store: {}", describe(&error)),
                }
                backoff = longer(backoff);
                sleep(backoff).await;
            };
        }
    }

    async fn follow_stalls(&self) {
        loop {
            let (client, reserved_bytes) =
                (self.store.client.clone(), self.store.reserved_bytes.load(Ordering::Relaxed));
            if let Ok(stalls) = blocking(move || client.stalls(reserved_bytes)).await {
                self.store.stalls.send_if_modified(|known| std::mem::replace(known, stalls) != *known);
            }
            sleep(STALL_POLL).await;
        }
    }

    async fn spawn(&self) -> Result<Watched, Error> {
        let inherited = self.store.connection();
        let greet = || {
            let client = self.store.client.clone();
            blocking(move || client.process().ok().map(|process| client.connection(process)).transpose())
        };
        match helper::start("the store", (self.recipe.command)(), inherited.as_deref(), greet).await {
            Ok((child, connection)) => {
                *self.store.connection.lock() = inherited.or(connection.map(Arc::new));
                self.store.generation.fetch_add(1, Ordering::SeqCst);
                let mut process = Watched::Child(child);
                if let Err(error) = self.configure().await {
                    process.kill();
                    process.wait().await;
                    return Err(error);
                }
                Ok(process)
            }
            Err(error) if inherited.is_some() => Err(error),
            Err(error) => self.layout.clean().map_err(Into::into).and(Err(error)),
        }
    }

    /// Only this supervisor would replace a store that dies meanwhile, so the call does not wait for one.
    async fn configure(&self) -> Result<(), Error> {
        let (client, settings) = (self.store.client.clone(), self.recipe.settings.clone());
        blocking(move || client.configure(&settings)).await
    }

    /// Ends the store, and frees what it leaves. No VM may need it.
    async fn end(&self, process: &mut Watched) -> Result<(), Error> {
        process.kill();
        process.wait().await;
        *self.store.connection.lock() = None;
        let layout = self.layout.clone();
        blocking(move || layout.clean()).await
    }
}
