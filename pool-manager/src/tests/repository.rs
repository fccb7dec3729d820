//! Snapshots that are in the repository, and in no node's report.

use hotbed_protocol::ErrorKind;
use reqwest::Method;
use serde_json::json;

use super::rig::{Rig, refused};
use crate::{BuildSettings, Settings};

#[tokio::test]
async fn an_evicted_snapshot_starts_on_any_node_and_is_lost_only_if_all_say_so() {
    let (rig, maker) = Rig::building(BuildSettings::default()).await;
    rig.build("app").await;
    let other = rig.runner().await;
    let snapshot = maker.taken.lock().pop().unwrap();
    assert_eq!((rig.spawn("app").await.0, maker.running()), (201, 1));
    maker.lost.lock().push(snapshot.clone());
    assert_eq!((rig.spawn("app").await.0, other.running()), (201, 1));
    *other.refusal.lock() = Some(ErrorKind::Full);
    assert_eq!(rig.spawn("app").await.0, 429);
    *other.refusal.lock() = None;
    other.lost.lock().push(snapshot);
    refused(rig.spawn("app").await, 404, "does not exist");
}

#[tokio::test]
async fn an_evicted_snapshot_still_counts_and_its_removal_is_repeated_until_it_is_done() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    let ann = rig.tenant("ann", json!({ "storedBytes": 99 })).await;
    ann.build("app").await;
    *runner.bytes_of_each.lock() = 100;
    rig.hear(&runner.report()).await;
    let snapshot = runner.taken.lock().pop().unwrap();
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    let ann = rig.with_key(&ann.key);
    rig.hear(&runner.report()).await;
    assert_eq!(ann.post("/v3/templates", json!({ "name": "more" })).await.1["error_code"], "quota_stored_bytes");

    *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    assert_eq!(ann.delete("/templates/app").await, 204);
    assert_eq!(ann.get("/tenant").await.1["usage"]["storedBytes"], 0);
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    rig.hear(&runner.report()).await;
    rig.manager.remove_doomed().await.unwrap();
    assert_eq!(rig.manager.catalog.doomed(None, 9).await.unwrap().len(), 1);
    let other = rig.runner().await;
    rig.manager.remove_doomed().await.unwrap();
    assert_eq!(rig.manager.catalog.doomed(None, 9).await.unwrap(), []);
    assert_eq!(other.removed.lock().first(), Some(&snapshot));
}

#[tokio::test]
async fn a_built_template_has_warm_vms_only_once_it_is_used_unless_it_has_a_size() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    rig.build("app").await;
    let snapshot = runner.taken.lock().pop().unwrap();
    let warm = async || rig.hear(&runner.report()).await.pools.get(&snapshot).copied();
    assert_eq!(warm().await, None);
    rig.spawn("app").await;
    assert_eq!((warm().await, &rig.get("/templates/app/pool").await.1["size"]), (Some(1), &json!(1)));
    rig.post("/templates/tags", json!({ "target": "app", "tags": ["v1"] })).await;
    for (tag, size, ordered) in [("default", 0, None), ("v1", 3, Some(3))] {
        rig.call(Method::PUT, &format!("/templates/app:{tag}/pool"), json!({ "size": size })).await;
        rig.spawn("app").await;
        assert_eq!(warm().await, ordered);
    }
}
