//! `POST /files` and `POST /files/compose`.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::fchown,
    path::{Path, PathBuf},
    sync::Arc,
};

use flate2::bufread::MultiGzDecoder;
use hotbed_protocol::{envd::filesystem::WrittenFile, random_bytes};
use http::{HeaderMap, header};
use serde::Deserialize;

use super::{
    Query, RestError,
    metadata::{self, Metadata},
    multipart::Multipart,
    open_regular,
    staged::Staged,
};
use crate::{
    body::{self, BodyReader, PIECE_LEN, Request, Response},
    guest::Life,
    paths::{Caller, allow_fixed_owner, name_of},
    rpc,
};

/// The response names every file of a request, so their paths are held until then.
const MAX_PATH_BYTES: usize = 4 << 20;

pub(crate) async fn upload(life: Arc<Life>, request: Request) -> Result<Response, RestError> {
    let (head, mut body) = request.into_parts();
    let (result, mut body) = body::blocking(move || {
        let result = receive(life, &Query::parse(&head.uri), &head.headers, BodyReader::new(&mut body));
        (result, body)
    })
    .await?;
    body::discard(&mut body).await;
    result
}

fn receive(life: Arc<Life>, query: &Query, headers: &HeaderMap, body: impl BufRead) -> Result<Response, RestError> {
    let caller = Caller::find(life, query.username.as_deref())?;
    let metadata = metadata::from_headers(headers)?;
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
    let mut body: Box<dyn BufRead> = match header(header::CONTENT_ENCODING).to_ascii_lowercase().as_str() {
        "" | "identity" => Box::new(body),
        "gzip" => Box::new(BufReader::with_capacity(PIECE_LEN, MultiGzDecoder::new(body))),
        other => {
            return Err(RestError::new(400, format!("the content encoding must be gzip or identity, not {other:?}")));
        }
    };
    let path = query.path.as_deref().filter(|path| !path.is_empty());
    let content_type = header(header::CONTENT_TYPE);
    let written = match content_type.split(';').next().unwrap_or("").trim().to_ascii_lowercase().as_str() {
        "multipart/form-data" => {
            receive_parts(&caller, path, &metadata, Multipart::new(body, content_type).map_err(unreadable)?)?
        }
        "application/octet-stream" => {
            let path = caller.resolve(path.ok_or_else(|| RestError::new(400, "the upload needs a path parameter"))?)?;
            store(&caller, &path, &metadata, &mut body)?;
            vec![path]
        }
        other => {
            let message =
                format!("the content type must be multipart/form-data or application/octet-stream, not {other:?}");
            return Err(RestError::new(400, message));
        }
    };
    let files = written.into_iter().map(move |path| Ok(describe(&path, metadata.clone())));
    body::json_array(None, files).map_err(|error| RestError::new(500, error.to_string()))
}

fn receive_parts(
    caller: &Caller,
    path: Option<&str>,
    metadata: &Metadata,
    mut parts: Multipart<impl BufRead>,
) -> Result<Vec<PathBuf>, RestError> {
    let refuse = |message: &str| RestError::new(400, message);
    let (mut written, mut path_bytes) = (Vec::new(), 0);
    while let Some(part) = parts.next_part().map_err(unreadable)? {
        if part.name.as_deref() != Some("file") {
            continue;
        }
        if path.is_some() && !written.is_empty() {
            return Err(refuse("with a path parameter, the upload takes one file; only the first was written"));
        }
        let name = path.or(part.filename.as_deref()).filter(|name| !name.is_empty());
        let path = caller.resolve(name.ok_or_else(|| refuse("a file needs a path parameter or a file name"))?)?;
        path_bytes += path.as_os_str().len();
        if path_bytes > MAX_PATH_BYTES {
            return Err(refuse(&format!(
                "the paths of one upload are over 4 MiB; only {} files were written",
                written.len()
            )));
        }
        store(caller, &path, metadata, &mut parts)?;
        written.push(path);
    }
    if written.is_empty() { Err(refuse("the upload has no part named \"file\"")) } else { Ok(written) }
}

fn unreadable(error: io::Error) -> RestError {
    RestError::new(400, format!("cannot read the upload: {error}"))
}

fn describe(path: &Path, metadata: Metadata) -> WrittenFile {
    WrittenFile { name: name_of(path), path: path.to_string_lossy().into_owned(), metadata }
}

/// The file stays as it was unless all of `content` arrives and fits.
fn store(caller: &Caller, path: &Path, metadata: &Metadata, content: &mut impl BufRead) -> Result<(), RestError> {
    let failed = |error| RestError::io("write", path, &error);
    let mut staged = Staged::new(path);
    while let piece @ [_, ..] = content.fill_buf().map_err(unreadable)? {
        staged.append(piece).map_err(failed)?;
        let len = piece.len();
        content.consume(len);
    }
    caller.make_parents(path).map_err(failed)?;
    let file = staged.commit(|| open_as(caller, path, File::options().write(true).create(true))).map_err(failed)?;
    metadata::replace(&file, metadata).map_err(|error| RestError::io("store the metadata of", path, &error))
}

/// Opens a file, and makes the caller its owner.
fn open_as(caller: &Caller, path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let (file, _) = open_regular(path, options)?;
    allow_fixed_owner(fchown(&file, Some(caller.user.uid), Some(caller.user.gid)))?;
    Ok(file)
}

#[derive(Deserialize)]
struct Composition {
    source_paths: Vec<String>,
    destination: String,
    username: Option<String>,
}

pub(crate) async fn compose(life: Arc<Life>, request: Request) -> Result<Response, RestError> {
    let request: Composition = rpc::read_json(&mut request.into_body()).await?;
    if request.source_paths.is_empty() || request.destination.is_empty() {
        return Err(RestError::new(400, "source_paths and destination must not be empty"));
    }
    body::blocking(move || {
        let caller = Caller::find(life, request.username.as_deref())?;
        let destination = caller.resolve(&request.destination)?;
        let sources = request.source_paths.iter().map(|path| caller.resolve(path)).collect::<Result<Vec<_>, _>>()?;
        join(&caller, &sources, &destination)?;
        Ok(body::json(200, &describe(&destination, Metadata::new())))
    })
    .await?
}

/// On failure, the sources and the destination stay as they were.
fn join(caller: &Caller, sources: &[PathBuf], destination: &Path) -> Result<(), RestError> {
    let failed = |error| RestError::io("write", destination, &error);
    let open = |source| {
        open_regular(source, File::options().read(true)).map_err(|error| RestError::io("read", source, &error))
    };
    // Two paths can name one file through a linked folder, and removing that source would remove the result.
    let real = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let real_destination = real(destination);
    for source in sources {
        open(source)?;
        if real(source) == real_destination {
            return Err(RestError::new(400, format!("{source:?} cannot be both a source and the destination")));
        }
    }
    let staged = destination.with_file_name(format!(".compose-{:016x}", u64::from_ne_bytes(random_bytes())));
    caller.make_parents(&staged).map_err(failed)?;
    let mut file = open_as(caller, &staged, File::options().write(true).create_new(true)).map_err(failed)?;
    let joined = sources
        .iter()
        .try_for_each(|source| io::copy(&mut open(source)?.0, &mut file).map(drop).map_err(failed))
        .and_then(|()| fs::rename(&staged, destination).map_err(failed));
    if joined.is_err() {
        let _ = fs::remove_file(&staged);
        return joined;
    }
    sources.iter().try_for_each(|source| match fs::remove_file(source) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(RestError::io("remove", source, &error)),
        _ => Ok(()),
    })
}
