//! The catalog, on a real SQLite file and on a real PostgreSQL server.

use std::os::unix::fs::PermissionsExt;

use hotbed_protocol::{
    NodeId, SandboxId, Secret, SnapshotId,
    api::NewSandbox,
    node::{Durability, EndReason, Ended, HeldSnapshot, OnDeadline, Report, State, Status},
};
use jiff::SignedDuration;
use sqlx::{AnyPool, Executor};
use tempfile::TempDir;

use super::*;
use crate::{
    OpenError,
    network::Network,
    sandbox::{Policy, Retention, Sandbox},
    tests::database,
};

const RESOURCES: Resources = Resources { vcpus: 2, memory_mib: 1024, disk_mib: 20480 };
const HOUR: SignedDuration = SignedDuration::from_hours(1);

struct Fixture {
    catalog: Catalog,
    report: Report,
    dir: TempDir,
}

async fn fixture() -> Fixture {
    let dir = tempfile::Builder::new().prefix("odd ?#%20é").tempdir().unwrap();
    let catalog = database::open(dir.path(), database::is_postgres()).await.unwrap();
    let report = Report {
        node: NodeId::random(),
        address: "127.0.0.1:1".parse().unwrap(),
        vmm: "qemu 7.2".into(),
        emulated: true,
        max_sandboxes: 10,
        snapshots: Vec::new(),
        sandboxes: Vec::new(),
        ended: Vec::new(),
        pools: Default::default(),
        services: Vec::new(),
        platform: None,
        labels: Default::default(),
        peers: None,
        memory: None,
        membership: Default::default(),
    };
    catalog.put_node(&NodeRecord::from(&report)).await.unwrap();
    Fixture { catalog, report, dir }
}

fn until(deadline: Timestamp) -> Status {
    Status::new(1, State::Running { deadline })
}

impl Fixture {
    fn sandbox(&self, metadata: &[(&str, &str)]) -> Sandbox {
        Sandbox {
            id: SandboxId::random(),
            tenant: OPERATOR.into(),
            template_id: "template".into(),
            build_id: "build".into(),
            snapshot: SnapshotId::random(),
            node: self.report.node.clone(),
            node_labels: [("zone".into(), "b".into())].into(),
            epoch: 2,
            resources: RESOURCES,
            envd_token: None,
            metadata: metadata.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            network: Network::default(),
            started_at: now(),
            status: until(now() + HOUR),
            parent: None,
            default_user: "user".into(),
            default_workdir: None,
            policy: Policy::new(OnDeadline::Kill, false, 3600, Retention::UntilDeleted),
            end_reason: None,
        }
    }

    async fn add(&self, sandbox: Sandbox) -> Sandbox {
        self.catalog.add_sandbox(&sandbox, None).await.unwrap();
        sandbox
    }

    async fn ids(&self, filter: &Filter, limit: u32) -> Vec<SandboxId> {
        let rows = self.catalog.list(OPERATOR, filter, limit, now()).await.unwrap();
        rows.into_iter().map(|row| row.id).collect()
    }

    async fn count(&self, table: &str) -> i64 {
        let sql = sqlx::AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}"));
        sqlx::query_scalar(sql).fetch_one(&self.catalog.readers).await.unwrap()
    }
}

