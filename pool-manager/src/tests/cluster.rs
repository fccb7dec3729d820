//! Several nodes, with the catalog in PostgreSQL.

mod failover;
mod members;
mod transfer;

use std::sync::Arc;

use hotbed_protocol::{
    ErrorKind, NodeId, SandboxId,
    node::{EndReason, PauseCause, Placed, Report},
};
use reqwest::Method;
use serde_json::{Value, json};

use super::rig::{Rig, Runner, refused, send, until};
use crate::evacuation::Uncommitted;

/// With a node that commits, and no other yet.
async fn one_node() -> (Rig, Arc<Runner>) {
    let rig = Rig::shared(tempfile::tempdir().unwrap()).await;
    let runner = rig.runner().await;
    *runner.commits.lock() = true;
    (rig, runner)
}

impl Rig {
    async fn act(&self, id: &SandboxId, action: &str, body: Value) -> (u16, Value) {
        self.post(&format!("/sandboxes/{id}/{action}"), body).await
    }

    async fn create_committed(&self) -> SandboxId {
        let id = self.create().await;
        assert_eq!(self.act(&id, "pause", json!({ "durability": "committed" })).await.0, 204);
        id
    }

    /// The runner answers nothing from then on.
    async fn resume_unheard(&self, runner: &Runner, id: &SandboxId) {
        *runner.resumes_unheard.lock() = true;
        assert_eq!(self.act(id, "connect", json!({ "timeout": 9 })).await.0, 503);
        *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    }

    fn silence(&self, runner: &Runner) {
        self.manager.fleet.silence(&runner.id);
        self.manager.roster.silence(&runner.id);
    }

    async fn stand(&self, runner: &Runner, how: &str) -> Value {
        let (status, node) = self.post(&format!("/nodes/{}/{how}", runner.id), json!({})).await;
        assert_eq!(status, 200, "{node}");
        node
    }
}

#[tokio::test]
async fn a_lost_nodes_sandboxes_are_unreachable_and_come_back_with_it_unless_they_have_moved() {
    let (rig, old) = one_node().await;
    let (moved, running, local) = (rig.create_committed().await, rig.create().await, rig.create().await);
    assert_eq!(rig.act(&local, "pause", json!({})).await.0, 204);

    let _heir = rig.runner().await;
    rig.silence(&old);
    rig.manager.give_up(&old.id, Uncommitted::Wait).await.unwrap();
    for id in [&running, &local] {
        refused(rig.act(id, "connect", json!({ "timeout": 9 })).await, 503, "has not reported for");
        assert!(rig.get(&format!("/sandboxes/{id}")).await.1["stalled"].is_string());
    }

    assert_eq!(rig.hear(&old.report()).await.strays, [Placed { id: moved, epoch: 1 }]);
    for (id, status) in [(&running, 200), (&local, 201)] {
        assert_eq!(rig.act(id, "connect", json!({ "timeout": 9 })).await.0, status);
    }
}

#[tokio::test]
async fn a_node_that_is_given_up_keeps_only_what_has_not_run_since_its_commit_and_is_fenced_when_it_returns() {
    let (rig, old) = one_node().await;
    let (kept, stirred) = (rig.create_committed().await, rig.create_committed().await);
    let (running, unsaved) = (rig.create().await, rig.create().await);
    assert_eq!(rig.act(&unsaved, "pause", json!({})).await.0, 204);
    rig.resume_unheard(&old, &stirred).await;

    let heir = rig.runner().await;
    rig.silence(&old);
    rig.manager.give_up(&old.id, Uncommitted::End).await.unwrap();
    for (id, why) in [(&running, "while it ran"), (&unsaved, "before its pause"), (&stirred, "being resumed")] {
        refused(rig.get(&format!("/sandboxes/{id}")).await, 404, why);
    }
    assert_eq!((rig.act(&kept, "resume", json!({})).await.0, heir.running()), (201, 1));

    let mut all = Vec::from_iter([kept.clone(), stirred, running, unsaved].map(|id| Placed { id, epoch: 1 }));
    all.sort_by(|a, b| a.id.cmp(&b.id));
    assert_eq!((rig.hear(&old.report()).await.strays, rig.hear(&heir.report()).await.strays), (all, vec![]));
    assert_eq!(rig.get(&format!("/sandboxes/{kept}")).await.1["state"], "running");
}

