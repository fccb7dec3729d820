//! Quotas, under races and faults.

use futures_util::future::join_all;
use hotbed_protocol::{ErrorKind, node::PauseCause};
use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Value, json};

use super::rig::{Rig, send, until};

fn count(replies: &[(u16, Value)], status: u16) -> usize {
    replies.iter().filter(|reply| reply.0 == status).count()
}

#[tokio::test]
async fn racing_creates_forks_resumes_and_wakes_fill_the_quota_exactly() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    *runner.room_for_children.lock() = usize::MAX;
    let ann = rig.tenant("ann", json!({ "sandboxes": 6 })).await;
    let parent = ann.create().await;
    for round in 0..8 {
        let mut paused = Vec::new();
        for _ in 0..4 {
            paused.push(ann.create_with(json!({ "autoResume": { "enabled": true } })).await);
            ann.post(&format!("/sandboxes/{}/pause", paused.last().unwrap()), json!({})).await;
        }
        let mut calls = vec![
            ann.creating(),
            ann.request(Method::POST, &format!("/sandboxes/{}/connect", paused[0])),
            ann.request(Method::POST, &format!("/sandboxes/{parent}/fork")).json(&json!({ "count": 3 })),
            ann.request(Method::POST, &format!("/sandboxes/{}/resume", paused[1])),
            ann.creating(),
            rig.internal(Method::POST, &format!("/internal/v1/routes/{}/wake", paused[2])),
            ann.request(Method::POST, &format!("/sandboxes/{}/connect", paused[3])),
            ann.creating(),
        ];
        calls.rotate_left(round);
        let replies = join_all(calls.into_iter().map(send)).await;
        assert!(replies.iter().all(|reply| matches!(reply.0, 200 | 201 | 429)), "{replies:?}");
        assert_eq!((runner.running(), &ann.get("/tenant").await.1["usage"]["sandboxes"]), (6, &json!(6)));

        for sandbox in ann.get("/v2/sandboxes").await.1.as_array().unwrap() {
            let id = sandbox["sandboxID"].as_str().unwrap();
            if id != parent.as_str() {
                assert_eq!(ann.delete(&format!("/sandboxes/{id}")).await, 204);
            }
        }
    }
}

#[tokio::test]
async fn a_call_that_is_under_way_holds_its_seat_and_one_that_fails_gives_it_back() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({})).await;
    let (parent, gate) = (ann.create().await, runner.gate.write().await);
    let forking = tokio::spawn(send(ann.request(Method::POST, &format!("/sandboxes/{parent}/fork"))));
    until(async || runner.running() == 2).await;
    rig.set_quotas("ann", json!({ "sandboxes": 2 })).await;
    let refused = ann.creating().send().await.unwrap();
    assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()), (429, "2"));
    assert!(refused.text().await.unwrap().contains("maximum number of concurrent sandboxes: its quota is 2"));
    drop(gate);
    assert_eq!(forking.await.unwrap().0, 201);
    rig.create().await;

    rig.set_quotas("ann", json!({ "sandboxes": 3 })).await;
    *runner.refusal.lock() = Some(ErrorKind::Full);
    let full = ann.creating().send().await.unwrap();
    assert_eq!(["should-retry", "retry-after"].map(|name| full.headers()[name].to_str().unwrap()), ["true", "2"]);
    *runner.refusal.lock() = None;
    let (_, children) = ann.post(&format!("/sandboxes/{parent}/fork"), json!({ "count": 2 })).await;
    assert!(
        children[0]["sandbox"].is_object() && children[1]["error"]["error_code"] == "quota_sandboxes",
        "{children}"
    );
}

#[tokio::test]
async fn a_lower_quota_takes_nothing_away_and_only_a_pause_that_stays_frees_a_seat() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({ "sandboxes": 1 })).await;
    for (cause, frees) in [
        (PauseCause::Deadline, true),
        (PauseCause::NodeStop, false),
        (PauseCause::MemoryPressure, false),
        (PauseCause::MemoryExhausted, false),
    ] {
        let id = ann.create_with(json!({ "autoResume": { "enabled": true } })).await;
        ann.post(&format!("/sandboxes/{id}/snapshots"), json!({ "name": "then" })).await;
        rig.set_quotas("ann", json!({ "sandboxes": 0 })).await;
        assert_eq!(ann.post(&format!("/sandboxes/{id}/connect"), json!({})).await.0, 200);
        drop(runner.pause(&id, cause, Timestamp::now()).unwrap());
        assert_eq!(rig.hear(&runner.report()).await.strays, []);
        assert_eq!(ann.get("/tenant").await.1["usage"]["sandboxes"], u8::from(!frees), "{cause:?}");
        let rolled_back = ann.post(&format!("/sandboxes/{id}/rollback"), json!({ "snapshotID": "then" })).await;
        assert_eq!(rolled_back.0, if frees { 429 } else { 200 }, "{cause:?}");
        assert_eq!(ann.delete(&format!("/sandboxes/{id}")).await, 204);
        rig.set_quotas("ann", json!({ "sandboxes": 1 })).await;
    }
}

