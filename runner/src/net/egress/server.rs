//! The egress proxy's process.

use std::{collections::HashMap, io, path::Path, sync::Arc, time::Duration};

use hotbed_images::{Context, files};
use hotbed_link::descriptors;
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::{TcpStream, UnixListener, UnixStream},
    sync::{OnceCell, watch},
    time::{sleep, timeout},
};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{Reply, Request, Traffic, receive, send, split};
use crate::{
    error::{Doing, Error, describe},
    net::{
        Namespace, Uplink,
        exit::{Exit, Rules},
        link::Link,
        relay,
    },
    process::Watched,
    tunnel::carrier::Carrier,
};

/// A runner that has not configured its proxy by then has died.
const CONFIGURE_LIMIT: Duration = Duration::from_secs(60);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

struct Proxy {
    uplink: Arc<Uplink>,
    /// By the inodes of their namespaces.
    guests: Mutex<HashMap<u64, Arc<Guest>>>,
    carrier: Option<Carrier>,
    /// One task for each guest, which ends with its VMM, and one for each tunnel.
    duties: TaskTracker,
}

struct Guest {
    namespace: Namespace,
    link: OnceCell<Arc<Link>>,
    /// There while the way out is open. The guest's flows end with it.
    relay: Mutex<Option<Relay>>,
}

struct Relay {
    rules: watch::Sender<Arc<Rules>>,
    _task: AbortOnDropHandle<()>,
}

/// Runs an egress proxy on the socket at this path, until its runner and all of its VMs have ended.
pub async fn serve_egress(socket: &Path) -> Result<(), Error> {
    let listen = || {
        let (dir, name) = split(socket)?;
        let listener = files::listen(dir, name)?;
        listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener))
    };
    let served = serve(listen().context("listen on", socket)?).await;
    files::remove(socket)?;
    served.doing("serve as the egress proxy")
}

async fn serve(listener: UnixListener) -> io::Result<()> {
    let (mut runner, _) = timeout(CONFIGURE_LIMIT, listener.accept()).await??;
    let Request::Configure { settings, carrier } = receive(&mut runner).await? else {
        return Err(io::Error::other("the first call is not its settings"));
    };
    let uplink = Uplink::new(&settings).map_err(|error| describe(&error));
    let reply: Reply = uplink.as_ref().map(|_| Vec::new()).map_err(Clone::clone);
    send(&mut runner, &reply).await?;
    let Ok(uplink) = uplink else { return Ok(()) };
    let carrier = carrier.as_ref().map(Carrier::new).transpose()?;
    let proxy = Arc::new(Proxy { uplink, guests: Mutex::default(), carrier, duties: TaskTracker::new() });
    let answer = async {
        loop {
            match listener.accept().await {
                Ok((caller, _)) => drop(tokio::spawn(proxy.clone().answer(caller))),
                Err(_) => sleep(ACCEPT_BACKOFF).await,
            }
        }
    };
    let unneeded = async {
        let _ = runner.read_u8().await;
        proxy.duties.close();
        proxy.duties.wait().await;
    };
    tokio::select! { () = answer => {} () = unneeded => {} }
    Ok(())
}

impl Proxy {
    async fn answer(self: Arc<Self>, mut caller: UnixStream) -> io::Result<()> {
        let reply: Reply = match receive(&mut caller).await? {
            Request::Configure { .. } => Err("it has its settings already".into()),
            Request::Carry => return self.duties.track_future(self.carry(caller)).await,
            Request::List => Ok(self.guests.lock().keys().copied().collect()),
            Request::Attach { vmm, namespace, traffic } => {
                self.attach(vmm, namespace, traffic).await.map(|()| Vec::new()).map_err(|error| error.to_string())
            }
        };
        send(&mut caller, &reply).await
    }

    async fn carry(&self, mut runner: UnixStream) -> io::Result<()> {
        let carrier = self.carrier.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        send(&mut runner, &Reply::Ok(Vec::new())).await?;
        let (_, mut passed) = runner.async_io(Interest::READABLE, || descriptors::receive(&runner)).await?;
        drop(runner);
        carrier.serve(TcpStream::from_std(passed.pop().ok_or(io::ErrorKind::UnexpectedEof)?.into())?).await
    }

    async fn attach(self: &Arc<Self>, vmm: i32, namespace: u64, traffic: Traffic) -> io::Result<()> {
        let guest = self.guest(vmm, namespace)?;
        let link = guest.link(&self.uplink).await?;
        match (&mut *guest.relay.lock(), traffic) {
            (_, Traffic::Unchanged) => {}
            (relay, Traffic::Cut) => *relay = None,
            (Some(relay), Traffic::Allowed(egress)) if relay.rules.borrow().egress == egress => {}
            (Some(relay), Traffic::Allowed(egress)) => drop(relay.rules.send_replace(Rules::new(&egress))),
            (closed @ None, Traffic::Allowed(egress)) => {
                let (rules, watched) = watch::channel(Rules::new(&egress));
                let exit = Exit::new(self.uplink.clone(), link, watched);
                *closed = Some(Relay { rules, _task: AbortOnDropHandle::new(tokio::spawn(relay::serve(exit))) });
            }
        }
        Ok(())
    }

    fn guest(self: &Arc<Self>, vmm: i32, inode: u64) -> io::Result<Arc<Guest>> {
        let mut guests = self.guests.lock();
        if let Some(guest) = guests.get(&inode) {
            return Ok(guest.clone());
        }
        let vmm = Pid::from_raw(vmm).ok_or(io::ErrorKind::InvalidInput)?;
        let (process, namespace) = (pidfd_open(vmm, PidfdFlags::empty())?, Namespace::of(vmm)?);
        // Another process may have the pid by now, and the guests' ruleset must never reach its namespace.
        if namespace.inode != inode {
            return Err(io::Error::other("its VMM has ended"));
        }
        let (mut process, proxy) = (Watched::other(process).map_err(io::Error::other)?, self.clone());
        self.duties.spawn(async move {
            process.wait().await;
            proxy.guests.lock().remove(&inode);
        });
        let guest = Arc::new(Guest { namespace, link: OnceCell::new(), relay: Mutex::default() });
        guests.insert(inode, guest.clone());
        Ok(guest)
    }
}

impl Guest {
    async fn link(self: &Arc<Self>, uplink: &Arc<Uplink>) -> io::Result<Arc<Link>> {
        let open = || async {
            let (guest, uplink) = (self.clone(), uplink.clone());
            let open = move || guest.namespace.visit(|| Link::open(&uplink.ruleset, uplink.settings.max_flows));
            tokio::task::spawn_blocking(open).await?.map(Arc::new)
        };
        self.link.get_or_try_init(open).await.cloned()
    }
}
