//! A VM's network: a namespace of its own, with one tap in it.
//!
//! The namespace has no name and no link to the host's. It ends, tap and all, with the last descriptor and process that
//! hold it, so there is never anything to clean up.

mod settings;

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
};

use hotbed_protocol::{
    guest::{GUEST_ADDR, GUEST_MAC, HOST_ADDR, HOST_MAC, NETMASK},
    network::Egress,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
pub use settings::NetworkSettings;
use tokio::net::{TcpSocket, TcpStream};

pub(crate) const TAP: &str = "tap0";
const THIS_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// What the node's slots share.
#[derive(Debug)]
pub(crate) struct Uplink {}

impl Uplink {
    pub(crate) fn new(_settings: &NetworkSettings) -> Result<Arc<Self>, crate::Error> {
        Ok(Arc::new(Self {}))
    }
}

/// One namespace, with the host's end of the link set up.
#[derive(Debug)]
pub(crate) struct NetSlot {
    namespace: File,
}

impl NetSlot {
    /// Moves the calling thread into a new namespace for good, so that what it starts runs there. `owner` is the user
    /// that may attach to the tap.
    pub(crate) fn enter_new(owner: u32, _uplink: &Arc<Uplink>) -> io::Result<Self> {
        // SAFETY: only `UnshareFlags::FILES` can invalidate what other threads hold.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        // The host's own IPv6 chatter would wake idle guests. A kernel without IPv6 has no such file.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        create_tap(owner)?;
        configure_tap()?;
        Ok(Self { namespace: File::open(THIS_NAMESPACE)? })
    }

    /// The namespace that a VMM runs in.
    pub(crate) fn of(vmm: rustix::process::Pid, _uplink: &Arc<Uplink>) -> io::Result<Self> {
        Ok(Self { namespace: File::open(format!("/proc/{}/ns/net", vmm.as_raw_nonzero()))? })
    }

    /// Lets the guest out under these rules from now on. Until the first call, what it sends waits.
    pub(crate) async fn open_egress(&self, _rules: &Egress) -> io::Result<()> {
        Ok(())
    }

    /// The guest has been paused. [`Self::open_egress`] follows if it is continued.
    pub(crate) fn close_egress(&self) {}

    /// Connects to a port of the guest. Dropping the stream resets it.
    pub(crate) async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let stream = self.socket()?.connect(SocketAddr::from((GUEST_ADDR, port))).await?;
        stream.set_nodelay(true)?;
        // A guest that is gone acknowledges nothing, and a socket that waited for it would hold the namespace.
        rustix::net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO))?;
        Ok(stream)
    }

    /// A socket stays in the namespace that it was made in, so the thread need only visit.
    fn socket(&self) -> io::Result<TcpSocket> {
        let enter = |namespace: &File| move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
        let home = File::open(THIS_NAMESPACE)?;
        enter(&self.namespace)?;
        let socket = TcpSocket::new_v4();
        if let Err(error) = enter(&home) {
            // This thread's next connection, for anybody, would go to this guest.
            tracing::error!("cannot leave a guest's network namespace: {error}");
            std::process::abort();
        }
        socket
    }
}

fn create_tap(owner: u32) -> io::Result<()> {
    // A process that another thread starts now would hold a copy of the descriptor until it executes, and the VMM
    // could find the tap still busy.
    let _no_spawns = crate::process::SPAWNING.write();
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut request = interface_request();
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    // SAFETY: TUNSETIFF takes a pointer to an `ifreq`, and the other two take a number.
    unsafe {
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request))?;
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(owner)))?;
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong))
    }
}

fn configure_tap() -> io::Result<()> {
    let socket = rustix::net::socket_with(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::DGRAM,
        rustix::net::SocketFlags::CLOEXEC,
        None,
    )?;
    let set = |operation, value| {
        let request = libc::ifreq { ifr_ifru: value, ..interface_request() };
        // SAFETY: each operation below reads an `ifreq`, and the member of its union that is given with it.
        check(unsafe { libc::ioctl(socket.as_raw_fd(), operation, &raw const request) })
    };
    type Value = libc::__c_anonymous_ifr_ifru;
    set(libc::SIOCSIFHWADDR, Value { ifru_hwaddr: hardware_address(HOST_MAC) })?;
    set(libc::SIOCSIFADDR, Value { ifru_addr: internet_address(HOST_ADDR) })?;
    set(libc::SIOCSIFNETMASK, Value { ifru_netmask: internet_address(NETMASK) })?;
    set(libc::SIOCSIFFLAGS, Value { ifru_flags: libc::IFF_UP as libc::c_short })?;

    // A fixed entry saves each new VM a round trip, and takes no room in the host's table of neighbours.
    let neighbour = libc::arpreq {
        arp_pa: internet_address(GUEST_ADDR),
        arp_ha: hardware_address(GUEST_MAC),
        arp_flags: libc::ATF_COM | libc::ATF_PERM,
        arp_netmask: internet_address(Ipv4Addr::BROADCAST),
        arp_dev: c_chars(TAP.as_bytes()),
    };
    // SAFETY: SIOCSARP reads an `arpreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSARP, &raw const neighbour) })
}

fn interface_request() -> libc::ifreq {
    // SAFETY: an `ifreq` is numbers and pointers, for which zero is valid.
    libc::ifreq { ifr_name: c_chars(TAP.as_bytes()), ..unsafe { std::mem::zeroed() } }
}

fn internet_address(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data: c_chars(&[0, 0, a, b, c, d]) }
}

fn hardware_address(mac: [u8; 6]) -> libc::sockaddr {
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: c_chars(&mac) }
}

fn c_chars<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|at| bytes.get(at).map_or(0, |&byte| byte as libc::c_char))
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
