//! The lives of tenants and keys.

use std::fs;

use hotbed_protocol::{ErrorKind, node::Placed};
use reqwest::Method;
use serde_json::json;

use super::{
    database,
    rig::{Rig, send, setup, until},
};
use crate::{API_KEY_FILE, Manager, OpenError, Settings};

#[tokio::test]
async fn a_key_is_shown_once_stored_hashed_and_dead_from_its_revocation_on() {
    let rig = Rig::new().await;
    let ann = rig.tenant("ann", json!({ "sandboxes": 3 })).await;
    let (status, made) = ann.post("/keys", json!({ "name": "ci" })).await;
    let (secret, id) = (made["key"].as_str().unwrap(), made["keyID"].as_str().unwrap());
    let (_, listed) = ann.get("/keys").await;
    assert_eq!((status, &listed[0]["keyID"], &listed[0]["createdBy"]), (201, &json!(id), &listed[1]["keyID"]));
    assert!(secret.ends_with(listed[0]["endsWith"].as_str().unwrap()) && !listed.to_string().contains(&secret[4..20]));
    for entry in fs::read_dir(rig.dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(entry.unwrap().path()).unwrap()).contains(&secret[4..]));
    }

    assert_eq!(rig.with_key(secret).get("/tenant").await.1["name"], "ann");
    assert_eq!(ann.delete(&format!("/keys/{id}")).await, 204);
    assert_eq!((rig.with_key(secret).get("/tenant").await.0, ann.delete(&format!("/keys/{id}")).await), (401, 404));

    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    assert_eq!(rig.with_key(secret).get("/tenant").await.0, 401);
    assert_eq!(rig.with_key(&ann.key).get("/tenant").await.1["quotas"]["sandboxes"], 3);
}

#[tokio::test]
async fn a_key_that_is_revoked_while_its_call_waits_makes_no_other() {
    let rig = Rig::new().await;
    let ann = rig.tenant("ann", json!({})).await;
    let key = rig.manager.keys.find(ann.key.as_bytes()).unwrap();
    assert!(rig.manager.create_key(&key, Default::default()).await.is_ok());
    assert_eq!(rig.delete(&format!("/keys/{}", key.id)).await, 204);
    assert_eq!(rig.manager.create_key(&key, Default::default()).await.unwrap_err().status, 401);
}

#[tokio::test]
async fn the_operator_is_never_left_without_a_key() {
    let rig = Rig::new().await;
    let (ann, file) = (rig.tenant("ann", json!({})).await, rig.dir.path().join(API_KEY_FILE));
    assert_eq!(rig.delete("/tenants/default?force=true").await, 403);
    let (_, keys) = rig.get("/keys?tenant=default").await;
    let only = format!("/keys/{}", keys[0]["keyID"].as_str().unwrap());
    assert_eq!((ann.delete(&only).await, rig.delete(&only).await, rig.get("/tenants").await.0), (404, 204, 401));
    assert_eq!(rig.with_key(fs::read_to_string(&file).unwrap().trim()).get("/tenants").await.0, 200);

    let old = rig.key.clone();
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    assert_eq!((rig.get("/tenants").await.0, rig.with_key(&old).get("/tenants").await.0), (200, 401));

    let dir = rig.stop().await;
    fs::write(&file, &ann.key).unwrap();
    let opened = Manager::open(
        &setup(dir.path(), Settings::default(), Default::default()),
        database::open(dir.path(), database::is_postgres()).await.unwrap(),
    )
    .await;
    assert!(matches!(opened, Err(OpenError::TenantsKey(_))));
}

