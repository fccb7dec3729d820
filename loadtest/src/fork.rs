//! The `fork` benchmark: how long a fork or a snapshot stops its source, and how much memory the children share.
//!
//! Every sample has a new source, so that what is dirty is dirty since its restore. The kinds of sample take turns.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_protocol::{
    api::{NewSnapshot, Sandbox},
    node::{Capture, MAX_CHILDREN},
};
use serde::{Deserialize, Serialize};

use crate::{
    aim::Aim,
    bench::{Bench, Conditions, DIRTY_FILE},
    outcome::{Findings, Plot},
    say,
    site::Site,
    stats::{self, Summary},
};

const AIM_MS: f64 = 100.0;
const AIM_GROWTH: f64 = 1.5;
const AIM_OVER_BARE: f64 = 1.2;
const BARE: &str = "bare VMM (baseline)";
const MORE_RAM: u32 = 4;

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// How many MiB each source writes to its RAM first
    #[arg(long, value_name = "MIB", default_value_t = 16)]
    dirty: u32,
    /// Also time sources that have written this many MiB to disk with direct I/O; 0 leaves that out
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    disk: u32,
    /// Also time a fork into this many children, and sum their memory; 1 leaves that out
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=MAX_CHILDREN as i64))]
    children: u32,
    /// How many times to time each thing
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// Compare with the report that --save kept of a node whose guests have less RAM
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
}

/// One kind of sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Case {
    /// 0 is a snapshot.
    children: u32,
    disk_mib: u32,
}

struct Sample {
    cost: Capture,
    answer: Duration,
    sharing: Option<Sharing>,
}

/// The host memory of all the children's VMMs, once each has read all that its parent wrote to RAM.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Sharing {
    pss_mib: f64,
    rss_mib: f64,
}

