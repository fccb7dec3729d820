//! The netlink socket of one namespace, which installs its ruleset and then receives the packets that it queues.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use netlink_bindings::{
    builtin::Nlmsghdr,
    utils::{align, find_attr, push_header},
};
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    net::{
        AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
        sockopt::set_socket_recv_buffer_size_force,
    },
};

pub(super) const QUEUE: u16 = 0;
/// The kernel doubles it, and drops the packets that do not fit.
const BACKLOG_BYTES: usize = 1 << 20;
const BACKLOG_PACKETS: u32 = 2048;
const MAX_MESSAGE: usize = (64 + 4) << 10;
/// Netlink's header and netfilter's.
const HEADERS: usize = Nlmsghdr::len() + 4;

/// Names a packet that waits for its verdict.
#[derive(Debug, Clone, Copy)]
pub(super) struct PacketId([u8; 4]);

pub(super) struct Netfilter(Option<OwnedFd>);

impl Netfilter {
    pub(super) fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::NETFILTER))?;
        set_socket_recv_buffer_size_force(&socket, BACKLOG_BYTES)?;
        // Otherwise, after one overflow, the socket would take nothing until it had been emptied.
        let on: libc::c_int = 1;
        let (value, len) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
        // SAFETY: the pointer and the length describe `on`, which outlives the call.
        if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_NETLINK, libc::NETLINK_NO_ENOBUFS, value, len) } != 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(Some(socket)))
    }

    fn socket(&self) -> &OwnedFd {
        self.0.as_ref().expect("only a drop takes it")
    }

    /// Has the kernel carry out `messages`, which it does before the send returns.
    pub(super) fn apply(&self, messages: &[u8]) -> io::Result<()> {
        rustix::net::sockopt::set_socket_send_buffer_size_force(self.socket(), messages.len().max(BACKLOG_BYTES))?;
        send(self.socket(), messages, SendFlags::empty())?;
        let mut reply = [0; HEADERS];
        loop {
            match recv(self.socket(), &mut reply, RecvFlags::PEEK) {
                Ok(_) if kind(&reply) == Some(libc::NLMSG_ERROR as u16) => {}
                // A packet, which only follows success.
                Ok(_) | Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
            recv(self.socket(), &mut reply, RecvFlags::empty())?;
            let [.., a, b, c, d] = reply;
            if let code @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
                return Err(io::Error::from_raw_os_error(-code));
            }
        }
    }

    /// Makes this socket the queue's reader. `held` is how many packets it may leave waiting for their verdicts.
    pub(super) fn take_queue(&self, held: u32) -> io::Result<()> {
        let whole_packets = [&u32::from(u16::MAX).to_be_bytes()[..], &[libc::NFQNL_COPY_PACKET as u8]].concat();
        self.apply(&message(
            libc::NFQNL_MSG_CONFIG,
            &[
                (libc::NFQA_CFG_CMD, &[libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0]),
                (libc::NFQA_CFG_PARAMS, &whole_packets),
                (libc::NFQA_CFG_QUEUE_MAXLEN, &(held + BACKLOG_PACKETS).to_be_bytes()),
            ],
        ))
    }

    /// The next packet in the queue. It does not wait.
    pub(super) fn receive(&self) -> io::Result<(PacketId, Vec<u8>)> {
        let mut message = Vec::with_capacity(MAX_MESSAGE);
        loop {
            recv(self.socket(), spare_capacity(&mut message), RecvFlags::empty())?;
            let attribute = |which: libc::c_int| find_attr(message.get(HEADERS..)?, which as u16);
            // Anything else says that a verdict came for a packet which the kernel had dropped meanwhile.
            if kind(&message) == Some(queue_kind(libc::NFQNL_MSG_PACKET))
                && let Some(id) = attribute(libc::NFQA_PACKET_HDR).and_then(<[u8]>::first_chunk)
            {
                return Ok((PacketId(*id), attribute(libc::NFQA_PAYLOAD).unwrap_or_default().to_vec()));
            }
            message.clear();
        }
    }

    /// Lets a packet go on, or drops it.
    pub(super) fn release(&self, PacketId(id): PacketId, accept: bool) {
        let verdict = [if accept { libc::NF_ACCEPT } else { libc::NF_DROP }.to_be_bytes(), id].concat();
        let message = message(libc::NFQNL_MSG_VERDICT, &[(libc::NFQA_VERDICT_HDR, &verdict)]);
        if let Err(error) = send(self.socket(), &message, SendFlags::empty()) {
            tracing::warn!("cannot release a guest's packet: {error}");
        }
    }
}

impl AsRawFd for Netfilter {
    fn as_raw_fd(&self) -> RawFd {
        self.socket().as_raw_fd()
    }
}

impl Drop for Netfilter {
    fn drop(&mut self) {
        // Closing it may wait for an RCU grace period. The detour is for a caller that is in a VM's namespace, where a
        // new thread of the blocking pool would stay.
        if let (socket, Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async { tokio::task::spawn_blocking(|| drop(socket)).await });
        }
    }
}

pub(super) fn push_attribute(message: &mut Vec<u8>, which: libc::c_int, value: &[u8]) {
    push_header(message, which as u16, value.len() as u16);
    message.extend(value);
    align(message);
}

fn kind(message: &[u8]) -> Option<u16> {
    Some(u16::from_ne_bytes(*message.get(4..)?.first_chunk()?))
}

fn queue_kind(what: libc::c_int) -> u16 {
    (libc::NFNL_SUBSYS_QUEUE << 8 | what) as u16
}

fn message(what: libc::c_int, attributes: &[(libc::c_int, &[u8])]) -> Vec<u8> {
    let mut body = [[libc::AF_UNSPEC as u8, libc::NFNETLINK_V0 as u8], QUEUE.to_be_bytes()].concat();
    attributes.iter().for_each(|(which, value)| push_attribute(&mut body, *which, value));
    let (len, flags) = ((Nlmsghdr::len() + body.len()) as u32, libc::NLM_F_REQUEST as u16);
    [Nlmsghdr { len, r#type: queue_kind(what), flags, seq: 0, pid: 0 }.as_slice(), &body].concat()
}
