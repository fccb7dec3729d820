//! What the pool manager and PostgreSQL spend while something happens.

use std::{fs, sync::Arc, time::Instant};

use anyhow::Context;

use super::runner::Runner;

pub(super) struct Meter<'a> {
    pub(super) manager: u32,
    /// The parent of its other processes.
    pub(super) postgres: u32,
    pub(super) runners: &'a [Arc<Runner>],
}

pub(super) struct Spent {
    /// Of the pool manager, and of PostgreSQL.
    pub(super) cpu_s: [f64; 2],
    pub(super) wall_s: f64,
    /// Those that were answered.
    pub(super) reports: f64,
}

impl Meter<'_> {
    pub(super) async fn during<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<(Spent, T)> {
        let reports = || self.runners.iter().map(|runner| f64::from(runner.answers())).sum::<f64>();
        let (before, heard, began) = (self.cpu_s()?, reports(), Instant::now());
        let outcome = work.await?;
        let (after, wall_s) = (self.cpu_s()?, began.elapsed().as_secs_f64());
        Ok((Spent { cpu_s: [0, 1].map(|it| after[it] - before[it]), wall_s, reports: reports() - heard }, outcome))
    }

    pub(super) fn rss_mib(&self) -> anyhow::Result<u64> {
        Ok((sum_of_fields(self.manager, "statm", 1..2)? * rustix::param::page_size() as u64) >> 20)
    }

    fn cpu_s(&self) -> anyhow::Result<[f64; 2]> {
        // A process's own times, and those of its children that have ended.
        let ticks = |pid| sum_of_fields(pid, "stat", 13..17);
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.postgres))?;
        let living: u64 = children.split_whitespace().filter_map(|pid| ticks(pid.parse().ok()?).ok()).sum();
        let all = [ticks(self.manager)?, living + ticks(self.postgres)?];
        Ok(all.map(|ticks| ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
    }
}

fn sum_of_fields(pid: u32, file: &str, places: std::ops::Range<usize>) -> anyhow::Result<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let fields = Vec::from_iter(text.split_whitespace());
    let wanted = fields.get(places).with_context(|| format!("/proc/{pid}/{file} is too short"))?;
    Ok(wanted.iter().map(|field| field.parse::<u64>()).sum::<Result<_, _>>()?)
}
