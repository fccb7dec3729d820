//! Every metric. A label takes its values from a fixed list, so none names a tenant, a template or a sandbox.

macro_rules! names {
    ($($describe:ident { $($constant:ident = $name:literal: $help:literal,)* })*) => {
        $($(#[doc = $help] pub const $constant: &str = concat!("hotbed_", $name);)*)*

        pub(crate) fn describe() {
            $($(metrics::$describe!($constant, $help);)*)*
        }
    };
}

names! {
    describe_histogram {
        EDGE_REPLY_SECONDS = "edge_reply_seconds": "From a request's head to its reply's, at the edge.",
        REQUEST_SECONDS = "request_seconds": "The time that a pool manager or a runner takes over a call.",
        PHASE_SECONDS = "phase_seconds": "The time of each step of the work.",
    }
    describe_counter {
        POOL_CLAIMS = "pool_claims_total": "Starts of a sandbox or an instance, by whether a warm VM was there.",
        FETCHED_BYTES = "fetched_bytes_total": "Bytes that the cache has fetched, by their source.",
        RECLAIMED_BYTES = "memory_reclaimed_bytes_total": "Memory that idle guests have given back.",
        SANDBOXES_ENDED = "sandboxes_ended_total": "Sandboxes that have ended, by the reason.",
        WEBHOOK_ATTEMPTS = "webhook_attempts_total": "Attempts to deliver an event, by their outcome.",
    }
    describe_gauge {
        READY = "ready": "Whether a role of this process serves.",
        EDGE_CONNECTIONS = "edge_connections": "Open connections of clients.",
        LEADING = "pool_manager_leading": "Whether this pool manager is the one that decides.",
        NODES = "nodes": "Nodes, by their status.",
        VMS = "vms": "A node's VMs, by their use.",
        PAUSED = "paused_sandboxes": "A node's paused sandboxes.",
        STALLED = "stalled_sandboxes": "A node's sandboxes that wait for the repository or for room on its disk.",
        MAX_SANDBOXES = "max_sandboxes": "The most sandboxes that a node runs at one time.",
        MEMORY_BYTES = "memory_bytes": "The memory that a node may use.",
        MEMORY_AVAILABLE_BYTES = "memory_available_bytes": "What is left of the memory that a node may use.",
        MEMORY_PRESSURE = "memory_pressure": "From 0 to 4: none, reclaiming, pausing, refusing, holding.",
        CACHE_BYTES = "cache_bytes": "What a node's cache holds.",
        CACHE_LIMIT_BYTES = "cache_limit_bytes": "The most that a node's cache keeps.",
        UNCOMMITTED = "uncommitted_states": "Pauses and snapshots that the repository lacks, by their durability.",
        UNCOMMITTED_BYTES = "uncommitted_bytes": "The size of the pauses and snapshots that the repository lacks.",
        UNCOMMITTED_AGE_SECONDS = "uncommitted_age_seconds": "How long the oldest capture has waited for the repository.",
    }
}
