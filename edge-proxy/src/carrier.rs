//! What a socket's bytes travel in: TCP, or TLS to a runner on another host.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use hotbed_link::Opened;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

pub(crate) enum Carrier {
    Tcp(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

macro_rules! either {
    ($carrier:expr, $method:ident($($argument:expr),*)) => {
        match $carrier.get_mut() {
            Carrier::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Carrier::Tls(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

impl From<TcpStream> for Carrier {
    fn from(stream: TcpStream) -> Self {
        Self::Tcp(stream)
    }
}

impl From<Opened> for Carrier {
    fn from(opened: Opened) -> Self {
        match opened {
            Opened::Plain(stream) => Self::Tcp(stream),
            Opened::Encrypted(stream) => Self::Tls(stream),
        }
    }
}

impl Carrier {
    /// Whether it is open and has nothing to read, as far as its runtime has heard. It may take a byte.
    pub(crate) fn is_empty(&mut self) -> bool {
        let mut nobody = Context::from_waker(Waker::noop());
        match self {
            Self::Tcp(stream) => {
                stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            }
            Self::Tls(stream) => Pin::new(stream).poll_read(&mut nobody, &mut ReadBuf::new(&mut [0])).is_pending(),
        }
    }
}

impl AsyncRead for Carrier {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_read(cx, buffer))
    }
}

impl AsyncWrite for Carrier {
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
