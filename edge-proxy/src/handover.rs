//! Passes the listening socket from one edge to the next, so that it is never closed and no client is refused.
//!
//! The new edge connects to a Unix socket that is named for the address, and is sent both listeners. Once it accepts
//! clients it answers with one byte, and the old edge stops accepting. If it fails first, nothing has changed.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpListener},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    time::Duration,
};

use hotbed_link::descriptors;
use tokio::io::AsyncReadExt;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// An edge's place between the one before it and the one after.
#[derive(Debug)]
pub struct Handover {
    successors: UnixListener,
    predecessor: Option<UnixStream>,
}

impl Handover {
    /// For the first edge on a listener.
    pub fn offer(listener: &TcpListener) -> io::Result<Self> {
        Ok(Self { successors: descriptors::listen(&name(listener.local_addr()?))?, predecessor: None })
    }

    /// Takes the listener of the edge that serves `address`, if one does. That one serves on until this one does.
    pub fn take(address: SocketAddr) -> io::Result<Option<(TcpListener, Self)>> {
        let predecessor = match descriptors::connect(&name(address)) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
            connected => connected?,
        };
        predecessor.set_nonblocking(false)?;
        predecessor.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let (_, passed) = descriptors::receive(&predecessor).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::other("it does not answer"),
            _ => error,
        })?;
        let [listener, successors] = <[_; 2]>::try_from(passed)
            .map_err(|_| io::Error::other("it refused; run as root, or as the user that it runs as"))?;
        Ok(Some((listener.into(), Self { successors: successors.into(), predecessor: Some(predecessor) })))
    }

    /// Relieves the edge before this one, and returns once the next has taken over.
    pub(crate) async fn until_succeeded(self, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.successors.set_nonblocking(true)?;
        let successors = tokio::net::UnixListener::from_std(self.successors)?;
        if let Some(mut predecessor) = self.predecessor {
            // It may have ended meanwhile, which leaves this edge alone just the same.
            let _ = predecessor.write_all(b"\n");
        }
        loop {
            let attempt = async {
                let (mut successor, _) = successors.accept().await?;
                descriptors::check_peer(&successor)?;
                descriptors::send(&successor, &[listener, successors.as_fd()])?;
                successor.read_u8().await
            };
            let Err(error) = attempt.await else { return Ok(()) };
            tracing::warn!("another process began to take over and did not finish ({error}); this edge serves on");
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
    }
}

fn name(address: SocketAddr) -> String {
    format!("hotbed/edge/{address}")
}