#[tokio::test]
async fn a_pause_that_can_neither_move_nor_be_reached_outlasts_a_resume_and_the_loss_of_its_node() {
    let (rig, old) = one_node().await;
    let id = rig.create_committed().await;
    *old.refusal.lock() = Some(ErrorKind::Unavailable);
    let refusal = rig.act(&id, "connect", json!({ "timeout": 9 })).await;

    let heir = rig.runner().await;
    rig.silence(&old);
    rig.manager.give_up(&old.id, Uncommitted::End).await.unwrap();
    assert_eq!((rig.act(&id, "resume", json!({})).await.0, heir.running()), (201, 1));
    refused(refusal, 503, "no other node");
}

#[tokio::test]
async fn a_pause_is_not_answered_as_committed_once_its_sandbox_is_given_up() {
    let (rig, old) = one_node().await;
    let id = rig.create().await;
    let (calls, gate) = (old.calls(), old.gate.write().await);
    let lose = async {
        // The pause, and then the wait for its commit.
        until(async || old.calls() >= calls + 2).await;
        rig.silence(&old);
        rig.manager.give_up(&old.id, Uncommitted::End).await.unwrap();
        drop(gate);
    };
    let (answer, ()) = tokio::join!(rig.act(&id, "pause", json!({ "durability": "committed" })), lose);
    refused(answer, 404, "before its pause was committed");
}

#[tokio::test]
async fn a_commit_that_is_answered_outlasts_its_node_whatever_became_of_the_resume_before() {
    for (is_paused_already, status) in [(false, 204), (true, 409)] {
        let (rig, old) = one_node().await;
        let id = rig.create_committed().await;
        // Only the pause can settle it, since nothing asks a node that does not report.
        let heir = Runner::start().await;
        rig.manager.fleet.silence(&old.id);
        rig.resume_unheard(&old, &id).await;
        *old.refusal.lock() = None;
        if is_paused_already {
            assert!(old.pause(&id, PauseCause::Deadline, jiff::Timestamp::now()).is_ok());
        }
        assert_eq!(rig.act(&id, "pause", json!({ "durability": "committed" })).await.0, status);

        rig.hear(&heir.report()).await;
        rig.silence(&old);
        rig.manager.give_up(&old.id, Uncommitted::End).await.unwrap();
        assert_eq!((rig.act(&id, "resume", json!({})).await.0, heir.running()), (201, 1));
    }
}

#[tokio::test]
async fn a_pause_leaves_a_silent_node_only_for_one_of_its_platform_and_past_one_that_refuses() {
    let (rig, old) = one_node().await;
    *old.platform.lock() = Some("a".into());
    rig.hear(&old.report()).await;
    let id = rig.create_committed().await;
    *old.refusal.lock() = Some(ErrorKind::Unavailable);
    let mut others = Vec::new();
    for platform in ["b", "a", "a"] {
        let other = Runner::start().await;
        *other.platform.lock() = Some(platform.into());
        rig.hear(&other.report()).await;
        others.push(other);
    }
    *others[1].refusal.lock() = Some(ErrorKind::Full);
    rig.manager.fleet.pass_over(&others[2].id);
    assert_eq!(rig.act(&id, "resume", json!({})).await.0, 201);
    assert_eq!(
        Vec::from_iter(others.iter().map(|it| (it.calls() > 0, it.running()))),
        [(false, 0), (true, 0), (true, 1)]
    );
}

#[tokio::test]
async fn a_drain_waits_for_room_and_then_moves_each_sandbox_as_it_is() {
    let (rig, old) = one_node().await;
    let (running, paused) = (rig.create().await, rig.create_committed().await);
    let shown = async |id| {
        let (_, sandbox) = rig.get(&format!("/sandboxes/{id}")).await;
        ["state", "envdAccessToken"].map(|key| sandbox[key].clone())
    };
    let (before, path) = ([shown(&running).await, shown(&paused).await], format!("/nodes/{}", old.id));
    rig.hear(&old.report()).await;
    assert_eq!(rig.stand(&old, "drain").await["status"], "draining");
    until(async || rig.get(&path).await.1["problem"].as_str().is_some_and(|it| it.contains("no other node"))).await;
    refused(send(rig.creating()).await, 503, "cordoned");
    assert_eq!(old.running(), 1);

    // The drain outlasts its pool manager.
    let rig = Rig::shared(rig.stop().await).await;
    let heir = rig.runner().await;
    until(async || {
        let _ = (rig.hear(&old.report()).await, rig.hear(&heir.report()).await);
        rig.get(&path).await.1["status"] == "drained" && heir.running() == 1
    })
    .await;
    for (id, before) in [&running, &paused].into_iter().zip(before) {
        let (_, sandbox) = rig.get(&format!("/sandboxes/{id}")).await;
        assert_eq!(["state", "envdAccessToken"].map(|key| sandbox[key].clone()), before);
        assert_eq!(sandbox["clientID"], heir.id.as_str());
    }
    assert_eq!(rig.stand(&old, "uncordon").await["status"], "ready");
}

