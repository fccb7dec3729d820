//! Accepts connections and hands them to Pingora. Pingora's own server is not used, because it binds the port itself,
//! takes over signals and ends the process.

use std::{io, num::NonZero, sync::Arc, time::Duration};

use hotbed_protocol::Secret;
use pingora_core::{
    apps::ServerApp,
    protocols::{TcpKeepalive, l4::stream::Stream},
    server::configuration::ServerConf,
};
use tokio::{net::TcpListener, runtime::Runtime, sync::watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{Settings, proxy::Edge};

/// How long a stop waits for the requests that are under way.
const STOP_GRACE: Duration = Duration::from_secs(2);
/// The pause after a failed accept, which is most often a lack of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// How many idle connections to guests and the pool manager are kept, for each thread.
const IDLE_UPSTREAMS: usize = 512;
/// Streams may be silent for ever, so only the kernel's probes find a client that has vanished.
const PROBES: TcpKeepalive = TcpKeepalive {
    idle: Duration::from_secs(120),
    interval: Duration::from_secs(30),
    count: 4,
    user_timeout: Duration::ZERO,
};

/// Serves `listener` until `stop` is cancelled, on threads of its own.
pub async fn serve(
    settings: Settings,
    listener: std::net::TcpListener,
    cluster_token: Secret,
    stop: CancellationToken,
) -> io::Result<()> {
    let threads = NonZero::new(settings.threads).map_or_else(std::thread::available_parallelism, Ok)?.get();
    let edge = Edge::new(settings.pool_manager, cluster_token).map_err(io::Error::other)?;
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(threads).thread_name("edge").enable_all().build()?;
    let accepting = runtime.spawn(accept(edge, listener, threads, stop));
    let _threads = Threads(Some(runtime));
    accepting.await?
}

/// Ends a runtime when dropped, without blocking: a plain drop is not allowed in async code.
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

async fn accept(
    edge: Edge,
    listener: std::net::TcpListener,
    threads: usize,
    stop: CancellationToken,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    // A sandbox may have to be looked up again, and then woken, before anything is sent.
    let conf =
        ServerConf { threads, upstream_keepalive_pool_size: IDLE_UPSTREAMS, max_retries: 3, ..Default::default() };
    let proxy = Arc::new(pingora_proxy::http_proxy(&Arc::new(conf), edge));
    let (stopping, shutdown) = watch::channel(false);
    let connections = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let mut stream = match accepted {
            Ok((socket, _)) => Stream::from(socket),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
                continue;
            }
        };
        // These fail only on a connection that is already broken.
        if stream.set_nodelay().and_then(|()| stream.set_keepalive(&PROBES)).is_ok() {
            let (proxy, shutdown) = (proxy.clone(), shutdown.clone());
            connections.spawn(async move { drop(proxy.process_new(Box::new(stream), &shutdown).await) });
        }
    }
    drop(listener);
    stopping.send_replace(true);
    proxy.cleanup().await;
    connections.close();
    let _ = tokio::time::timeout(STOP_GRACE, connections.wait()).await;
    Ok(())
}
