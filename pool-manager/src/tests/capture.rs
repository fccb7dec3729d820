//! Pauses, forks and snapshots, with the passing of time and the faults scripted.

use futures_util::future::join_all;
use hotbed_protocol::{
    ErrorKind, SandboxId,
    node::{PauseCause, Placed, Report},
};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde_json::json;

use super::rig::{Rig, send, until};
use crate::Settings;

/// Its operator keeps the pauses that nobody asked for no longer than a day.
pub(super) async fn rig_with_retention() -> Rig {
    let settings = Settings { auto_pause_retention_s: Some(24 * 3600), ..Settings::default() };
    Rig::open(tempfile::tempdir().unwrap(), settings).await
}

fn hours_ago(hours: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_hours(hours)
}

#[tokio::test]
async fn a_deadlines_pause_is_kept_until_deleted_also_if_earlier_settings_gave_it_a_retention() {
    let rig = rig_with_retention().await;
    let runner = rig.runner().await;
    let earlier = rig.create().await;
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    rig.hear(&runner.report()).await;
    for id in [earlier, rig.create().await] {
        drop(runner.pause(&id, PauseCause::Deadline, hours_ago(9000)).unwrap());
        for _ in 0..3 {
            assert_eq!(rig.hear(&runner.report()).await.strays, []);
        }
        let (_, shown) = rig.get(&format!("/sandboxes/{id}")).await;
        assert!(shown["state"] == "paused" && shown["expiresAt"].is_null(), "{shown}");
    }
}

#[tokio::test]
async fn a_pause_answers_once_it_is_on_disk_unless_less_is_asked_for() {
    let rig = Rig::new().await;
    let _runner = rig.runner().await;
    for (body, level) in [(json!({}), "local"), (json!({ "durability": "resident" }), "resident")] {
        let path = format!("/sandboxes/{}", rig.create().await);
        assert_eq!(rig.post(&format!("{path}/pause"), body).await.0, 204);
        assert_eq!(rig.get(&path).await.1["durability"], level);
    }
}

#[tokio::test]
async fn a_pause_is_kept_for_as_long_as_its_owner_or_else_the_operator_has_chosen() {
    let rig = rig_with_retention().await;
    let runner = rig.runner().await;
    for (fields, cause, hours, kept) in [
        (json!({}), PauseCause::Deadline, 23, true),
        (json!({}), PauseCause::Deadline, 25, false),
        (json!({}), PauseCause::Requested, 9000, true),
        (json!({ "autoPause": true }), PauseCause::Deadline, 9000, true),
        (json!({ "pausedRetentionSeconds": null }), PauseCause::Deadline, 9000, true),
        (json!({ "pausedRetentionSeconds": 7200 }), PauseCause::Requested, 1, true),
        (json!({ "pausedRetentionSeconds": 7200 }), PauseCause::Requested, 3, false),
        (json!({ "pausedRetentionSeconds": 7200, "autoPause": false }), PauseCause::NodeStop, 9000, true),
    ] {
        let id = rig.create_with(fields.clone()).await;
        drop(runner.pause(&id, cause, hours_ago(hours)).unwrap());
        rig.hear(&runner.report()).await;
        let listed = rig.get("/v2/sandboxes?state=paused").await.1.to_string().contains(id.as_str());
        rig.hear(&runner.report()).await;
        let removed = rig.hear(&runner.report()).await.strays.contains(&Placed { id, epoch: 1 });
        assert_eq!((listed, removed), (kept, !kept), "{fields} {cause:?} {hours}");
    }
}

