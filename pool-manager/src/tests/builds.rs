//! A template's build, and all the ways in which it can end.

use std::fs;

use hotbed_protocol::{ErrorKind, LogLevel, node::BuildEvent};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::rig::{Opened, Rig, refused, until};
use crate::{BuildSettings, Settings};

fn messages(entries: &Value) -> Vec<String> {
    entries.as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap().into()).collect()
}

/// Reads a log as the SDKs do.
async fn whole_log(rig: &Rig, build: &Opened) -> Vec<String> {
    let mut log = Vec::new();
    loop {
        match messages(&rig.status(build, &format!("logsOffset={}", log.len())).await["logEntries"]) {
            more if more.is_empty() => return log,
            more => log.extend(more),
        }
    }
}

#[tokio::test]
async fn a_build_carries_out_what_was_asked_and_shows_its_log_as_it_goes_and_after_a_restart() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    *runner.workshop.by_hand.lock() = true;
    let build = rig.open(json!({ "alias": "App", "cpuCount": 1, "diskSizeMB": 4096, "minFreeDiskMb": 9 })).await;
    assert_eq!(rig.status(&build, "").await["status"], "waiting");
    let how = json!({
        "fromImage": "a.test/app", "force": true, "startCmd": "serve\r\n", "readyCmd": "",
        "fromImageRegistry": { "type": "registry", "username": "u", "password": "hunter2" },
        "steps": [{ "type": "RUN", "args": ["make", "root"], "force": false, "gzip": true, "resolveSymlinks": false }],
    });
    assert_eq!((rig.start(&build, how.clone()).await.0, rig.start(&build, how).await.0), (202, 409));
    let job = runner.workshop.job(0).await;
    let order = json!(job.order);
    assert_eq!(order["steps"], json!([{ "action": { "run": { "command": "make", "user": "root" } }, "force": true }]));
    let asked = ["vcpus", "memory_mib", "disk_mib", "min_free_disk_mib", "start", "ready"].map(|key| &order[key]);
    assert_eq!(json!(asked), json!([1, null, 4096, 9, "serve\n", null]));
    let image = &order["from"]["image"];
    assert_eq!(json!([image["user"], image["install_tools"], image["force"]]), json!(["user", true, true]));
    assert_eq!(image["source"]["registry"]["credentials"]["password"], "hunter2");

    job.step("1");
    (0..450).for_each(|n| job.log(if n % 100 == 0 { LogLevel::Warn } else { LogLevel::Info }, n));
    job.send(BuildEvent::Progress { done: 1, total: 2 });
    let progress = json!({ "step": "1", "steps": 1, "downloadedBytes": 1, "totalBytes": 2 });
    until(async || rig.status(&build, "").await["progress"] == progress).await;
    let reads_right = async |rig: &Rig| {
        assert_eq!(whole_log(rig, &build).await, Vec::from_iter((0..450).map(|n| n.to_string())));
        assert_eq!(
            messages(&rig.status(&build, "level=warn&logsOffset=1&limit=2").await["logEntries"]),
            ["100", "200"]
        );
        let (_, last) = rig.get(&format!("{}/logs?direction=backward&limit=2", build.path)).await;
        assert_eq!(messages(&last["logs"]), ["449", "448"]);
    };
    reads_right(&rig).await;
    refused(rig.spawn("app").await, 404, "does not exist");
    runner.taken.lock().push(job.order.snapshot.clone());
    rig.manager.remove_doomed().await.unwrap();
    assert_eq!((rig.hear(&runner.report()).await.deleted_snapshots, runner.removed.lock().len()), (vec![], 0));

    job.succeed(&runner);
    assert_eq!(rig.ended(&build).await["status"], "ready");
    let dir = rig.stop().await;
    for entry in fs::read_dir(dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(entry.unwrap().path()).unwrap()).contains("hunter2"));
    }
    let rig = Rig::open(dir, Settings::default()).await;
    rig.hear(&runner.report()).await;
    reads_right(&rig).await;
    let (_, sandbox) = rig.spawn("app").await;
    assert_eq!(
        json!([sandbox["templateID"], sandbox["alias"], sandbox["cpuCount"]]),
        json!([build.template_id, "app", 1])
    );
    assert_eq!(*runner.started.lock(), [job.order.snapshot]);
}

