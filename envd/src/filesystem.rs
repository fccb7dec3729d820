//! The methods of `filesystem.Filesystem`.

mod entry;
mod notify;
pub(crate) mod tree;
mod watch;

use std::{fs, io, path::Path, sync::Arc};

use hotbed_protocol::envd::{
    Code, Empty, RpcError,
    filesystem::{EntryResponse, ListDirRequest, MoveRequest, PathRequest, WatcherId},
};
use serde::de::DeserializeOwned;

pub(crate) use self::watch::Watchers;
use crate::{
    body::{self, Request, Response},
    guest::Guest,
    paths::Caller,
    rpc::{self, Terms, invalid},
    server::no_such_method,
};

pub(crate) async fn call(guest: Arc<Guest>, method: &str, request: Request) -> Response {
    let (guest, watchers) = (&*guest, &guest.watchers);
    match method {
        "Stat" => as_caller(guest, request, stat).await,
        "MakeDir" => as_caller(guest, request, make_dir).await,
        "Move" => as_caller(guest, request, rename).await,
        "ListDir" => as_caller(guest, request, list_dir).await,
        "Remove" => as_caller(guest, request, remove).await,
        "WatchDir" => rpc::server_stream(request, |terms, request| watchers.stream(guest.life(), terms, request)).await,
        "CreateWatcher" => rpc::unary(request, |terms, request| watchers.create(guest.life(), terms, request)).await,
        "GetWatcherEvents" => rpc::unary(request, |_, id: WatcherId| watchers.events(id)).await,
        "RemoveWatcher" => rpc::unary(request, |_, id: WatcherId| async move { watchers.remove(&id) }).await,
        _ => no_such_method(method),
    }
}

async fn as_caller<T: DeserializeOwned + Send + 'static>(
    guest: &Guest,
    request: Request,
    work: fn(Caller, T) -> Result<Response, RpcError>,
) -> Response {
    let life = guest.life();
    rpc::unary(request, |terms: Terms, message| async move {
        body::blocking(move || work(Caller::find(life, terms.user.as_deref())?, message)).await?
    })
    .await
}

fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> RpcError {
    move |error| {
        use io::ErrorKind::*;
        let code = match error.kind() {
            NotFound => Code::NotFound,
            NotADirectory if action == "find" => Code::NotFound,
            NotADirectory | IsADirectory | AlreadyExists | DirectoryNotEmpty | InvalidFilename | InvalidInput => {
                Code::InvalidArgument
            }
            _ => Code::Internal,
        };
        RpcError::new(code, format!("cannot {action} {path:?}: {error}"))
    }
}

fn require_dir(path: &Path) -> Result<(), RpcError> {
    if fs::metadata(path).map_err(failed("find", path))?.is_dir() {
        Ok(())
    } else {
        Err(invalid(format!("{path:?} is not a directory")))
    }
}

fn describe(caller: &Caller, path: &Path) -> Result<Response, RpcError> {
    let entry = entry::describe(path, &caller.accounts).map_err(failed("find", path))?;
    Ok(body::json(200, &EntryResponse { entry }))
}

fn stat(caller: Caller, request: PathRequest) -> Result<Response, RpcError> {
    describe(&caller, &caller.resolve(&request.path)?)
}

fn make_dir(caller: Caller, request: PathRequest) -> Result<Response, RpcError> {
    let path = caller.resolve(&request.path)?;
    match fs::metadata(&path) {
        Ok(found) if found.is_dir() => {
            return Err(RpcError::new(Code::AlreadyExists, format!("the directory {path:?} exists")));
        }
        Ok(_) => return Err(invalid(format!("{path:?} exists and is not a directory"))),
        Err(_) => caller.make_dirs(&path).map_err(failed("make", &path))?,
    }
    describe(&caller, &path)
}

fn rename(caller: Caller, request: MoveRequest) -> Result<Response, RpcError> {
    if request.source.is_empty() || request.destination.is_empty() {
        return Err(invalid("a move needs a source and a destination"));
    }
    let (source, destination) = (caller.resolve(&request.source)?, caller.resolve(&request.destination)?);
    fs::symlink_metadata(&source).map_err(failed("find", &source))?;
    caller
        .make_parents(&destination)
        .and_then(|()| fs::rename(&source, &destination))
        .map_err(failed(&format!("move {source:?} to"), &destination))?;
    describe(&caller, &destination)
}

fn list_dir(caller: Caller, request: ListDirRequest) -> Result<Response, RpcError> {
    let path = caller.resolve(&request.path)?;
    require_dir(&path)?;
    let entries = tree::Walk::new(path.clone(), request.depth.max(1) as usize).filter_map(move |found| {
        match found.and_then(|found| entry::describe(&found.path, &caller.accounts)) {
            Err(error) if tree::is_gone(&error) => None,
            described => Some(described),
        }
    });
    body::json_array(Some("entries"), entries).map_err(failed("list", &path))
}

fn remove(caller: Caller, request: PathRequest) -> Result<Response, RpcError> {
    let path = caller.resolve(&request.path)?;
    // An empty path would mean the home directory, and is more likely a variable that was never set.
    if request.path.is_empty() || path.file_name().is_none() {
        return Err(invalid(format!("{:?} does not name something that can be removed", request.path)));
    }
    tree::remove(&path).map_err(failed("remove", &path))?;
    Ok(body::json(200, &Empty {}))
}