#[tokio::test]
async fn asking_for_a_pause_that_the_deadline_has_made_keeps_it_and_a_new_retention_starts_afresh() {
    let rig = rig_with_retention().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    let path = format!("/sandboxes/{id}");
    drop(runner.pause(&id, PauseCause::Deadline, hours_ago(5)).unwrap());
    assert!(rig.get(&path).await.1["expiresAt"].is_string());
    assert_eq!(rig.post(&format!("{path}/pause"), json!({})).await.0, 409);
    assert!(rig.get(&path).await.1["expiresAt"].is_null());

    let set = rig.request(Method::PUT, &format!("{path}/paused-retention"));
    assert_eq!(send(set.json(&json!({ "pausedRetentionSeconds": 3600 }))).await.0, 204);
    assert!(rig.get(&path).await.1["expiresAt"].as_str().unwrap().parse::<Timestamp>().unwrap() > Timestamp::now());
}

#[tokio::test]
async fn a_deadline_that_pauses_never_reads_as_gone_and_an_old_report_undoes_no_resume() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    assert_eq!(rig.post(&format!("/sandboxes/{id}/timeout"), json!({ "timeout": 0 })).await.0, 204);
    assert_eq!(rig.hear(&runner.report()).await.strays, []);
    assert_eq!(rig.get("/v2/sandboxes").await.1[0]["sandboxID"], id.as_str());

    drop(runner.pause(&id, PauseCause::Deadline, hours_ago(30)).unwrap());
    let old = runner.report();
    assert_eq!(rig.post(&format!("/sandboxes/{id}/connect"), json!({})).await.0, 201);
    for _ in 0..3 {
        assert_eq!(rig.hear(&old).await.strays, []);
    }
    assert_eq!(rig.get("/v2/sandboxes").await.1[0]["state"], "running");
}

#[tokio::test]
async fn a_pause_that_cannot_be_read_stays_and_says_so_until_it_is_deleted() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    let path = format!("/sandboxes/{id}");
    rig.post(&format!("{path}/pause"), json!({})).await;
    *runner.refusal.lock() = Some(ErrorKind::Internal);
    rig.hear(&Report { sandboxes: Vec::new(), ..runner.report() }).await;
    assert_eq!(rig.get(&path).await.1["durabilityError"], "scripted");
    assert_eq!(rig.post(&format!("{path}/connect"), json!({})).await.0, 500);
    assert_eq!(send(rig.request(Method::DELETE, &path)).await.0, 204);
    assert_eq!(rig.hear(&runner.report()).await.strays, [Placed { id, epoch: 1 }]);
}

#[tokio::test]
async fn a_silent_guest_does_not_make_a_pause_read_as_already_paused() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    *runner.refusal.lock() = Some(ErrorKind::Unresponsive);
    assert_eq!(rig.post(&format!("/sandboxes/{id}/pause"), json!({ "memory": false })).await.0, 503);
    let (status, body) = rig.post(&format!("/sandboxes/{id}/snapshots"), json!({})).await;
    assert_eq!((status, &body["error_code"]), (409, &json!("sandbox_snapshot_guest_agent_unresponsive")));
}

#[tokio::test]
async fn many_wakes_make_one_resume_and_only_where_it_was_asked_for() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    for (enabled, status, resumes) in [(true, 200, 1), (false, 409, 0)] {
        let id = rig.create_with(json!({ "autoResume": { "enabled": enabled } })).await;
        let paused = runner.pause(&id, PauseCause::Deadline, Timestamp::now()).unwrap();
        let wakes = (0..20).map(|_| send(rig.internal(Method::POST, &format!("/internal/v1/routes/{id}/wake"))));
        assert!(join_all(wakes).await.iter().all(|reply| reply.0 == status));
        assert_eq!(runner.vms.lock()[&id].revision, paused.revision + resumes);
    }
}

