//! Waiting for a pipe, a terminal or inotify on the main thread.

use std::{io, os::fd::OwnedFd, sync::Arc};

use tokio::io::{Interest, unix::AsyncFd};

pub(crate) type Descriptor = AsyncFd<Arc<OwnedFd>>;

pub(crate) fn register(fd: impl Into<Arc<OwnedFd>>, interest: Interest) -> io::Result<Descriptor> {
    // SAFETY: the `Arc` keeps the descriptor open and the same for as long as the `AsyncFd` holds it.
    Ok(unsafe { AsyncFd::register_with_interest(fd.into(), interest) }?)
}