#[tokio::test]
async fn a_resume_whose_answer_was_lost_counts_once_its_runner_reports_it() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({})).await;
    let id = ann.create().await;
    let mut running = runner.vms.lock()[&id].clone();
    ann.post(&format!("/sandboxes/{id}/pause"), json!({})).await;
    rig.set_quotas("ann", json!({ "sandboxes": 2 })).await;
    ann.create().await;
    running.revision += 9;
    runner.vms.lock().insert(id, running);
    rig.hear(&runner.report()).await;
    assert_eq!(send(ann.creating()).await.0, 429);
}

#[tokio::test]
async fn racing_snapshots_fill_the_quota_of_builds_exactly_and_a_name_that_moves_still_counts() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({ "builds": 3 })).await;
    let path = format!("/sandboxes/{}/snapshots", ann.create().await);
    let take = || ann.post(&path, json!({ "name": "task" }));
    *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    assert_eq!(take().await.0, 503);
    *runner.refusal.lock() = None;

    let replies = join_all((0..12).map(|_| take())).await;
    assert_eq!((count(&replies, 201), count(&replies, 429)), (3, 9));
    assert_eq!(take().await.1["error_code"], "quota_builds");
    assert_eq!(ann.get("/tenant").await.1["usage"]["builds"], 3);
    assert_eq!((ann.delete("/templates/task").await, take().await.0), (204, 201));
}

#[tokio::test]
async fn a_tenant_that_stores_too_much_gets_nothing_new_and_loses_nothing() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    *runner.bytes_of_each.lock() = 100;
    let ann = rig.tenant("ann", json!({ "storedBytes": 100 })).await;
    let (first, second) = (ann.create().await, ann.create().await);
    let act = async |id, action| ann.post(&format!("/sandboxes/{id}/{action}"), json!({})).await;
    let (_, snapshot) = act(&first, "snapshots").await;
    drop(runner.pause(&second, PauseCause::Deadline, Timestamp::now()).unwrap());
    assert_eq!(rig.hear(&runner.report()).await.strays, []);
    assert_eq!(ann.get("/tenant").await.1["usage"]["storedBytes"], 200);
    assert_eq!(rig.get("/tenant").await.1["usage"]["storedBytes"], 0);

    for refused in [send(ann.creating()).await, act(&first, "fork").await, act(&first, "snapshots").await] {
        assert_eq!((refused.0, &refused.1["error_code"]), (429, &json!("quota_stored_bytes")));
    }
    assert_eq!((act(&first, "pause").await.0, act(&second, "resume").await.0), (204, 201));
    assert_eq!(ann.delete(&format!("/templates/{}", snapshot["snapshotID"].as_str().unwrap())).await, 204);
    rig.hear(&runner.report()).await;
    ann.create().await;
}

#[tokio::test]
async fn a_tenants_pools_get_only_the_seats_that_its_sandboxes_leave() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({ "sandboxes": 4 })).await;
    let source = ann.create().await;
    let resize =
        async |name, size| ann.call(Method::PUT, &format!("/templates/{name}/pool"), json!({ "size": size })).await.0;
    for name in ["one", "two"] {
        ann.post(&format!("/sandboxes/{source}/snapshots"), json!({ "name": name })).await;
        assert_eq!(resize(name, 2).await, 200);
    }
    assert_eq!(resize("two", 3).await, 403);
    let warm = async || {
        let mut pools = rig.hear(&runner.report()).await.pools;
        assert_eq!(pools.remove(&runner.snapshot), Some(4));
        pools.values().sum::<u32>()
    };
    for left in [3, 2, 1] {
        assert_eq!(warm().await, left);
        ann.create().await;
    }
    assert_eq!(warm().await, 0);
    rig.set_quotas("ann", json!({ "sandboxes": 1 })).await;
    assert_eq!((resize("two", 1).await, warm().await), (200, 0));
    rig.set_quotas("ann", json!({ "sandboxes": null })).await;
    assert_eq!(warm().await, 3);
}

#[tokio::test]
async fn the_rate_is_shared_by_a_tenants_keys_and_touches_nobody_else() {
    let rig = Rig::new().await;
    let (ann, bob) = (rig.tenant("ann", json!({})).await, rig.tenant("bob", json!({})).await);
    let mut keys = Vec::new();
    for _ in 0..40 {
        keys.push(rig.with_key(ann.post("/keys", json!({})).await.1["key"].as_str().unwrap()));
    }
    for name in ["ann", "default"] {
        rig.set_quotas(name, json!({ "requestsPerSecond": 1 })).await;
    }
    let replies = join_all(keys.iter().map(|key| key.request(Method::GET, "/sandboxes").send())).await;
    let (served, refused): (Vec<_>, Vec<_>) = replies.into_iter().flatten().partition(|reply| reply.status() == 200);
    assert!(!served.is_empty() && !refused.is_empty());
    for reply in refused {
        assert_eq!((reply.status().as_u16(), reply.headers()["retry-after"].to_str().unwrap()), (429, "1"));
        assert_eq!(reply.json::<Value>().await.unwrap()["error_code"], "rate_limited");
    }
    assert_eq!(count(&join_all((0..40).map(|_| bob.get("/sandboxes"))).await, 200), 40);
    assert_eq!(count(&join_all((0..40).map(|_| rig.get("/keys"))).await, 200), 40);
    until(async || ann.get("/sandboxes").await.0 == 200).await;
}
