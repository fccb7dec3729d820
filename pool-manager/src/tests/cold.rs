//! Creates that need a snapshot built: from an image, or in another size.

use futures_util::future::join_all;
use hotbed_protocol::ErrorKind;
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde_json::{Value, json};

use super::rig::{Rig, User, refused, send, until};
use crate::{BuildSettings, Settings};

async fn cold(user: &User, image: &str) -> (u16, Value) {
    user.post("/sandboxes-cold", json!({ "image": image })).await
}

#[tokio::test]
async fn an_image_is_built_once_for_each_tenant_however_many_ask_or_leave_and_also_after_a_restart() {
    let (rig, runner) = Rig::building(BuildSettings { per_node: 1, ..Default::default() }).await;
    *runner.workshop.by_hand.lock() = true;
    rig.begin("slow").await;
    runner.workshop.job(0).await;
    let leaver = tokio::spawn(send(rig.request(Method::POST, "/sandboxes-cold").json(&json!({ "image": "python" }))));
    let job = runner.workshop.job(1).await;
    leaver.abort();
    let image = &json!(job.order.from)["image"];
    assert_eq!(json!([image["user"], image["install_tools"]]), json!(["root", false]));
    let others = join_all(["python:latest", "docker.io/library/python", "python"].map(|image| cold(&rig, image)));
    let (replies, ()) = tokio::join!(others, async {
        // One for the template, one for the image, and one for each create that waits.
        until(async || rig.manager.tasks.len() == 5).await;
        job.succeed(&runner);
    });
    assert!(replies.iter().all(|(status, body)| *status == 201 && body["templateID"] == job.order.template_id));
    assert_eq!((runner.workshop.count(), runner.vms.lock().len()), (2, 3));
    assert_eq!((rig.spawn(&job.order.template_id).await.0, &rig.get("/v2/templates").await.1[2]), (404, &Value::Null));
    let listed = rig.get(&format!("/v2/sandboxes?template={}", job.order.template_id)).await.1;
    assert_eq!(listed.as_array().unwrap().len(), 3);

    *runner.workshop.by_hand.lock() = false;
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    rig.hear(&runner.report()).await;
    assert_eq!((cold(&rig, "python").await.0, runner.workshop.count()), (201, 2));
    assert_eq!((cold(&rig.tenant("ann", json!({})).await, "python").await.0, runner.workshop.count()), (201, 3));
    assert_eq!(cold(&rig.tenant("bob", json!({ "sandboxes": 0 })).await, "python").await.0, 429);
    assert_eq!(runner.workshop.count(), 3);
}

#[tokio::test]
async fn a_tag_is_looked_up_again_and_only_a_refusal_stops_its_sandboxes() {
    let (rig, runner) = Rig::building(BuildSettings { recheck_s: 0, ..Default::default() }).await;
    let started = async || {
        assert_eq!(cold(&rig, "app").await.0, 201);
        runner.started.lock().last().cloned().unwrap()
    };
    *runner.workshop.failure.lock() = Some(ErrorKind::Unavailable);
    refused(cold(&rig, "app").await, 503, "step base: scripted");
    *runner.workshop.failure.lock() = None;
    let first = started().await;
    assert_eq!((started().await, runner.workshop.count()), (first.clone(), 3));
    *runner.workshop.failure.lock() = Some(ErrorKind::Unavailable);
    assert_eq!(started().await, first);
    *runner.workshop.failure.lock() = Some(ErrorKind::Invalid);
    refused(cold(&rig, "app").await, 400, "scripted");

    (*runner.workshop.failure.lock(), *runner.workshop.fingerprint.lock()) = (None, "pushed".into());
    let second = started().await;
    until(async || *runner.taken.lock() == [second.clone()]).await;
    runner.lost.lock().push(second.clone());
    assert_ne!(started().await, second);

    let (pinned, count) = (format!("app@sha256:{}", "a".repeat(64)), runner.workshop.count());
    assert_eq!((cold(&rig, &pinned).await.0, cold(&rig, &pinned).await.0), (201, 201));
    assert_eq!(runner.workshop.count(), count + 1);
}

#[tokio::test]
async fn derived_snapshots_go_when_there_are_too_many_when_they_take_too_much_and_when_they_are_unused() {
    let (rig, runner) = Rig::building(BuildSettings { max_derived: 3, ..Default::default() }).await;
    let ann = rig.tenant("ann", json!({ "builds": 0 })).await;
    for image in ["a", "b", "c", "a", "d"] {
        assert_eq!(cold(&ann, image).await.0, 201);
    }
    let made = Vec::from_iter(runner.workshop.jobs.lock().iter().map(|job| job.order.snapshot.clone()));
    let stay = async |places: &[usize]| {
        until(async || *runner.taken.lock() == Vec::from_iter(places.iter().map(|&at| made[at].clone()))).await;
    };
    stay(&[0, 2, 3]).await;
    *runner.bytes_of_each.lock() = 100;
    rig.hear(&runner.report()).await;
    rig.set_quotas("ann", json!({ "storedBytes": 250 })).await;
    rig.manager.tidy_builds(Timestamp::now()).await.unwrap();
    stay(&[0, 3]).await;
    rig.manager.tidy_builds(Timestamp::now() + SignedDuration::from_hours(15 * 24)).await.unwrap();
    stay(&[]).await;
}