#[derive(Debug, Serialize, Deserialize)]
struct Figures {
    #[serde(flatten)]
    case: Case,
    /// By the runner's clock: from freezing the source's processes until they ran again.
    stopped: Summary,
    /// The whole call, over HTTP.
    answer: Summary,
    /// The most memory that a capture wrote, which includes what the guest's kernel and the writing dirtied.
    captured_mib: f64,
    /// Of the round with the largest PSS.
    sharing: Option<Sharing>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Bare {
    stopped: Summary,
    captured_mib: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    dirty_mib: u32,
    cases: Vec<Figures>,
    /// The bare VMM's capture of a guest that has written as much.
    #[serde(default)]
    bare: Option<Bare>,
    aims: Vec<Aim>,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let smaller = options
        .against
        .as_deref()
        .map(|path| read(path, bench, options).with_context(|| format!("cannot compare with {}", path.display())));
    measure(bench, options, smaller.transpose()?.as_ref()).await
}

/// The plain cases on a node whose guests have more RAM, held against those on a node with the usual size.
pub(crate) async fn with_more_ram(site: &Site, options: &Options) -> anyhow::Result<Report> {
    let (options, mut nodes) = (Options { disk: 0, children: 1, ..options.clone() }, site.nodes()?);
    let smaller = site.bench_on(&nodes, async |bench| run(bench, &options).await).await?;
    nodes.variables.push(("HOTBED_GUEST_MEMORY_MIB", (MORE_RAM * smaller.conditions.guest.memory_mib).to_string()));
    site.bench_on(&nodes, async |bench| measure(bench, &options, Some(&smaller)).await).await
}

async fn measure(bench: &Bench, options: &Options, smaller: Option<&Report>) -> anyhow::Result<Report> {
    let mut cases: Vec<(Case, Vec<Sample>)> = Vec::new();
    for (children, disk_mib) in [(0, 0), (1, 0), (options.children, 0), (0, options.disk), (1, options.disk)] {
        let case = Case { children, disk_mib };
        if cases.iter().all(|(known, _)| *known != case) {
            cases.push((case, Vec::new()));
        }
    }
    let mut bare = Vec::new();
    for round in 1..=options.rounds {
        say(format_args!("timing round {round} of {}", options.rounds));
        bare.push(bench.runner.bare_capture(&bench.base, options.dirty).await?);
        for (case, samples) in &mut cases {
            samples.push(sample(bench, options.dirty, *case).await.with_context(|| format!("a {case} failed"))?);
            bench.kill_all().await?;
            bench.delete_snapshots().await?;
        }
    }
    let cases: Vec<_> = cases.iter().map(|(case, samples)| Figures::new(*case, samples)).collect();
    let stopped =
        Summary::of(bare.iter().map(|it| Duration::from_micros(it.stopped_us))).context("there is no round")?;
    let captured_mib = mib(bare.iter().map(|it| it.memory_bytes).max().unwrap_or(0));
    let mut aims = aims(&cases, smaller);
    if let Some(plain) =
        cases.iter().find(|it| it.case == Case { children: 1, disk_mib: 0 }).filter(|_| smaller.is_none())
    {
        let pair = [plain.stopped.p50_ms, stopped.p50_ms];
        aims.push(Aim::at_most(&format!("{}: p50 stop", plain.case), pair, "ms", AIM_OVER_BARE));
    }
    let bare = Some(Bare { stopped, captured_mib });
    Ok(Report { conditions: bench.conditions.clone(), dirty_mib: options.dirty, cases, bare, aims })
}

fn read(path: &Path, bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let report: Report = serde_json::from_slice(&fs::read(path)?)?;
    let alike = report.dirty_mib == options.dirty && report.conditions.vmm == bench.conditions.vmm;
    ensure!(alike, "it was taken with {} MiB dirty on {}", report.dirty_mib, report.conditions.vmm);
    Ok(report)
}

async fn sample(bench: &Bench, dirty_mib: u32, case: Case) -> anyhow::Result<Sample> {
    let source = bench.dirty_sandbox(dirty_mib, case.disk_mib).await?;
    let asked = Instant::now();
    let (cost, children) = if case.children == 0 {
        let new = NewSnapshot { name: Some(bench.name.clone()), ..NewSnapshot::default() };
        (bench.client.snapshot(&source.sandbox_id, &new).await?.cost, Vec::new())
    } else {
        let forked = bench.fork(&source, case.children).await?;
        (forked.cost, forked.made)
    };
    let answer = asked.elapsed();
    let sharing = if children.len() > 1 { Some(sharing(bench, &source, &children).await?) } else { None };
    Ok(Sample { cost: cost.context("the node did not say how long it stopped the source")?, answer, sharing })
}

/// A page that no child has touched is mapped by none, and would show neither sharing nor its lack.
async fn sharing(bench: &Bench, parent: &Sandbox, children: &[Sandbox]) -> anyhow::Result<Sharing> {
    let script = format!("cksum {DIRTY_FILE}");
    let expected = bench.shell(parent, &script).await?;
    for child in children {
        ensure!(bench.shell(child, &script).await? == expected, "a child's memory differs from its parent's");
    }
    let (mut pss, mut rss) = (0, 0);
    // In a cluster, those that do not fit this node are elsewhere.
    for child in children.iter().filter(|child| child.client_id == bench.node.as_str()) {
        let usage = bench.runner.usage(&child.sandbox_id).await?;
        (pss, rss) = (pss + usage.pss, rss + usage.rss);
    }
    Ok(Sharing { pss_mib: mib(pss), rss_mib: mib(rss) })
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

impl Figures {
    fn new(case: Case, samples: &[Sample]) -> Self {
        let of = |time: fn(&Sample) -> Duration| Summary::of(samples.iter().map(time)).expect("there is a round");
        Self {
            case,
            stopped: of(|sample| Duration::from_micros(sample.cost.stopped_us)),
            answer: of(|sample| sample.answer),
            captured_mib: mib(samples.iter().map(|sample| sample.cost.memory_bytes).max().unwrap_or(0)),
            sharing: samples.iter().filter_map(|sample| sample.sharing).max_by(|a, b| a.pss_mib.total_cmp(&b.pss_mib)),
        }
    }
}

/// The bound on time is for the plain cases. Those with a written disk or more RAM are held against their plain twins.
fn aims(cases: &[Figures], smaller: Option<&Report>) -> Vec<Aim> {
    let mut aims = Vec::new();
    for Figures { case, stopped, .. } in cases {
        let growth = |among: &[Figures], twin: Case, of: &str| {
            let twin = among.iter().find(|figures| figures.case == twin)?;
            Some(Aim::at_most(
                &format!("{case}, beside {of}: p50 stop"),
                [stopped.p50_ms, twin.stopped.p50_ms],
                "ms",
                AIM_GROWTH,
            ))
        };
        if case.disk_mib > 0 {
            aims.extend(growth(cases, Case { disk_mib: 0, ..*case }, "none written"));
        } else if let Some(smaller) = smaller {
            let of = format!("{} MiB of RAM", smaller.conditions.guest.memory_mib);
            aims.extend(growth(&smaller.cases, *case, &of));
        } else {
            aims.push(Aim::under(&format!("{case}: longest stop"), stopped.max_ms, AIM_MS, " ms"));
        }
    }
    aims
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.children {
            0 => f.write_str("snapshot")?,
            children => write!(f, "fork into {children}")?,
        }
        if self.disk_mib > 0 { write!(f, " after {} MiB to disk", self.disk_mib) } else { Ok(()) }
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        let rows =
            |time: fn(&Figures) -> Summary| self.cases.iter().map(move |it| (it.case.to_string(), Some(time(it))));
        let bare = (BARE.to_owned(), self.bare.map(|bare| bare.stopped));
        vec![
            Plot::new("Source stopped", rows(|it| it.stopped).chain([bare])),
            Plot::new("Call answered", rows(|it| it.answer)),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\nDirty: {} MiB written to RAM since the restore\n", self.conditions, self.dirty_mib)?;
        writeln!(f, "{}{:>14}", stats::heading("Source stopped"), "captured MiB")?;
        for Figures { case, stopped, captured_mib, .. } in &self.cases {
            writeln!(f, "{}{captured_mib:>14.1}", stats::row(&case.to_string(), Some(*stopped)))?;
        }
        if let Some(Bare { stopped, captured_mib }) = self.bare {
            writeln!(f, "{}{captured_mib:>14.1}", stats::row(BARE, Some(stopped)))?;
        }
        writeln!(f, "\n{}", stats::heading("Call answered"))?;
        for Figures { case, answer, .. } in &self.cases {
            writeln!(f, "{}", stats::row(&case.to_string(), Some(*answer)))?;
        }
        for Figures { case, sharing, .. } in &self.cases {
            if let Some(Sharing { pss_mib, rss_mib }) = sharing {
                writeln!(f, "\n{} children: PSS {pss_mib:.0} MiB in all, of RSS {rss_mib:.0} MiB", case.children)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figures(children: u32, disk_mib: u32, stopped_ms: u64) -> Figures {
        let cost = Capture { stopped_us: stopped_ms * 1000, memory_bytes: 0 };
        Figures::new(Case { children, disk_mib }, &[Sample { cost, answer: Duration::ZERO, sharing: None }])
    }

    #[test]
    fn a_written_disk_is_held_against_the_same_kind_of_capture_without_one() {
        let cases = [figures(0, 0, 20), figures(1, 0, 100), figures(0, 1024, 31), figures(1, 1024, 150)];
        let verdicts: Vec<_> = aims(&cases, None).iter().map(|aim| (aim.measured, aim.met)).collect();
        assert_eq!(verdicts, [(20.0, true), (100.0, false), (1.55, false), (1.5, true)]);
    }
}
