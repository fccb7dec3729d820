//! What can go wrong on a node.

use std::{io, path::PathBuf, time::Duration};

use hotbed_images::oci;
use hotbed_protocol::ErrorKind;

/// A failure of the runner.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host lacks something.
    #[error("{problem}; {fix}")]
    Host {
        /// What it lacks.
        problem: String,
        /// What to do about it.
        fix: String,
    },
    /// A setting has a value that cannot work.
    #[error("{0}")]
    Setting(String),
    /// Another runner has the data directory.
    #[error("the data directory {0} is in use by another node; stop that one, or give this one its own --data-dir")]
    DataDirInUse(PathBuf),
    /// The pinned Firecracker release could not be fetched, or is not the one that was pinned.
    #[error("cannot get Firecracker from {url}: {reason}; runner.firecracker can name a binary instead")]
    Download {
        /// Where it was asked for.
        url: String,
        /// What went wrong.
        reason: String,
    },
    /// A layer, a snapshot, the guest's assets or the store failed.
    #[error(transparent)]
    Images(#[from] hotbed_images::Error),
    /// The operating system refused.
    #[error("cannot {action}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// The refusal.
        source: io::Error,
    },
    /// The VMM refused a request.
    #[error("the VMM refused {request}: {reason}")]
    Vmm {
        /// What it was asked.
        request: String,
        /// What it said.
        reason: String,
    },
    /// envd refused a request, or answered nonsense.
    #[error("envd: {0}")]
    Envd(String),
    /// Something took too long.
    #[error("{what} took more than {limit:?}")]
    Timeout {
        /// What was waited for.
        what: &'static str,
        /// For how long.
        limit: Duration,
    },
    /// A drain has not ended, for this reason.
    #[error("the node is not drained, so what is left is paused here: {0}")]
    Undrained(String),
    /// A VM ended or stalled in the middle of a step.
    #[error("{reason}; its console ends with:\n{console}")]
    Vm {
        /// The failure.
        reason: String,
        /// The last output of the guest and the VMM.
        console: String,
    },
    /// The guest's help was needed, and it gave none.
    #[error("the guest does not respond: {0}")]
    Unresponsive(String),
    /// A capture could not be made durable.
    #[error("the capture cannot be saved: {0}")]
    Unsaved(String),
    /// A capture is on this node's disk, and could not be taken to the repository.
    #[error("the capture cannot be committed: {0}")]
    Uncommitted(String),
    /// The store could not serve a VM, for this reason.
    #[error("its memory or disk could not be read: {0}")]
    Unreadable(String),
    /// A build cannot go on, through no fault of the node.
    #[error("{0}")]
    Build(String),
    /// A function's program has failed, through no fault of the node.
    #[error("{0}")]
    Program(String),
    /// This node cannot run the guest or the snapshot.
    #[error("{0}")]
    Unsupported(String),
    /// The node has no room, for this reason.
    #[error("the node is at its maximum number of concurrent sandboxes: {0}")]
    Full(String),
    /// The runner is stopping.
    #[error("the node is stopping")]
    Stopping,
    /// A guest cannot go on, for this reason.
    #[error("the sandbox is stalled: {0}")]
    Stalled(String),
    /// A paused guest's disk cannot be used without its memory, for this reason.
    #[error(
        "its disk may lack files that only its memory has, and they cannot be written out: {0}; to boot from the disk \
         as it is, resume with \"allowUnsyncedDisk\": true"
    )]
    Unsynced(Box<Error>),
    /// The node has stopped, and this many sandboxes or snapshots are not on its disk.
    #[error(
        "{0} sandboxes or snapshots could not be saved, as the log says; any VM among them is left for the next start, \
         and would be lost with the host"
    )]
    LeftUnsaved(usize),
    /// A VM's disk has been closed, since its VMM has ended.
    #[error("the VM has ended")]
    VmEnded,
}

impl From<oci::Error> for Error {
    fn from(error: oci::Error) -> Self {
        Self::Images(error.into())
    }
}

impl From<Error> for hotbed_protocol::Error {
    fn from(error: Error) -> Self {
        Self::from_cause(error.kind(), &error)
    }
}

impl Error {
    fn kind(&self) -> ErrorKind {
        use hotbed_images::Error as Images;
        match self {
            Self::Full(_) => ErrorKind::Full,
            Self::Unresponsive(_) => ErrorKind::Unresponsive,
            Self::Unsupported(_) | Self::Build(_) | Self::Program(_) => ErrorKind::Invalid,
            Self::Images(Images::Image(oci::Error::Refused(_) | oci::Error::Denied(_))) => ErrorKind::Invalid,
            Self::Images(Images::Image(_) | Images::Repository(_) | Images::Lost(_)) => ErrorKind::Unavailable,
            Self::Stopping => ErrorKind::Restarting,
            Self::VmEnded | Self::Stalled(_) | Self::Uncommitted(_) | Self::Unreadable(_) => ErrorKind::Unavailable,
            Self::Unsynced(cause) => cause.kind(),
            _ => ErrorKind::Internal,
        }
    }
}

/// An error followed by its causes.
pub(crate) fn describe(error: &dyn std::error::Error) -> String {
    hotbed_protocol::Error::from_cause(ErrorKind::Internal, error).message
}

/// How many characters are kept of the reason that a guest or a VMM gives.
pub(crate) const MAX_REASON: usize = 500;

/// Text from a guest or a VMM as one line of at most `limit` characters, with escapes for those that do not print.
pub(crate) fn printable(text: &str, limit: usize) -> String {
    let escaped = text.chars().flat_map(|c| {
        let is_plain = c.is_ascii_graphic();
        c.escape_debug().filter(move |_| !is_plain).chain(is_plain.then_some(c))
    });
    escaped.take(limit).collect()
}

/// Names the action in an I/O error.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, source: source.into() })
    }
}

/// Gives up on `work` after `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    what: &'static str,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, work).await.map_err(|_| Error::Timeout { what, limit })?
}

/// How long to wait before the next attempt, if the last one came after `backoff` and failed.
pub(crate) fn longer(backoff: Duration) -> Duration {
    (backoff * 2).clamp(Duration::from_millis(250), Duration::from_secs(10))
}

/// Runs `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.doing("finish a blocking task")?.map_err(Into::into)
}

/// Runs `work` on a thread of its own, which a stop does not wait for. That suits what waits for the repository.
pub(crate) async fn apart<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Error> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("repository".into());
    thread.spawn(move || drop(done.send(work()))).doing("start a thread")?;
    outcome.await.map_err(io::Error::other).doing("finish a blocking task")?.map_err(Into::into)
}

/// The same at a low priority, which the threads that it starts have too.
pub(crate) async fn gently<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Error> {
    apart(|| {
        // On Linux that is the calling thread alone.
        let _ = rustix::process::nice(10);
        work()
    })
    .await
}
