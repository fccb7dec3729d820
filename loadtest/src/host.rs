//! The machine that a figure was taken on.

use std::{fs, num::NonZero, thread};

use serde::{Deserialize, Serialize};

/// This host. A benchmark reads its node's data directory, so it is the node's host too.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(crate) cpu_model: String,
    pub(crate) cores: usize,
}

impl Host {
    pub(crate) fn this() -> Self {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpuinfo.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
        Self {
            cpu_model: model.unwrap_or("unknown CPU").to_owned(),
            cores: thread::available_parallelism().map_or(1, NonZero::get),
        }
    }
}
