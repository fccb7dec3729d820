//! Where a body is written: towards a client or a guest, in either version of HTTP. No write waits.

use std::{
    collections::VecDeque,
    io::{self, Write},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::SendStream;
use http::HeaderMap;

use crate::wire::Wire;

/// With this much unsent, the other side is not read.
const ROOM: usize = 64 << 10;

/// How an HTTP/1 peer finds the end of a body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// From the head.
    Length,
    Chunked,
    /// The sending half closes.
    Close,
}

pub(crate) enum Outlet {
    H1(Wire, Framing),
    H2(Box<Stream>),
    /// Takes nothing: not yet, or no longer.
    Shut,
}

pub(crate) struct Stream {
    sender: SendStream<Bytes>,
    pieces: VecDeque<Bytes>,
    /// The end that follows the pieces, as its trailers.
    end: Option<HeaderMap>,
}

impl Outlet {
    pub(crate) fn h2(sender: SendStream<Bytes>) -> Self {
        Self::H2(Box::new(Stream { sender, pieces: VecDeque::new(), end: None }))
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        match self {
            // An empty chunk would end the body.
            _ if piece.is_empty() => {}
            Self::H1(wire, Framing::Chunked) => {
                let mut line = io::Cursor::new([0; 18]);
                write!(line, "{:x}\r\n", piece.len()).expect("a length has at most 16 digits");
                wire.push_slice(&line.get_ref()[..line.position() as usize]);
                wire.push(piece);
                wire.push_slice(b"\r\n");
            }
            Self::H1(wire, _) => wire.push(piece),
            Self::H2(stream) => stream.pieces.push_back(piece),
            Self::Shut => {}
        }
    }

    /// Only HTTP/2 carries the trailers.
    pub(crate) fn end(&mut self, trailers: Option<HeaderMap>) {
        match self {
            Self::H1(wire, Framing::Chunked) => wire.push_slice(b"0\r\n\r\n"),
            Self::H1(wire, Framing::Close) => wire.close(),
            Self::H2(stream) => stream.end = Some(trailers.unwrap_or_default()),
            Self::H1(_, Framing::Length) | Self::Shut => {}
        }
    }

    /// Makes sure that the body cannot pass for whole. An HTTP/1 connection has to be dropped next.
    pub(crate) fn abort(&mut self) {
        if let Self::H2(mut stream) = std::mem::replace(self, Self::Shut) {
            stream.sender.send_reset(h2::Reason::INTERNAL_ERROR);
        }
    }

    fn backlog(&self) -> usize {
        match self {
            Self::H1(wire, _) => wire.backlog(),
            // Each piece counts for more than its bytes, so that few of them wait.
            Self::H2(stream) => {
                stream.pieces.iter().map(|piece| piece.len().max(ROOM / 64)).sum::<usize>()
                    + usize::from(stream.end.is_some())
            }
            Self::Shut => 0,
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.backlog() < ROOM
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.backlog() == 0
    }

    /// Ready when all is sent. An HTTP/2 stream also wakes the task if its peer resets it later.
    pub(crate) fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let has_ended = match self {
            Self::H1(wire, _) if wire.backlog() > 0 => return wire.poll_send(cx),
            Self::H2(stream) => ready!(stream.poll_send(cx)).map_err(io::Error::other)?,
            _ => false,
        };
        if has_ended {
            *self = Self::Shut;
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) async fn send(&mut self) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_send(cx)).await
    }
}

impl Stream {
    /// Gives whether the stream has ended.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, h2::Error>> {
        if let Poll::Ready(reason) = self.sender.poll_reset(cx)? {
            return Poll::Ready(Err(reason.into()));
        }
        while let Some(piece) = self.pieces.front_mut() {
            self.sender.reserve_capacity(piece.len());
            if self.sender.capacity() == 0 {
                ready!(self.sender.poll_capacity(cx)).unwrap_or(Err(h2::Reason::STREAM_CLOSED.into()))?;
                continue;
            }
            let part = piece.split_to(piece.len().min(self.sender.capacity()));
            self.pieces.pop_front_if(|piece| piece.is_empty());
            let is_last = self.pieces.is_empty() && self.end.as_ref().is_some_and(HeaderMap::is_empty);
            self.sender.send_data(part, is_last)?;
            if is_last {
                return Poll::Ready(Ok(true));
            }
        }
        match self.end.take() {
            None => return Poll::Ready(Ok(false)),
            Some(trailers) if trailers.is_empty() => self.sender.send_data(Bytes::new(), true)?,
            Some(trailers) => self.sender.send_trailers(trailers)?,
        }
        Poll::Ready(Ok(true))
    }
}
