//! Sandboxes that their node paused for lack of memory.

use hotbed_protocol::{
    SandboxId,
    node::{PauseCause, Placed, State},
};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde_json::{Value, json};

use super::rig::{Rig, Runner, send};

/// A sandbox that dozes, and its deadline. The catalog has not heard of the doze yet.
async fn dozing(rig: &Rig, runner: &Runner, mut fields: Value) -> (SandboxId, Timestamp) {
    (fields["autoResume"], fields["timeout"]) = (json!({ "enabled": true }), json!(5000));
    let id = rig.create_with(fields).await;
    assert_eq!(rig.post(&format!("/sandboxes/{id}/snapshots"), json!({ "name": "then" })).await.0, 201);
    let State::Running { deadline } = runner.vms.lock()[&id].state.clone() else { panic!("it is paused") };
    drop(runner.pause(&id, PauseCause::MemoryPressure, Timestamp::now()).unwrap());
    (id, deadline)
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn whatever_needs_a_dozing_sandbox_wakes_it_with_the_deadline_that_it_had() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    for reported in [false, true] {
        for (method, path, body) in [
            (Method::POST, "/internal/v1/routes/ID/wake", json!({})),
            (Method::POST, "/sandboxes/ID/connect", json!({ "timeout": 10, "memory": false })),
            (Method::POST, "/sandboxes/ID/connect", json!({ "timeout": 0 })),
            (Method::POST, "/sandboxes/ID/fork", json!({})),
            (Method::POST, "/sandboxes/ID/snapshots", json!({})),
            (Method::POST, "/sandboxes/ID/rollback", json!({ "snapshotID": "then" })),
            (Method::PUT, "/sandboxes/ID/network", json!({})),
            (Method::GET, "/sandboxes/ID/logs", json!({})),
        ] {
            let (id, deadline) = dozing(&rig, &runner, json!({})).await;
            if reported {
                rig.hear(&runner.report()).await;
            }
            let (status, reply) = send(rig.internal(method, &path.replace("ID", id.as_str())).json(&body)).await;
            assert!(status < 300, "{path}: {reply}");
            assert_eq!(runner.vms.lock()[&id].state, State::Running { deadline }, "{path}");
        }
    }
    assert_eq!(*runner.boots.lock(), 0);
}

#[tokio::test]
async fn a_dozing_sandboxs_deadline_moves_without_a_wake_and_then_does_what_was_asked() {
    let rig = super::capture::rig_with_retention().await;
    let runner = rig.runner().await;
    for (fields, stays, kept_hours) in [
        (json!({ "autoPause": false }), false, Some(0)),
        (json!({}), true, Some(24)),
        (json!({ "autoPause": true }), true, None),
    ] {
        let (id, deadline) = dozing(&rig, &runner, fields).await;
        let path = format!("/sandboxes/{id}");
        let (_, shown) = rig.get(&path).await;
        assert_eq!((&shown["pauseCause"], time(&shown["endAt"])), (&json!("memory_pressure"), deadline));
        let kept = shown["expiresAt"].is_string().then(|| time(&shown["expiresAt"]).duration_since(deadline));
        assert_eq!(kept, kept_hours.map(SignedDuration::from_hours));

        assert_eq!(rig.post(&format!("{path}/timeout"), json!({ "timeout": 9000 })).await.0, 204);
        let (_, moved) = rig.get(&path).await;
        assert!(moved["state"] == "paused" && time(&moved["endAt"]) > deadline, "{moved}");

        assert_eq!(rig.post(&format!("{path}/timeout"), json!({ "timeout": 0 })).await.0, 204);
        rig.hear(&runner.report()).await;
        let removed = rig.hear(&runner.report()).await.strays.contains(&Placed { id: id.clone(), epoch: 1 });
        assert_eq!((removed, &rig.get("/tenant").await.1["usage"]["sandboxes"]), (!stays, &json!(0)));
        assert_eq!(rig.post(&format!("{path}/fork"), json!({})).await.0, if stays { 409 } else { 404 });
    }
}

#[tokio::test]
async fn a_pause_that_is_asked_of_a_dozing_sandbox_is_an_ordinary_one() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    for (memory, cause) in [(true, "memory_pressure"), (false, "requested")] {
        let (id, _) = dozing(&rig, &runner, json!({ "autoPause": false })).await;
        let pause = async || rig.post(&format!("/sandboxes/{id}/pause"), json!({ "memory": memory })).await.0;
        assert_eq!((pause().await, pause().await), (204, 409));
        let (_, shown) = rig.get(&format!("/sandboxes/{id}")).await;
        assert_eq!((&shown["expiresAt"], &shown["pauseCause"]), (&json!(null), &json!(cause)));
        assert_eq!(rig.get("/tenant").await.1["usage"]["sandboxes"], 0);
    }
}

#[tokio::test]
async fn a_sandbox_that_its_node_had_to_stop_never_expires_and_a_connect_leaves_it_its_time() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create_with(json!({ "timeout": 5000, "autoPause": false, "pausedRetentionSeconds": 3600 })).await;
    drop(runner.pause(&id, PauseCause::MemoryExhausted, Timestamp::now()).unwrap());
    rig.hear(&runner.report()).await;
    assert!(rig.get(&format!("/sandboxes/{id}")).await.1["expiresAt"].is_null());
    assert_eq!(rig.post(&format!("/sandboxes/{id}/connect"), json!({ "timeout": 10 })).await.0, 201);
    let (_, shown) = rig.get(&format!("/sandboxes/{id}")).await;
    assert!(time(&shown["endAt"]).duration_since(time(&shown["startedAt"])).as_secs() >= 4999, "{shown}");
}
