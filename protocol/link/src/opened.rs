//! What a connection's bytes travel in: TCP, or TLS to a role on another host.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

/// A connection that this end has opened.
#[derive(Debug)]
pub enum Opened {
    /// Of a link that does not encrypt.
    Plain(TcpStream),
    /// Of one that does.
    Encrypted(Box<TlsStream<TcpStream>>),
}

macro_rules! either {
    ($opened:expr, $method:ident($($argument:expr),*)) => {
        match $opened.get_mut() {
            Opened::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Opened::Encrypted(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

impl From<TcpStream> for Opened {
    fn from(stream: TcpStream) -> Self {
        Self::Plain(stream)
    }
}

impl Opened {
    /// Whether it is open and has nothing to read, as far as its runtime has heard. It may take a byte.
    pub fn is_empty(&mut self) -> bool {
        let mut nobody = Context::from_waker(Waker::noop());
        match self {
            Self::Plain(stream) => {
                stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            }
            Self::Encrypted(stream) => {
                Pin::new(stream).poll_read(&mut nobody, &mut ReadBuf::new(&mut [0])).is_pending()
            }
        }
    }
}

impl AsyncRead for Opened {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_read(cx, buffer))
    }
}

impl AsyncWrite for Opened {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        either!(self, poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self, poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_shutdown(cx))
    }
}