#[tokio::test]
async fn bad_names_quotas_and_counts_are_refused_with_their_cause() {
    let rig = Rig::new().await;
    let ann = rig.tenant("ann", json!({ "builds": 1, "sandboxes": 2 })).await;
    for (path, body, status, words) in [
        ("/tenants", json!({ "name": "ann" }), 409, "exists already"),
        ("/tenants", json!({ "name": "" }), 400, "name must be"),
        ("/tenants", json!({ "name": "Ann" }), 400, "name must be"),
        ("/tenants", json!({ "name": "a/b" }), 400, "name must be"),
        ("/tenants", json!({ "name": "(deleted)" }), 400, "name must be"),
        ("/tenants", json!({ "name": "a".repeat(49) }), 400, "1 to 48"),
        ("/tenants", json!({ "name": "a", "quotas": { "sandbox": 1 } }), 400, "unknown field `sandbox`"),
        ("/tenants", json!({ "name": "a", "quotas": { "requestsPerSecond": 0 } }), 400, "quotas.requestsPerSecond"),
        ("/keys", json!({ "tenant": "(deleted)" }), 404, "was not found"),
        ("/keys", json!({ "name": "a\nb" }), 400, "no control character"),
    ] {
        let (answered, error) = rig.post(path, body).await;
        assert!(answered == status && error["message"].as_str().unwrap().contains(words), "{error}");
    }
    assert_eq!(rig.get("/tenants").await.1.as_array().unwrap().len(), 2);

    let changed = rig.set_quotas("ann", json!({ "builds": null, "storedBytes": 5 })).await;
    assert_eq!(changed, json!({ "sandboxes": 2, "builds": null, "storedBytes": 5, "requestsPerSecond": null }));
    for _ in 1..100 {
        assert_eq!(ann.post("/keys", json!({})).await.0, 201);
    }
    assert_eq!((ann.post("/keys", json!({})).await.0, rig.post("/keys", json!({})).await.0), (409, 201));
}

#[tokio::test]
async fn a_tenant_with_things_is_deleted_only_by_force_and_its_namesake_inherits_nothing() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({})).await;
    let (_, first) = send(ann.creating().header("idempotency-key", "k")).await;
    let id = first["sandboxID"].as_str().unwrap();
    ann.post(&format!("/sandboxes/{id}/snapshots"), json!({ "name": "task" })).await;
    ann.post(&format!("/sandboxes/{id}/pause"), json!({})).await;
    assert_eq!((rig.delete("/tenants/ann").await, ann.get(&format!("/sandboxes/{id}")).await.0), (409, 200));

    *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    assert_eq!((rig.delete("/tenants/ann?force=true").await, ann.get("/tenant").await.0), (204, 401));
    *runner.refusal.lock() = None;
    let orders = rig.hear(&runner.report()).await;
    assert_eq!(orders.strays, [Placed { id: id.parse().unwrap(), epoch: 1 }]);
    assert_eq!(orders.deleted_snapshots, *runner.taken.lock());

    let namesake = rig.tenant("ann", json!({})).await;
    assert_eq!(namesake.get(&format!("/sandboxes/{id}")).await.1["message"], format!("sandbox {id:?} was not found"));
    assert_eq!((namesake.get("/snapshots").await.1, ann.get("/tenant").await.0), (json!([]), 401));
    assert_eq!(namesake.get("/templates/base").await.1["spawnCount"], 0);
    let (status, second) = send(namesake.creating().header("idempotency-key", "k")).await;
    assert!(status == 201 && second["sandboxID"] != id, "{second}");
}

#[tokio::test]
async fn a_deletion_waits_for_a_create_that_is_under_way_and_takes_its_sandbox_too() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ann = rig.tenant("ann", json!({})).await;
    let (account, gate) = (rig.manager.tenants.get("ann").unwrap(), runner.gate.write().await);
    let creating = tokio::spawn(send(ann.creating()));
    until(async || runner.vms.lock().len() == 1).await;
    let deleting = tokio::spawn(send(rig.request(Method::DELETE, "/tenants/ann?force=true")));
    until(async || account.open.try_read().is_err()).await;
    let late = tokio::spawn(send(ann.creating()));

    drop(gate);
    assert_eq!([creating.await.unwrap().0, deleting.await.unwrap().0, late.await.unwrap().0], [201, 204, 401]);
    assert!(runner.vms.lock().is_empty());
}
