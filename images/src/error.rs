//! What can go wrong with bytes at rest.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::oci;

/// A failure to read, write, build or serve an image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action} {path}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// The refusal.
        source: io::Error,
    },
    /// A file does not hold what was written to it. A retry does not help.
    #[error("{path} is damaged: {reason}")]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A later release wrote the file.
    #[error("{path} has format version {version}, which only a later release of Hotbed can read")]
    TooNew {
        /// The file.
        path: PathBuf,
        /// The version that it names.
        version: u32,
    },
    /// A read or write reaches past the end.
    #[error("{len} bytes at {offset} do not fit in {size} bytes")]
    OutOfRange {
        /// Where it starts.
        offset: u64,
        /// How long it is.
        len: u64,
        /// The size of the disk or memory.
        size: u64,
    },
    /// A program that builds the guest failed.
    #[error("{program} failed ({status}):\n{output}")]
    Tool {
        /// Its name.
        program: String,
        /// How it ended.
        status: std::process::ExitStatus,
        /// The end of its output.
        output: String,
    },
    /// The caller called the work off.
    #[error("stopped before the guest was built")]
    Cancelled,
    /// An image cannot be had.
    #[error(transparent)]
    Image(#[from] oci::Error),
    /// The repository failed, also after retries.
    #[error("the repository: {0}")]
    Repository(String),
    /// The repository answers, and an object is missing from it or damaged. Waiting does not help.
    #[error("the repository: {0}")]
    Lost(String),
    /// The bytes have to be fetched, and the caller would not wait.
    #[error("the bytes are not on this node")]
    Miss,
    /// A request had to wait, and whoever made it has been killed.
    #[error("nobody waits for the answer any more")]
    Abandoned,
    /// The store refused a request.
    #[error("the store: {0}")]
    Store(String),
}

impl Error {
    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }

    /// The error number that stands for it.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Io { source, .. } => source.raw_os_error().unwrap_or(libc::EIO),
            Self::OutOfRange { .. } => libc::EINVAL,
            _ => libc::EIO,
        }
    }

    /// Whether the cause is an outage or a full disk, so that the same request can succeed later.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Repository(_) | Self::Miss => true,
            Self::Image(error) => matches!(error, oci::Error::Unavailable(_) | oci::Error::Denied(_)),
            _ => matches!(self.errno(), libc::ENOSPC | libc::EDQUOT),
        }
    }

    /// The same failure, for another reader that waited for the same fetch.
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::Repository(reason) => Self::Repository(reason.clone()),
            Self::Lost(reason) => Self::Lost(reason.clone()),
            Self::Image(error) => Self::Image(error.clone()),
            other if other.is_transient() => Self::Repository(other.describe()),
            other => Self::Store(other.describe()),
        }
    }

    /// This error followed by its causes.
    pub(crate) fn describe(&self) -> String {
        hotbed_protocol::Error::from_cause(hotbed_protocol::ErrorKind::Internal, self).message
    }
}

/// Names the action and the file in an I/O error.
pub trait Context<T> {
    /// Turns a failure into `cannot {action} {path}`.
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, path: path.as_ref().to_owned(), source: source.into() })
    }
}
