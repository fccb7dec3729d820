//! The host's end of a guest's link.

use std::{fs::File, io, net::Ipv4Addr, os::fd::AsRawFd};

use hotbed_protocol::guest::{GUEST_ADDR, GUEST_MAC, HOST_ADDR, HOST_MAC, NETMASK};

use super::TAP;

/// Makes the tap in the calling thread's namespace, for the user `owner` to attach to.
pub(super) fn create(owner: u32) -> io::Result<()> {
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

pub(super) fn configure() -> io::Result<()> {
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
