//! Connections from the host, and which life of the VM each belongs to.

use std::{collections::BTreeMap, io, net::SocketAddrV4, os::fd::AsRawFd, sync::Arc, time::Duration};

use hotbed_protocol::guest::{GUEST_ADDR, HOST_ADDR};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::AbortHandle,
};

/// The interface that leads to the host.
pub(crate) const LINK: &str = "eth0";
/// Output that waits in a socket is lost if the connection breaks, so little of it may.
const MAX_UNSENT: libc::c_int = 128 << 10;

/// A port that only the host can use. Whoever reaches envd is root, so a guest's own users must not.
pub(crate) struct HostListener(TcpListener);

impl HostListener {
    pub(crate) fn bind(port: u16) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind_device(Some(LINK.as_bytes()))?;
        // Accepted sockets inherit these two options.
        socket.set_nodelay(true)?;
        let value = MAX_UNSENT;
        let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the pointer and the length describe `value`, which outlives the call.
        if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, pointer, len) }
            != 0
        {
            return Err(io::Error::last_os_error());
        }
        socket.bind(SocketAddrV4::new(GUEST_ADDR, port).into())?;
        socket.listen(1024).map(Self)
    }

    pub(crate) async fn accept(&self) -> TcpStream {
        loop {
            match self.0.accept().await {
                Ok((stream, peer)) if peer.ip() == HOST_ADDR => return stream,
                Ok(_) => {}
                // Out of memory or descriptors. The connection waits in the queue.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

/// The tasks that serve one port's connections.
#[derive(Default, Clone)]
pub(crate) struct Connections(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    tasks: BTreeMap<ConnectionId, AbortHandle>,
    next: ConnectionId,
    /// Connections before this one were open at the freeze.
    mark: ConnectionId,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId(u64);

/// Takes a task off the registry however it ends.
struct Registration(Connections, ConnectionId);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.0.lock().tasks.remove(&self.1);
    }
}

impl Connections {
    pub(crate) fn len(&self) -> usize {
        self.0.lock().tasks.len()
    }

    pub(crate) fn spawn<F: Future<Output = ()> + Send + 'static>(&self, serve: impl FnOnce(ConnectionId) -> F) {
        let mut registry = self.0.lock();
        let id = registry.next;
        registry.next.0 += 1;
        let (registration, serving) = (Registration(self.clone(), id), serve(id));
        let task = tokio::spawn(async move {
            let _registration = registration;
            serving.await;
        });
        registry.tasks.insert(id, task.abort_handle());
    }

    /// Notes that the connections open now belong to this life.
    pub(crate) fn mark(&self) {
        let mut registry = self.0.lock();
        registry.mark = registry.next;
    }

    pub(crate) fn unmark(&self) {
        self.0.lock().mark = ConnectionId::default();
    }

    /// Ends the marked connections. None of them is served again, not even for a request that has already arrived.
    pub(crate) fn drop_marked(&self, except: Option<ConnectionId>) {
        let mut registry = self.0.lock();
        let mark = std::mem::take(&mut registry.mark);
        registry.tasks.range(..mark).filter(|(id, _)| Some(**id) != except).for_each(|(_, task)| task.abort());
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::{self, error::TryRecvError};

    use super::*;

    /// A connection that never ends by itself, and a way to see whether it was dropped.
    fn open(connections: &Connections) -> oneshot::Receiver<()> {
        let (alive, dropped) = oneshot::channel();
        connections.spawn(|_| async move {
            let _alive = alive;
            std::future::pending().await
        });
        dropped
    }

    #[tokio::test]
    async fn a_new_life_drops_only_what_was_open_at_the_freeze() {
        let connections = Connections::default();
        let (mut asking, before) = (open(&connections), open(&connections));
        connections.mark();
        let mut after = open(&connections);
        connections.drop_marked(Some(ConnectionId(0)));
        assert!(before.await.is_err());
        assert_eq!([asking.try_recv(), after.try_recv()], [Err(TryRecvError::Empty), Err(TryRecvError::Empty)]);
        assert_eq!(connections.len(), 2);
    }

    #[tokio::test]
    async fn the_source_of_a_capture_keeps_its_connections() {
        let connections = Connections::default();
        let mut before = open(&connections);
        connections.mark();
        connections.unmark();
        connections.drop_marked(None);
        tokio::task::yield_now().await;
        assert_eq!(before.try_recv(), Err(TryRecvError::Empty));
    }
}
