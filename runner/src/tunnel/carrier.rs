//! The tunnels of edges on other hosts. The egress proxy carries them, so that they outlive the runner that accepted them.

use std::{io, net::SocketAddr, os::fd::AsFd};

use hotbed_link::{
    Link,
    loan::{Lender, read_request},
};
use hotbed_protocol::{Error, ErrorKind, Secret};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use super::{carry, lend::REQUEST_LIMIT};

/// What a proxy is told, if its node is one of a cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CarrierSettings {
    pub(crate) cluster_token: Secret,
    pub(crate) runner: SocketAddr,
}

pub(crate) struct Carrier {
    link: Link,
    runner: SocketAddr,
}

impl Carrier {
    pub(crate) fn new(settings: &CarrierSettings) -> io::Result<Self> {
        Ok(Self { link: Link::encrypted(&settings.cluster_token)?, runner: settings.runner })
    }

    /// Borrows the socket that the edge asks for, and copies between the two until either ends or the runner cuts the loan.
    pub(crate) async fn serve(&self, socket: TcpStream) -> io::Result<()> {
        let mut edge = self.link.accept_tunnel(socket).await?;
        let loan = timeout(REQUEST_LIMIT, read_request(&mut edge)).await??;
        let borrowed = async { Lender::connect(self.runner)?.borrow(loan).await }.await;
        let gone = |error| Err(Error::new(ErrorKind::Restarting, format!("its runner did not answer ({error})")));
        let (inside, lease) = match borrowed.unwrap_or_else(gone) {
            Ok(borrowed) => borrowed,
            Err(refusal) => {
                edge.write_all(&serde_json::to_vec(&refusal)?).await?;
                return edge.shutdown().await;
            }
        };
        edge.write_u8(b'\n').await?;
        edge.flush().await?;
        let socket = inside.as_fd().try_clone_to_owned()?;
        carry(edge, inside, lease.until_cut(|| socket.try_clone())).await
    }
}
