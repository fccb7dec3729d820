//! A guest's TCP connections.
//!
//! The guest's first packet waits in the queue while the runner connects, so its `connect` succeeds only if that does.

use std::{io, os::fd::AsRawFd, pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rustix::net::{Shutdown, shutdown};
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::{
    io::Interest,
    net::{TcpSocket, TcpStream},
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{
    dns,
    exit::{Exit, Rules, Ticket},
    inspect::{Finding, Inspector},
    link::Link,
    netfilter::PacketId,
    pace::Pace,
    packet::{Head, Unreachable},
    policy::{Pass, Target, allows_name},
};

/// The kernel doubles it.
pub(super) const SOCKET_BUFFER: usize = 64 << 10;
const CHUNK: usize = 32 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(120);
/// How long one side gets to take what the other had sent before it reset the connection.
const GRACE: Duration = Duration::from_secs(10);

/// A connection's first packet, which is dropped unless it is accepted.
pub(super) struct Syn {
    link: Arc<Link>,
    id: PacketId,
    accepted: bool,
}

impl Syn {
    pub(super) fn new(link: Arc<Link>, id: PacketId) -> Self {
        Self { link, id, accepted: false }
    }

    /// Lets the handshake go on, and waits for its end.
    async fn accept(mut self, connection: oneshot::Receiver<TcpStream>) -> Option<TcpStream> {
        self.accepted = true;
        drop(self);
        timeout(CONNECT_LIMIT, connection).await.ok()?.ok()
    }
}

impl Drop for Syn {
    fn drop(&mut self) {
        self.link.netfilter.release(self.id, self.accepted);
    }
}

/// What the sockets on both sides have in common. Keepalives free the flow of a side that has vanished.
pub(super) fn tune(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))
}

pub(super) async fn serve(
    exit: Arc<Exit>,
    head: Head,
    syn: Syn,
    connection: oneshot::Receiver<TcpStream>,
) -> Result<(), Unreachable> {
    let target = head.key.target;
    let ticket = exit.ticket(target).await.ok_or(Unreachable::Prohibited)?;
    if let pass @ Pass::Dns(resolver) = ticket.pass {
        let flow = async {
            if let Some(mut guest) = syn.accept(connection).await
                && dns::serve_stream(&exit, resolver, &mut guest).await.is_ok()
            {
                let _ = timeout(GRACE, until(|| is_delivered(&guest))).await;
            }
        };
        exit.while_allowed(ticket, |new| new.pass == pass, flow).await;
        return Ok(());
    }

    let screen = Mutex::new(Screen { inspector: Inspector::new(target.port), rules: None, withheld: Vec::new() });
    screen.lock().follow(&ticket);
    let flow = async {
        let wide = exit.wide_flows.try_acquire();
        let remote = timeout(CONNECT_LIMIT, dial(target, wide.is_ok())).await.or(Err(Unreachable::Host))??;
        if let Some(guest) = syn.accept(connection).await {
            carry(&exit, &guest, &remote, &screen).await;
        }
        Ok(())
    };
    // Once the connection is there, closing its sockets resets it and the guest ignores a refusal.
    exit.while_allowed(ticket, |new| screen.lock().follow(new), flow).await.ok_or(Unreachable::Prohibited)?
}

async fn dial(Target { address, port, .. }: Target, wide: bool) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    let options = SockRef::from(&socket);
    tune(&options)?;
    // Nothing of a flow stays in the kernel after its place has been given to another.
    options.set_linger(Some(Duration::ZERO))?;
    if wide {
        options.set_tcp_notsent_lowat(SOCKET_BUFFER as u32)?;
    } else {
        options.set_recv_buffer_size(SOCKET_BUFFER)?;
        options.set_send_buffer_size(SOCKET_BUFFER)?;
    }
    socket.connect((address, port).into()).await
}

/// Keeps a connection that is allowed by name to the allowed names. It watches the others too, since the rules may change.
struct Screen {
    inspector: Inspector,
    /// There while it is allowed by name alone.
    rules: Option<Arc<Rules>>,
    withheld: Vec<u8>,
}

