//! Answering the other members.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use iroh::endpoint::{Connection, RecvStream, SendStream};
use tokio::{sync::Semaphore, time::timeout};

use super::{Request, Swarm};

/// A runner that has just joined may hear of this one before this one hears of it.
const NEWCOMERS_GRACE: Duration = Duration::from_secs(2);
const MAX_REQUEST_LEN: usize = 1024;
/// How many answers with chunks are made at a time. Each takes up to 8 MiB.
const SUPPLIES: usize = 64;

impl Swarm {
    pub(super) async fn serve(self: Arc<Self>) {
        let turns = Arc::new(Semaphore::new(SUPPLIES));
        while let Some(incoming) = self.endpoint.accept().await {
            let (swarm, turns) = (self.clone(), turns.clone());
            tokio::spawn(async move {
                if let Ok(connection) = incoming.await {
                    swarm.attend(connection, turns).await;
                }
            });
        }
    }

    /// One who has left the cluster is cut off at its next request.
    async fn attend(self: Arc<Self>, connection: Connection, turns: Arc<Semaphore>) {
        let member = || self.members.read().address_of(&connection.remote_id());
        let began = Instant::now();
        while member().is_none() && began.elapsed() < NEWCOMERS_GRACE {
            tokio::time::sleep(NEWCOMERS_GRACE / 50).await;
        }
        while member().is_some()
            && let Ok(stream) = connection.accept_bi().await
            && let Some(member) = member()
        {
            let limit = self.members.read().timeout;
            tokio::spawn(timeout(2 * limit, self.clone().answer(member, stream, turns.clone())));
        }
        connection.close(0u32.into(), b"not a member");
    }

    async fn answer(
        self: Arc<Self>,
        member: SocketAddr,
        (mut to, mut from): (SendStream, RecvStream),
        turns: Arc<Semaphore>,
    ) -> Option<()> {
        match serde_json::from_slice(&from.read_to_end(MAX_REQUEST_LEN).await.ok()?).ok()? {
            Request::Claim(span) => {
                let claimed = self.tracker.lock().claim(member, &span);
                to.write_all(&serde_json::to_vec(&claimed).ok()?).await.ok()?;
            }
            Request::Get(span, ticket) => {
                // While the repository is slow, "not yet" must arrive before the caller gives this node up.
                let patience = self.members.read().timeout / 2;
                let deadline = Instant::now() + patience;
                let turn = timeout(patience, turns.acquire()).await;
                let (bits, chunks) = match &turn {
                    Ok(_) => tokio::task::spawn_blocking(move || (self.supply)(&span, ticket, deadline)).await.ok()?,
                    Err(_) => Default::default(),
                };
                to.write_all(&bits.to_le_bytes()).await.ok()?;
                for chunk in chunks {
                    to.write_chunk(chunk).await.ok()?;
                }
            }
        }
        to.finish().ok()
    }
}
