//! The routes under `/files`, which move the contents of files.

mod download;
pub(crate) mod metadata;
mod multipart;
mod staged;
mod upload;

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use hotbed_protocol::envd::RpcError;
use serde::Serialize;

pub(crate) use self::{
    download::download,
    upload::{compose, upload},
};
use crate::body::{self, Response};

/// The failure of a route that is not a Connect call.
#[derive(Debug, Serialize)]
pub(crate) struct RestError {
    code: u16,
    message: String,
}

impl RestError {
    pub(crate) fn new(code: u16, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        use io::ErrorKind::*;
        let code = match error.kind() {
            NotFound => 404,
            NotADirectory if action == "read" => 404,
            NotADirectory | IsADirectory | AlreadyExists | InvalidFilename | InvalidInput => 400,
            StorageFull | QuotaExceeded => 507,
            _ => 500,
        };
        Self::new(code, format!("cannot {action} {path:?}: {error}"))
    }

    pub(crate) fn into_response(self) -> Response {
        body::json(self.code, &self)
    }
}

impl From<RpcError> for RestError {
    fn from(error: RpcError) -> Self {
        Self::new(error.code.status(), error.message)
    }
}

#[derive(Default)]
struct Query {
    path: Option<String>,
    username: Option<String>,
}

impl Query {
    fn parse(uri: &http::Uri) -> Self {
        let mut query = Self::default();
        // The first of a repeated parameter counts, which is the one that a signature covers.
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or("").as_bytes()) {
            match &*name {
                "path" => query.path.get_or_insert_with(|| value.into_owned()),
                "username" => query.username.get_or_insert_with(|| value.into_owned()),
                _ => continue,
            };
        }
        query
    }
}

/// Opens only a regular file. A pipe or a device may have no end, and opening one can block or have effects.
fn open_regular(path: &Path, options: &mut std::fs::OpenOptions) -> io::Result<(File, Metadata)> {
    let check = |metadata: Metadata| match metadata.file_type() {
        kind if kind.is_file() => Ok(metadata),
        kind if kind.is_dir() => Err(io::Error::new(io::ErrorKind::IsADirectory, "it is a directory")),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file")),
    };
    path.metadata().ok().map(check).transpose()?;
    let file = options.mode(0o644).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = check(file.metadata()?)?;
    Ok((file, metadata))
}