#[tokio::test]
async fn a_drain_that_cannot_commit_leaves_the_sandbox_running() {
    let (rig, old) = one_node().await;
    let (id, heir) = (rig.create().await, rig.runner().await);
    *old.commits.lock() = false;
    rig.hear(&old.report()).await;
    rig.stand(&old, "drain").await;
    until(async || rig.get(&format!("/nodes/{}", old.id)).await.1["problem"].is_string()).await;
    assert_eq!((old.running(), heir.vms.lock().len()), (1, 0));
    assert_eq!(rig.get(&format!("/sandboxes/{id}")).await.1["state"], "running");
}

#[tokio::test]
async fn a_fork_stays_on_its_node_while_it_fits_and_then_spills() {
    let (rig, home) = one_node().await;
    let (id, other) = (rig.create().await, rig.runner().await);
    assert_eq!(
        (rig.act(&id, "fork", json!({ "count": 1 })).await.0, home.running(), home.taken.lock().len()),
        (201, 2, 0)
    );
    rig.manager.fleet.pass_over(&home.id);
    let (_, children) = rig.act(&id, "fork", json!({ "count": 3 })).await;
    assert!(children.as_array().unwrap().iter().all(|child| child["sandbox"].is_object()), "{children}");
    assert_eq!((home.running(), other.running(), rig.get("/snapshots").await.1), (2, 3, json!([])));
    let copy = home.taken.lock().clone();
    assert_eq!(rig.hear(&home.report()).await.deleted_snapshots, copy);
}

#[tokio::test]
async fn a_lost_sandbox_is_recovered_only_when_asked_and_under_a_new_id() {
    let (rig, old) = one_node().await;
    let (id, bare) = (rig.create().await, rig.create().await);
    let path = format!("/sandboxes/{id}/checkpoints");
    refused(rig.call(Method::PUT, &path, json!({ "intervalSeconds": 1 })).await, 400, "from 10 to");
    assert_eq!(rig.call(Method::PUT, &path, json!({ "intervalSeconds": 600 })).await.0, 200);
    until(async || rig.get(&path).await.1["takenAt"].is_string()).await;
    refused(rig.act(&id, "recover", json!({})).await, 409, "is not lost");

    let heir = rig.runner().await;
    rig.silence(&old);
    rig.manager.give_up(&old.id, Uncommitted::End).await.unwrap();
    assert_eq!((rig.act(&id, "connect", json!({ "timeout": 9 })).await.0, heir.running()), (404, 0));
    refused(rig.act(&bare, "recover", json!({})).await, 409, "has no checkpoint");
    let checkpoint = old.taken.lock().clone();
    let (status, new) = rig.act(&id, "recover", json!({})).await;
    assert!(status == 201 && new["sandboxID"] != id.as_str(), "{new}");
    assert_eq!(*heir.started.lock(), checkpoint);
}

#[tokio::test]
async fn a_template_starts_only_on_nodes_with_its_labels() {
    let (rig, plain) = one_node().await;
    rig.build("app").await;
    let set = async |labels| rig.call(Method::PUT, "/templates/app/node-labels", json!({ "labels": labels })).await;
    refused(set(json!({ "disk": "a b" })).await, 400, "a b");
    assert_eq!(set(json!({ "disk": "nvme" })).await.0, 200);
    refused(rig.spawn("app").await, 503, "disk=nvme");
    let fast = Runner::start().await;
    fast.labels.lock().insert("disk".into(), "nvme".into());
    rig.hear(&fast.report()).await;
    for _ in 0..3 {
        assert_eq!(rig.spawn("app").await.0, 201);
    }
    assert_eq!((plain.running(), fast.running()), (0, 3));
}

