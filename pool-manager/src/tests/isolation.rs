//! Holds every route to this: it answers a tenant exactly as it would if the other tenants did not exist.

use std::collections::BTreeSet;

use hotbed_protocol::SandboxId;
use reqwest::Method;
use serde_json::{Value, json};

use self::For::*;
use super::rig::{Rig, User, send};
use crate::http;

/// Who the request of a probe is meant for.
#[derive(Clone, Copy, PartialEq)]
enum For {
    /// Ann, and not even the operator.
    Ann,
    /// The same, and even she gets this status. `cluster.rs` makes the call work.
    Refused(u16),
    AnnOrOperator,
    Operator,
    /// It answers 501.
    Nobody,
    /// It needs no key.
    Anyone,
    /// No key opens it, but only a link that was signed. `uploads.rs` tries real ones.
    Bearer,
    /// It names nothing of a tenant's, and makes something for the caller. `cold.rs` shows that nothing is shared.
    Each,
}

/// Each request is a method, a path and a body, and is made once for every way to name Ann's snapshot. `$box`, `$snap`,
/// `$build`, `$key`, `$call`, `$access` and `$hook` are Ann's, `$own` is the caller's own sandbox, and `$node` has stopped.
const PROBES: &[(&str, For, &str)] = &[
    ("get /health", Anyone, "GET /health"),
    ("get /openapi.json", Anyone, "GET /openapi.json"),
    ("get /pools", Ann, "GET /pools"),
    ("get /events", Ann, "GET /events"),
    ("get /events", Ann, "GET /events?sandboxID=$box"),
    ("get /webhooks", Ann, "GET /webhooks"),
    ("post /webhooks", Each, r#"POST /webhooks {"url":"http://localhost:1/","events":["sandbox.moved"]}"#),
    ("delete /webhooks/{id}", Ann, "DELETE /webhooks/$hook"),
    ("post /webhooks/{id}/retry", Ann, "POST /webhooks/$hook/retry"),
    ("post /sandboxes", Ann, r#"POST /sandboxes {"templateID":"$snap"}"#),
    ("post /v2/sandboxes", Ann, r#"POST /v2/sandboxes {"templateID":"$snap"}"#),
    ("get /sandboxes", Ann, "GET /sandboxes"),
    ("get /v2/sandboxes", Ann, "GET /v2/sandboxes"),
    ("get /v2/sandboxes", Ann, "GET /v2/sandboxes?metadata=of%3Dann"),
    ("get /sandboxes/{id}", Ann, "GET /sandboxes/$box"),
    ("get /sandboxes/{id}", Ann, "GET /sandboxes/$box?durability=local"),
    ("delete /sandboxes/{id}", Ann, "DELETE /sandboxes/$box"),
    ("post /sandboxes/{id}/connect", Ann, "POST /sandboxes/$box/connect"),
    ("post /v2/sandboxes/{id}/connect", Ann, r#"POST /v2/sandboxes/$box/connect {"cpuCount":2}"#),
    ("post /sandboxes/{id}/timeout", Ann, r#"POST /sandboxes/$box/timeout {"timeout":1}"#),
    ("post /sandboxes/{id}/refreshes", Ann, r#"POST /sandboxes/$box/refreshes {"duration":9000}"#),
    ("put /sandboxes/{id}/network", Ann, r#"PUT /sandboxes/$box/network {"denyOut":["192.0.2.1"]}"#),
    ("post /sandboxes/{id}/pause", Ann, "POST /sandboxes/$box/pause"),
    ("post /sandboxes/{id}/resume", Ann, "POST /sandboxes/$paused/resume"),
    (
        "put /sandboxes/{id}/paused-retention",
        Ann,
        r#"PUT /sandboxes/$paused/paused-retention {"pausedRetentionSeconds":3600}"#,
    ),
    ("post /sandboxes/{id}/fork", Ann, "POST /sandboxes/$box/fork"),
    ("post /sandboxes/{id}/snapshots", Ann, "POST /sandboxes/$box/snapshots"),
    ("post /sandboxes/{id}/rollback", Ann, r#"POST /sandboxes/$box/rollback {"snapshotID":"$snap"}"#),
    ("post /sandboxes/{id}/rollback", Ann, r#"POST /sandboxes/$own/rollback {"snapshotID":"$snap"}"#),
    ("get /sandboxes/{id}/checkpoints", Ann, "GET /sandboxes/$box/checkpoints"),
    ("put /sandboxes/{id}/checkpoints", Ann, r#"PUT /sandboxes/$paused/checkpoints {"intervalSeconds":60}"#),
    ("post /sandboxes/{id}/recover", Refused(409), "POST /sandboxes/$box/recover"),
    ("get /snapshots", Ann, "GET /snapshots"),
    ("get /snapshots", Ann, "GET /snapshots?name=$snap&sandboxID=$box"),
    ("delete /templates/{id}", Ann, "DELETE /templates/$snap"),
    ("get /sandboxes/metrics", Ann, "GET /sandboxes/metrics?sandbox_ids=$box"),
    ("get /sandboxes/{id}/metrics", Ann, "GET /sandboxes/$box/metrics"),
    ("get /sandboxes/{id}/logs", Ann, "GET /sandboxes/$box/logs"),
    ("get /v2/sandboxes/{id}/logs", Ann, "GET /v2/sandboxes/$box/logs"),
    ("get /templates", Ann, "GET /templates"),
    ("get /v2/templates", Ann, "GET /v2/templates"),
    ("get /templates/aliases/{name}", Ann, "GET /templates/aliases/$snap"),
    ("get /templates/{id}", Ann, "GET /templates/$snap"),
    ("get /templates/{id}", Ann, "GET /templates/base"),
    ("get /v2/templates/{id}", Ann, "GET /v2/templates/$snap"),
    ("get /templates/{id}/tags", Ann, "GET /templates/$snap/tags"),
    ("get /templates/{id}/builds", Ann, "GET /templates/$snap/builds"),
    ("get /templates/{id}/pool", Ann, "GET /templates/$snap/pool"),
    ("put /templates/{id}/pool", Ann, r#"PUT /templates/$snap/pool {"size":1}"#),
    ("put /templates/{id}/pool", Operator, r#"PUT /templates/base/pool {"size":1}"#),
    ("put /templates/{id}/pool/reservation", Ann, r#"PUT /templates/$snap/pool/reservation {"count":1}"#),
    ("get /templates/{id}/node-labels", Ann, "GET /templates/$snap/node-labels"),
    ("put /templates/{id}/node-labels", Ann, r#"PUT /templates/$snap/node-labels {"labels":{"a":"b"}}"#),
    ("patch /templates/{id}", Ann, r#"PATCH /templates/$snap {"public":true}"#),
    ("patch /v2/templates/{id}", Ann, r#"PATCH /v2/templates/$snap {"public":true}"#),
    ("post /templates/tags", Ann, r#"POST /templates/tags {"target":"$snap","tags":["v1"]}"#),
    ("delete /templates/tags", Ann, r#"DELETE /templates/tags {"name":"$snap","tags":["next"]}"#),
    ("post /v3/templates", Ann, r#"POST /v3/templates {"name":"ann/secret"}"#),
    ("get /templates/{id}/files/{hash}", Ann, "GET /templates/$snap/files/$hash"),
    ("put /uploads/{tenant}/{hash}", Bearer, "PUT /uploads/ann/$hash?expires=99999999999&signature=$hash"),
    (
        "post /v2/templates/{id}/builds/{build}",
        Ann,
        r#"POST /v2/templates/$snap/builds/$build {"fromTemplate":"base"}"#,
    ),
    ("get /templates/{id}/builds/{build}/status", Ann, "GET /templates/$snap/builds/$build/status"),
    ("get /templates/{id}/builds/{build}/logs", Ann, "GET /templates/$snap/builds/$build/logs"),
    ("delete /templates/{id}/builds/{build}", Ann, "DELETE /templates/$snap/builds/$build"),
    ("post /sandboxes-cold", Each, r#"POST /sandboxes-cold {"image":"a"}"#),
    ("get /functions", Ann, "GET /functions"),
    ("get /functions/{name}", Ann, "GET /functions/fun"),
    ("patch /functions/{name}", Ann, r#"PATCH /functions/fun {"public":true}"#),
    ("delete /functions/{name}", Ann, "DELETE /functions/fun"),
    ("get /functions/{name}/files/{hash}", Each, "GET /functions/fun/files/$hash"),
    ("post /functions/{name}/versions", Ann, r#"POST /functions/fun/versions {"fromVersion":1}"#),
    ("post /functions/{name}/versions", Ann, r#"POST /functions/new/versions {"fromTemplate":"$snap"}"#),
    ("get /functions/{name}/versions", Ann, "GET /functions/fun/versions"),
    ("get /functions/{name}/versions/{version}", Ann, "GET /functions/fun/versions/1"),
    ("get /functions/{name}/versions/{version}/status", Ann, "GET /functions/fun/versions/1/status"),
    ("delete /functions/{name}/versions/{version}", Ann, "DELETE /functions/fun/versions/1"),
    ("put /functions/{name}/traffic", Ann, r#"PUT /functions/fun/traffic {"1":100}"#),
    ("post /functions/{name}/rollback", Ann, "POST /functions/fun/rollback"),
    ("get /functions/{name}/logs", Ann, "GET /functions/fun/logs"),
    ("get /functions/{name}/metrics", Ann, "GET /functions/fun/metrics"),
    ("get /functions/{name}/pool", Ann, "GET /functions/fun/pool"),
    ("put /functions/{name}/pool/reservation", Ann, r#"PUT /functions/fun/pool/reservation {"count":1}"#),
    ("post /functions/{name}/invocations", Ann, "POST /functions/fun/invocations"),
    ("get /functions/{name}/invocations", Ann, "GET /functions/fun/invocations"),
    ("get /functions/{name}/invocations/{id}", Ann, "GET /functions/fun/invocations/$call"),
    ("get /functions/{name}/invocations/{id}/result", Ann, "GET /functions/fun/invocations/$call/result"),
    ("post /functions/{name}/invocations/{id}/retry", Ann, "POST /functions/fun/invocations/$call/retry"),
    ("delete /functions/{name}/invocations/{id}", Ann, "DELETE /functions/fun/invocations/$call"),
    ("get /access-keys", Ann, "GET /access-keys"),
    ("post /access-keys", Each, "POST /access-keys"),
    ("delete /access-keys/{id}", Ann, "DELETE /access-keys/$access"),
    ("get /tenant", Ann, "GET /tenant"),
    ("get /tenants", Operator, "GET /tenants"),
    ("post /tenants", Operator, r#"POST /tenants {"name":"carol"}"#),
    ("get /tenants/{name}", AnnOrOperator, "GET /tenants/ann"),
    ("patch /tenants/{name}", Operator, r#"PATCH /tenants/ann {"quotas":{"sandboxes":99}}"#),
    ("delete /tenants/{name}", Operator, "DELETE /tenants/ann?force=true"),
    ("get /keys", AnnOrOperator, "GET /keys"),
    ("get /keys", AnnOrOperator, "GET /keys?tenant=ann"),
    ("post /keys", AnnOrOperator, r#"POST /keys {"tenant":"ann"}"#),
    ("post /keys", Operator, r#"POST /keys {"tenant":"default"}"#),
    ("delete /keys/{id}", AnnOrOperator, "DELETE /keys/$key"),
    ("get /nodes", Operator, "GET /nodes"),
    ("get /nodes/{id}", Operator, "GET /nodes/$node"),
    ("post /nodes/{id}/cordon", Operator, "POST /nodes/$node/cordon"),
    ("post /nodes/{id}/drain", Operator, "POST /nodes/$node/drain"),
    ("post /nodes/{id}/uncordon", Operator, "POST /nodes/$node/uncordon"),
    ("delete /nodes/{id}", Operator, "DELETE /nodes/$node"),
    ("post /templates", Nobody, "POST /templates"),
    ("post /v2/templates", Nobody, "POST /v2/templates"),
    ("post /templates/{id}", Nobody, "POST /templates/secret"),
    ("post /templates/{id}/builds/{build}", Nobody, "POST /templates/secret/builds/0"),
    ("any /volumes", Nobody, "GET /volumes"),
    ("any /volumes/{id}", Nobody, "GET /volumes/0"),
    ("any /volumecontent/{*rest}", Nobody, "GET /volumecontent/0"),
    ("any /secrets", Nobody, "GET /secrets"),
    ("any /secrets/{id}", Nobody, "GET /secrets/0"),
];

#[tokio::test]
async fn every_route_has_a_probe() {
    let routes = http::routes::all().into_iter().map(|route| format!("{} {}", route.method, route.path));
    assert_eq!(BTreeSet::from_iter(routes), BTreeSet::from_iter(PROBES.iter().map(|probe| probe.0.to_owned())));

    // A route can also be put straight on the router, which shows its paths only in this way.
    let router = format!("{:?}", http::router(Rig::new().await.manager.clone()));
    let is_fallback = |path: &str| path == "/" || path.starts_with("/{*");
    let public = |path: &&str| path.starts_with('/') && !path.starts_with("/internal/") && !is_fallback(path);
    let probed = PROBES.iter().map(|probe| probe.0.split_once(' ').unwrap().1);
    assert_eq!(BTreeSet::from_iter(router.split('"').filter(public)), BTreeSet::from_iter(probed));
}

#[tokio::test]
async fn no_route_lets_a_tenant_see_or_touch_anothers_things() {
    let rig = Rig::new().await;
    let stopped = rig.runner().await;
    rig.manager.roster.silence(&stopped.id);
    rig.manager.fleet.silence(&stopped.id);
    let runner = rig.runner().await;
    let bob = rig.tenant("bob", json!({})).await;
    let others = [(&bob, bob.create().await), (&*rig, rig.create().await)];
    for &(route, meant_for, request) in PROBES {
        let request = &request.replace("$node", stopped.id.as_str());
        assert!(fits(route, request), "{request} is not a request to {route}");
        for spelling in 0..if request.contains("$snap") { 3 } else { 1 } {
            // A runner that has been silent for long gets no build and no invocation.
            rig.hear(&runner.report()).await;
            let ann = World::new(&rig, spelling).await;
            let (owner, operator) = ((&ann.user, ann.running.clone()), others[1].clone());
            let (allowed, barred) = match meant_for {
                Ann | Refused(_) | Nobody | Anyone | Bearer => (&owner, others.to_vec()),
                Each => (&owner, Vec::new()),
                AnnOrOperator => (&owner, others[..1].to_vec()),
                Operator => (&operator, others[..1].to_vec()),
            };
            let answers = async || {
                let mut answers = Vec::new();
                for (user, own) in &barred {
                    answers.push(ann.ask(user, own, request).await);
                }
                answers
            };

            let (before, calls) = (ann.view().await, runner.calls());
            let with_ann = answers().await;
            if meant_for == Operator {
                assert_eq!(ann.ask(&ann.user, &ann.running, request).await.0, 403, "{request}");
            }
            let keyless = ann.ask(&rig.with_key("e2b_0"), &ann.running, request).await.0;
            assert_eq!(keyless, if meant_for == Anyone { 200 } else { 401 }, "{request}");
            assert_eq!(runner.calls(), calls, "{request} reached the runner");
            assert_eq!(ann.view().await, before, "{request}");

            let answer = ann.ask(allowed.0, &allowed.1, request).await;
            match meant_for {
                Refused(status) => assert!(answer.0 == status && !with_ann.contains(&answer), "{request}: {answer:?}"),
                Nobody => assert_eq!(answer.0, 501, "{request}"),
                Anyone => assert_eq!(answer.0, 200, "{request}"),
                Bearer => assert_eq!(answer.0, 401, "{request}"),
                _ => {
                    let listed =
                        http::routes::all().into_iter().find(|it| format!("{} {}", it.method, it.path) == route);
                    let is_success = listed.unwrap().statuses.contains(&answer.0);
                    assert!(is_success && !with_ann.contains(&answer), "{request}: {answer:?}");
                }
            }

            rig.call(Method::DELETE, "/tenants/ann?force=true", json!({})).await;
            assert_eq!(rig.get("/tenants/ann").await.0, 404);
            assert_eq!(with_ann, answers().await, "{request}");
        }
    }
}

#[tokio::test]
async fn names_idempotency_keys_cursors_and_pool_settings_are_each_tenants_own() {
    let pool_sizes = [("task".into(), 5), ("bob/task".into(), 2)].into();
    let rig = Rig::open(tempfile::tempdir().unwrap(), crate::Settings { pool_sizes, ..Default::default() }).await;
    rig.runner().await;
    let (ann, bob) = (rig.tenant("ann", json!({})).await, rig.tenant("bob", json!({})).await);
    let mut made = BTreeSet::new();
    for (user, name, pool) in [(&bob, "bob", 2), (&*rig, "default", 5), (&ann, "ann", 0)] {
        let (_, sandbox) = send(user.creating().header("idempotency-key", "same")).await;
        let id = sandbox["sandboxID"].as_str().unwrap().to_owned();
        let (_, snapshot) = user.post(&format!("/sandboxes/{id}/snapshots"), json!({ "name": "task" })).await;
        assert_eq!(snapshot["snapshotID"], format!("{name}/task:default"));
        assert_eq!(user.get("/snapshots?name=task").await.1, json!([snapshot]));
        assert_eq!(user.get("/templates/task/pool").await.1["size"], pool);
        assert!(made.insert(id));
    }

    let path = format!("/sandboxes/{}/snapshots", ann.create().await);
    assert_eq!(ann.post(&path, json!({ "name": "bob/task" })).await.0, 400);
    let bobs_id = bob.get("/templates/task").await.1["templateID"].as_str().unwrap().to_owned();
    let (_, namesake) = ann.post(&path, json!({ "name": bobs_id })).await;
    assert_eq!(ann.get(&format!("/templates/{bobs_id}/tags")).await.1[0]["buildID"], namesake["buildID"]);
    ann.post(&path, json!({ "name": "secret" })).await;
    for (user, hinted) in [(&ann, true), (&bob, false)] {
        assert_eq!(user.get("/templates/secrte").await.1.to_string().contains("secret"), hinted);
    }

    let first_page = ann.request(Method::GET, "/v2/sandboxes?limit=1").send().await.unwrap();
    let next = format!("/v2/sandboxes?nextToken={}", first_page.headers()["x-next-token"].to_str().unwrap());
    assert_eq!(bob.get(&next).await, bob.get("/v2/sandboxes").await);
    assert_ne!(bob.get(&next).await, ann.get(&next).await);
}

#[tokio::test]
async fn a_tenant_does_not_wait_for_a_change_to_anothers_sandbox() {
    let rig = Rig::new().await;
    rig.runner().await;
    let (id, bob) = (rig.create().await, rig.tenant("bob", json!({})).await);
    let _hanging = rig.manager.changing.lock(&id).await;
    let path = format!("/sandboxes/{id}/pause");
    let answer = tokio::time::timeout(std::time::Duration::from_secs(60), bob.post(&path, json!({}))).await;
    assert_eq!(answer.unwrap().0, 404);
}

/// Ann, and what she has.
struct World {
    user: User,
    running: SandboxId,
    paused: SandboxId,
    snapshot: String,
    build_id: String,
    key_id: String,
    invocation_id: String,
    access_key_id: String,
    webhook_id: String,
}

impl World {
    async fn new(rig: &Rig, spelling: usize) -> Self {
        let user = rig.tenant("ann", json!({})).await;
        let (running, paused) = (user.create_with(json!({ "metadata": { "of": "ann" } })).await, user.create().await);
        assert_eq!(user.post(&format!("/sandboxes/{paused}/pause"), json!({})).await.0, 204);
        assert_eq!(user.post(&format!("/sandboxes/{running}/snapshots"), json!({ "name": "secret" })).await.0, 201);
        let template_id = user.get("/templates/secret").await.1["templateID"].as_str().unwrap().to_owned();
        let snapshot = ["secret", "ann/secret", &template_id][spelling].to_owned();
        let key_id = user.get("/keys").await.1[0]["keyID"].as_str().unwrap().to_owned();
        let build_id = user.open(json!({ "name": "secret:next" })).await.id;
        for _ in 0..2 {
            assert_eq!(user.deploy("fun", json!({})).await["status"], "ready");
        }
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let invocation_id = text(&user.concluded(&user.defer("fun", 400).await).await["invocationID"]);
        let access_key_id = text(&user.post("/access-keys", json!({})).await.1["accessKeyID"]);
        let webhook = json!({ "url": "http://localhost:1/", "events": ["sandbox.moved"] });
        let webhook_id = text(&user.post("/webhooks", webhook).await.1["webhookID"]);
        Self { user, running, paused, snapshot, build_id, key_id, invocation_id, access_key_id, webhook_id }
    }

    async fn ask(&self, caller: &User, own: &SandboxId, request: &str) -> (u16, Value) {
        let request =
            request.replace("$key", &self.key_id).replace("$build", &self.build_id).replace("$hash", &"0".repeat(64));
        let request = request
            .replace("$call", &self.invocation_id)
            .replace("$access", &self.access_key_id)
            .replace("$hook", &self.webhook_id);
        let ids = [("$box", self.running.as_str()), ("$paused", self.paused.as_str()), ("$own", own.as_str())];
        let request = ids.iter().fold(request, |text, (name, id)| text.replace(name, id));
        let mut words = request.split(' ');
        let (method, path, body) = (words.next().unwrap(), words.next().unwrap(), words.next().unwrap_or_default());
        let path = path.replace("$snap", &self.snapshot.replace('/', "%2F"));
        send(caller.request(method.parse().unwrap(), &path).body(body.replace("$snap", &self.snapshot))).await
    }

    async fn view(&self) -> Vec<Value> {
        let mut view = Vec::new();
        for path in [
            "/v2/sandboxes",
            "/snapshots",
            "/templates/secret",
            "/templates/secret/pool",
            "/templates/base/pool",
            "/tenant",
            "/keys",
            "/functions",
            "/functions/fun/versions",
            "/functions/fun/invocations",
            "/access-keys",
            "/webhooks",
        ] {
            let (status, body) = self.user.get(path).await;
            assert_eq!(status, 200, "{path}: {body}");
            view.push(body);
        }
        view
    }
}

fn fits(route: &str, request: &str) -> bool {
    let (method, pattern) = route.split_once(' ').unwrap();
    let mut words = request.split([' ', '?']);
    let (asked, path) = (words.next().unwrap(), words.next().unwrap());
    (method == "any" || method.eq_ignore_ascii_case(asked))
        && (pattern.contains("{*") || pattern.split('/').count() == path.split('/').count())
        && pattern.split('/').zip(path.split('/')).all(|(part, given)| part == given || part.starts_with('{'))
}
