//! Makes all of a cluster's pool managers look like one on loopback.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use hotbed_protocol::{ErrorKind, api::SHOULD_RETRY_HEADER};
use tokio::{io::AsyncWriteExt, net::TcpListener, time::timeout};

use crate::{Link, Listener, Stream};

const BUFFER: usize = 32 << 10;
/// How long a refusal waits for the end of the request. Closing on a caller that still sends would reset it.
const LINGER: Duration = Duration::from_secs(5);

/// Carries each connection to the first pool manager that takes it.
#[derive(Debug)]
pub struct Relay {
    listener: Listener,
    address: SocketAddr,
    managers: Arc<Managers>,
}

#[derive(Debug)]
struct Managers {
    link: Link,
    addresses: Vec<SocketAddr>,
    /// The one that last answered.
    first: AtomicUsize,
    failing: AtomicBool,
}

impl Relay {
    /// Takes a port on loopback.
    pub async fn bind(link: Link, addresses: Vec<SocketAddr>) -> io::Result<Self> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let managers = Arc::new(Managers { link, addresses, first: 0.into(), failing: false.into() });
        Ok(Self { address: socket.local_addr()?, listener: Listener::new(socket, Link::default()), managers })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves for as long as it is polled.
    pub async fn serve(mut self) {
        loop {
            let ((caller, _), managers) = (self.listener.next().await, self.managers.clone());
            tokio::spawn(async move {
                match managers.reach().await {
                    Some(manager) => splice(caller, manager).await,
                    None => turn_away(caller, "no pool manager can be reached").await,
                }
            });
        }
    }
}

impl Managers {
    async fn reach(&self) -> Option<Stream> {
        let (first, mut causes) = (self.first.load(Ordering::Relaxed), Vec::new());
        for (place, &address) in self.addresses.iter().enumerate().cycle().skip(first).take(self.addresses.len()) {
            match self.link.open_to_manager(address).await {
                Ok(stream) => {
                    self.first.store(place, Ordering::Relaxed);
                    self.failing.store(false, Ordering::Relaxed);
                    return Some(stream);
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    causes.push(format!("{address} has another cluster_token, or no pool_managers setting"));
                }
                Err(error) => causes.push(format!("{address}: {error}")),
            }
        }
        if !self.failing.swap(true, Ordering::Relaxed) {
            tracing::warn!("no pool manager can be reached: {}", causes.join("; "));
        }
        None
    }
}

/// Carries bytes both ways, until both ends are done or one breaks.
pub async fn splice(mut one: Stream, mut other: Stream) {
    // Either side may go away at any time, which the other then sees.
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut one, &mut other, BUFFER, BUFFER).await;
}

/// Answers whatever is asked with 503, in a form that both clients and roles read.
pub async fn turn_away(mut caller: Stream, message: &str) {
    let body = serde_json::json!({ "code": 503, "kind": ErrorKind::Unavailable, "message": message }).to_string();
    let reply = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/json\r\n\
         content-length: {}\r\nretry-after: 1\r\n{SHOULD_RETRY_HEADER}: true\r\n\r\n{body}",
        body.len()
    );
    let refuse = async {
        // An answer that comes before its request reads as a fault of the connection.
        tokio::io::AsyncReadExt::read_u8(&mut caller).await?;
        caller.write_all(reply.as_bytes()).await?;
        caller.shutdown().await?;
        tokio::io::copy(&mut caller, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, refuse).await;
}
