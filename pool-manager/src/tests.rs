//! Races and faults that a real runner cannot be made to show on cue. The end-to-end tests cover the rest.

mod builds;
mod capture;
mod cluster;
mod cold;
pub(crate) mod database;
mod doze;
mod events;
mod functions;
mod isolation;
mod membership;
mod network;
mod pools;
mod quota;
mod repository;
mod restore;
mod rig;
mod tags;
mod tenants;
mod uploads;

use std::{fs, os::unix::fs::PermissionsExt};

use hotbed_protocol::{
    ErrorKind, SandboxId, Secret,
    node::{EndReason, Ended, Placed, Report},
    route::SignedUrl,
};
use reqwest::Method;
use serde_json::json;

use self::rig::{Rig, send, until};
use crate::{API_KEY_FILE, OpenError, PoolManager, Settings, catalog};

#[tokio::test]
async fn a_sandbox_that_is_starting_is_neither_stray_nor_lost_nor_listed() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let (before, gate) = (runner.report(), runner.gate.write().await);
    let creating = tokio::spawn(send(rig.creating()));
    until(async || runner.vms.lock().len() == 1).await;
    assert_eq!(rig.hear(&runner.report()).await.strays, []);
    until(async || rig.manager.catalog.placements_on(&runner.id).await.unwrap().len() == 1).await;
    rig.hear(&before).await;
    assert_eq!(rig.get("/v2/sandboxes").await.1, json!([]));

    drop(gate);
    let (_, created) = creating.await.unwrap();
    rig.hear(&before).await;
    assert_eq!(rig.get("/v2/sandboxes").await.1[0]["sandboxID"], created["sandboxID"].as_str().unwrap());
}

#[tokio::test]
async fn a_row_with_no_vm_ends_and_a_vm_whose_create_failed_is_a_stray() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let (lost, kept, stray) = (rig.create().await, rig.create().await, SandboxId::random());
    let status = runner.vms.lock().remove(&lost).unwrap();
    rig.manager.orphans.abandon(&stray);
    runner.vms.lock().insert(stray.clone(), status);
    assert_eq!(rig.hear(&runner.report()).await.strays, [Placed { id: stray, epoch: 1 }]);
    let (status, body) = rig.get(&format!("/sandboxes/{lost}")).await;
    assert!(status == 404 && body["message"].as_str().unwrap().contains("it was lost"), "{body}");
    assert_eq!(rig.get(&format!("/sandboxes/{kept}")).await.0, 200);
}

#[tokio::test]
async fn only_the_placed_node_at_the_placed_epoch_can_end_a_sandbox() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    let ended = |epoch| vec![Ended { id: id.clone(), epoch, reason: EndReason::Expired }];
    let other = Report { ended: ended(1), sandboxes: runner.report().sandboxes, ..rig.runner().await.report() };
    assert_eq!(rig.hear(&other).await.strays, [Placed { id: id.clone(), epoch: 1 }]);
    rig.hear(&Report { ended: ended(0), ..runner.report() }).await;
    assert_eq!(rig.get(&format!("/sandboxes/{id}")).await.0, 200);
    rig.hear(&Report { ended: ended(1), ..runner.report() }).await;
    assert_eq!(rig.get(&format!("/sandboxes/{id}")).await.0, 404);
}

#[tokio::test]
async fn a_report_with_nothing_new_writes_nothing_to_the_file() {
    let rig = Rig::new().await;
    let runners = [rig.runner().await, rig.runner().await];
    rig.create().await;
    let log = || fs::read(rig.dir.path().join("catalog.db-wal")).unwrap();
    let before = log();
    for runner in runners.iter().cycle().take(6) {
        assert_eq!(rig.hear(&runner.report()).await.pools, [(runner.snapshot.clone(), 2)].into());
    }
    assert!(log() == before);
}

#[tokio::test]
async fn a_runner_that_refuses_is_passed_over_and_leaves_no_row() {
    let rig = Rig::new().await;
    let (full, free) = (rig.runner().await, rig.runner().await);
    *full.refusal.lock() = Some(ErrorKind::Full);
    for _ in 0..3 {
        rig.create().await;
    }
    assert_eq!(free.vms.lock().len(), 3);
    *free.refusal.lock() = Some(ErrorKind::Full);
    assert_eq!(send(rig.creating().header("idempotency-key", "k")).await.0, 429);
    assert_eq!(rig.manager.catalog.placements_on(&full.id).await.unwrap(), []);
    *full.refusal.lock() = None;
    assert_eq!(send(rig.creating().header("idempotency-key", "k")).await.0, 201);
    assert_eq!(rig.get("/v2/templates/base").await.1["spawnCount"], 4);
}

