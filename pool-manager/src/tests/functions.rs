//! Versions, and invocations across restarts.

use hotbed_protocol::{ErrorKind, function::Address};
use reqwest::Method;
use serde_json::{Value, json};

use super::rig::{Rig, refused, send, until};
use crate::{BuildSettings, Settings};

#[tokio::test]
async fn of_two_deploys_that_race_the_later_one_has_the_traffic_and_a_failed_one_changes_nothing() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    *runner.workshop.by_hand.lock() = true;
    for most in [1, 2, 3] {
        let deploy = json!({ "program": { "cmd": "serve" }, "settings": { "maxInstances": most } });
        assert_eq!(rig.post("/functions/f/versions", deploy).await.0, 202);
        runner.workshop.job(most.min(2) - 1).await;
    }
    let is = async |version: u32, status: &str| {
        rig.get(&format!("/functions/f/versions/{version}")).await.1["status"] == status
    };
    runner.workshop.job(1).await.succeed(&runner);
    until(async || is(2, "ready").await).await;
    runner.workshop.job(0).await.succeed(&runner);
    runner.workshop.job(2).await.fail(ErrorKind::Invalid);
    until(async || is(1, "ready").await && is(3, "error").await).await;
    let function = rig.get("/functions/f").await.1;
    assert_eq!((&function["traffic"], &function["settings"]["maxInstances"]), (&json!({ "2": 100 }), &json!(2)));
    refused(rig.call(Method::PUT, "/functions/f/traffic", json!({ "3": 100 })).await, 409, "not ready");
    refused(rig.post("/functions/f/rollback", json!({})).await, 409, "no earlier version has served");
}

#[tokio::test]
async fn old_versions_go_with_their_snapshots_and_one_with_traffic_stays() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    for traffic in [100].into_iter().chain([0; 12]) {
        rig.deploy("f", json!({ "traffic": traffic })).await;
    }
    let numbers = async || {
        let versions = rig.get("/functions/f/versions").await.1;
        Vec::from_iter(versions.as_array().unwrap().iter().map(|it| it["version"].as_u64().unwrap()))
    };
    until(async || numbers().await == Vec::from_iter((4..=13).rev().chain([1]))).await;
    until(async || runner.removed.lock().len() == 2).await;
    assert_eq!((rig.delete("/functions/f/versions/1").await, rig.delete("/functions/f").await), (409, 204));
    until(async || runner.taken.lock().is_empty()).await;
}

#[tokio::test]
async fn the_limits_of_a_function_are_shared_among_the_runners_and_its_template_is_hidden() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    rig.deploy("f", json!({})).await;
    let others = [rig.runner().await, rig.runner().await];
    rig.call(Method::PATCH, "/functions/f", json!({ "minInstances": 1, "maxInstances": 5 })).await;
    let route = rig.manager.function_route(&Address::Label("f-default".into())).unwrap();
    let limits = Vec::from_iter(route.versions[0].hosts.iter().map(|(_, plan)| (plan.min, plan.max)));
    assert_eq!(limits, [(1, 2), (0, 2), (0, 1)]);
    let mut ordered = 0;
    for runner in others.iter().chain([&runner]) {
        ordered += rig.hear(&runner.report()).await.plans.len();
    }
    assert_eq!(ordered, 1);

    let id = &rig.manager.functions.named("default", "f").unwrap().id;
    assert_eq!((rig.spawn(id).await.0, rig.get(&format!("/templates/{id}")).await.0), (404, 404));
    assert_eq!(rig.get("/templates").await.1.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn secrets_pass_to_later_versions_and_are_neither_in_a_reply_nor_in_the_file() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    rig.deploy("f", json!({ "secrets": { "A": "hunter2-a", "B": "hunter2-b" }, "env": { "C": "c" } })).await;
    let version = rig.deploy("f", json!({ "secrets": { "B": null, "C": "hunter2-c" } })).await;
    assert_eq!((&version["secrets"], &version["env"]), (&json!(["A", "C"]), &json!({})));
    let given = runner.workshop.last().function.unwrap().secrets;
    assert_eq!(Vec::from_iter(given.values().map(|it| it.expose())), ["hunter2-a", "hunter2-c"]);

    let key = rig.post("/access-keys", json!({})).await.1["secretAccessKey"].as_str().unwrap().to_owned();
    let mut seen = format!("{:?}", (rig.get("/functions/f/versions").await, rig.get("/access-keys").await));
    for entry in rig.dir.path().read_dir().unwrap() {
        seen += &String::from_utf8_lossy(&std::fs::read(entry.unwrap().path()).unwrap_or_default());
    }
    assert!(seen.contains("CREATE TABLE") && !seen.contains("hunter2") && !seen.contains(&key));
}

