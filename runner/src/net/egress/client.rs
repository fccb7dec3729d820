//! The runner's side of the egress proxies: its own, and those that earlier runners left with their VMs.

use std::{
    collections::HashMap,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use hotbed_images::{files, snapshot::hash, store::Connection};
use hotbed_link::descriptors;
use hotbed_protocol::VmId;
use parking_lot::Mutex;
use rustix::{
    net::sockopt::socket_peercred,
    process::{Pid, PidfdFlags, pidfd_open},
};
use tokio::{
    net::{TcpStream, UnixStream},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Reply, Request, Traffic, connect, receive, send};
use crate::{
    NetworkSettings,
    error::{Doing, Error, describe, longer},
    helper,
    process::Watched,
    store::Store,
    tunnel::carrier::CarrierSettings,
};

/// Has the socket of each proxy, in the data directory.
const SOCKETS: &str = "run/egress";
/// How long a call may take, with the wait for a proxy that replaces a dead one.
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// How long an earlier runner's proxy may take to say what it serves.
const LIST_LIMIT: Duration = Duration::from_secs(5);
const PASSED_AT_ONCE: usize = 64;

pub(crate) struct EgressProxies {
    dir: PathBuf,
    settings: NetworkSettings,
    carrier: Option<CarrierSettings>,
    /// Makes the command that runs a proxy on a socket.
    command: fn(&Path) -> Command,
    store: Arc<Store>,
    /// The one that new VMs get.
    own: watch::Sender<Option<Arc<Proxy>>>,
    earlier: Vec<Arc<Proxy>>,
    /// Which of those serves each namespace that has not been adopted yet.
    inherited: Mutex<HashMap<u64, Arc<Proxy>>>,
}

/// One proxy process.
struct Proxy {
    socket: PathBuf,
    pid: Pid,
    kill: CancellationToken,
    ended: CancellationToken,
    /// To this runner's own, the connection by which it knows that the runner lives.
    _lifeline: Option<UnixStream>,
}

/// One VM's place at a proxy. If that dies, the VM moves to the runner's own, and only its connections are lost.
pub(in crate::net) struct Attachment {
    proxies: Arc<EgressProxies>,
    vmm: Pid,
    namespace: u64,
    /// Locked during a call, so that the proxy hears of changes in their order.
    state: tokio::sync::Mutex<(Option<Arc<Proxy>>, Traffic)>,
    dropped: CancellationToken,
}

/// The store's FUSE connection, if a proxy has kept it. It blocks.
pub(crate) fn spare_connection(data_dir: &Path) -> Option<Connection> {
    let kept_by = |socket: &PathBuf| Connection::copy_from(socket_peercred(connect(socket).ok()?).ok()?.pid, 0).ok();
    files::entries(&data_dir.join(SOCKETS)).ok()?.iter().find_map(kept_by)
}

impl EgressProxies {
    /// Finds the proxies that earlier runners left, and starts this runner's. Those with other settings are ended, so
    /// that the present ones hold for every guest.
    pub(crate) async fn start(
        data_dir: &Path,
        settings: &NetworkSettings,
        carrier: Option<CarrierSettings>,
        command: fn(&Path) -> Command,
        store: Arc<Store>,
    ) -> Result<Arc<Self>, Error> {
        let dir = data_dir.join(SOCKETS);
        files::create_private_dir(&dir)?;
        let (mut earlier, mut inherited) = (Vec::new(), HashMap::new());
        for socket in files::entries(&dir)? {
            let Ok(proxy) = Proxy::find(&socket) else {
                files::remove(&socket)?;
                continue;
            };
            let is_alike = socket.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&digest(settings)));
            match timeout(LIST_LIMIT, call(&socket, &Request::List)).await {
                Ok(Ok((Ok(namespaces), _))) if is_alike => {
                    inherited.extend(namespaces.into_iter().map(|namespace| (namespace, proxy.clone())));
                    earlier.push(proxy);
                }
                _ => proxy.end().await,
            }
        }
        let (settings, own, inherited) = (settings.clone(), watch::Sender::new(None), Mutex::new(inherited));
        let proxies = Self { dir, settings, carrier, command, store, own, earlier, inherited };
        proxies.own.send_replace(Some(proxies.spawn().await?));
        Ok(Arc::new(proxies))
    }

    /// Replaces this runner's proxy whenever it dies, for as long as it is polled.
    pub(crate) async fn keep_running(&self) {
        let mut backoff = Duration::ZERO;
        loop {
            let own = self.own.borrow().clone();
            if let Some(own) = own {
                own.ended.cancelled().await;
                if !own.kill.is_cancelled() {
                    tracing::error!("the egress proxy ended, and its guests' connections with it");
                }
            }
            let next = self.spawn().await;
            if let Err(error) = &next {
                tracing::error!("cannot restart the egress proxy: {}", describe(error));
            }
            backoff = if next.is_ok() { Duration::ZERO } else { longer(backoff) };
            self.own.send_replace(next.ok());
            sleep(backoff).await;
        }
    }

    /// Passes each tunnel to this runner's proxy. The edge opens another in place of one that is dropped.
    pub(crate) async fn pass_tunnels(&self, mut tunnels: mpsc::Receiver<TcpStream>) {
        let pass = |socket: TcpStream| async move {
            let passed = async {
                let (_, proxy) = call(&self.living_own().await.socket, &Request::Carry).await?;
                descriptors::send(&proxy, &[socket.as_fd()])
            };
            if let Ok(Err(error)) = timeout(CALL_LIMIT, passed).await {
                tracing::debug!("the egress proxy takes no tunnel: {error}");
            }
        };
        stream::poll_fn(|cx| tunnels.poll_recv(cx)).for_each_concurrent(PASSED_AT_ONCE, pass).await;
    }

    /// Ends every proxy. No VM may need one.
    pub(crate) async fn end_all(&self) {
        join_all(self.all().iter().map(|proxy| proxy.end())).await;
    }

    pub(crate) fn pids(&self) -> Vec<Pid> {
        self.all().iter().map(|proxy| proxy.pid).collect()
    }

    fn all(&self) -> Vec<Arc<Proxy>> {
        self.earlier.iter().chain(&*self.own.borrow()).filter(|proxy| !proxy.ended.is_cancelled()).cloned().collect()
    }

    /// Has a namespace set up in the background, while its VMM starts.
    pub(in crate::net) fn attach(self: &Arc<Self>, vmm: Pid, namespace: u64) -> Arc<Attachment> {
        let state = (self.inherited.lock().remove(&namespace), Traffic::Unchanged).into();
        let dropped = CancellationToken::new();
        let attachment =
            Arc::new(Attachment { proxies: self.clone(), vmm, namespace, state, dropped: dropped.clone() });
        tokio::spawn(dropped.run_until_cancelled_owned(stay_attached(Arc::downgrade(&attachment))));
        attachment
    }

    async fn living_own(&self) -> Arc<Proxy> {
        let mut own = self.own.subscribe();
        loop {
            if let Some(proxy) = own.borrow_and_update().clone().filter(|proxy| !proxy.ended.is_cancelled()) {
                return proxy;
            }
            let _ = own.changed().await;
        }
    }

    async fn spawn(&self) -> Result<Arc<Proxy>, Error> {
        let socket = self.dir.join(format!("{}-{}", digest(&self.settings), VmId::random()));
        let configure = Request::Configure { settings: self.settings.clone(), carrier: self.carrier.clone() };
        let greet = || async {
            match call(&socket, &configure).await {
                Ok((reply, lifeline)) => reply.map(|_| Some(lifeline)).map_err(Error::Setting),
                Err(_) => Ok(None),
            }
        };
        let (command, connection) = ((self.command)(&socket), self.store.connection());
        let (child, lifeline) = helper::start("the egress proxy", command, connection.as_deref(), greet).await?;
        let pid = socket_peercred(&lifeline).doing("find the egress proxy")?.pid;
        Ok(Proxy::watch(socket, pid, Watched::Child(child), Some(lifeline)))
    }
}

