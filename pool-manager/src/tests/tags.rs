//! Which build a name means, who may use it, and how long the others stay.

use hotbed_protocol::ErrorKind;
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde_json::json;

use super::rig::{Rig, refused, until};
use crate::BuildSettings;

#[tokio::test]
async fn a_tag_is_listed_from_the_start_and_moves_only_to_a_ready_build_that_was_started_later() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    *runner.workshop.by_hand.lock() = true;
    let exists = async |name| rig.get(&format!("/templates/aliases/{name}")).await.0;
    let early = rig.begin("app:v1").await;
    let first = runner.workshop.job(0).await;
    assert_eq!(rig.tags("app").await, json!({ "v1": early.id }));
    assert_eq!((exists("app").await, exists("app:v1").await), (200, 404));

    let late = rig.begin("app:v1").await;
    runner.workshop.job(1).await.succeed(&runner);
    rig.ended(&late).await;
    first.succeed(&runner);
    assert_eq!(rig.ended(&early).await["status"], "ready");
    assert_eq!((rig.tags("app").await, exists("app:v1").await), (json!({ "v1": late.id }), 200));
    assert_eq!(rig.spawn(&format!("app:{}", early.id)).await.0, 201);
    assert_eq!(*runner.started.lock(), [first.order.snapshot]);

    let next = rig.open(json!({ "name": "app:v1", "tags": ["V2", "v3", "v4"] })).await;
    rig.start(&next, json!({ "fromTemplate": "app:v1" })).await;
    assert_eq!(rig.tags("app").await, json!({ "v1": late.id, "v2": next.id, "v3": next.id, "v4": next.id }));
    let assigned = rig.post("/templates/tags", json!({ "target": format!("app:{}", early.id), "tags": ["v2"] })).await;
    assert_eq!(assigned, (201, json!({ "buildID": early.id, "tags": ["v2"] })));
    let remove = async |tag| rig.call(Method::DELETE, "/templates/tags", json!({ "name": "app", "tags": [tag] })).await;
    assert_eq!((remove("v3").await.0, remove("default").await.0), (204, 400));
    runner.workshop.job(2).await.succeed(&runner);
    rig.ended(&next).await;
    assert_eq!(rig.tags("app").await, json!({ "v1": next.id, "v2": early.id, "v4": next.id }));
    refused(rig.post("/templates/tags", json!({ "target": "app:v1", "tags": [early.id] })).await, 400, "is the id");

    assert_eq!((rig.delete("/templates/app:v4").await, rig.delete("/templates/app:v2").await), (204, 204));
    assert_eq!(rig.tags("app").await, json!({ "v1": next.id }));
    assert_eq!(rig.get("/templates/app/builds?statuses=ready").await.1.as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn replaced_and_failed_builds_are_bounded_and_snapshots_of_the_same_name_are_spared() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    let path = format!("/sandboxes/{}/snapshots", rig.create().await);
    let (_, snapshot) = rig.post(&path, json!({ "name": "app" })).await;
    assert_eq!(rig.get("/templates").await.1.as_array().unwrap().len(), 1);
    let (pinned, mut builds) = (rig.build("app:pinned").await, Vec::new());
    for _ in 0..35 {
        builds.push(rig.build("app").await.id);
    }
    *runner.workshop.failure.lock() = Some(ErrorKind::Invalid);
    for _ in 0..3 {
        rig.ended(&rig.begin("app").await).await;
    }
    assert_eq!(
        (rig.get("/templates").await.1.as_array().unwrap().len(), rig.get("/snapshots").await.1),
        (2, json!([]))
    );
    let starts = async |id: &str| rig.spawn(&format!("app:{id}")).await.0;
    assert_eq!((starts(&builds[1]).await, starts(&builds[2]).await), (404, 201));

    rig.manager.tidy_builds(Timestamp::now() + SignedDuration::from_hours(25)).await.unwrap();
    assert_eq!((starts(&builds[31]).await, starts(&builds[32]).await), (404, 201));
    assert_eq!((starts(&pinned.id).await, starts(snapshot["buildID"].as_str().unwrap()).await), (201, 201));
    assert_eq!(rig.get("/templates/app/builds?statuses=error").await.1.as_array().unwrap().len(), 2);
    until(async || runner.taken.lock().len() == 5).await;
    assert_eq!(rig.delete("/templates/app").await, 204);
    assert_eq!(*runner.taken.lock(), []);
}

#[tokio::test]
async fn a_public_template_can_be_used_by_others_and_not_changed_or_looked_into() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    let (ann, bob) = (rig.tenant("ann", json!({})).await, rig.tenant("bob", json!({})).await);
    let build = ann.build("app").await;
    ann.open(json!({ "name": "app:next" })).await;
    let publish = async |public| ann.call(Method::PATCH, "/v2/templates/app", json!({ "public": public })).await;
    assert_eq!(publish(true).await, (200, json!({ "names": ["ann/app"] })));
    assert_eq!((bob.spawn("ann/app").await.0, bob.spawn("app").await.0), (201, 404));
    let own = bob.open(json!({ "name": "app" })).await;
    bob.start(&own, json!({ "fromTemplate": "ann/app" })).await;
    assert_eq!(bob.ended(&own).await["status"], "ready");

    assert_eq!(bob.tags("ann%2Fapp").await, json!({ "default": build.id }));
    let seen = bob.get("/v2/templates/ann%2Fapp").await.1;
    assert_eq!(json!([seen["names"], seen["buildCount"], seen["spawnCount"]]), json!([["ann/app"], 1, 1]));
    for (method, path, body) in [
        (Method::PATCH, "/v2/templates/ann%2Fapp".into(), json!({ "public": false })),
        (Method::DELETE, "/templates/ann%2Fapp".into(), json!({})),
        (Method::POST, "/templates/tags".into(), json!({ "target": "ann/app", "tags": ["x"] })),
        (Method::DELETE, "/templates/tags".into(), json!({ "name": "ann/app", "tags": ["next"] })),
        (Method::PUT, "/templates/ann%2Fapp/pool".into(), json!({ "size": 1 })),
        (Method::GET, format!("/templates/ann%2Fapp/files/{}", "0".repeat(64)), json!({})),
        (Method::GET, format!("{}/status", build.path), json!({})),
        (Method::POST, format!("/v2{}", build.path), json!({})),
        (Method::DELETE, build.path.clone(), json!({})),
    ] {
        assert_eq!(bob.call(method, &path, body).await.0, 403, "{path}");
    }

    let larger = json!({ "templateID": "ann/app", "cpuCount": 4 });
    assert_eq!(bob.post("/v2/sandboxes", larger.clone()).await.0, 201);
    let variant = runner.workshop.last().snapshot;
    publish(false).await;
    assert_eq!((bob.spawn("ann/app").await.0, bob.post("/v2/sandboxes", larger).await.0), (404, 404));
    assert_eq!(rig.delete("/tenants/ann?force=true").await, 204);
    assert!(runner.removed.lock().contains(&variant));
    assert_eq!(bob.spawn("app").await.0, 201);
}
