//! Lifecycle events, as a list, as a stream and at webhooks.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, header::LOCATION},
};
use hotbed_protocol::{
    ErrorKind,
    node::{EndReason, Ended, Report},
};
use parking_lot::Mutex;
use reqwest::{Method, Response};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::rig::{Rig, User, refused, send, until};
use crate::{Settings, catalog};

async fn events(user: &User, query: &str) -> Vec<Value> {
    let (status, body) = user.get(&format!("/events?{query}")).await;
    assert_eq!(status, 200, "{body}");
    body.as_array().unwrap().clone()
}

fn words(events: &[Value]) -> String {
    let word = |event: &Value| {
        let reason = event["data"]["reason"].as_str().map(|reason| format!("({reason})"));
        event["type"].as_str().unwrap().replace("sandbox.", "") + &reason.unwrap_or_default()
    };
    Vec::from_iter(events.iter().map(word)).join(" ")
}

#[tokio::test]
async fn each_change_has_one_event_in_order_and_ids_go_on_rising_after_a_restart() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    *runner.commits.lock() = true;
    let id = rig.create_with(json!({ "metadata": { "run": "7" }, "envVars": { "TOKEN": "hush" } })).await;
    let token = rig.get(&format!("/sandboxes/{id}")).await.1["envdAccessToken"].as_str().unwrap().to_owned();
    let post = async |verb: &str, body| rig.post(&format!("/sandboxes/{id}/{verb}"), body).await.1;
    let child = post("fork", json!({})).await[0]["sandbox"]["sandboxID"].as_str().unwrap().parse().unwrap();
    post("timeout", json!({ "timeout": 500 })).await;
    post("snapshots", json!({})).await;
    post("pause", json!({ "durability": "committed" })).await;
    rig.hear(&runner.report()).await;
    post("resume", json!({})).await;
    for _ in 0..2 {
        rig.delete(&format!("/sandboxes/{id}")).await;
    }
    let ended = vec![Ended { id: child, epoch: 1, reason: EndReason::Lost("its VMM ended".into()) }];
    rig.hear(&Report { ended, sandboxes: Vec::new(), ..runner.report() }).await;

    let all = events(&rig, "").await;
    let own = "created snapshotted paused(requested) committed resumed ended(killed)";
    assert_eq!(words(&events(&rig, &format!("sandboxID={id}")).await), own);
    assert_eq!(words(&all), format!("created {own} ended(lost)"));
    assert_eq!((&all[1]["data"]["parentSandboxID"], &all[7]["data"]["message"]), (&json!(id), &json!("its VMM ended")));
    assert!(all.iter().all(|event| event["data"]["metadata"] == json!({ "run": "7" })));
    assert!(!json!(all).to_string().contains("hush") && !json!(all).to_string().contains(&token));
    assert_eq!(events(&rig, &format!("after={}&limit=2", all[2]["id"])).await, all[3..5]);
    assert_eq!(events(&rig, "order=desc&limit=1").await, all[7..]);
    let snapshot = json!({ "templateID": all[2]["data"]["snapshotID"] });
    rig.hear(&runner.report()).await;
    assert_eq!(rig.post("/v2/sandboxes", snapshot).await.0, 201);

    let last = events(&rig, "order=desc").await[0]["id"].clone();
    rig.manager.catalog.prune_events(catalog::now() + jiff::SignedDuration::from_secs(1)).await.unwrap();
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    assert_eq!(words(&events(&rig, "").await), "");
    rig.hear(&runner.report()).await;
    rig.build("task").await;
    let cancelled = rig.open(json!({ "name": "other" })).await;
    rig.delete(&cancelled.path).await;
    assert_eq!(words(&events(&rig, &format!("after={last}")).await), "build.ready build.failed");
}