#[tokio::test]
async fn an_attempt_that_a_restart_interrupts_counts_and_a_key_stores_an_invocation_once() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    rig.deploy("f", json!({ "settings": { "retries": 0 } })).await;
    let gate = runner.gate.write().await;
    let keyed = |body| rig.request(Method::POST, "/functions/f/invocations").header("idempotency-key", "k").body(body);
    let id = send(keyed("200")).await.1["invocationID"].clone();
    assert_eq!(send(keyed("200")).await.1["invocationID"], id);
    refused(send(keyed("201")).await, 409, "another invocation");
    until(async || runner.invoked.lock().len() == 1).await;

    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    drop(gate);
    rig.hear(&runner.report()).await;
    let path = format!("/functions/f/invocations/{}", id.as_str().unwrap());
    let failed = rig.concluded(&path).await;
    assert!(failed["attempts"][0]["error"].as_str().unwrap().contains("may have run"), "{failed}");
    assert_eq!(rig.get("/functions/f/invocations?status=failed").await.1, json!([failed]));
    refused(rig.get(&format!("{path}/result")).await, 409, "has not answered");

    assert_eq!(rig.post(&format!("{path}/retry"), json!({})).await.0, 200);
    assert_eq!(rig.concluded(&path).await["status"], "succeeded");
    assert_eq!((rig.get(&format!("{path}/result")).await, runner.invoked.lock().len()), ((200, json!(200)), 2));
}

#[tokio::test]
async fn what_is_wrong_with_a_deploy_is_named_and_makes_no_function() {
    let (rig, _runner) = Rig::building(BuildSettings::default()).await;
    let program = |program: Value| json!({ "program": program });
    for (name, body, words) in [
        ("a.b", json!({}), "a function's name"),
        ("f", program(json!({ "cmd": "a", "handler": "a.b", "language": "node" })), "give one of"),
        ("f", program(json!({ "handler": "a; b.c", "language": "python" })), "module.function"),
        ("f", program(json!({ "isolate": "request", "concurrency": 2 })), "concurrency is 1"),
        ("f", program(json!({ "port": 49983 })), "port cannot be"),
        ("f", program(json!({ "warmUp": { "path": "/a b" } })), "warmUp"),
        ("f", program(json!({ "timeout": 0 })), "timeout is 0"),
        ("f", json!({ "env": { "A B": "c" } }), "a name in env"),
        ("f", json!({ "secrets": { "A": "x".repeat(70_000) } }), "65536 bytes"),
        ("f", json!({ "settings": { "minInstances": 17 } }), "minInstances is 17"),
        ("f", json!({ "settings": { "schedules": [{ "cron": "daily" }] } }), "five fields"),
        ("f", json!({ "traffic": 101 }), "traffic is 101"),
        ("f", json!({ "fromImage": "a", "fromTemplate": "base" }), "at most one"),
    ] {
        refused(rig.post(&format!("/functions/{name}/versions"), body).await, 400, words);
    }
    assert_eq!(rig.get("/functions").await.1, json!([]));
}
