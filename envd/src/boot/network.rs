//! The guest's side of the link to the host. It is the same in every guest, so a clone changes nothing.

use std::{
    io, mem,
    net::{Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
};

use hotbed_protocol::guest::{GUEST_ADDR, HOST_ADDR, HOST_MAC, NETMASK};
use libc::{c_char, c_ulong, sockaddr};

use super::{BootError, Step, wait_for};
use crate::connections::LINK;

pub(super) fn configure() -> Result<(), BootError> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).step("open a socket")?;
    raise(&socket, "lo").step("bring up lo")?;
    wait_for(&format!("/sys/class/net/{LINK}"))?;
    set_address(&socket, libc::SIOCSIFADDR, GUEST_ADDR).step("set the guest's address")?;
    set_address(&socket, libc::SIOCSIFNETMASK, NETMASK).step("set the netmask")?;
    raise(&socket, LINK).step("bring up the link")?;
    add_default_route(&socket).step("add the default route")?;
    pin_host_mac(&socket).step("pin the host's MAC address")
}

fn raise(socket: &UdpSocket, name: &str) -> io::Result<()> {
    let flags = (libc::IFF_UP | libc::IFF_MULTICAST) as libc::c_short;
    let request =
        libc::ifreq { ifr_name: padded(name.as_bytes()), ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags } };
    // SAFETY: SIOCSIFFLAGS takes an ifreq.
    unsafe { ioctl(socket, libc::SIOCSIFFLAGS, &request) }
}

fn set_address(socket: &UdpSocket, which: c_ulong, address: Ipv4Addr) -> io::Result<()> {
    let request = libc::ifreq {
        ifr_name: padded(LINK.as_bytes()),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_addr: inet(address) },
    };
    // SAFETY: SIOCSIFADDR and SIOCSIFNETMASK take an ifreq.
    unsafe { ioctl(socket, which, &request) }
}

fn add_default_route(socket: &UdpSocket) -> io::Result<()> {
    // SAFETY: rtentry holds only integers and a pointer, which may be null.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    route.rt_dst = inet(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = inet(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = inet(HOST_ADDR);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: SIOCADDRT takes an rtentry.
    unsafe { ioctl(socket, libc::SIOCADDRT, &route) }
}

/// Spares the first packet after a restore an ARP exchange.
fn pin_host_mac(socket: &UdpSocket) -> io::Result<()> {
    let entry = libc::arpreq {
        arp_pa: inet(HOST_ADDR),
        arp_ha: sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&HOST_MAC) },
        arp_flags: libc::ATF_COM | libc::ATF_PERM,
        arp_netmask: inet(Ipv4Addr::UNSPECIFIED),
        arp_dev: padded(LINK.as_bytes()),
    };
    // SAFETY: SIOCSARP takes an arpreq.
    unsafe { ioctl(socket, libc::SIOCSARP, &entry) }
}

fn inet(address: Ipv4Addr) -> sockaddr {
    let [a, b, c, d] = address.octets();
    sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data: padded(&[0, 0, a, b, c, d]) }
}

fn padded<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

/// # Safety
///
/// `request` must read a `T` and write nothing.
unsafe fn ioctl<T>(socket: &UdpSocket, request: c_ulong, argument: &T) -> io::Result<()> {
    // SAFETY: the caller vouches for the argument's type, and the reference outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, std::ptr::from_ref(argument)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