#[tokio::test]
async fn a_client_that_hangs_up_in_mid_create_gets_its_sandbox_by_its_key() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let (gate, keyed) = (runner.gate.write().await, || send(rig.creating().header("idempotency-key", "k")));
    let first = tokio::spawn(keyed());
    until(async || runner.vms.lock().len() == 1).await;
    first.abort();
    assert!(first.await.is_err());
    assert_eq!(keyed().await.1["error_code"], "idempotency_in_progress");

    drop(gate);
    until(async || keyed().await.0 == 201).await;
    let id: SandboxId = keyed().await.1["sandboxID"].as_str().unwrap().parse().unwrap();
    assert_eq!(Vec::from_iter(runner.vms.lock().keys()), [&id]);
    runner.vms.lock().clear();
    let (status, body) = keyed().await;
    assert_eq!((status, &body["error_code"]), (422, &json!("idempotency_outcome_unknown")));
}

#[tokio::test]
async fn racing_timeouts_and_connects_leave_one_deadline_on_both_sides() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    for round in 0..10 {
        let calls = (0..8).map(|n| {
            let path = format!("/sandboxes/{id}/{}", ["timeout", "connect"][n % 2]);
            send(rig.request(Method::POST, &path).json(&json!({ "timeout": 100 + (n * 37 + round * 11) % 90 })))
        });
        let replies = futures_util::future::join_all(calls).await;
        assert!(replies.iter().all(|(status, _)| matches!(status, 200 | 204)), "{replies:?}");
        let stored = rig.manager.catalog.sandbox(&id).await.unwrap().unwrap().status.state;
        assert_eq!(runner.vms.lock()[&id].state, stored);
    }
}

#[tokio::test]
async fn without_its_runner_a_sandbox_keeps_its_deadline_and_can_still_be_killed() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    let path = format!("/sandboxes/{id}");
    let before = rig.get(&path).await;
    *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    assert_eq!(send(rig.request(Method::POST, &format!("{path}/timeout")).json(&json!({ "timeout": 9 }))).await.0, 503);
    rig.hear(&Report { sandboxes: Vec::new(), ..runner.report() }).await;
    assert_eq!(rig.get(&path).await, before);
    assert_eq!(send(rig.request(Method::DELETE, &path)).await.0, 204);
    assert_eq!(send(rig.internal(Method::GET, &format!("/internal/v1/routes/{id}"))).await.0, 404);
    assert_eq!(rig.hear(&runner.report()).await.strays, [Placed { id, epoch: 1 }]);
}

#[tokio::test]
async fn a_sandbox_past_its_deadline_is_gone_before_its_runner_says_so() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create_with(json!({ "autoPause": false })).await;
    let timeout = |seconds| {
        send(rig.request(Method::POST, &format!("/sandboxes/{id}/timeout")).json(&json!({ "timeout": seconds })))
    };
    assert_eq!((timeout(0).await.0, timeout(60).await.0), (204, 404));
    assert_eq!(rig.get("/sandboxes").await.1, json!([]));
    rig.hear(&runner.report()).await;
    assert_eq!(rig.hear(&runner.report()).await.strays, [Placed { id, epoch: 1 }]);
}

#[tokio::test]
async fn a_restart_keeps_the_key_the_pool_size_and_the_sandboxes_that_still_run() {
    let rig = Rig::new().await;
    let (runner, key) = (rig.runner().await, rig.key.clone());
    let id = rig.create().await;
    send(rig.request(Method::PUT, "/templates/base/pool").json(&json!({ "size": 7 }))).await;

    let settings = Settings { pool_sizes: [("base".into(), 9)].into(), ..Settings::default() };
    let rig = Rig::open(rig.stop().await, settings).await;
    assert_eq!(rig.key, key);
    assert_eq!((rig.get("/health").await.0, send(rig.creating()).await.0), (503, 503));
    assert_eq!(rig.hear(&runner.report()).await.pools[&runner.snapshot], 7);
    assert_eq!((rig.get("/health").await.0, rig.get(&format!("/sandboxes/{id}")).await.0), (200, 200));
    assert_eq!(
        send(rig.request(Method::PUT, "/templates/base/pool").json(&json!({ "size": null }))).await.1["size"],
        9
    );
}

