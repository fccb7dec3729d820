//! Moving a node's catalog into PostgreSQL.

use serde_json::json;

use crate::{
    PoolManager, Settings,
    catalog::Catalog,
    move_catalog,
    tests::{
        database,
        rig::{Rig, User, setup},
    },
};

async fn view(user: &User) -> Vec<serde_json::Value> {
    let mut view = Vec::new();
    for path in ["/v2/sandboxes", "/snapshots", "/templates/app", "/keys", "/functions/fun/versions", "/access-keys"] {
        let (status, body) = user.get(path).await;
        assert_eq!(status, 200, "{path}: {body}");
        view.push(body);
    }
    view
}

#[tokio::test]
async fn a_moved_catalog_answers_as_it_did_and_its_file_is_never_opened_again() {
    let (rig, runner) = Rig::building(Default::default()).await;
    let ann = rig.tenant("ann", json!({ "sandboxes": 9 })).await;
    let id = ann.create_with(json!({ "metadata": { "'; --": "é\"$1" } })).await;
    assert_eq!(ann.post(&format!("/sandboxes/{id}/snapshots"), json!({ "name": "kept" })).await.0, 201);
    assert_eq!(ann.post(&format!("/sandboxes/{id}/pause"), json!({})).await.0, 204);
    ann.build("app").await;
    ann.deploy("fun", json!({})).await;
    let call = ann.defer("fun", 200).await;
    assert_eq!(ann.post("/access-keys", json!({})).await.0, 201);
    let (before, result) = (view(&ann).await, ann.concluded(&call).await);

    let (other, url) = (tempfile::tempdir().unwrap(), database::url(rig.dir.path()).await);
    let refusal = async |dir: &std::path::Path, url| move_catalog(dir, &url).await.unwrap_err().to_string();
    assert!(refusal(rig.dir.path(), url.clone()).await.contains("is in use"));
    let dir = rig.stop().await;
    database::open(other.path(), true).await.unwrap().close().await;
    assert!(refusal(dir.path(), database::url(other.path()).await).await.contains("another catalog"));
    let early =
        setup(dir.path(), Settings { database_url: Some(url.clone()), ..Default::default() }, Default::default());
    assert!(PoolManager::open_as(early).await.err().unwrap().to_string().contains("move-catalog"));

    let rows = move_catalog(dir.path(), &url).await.unwrap();
    // As if it had been cut off after its commit.
    std::fs::remove_file(dir.path().join("catalog.moved")).unwrap();
    assert_eq!(move_catalog(dir.path(), &url).await.unwrap(), rows);
    assert!(refusal(dir.path(), url).await.contains("moved already"));
    assert!(Catalog::open(dir.path()).await.err().unwrap().to_string().contains("database_url"));

    let rig = Rig::shared(dir).await;
    rig.hear(&runner.report()).await;
    let ann = rig.with_key(&ann.key);
    assert_eq!((view(&ann).await, ann.get(&call).await.1), (before, result));
    assert_eq!(ann.post(&format!("/sandboxes/{id}/resume"), json!({})).await.0, 201);
}
