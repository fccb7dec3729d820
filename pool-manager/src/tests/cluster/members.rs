//! Pool managers that take turns.

use std::net::SocketAddr;

use hotbed_protocol::Secret;
use serde_json::json;
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::{
    API_KEY_FILE, PoolManager, Settings,
    catalog::Lease,
    tests::{
        database,
        rig::{Runner, User, setup, until},
    },
};

struct Member {
    dir: TempDir,
    address: SocketAddr,
    stop: CancellationToken,
    serving: JoinHandle<std::io::Result<()>>,
}

async fn member(url: &Secret) -> Member {
    let (dir, settings) =
        (tempfile::tempdir().unwrap(), Settings { database_url: Some(url.clone()), lease_s: 2, ..Default::default() });
    let opened = PoolManager::open_as(setup(dir.path(), settings, Default::default())).await.unwrap();
    let (listener, stop) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), CancellationToken::new());
    Member {
        dir,
        address: listener.local_addr().unwrap(),
        serving: tokio::spawn(opened.serve(listener, stop.clone())),
        stop,
    }
}

#[tokio::test]
async fn either_serves_any_call_and_one_goes_on_with_the_same_key_when_the_other_stops() {
    let home = tempfile::tempdir().unwrap();
    let (url, runner) = (database::url(home.path()).await, Runner::start().await);
    let first = member(&url).await;
    until(async || first.dir.path().join(API_KEY_FILE).exists()).await;
    let second = member(&url).await;
    let [at_first, at_second] = [&first, &second].map(|member| User::operator(first.dir.path(), member.address));
    at_second.hear(&runner.report()).await;
    let made = [at_first.create().await, at_second.create().await];

    first.stop.cancel();
    first.serving.await.unwrap().unwrap();
    // On a connection of its own, since the first has closed those that were carried to it.
    let at_second = User::operator(first.dir.path(), second.address);
    assert_eq!(at_second.hear(&runner.report()).await.strays, []);
    for id in made {
        assert_eq!(at_second.post(&format!("/sandboxes/{id}/pause"), json!({})).await.0, 204);
    }
}

#[tokio::test]
async fn a_lease_that_stands_still_is_taken_and_its_last_holder_can_neither_write_nor_learn_what_to_delete() {
    let home = tempfile::tempdir().unwrap();
    let (url, frozen) = (database::url(home.path()).await, database::open(home.path(), true).await.unwrap());
    let lease = Lease::open(&url).await.unwrap();
    let stale = lease.read().await.unwrap();
    let term = lease.take(stale, Some("127.0.0.1:1".parse().unwrap())).await.unwrap().unwrap();
    assert_eq!(lease.take(stale, None).await.unwrap(), None);

    let next = member(&url).await;
    until(async || next.dir.path().join(API_KEY_FILE).exists()).await;
    assert!(!lease.renew(term).await.unwrap());
    let snapshot = hotbed_protocol::SnapshotId::random();
    let late = tokio::join!(frozen.add_tenant("late", Default::default()), frozen.is_deleted(&snapshot));
    assert!(late.0.is_err() && late.1.is_err());
    assert_eq!(User::operator(next.dir.path(), next.address).get("/tenants/late").await.0, 404);
}
