//! A TCP connection to a guest or to the pool manager, which can move between threads and be cut by a runner.

use std::{
    io::{self, IoSlice, Read},
    os::fd::{AsFd, OwnedFd},
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    thread::{self, ThreadId},
};

use bytes::{Buf, Bytes};
use hotbed_link::{Opened, loan::Lease};
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    task::AbortHandle,
};

/// The most that is kept at a cut. It is more than a runner lets a socket to envd hold.
const MAX_UNREAD: u64 = 768 << 10;

thread_local! {
    static THIS_THREAD: ThreadId = thread::current().id();
}

/// Clones are the same connection.
#[derive(Clone)]
pub(crate) struct Socket(Arc<Mutex<State>>);

struct State {
    /// `None` once it is cut.
    stream: Option<Opened>,
    /// What is read ahead of the stream.
    unread: Bytes,
    /// The thread whose runtime watches the stream.
    home: ThreadId,
    lease: Option<WatchedLease>,
    /// The reader's and the writer's, for a cut.
    wakers: [Waker; 2],
}

/// The lease of a borrowed socket, and the task that waits for its end.
struct WatchedLease {
    lease: Arc<Lease>,
    watcher: AbortHandle,
}

impl Drop for WatchedLease {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

impl Socket {
    pub(crate) fn new(stream: impl Into<Opened>, unread: Bytes) -> Self {
        let (home, wakers) = (this_thread(), [Waker::noop().clone(), Waker::noop().clone()]);
        Self(Arc::new(Mutex::new(State { stream: Some(stream.into()), unread, home, lease: None, wakers })))
    }

    pub(crate) fn borrowed(stream: TcpStream, lease: Lease) -> Self {
        let (socket, lease) = (Self::new(stream, Bytes::new()), Arc::new(lease));
        let watcher = tokio::spawn(watch(lease.clone(), Arc::downgrade(&socket.0))).abort_handle();
        socket.0.lock().lease = Some(WatchedLease { lease, watcher });
        socket
    }

    /// Gives back what has been read, for the next reader.
    pub(crate) fn unread(&self, bytes: &[u8]) {
        let mut state = self.0.lock();
        state.unread = [bytes, &state.unread].concat().into();
    }

    /// Whether it is open and has nothing to read, as far as its runtime has heard. Otherwise it must be dropped.
    pub(crate) fn is_quiet(&self) -> bool {
        let mut state = self.0.lock();
        state.unread.is_empty() && state.stream.as_mut().is_some_and(Opened::is_empty)
    }

    /// Like [`Self::is_quiet`], and makes this thread its home.
    pub(crate) fn claim(&self) -> bool {
        let mut state = self.0.lock();
        // TLS keeps its stream, and so its first home.
        if state.home == this_thread() || matches!(state.stream, Some(Opened::Encrypted(_))) {
            drop(state);
            return self.is_quiet();
        }
        state.home = this_thread();
        state.stream = match state.stream.take() {
            Some(Opened::Plain(stream)) if has_nothing(&stream) => {
                stream.into_std().and_then(TcpStream::from_std).ok().map(Opened::Plain)
            }
            _ => None,
        };
        state.stream.is_some()
    }

    fn poll_writing<T>(
        &self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut Opened>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut state = self.0.lock();
        let written = write(Pin::new(state.stream.as_mut().ok_or_else(was_cut)?), cx);
        if written.is_pending() {
            state.wakers[1].clone_from(cx.waker());
        }
        written
    }
}

pub(crate) fn this_thread() -> ThreadId {
    THIS_THREAD.with(|id| *id)
}

/// Lets go of the socket as soon as the runner cuts it, however slow the client is. envd takes whatever the host
/// has acknowledged as delivered, so that is kept for the reader.
async fn watch(lease: Arc<Lease>, socket: Weak<Mutex<State>>) {
    lease.until_cut(|| duplicate(&socket)).await;
    let Some(socket) = socket.upgrade() else { return };
    let mut state = socket.lock();
    if let Some(Opened::Plain(stream)) = state.stream.take() {
        let mut unread = Vec::new();
        // It ends in an error, and keeps what came before.
        let _ = (&*SockRef::from(&stream)).take(MAX_UNREAD).read_to_end(&mut unread);
        state.unread = unread.into();
    }
    state.lease = None;
    state.wakers.iter().for_each(Waker::wake_by_ref);
}

fn duplicate(socket: &Weak<Mutex<State>>) -> io::Result<OwnedFd> {
    match &socket.upgrade().ok_or_else(was_cut)?.lock().stream {
        Some(Opened::Plain(stream)) => stream.as_fd().try_clone_to_owned(),
        _ => Err(was_cut()),
    }
}

/// Asks the kernel, and not the runtime.
fn has_nothing(socket: impl AsFd) -> bool {
    rustix::net::recv(socket, &mut [0u8; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT)
        .is_err_and(|error| error == rustix::io::Errno::AGAIN)
}

fn was_cut() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the runner has cut the connection")
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let State { stream, unread, lease, wakers, .. } = &mut *self.0.lock();
        if !unread.is_empty() {
            let len = unread.len().min(buffer.remaining());
            buffer.put_slice(&unread[..len]);
            unread.advance(len);
            return Poll::Ready(Ok(()));
        }
        let room = buffer.remaining();
        if Pin::new(stream.as_mut().ok_or_else(was_cut)?).poll_read(cx, buffer)?.is_pending() {
            wakers[0].clone_from(cx.waker());
            return Poll::Pending;
        }
        // A cut must not pass for the guest's own end.
        if buffer.remaining() == room && lease.as_ref().is_some_and(|watched| watched.lease.is_cut()) {
            return Poll::Ready(Err(was_cut()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_writing(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_writing(cx, |stream, cx| stream.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().stream.as_mut().map_or(Poll::Ready(Ok(())), |stream| Pin::new(stream).poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_writing(cx, |stream, cx| stream.poll_shutdown(cx))
    }
}