impl Proxy {
    fn find(socket: &Path) -> Result<Arc<Self>, Error> {
        let process = || -> io::Result<_> {
            let pid = socket_peercred(connect(socket)?)?.pid;
            Ok((pid, pidfd_open(pid, PidfdFlags::empty())?))
        };
        let (pid, descriptor) = process().doing("find an egress proxy")?;
        Ok(Self::watch(socket.to_owned(), pid, Watched::other(descriptor)?, None))
    }

    fn watch(socket: PathBuf, pid: Pid, mut process: Watched, lifeline: Option<UnixStream>) -> Arc<Self> {
        let (kill, ended) = (CancellationToken::new(), CancellationToken::new());
        let (own_socket, own_kill, own_ended) = (socket.clone(), kill.clone(), ended.clone());
        tokio::spawn(async move {
            if own_kill.run_until_cancelled(process.wait()).await.is_none() {
                process.kill();
                process.wait().await;
            }
            let _ = files::remove(&own_socket);
            own_ended.cancel();
        });
        Arc::new(Self { socket, pid, kill, ended, _lifeline: lifeline })
    }

    async fn end(&self) {
        self.kill.cancel();
        self.ended.cancelled().await;
    }
}

impl Attachment {
    /// Returns once the change is in force.
    pub(in crate::net) async fn set(&self, traffic: Traffic) -> io::Result<()> {
        timeout(CALL_LIMIT, self.tell(Some(traffic))).await?.1
    }

    /// Sends `change`, or else what was last set. Also gives the proxy that answered.
    async fn tell(&self, change: Option<Traffic>) -> (Arc<Proxy>, io::Result<()>) {
        let (proxy, traffic) = &mut *self.state.lock().await;
        let wanted = change.unwrap_or_else(|| traffic.clone());
        let request =
            Request::Attach { vmm: self.vmm.as_raw_pid(), namespace: self.namespace, traffic: wanted.clone() };
        loop {
            let living = match proxy.clone().filter(|proxy| !proxy.ended.is_cancelled()) {
                Some(living) => living,
                None => proxy.insert(self.proxies.living_own().await).clone(),
            };
            match call(&living.socket, &request).await {
                Ok((Ok(_), _)) => {
                    *traffic = wanted;
                    return (living, Ok(()));
                }
                Ok((Err(refusal), _)) => return (living, Err(io::Error::other(refusal))),
                // It has died, or is short of descriptors.
                Err(_) => drop(timeout(longer(Duration::ZERO), living.ended.cancelled()).await),
            }
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// After a failure here, the next change tries again and reports it.
async fn stay_attached(attachment: Weak<Attachment>) {
    while let Some(attachment) = attachment.upgrade() {
        let (proxy, _) = attachment.tell(None).await;
        drop(attachment);
        proxy.ended.cancelled().await;
    }
}

async fn call(socket: &Path, request: &Request) -> io::Result<(Reply, UnixStream)> {
    let stream = connect(socket)?;
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;
    send(&mut stream, request).await?;
    Ok((receive(&mut stream).await?, stream))
}

/// Begins the name of each proxy that has these settings.
fn digest(settings: &NetworkSettings) -> String {
    hash(serde_json::json!(settings).to_string())[..12].to_owned()
}
