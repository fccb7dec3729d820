//! One of the pool managers that share a catalog in PostgreSQL.
//!
//! Each takes any connection. The holder of the lease serves it, and the others carry it there. So a create is decided
//! from one view in memory, and asks the database nothing but to store it.

mod tenure;

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::middleware;
use hotbed_link::{Link, Listener, Queue, Stream, splice, turn_away};
use hotbed_observe::{Role, Scrapes, names};
use hotbed_protocol::{Error, ErrorKind, Secret};
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::tenure::Tenure;
use crate::{
    Manager, OpenError, Setup,
    catalog::{self, Catalog, Lease, Seen},
    http,
};

/// How often the lease is looked at.
const POLL: Duration = Duration::from_millis(250);
/// How long one look may take, and handing the lease back.
const CALL_LIMIT: Duration = Duration::from_secs(3);
/// How long a connection waits for a new holder, beyond the lease.
const TAKEOVER: Duration = Duration::from_secs(8);

pub(crate) struct Member {
    setup: Setup,
    url: Secret,
    lease: Lease,
    length: Duration,
    holder: watch::Sender<Holder>,
}

/// Where connections go.
#[derive(Clone)]
enum Holder {
    Unknown,
    Other(SocketAddr),
    This(mpsc::UnboundedSender<Stream>),
}

impl Member {
    pub(crate) async fn open(setup: Setup, url: Secret) -> Result<Self, OpenError> {
        catalog::check_not_left_behind(&setup.data_dir)?;
        let made = std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
            .create(&setup.data_dir);
        made.map_err(|source| OpenError::File { path: setup.data_dir.clone(), source })?;
        let (lease, length) = (Lease::open(&url).await?, Duration::from_secs(setup.settings.lease_s.into()));
        Ok(Self { setup, url, lease, length, holder: watch::Sender::new(Holder::Unknown) })
    }

    pub(crate) async fn serve(self, socket: TcpListener, stop: CancellationToken) -> io::Result<()> {
        let (address, link) = (socket.local_addr()?, &self.setup.link);
        if address.ip().is_unspecified() {
            return Err(io::Error::other(format!(
                "pool_manager.listen is {address}; with a database_url it must be an address that other hosts can reach"
            )));
        }
        let (mut listener, ended) = (Listener::new(socket, link.clone()), stop.child_token());
        let (holder, patience) = (self.holder.subscribe(), self.length + TAKEOVER);
        // The port closes first, so that callers turn to another member.
        let accept = ended.run_until_cancelled(async move {
            loop {
                tokio::spawn(deliver(listener.next().await.0, holder.clone(), link.clone(), patience));
            }
        });
        let take_turns = async {
            let _ended = ended.drop_guard_ref();
            while let Some((term, taken_at)) = stop.run_until_cancelled(self.wait_for_turn(address)).await {
                let led = self.lead(term, taken_at, &stop).await;
                self.holder.send_replace(Holder::Unknown);
                let _ = timeout(CALL_LIMIT, self.lease.release(term)).await;
                led?;
            }
            Ok(())
        };
        let measure = ended.run_until_cancelled(async {
            let mut scrapes = Scrapes::of(Role::PoolManager);
            loop {
                scrapes.next().await;
                metrics::gauge!(names::LEADING).set(u8::from(matches!(*self.holder.borrow(), Holder::This(_))));
            }
        });
        tokio::join!(take_turns, accept, measure).0
    }

    /// Takes the lease once it is free, or has been seen to stand still for its whole length. So when the database comes
    /// back, its holder has the time to renew it.
    async fn wait_for_turn(&self, own: SocketAddr) -> (i64, Instant) {
        let (mut watched, mut failing) = (None::<(Seen, Instant)>, false);
        loop {
            let look = async {
                let (asked, seen) = (Instant::now(), self.lease.read().await?);
                if watched.is_none_or(|(before, _)| before != seen) || asked.elapsed() > self.length / 2 {
                    watched = Some((seen, Instant::now()));
                }
                self.holder
                    .send_replace(seen.holder.filter(|&holder| holder != own).map_or(Holder::Unknown, Holder::Other));
                let is_due = seen.holder.is_none() || watched.is_some_and(|(_, since)| since.elapsed() >= self.length);
                Ok::<_, sqlx::Error>(if is_due {
                    self.lease.take(seen, Some(own)).await?.zip(Some(asked))
                } else {
                    None
                })
            };
            match timeout(CALL_LIMIT, look).await.unwrap_or(Err(sqlx::Error::PoolTimedOut)) {
                Ok(Some(taken)) => return taken,
                Ok(None) => failing = false,
                Err(error) => {
                    watched = None;
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("cannot read the lease, and will keep trying: {error}");
                    }
                }
            }
            sleep(POLL).await;
        }
    }

    /// Serves until `stop`, or until another member has the lease.
    async fn lead(&self, term: i64, taken_at: Instant, stop: &CancellationToken) -> io::Result<()> {
        self.holder.send_replace(Holder::Unknown);
        let (over, tenure) = (stop.child_token(), Arc::new(Tenure::new(self.length, taken_at)));
        let serve = async {
            let open = async { Manager::open(&self.setup, Catalog::open_shared(&self.url, term).await?).await };
            let manager = match over.run_until_cancelled(open).await {
                Some(Ok(manager)) => manager,
                None => return Ok(()),
                Some(Err(
                    OpenError::Catalog(error) | OpenError::Migrate(sqlx::migrate::MigrateError::Execute(error)),
                )) => {
                    tracing::warn!("cannot open the catalog, and will try again: {error}");
                    sleep(4 * POLL).await;
                    return Ok(());
                }
                Some(Err(error)) => return Err(io::Error::other(Error::from_cause(ErrorKind::Internal, &error))),
            };
            tracing::info!(term, "this pool manager holds the lease");
            let (door, queue) = mpsc::unbounded_channel();
            self.holder.send_replace(Holder::This(door));
            let gate = middleware::from_fn_with_state((manager.clone(), tenure.clone()), tenure::gate);
            let serving = axum::serve(Queue(queue), http::router(manager.clone()).layer(gate));
            manager.run_until(serving.with_graceful_shutdown(over.clone().cancelled_owned()).into_future(), &over).await
        };
        let renew = async {
            tenure.keep(&self.lease, term).await;
            tracing::warn!(term, "another pool manager has taken the lease");
            self.holder.send_replace(Holder::Unknown);
            over.cancel();
            // The calls that are under way can change nothing any more, and are told so by the gate.
            sleep(POLL).await;
            Ok(())
        };
        tokio::select! { served = serve => served, deposed = renew => deposed }
    }
}

async fn deliver(mut caller: Stream, holder: watch::Receiver<Holder>, link: Link, patience: Duration) {
    let began = Instant::now();
    while began.elapsed() < patience {
        let holder = holder.borrow().clone();
        match holder {
            Holder::This(door) => match door.send(caller) {
                Ok(()) => return,
                Err(closed) => caller = closed.0,
            },
            Holder::Other(address) => {
                if let Ok(holder) = link.open_to_manager(address).await {
                    return splice(caller, holder).await;
                }
            }
            Holder::Unknown => {}
        }
        sleep(POLL / 2).await;
    }
    turn_away(caller, "no pool manager holds the lease; PostgreSQL may be out of reach").await;
}
