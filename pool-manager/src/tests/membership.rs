//! Which nodes a catalog accepts.

use hotbed_protocol::{
    ClusterId,
    node::{Membership, REPORTS_PATH, Report},
};
use reqwest::Method;

use super::rig::{Rig, Runner, refused, send};
use crate::{
    Settings,
    catalog::{Cluster, Origin},
};

fn joining(runner: &Runner) -> Report {
    Report { membership: Membership { is_joining: true, ..Membership::default() }, ..runner.report() }
}

fn member_of(cluster: &ClusterId, runner: &Runner) -> Report {
    Report { membership: Membership { cluster: Some(cluster.clone()), ..Membership::default() }, ..runner.report() }
}

#[tokio::test]
async fn only_the_first_node_may_initialize_the_repository() {
    let (rig, first, second) = (Rig::new().await, Runner::start().await, Runner::start().await);
    let invite = async |runner| rig.hear(&joining(runner)).await.invitation.unwrap();
    let founder = invite(&first).await;
    assert!(founder.may_initialize && !invite(&second).await.may_initialize);
    assert_eq!(rig.hear(&member_of(&founder.cluster, &first)).await.invitation, None);
    assert!(!invite(&first).await.may_initialize && invite(&second).await.cluster == founder.cluster);
}

#[tokio::test]
async fn a_node_of_another_cluster_gets_no_orders_until_the_operator_gives_the_catalog_its_id() {
    let (rig, runner, theirs) = (Rig::new().await, Runner::start().await, ClusterId::random());
    let report = member_of(&theirs, &runner);
    refused(send(rig.internal(Method::POST, REPORTS_PATH).json(&report)).await, 409, "pool_manager.cluster_id");
    refused(send(rig.creating()).await, 503, theirs.as_str());

    let rig = Rig::open(rig.stop().await, Settings { cluster_id: Some(theirs), ..Settings::default() }).await;
    rig.hear(&report).await;
    rig.create().await;
}

#[tokio::test]
async fn a_backup_from_before_there_were_ids_takes_the_id_of_a_node_that_it_knows() {
    let rig = Rig::new().await;
    let (known, stranger, theirs) = (rig.runner().await, Runner::start().await, ClusterId::random());
    rig.manager.catalog.set_cluster(&Cluster { id: ClusterId::random(), origin: Origin::Upgraded }).await.unwrap();
    let rig = Rig::open(rig.stop().await, Settings::default()).await;
    let report = rig.internal(Method::POST, REPORTS_PATH).json(&member_of(&theirs, &stranger));
    refused(send(report).await, 409, "belongs to cluster");
    rig.hear(&member_of(&theirs, &known)).await;
    assert_eq!(rig.manager.catalog.cluster().await.unwrap(), Cluster { id: theirs, origin: Origin::Confirmed });
}

#[tokio::test]
async fn a_node_whose_repository_is_missing_gets_no_sandbox_and_says_why() {
    let (rig, runner) = (Rig::new().await, Runner::start().await);
    let mut report = joining(&runner);
    report.membership.problem = Some("mount it".into());
    rig.hear(&report).await;
    refused(send(rig.creating()).await, 503, "mount it");
    assert_eq!(rig.get("/nodes").await.1[0]["problem"], "mount it");
}
