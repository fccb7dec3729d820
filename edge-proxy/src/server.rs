//! Accepts connections, and shares them out among threads. Pingora's own server is not used, because it binds the port
//! itself, takes over signals and ends the process.

use std::{
    future::pending,
    io,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    num::NonZero,
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use hotbed_link::Link;
use hotbed_observe::{Role, Scrapes, names};
use hotbed_protocol::Secret;
use rustix::net::SocketFlags;
use socket2::{SockRef, TcpKeepalive};
use tokio::{io::unix::AsyncFd, runtime::Handle, sync::Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Handover, Settings, Tls,
    connection::{self, Shared},
    proxy::Edge,
};

/// How long a stop waits for the requests that are under way.
const STOP_GRACE: Duration = Duration::from_secs(2);
/// The pause after a failed accept, which is most often a lack of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// Streams may be silent for ever, so only the kernel's probes find a client that has vanished.
const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(120)).with_interval(Duration::from_secs(30)).with_retries(4);

/// Where clients come in.
#[derive(Debug)]
pub struct Door {
    /// The one port.
    pub listener: TcpListener,
    /// With it, the port speaks nothing but TLS.
    pub tls: Option<Tls>,
    /// With it, another edge can take the port over.
    pub handover: Option<Handover>,
}

/// A thread with a runtime of its own. A connection stays on its thread, so a request wakes no other.
#[derive(Clone)]
struct Worker {
    runtime: Handle,
    connections: TaskTracker,
}

impl Worker {
    fn start(until: CancellationToken) -> io::Result<Self> {
        let (started, runtime) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("edge".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) if started.send(Ok(runtime.handle().clone())).is_ok() => {
                    runtime.block_on(until.cancelled())
                }
                outcome => drop(started.send(outcome.map(|runtime| runtime.handle().clone()))),
            }
        })?;
        Ok(Self { runtime: runtime.recv().map_err(io::Error::other)??, connections: TaskTracker::new() })
    }
}

/// Serves on threads of its own until `stop` is cancelled, or until another edge has taken over and this one has drained.
pub fn serve(
    settings: Settings,
    door: Door,
    cluster_token: Secret,
    stop: CancellationToken,
) -> BoxFuture<'static, io::Result<()>> {
    serve_with(settings, door, cluster_token, Link::default(), stop)
}

/// Like [`serve`], and reaches runners over `link`.
pub fn serve_with(
    settings: Settings,
    door: Door,
    cluster_token: Secret,
    link: Link,
    stop: CancellationToken,
) -> BoxFuture<'static, io::Result<()>> {
    // Boxed, or the whole edge would be compiled again with each crate that awaits it.
    Box::pin(run(settings, door, cluster_token, link, stop))
}

async fn run(
    settings: Settings,
    door: Door,
    cluster_token: Secret,
    link: Link,
    stop: CancellationToken,
) -> io::Result<()> {
    let ended = CancellationToken::new();
    let _end_threads = ended.drop_guard_ref();
    let threads = NonZero::new(settings.threads).map_or_else(std::thread::available_parallelism, Ok)?.get();
    let workers = (0..threads).map(|_| Worker::start(ended.clone())).collect::<io::Result<Vec<_>>>()?;
    let shared = Arc::new(Shared {
        edge: Edge::new(&settings, cluster_token, link)?,
        tls: door.tls.as_ref().map(Tls::acceptor),
        draining: stop.child_token(),
        stopping: stop.clone(),
    });

    let (first, kept) = (&workers[0].runtime, shared.clone());
    first.spawn(async move { kept.edge.keep_house().await });
    if let Some(tls) = door.tls {
        first.spawn(tls.keep_fresh());
    }
    let (mut scrapes, counted) = (Scrapes::of(Role::Edge), workers.clone());
    first.spawn(shared.draining.clone().run_until_cancelled_owned(async move {
        loop {
            scrapes.next().await;
            let open: usize = counted.iter().map(|worker| worker.connections.len()).sum();
            metrics::gauge!(names::EDGE_CONNECTIONS).set(open as f64);
        }
    }));
    let limit = settings.max_connections.get() as usize;
    first.spawn(attend(door.listener, door.handover, shared.clone(), workers.clone(), limit)).await??;

    shared.draining.cancel();
    let drained = || {
        join_all(workers.iter().map(|worker| {
            worker.connections.close();
            worker.connections.wait()
        }))
    };
    let open = || workers.iter().map(|worker| worker.connections.len()).sum::<usize>();
    if !stop.is_cancelled() {
        let drain = Duration::from_secs(settings.drain_s.into());
        tracing::info!("another edge has taken over; serving {} connections for up to {drain:?} more", open());
        if let Some(Err(_)) = stop.run_until_cancelled(tokio::time::timeout(drain, drained())).await {
            tracing::warn!("edge.drain_s is over; closing {} connections", open());
            return Ok(());
        }
    }
    let _ = tokio::time::timeout(STOP_GRACE, drained()).await;
    Ok(())
}

/// Accepts clients until the edge stops or is taken over.
async fn attend(
    listener: TcpListener,
    handover: Option<Handover>,
    shared: Arc<Shared>,
    workers: Vec<Worker>,
    limit: usize,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    // Accepted sockets inherit these.
    SockRef::from(&listener).set_tcp_nodelay(true)?;
    SockRef::from(&listener).set_tcp_keepalive(&PROBES)?;
    // SAFETY: a listener owns its descriptor, and never changes it.
    let listener = unsafe { AsyncFd::register(listener) }?;
    let places = Arc::new(Semaphore::new(limit));
    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.async_io(tokio::io::Interest::READABLE, accept).await {
                Ok((socket, peer)) => {
                    let worker = workers.iter().min_by_key(|worker| worker.connections.len()).unwrap_or(&workers[0]);
                    let shared = shared.clone();
                    let serve = async move {
                        let _place = place;
                        // A connection that fails has nobody left to tell.
                        let _ = connection::serve(socket, peer, shared).await;
                    };
                    worker.connections.spawn_on(serve, &worker.runtime);
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    };
    let succeeded = async {
        match handover {
            Some(handover) => handover.until_succeeded(listener.as_fd()).await,
            None => pending().await,
        }
    };
    tokio::select! {
        () = accepting => Ok(()),
        () = shared.stopping.cancelled() => Ok(()),
        outcome = succeeded => outcome,
    }
}

fn accept(listener: &TcpListener) -> io::Result<(TcpStream, IpAddr)> {
    let (socket, peer) = rustix::net::acceptfrom_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
    let peer = SocketAddr::try_from(peer.ok_or(io::ErrorKind::NotConnected)?)?;
    Ok((socket.into(), peer.ip()))
}