#[tokio::test]
async fn only_a_silent_node_is_removed_and_it_cannot_join_again() {
    let (rig, old) = one_node().await;
    let (id, heir) = (rig.create_committed().await, rig.runner().await);
    let path = format!("/nodes/{}", old.id);
    assert_eq!(rig.delete(&path).await, 409);
    rig.silence(&old);
    assert_eq!((rig.delete(&path).await, rig.get(&path).await.0), (204, 404));
    assert!(heir.vms.lock().contains_key(&id));
    let report = rig.internal(Method::POST, hotbed_protocol::node::REPORTS_PATH).json(&old.report());
    refused(send(report).await, 409, "was removed");
}

#[tokio::test]
async fn a_runner_is_sent_its_peers_only_while_it_lacks_them() {
    let (rig, alone) = one_node().await;
    let (runner, now, mut peers) = (rig.runner().await, std::time::Instant::now(), crate::peers::Peers::default());
    let knowing = |digest| Report { peers: Some(digest), ..runner.report() };
    assert_eq!(peers.hear(&alone.report(), now), None);
    let members = peers.hear(&knowing(0), now).unwrap();
    assert_eq!((members.addresses, peers.hear(&knowing(members.digest), now)), (vec![runner.report().address], None));
    let later = peers.hear(&Report { peers: Some(0), ..alone.report() }, now + crate::placement::SILENCE);
    assert_eq!(later.unwrap().addresses, [alone.report().address]);
}

#[tokio::test]
async fn in_a_large_cluster_a_pause_and_an_ending_are_followed_at_once_and_a_stray_in_time() {
    let (rig, runner) = one_node().await;
    let (dozing, ending, stray) = (rig.create().await, rig.create().await, SandboxId::random());
    for _ in 0..2 * crate::fleet::FEW_NODES {
        rig.hear(&Report { node: NodeId::random(), snapshots: vec![], sandboxes: vec![], ..runner.report() }).await;
    }
    rig.hear(&runner.report()).await;
    let row = async |id| rig.manager.catalog.sandbox(id).await.unwrap().unwrap();
    drop(runner.pause(&dozing, PauseCause::Requested, jiff::Timestamp::now()).unwrap());
    rig.hear(&runner.report()).await;
    assert!(row(&dozing).await.pause().is_some());
    let status = runner.vms.lock().remove(&ending).unwrap();
    rig.hear(&Report { ended: vec![row(&ending).await.ended(EndReason::Expired)], ..runner.report() }).await;
    assert_eq!(row(&ending).await.end_reason, Some(EndReason::Expired));
    rig.manager.orphans.abandon(&stray);
    runner.vms.lock().insert(stray.clone(), status);
    until(async || rig.hear(&runner.report()).await.strays == [Placed { id: stray.clone(), epoch: 1 }]).await;
}

#[tokio::test]
async fn an_edge_is_told_all_routes_then_their_changes_and_all_again_by_the_next_pool_manager() {
    let (rig, runner) = one_node().await;
    let ask = async |rig: &Rig, cursor: &Value| {
        send(rig.internal(Method::POST, "/internal/v1/routes/changes").json(cursor)).await.1
    };
    let told = |changes: &Value| {
        let ids = changes["routes"].as_array().unwrap().iter().map(|route| &route["sandbox"]);
        json!([changes["anew"], Vec::from_iter(ids), changes["gone"]])
    };
    let first = rig.create().await;
    let all = ask(&rig, &Value::Null).await;
    assert_eq!(told(&all), json!([true, [first], []]));
    let second = rig.create().await;
    assert_eq!(rig.delete(&format!("/sandboxes/{first}")).await, 204);
    let changes = ask(&rig, &all["cursor"]).await;
    assert_eq!(told(&changes), json!([false, [second], [first]]));
    assert_eq!(told(&ask(&rig, &changes["cursor"]).await), json!([false, [], []]));

    let rig = Rig::shared(rig.stop().await).await;
    rig.hear(&runner.report()).await;
    assert_eq!(told(&ask(&rig, &changes["cursor"]).await), json!([true, [second], []]));
}

#[tokio::test]
async fn a_report_does_not_queue_to_replace_the_default_build_of_base() {
    let rig = Rig::new().await;
    let (known, newest) = (rig.runner().await, rig.runner().await);
    let default_build = async || rig.get("/templates/base/tags").await.1[0]["buildID"].clone();
    let before = default_build().await;
    rig.manager.fleet.silence(&newest.id);

    let change = rig.manager.templates.begin_change().await;
    tokio::time::timeout(std::time::Duration::from_secs(60), rig.hear(&known.report())).await.expect("it queued");
    drop(change);
    assert_eq!(default_build().await, before);
    rig.hear(&known.report()).await;
    assert_ne!(default_build().await, before);
}
