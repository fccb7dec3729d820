//! What a template reads as it starts.

use std::sync::Arc;

use crate::{library::Stored, node::Node};

/// Called for each new build, before it is published. A failure costs only speed.
pub(crate) async fn record(_node: &Arc<Node>, _snapshot: &Arc<Stored>) {} // SEAM
