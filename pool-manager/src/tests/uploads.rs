//! What clients upload for their builds.

use hotbed_protocol::node::UPLOADS_PATH;
use jiff::{SignedDuration, Timestamp};
use reqwest::{Body, Client, Method};
use serde_json::{Value, json};

use super::rig::{Rig, User, refused, send, until};
use crate::{BuildSettings, Settings, builds::Grant};

const KIB: usize = 1024;

fn hash(n: u8) -> String {
    format!("{n:064x}")
}

/// Whether the upload is there, and its link.
async fn link(user: &User, n: u8) -> (bool, String) {
    let (status, body) = user.get(&format!("/templates/app/files/{}", hash(n))).await;
    assert_eq!(status, 201, "{body}");
    (body["present"] == true, body["url"].as_str().unwrap().into())
}

async fn put(url: &str, body: impl Into<Body>) -> (u16, Value) {
    send(Client::builder().no_proxy().build().unwrap().put(url).body(body)).await
}

fn files(rig: &Rig, tenant: &str) -> Vec<String> {
    let entries = std::fs::read_dir(rig.dir.path().join("uploads").join(tenant)).into_iter().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[tokio::test]
async fn a_link_needs_no_key_and_opens_one_hash_of_one_tenant_for_a_time() {
    let (rig, _runner) = Rig::building(BuildSettings::default()).await;
    let (ann, bob) = (rig.tenant("ann", json!({})).await, rig.tenant("bob", json!({})).await);
    for user in [&ann, &bob] {
        user.open(json!({ "name": "app" })).await;
    }
    let ((present, url), bytes) = (link(&ann, 1).await, Vec::from_iter((0..3000 * KIB).map(|n| (n % 251) as u8)));
    assert_eq!((present, put(&url, bytes.clone()).await.0), (false, 200));
    assert_eq!((link(&ann, 1).await.0, link(&bob, 1).await.0), (true, false));
    let fetch =
        async |tenant| rig.internal(Method::GET, &format!("{UPLOADS_PATH}/{tenant}/{}", hash(1))).send().await.unwrap();
    assert!(fetch("ann").await.bytes().await.unwrap() == bytes);
    assert_eq!(fetch("bob").await.status(), 404);

    for other in [url.replace("/ann/", "/bob/"), url.replace(&hash(1), &hash(2)), url.replace("expires=", "expires=1")]
    {
        refused(put(&other, bytes.clone()).await, 401, "not valid");
    }
    let tenant_since = rig.manager.tenants.get("ann").unwrap().created_at;
    let signature = rig.manager.builds.uploads.sign(&Grant { tenant: "ann", tenant_since, hash: &hash(1), expires: 1 });
    refused(
        put(&format!("{}?expires=1&signature={signature}", url.split('?').next().unwrap()), "").await,
        401,
        "expired",
    );
    let behind_tls = ann.request(Method::GET, &format!("/templates/app/files/{}", hash(1)));
    let (_, body) = send(behind_tls.header("host", "api.example.test").header("x-forwarded-proto", "https")).await;
    assert!(body["url"].as_str().unwrap().starts_with("https://api.example.test/uploads/ann/"), "{body}");

    rig.delete("/tenants/ann?force=true").await;
    rig.tenant("ann", json!({})).await;
    assert_eq!((put(&url, "").await.0, files(&rig, "ann")), (401, vec![]));
}

#[tokio::test]
async fn uploads_are_bounded_and_only_those_that_no_build_waits_for_make_room() {
    let settings = BuildSettings { max_uploads_mib: 1, ..Default::default() };
    let (rig, runner) = Rig::building(settings.clone()).await;
    *runner.workshop.by_hand.lock() = true;
    let upload = async |rig: &Rig, n, kib| put(&link(rig, n).await.1, vec![0; kib * KIB]).await;
    let build = rig.open(json!({ "name": "app" })).await;
    refused(upload(&rig, 9, 1025).await, 413, "builds.max_uploads_mib");
    let unannounced = futures_util::stream::iter((0..20).map(|_| Ok::<_, std::io::Error>(vec![0; 64 * KIB])));
    refused(put(&link(&rig, 9).await.1, Body::wrap_stream(unannounced)).await, 413, "too large");
    assert_eq!((upload(&rig, 1, 512).await.0, upload(&rig, 2, 512).await.0), (200, 200));
    refused(upload(&rig, 3, 1).await, 429, "no room");

    let steps = json!([{ "type": "COPY", "args": ["a", "b"], "filesHash": hash(1) }]);
    assert_eq!(rig.start(&build, json!({ "fromImage": "a", "steps": steps })).await.0, 202);
    refused(upload(&rig, 3, 600).await, 429, "no room");
    assert_eq!(files(&rig, "default"), [hash(1), hash(2)]);
    assert_eq!((upload(&rig, 3, 512).await.0, files(&rig, "default")), (200, vec![hash(1), hash(3)]));
    let much_later = Timestamp::now() + SignedDuration::from_hours(15 * 24);
    rig.manager.tidy_builds(much_later).await.unwrap();
    assert_eq!(files(&rig, "default"), [hash(1)]);

    let dir = rig.stop().await;
    std::fs::write(dir.path().join("uploads/default/.half"), "a").unwrap();
    let rig = Rig::open_with(dir, Settings::default(), settings).await;
    assert_eq!((link(&rig, 1).await.0, files(&rig, "default")), (true, vec![hash(1)]));
    assert_eq!((upload(&rig, 4, 1024).await.0, files(&rig, "default")), (200, vec![hash(4)]));
}

#[tokio::test]
async fn an_upload_that_breaks_off_leaves_the_earlier_one_and_gives_its_room_back() {
    let (rig, _runner) = Rig::building(BuildSettings { max_uploads_mib: 1, ..Default::default() }).await;
    rig.open(json!({ "name": "app" })).await;
    let url = link(&rig, 1).await.1;
    put(&url, "whole").await;
    let start = futures_util::stream::iter([Ok::<_, std::io::Error>(vec![0; 900 * KIB])]);
    let endless = Body::wrap_stream(futures_util::StreamExt::chain(start, futures_util::stream::pending()));
    tokio::select! {
        _ = put(&url, endless) => unreachable!(),
        () = until(async || files(&rig, "default").len() == 2) => {}
    }
    until(async || files(&rig, "default").len() == 1).await;
    assert_eq!(std::fs::read(rig.dir.path().join("uploads/default").join(hash(1))).unwrap(), b"whole");
    assert_eq!(put(&link(&rig, 2).await.1, vec![0; 900 * KIB]).await.0, 200);
}