#[tokio::test]
async fn however_a_build_fails_it_names_its_step_leaves_no_snapshot_and_spares_the_earlier_version() {
    let (mut rig, runner) = Rig::building(BuildSettings::default()).await;
    let earlier = rig.build("app").await;
    *runner.workshop.by_hand.lock() = true;
    for (place, cause) in (1..).zip(["scripted", "went away", "cancelled", "was stopped", "interrupted"]) {
        let build = rig.begin("app").await;
        let job = runner.workshop.job(place).await;
        job.step("3");
        job.log(LogLevel::Info, "last words");
        until(async || !rig.manager.catalog.log(&build.id, 0..9).await.unwrap().is_empty()).await;
        match cause {
            "scripted" => job.fail(ErrorKind::Invalid),
            "went away" => job.vanish(),
            "cancelled" => assert_eq!(rig.delete(&build.path).await, 204),
            "was stopped" => rig = Rig::open(rig.stop().await, Settings::default()).await,
            // Another pool manager takes the catalog from one that goes on running.
            _ if super::database::is_postgres() => {
                runner.removed.lock().clear();
                let (dir, stop) = rig.abandon();
                rig = Rig::open(dir, Settings::default()).await;
                stop.cancel();
            }
            _ => {
                // What a crash would leave.
                let copy = tempfile::tempdir().unwrap();
                for name in ["api-key", "catalog.db", "catalog.db-wal"] {
                    fs::copy(rig.dir.path().join(name), copy.path().join(name)).unwrap();
                }
                rig.stop().await;
                runner.removed.lock().clear();
                rig = Rig::open(copy, Settings::default()).await;
            }
        }
        let reason = rig.ended(&build).await["reason"].clone();
        let message = reason["message"].as_str().unwrap();
        assert!(reason["step"] == "3" && message.contains("step 3") && message.contains(cause), "{reason}");
        assert_eq!(messages(&reason["logEntries"]), ["last words"]);
        assert_eq!(whole_log(&rig, &build).await, ["last words", message]);
        job.called_off().await;

        rig.hear(&runner.report()).await;
        rig.manager.remove_doomed().await.unwrap();
        assert!(runner.removed.lock().contains(&job.order.snapshot), "{cause}");
        assert_eq!((rig.tags("app").await, rig.spawn("app").await.0), (json!({ "default": earlier.id }), 201));
        refused(rig.spawn(&format!("app:{}", build.id)).await, 404, "does not exist");
    }
    assert_eq!((rig.delete(&earlier.path).await, &rig.get("/tenant").await.1["usage"]["builds"]), (409, &json!(1)));
}

#[tokio::test]
async fn a_build_ends_when_its_time_is_up_or_its_runner_falls_silent() {
    for (timeout_s, words) in [(1, "builds.timeout_s"), (3600, "was silent")] {
        let (rig, runner) = Rig::building(BuildSettings { timeout_s, ..Default::default() }).await;
        *runner.workshop.by_hand.lock() = true;
        let build = rig.begin("app").await;
        runner.workshop.job(0).await.called_off().await;
        let reason = rig.ended(&build).await["reason"].clone();
        assert!(reason["step"] == "base" && reason["message"].as_str().unwrap().contains(words), "{reason}");
        let listed = rig.get("/v2/templates?limit=1").await.1[0].clone();
        assert_eq!(json!([listed["buildID"], listed["buildStatus"]]), json!([build.id, "error"]));
        assert_eq!(rig.get("/templates/aliases/app").await.0, 404);
    }
}

#[tokio::test]
async fn builds_wait_for_a_node_tenants_take_turns_and_a_deletion_frees_the_place() {
    let (rig, runner) = Rig::building(BuildSettings { per_node: 1, per_tenant: 3, ..Default::default() }).await;
    *runner.workshop.by_hand.lock() = true;
    let (ann, bob) = (rig.tenant("ann", json!({})).await, rig.tenant("bob", json!({})).await);
    let anns = [ann.begin("a").await, ann.begin("b").await, ann.begin("c").await];
    refused(ann.post("/v3/templates", json!({ "name": "d" })).await, 429, "maximum number of concurrent");
    let bobs = bob.begin("a").await;
    let first = runner.workshop.job(0).await;
    until(async || !messages(&bob.status(&bobs, "").await["logEntries"]).is_empty()).await;
    assert_eq!((&ann.status(&anns[1], "").await["status"], runner.workshop.count()), (&json!("waiting"), 1));

    assert_eq!((ann.delete(&anns[1].path).await, ann.delete("/templates/a").await), (204, 204));
    first.called_off().await;
    let second = runner.workshop.job(1).await;
    assert_eq!((second.order.template_id.as_str(), rig.delete("/tenants/bob").await), (bobs.template_id.as_str(), 409));
    assert_eq!(rig.delete("/tenants/bob?force=true").await, 204);
    second.called_off().await;
    assert_eq!(runner.workshop.job(2).await.order.template_id, anns[2].template_id);
    ann.open(json!({ "name": "d" })).await;
}