#[tokio::test]
async fn a_create_has_no_event_until_its_runner_has_answered_and_none_if_that_refuses() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let gate = runner.gate.write().await;
    let creating = tokio::spawn(send(rig.creating()));
    until(async || !rig.manager.catalog.placements_on(&runner.id).await.unwrap().is_empty()).await;
    assert_eq!(words(&events(&rig, "").await), "");
    drop(gate);
    assert_eq!(creating.await.unwrap().0, 201);
    *runner.refusal.lock() = Some(ErrorKind::Full);
    assert_eq!(send(rig.creating()).await.0, 429);
    assert_eq!(words(&events(&rig, "").await), "created");
}

struct Stream(Response, String);

impl Stream {
    async fn open(user: &User, last_id: Option<&Value>) -> Self {
        let request = user.request(Method::GET, "/events").header("accept", "text/event-stream");
        let request = last_id.into_iter().fold(request, |request, id| request.header("last-event-id", id.to_string()));
        Self(request.send().await.unwrap(), String::new())
    }

    async fn next(&mut self) -> Option<Value> {
        loop {
            let Some((line, rest)) = self.1.split_once('\n') else {
                self.1 += str::from_utf8(&self.0.chunk().await.unwrap()?).unwrap();
                continue;
            };
            let event = line.strip_prefix("data: ").map(|data| serde_json::from_str(data).unwrap());
            self.1 = rest.into();
            if event.is_some() {
                return event;
            }
        }
    }
}

#[tokio::test]
async fn a_stream_has_its_tenants_events_goes_on_where_it_ended_and_ends_with_its_key() {
    let rig = Rig::new().await;
    rig.runner().await;
    let ann = rig.tenant("ann", json!({})).await;
    ann.create().await;
    let mut stream = Stream::open(&ann, None).await;
    let (_, first, second) = (rig.create().await, ann.create().await, ann.create().await);
    let seen = stream.next().await.unwrap();
    assert_eq!(seen["data"]["sandboxID"], json!(first));
    assert_eq!(Stream::open(&ann, Some(&seen["id"])).await.next().await.unwrap()["data"]["sandboxID"], json!(second));
    assert_eq!(stream.next().await.unwrap()["data"]["sandboxID"], json!(second));

    let key_id = ann.get("/keys").await.1[0]["keyID"].as_str().unwrap().to_owned();
    let other = rig.with_key(ann.post("/keys", json!({})).await.1["key"].as_str().unwrap());
    assert_eq!(rig.delete(&format!("/keys/{key_id}")).await, 204);
    other.create().await;
    assert_eq!(stream.next().await, None);

    let mut open = Vec::new();
    for _ in 0..65 {
        open.push(Stream::open(&rig, None).await);
    }
    assert_eq!([&open[63], &open[64]].map(|stream| stream.0.status().as_u16()), [200, 429]);
}

/// It answers with its status, and keeps what it was sent.
#[derive(Default)]
struct Receiver(Mutex<(StatusCode, Vec<(HeaderMap, Value)>)>);

impl Receiver {
    async fn start(status: StatusCode) -> (Arc<Self>, u16) {
        let (receiver, listener) = (Arc::new(Self::default()), TcpListener::bind("127.0.0.1:0").await.unwrap());
        receiver.0.lock().0 = status;
        let take = async |State(it): State<Arc<Self>>, headers: HeaderMap, body: String| {
            let mut state = it.0.lock();
            state.1.push((headers, serde_json::from_str(&body).unwrap()));
            (state.0, [(LOCATION, "/elsewhere")])
        };
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(axum::serve(listener, Router::new().fallback(take).with_state(receiver.clone())).into_future());
        (receiver, port)
    }

    fn taken(&self) -> Vec<Value> {
        self.0.lock().1.iter().map(|(_, event)| event.clone()).collect()
    }
}

async fn webhook(user: &User) -> Value {
    user.get("/webhooks").await.1[0].clone()
}

