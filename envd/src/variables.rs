//! The sandbox's variables, for programs that were started before it had any, as a template's start command is.

use std::{
    io,
    os::{linux::net::SocketAddrExt, unix::net},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use crate::{accounts::Accounts, guest::Guest};

/// An abstract socket, which the image's files and mounts cannot hide.
const NAME: &str = "envd/envs";
/// Callers are served one at a time, so this is how long one can hold up the next.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn bind() -> io::Result<UnixListener> {
    let listener = net::UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(NAME)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

pub(crate) async fn serve(listener: UnixListener, guest: Arc<Guest>) {
    loop {
        match listener.accept().await {
            // A caller learns of a failure by the lack of an answer.
            Ok((stream, _)) => drop(answer(stream, &guest).await),
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Only root and the default user are answered.
async fn answer(mut stream: UnixStream, guest: &Guest) -> io::Result<()> {
    let (uid, life) = (stream.peer_cred()?.uid(), guest.life());
    let name = life.default_user.clone();
    let is_default =
        move || Accounts::load().and_then(|accounts| accounts.user(&name)).is_ok_and(|user| user.uid == uid);
    if uid == 0 || tokio::task::spawn_blocking(is_default).await? {
        timeout(PATIENCE, stream.write_all(&serde_json::to_vec(&life.env)?)).await??;
    }
    Ok(())
}