#[tokio::test]
async fn a_build_that_is_never_started_expires_and_counts_until_then() {
    let (rig, _runner) = Rig::building(BuildSettings::default()).await;
    let ann = rig.tenant("ann", json!({ "builds": 1 })).await;
    let build = ann.open(json!({ "name": "app" })).await;
    let after =
        async |hours| rig.manager.tidy_builds(Timestamp::now() + SignedDuration::from_hours(hours)).await.unwrap();
    after(1).await;
    let template = rig.manager.templates.shelf().get(&build.template_id).unwrap();
    let listed =
        [1, 11].map(|minutes| template.listed_tags(Timestamp::now() + SignedDuration::from_mins(minutes)).len());
    assert_eq!(listed, [1, 0]);
    assert_eq!(ann.post("/v3/templates", json!({ "name": "app" })).await.1["error_code"], "quota_builds");
    after(3).await;
    assert!(ann.ended(&build).await["reason"]["message"].as_str().unwrap().contains("not started within 2h"));
    assert_eq!((ann.start(&build, json!({ "fromImage": "a" })).await.0, ann.tags("app").await), (409, json!({})));
    after(15 * 24).await;
    assert_eq!(ann.get("/templates/app").await.0, 404);
    ann.build("app").await;
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_reaches_no_runner() {
    let (rig, runner) = Rig::building(BuildSettings::default()).await;
    for (template, words) in [
        (json!({}), "needs a name"),
        (json!({ "name": "a b" }), "name must be"),
        (json!({ "name": "base" }), "built-in"),
        (json!({ "name": "a", "tags": ["x/y"] }), "a tag must be"),
        (json!({ "name": "a", "tags": vec!["x"; 101] }), "1 to 100"),
        (json!({ "name": "a", "cpuCount": 33 }), "builds.max_vcpus"),
        (json!({ "name": "a", "memoryMB": 64 }), "from 128"),
        (json!({ "name": "a", "minFreeDiskMb": 1 << 30 }), "builds.max_disk_mib"),
        (json!({ "name": "a", "cpuCount": 4, "maxCpuCount": 2 }), "maxCpuCount must be at least"),
    ] {
        refused(rig.post("/v3/templates", template).await, 400, words);
    }
    assert_eq!(rig.get("/templates/a").await.0, 404);
    let user = json!({ "type": "USER", "args": ["a"] });
    let copy = |hash| json!([user, { "type": "COPY", "args": ["a", "b"], "filesHash": hash }]);
    for (how, status, words) in [
        (json!({}), 400, "exactly one"),
        (json!({ "fromImage": "a", "fromTemplate": "base" }), 400, "exactly one"),
        (json!({ "fromImage": "https://a.test/b" }), 400, "fromImage"),
        (json!({ "fromTemplate": "bsae" }), 404, "did you mean"),
        (json!({ "fromArchive": "0".repeat(64) }), 400, "have not been uploaded"),
        (json!({ "fromImage": "a", "steps": copy("../x".into()) }), 400, "step 2 is not valid: filesHash"),
        (json!({ "fromImage": "a", "steps": copy("0".repeat(64)) }), 400, "step 2 needs the files"),
        (json!({ "fromImage": "a", "steps": vec![&user; 1001] }), 400, "the limit is 1000"),
        (json!({ "fromImage": "a", "startCmd": "\0" }), 400, "startCmd holds a NUL"),
    ] {
        let build = rig.open(json!({ "name": "a" })).await;
        refused(rig.start(&build, how).await, status, words);
        assert!(rig.status(&build, "").await["reason"]["message"].as_str().unwrap().contains(words));
    }
    assert_eq!(runner.workshop.count(), 0);
}

#[tokio::test]
async fn only_what_the_operator_named_is_trusted_and_no_password_goes_to_a_mirror() {
    let images =
        [("hub.test", "mirror.test/hub"), ("own", "template:own"), ("none", "template:owl"), ("file", "path:/a")];
    let images = images.map(|(key, value)| (key.into(), value.into())).into();
    let (rig, runner) = Rig::building(BuildSettings { images, ..Default::default() }).await;
    rig.build("own").await;
    let (own, ann) = (runner.workshop.last().snapshot, rig.tenant("ann", json!({})).await);
    let login = json!({ "type": "registry", "username": "u", "password": "p" });
    let registry = |name, login: &Value, trusted| json!({ "registry": { "reference": name, "credentials": login, "trusted": trusted } });
    let snapshot = |id, user| json!({ "id": id, "user": user, "workdir": null });
    for (user, image, from) in [
        (&ann, "a.test/b", registry("a.test/b:latest", &login, false)),
        (&*rig, "a.test/b", registry("a.test/b:latest", &login, true)),
        (&ann, "hub.test/b:1", registry("mirror.test/hub/b:1", &Value::Null, true)),
        (&ann, "file", json!({ "path": "/a" })),
        (&ann, "own:2", snapshot(Some(&own), "user")),
        (&ann, "e2bdev/base", snapshot(None, "root")),
    ] {
        let build = user.open(json!({ "name": "app" })).await;
        user.start(&build, json!({ "fromImage": image, "fromImageRegistry": login, "defaultUser": "root" })).await;
        user.ended(&build).await;
        let sent = json!(runner.workshop.last().from);
        assert_eq!(sent.get("snapshot").unwrap_or(&sent["image"]["source"]), &from);
    }
    let (status, body) = ann.start(&ann.open(json!({ "name": "app" })).await, json!({ "fromImage": "none" })).await;
    assert!(status == 400 && body.to_string().contains("owl") && !body.to_string().contains("own"), "{body}");
}
