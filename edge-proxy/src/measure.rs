//! Counts and times the replies.

use std::{sync::OnceLock, time::Instant};

use hotbed_observe::names::EDGE_REPLY_SECONDS;
use metrics::Histogram;

/// Whom a request was for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    /// It was refused before that was known, or the edge answered it.
    Edge,
    Api,
    Envd,
    Port,
    Function,
}

const KINDS: [&str; 5] = ["edge", "api", "envd", "port", "function"];
const CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];

/// Notes the head of a reply.
pub(crate) fn replied(kind: Kind, status: u16, asked_at: Instant) {
    // Looking one up by its labels would cost more than all the rest.
    static HISTOGRAMS: [[OnceLock<Histogram>; 5]; 5] = [const { [const { OnceLock::new() }; 5] }; 5];
    let (kind, class) = (kind as usize, usize::from(status / 100).clamp(1, 5) - 1);
    let register = || metrics::histogram!(EDGE_REPLY_SECONDS, "target" => KINDS[kind], "status" => CLASSES[class]);
    HISTOGRAMS[kind][class].get_or_init(register).record(asked_at.elapsed());
}
