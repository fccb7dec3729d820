//! The runner's routes that tell how its memory is used.

use std::{convert::Infallible, sync::Arc, time::Instant};

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, State},
    routing::{get, post},
};
use futures_util::StreamExt;
use hotbed_protocol::{
    Error, ErrorKind, SnapshotId,
    node::{BareVms, MAX_BARE_VMS, NodeMemory},
};

use super::{Phase, bare, rules};
use crate::{
    api::{Answer, Failure, Shared},
    error::describe,
    node::Node,
};

pub(crate) fn routes() -> Router<Arc<Node>> {
    Router::new().route("/v1/memory", get(memory)).route("/v1/baselines/{snapshot}/idle", post(bare_vms))
}

async fn memory(State(node): Shared) -> Answer<NodeMemory> {
    let store = node.launcher.store.clone();
    let store_process = crate::error::blocking(move || store.client.process()).await?;
    let ledger = &node.admission.memory;
    let ((room, limit, accounts), rules) = (ledger.read(&node), rules(&ledger.settings));
    let standings: Vec<_> = accounts.iter().map(|account| account.standing()).collect();
    let vmms = accounts.iter().filter_map(|account| account.probe()).chain(node.pool.memory().0);
    Ok(Json(NodeMemory {
        pressure: room.pressure(),
        limit,
        available_mib: room.available,
        promised_mib: room.promised,
        headroom_mib: room.headroom,
        held: standings.iter().filter(|guest| guest.phase == Phase::Held).count(),
        unsettled: standings.iter().filter(|guest| guest.is_unsettled(rules, Instant::now())).count(),
        runner_pid: std::process::id(),
        store_pid: store_process.as_raw_pid().cast_unsigned(),
        egress_pids: node.launcher.egress.pids().into_iter().map(|pid| pid.as_raw_pid().cast_unsigned()).collect(),
        vmm_pids: vmms.map(|vmm| vmm.pid().as_raw_pid().cast_unsigned()).collect(),
    }))
}

async fn bare_vms(
    State(node): Shared,
    Path(snapshot): Path<SnapshotId>,
    Json(BareVms { count }): Json<BareVms>,
) -> Result<Body, Failure> {
    if !(1..=MAX_BARE_VMS).contains(&count) {
        return Err(Error::new(ErrorKind::Invalid, format!("a baseline has from 1 to {MAX_BARE_VMS} VMs")).into());
    }
    let image = node.snapshot(&snapshot).await?.image().await?;
    let lines = bare::hold(node, image, count).await?.map(|started| {
        let line = started.map_or_else(|error| describe(&error).replace('\n', " "), |pid| pid.as_raw_pid().to_string());
        Ok::<_, Infallible>(line + "\n")
    });
    Ok(Body::from_stream(lines))
}
