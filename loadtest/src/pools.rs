//! The pool manager's own sizing code on simulated demand, beside pools of a fixed size on the same demand.

mod arrivals;
mod node;

use std::{fmt, num::NonZero};

use clap::Args;
use hotbed_sizing::MAX_DEMAND;
use serde::Serialize;

use self::{
    arrivals::Pattern,
    node::{Node, Outcome, Sizing},
};
use crate::{aim::Aim, outcome::Findings};

/// The share of starts, in percent, that a pool should serve.
const AIM: f64 = 99.0;
const PATTERNS: [Pattern; 5] =
    [Pattern::Steady(0.1), Pattern::Steady(1.0), Pattern::Steady(10.0), Pattern::Bursty, Pattern::Daily];

#[derive(Args)]
pub(crate) struct Options {
    /// How long it takes to make a warm VM, on average
    #[arg(long, default_value = "400")]
    refill_ms: NonZero<u32>,
    /// How many are made at a time, which is half of a node's cores
    #[arg(long, default_value = "8")]
    lanes: NonZero<u32>,
    /// The memory of a warm VM
    #[arg(long, default_value = "10")]
    vm_mib: NonZero<u32>,
    /// Picks the times of the starts and of the refills
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Serialize)]
pub(crate) struct Report {
    node: Node,
    demands: Vec<Compared>,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Compared {
    name: String,
    starts: usize,
    following: Outcome,
    /// The smallest fixed pool that serves [`AIM`], if any does.
    best_fixed: Option<Outcome>,
    /// The fixed pool whose size is nearest to the mean of the one that follows demand.
    same_size: Outcome,
}

pub(crate) fn run(&Options { refill_ms, lanes, vm_mib, seed }: &Options) -> Report {
    let node = Node { refill_s: f64::from(refill_ms.get()) / 1e3, lanes: lanes.get(), vm_mib: vm_mib.get(), seed };
    let (mut demands, mut aims) = (Vec::new(), Vec::new());
    for pattern in PATTERNS {
        let (starts, name) = (pattern.starts(seed), pattern.to_string());
        let fixed = |size| node.serve(&starts, Sizing::Fixed(size));
        let following = node.serve(&starts, Sizing::Following);
        let sizes = Vec::from_iter(0..=MAX_DEMAND);
        let best_fixed = sizes.get(sizes.partition_point(|&size| fixed(size).hit_percent < AIM)).copied().map(fixed);
        if let Pattern::Steady(_) = pattern {
            let hits = following.hit_percent;
            aims.push(Aim::new(format!("{name}: hits, at least {AIM}%"), hits, AIM, hits >= AIM));
            let sizes = best_fixed.map(|best| [following.mean_size, best.mean_size]);
            aims.extend(sizes.map(|sizes| Aim::at_most(&format!("{name}: size"), sizes, "VMs", 2.0)));
        }
        let same_size = fixed(following.mean_size.round() as u32);
        demands.push(Compared { name, starts: starts.len(), following, best_fixed, same_size });
    }
    Report { node, demands, aims }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Node { refill_s, lanes, vm_mib, seed } = self.node;
        writeln!(f, "Simulated: refills of {refill_s} s in {lanes} lanes, {vm_mib} MiB for a warm VM, seed {seed}")?;
        for Compared { name, starts, following, best_fixed, same_size } in &self.demands {
            writeln!(
                f,
                "\n{:<42}{:>9}{:>11}{:>10}",
                format!("{name}, {starts} starts"),
                "hits %",
                "mean size",
                "idle MiB"
            )?;
            let rows = [
                ("follows demand", Some(following)),
                ("best fixed pool for 99% (baseline)", best_fixed.as_ref()),
                ("fixed pool of the same size", Some(same_size)),
            ];
            for (name, outcome) in rows {
                match outcome {
                    Some(it) => {
                        writeln!(f, "  {name:<40}{:>9.2}{:>11.1}{:>10.1}", it.hit_percent, it.mean_size, it.idle_mib)
                    }
                    None => writeln!(f, "  {name:<40}{:>9}", "none"),
                }?;
            }
        }
        Ok(())
    }
}
