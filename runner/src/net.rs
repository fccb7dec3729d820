//! A VM's network: a namespace of its own, with one tap in it.
//!
//! The namespace has no name and no link to the host's. It ends, tap and all, with the last descriptor and process that
//! hold it, so there is never anything to clean up. No packet leaves it: the runner takes the guest's flows there, and
//! makes those that are allowed again from its own namespace.

mod datagram;
mod dns;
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
    os::fd::AsFd,
    sync::Arc,
};

use hotbed_protocol::{guest::GUEST_ADDR, network::Egress};
use parking_lot::Mutex;
use rustix::{
    process::{Resource, getrlimit},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};
pub use settings::NetworkSettings;
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::{OnceCell, Semaphore, watch},
};
use tokio_util::task::AbortOnDropHandle;

use self::{
    exit::{Exit, Rules},
    link::Link,
    names::Names,
    policy::NodePolicy,
    ruleset::Queueing,
};
use crate::error::{Doing, Error};

pub(crate) const TAP: &str = "tap0";
const THIS_NAMESPACE: &str = "/proc/thread-self/ns/net";
const NAMES_OF_A_NODE: usize = 200_000;

/// What the node's slots share.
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

/// One namespace, with the host's end of the link set up.
pub(crate) struct NetSlot {
    namespace: Arc<Namespace>,
    /// There while the way out is open. The guest's flows end with it.
    relay: Mutex<Option<Relay>>,
}

struct Namespace {
    file: File,
    uplink: Arc<Uplink>,
    link: OnceCell<Arc<Link>>,
}

struct Relay {
    rules: watch::Sender<Arc<Rules>>,
    _task: AbortOnDropHandle<()>,
}

impl NetSlot {
    /// Moves the calling thread into a new namespace for good, so that what it starts runs there. `owner` is the user
    /// that may attach to the tap.
    pub(crate) fn enter_new(owner: u32, uplink: &Arc<Uplink>) -> io::Result<Self> {
        enter_new_namespace(owner)?;
        Ok(Self::new(File::open(THIS_NAMESPACE)?, uplink))
    }

    /// The namespace that a VMM runs in.
    pub(crate) fn of(vmm: rustix::process::Pid, uplink: &Arc<Uplink>) -> io::Result<Self> {
        Ok(Self::new(File::open(format!("/proc/{}/ns/net", vmm.as_raw_nonzero()))?, uplink))
    }

    fn new(file: File, uplink: &Arc<Uplink>) -> Self {
        let namespace = Arc::new(Namespace { file, uplink: uplink.clone(), link: OnceCell::new() });
        // This is done while the VMM starts. After a failure, opening the way out tries again and reports it.
        let early = namespace.clone();
        tokio::spawn(async move { drop(early.link().await) });
        Self { namespace, relay: Mutex::default() }
    }

    /// Lets the guest out under these rules from now on, and ends the flows that they forbid. Until the first call, what
    /// it sends waits.
    pub(crate) async fn open_egress(&self, egress: &Egress) -> io::Result<()> {
        let link = self.namespace.link().await?;
        match &mut *self.relay.lock() {
            Some(relay) if relay.rules.borrow().egress == *egress => {}
            Some(relay) => drop(relay.rules.send_replace(Rules::new(egress))),
            closed @ None => {
                let (rules, watched) = watch::channel(Rules::new(egress));
                let exit = Exit::new(self.namespace.uplink.clone(), link, watched);
                *closed = Some(Relay { rules, _task: AbortOnDropHandle::new(tokio::spawn(relay::serve(exit))) });
            }
        }
        Ok(())
    }

    /// The guest has been paused, which resets its connections. [`Self::open_egress`] follows if it is continued.
    pub(crate) fn close_egress(&self) {
        *self.relay.lock() = None;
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
    async fn link(self: &Arc<Self>) -> io::Result<Arc<Link>> {
        let open = || async {
            let this = self.clone();
            let open = move || {
                let (Uplink { ruleset, settings, .. }, began) = (&*this.uplink, std::time::Instant::now());
                let link = this.visit(|| Link::open(ruleset, settings.max_flows));
                tracing::debug!(took = ?began.elapsed(), "link set up");
                link
            };
            tokio::task::spawn_blocking(open).await?.map(Arc::new)
        };
        self.link.get_or_try_init(open).await.cloned()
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
