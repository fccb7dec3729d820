//! A PostgreSQL server that stops answering, and one behind a pooler.

use hotbed_protocol::Secret;
use sqlx::{AnyConnection, Connection, Row};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::{
    catalog::{Catalog, Lease},
    tests::database,
};

/// Carries connections to the server of `url`. At each change of the sender, those that are open go silent for good.
async fn proxy(url: &Secret) -> (Secret, watch::Sender<()>) {
    let server = url.expose().split(['@', '/']).nth(3).unwrap().to_owned();
    let (listener, failovers) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::new(()));
    let (proxied, sender) =
        (url.expose().replace(&server, &listener.local_addr().unwrap().to_string()), failovers.clone());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, mut failover) = (TcpStream::connect(&server).await.unwrap(), sender.subscribe());
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    _ = failover.changed() => std::future::pending().await,
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                }
            });
        }
    });
    (proxied.into(), failovers)
}

async fn lead(url: &Secret) -> Catalog {
    let lease = Lease::open(url).await.unwrap();
    Catalog::open_shared(url, lease.take(lease.read().await.unwrap(), None).await.unwrap().unwrap()).await.unwrap()
}

#[tokio::test]
async fn a_write_on_a_connection_that_has_gone_silent_ends_and_the_next_one_works() {
    let home = tempfile::tempdir().unwrap();
    let (url, failovers) = proxy(&database::url(home.path()).await).await;
    let catalog = lead(&url).await;
    failovers.send_replace(());
    // It fails, or finds out in time and takes a new connection.
    let _ = catalog.add_tenant("first", Default::default()).await;
    catalog.add_tenant("second", Default::default()).await.unwrap();
}

#[tokio::test]
async fn the_term_is_checked_in_each_write_and_nothing_is_left_in_a_session() {
    let home = tempfile::tempdir().unwrap();
    let url = database::url(home.path()).await;
    let (catalog, mut other) = (lead(&url).await, AnyConnection::connect(url.expose()).await.unwrap());
    let locks = "SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 'lease'::regclass::oid";
    assert_eq!(sqlx::query(locks).fetch_one(&mut other).await.unwrap().get::<i64, _>(0), 0);

    // A pooler keeps the old holder's connections open, whatever becomes of the server's.
    sqlx::query("UPDATE lease SET term = term + 1").execute(&mut other).await.unwrap();
    let refusal = catalog.add_tenant("late", Default::default()).await.err().unwrap();
    assert!(refusal.to_string().contains("taken the lease"), "{refusal}");
}
