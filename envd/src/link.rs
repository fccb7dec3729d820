//! One client's socket, and the output in it that may not have reached the host yet.
//!
//! A pause cuts every connection. The host passes on all that it has received by then, less any partial frame. So a
//! frame that has not left the guest whole is given back to its source, for the next reader.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    os::fd::AsRawFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::net::sockopt::set_socket_linger;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::Notify,
};

/// Asking the kernel what has arrived costs a system call, so it waits until this many bytes may have.
const CHECK_AFTER: u64 = 4 << 10;
const UNACKNOWLEDGED: libc::c_ulong = libc::TIOCOUTQ;
const UNSENT: libc::c_ulong = libc::SIOCOUTQNSD;

pub(crate) struct Link {
    wire: Mutex<Wire>,
    flushed: Notify,
}

/// Positions count the bytes written to the socket.
struct Wire {
    stream: TcpStream,
    written: u64,
    /// Oldest first.
    in_transit: VecDeque<Frame>,
}

struct Frame {
    end: u64,
    give_back: Box<dyn FnOnce() + Send>,
}

impl Wire {
    /// The length of one of the socket's queues, which the kernel still knows after a reset.
    fn queued(&self, queue: libc::c_ulong) -> u64 {
        let mut len: libc::c_int = 0;
        // SAFETY: both requests write one int. If the call fails, `len` stays 0 and all counts as delivered.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), queue, &raw mut len) };
        len.unsigned_abs().into()
    }

    /// Takes every frame that has left `queue` as delivered.
    fn forget_all_but(&mut self, queue: libc::c_ulong) {
        if !self.in_transit.is_empty() {
            let delivered = self.written.saturating_sub(self.queued(queue));
            self.in_transit.retain(|frame| frame.end > delivered);
        }
    }
}

impl Link {
    pub(crate) fn new(stream: TcpStream) -> Arc<Self> {
        let wire = Wire { stream, written: 0, in_transit: VecDeque::new() };
        Arc::new(Self { wire: Mutex::new(wire), flushed: Notify::new() })
    }

    /// For a response's body: waits until all that it gave so far is in the socket. hyper flushes whenever a body
    /// has to wait.
    pub(crate) async fn flushed(&self) {
        self.flushed.notified().await;
    }

    /// Follows the frame of `len` bytes that a body gives right after [`Self::flushed`].
    pub(crate) fn follow(&self, len: usize, give_back: impl FnOnce() + Send + 'static) {
        let mut wire = self.wire.lock();
        if wire.in_transit.front().is_some_and(|oldest| oldest.end + CHECK_AFTER <= wire.written + len as u64) {
            wire.forget_all_but(UNACKNOWLEDGED);
        }
        // It goes out as one chunk, after a line with its length in hexadecimal.
        let line = len.max(1).ilog(16) as usize + 1 + "\r\n".len();
        let end = wire.written + (line + len) as u64;
        wire.in_transit.push_back(Frame { end, give_back: Box::new(give_back) });
    }

    /// A client that asks again has read the last response.
    pub(crate) fn begin_request(&self) {
        self.wire.lock().in_transit.clear();
    }

    /// Whether the kernel is about to send more. If all that it sent is acknowledged, the host has no room for more.
    pub(crate) fn is_sending(&self) -> bool {
        let wire = self.wire.lock();
        !wire.in_transit.is_empty() && (1..wire.queued(UNACKNOWLEDGED)).contains(&wire.queued(UNSENT))
    }

    /// Takes what has been sent as delivered, since it reaches the host ahead of the answer to a freeze. The host may
    /// hold its acknowledgement back for longer than a freeze can wait.
    pub(crate) fn settle(&self) {
        self.wire.lock().forget_all_but(UNSENT);
    }

    /// Gives back, newest first, what was not delivered. The connection must be dropped next.
    pub(crate) fn recall(&self) {
        let mut wire = self.wire.lock();
        wire.forget_all_but(UNACKNOWLEDGED);
        let frames = std::mem::take(&mut wire.in_transit);
        if !frames.is_empty() {
            // An orderly close would still try to send them.
            let _ = set_socket_linger(&wire.stream, Some(Duration::ZERO));
        }
        drop(wire);
        frames.into_iter().rev().for_each(|frame| (frame.give_back)());
    }
}

/// A link as hyper uses it.
pub(crate) struct Io(pub(crate) Arc<Link>);

impl AsyncRead for Io {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.wire.lock().stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Io {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut wire = self.0.wire.lock();
        let len = ready!(Pin::new(&mut wire.stream).poll_write_vectored(cx, slices))?;
        wire.written += len as u64;
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.flushed.notify_waiters();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.wire.lock().stream).poll_shutdown(cx)
    }
}
