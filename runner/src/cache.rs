//! The runner's routes that show and steer its cache.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use hotbed_images::layer::CacheUsage;
use hotbed_protocol::{Error, ErrorKind, SnapshotId, node::Durability};
use serde::Serialize;

use crate::{
    api::{Answer, Failure, Shared},
    error::{apart, blocking},
    library::Key,
    node::Node,
};

pub(crate) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route("/v1/cache", get(usage))
        .route("/v1/snapshots/{id}", get(size))
        .route("/v1/snapshots/{id}/fetch", post(fetch))
        .route("/v1/snapshots/{id}/evict", post(evict))
}

/// All the layers of a snapshot, with those that it shares.
#[derive(Default, Serialize)]
struct Size {
    data_bytes: u64,
    /// Compressed, and only of those that are uploaded.
    repository_bytes: u64,
}

async fn usage(State(node): Shared) -> Answer<CacheUsage> {
    let store = node.launcher.store.clone();
    Ok(Json(blocking(move || store.client.usage()).await?))
}

async fn size(State(node): Shared, Path(id): Path<SnapshotId>) -> Answer<Size> {
    let snapshot = node.snapshot(&id).await?;
    let size = blocking(move || {
        snapshot.layer_ids().iter().try_fold(Size::default(), |sum, layer| {
            node.library.layers.dir.summary(layer).map(|layer| Size {
                data_bytes: sum.data_bytes + layer.data_len,
                repository_bytes: sum.repository_bytes + layer.packed_len.unwrap_or(0),
            })
        })
    });
    Ok(Json(size.await?))
}

async fn fetch(State(node): Shared, Path(id): Path<SnapshotId>) -> Result<StatusCode, Failure> {
    let (store, snapshot) = (node.launcher.store.clone(), node.snapshot(&id).await?);
    apart(move || store.client.complete(&snapshot.layer_ids())).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn evict(State(node): Shared, Path(id): Path<SnapshotId>) -> Result<StatusCode, Failure> {
    let (store, key) = (node.launcher.store.clone(), Key::Snapshot(id.clone()));
    let Some(snapshot) = node.library.get(&key) else { return Ok(StatusCode::NO_CONTENT) };
    if snapshot.saved().borrow().durability < Durability::Committed {
        return Err(Error::new(ErrorKind::Conflict, format!("snapshot {id} is not in the repository")).into());
    }
    blocking(move || {
        store.client.evict(&snapshot.layer_ids())?;
        drop(snapshot);
        node.library.let_go(&key)?;
        node.news.notify_one();
        node.library.layers.sweep().map(drop)
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}