#[tokio::test]
async fn a_new_snapshot_of_base_is_a_new_build_and_the_old_one_cannot_be_started() {
    let rig = Rig::new().await;
    let mut report = rig.runner().await.report();
    let default_build = async || rig.get("/templates/base/tags").await.1[0]["buildID"].as_str().unwrap().to_owned();
    let old = default_build().await;
    report.snapshots[0].id = "rebuilt".parse().unwrap();
    rig.hear(&report).await;
    for (build, status) in [(old, 404), (default_build().await, 201)] {
        assert_eq!(send(rig.creating().json(&json!({ "templateID": format!("base:{build}") }))).await.0, status);
    }
    assert_eq!(rig.get("/v2/templates/base").await.1["buildCount"], 2);
}

#[tokio::test]
async fn the_key_is_stored_hashed_outlives_its_file_and_is_replaced_through_it() {
    let rig = Rig::new().await;
    let (key, dir) = (rig.key.clone(), rig.stop().await);
    let file = dir.path().join(API_KEY_FILE);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    fs::remove_file(&file).unwrap();
    for entry in fs::read_dir(dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(entry.unwrap().path()).unwrap()).contains(&key[4..]));
    }
    let rig = Rig::open(dir, Settings::default()).await;
    assert_eq!(rig.with_key(&key).get("/sandboxes").await.0, 200);

    let dir = rig.stop().await;
    fs::write(&file, "hunter2").unwrap();
    assert!(matches!(
        PoolManager::open(Settings::default(), dir.path(), Secret::random()).await,
        Err(OpenError::BadKey(_))
    ));
    fs::write(&file, Secret::random_api_key().expose()).unwrap();
    let rig = Rig::open(dir, Settings::default()).await;
    assert_eq!(rig.get("/sandboxes").await.0, 200);
    assert_eq!(rig.with_key(&key).get("/sandboxes").await.0, 401);
}

#[tokio::test]
async fn an_api_key_does_not_open_the_routes_between_roles() {
    let rig = Rig::new().await;
    let report = rig.runner().await.report();
    let route = format!("/internal/v1/routes/{}", rig.create().await);
    assert_eq!(send(rig.internal(Method::GET, &route)).await.0, 200);
    assert_eq!(send(rig.request(Method::GET, &route).bearer_auth(&rig.key)).await.0, 401);
    assert_eq!(send(rig.request(Method::POST, "/internal/v1/reports").json(&report)).await.0, 401);
}

#[tokio::test]
async fn the_search_for_a_signature_stops_at_its_bound_and_names_host_routing() {
    let rig = Rig::new().await;
    rig.runner().await;
    let mut sandbox = rig.manager.catalog.sandbox(&rig.create().await).await.unwrap().unwrap();
    let url = SignedUrl {
        path: "/home/user/a.txt".into(),
        write: false,
        username: String::new(),
        expiration: None,
        signature: "v1_Zkbb3914oLJLvMBzCAHQhm2ydBLxbSx2eQUR/kLdvIY".into(),
    };
    let search = || send(rig.internal(Method::POST, "/internal/v1/routes/by-signature").json(&url));
    let mut add = async |token| {
        (sandbox.id, sandbox.envd_token, sandbox.started_at) = (SandboxId::random(), Some(token), catalog::now());
        rig.manager.catalog.add_sandbox(&sandbox, None).await.unwrap();
        sandbox.id.clone()
    };
    assert_eq!(search().await.0, 404);
    let signer = add("tok".to_owned().into()).await;
    for _ in 0..999 {
        add(Secret::random()).await;
    }
    assert_eq!(search().await.1["sandbox"], signer.as_str());
    add(Secret::random()).await;
    let (status, body) = search().await;
    assert!(status == 400 && body["message"].as_str().unwrap().contains("host routing"), "{body}");
    assert_eq!(rig.get("/sandboxes").await.1.as_array().unwrap().len(), 1002);
}
