//! The runner's sockets in a VM's namespace, where it stands in for every address.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use hotbed_protocol::guest::{GUEST_ADDR, HOST_ADDR};
use netlink_bindings::rt_route::{Request, Rtmsg};
use netlink_socket2::NetlinkSocket;
use socket2::{Domain, Protocol, Socket, Type};

use super::{
    TAP,
    netfilter::Netfilter,
    packet::Reply,
    tcp::{self, SOCKET_BUFFER},
};

/// Below the ports that connections to the guest are made from.
pub(super) const LISTENER_PORT: u16 = 1;

pub(super) struct Link {
    pub(super) netfilter: Netfilter,
    /// Takes the connections whose first packet the runner has released, whatever their address and port.
    pub(super) listener: Socket,
    raw: Socket,
    next_id: AtomicU16,
}

impl Link {
    /// Sets the calling thread's namespace up, anew if an earlier runner has done so. It blocks.
    pub(super) fn open(ruleset: &[u8], max_flows: u32) -> io::Result<Self> {
        let during = |step| move |error: io::Error| io::Error::new(error.kind(), format!("cannot {step}: {error}"));
        let netfilter = Netfilter::open().map_err(during("open a netfilter socket"))?;
        netfilter.apply(ruleset).map_err(during("install the nftables ruleset"))?;
        let raw = Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)))?;
        claim_every_address(rustix::net::netdevice::name_to_index(&raw, TAP)?).map_err(during("add the routes"))?;
        let listener = listen(max_flows).map_err(during("listen for the guest's connections"))?;
        netfilter.take_queue(max_flows).map_err(during("read the packet queue"))?;
        Ok(Self { netfilter, listener, raw, next_id: AtomicU16::new(0) })
    }

    /// Sends the guest a packet. Like any other, it may be lost.
    pub(super) fn send(&self, reply: &Reply) {
        // The kernel would replace an id of 0 in each fragment.
        let id = self.next_id.fetch_add(1, Ordering::Relaxed) | 0x8000;
        for fragment in reply.fragments(id) {
            let _ = self.raw.send_to(&fragment, &SocketAddrV4::new(GUEST_ADDR, 0).into());
        }
    }
}

fn claim_every_address(tap: u32) -> io::Result<()> {
    let mut netlink = NetlinkSocket::new();
    // The exception comes first, or the guest would be out of reach for a moment.
    for (address, rtm_dst_len, rtm_type, rtm_scope) in [
        (GUEST_ADDR, 32, libc::RTN_UNICAST, libc::RT_SCOPE_LINK),
        (Ipv4Addr::UNSPECIFIED, 0, libc::RTN_LOCAL, libc::RT_SCOPE_HOST),
    ] {
        let (rtm_family, rtm_table, rtm_protocol) = (libc::AF_INET as u8, libc::RT_TABLE_LOCAL, libc::RTPROT_STATIC);
        let route = Rtmsg { rtm_family, rtm_dst_len, rtm_table, rtm_protocol, rtm_scope, rtm_type, ..Rtmsg::new() };
        let mut request = Request::new().set_change().op_newroute_do(&route);
        request.encode().push_dst(address.into()).push_oif(tap);
        netlink.request(&request)?.recv_ack()?;
    }
    Ok(())
}

/// The accepted sockets inherit its options.
fn listen(backlog: u32) -> io::Result<Socket> {
    let listener = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    listener.set_ip_transparent_v4(true)?;
    listener.set_reuse_address(true)?;
    listener.set_recv_buffer_size(SOCKET_BUFFER)?;
    listener.set_send_buffer_size(SOCKET_BUFFER)?;
    // However a connection is given up, even by the runner's death, the guest must not take that for its end.
    listener.set_linger(Some(Duration::ZERO))?;
    tcp::tune(&listener)?;
    listener.bind(&SocketAddr::from((HOST_ADDR, LISTENER_PORT)).into())?;
    listener.listen(backlog.cast_signed())?;
    Ok(listener)
}