impl Screen {
    /// Says whether the connection may go on with this ticket.
    fn follow(&mut self, ticket: &Ticket) -> bool {
        self.rules = (ticket.pass == Pass::Named).then(|| ticket.rules.clone());
        match ticket.pass {
            Pass::Free => true,
            Pass::Named => self.inspector.is_within(|name| allows_name(&ticket.rules.egress, name)),
            Pass::Dns(_) => false,
        }
    }

    /// What may be sent now that the guest has sent `chunk`. None ends the connection.
    fn pass(&mut self, chunk: Vec<u8>) -> Option<Vec<u8>> {
        let allows = |name: &str| self.rules.as_ref().is_none_or(|rules| allows_name(&rules.egress, name));
        match (self.inspector.read(&chunk, allows), &self.rules) {
            (Finding::Forbidden, Some(_)) => None,
            (Finding::Undecided, Some(_)) => {
                self.withheld.extend(chunk);
                Some(Vec::new())
            }
            _ if self.withheld.is_empty() => Some(chunk),
            _ => Some([std::mem::take(&mut self.withheld), chunk].concat()),
        }
    }
}

/// How one direction of a connection ended.
enum End {
    /// In good order, which has been passed on.
    Finished,
    SourceLost,
    SinkLost,
    Forbidden,
}

/// Returns when the sockets can be dropped: either both are closed, or that is meant to reset them.
async fn carry(exit: &Exit, guest: &TcpStream, remote: &TcpStream, screen: &Mutex<Screen>) {
    let outward = pin!(async { (copy(exit, &exit.upload, guest, remote, |it| screen.lock().pass(it)).await, guest) });
    let inward = pin!(async { (copy(exit, &exit.download, remote, guest, Some).await, remote) });
    let ((first, source), other) = match select(outward, inward).await {
        Either::Left((ended, other)) => (ended, Either::Left(other)),
        Either::Right((ended, other)) => (ended, Either::Right(other)),
    };
    let last = match first {
        End::Finished => tokio::select! {
            (end, _) = other => end,
            _ = source.ready(Interest::ERROR) => End::SourceLost,
        },
        // The side that has gone may have said why.
        End::SinkLost => timeout(GRACE, other).await.map_or(End::SinkLost, |_| End::SinkLost),
        end => end,
    };
    match last {
        End::Finished => until(|| is_closed(guest) && is_closed(remote)).await,
        End::Forbidden => tracing::debug!("a guest asked an address for a name that it may not reach"),
        _ => drop(timeout(GRACE, until(|| is_delivered(guest) && is_delivered(remote))).await),
    }
}

/// It holds no buffer while `from` is silent.
async fn copy(
    exit: &Exit,
    direction: &Pace,
    from: &TcpStream,
    to: &TcpStream,
    screen: impl Fn(Vec<u8>) -> Option<Vec<u8>>,
) -> End {
    loop {
        let read = || {
            let mut chunk = Vec::with_capacity(CHUNK);
            rustix::io::read(from, rustix::buffer::spare_capacity(&mut chunk))?;
            Ok(chunk)
        };
        let Ok(chunk) = from.async_io(Interest::READABLE, read).await else { return End::SourceLost };
        if chunk.is_empty() {
            return shutdown(to, Shutdown::Write).map_or(End::SinkLost, |()| End::Finished);
        }
        exit.pay(direction, chunk.len()).await;
        let Some(chunk) = screen(chunk) else { return End::Forbidden };
        let mut rest = &chunk[..];
        while !rest.is_empty() {
            match to.async_io(Interest::WRITABLE, || SockRef::from(to).send_with_flags(rest, libc::MSG_NOSIGNAL)).await
            {
                Ok(sent) => rest = &rest[sent..],
                Err(_) => return End::SinkLost,
            }
        }
    }
}

/// The kernel has no event for these conditions.
async fn until(condition: impl Fn() -> bool) {
    let mut pause = Duration::from_millis(1);
    while !condition() {
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

fn is_closed(stream: &TcpStream) -> bool {
    stream.peer_addr().is_err()
}

/// Whether the other side has acknowledged all that was written, or never will.
fn is_delivered(stream: &TcpStream) -> bool {
    let mut unacknowledged: libc::c_int = 0;
    // SAFETY: on a socket, TIOCOUTQ writes one `c_int`.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
    unacknowledged == 0 || is_closed(stream)
}
