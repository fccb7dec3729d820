//! Connections from the host, and the tasks that serve them.

use std::{collections::BTreeMap, io, net::SocketAddrV4, os::fd::AsRawFd, sync::Arc, time::Duration};

use hotbed_protocol::guest::{GUEST_ADDR, HOST_ADDR};
use parking_lot::Mutex;
use rustix::net::SocketFlags;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::AbortHandle,
};

/// The interface that leads to the host.
pub(crate) const LINK: &str = "eth0";
const BACKLOG: u32 = 1024;
/// Output that waits in a socket is lost if the client leaves, so little of it may.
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
        socket.listen(BACKLOG).map(Self)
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

    /// Closes the connections that wait to be accepted.
    pub(crate) fn drop_waiting(&self) {
        for _ in 0..=BACKLOG {
            if rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC).is_err() {
                break;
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

    /// Ends the connections that were accepted before `id`. None of them is served again, not even for a request that
    /// has already arrived.
    pub(crate) fn drop_older(&self, id: ConnectionId) {
        self.0.lock().tasks.range(..id).for_each(|(_, task)| task.abort());
    }

    pub(crate) fn drop_all(&self) {
        self.drop_older(ConnectionId(u64::MAX));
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
    async fn a_connection_can_end_those_before_it_and_no_others() {
        let connections = Connections::default();
        let [before, mut asking, mut after] = [(); 3].map(|()| open(&connections));
        connections.drop_older(ConnectionId(1));
        assert!(before.await.is_err());
        assert_eq!([asking.try_recv(), after.try_recv()], [Err(TryRecvError::Empty), Err(TryRecvError::Empty)]);
        assert_eq!(connections.len(), 2);
    }
}
