//! An HTTP/1 connection whose writes never wait.
//!
//! One of Pingora's sessions cannot read while it writes, so two peers that both have much to send would wait for each
//! other for ever. Here a write only joins a queue, and the exchange empties the queue while it goes on reading. That
//! also puts a head and its body into one system call.

use std::{
    collections::VecDeque,
    fmt,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use async_trait::async_trait;
use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use pingora_core::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl, TimingDigest, UniqueID,
    UniqueIDType, raw_connect::ProxyDigest,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The most bytes of a request's head, or of a reply's together with its interim ones.
pub(crate) const MAX_HEAD: usize = 64 << 10;
/// A piece below this size is copied, to be sent with its neighbours.
const SMALL: usize = 8 << 10;
const MAX_SLICES: usize = 16;

/// A socket, with or without TLS.
pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

/// Clones are the same connection.
#[derive(Clone)]
pub(crate) struct Wire(Arc<Mutex<State>>);

struct State {
    transport: Box<dyn Transport>,
    /// What waits to be sent: these pieces, and then `tail`.
    pieces: VecDeque<Bytes>,
    tail: BytesMut,
    /// How many bytes have joined the queue since it was last empty and flushed.
    backlog: usize,
    closing: bool,
    /// How much more may be read.
    limit: Option<usize>,
}

impl Wire {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        let (pieces, tail) = Default::default();
        Self(Arc::new(Mutex::new(State { transport, pieces, tail, backlog: 0, closing: false, limit: None })))
    }

    /// Makes reads fail after this many more bytes.
    pub(crate) fn limit_reads(&self, limit: Option<usize>) {
        self.0.lock().limit = limit;
    }

    pub(crate) fn is_at_limit(&self) -> bool {
        self.0.lock().limit == Some(0)
    }

    pub(crate) fn push_slice(&self, bytes: &[u8]) {
        let mut state = self.0.lock();
        state.backlog += bytes.len();
        state.tail.extend_from_slice(bytes);
    }

    pub(crate) fn push(&self, piece: Bytes) {
        if piece.len() < SMALL {
            return self.push_slice(&piece);
        }
        let mut state = self.0.lock();
        state.backlog += piece.len();
        let before = state.tail.split().freeze();
        state.pieces.extend([before, piece].into_iter().filter(|piece| !piece.is_empty()));
    }

    /// Closes the sending half, after what is queued.
    pub(crate) fn close(&self) {
        self.0.lock().closing = true;
    }

    /// 0 once all is sent.
    pub(crate) fn backlog(&self) -> usize {
        let state = self.0.lock();
        state.backlog + usize::from(state.closing)
    }

    pub(crate) fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let State { transport, pieces, tail, backlog, closing, .. } = &mut *self.0.lock();
        let mut transport = Pin::new(&mut **transport);
        while !pieces.is_empty() || !tail.is_empty() {
            let mut sent = ready!(if pieces.is_empty() {
                transport.as_mut().poll_write(cx, tail)
            } else {
                let mut all = pieces.iter().map(Bytes::as_ref).chain([&tail[..]]);
                let slices: [_; MAX_SLICES] = std::array::from_fn(|_| IoSlice::new(all.next().unwrap_or_default()));
                transport.as_mut().poll_write_vectored(cx, &slices[..MAX_SLICES.min(pieces.len() + 1)])
            })?;
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            while let Some(whole) = pieces.pop_front_if(|piece| piece.len() <= sent) {
                sent -= whole.len();
            }
            match pieces.front_mut() {
                Some(piece) => piece.advance(sent),
                None if sent == tail.len() => tail.clear(),
                None => tail.advance(sent),
            }
        }
        if tail.capacity() > 2 * SMALL {
            *tail = BytesMut::new();
        }
        ready!(if *closing { transport.poll_shutdown(cx) } else { transport.poll_flush(cx) })?;
        (*backlog, *closing) = (0, false);
        Poll::Ready(Ok(()))
    }

    /// Sends bytes without copying them. The queue must be empty.
    pub(crate) async fn send_directly(&self, mut bytes: &[u8]) -> io::Result<()> {
        std::future::poll_fn(|cx| {
            let mut state = self.0.lock();
            while !bytes.is_empty() {
                match ready!(Pin::new(&mut state.transport).poll_write(cx, bytes))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    sent => bytes.advance(sent),
                }
            }
            Pin::new(&mut state.transport).poll_flush(cx)
        })
        .await
    }

    pub(crate) async fn send(&self) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_send(cx)).await
    }
}

impl AsyncRead for Wire {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let State { transport, limit, .. } = &mut *self.0.lock();
        if *limit == Some(0) {
            return Poll::Ready(Err(io::Error::other("the head is too long")));
        }
        let before = buffer.filled().len();
        match ready!(Pin::new(transport).poll_read(cx, buffer)) {
            // Many peers close without telling TLS. HTTP's own framing shows whether something is missing.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            read => read?,
        }
        *limit = limit.map(|limit| limit.saturating_sub(buffer.filled().len() - before));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.push_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close();
        Poll::Ready(Ok(()))
    }
}

/// A connection with no queue, for HTTP/2, which has its own.
pub(crate) struct Direct(pub(crate) Box<dyn Transport>);

impl AsyncRead for Direct {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Direct {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// What else Pingora asks of a connection. It serves Pingora's logs and pools, which the edge does not use.
macro_rules! pingora_io {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($name))
            }
        }

        #[async_trait]
        impl Shutdown for $name {
            async fn shutdown(&mut self) {
                let _ = tokio::io::AsyncWriteExt::shutdown(self).await;
            }
        }

        impl UniqueID for $name {
            fn id(&self) -> UniqueIDType {
                -1
            }
        }

        impl GetTimingDigest for $name {
            fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
                Vec::new()
            }
        }

        impl GetProxyDigest for $name {
            fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
                None
            }
        }

        impl GetSocketDigest for $name {
            fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
                None
            }
        }

        impl Ssl for $name {}
        impl Peek for $name {}
    )*};
}

pingora_io!(Wire, Direct);

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn pieces_of_any_size_arrive_in_order_through_a_narrow_pipe() {
        for width in [1000, SMALL, 5 * SMALL + 1] {
            let (near, mut far) = tokio::io::duplex(width);
            let (wire, mut expected) = (Wire::new(Box::new(near)), Vec::new());
            for n in 0..60 {
                let piece = vec![n as u8; [0, 1, SMALL - 1, SMALL, 3 * SMALL, SMALL, 7][n % 7]];
                expected.extend_from_slice(&piece);
                wire.push(piece.into());
            }
            wire.close();
            let mut arrived = Vec::new();
            tokio::try_join!(wire.send(), far.read_to_end(&mut arrived)).unwrap();
            assert!(arrived == expected && wire.backlog() == 0, "through {width} bytes");
        }
    }
}
