//! A catalog that knows less than its nodes, as after a restore from a backup.

use hotbed_protocol::node::{EndReason, Placed};
use jiff::SignedDuration;
use serde_json::json;

use super::rig::{Rig, send};
use crate::catalog;

#[tokio::test]
async fn sandboxes_that_the_catalog_has_never_known_are_adopted_with_their_tokens() {
    let lost = Rig::new().await;
    let runner = lost.runner().await;
    let paused = lost.create_with(json!({ "metadata": { "run": "7" }, "autoPause": false })).await;
    let forked = lost.post(&format!("/sandboxes/{paused}/fork"), json!({})).await.1;
    let child = forked[0]["sandbox"]["sandboxID"].as_str().unwrap();
    assert_eq!(lost.post(&format!("/sandboxes/{paused}/snapshots"), json!({})).await.0, 201);
    assert_eq!(lost.post(&format!("/sandboxes/{paused}/pause"), json!({})).await.0, 204);

    let restored = Rig::new().await;
    let orders = restored.hear(&runner.report()).await;
    assert_eq!((orders.strays, orders.deleted_snapshots), (vec![], vec![]));
    for id in [paused.as_str(), child] {
        let path = format!("/sandboxes/{id}");
        let ((status, now), (_, before)) = (restored.get(&path).await, lost.get(&path).await);
        assert_eq!(status, 200, "{now}");
        for field in ["state", "envdAccessToken", "metadata", "lifecycle", "startedAt", "parentSandboxID"] {
            assert_eq!(now[field], before[field], "{field}");
        }
    }
    assert_eq!(restored.post(&format!("/sandboxes/{paused}/resume"), json!({})).await.0, 201);
}

#[tokio::test]
async fn a_create_that_is_repeated_after_its_row_was_lost_gets_the_same_sandbox() {
    let (lost, restored) = (Rig::new().await, Rig::new().await);
    let runner = lost.runner().await;
    let create = async |rig: &Rig| send(rig.creating().header("idempotency-key", "k")).await.1["sandboxID"].clone();
    let first = create(&lost).await;
    restored.hear(&runner.report()).await;
    assert_eq!((create(&restored).await, runner.running()), (first, 1));
}

#[tokio::test]
async fn a_sandbox_of_an_unknown_tenant_is_kept() {
    let lost = Rig::new().await;
    let runner = lost.runner().await;
    lost.tenant("ann", json!({})).await.create().await;
    let restored = Rig::new().await;
    assert_eq!(restored.hear(&runner.report()).await.strays, []);
    assert_eq!(restored.get("/v2/sandboxes").await.1, json!([]));
}

#[tokio::test]
async fn a_pause_that_has_moved_since_the_backup_is_adopted_whichever_node_reports_first() {
    for (is_old_first, was_moving) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::new().await;
        let old = rig.runner().await;
        let id = rig.create().await;
        assert_eq!(rig.post(&format!("/sandboxes/{id}/pause"), json!({})).await.0, 204);
        let new = rig.runner().await;
        if was_moving {
            let row = rig.manager.catalog.sandbox(&id).await.unwrap().unwrap();
            rig.manager.catalog.reserve_placement(&row, &new.id).await.unwrap();
        }
        new.take_from(&old, &id);

        for runner in if is_old_first { [&old, &new, &old] } else { [&new, &old, &new] } {
            assert_eq!(rig.hear(&runner.report()).await.strays, []);
        }
        assert_eq!((rig.post(&format!("/sandboxes/{id}/resume"), json!({})).await.0, new.running()), (201, 1));
    }
}

#[tokio::test]
async fn a_sandbox_that_its_owner_has_deleted_never_comes_back() {
    let rig = Rig::new().await;
    let old = rig.runner().await;
    let id = rig.create().await;
    let (new, catalog) = (rig.runner().await, &rig.manager.catalog);
    catalog.reserve_placement(&catalog.sandbox(&id).await.unwrap().unwrap(), &new.id).await.unwrap();
    new.take_from(&old, &id);
    assert_eq!(rig.delete(&format!("/sandboxes/{id}")).await, 204);

    let later = catalog::now() + SignedDuration::from_hours(1);
    catalog.prune(&old.id, later, std::slice::from_ref(&new.id)).await.unwrap();
    assert_eq!(catalog.sandbox(&id).await.unwrap().unwrap().end_reason, Some(EndReason::Killed));
    assert_eq!(rig.hear(&new.report()).await.strays, [Placed { id: id.clone(), epoch: 2 }]);
    catalog.prune(&old.id, later, &[]).await.unwrap();
    assert!(catalog.sandbox(&id).await.unwrap().is_none());
}