#[tokio::test]
async fn drives_get_agentenvs_defaults_and_its_rules() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    let drive = |id: &str, mut fields: Value| {
        (fields["driveID"], fields["source"]) = (json!(id), json!({ "image": format!("{id}.test/data") }));
        fields
    };
    let login = json!({ "type": "registry", "username": "u", "password": "p" });
    let with = async |drives: Vec<Value>| {
        let body = json!({ "image": "a.test/os", "imageRegistry": login, "memoryMB": 256, "attachedDrives": drives });
        rig.post("/sandboxes-cold", body).await
    };
    let writable =
        drive("b", json!({ "readOnly": false, "mountPath": "/work//", "subPath": "./x/", "diskSizeMB": 64 }));
    let (status, sandbox) = with(vec![writable.clone(), drive("a", json!({}))]).await;
    assert_eq!((status, &sandbox["memoryMB"]), (201, &json!(256)));
    let sent = runner.workshop.last().drives.into_iter();
    let sent = sent.map(|it| json!([it.mount, it.size_mib, json!(it.source)["registry"]["credentials"]]));
    let mount =
        |path, sub_path: Option<&str>, read_only| json!({ "path": path, "sub_path": sub_path, "read_only": read_only });
    let expected =
        [json!([mount("/mnt/a", None, true), null, login]), json!([mount("/work", Some("x"), false), 64, null])];
    assert_eq!(Vec::from_iter(sent), expected);
    assert_eq!(with(vec![drive("a", json!({})), writable]).await.0, 201);

    for path in ["/", "work", "/a/../b", "/a b", "/a:b", "/proc/x", "//dev"] {
        refused(with(vec![drive("a", json!({ "mountPath": path }))]).await, 400, "attachedDrives[0].mountPath");
    }
    for path in ["", "/a", "../a", "a,b"] {
        refused(with(vec![drive("a", json!({ "subPath": path }))]).await, 400, "subPath");
    }
    refused(with(vec![drive("a/b", json!({}))]).await, 400, "driveID");
    refused(with(vec![drive("a", json!({})); 2]).await, 400, "another drive's");
    refused(with(vec![drive("a", json!({})), drive("b", json!({ "mountPath": "/mnt" }))]).await, 400, "overlaps");
    refused(with(vec![drive("a", json!({})); 5]).await, 400, "the limit is 4");
    for (field, value) in [("extraBootArgs", json!("quiet")), ("customExtensionParams", json!({ "a": 1 }))] {
        let reply = rig.post("/sandboxes-cold", json!({ "image": "a", field: value })).await;
        refused(reply, 400, &format!("{field} is not supported"));
    }
    assert_eq!(runner.workshop.count(), 1);
}

#[tokio::test]
async fn another_size_is_built_once_shows_its_template_and_goes_with_it() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    let build = rig.open(json!({ "name": "app", "maxCpuCount": 4 })).await;
    rig.start(&build, json!({ "fromImage": "a" })).await;
    rig.ended(&build).await;
    let parent = runner.workshop.last().snapshot;
    let sized =
        async |name: &str, cpus| rig.post("/v2/sandboxes", json!({ "templateID": name, "cpuCount": cpus })).await;
    assert_eq!((sized("app", 2).await.0, runner.workshop.count()), (201, 1));
    refused(sized("app", 5).await, 400, "at most 4");
    sized("app", 4).await;
    let ((_, sandbox), order) = (sized("app", 4).await, runner.workshop.last());
    assert_eq!(
        json!([sandbox["templateID"], sandbox["alias"], sandbox["cpuCount"]]),
        json!([build.template_id, "app", 4])
    );
    assert_eq!(
        (&json!(order.from)["snapshot"]["id"], order.vcpus, runner.workshop.count()),
        (&json!(parent), Some(4), 2)
    );
    assert_eq!(rig.get("/v2/sandboxes?template=app").await.1.as_array().unwrap().len(), 3);

    let path = format!("/sandboxes/{}", sandbox["sandboxID"].as_str().unwrap());
    assert_eq!(rig.post(&format!("{path}/fork"), json!({})).await.1[0]["sandbox"]["cpuCount"], 4);
    for (name, memory) in [("live", true), ("disk", false)] {
        rig.post(&format!("{path}/snapshots"), json!({ "name": name, "memory": memory })).await;
    }
    assert_eq!(rig.post(&format!("{path}/rollback"), json!({ "snapshotID": "live" })).await.1["cpuCount"], 4);
    refused(sized("live", 1).await, 400, "processes would be lost");
    assert_eq!((sized("live", 4).await.0, sized("disk", 1).await.0), (201, 201));
    assert_eq!(rig.delete("/templates/app").await, 204);
    assert!([parent, order.snapshot].iter().all(|id| runner.removed.lock().contains(id)));
}

#[tokio::test]
async fn another_size_of_base_follows_its_current_build() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    rig.create_with(json!({ "memoryMB": 512 })).await;
    let first = runner.workshop.last();
    assert_eq!(json!(first.from), json!({ "snapshot": { "id": null, "user": "user", "workdir": null } }));
    rig.manager.tidy_builds(Timestamp::now()).await.unwrap();
    rig.create_with(json!({ "memoryMB": 512, "cpuCount": 2 })).await;
    assert_eq!(runner.workshop.count(), 1);

    let mut report = runner.report();
    report.snapshots[0].id = "rebuilt".parse().unwrap();
    rig.hear(&report).await;
    rig.create_with(json!({ "memoryMB": 512 })).await;
    rig.manager.tidy_builds(Timestamp::now()).await.unwrap();
    until(async || *runner.taken.lock() == [runner.workshop.last().snapshot]).await;
    assert_eq!(runner.workshop.count(), 2);
}
