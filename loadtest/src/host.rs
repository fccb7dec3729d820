//! The machine that a figure was taken on.

use std::{fmt, fs, num::NonZero, thread};

use serde::{Deserialize, Serialize};

/// This host. A benchmark reads its node's data directory, so it is the node's host too.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(crate) cpu_model: String,
    pub(crate) cores: usize,
    /// Whether its own CPU is QEMU's emulation, as in the lab. A VMM in it takes that for hardware.
    #[serde(default)]
    pub(crate) emulated: bool,
}

impl Host {
    pub(crate) fn this() -> Self {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpuinfo.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
        Self {
            cpu_model: model.unwrap_or("unknown CPU").to_owned(),
            cores: thread::available_parallelism().map_or(1, NonZero::get),
            emulated: is_emulated(),
        }
    }
}

fn is_emulated() -> bool {
    #[allow(unused_unsafe, reason = "only older compilers ask for it")]
    // SAFETY: every x86-64 CPU has the instruction.
    let hypervisor = unsafe { std::arch::x86_64::__cpuid(0x4000_0000) };
    [hypervisor.ebx, hypervisor.ecx, hypervisor.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG"
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let caveat = if self.emulated { " (EMULATED, so only ratios mean anything)" } else { "" };
        write!(f, "{}, {} cores{caveat}", self.cpu_model, self.cores)
    }
}