#[tokio::test]
async fn a_webhook_gets_its_events_again_until_it_takes_them_also_after_a_restart() {
    let rig = Rig::new().await;
    rig.runner().await;
    let (receiver, port) = Receiver::start(StatusCode::TEMPORARY_REDIRECT).await;
    rig.delete(&format!("/sandboxes/{}", rig.create().await)).await;
    let (_, made) =
        rig.post("/webhooks", json!({ "url": format!("http://127.0.0.1:{port}/"), "events": ["sandbox.ended"] })).await;
    let bob = rig.tenant("bob", json!({})).await;
    for user in [&bob, &*rig] {
        user.delete(&format!("/sandboxes/{}", user.create().await)).await;
    }
    let event = events(&rig, "order=desc").await[0].clone();
    until(async || receiver.taken().len() >= 2 && webhook(&rig).await["error"] == "it answered 307").await;
    assert_eq!((&webhook(&rig).await["pending"], webhook(&rig).await.get("secret")), (&json!(1), None));

    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    receiver.0.lock().0 = StatusCode::NO_CONTENT;
    rig.post(&format!("/webhooks/{}/retry", made["webhookID"].as_str().unwrap()), json!({})).await;
    until(async || webhook(&rig).await["pending"] == 0).await;
    assert_eq!(webhook(&rig).await["failed"], 0);
    assert!(receiver.taken().iter().all(|taken| *taken == event));
    assert!(receiver.0.lock().1.iter().all(|(headers, _)| headers["webhook-id"] == event["id"].to_string()));
}

#[tokio::test]
async fn an_event_is_given_up_after_its_last_attempt_and_can_be_sent_again() {
    let rig = Rig::new().await;
    rig.runner().await;
    let (receiver, port) = Receiver::start(StatusCode::INTERNAL_SERVER_ERROR).await;
    let (_, made) = rig.post("/webhooks", json!({ "url": format!("http://127.0.0.1:{port}/") })).await;
    rig.create().await;
    let (id, event) = (made["webhookID"].as_str().unwrap(), events(&rig, "").await[0]["id"].as_u64().unwrap());
    let failure = || catalog::Attempted { event, failure: Some(("earlier".into(), Some(catalog::now()))) };
    until(async || webhook(&rig).await["error"].is_string()).await;
    rig.manager.catalog.conclude_deliveries(id, &Vec::from_iter((0..10).map(|_| failure()))).await.unwrap();
    until(async || {
        if webhook(&rig).await["failed"] == 0 {
            rig.manager.catalog.conclude_deliveries(id, &[failure()]).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
        }
        webhook(&rig).await["failed"] == 1
    })
    .await;
    receiver.0.lock().0 = StatusCode::OK;
    assert_eq!(rig.post(&format!("/webhooks/{id}/retry"), json!({})).await.1["failed"], 0);
    until(async || webhook(&rig).await["error"].is_null()).await;
}

#[tokio::test]
async fn a_tenants_webhook_reaches_no_private_address_unless_the_operator_allows_that() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let ((receiver, port), ann) = (Receiver::start(StatusCode::OK).await, rig.tenant("ann", json!({})).await);
    for (url, words) in [
        (format!("http://127.0.0.1:{port}/"), "unless pool_manager.private_webhooks"),
        ("file:///etc/passwd".into(), "must be a URL"),
        ("http://user:word@localhost:1/".into(), "must not hold a user"),
        (format!("http://localhost:1/{}", "a".repeat(2048)), "the limit is 2048"),
    ] {
        refused(ann.post("/webhooks", json!({ "url": url })).await, 400, words);
    }
    let by_name = json!({ "url": format!("http://localhost:{port}/") });
    let id = ann.post("/webhooks", by_name.clone()).await.1["webhookID"].as_str().unwrap().to_owned();
    ann.create().await;
    until(async || webhook(&ann).await["error"].as_str().is_some_and(|it| it.contains("private address"))).await;
    assert!(receiver.taken().is_empty());

    let rig = Rig::open(rig.stop().await, Settings { private_webhooks: true, ..Settings::default() }).await;
    rig.hear(&runner.report()).await;
    let ann = rig.with_key(&ann.key);
    ann.post(&format!("/webhooks/{id}/retry"), json!({})).await;
    until(async || words(&receiver.taken()).starts_with("created")).await;
    for _ in 1..16 {
        assert_eq!(ann.post("/webhooks", by_name.clone()).await.0, 201);
    }
    refused(ann.post("/webhooks", by_name).await, 409, "16 webhooks");
}
