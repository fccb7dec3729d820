//! A VM's network: a namespace of its own, with one tap in it.
//!
//! The namespace has no name and no link to the host's. It ends, tap and all, with the last descriptor and process that
//! hold it, so there is never anything to clean up. No packet leaves it: the [egress proxy](egress) takes the guest's
//! flows there, and makes those that are allowed again from its own namespace.

mod datagram;
mod dns;
pub(crate) mod egress;
mod exit;
mod inspect;
mod link;
mod names;
mod netfilter;
mod pace;
mod packet;
mod policy;
mod relay;
mod ruleset;
mod settings;
mod tap;
mod tcp;

use std::{
    fs::{self, File},
    io,
    net::SocketAddr,
    os::{
        fd::{AsFd, FromRawFd},
        unix::fs::MetadataExt,
    },
    sync::Arc,
};

use hotbed_protocol::{guest::GUEST_ADDR, network::Egress};
use rustix::{
    process::{Pid, Resource, getrlimit},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};
pub use settings::NetworkSettings;
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::Semaphore,
};

use self::{
    egress::{Attachment, EgressProxies, Traffic},
    link::Link,
    names::Names,
    policy::NodePolicy,
    ruleset::Queueing,
};
use crate::error::{Doing, Error};

pub(crate) const TAP: &str = "tap0";
const THIS_NAMESPACE: &str = "/proc/thread-self/ns/net";
const NAMES_OF_A_NODE: usize = 200_000;

/// What the guests of one egress proxy share.
pub(crate) struct Uplink {
    settings: NetworkSettings,
    policy: NodePolicy,
    /// The netlink messages that put the policy in a namespace.
    ruleset: Vec<u8>,
    flows: Arc<Semaphore>,
    /// What the node's resolvers have told any guest. A restored guest may remember it.
    names: Names,
}

impl Uplink {
    /// Fails if the host's kernel cannot give a guest its network.
    pub(crate) fn new(settings: &NetworkSettings) -> Result<Arc<Self>, Error> {
        let policy = NodePolicy::new(settings);
        let ruleset = std::thread::scope(|scope| scope.spawn(|| rehearse(&policy)).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        // A flow has two descriptors, and flows get a quarter of them.
        let affordable = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |files| files / 8);
        let flows = Arc::new(Semaphore::new(affordable.min(settings.max_node_flows.into()) as usize));
        Ok(Arc::new(Self { settings: settings.clone(), policy, ruleset, flows, names: Names::new(NAMES_OF_A_NODE) }))
    }
}

/// Sets a link up with no guest, and returns the ruleset that this kernel takes. The thread is of no use afterwards.
fn rehearse(policy: &NodePolicy) -> Result<Vec<u8>, Error> {
    enter_new_namespace(0).doing("make a network namespace with a tap")?;
    let attempt = |queueing| {
        let ruleset = ruleset::encode(policy, queueing);
        Link::open(&ruleset, 1).map(|_| ruleset)
    };
    attempt(Queueing::Native).or_else(|_| attempt(Queueing::Xtables)).map_err(|error| Error::Host {
        problem: format!("the kernel cannot filter the guests' traffic: {error}"),
        fix:
            "it needs nf_tables, nft_tproxy, nft_reject_ipv4, nfnetlink_queue, and either nft_queue or nft_compat with \
              xt_NFQUEUE, built in or as modules that can be loaded"
                .into(),
    })
}

fn enter_new_namespace(tap_owner: u32) -> io::Result<()> {
    // SAFETY: only `UnshareFlags::FILES` can invalidate what other threads hold.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    // Guests have no IPv6, and the host's own chatter would wake idle ones. A kernel without it has no such file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    tap::create(tap_owner)?;
    tap::configure()
}

/// A network namespace, which lasts at least as long as this.
pub(crate) struct Namespace {
    file: File,
    /// Tells it from every other that exists.
    inode: u64,
}

/// One VM's network, as its runner uses it.
pub(crate) struct NetSlot {
    namespace: Namespace,
    egress: Arc<Attachment>,
}

impl NetSlot {
    /// The slot of the VMM that runs in `namespace`. An earlier runner's VM keeps the egress that it has.
    pub(crate) fn new(namespace: Namespace, vmm: Pid, proxies: &Arc<EgressProxies>) -> Self {
        Self { egress: proxies.attach(vmm, namespace.inode), namespace }
    }

    /// Lets the guest out under these rules from now on, and ends the flows that they forbid. Until the first call, what
    /// it sends waits.
    pub(crate) async fn open_egress(&self, egress: &Egress) -> io::Result<()> {
        self.egress.set(Traffic::Allowed(egress.clone())).await
    }

    /// The guest has been paused, which resets its connections. [`Self::open_egress`] follows if it is continued.
    pub(crate) async fn close_egress(&self) -> io::Result<()> {
        self.egress.set(Traffic::Cut).await
    }

    /// Whether a socket was made in this slot.
    pub(crate) fn has_socket(&self, socket: impl AsFd) -> io::Result<bool> {
        const SIOCGSKNS: libc::Ioctl = 0x894c;
        // SAFETY: the request takes no argument.
        match unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd()), SIOCGSKNS) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: it has returned a new descriptor, which nothing else owns.
            namespace => Ok(unsafe { File::from_raw_fd(namespace) }.metadata()?.ino() == self.namespace.inode),
        }
    }

    /// Connects to a port of the guest. Dropping the stream resets it.
    pub(crate) async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let stream = self.namespace.visit(TcpSocket::new_v4)?.connect(SocketAddr::from((GUEST_ADDR, port))).await?;
        stream.set_nodelay(true)?;
        // A guest that is gone acknowledges nothing, and a socket that waited for it would hold the namespace.
        rustix::net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO))?;
        Ok(stream)
    }
}

impl Namespace {
    /// Moves the calling thread into a new namespace for good, so that what it starts runs there. `owner` is the user
    /// that may attach to the tap.
    pub(crate) fn enter_new(owner: u32) -> io::Result<Self> {
        enter_new_namespace(owner)?;
        Self::open(THIS_NAMESPACE)
    }

    /// The namespace that a VMM runs in.
    pub(crate) fn of(vmm: Pid) -> io::Result<Self> {
        Self::open(&format!("/proc/{}/ns/net", vmm.as_raw_nonzero()))
    }

    fn open(path: &str) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { inode: file.metadata()?.ino(), file })
    }

    /// Runs `work` inside. A socket stays in the namespace that it was made in, so the thread need only visit.
    fn visit<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        struct Home(File);

        impl Drop for Home {
            fn drop(&mut self) {
                if let Err(error) = enter(&self.0) {
                    // This thread's next connection, for anybody, would go to this guest.
                    tracing::error!("cannot leave a guest's network namespace: {error}");
                    std::process::abort();
                }
            }
        }

        let home = File::open(THIS_NAMESPACE)?;
        enter(&self.file)?;
        let _home = Home(home);
        work()
    }
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}
