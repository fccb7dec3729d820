//! Network settings, from the API to the runner and the edge.

use futures_util::future::join_all;
use hotbed_protocol::{ErrorKind, SandboxId, node::egress_digest};
use reqwest::Method;
use serde_json::{Value, json};

use super::rig::{Rig, Runner, send, until};
use crate::Settings;

/// What the runner enforces.
fn rules(runner: &Runner, id: &SandboxId) -> Value {
    json!(runner.rules.lock()[id])
}

async fn deny(rig: &Rig, id: &SandboxId, range: String) -> u16 {
    rig.call(Method::PUT, &format!("/sandboxes/{id}/network"), json!({ "denyOut": [range] })).await.0
}

async fn denied(rig: &Rig, id: &SandboxId) -> Value {
    rig.get(&format!("/sandboxes/{id}")).await.1["network"]["denyOut"].clone()
}

#[tokio::test]
async fn settings_reach_the_runner_and_the_edge_last_through_a_restart_and_pass_to_forks() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let network = json!({
        "allowOut": ["*.Example.test", "192.0.2.9/24"], "denyOut": ["198.51.100.1"], "dnsServers": ["192.0.2.53"],
        "allowPublicTraffic": false, "exposeLocalhostPorts": false, "maskRequestHost": "a:${PORT}", "httpsPorts": [443],
    });
    let body = json!({ "templateID": "base", "allow_internet_access": false, "network": network });
    assert_eq!(rig.post("/sandboxes", body.clone()).await.0, 400);
    let (_, made) = rig.post("/v2/sandboxes", body).await;
    let (id, token) = (made["sandboxID"].as_str().unwrap().parse().unwrap(), &made["trafficAccessToken"]);
    let enforced = json!({
        "allow": ["*.example.test", "192.0.2.0/24"], "deny": ["198.51.100.1/32", "0.0.0.0/0"],
        "dns_servers": ["192.0.2.53:53"],
    });
    assert_eq!(rules(&runner, &id), enforced);
    rig.post(&format!("/sandboxes/{id}/pause"), json!({})).await;
    assert_eq!(deny(&rig, &id, "192.0.2.1".into()).await, 409);

    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    rig.hear(&runner.report()).await;
    assert_eq!(&rig.post(&format!("/sandboxes/{id}/connect"), json!({})).await.1["trafficAccessToken"], token);
    let child = rig.post(&format!("/sandboxes/{id}/fork"), json!({})).await.1[0]["sandbox"].clone();
    assert_ne!(&child["trafficAccessToken"], token);
    for sandbox in [&made, &child] {
        let (id, token) = (sandbox["sandboxID"].as_str().unwrap(), sandbox["trafficAccessToken"].as_str().unwrap());
        let (_, detail) = rig.get(&format!("/sandboxes/{id}")).await;
        assert_eq!((&detail["network"], &detail["allowInternetAccess"]), (&network, &json!(false)));
        let (_, route) = send(rig.internal(Method::GET, &format!("/internal/v1/routes/{id}"))).await;
        let ingress =
            json!({ "traffic_token": token, "mask_host": "a:${PORT}", "https_ports": [443], "hide_localhost": true });
        assert_eq!(route["ingress"], ingress);
        assert!(!rig.get("/v2/sandboxes").await.1.to_string().contains(token));
    }

    assert_eq!(rig.call(Method::PUT, &format!("/sandboxes/{id}/network"), json!({})).await.0, 204);
    assert_eq!(rules(&runner, &id), json!({ "allow": [], "deny": [], "dns_servers": [] }));
    let (_, detail) = rig.get(&format!("/sandboxes/{id}")).await;
    assert_eq!((detail["network"].get("allowOut"), detail.get("allowInternetAccess")), (None, None));
    assert_eq!((&detail["network"]["httpsPorts"], &detail["trafficAccessToken"]), (&json!([443]), token));
}

#[tokio::test]
async fn racing_changes_leave_the_same_rules_on_both_sides() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create().await;
    for round in 0..10 {
        assert_eq!(join_all((0..8).map(|n| deny(&rig, &id, format!("10.{round}.{n}.0/24")))).await, [204; 8]);
        assert_eq!(rules(&runner, &id)["deny"], denied(&rig, &id).await);
    }
    let placed = rig.manager.catalog.placements_on(&runner.id).await.unwrap();
    assert_eq!(placed[0].egress_digest, egress_digest(&runner.rules.lock()[&id]));
}

#[tokio::test]
async fn a_change_whose_answer_was_lost_is_undone_at_the_next_report() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create_with(json!({ "network": { "denyOut": ["0.0.0.0/0"] } })).await;
    *runner.refusal.lock() = Some(ErrorKind::Unavailable);
    assert_eq!(deny(&rig, &id, "192.0.2.0/24".into()).await, 503);
    *runner.refusal.lock() = None;
    assert_eq!(
        (&rules(&runner, &id)["deny"], denied(&rig, &id).await),
        (&json!(["192.0.2.0/24"]), json!(["0.0.0.0/0"]))
    );
    rig.hear(&runner.report()).await;
    until(async || rules(&runner, &id)["deny"] == json!(["0.0.0.0/0"])).await;
}

#[tokio::test]
async fn a_child_has_the_rules_that_it_shows_though_its_parents_changed_during_the_fork() {
    let rig = Rig::new().await;
    let runner = rig.runner().await;
    let id = rig.create_with(json!({ "network": { "denyOut": ["0.0.0.0/0"] } })).await;
    let gate = runner.gate.write().await;
    let forking = tokio::spawn(send(rig.request(Method::POST, &format!("/sandboxes/{id}/fork"))));
    until(async || runner.running() == 2).await;
    assert_eq!(deny(&rig, &id, "192.0.2.0/24".into()).await, 204);
    drop(gate);
    let child = forking.await.unwrap().1[0]["sandbox"]["sandboxID"].as_str().unwrap().parse().unwrap();
    assert_eq!(rules(&runner, &child)["deny"], denied(&rig, &child).await);
}
