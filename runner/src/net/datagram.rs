//! A guest's UDP flows and pings.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use hotbed_protocol::random_bytes;
use rustix::{buffer::spare_capacity, net::RecvFlags};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{OwnedSemaphorePermit, mpsc},
    time::{sleep, timeout},
};

use super::{
    exit::{Exit, Ticket},
    packet::{ECHO_REPLY, ECHO_REQUEST, Head, Unreachable, echo},
    policy::{DNS_PORT, Pass, Target},
};

const UDP_IDLE: Duration = Duration::from_secs(30);
/// How long a ping or a DNS query is waited for.
const ANSWER_WAIT: Duration = Duration::from_secs(5);

/// What a guest has sent on a UDP flow.
pub(super) struct Datagram {
    pub(super) data: Vec<u8>,
    pub(super) _room: OwnedSemaphorePermit,
}

/// A socket of the host that hears one other side alone, and holds no buffer while it waits.
pub(super) struct Peer(AsyncFd<Socket>);

impl Peer {
    pub(super) fn udp(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        Self::connect(socket, address)
    }

    fn icmp(address: Ipv4Addr) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(socket2::Protocol::ICMPV4))?;
        Self::connect(socket, (address, 0).into())
    }

    fn connect(socket: Socket, address: SocketAddr) -> io::Result<Self> {
        socket.connect(&address.into())?;
        // SAFETY: a socket owns its one descriptor.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    pub(super) async fn send(&self, data: &[u8]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| socket.send(data)).await.map(drop)
    }

    pub(super) async fn receive(&self) -> io::Result<Vec<u8>> {
        let receive = |socket: &Socket| {
            let mut data = Vec::with_capacity(u16::MAX.into());
            rustix::net::recv(socket, spare_capacity(&mut data), RecvFlags::empty())?;
            data.shrink_to_fit();
            Ok(data)
        };
        self.0.async_io(Interest::READABLE | Interest::ERROR, receive).await
    }
}

impl From<io::Error> for Unreachable {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::ConnectionRefused { Self::Port } else { Self::Host }
    }
}

pub(super) async fn serve_udp(
    exit: Arc<Exit>,
    head: Head,
    mut from_guest: mpsc::UnboundedReceiver<Datagram>,
) -> Result<(), Unreachable> {
    let Target { address, port, .. } = head.key.target;
    let idle = if port == DNS_PORT { ANSWER_WAIT } else { UDP_IDLE };
    carry(&exit, head, async {
        let peer = Peer::udp((address, port).into())?;
        loop {
            tokio::select! {
                Some(datagram) = from_guest.recv() => {
                    exit.upload.take(datagram.data.len()).await;
                    tolerate_size(peer.send(&datagram.data).await)?;
                }
                received = peer.receive() => if let Some(data) = tolerate_size(received)? {
                    exit.pay(&exit.download, data.len()).await;
                    exit.link.send(&head.answer(&data));
                },
                () = sleep(idle) => return Ok(()),
            }
        }
    })
    .await
}

/// A narrow path loses the datagram that finds it. The host fragments the next ones.
fn tolerate_size<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => Ok(None),
        other => other.map(Some),
    }
}

pub(super) async fn ping(exit: Arc<Exit>, head: Head, data: Vec<u8>) -> Result<(), Unreachable> {
    carry(&exit, head, async {
        exit.upload.take(data.len()).await;
        let (peer, id) = (Peer::icmp(head.key.target.address)?, u16::from_ne_bytes(random_bytes()));
        peer.send(&echo(ECHO_REQUEST, id, &data)).await?;
        // The socket also hears the answers to others. The guest only ever gets its own data back.
        let expected = echo(ECHO_REPLY, id, &data);
        let answered = async {
            while !peer.receive().await?.ends_with(&expected) {
                exit.steps.take(1).await;
            }
            io::Result::Ok(())
        };
        if let Ok(answered) = timeout(ANSWER_WAIT, answered).await {
            answered?;
            exit.pay(&exit.download, data.len()).await;
            exit.link.send(&head.answer(&data));
        }
        Ok(())
    })
    .await
}

/// Runs `flow` if the rules allow it, and for as long as they do.
async fn carry(exit: &Exit, head: Head, flow: impl Future<Output = io::Result<()>>) -> Result<(), Unreachable> {
    let is_direct = |ticket: &Ticket| matches!(ticket.pass, Pass::Free | Pass::Named);
    let ticket = exit.ticket(head.key.target).await.filter(is_direct).ok_or(Unreachable::Prohibited)?;
    Ok(exit.while_allowed(ticket, is_direct, flow).await.ok_or(Unreachable::Prohibited)??)
}
