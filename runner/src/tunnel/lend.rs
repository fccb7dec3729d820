//! Lending a guest's socket to an edge on this host, which spares every byte a trip through the runner.

use std::{io, net::Shutdown, os::fd::AsFd, sync::Arc, time::Duration};

use hotbed_link::{descriptors, loan::read_request};
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    route::{LOAN_CUT, LOAN_SHOW, Loan, lender_name},
};
use rustix::net::{connect_unspec, sockopt::set_socket_linger};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpStream, UnixListener, UnixStream},
    time::timeout,
};

use super::{DRAIN_LIMIT, Tunnel};
use crate::node::Node;

pub(super) const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Serves loans in the background until the node stops. Without them, edges use tunnels.
pub(crate) fn start(node: Arc<Node>, token: Secret) {
    let listener = match listen(&lender_name(node.address)) {
        Ok(listener) => listener,
        Err(error) => return tracing::warn!("cannot lend sockets to an edge on this host, so it is slower: {error}"),
    };
    tokio::spawn(node.stopping.clone().run_until_cancelled_owned(async move {
        loop {
            match listener.accept().await {
                // Either side may go away at any time, which the other then sees.
                Ok((edge, _)) => drop(tokio::spawn(lend(edge, node.clone(), token.clone()))),
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            }
        }
    }));
}

fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = descriptors::listen(name)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

async fn lend(mut edge: UnixStream, node: Arc<Node>, token: Secret) -> io::Result<()> {
    let loan = timeout(REQUEST_LIMIT, read_request(&mut edge)).await??;
    let opened = open(&node, &loan, &mut edge, &token).await;
    drop(node);
    let Tunnel { inside, cut, permit, .. } = match opened {
        Ok(tunnel) => tunnel,
        Err(refusal) => return edge.write_all(&serde_json::to_vec(&refusal)?).await,
    };
    // Left in this runtime, it would wake the runner at every packet.
    let inside = inside.into_std()?;
    // The channel is new, so it has room.
    descriptors::send(&edge, &Vec::from_iter((!loan.is_renewal).then(|| inside.as_fd())))?;
    if cut.run_until_cancelled(edge.read_u8()).await.is_none() {
        // The edge takes what the guest had sent by now, and gives the socket up. One that is stuck loses it anyway.
        edge.write_u8(LOAN_CUT).await?;
        let _ = inside.shutdown(Shutdown::Read);
        let _ = timeout(DRAIN_LIMIT, edge.read_u8()).await;
        return Ok(connect_unspec(&inside)?);
    }
    drop(edge);
    let closed = cut.run_until_cancelled(timeout(DRAIN_LIMIT, close(TcpStream::from_std(inside)?))).await;
    drop(permit);
    closed.map_or(Ok(()), |closed| closed?)
}

async fn open(node: &Node, loan: &Loan, edge: &mut UnixStream, token: &Secret) -> Result<Tunnel, Error> {
    if !token.matches(loan.cluster_token.expose()) {
        return Err(Error::new(ErrorKind::Unauthenticated, "the cluster token is missing or wrong"));
    }
    let sandbox = node.sandbox(&loan.sandbox, Some(loan.epoch))?;
    if !loan.is_renewal {
        return Tunnel::open(&sandbox, loan.port, loan.localhost).await;
    }
    let inside = take_back(edge).await.map_err(|error| Error::from_cause(ErrorKind::Invalid, &error))?;
    Tunnel::adopt(&sandbox, inside).await
}

/// Asks for the socket that an earlier runner lent.
async fn take_back(edge: &mut UnixStream) -> io::Result<TcpStream> {
    edge.write_u8(LOAN_SHOW).await?;
    let (_, mut passed) =
        timeout(REQUEST_LIMIT, edge.async_io(Interest::READABLE, || descriptors::receive(&*edge))).await??;
    TcpStream::from_std(passed.pop().ok_or(io::ErrorKind::UnexpectedEof)?.into())
}

/// Ends a connection that the edge is done with. It is reset unless the guest is done too.
async fn close(mut inside: TcpStream) -> io::Result<()> {
    // The edge may have done so already.
    let _ = inside.shutdown().await;
    if inside.read(&mut [0]).await? == 0 {
        // What is still on its way to the guest must arrive.
        set_socket_linger(&inside, None)?;
    }
    Ok(())
}