#[tokio::test]
async fn the_files_are_owner_only_and_every_commit_is_synced() {
    let Fixture { catalog, dir, .. } = fixture().await;
    for name in ["catalog.db", "catalog.db-wal", "catalog.db-shm"] {
        assert_eq!(dir.path().join(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
    }
    let full = 2;
    assert_eq!(sqlx::query_scalar::<_, i64>("PRAGMA synchronous").fetch_one(&catalog.writer).await.unwrap(), full);
}

#[tokio::test]
async fn a_catalog_from_a_newer_release_is_refused() {
    let Fixture { catalog, dir, .. } = fixture().await;
    catalog.writer.execute("UPDATE _sqlx_migrations SET version = 999 WHERE version = 2").await.unwrap();
    catalog.close().await;
    assert!(matches!(database::open(dir.path(), database::is_postgres()).await, Err(OpenError::Migrate(_))));
}

#[tokio::test]
async fn the_file_of_the_first_release_opens_with_all_that_it_had() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("catalog.db");
    sqlx::any::install_default_drivers();
    let old = AnyPool::connect(&format!("sqlite:{}?mode=rwc", path.display())).await.unwrap();
    migrator(&MIGRATIONS[..1]).run(&old).await.unwrap();
    old.execute(
        r#"INSERT INTO tenants VALUES ('default', '{}', 1);
           INSERT INTO nodes VALUES ('node', 'default', '127.0.0.1:1', 'qemu', 1, 1);
           INSERT INTO snapshots VALUES ('kept', 'default', 'box', 'node', 'qemu', '"committed"', 2, NULL),
                                        ('gone', 'default', 'box', 'node', 'qemu', '"local"', 2, 3);
           INSERT INTO templates VALUES ('t', 'default', 0, 'snapshot', 2, 2);
           INSERT INTO template_names VALUES ('default', 'task', 't');
           INSERT INTO builds VALUES ('b', 'default', 't', 'ready', 'kept', 2, 1024, 20480, 'user', '/app', 2, 2);
           INSERT INTO tags VALUES ('default', 't', 'v1', 'b', 3, 2);"#,
    )
    .await
    .unwrap();
    old.close().await;

    let catalog = Catalog::open(dir.path()).await.unwrap();
    let template = &catalog.templates(None).await.unwrap()["t"];
    let build = template.build("v1").unwrap();
    assert_eq!((template.name(), template.kind, template.tags[0].pool_size), ("task", Kind::Snapshot, Some(3)));
    assert_eq!((build.snapshot.as_str(), build.resources, build.traits.disk_only), ("kept", RESOURCES, false));

    // A deleted snapshot is remembered until it has left the repository.
    let (gone, node): (SnapshotId, NodeId) = ("gone".parse().unwrap(), "node".parse().unwrap());
    catalog.prune(&node, now(), &[]).await.unwrap();
    assert_eq!(catalog.doomed(None, 9).await.unwrap(), [(gone.clone(), node.clone())]);
    catalog.set_removed(&gone).await.unwrap();
    catalog.prune(&node, now() + HOUR, &[]).await.unwrap();
    assert!(!catalog.is_deleted(&gone).await.unwrap());
}

#[tokio::test]
async fn a_sandbox_reads_back_as_it_was_stored() {
    let fixture = fixture().await;
    let bare = fixture.sandbox(&[]);
    let full = Sandbox {
        envd_token: Some(Secret::random()),
        network: Network::asked(&NewSandbox { allow_internet_access: Some(false), ..NewSandbox::default() }, true)
            .unwrap(),
        parent: Some(SandboxId::random()),
        ..fixture.sandbox(&[("'; DROP TABLE sandboxes; --", "é\"$1"), ("empty", "")])
    };
    for stored in [fixture.add(bare).await, fixture.add(full).await] {
        let read = fixture.catalog.sandbox(&stored.id).await.unwrap().unwrap();
        assert_eq!(format!("{read:?}"), format!("{stored:?}"));
        assert_eq!(read.envd_token.as_ref().map(Secret::expose), stored.envd_token.as_ref().map(Secret::expose));
    }
    assert_eq!(fixture.catalog.tokens(10, now()).await.unwrap().len(), 1);
    assert_eq!(fixture.catalog.tokens(10, now() + HOUR).await.unwrap().len(), 0);
}

#[tokio::test]
async fn an_older_epoch_changes_nothing_and_the_first_ending_stands() {
    let fixture = fixture().await;
    let (catalog, sandbox) = (&fixture.catalog, fixture.add(fixture.sandbox(&[])).await);
    let set_deadline = async |epoch, deadline| {
        !catalog.update(&[(&sandbox.id, epoch)], |row| row.follow(&until(deadline))).await.unwrap().is_empty()
    };
    assert!(!set_deadline(1, now()).await);
    catalog.end(&[Ended { epoch: 1, ..sandbox.ended(EndReason::Killed) }], now()).await.unwrap();
    assert_eq!(catalog.placements_on(&sandbox.node).await.unwrap()[0].status, sandbox.status);
    assert_eq!(catalog.overdue(now()).await.unwrap(), []);

    assert!(set_deadline(2, now() - HOUR).await);
    assert_eq!(catalog.overdue(now()).await.unwrap().len(), 1);
    let lost = EndReason::Lost("the VMM died".into());
    catalog.end(&[sandbox.ended(lost.clone()), sandbox.ended(EndReason::Killed)], now()).await.unwrap();
    assert_eq!(catalog.sandbox(&sandbox.id).await.unwrap().unwrap().end_reason, Some(lost));
    assert_eq!(catalog.placements_on(&sandbox.node).await.unwrap(), []);
    assert!(!set_deadline(2, now() + HOUR).await);
}

#[tokio::test]
async fn a_list_has_only_the_tenants_living_sandboxes_that_match_every_pair() {
    let fixture = fixture().await;
    let pairs = [("a", "1"), ("b", "x%")];
    let both = fixture.add(fixture.sandbox(&pairs)).await;
    fixture.add(fixture.sandbox(&[("a", "1"), ("b", "X%")])).await;
    fixture.add(fixture.sandbox(&[("a", "x%"), ("b", "1")])).await;
    fixture.add(Sandbox { status: until(now()), ..fixture.sandbox(&pairs) }).await;
    fixture.catalog.add_tenant("other", Quotas::default()).await.unwrap();
    fixture.add(Sandbox { tenant: "other".into(), ..fixture.sandbox(&pairs) }).await;
    let killed = fixture.add(fixture.sandbox(&pairs)).await;
    fixture.catalog.end(&[killed.ended(EndReason::Killed)], now()).await.unwrap();

    let filter = Filter { metadata: both.metadata.into_iter().collect(), ..Filter::default() };
    assert_eq!(fixture.ids(&filter, 10).await, [both.id]);
    assert_eq!(fixture.ids(&Filter { template_id: Some("template".into()), ..Filter::default() }, 10).await.len(), 3);
    assert_eq!(fixture.ids(&Filter { build_id: Some("another".into()), ..Filter::default() }, 10).await, []);
}

#[tokio::test]
async fn pages_miss_and_repeat_nothing_among_sandboxes_of_the_same_instant() {
    let (fixture, started_at) = (fixture().await, now());
    let mut all = Vec::new();
    for _ in 0..7 {
        all.push(fixture.add(Sandbox { started_at, ..fixture.sandbox(&[]) }).await.id);
    }
    all.sort();
    for oldest_first in [true, false] {
        let (mut filter, mut seen) = (Filter { oldest_first, ..Filter::default() }, Vec::new());
        for _ in 0..4 {
            seen.extend(fixture.ids(&filter, 3).await);
            filter.after = seen.last().map(|id| Position(started_at, id.to_string()));
        }
        assert_eq!(seen, all);
        all.reverse();
    }
}

#[tokio::test]
async fn pruning_takes_all_that_belongs_to_old_sandboxes_and_nothing_else() {
    let fixture = fixture().await;
    for (name, ended_at) in [("old", Some(now() - 2 * HOUR)), ("recent", Some(now())), ("running", None)] {
        let sandbox = Sandbox { started_at: now() - 9 * HOUR, ..fixture.sandbox(&[("a", "b")]) };
        let key = IdempotencyKey { name: name.into(), request_hash: "hash".into() };
        fixture.catalog.add_sandbox(&sandbox, Some(&key)).await.unwrap();
        if let Some(time) = ended_at {
            fixture.catalog.end(&[sandbox.ended(EndReason::Expired)], time).await.unwrap();
        }
    }
    fixture.catalog.prune(&NodeId::random(), now(), &[]).await.unwrap();
    fixture.catalog.prune(&fixture.report.node, now() - HOUR, &[]).await.unwrap();
    for table in ["sandboxes", "placements", "sandbox_labels", "idempotency_keys"] {
        assert_eq!(fixture.count(table).await, 2, "{table}");
    }
    assert!(fixture.catalog.keyed_sandbox(OPERATOR, "old").await.unwrap().is_none());
    assert!(fixture.catalog.keyed_sandbox("other", "recent").await.unwrap().is_none());
    let (_, recent) = fixture.catalog.keyed_sandbox(OPERATOR, "recent").await.unwrap().unwrap();
    fixture.catalog.forget_sandbox(&recent.id).await.unwrap();
    assert_eq!(fixture.count("idempotency_keys").await, 1);
}

#[tokio::test]
async fn a_snapshot_has_one_build_however_often_it_becomes_the_default() {
    let Fixture { catalog, report, dir: _dir } = fixture().await;
    catalog.add_builtin("base").await.unwrap();
    catalog.add_builtin("base").await.unwrap();
    let [id] = Vec::from_iter(catalog.templates(None).await.unwrap().into_keys()).try_into().unwrap();
    let held = || HeldSnapshot {
        id: SnapshotId::random(),
        builtin: None,
        resources: RESOURCES,
        warm: 0,
        durability: Durability::Local,
        stored_bytes: 0,
    };
    let (first, second) = (held(), held());
    for (held, builds) in [(&first, 1), (&second, 2), (&first, 2)] {
        catalog.promote_builtin(&id, &report, held).await.unwrap();
        catalog.add_spawns(&Spawns::from([((id.clone(), OPERATOR.into()), (2, now()))])).await.unwrap();
        let template = &catalog.templates(None).await.unwrap()[&id];
        assert_eq!((&template.build(DEFAULT_TAG).unwrap().snapshot, template.builds.len()), (&held.id, builds));
    }
    catalog.set_pool_size(&id, DEFAULT_TAG, Some(3), false).await.unwrap();
    let template = &catalog.templates(None).await.unwrap()[&id];
    assert_eq!((template.spawns[OPERATOR].0, template.tags[0].pool_size), (6, Some(3)));
}