#[tokio::test]
async fn the_children_of_a_fork_under_way_are_no_strays_and_each_has_its_own_outcome() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let parent = rig.create_with(json!({ "metadata": { "a": "b" } })).await;
    let gate = runner.gate.write().await;
    let request = rig.request(Method::POST, &format!("/sandboxes/{parent}/fork")).json(&json!({ "count": 2 }));
    let forking = tokio::spawn(send(request));
    until(async || runner.vms.lock().len() == 2).await;
    assert_eq!(rig.hear(&runner.report()).await.strays, []);

    drop(gate);
    let (status, results) = forking.await.unwrap();
    assert_eq!((status, &results[1]), (201, &json!({ "error": { "code": 429, "message": "scripted" } })));
    let child: SandboxId = results[0]["sandbox"]["sandboxID"].as_str().unwrap().parse().unwrap();
    let (_, listed) = rig.get("/v2/sandboxes?metadata=a%3Db").await;
    assert_eq!(listed.as_array().unwrap().len(), 2);
    assert_eq!((&listed[0]["sandboxID"], &listed[0]["parentSandboxID"]), (&json!(child), &json!(parent)));
}

#[tokio::test]
async fn a_snapshot_is_removed_from_its_runner_if_it_failed_or_was_deleted_and_never_while_it_is_taken() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let path = format!("/sandboxes/{}/snapshots", rig.create().await);
    let gate = runner.gate.write().await;
    let body = json!({ "name": "kept", "durability": "resident" });
    let taking = tokio::spawn(send(rig.request(Method::POST, &path).json(&body)));
    until(async || runner.taken.lock().len() == 1).await;
    assert_eq!(rig.hear(&runner.report()).await.deleted_snapshots, []);
    drop(gate);
    assert_eq!(taking.await.unwrap().1["durability"], "resident");

    *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    assert_eq!(rig.post(&path, json!({ "name": "kept" })).await.0, 503);
    let taken = runner.taken.lock().clone();
    assert_eq!(rig.hear(&runner.report()).await.deleted_snapshots, taken[1..]);
    assert_eq!(rig.get("/snapshots").await.1[0]["durability"], "committed");
    assert_eq!(send(rig.request(Method::DELETE, "/templates/kept")).await.0, 204);
    assert_eq!(rig.hear(&runner.report()).await.deleted_snapshots, taken);
}

#[tokio::test]
async fn a_name_moves_with_its_pool_and_deleting_one_tag_spares_the_others() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let path = format!("/sandboxes/{}/snapshots", rig.create().await);
    let take = async |name| rig.post(&path, json!({ "name": name })).await;
    let create = async |name: &str| rig.post("/v2/sandboxes", json!({ "templateID": name })).await.0;
    let delete = async |name| send(rig.request(Method::DELETE, &format!("/templates/{name}"))).await.0;
    let (_, first) = take("Task:v1").await;
    assert_eq!((&first["snapshotID"], create("default/task:v1").await), (&json!("default/task:v1"), 201));
    send(rig.request(Method::PUT, "/templates/task:v1/pool").json(&json!({ "size": 3 }))).await;
    take("task:v1").await;
    take("default/task:v2").await;
    let pools = rig.hear(&runner.report()).await.pools;
    assert_eq!(Vec::from_iter(runner.taken.lock().iter().map(|id| pools.get(id))), [None, Some(&3), None]);
    assert_eq!(create(&format!("task:{}", first["buildID"].as_str().unwrap())).await, 201);
    assert_eq!(rig.get("/snapshots?name=task").await.1.as_array().unwrap().len(), 2);

    assert_eq!(
        (delete("default%2Ftask%3Av1").await, create("task:v1").await, create("task:v2").await),
        (204, 404, 201)
    );
    assert_eq!((delete("task:v2").await, delete("task").await, delete("base").await), (204, 404, 403));
    assert_eq!(*runner.taken.lock(), []);
    for name in ["base", "other/task", "a b", "task:", ":v1"] {
        assert_eq!(take(name).await.0, 400, "{name}");
    }
}

#[tokio::test]
async fn a_change_that_hangs_does_not_stop_a_kill() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    let _hanging = rig.manager.changing.lock(&id).await;
    assert_eq!(send(rig.request(Method::DELETE, &format!("/sandboxes/{id}"))).await.0, 204);
    assert!(runner.vms.lock().is_empty());
}
