//! Pools that follow demand and reservations.

use hotbed_protocol::node::{PoolUse, Report};
use reqwest::Method;
use serde_json::json;

use super::rig::{Rig, Runner, refused};

/// A report of `starts` starts just now, from a pool that is slow to refill.
fn burst(runner: &Runner, starts: usize, budget_mib: u32) -> Report {
    let mut report = runner.report();
    let (snapshot, starts_ms_ago) = (runner.snapshot.clone(), vec![0; starts]);
    report.pools.used = vec![PoolUse { snapshot, starts_ms_ago, refill_ms: 60_000, warm_mib: 10 }];
    report.pools.budget_mib = budget_mib;
    report
}

#[tokio::test]
async fn a_burst_grows_a_pool_within_the_budget_and_a_size_that_was_set_grows_only_if_it_may() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let size = async |starts, budget_mib| rig.hear(&burst(&runner, starts, budget_mib)).await.pools[&runner.snapshot];
    assert_eq!([size(0, 999).await, size(30, 999).await, size(0, 100).await, size(0, 0).await], [4, 30, 10, 4]);
    size(0, 999).await;
    assert_eq!(rig.get("/templates/base/pool").await.1, json!({ "size": 30, "warm": 0, "minimum": 4 }));
    for (grow, expected) in [(false, 2), (true, 30)] {
        rig.call(Method::PUT, "/templates/base/pool", json!({ "size": 2, "grow": grow })).await;
        assert_eq!(size(0, 999).await, expected);
    }
}

#[tokio::test]
async fn a_burst_on_one_node_does_not_grow_its_share_of_a_fixed_size() {
    let rig = Rig::new().await;
    let (busy, _other) = (rig.runner().await, rig.runner().await);
    rig.call(Method::PUT, "/templates/base/pool", json!({ "size": 6 })).await;
    assert_eq!(rig.hear(&burst(&busy, 30, 999)).await.pools[&busy.snapshot], 3);
}

#[tokio::test]
async fn a_reservation_is_used_up_by_its_holders_starts_and_must_fit_the_quota_and_the_budget() {
    let rig = Rig::new().await;
    let (runner, ann) = (rig.runner().await, rig.tenant("ann", json!({ "sandboxes": 10 })).await);
    let path = "/templates/base/pool/reservation";
    refused(ann.call(Method::PUT, path, json!({ "count": 11 })).await, 403, "leaves 10 seats");
    refused(rig.call(Method::PUT, path, json!({ "count": 65 })).await, 409, "holds 64");
    assert_eq!(ann.call(Method::PUT, path, json!({ "count": 3 })).await.1["reserved"], 3);
    let size = async || rig.hear(&runner.report()).await.pools[&runner.snapshot];
    for (user, left) in [(&*rig, 3), (&ann, 2), (&ann, 1)] {
        user.create().await;
        assert_eq!(size().await, 4 + left);
    }
    ann.call(Method::PUT, path, json!({ "count": 0 })).await;
    assert_eq!(size().await, 4);
}
