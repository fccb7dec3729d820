//! The `density` benchmark: what an idle sandbox costs its host, and how far guest RAM can be overcommitted.

mod census;

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_protocol::{api::Sandbox, node::MAX_BARE_VMS};
use serde::{Deserialize, Serialize};
use tokio::{task::JoinSet, time::sleep};

use self::census::{Census, anonymous_mib};
use crate::{
    aim::Aim,
    bench::{Bench, Conditions, make_repository},
    outcome::Findings,
    say,
};

const AIM_MIB: f64 = 10.0;
const AIM_TIMES: f64 = 10.0;
/// How long the node may go without one more guest coming to rest.
const PATIENCE: Duration = Duration::from_secs(900);
const FIRST_COMMAND: &str = "bash -l -c 'echo ready'";
const BUNDLE: &str = "/tmp/repository.bundle";
const SCRIPT: &str = "python3 -c \"
import collections, json, re
rows = [{'id': n, 'text': f'row {n} of the table', 'score': n * 7919 % 1000} for n in range(30000)]
json.dump(rows, open('rows.json', 'w'))
rows = sorted(json.load(open('rows.json')), key=lambda row: row['score'])
words = collections.Counter(word for row in rows for word in re.findall('[a-z]+', row['text']))
assert words['table'] == len(rows)\"";

#[derive(Args)]
pub(crate) struct Options {
    /// At how many idle sandboxes to measure; 0 leaves that out
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_value = "10,100", value_parser = value_parser!(u32).range(..=i64::from(MAX_BARE_VMS)))]
    idle: Vec<u32>,
    /// How many guests run a Python script and a `git clone`; 0 leaves that out
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = value_parser!(u32).range(..=10_000))]
    workers: u32,
    /// How many files of Python's library the repository has
    #[arg(long, value_name = "COUNT", default_value_t = 500, value_parser = value_parser!(u32).range(1..=10_000))]
    files: u32,
    /// For how long the guests' memory must have stopped falling before it is measured. They report it every 2 s
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = value_parser!(u64).range(1..=600))]
    rest: u64,
}

/// What every measurement needs.
#[derive(Clone, Copy)]
struct Meter<'a> {
    bench: &'a Bench,
    rest: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
struct Idle {
    count: u32,
    /// What each adds to a node that has one sandbox.
    each_mib: Census,
    total_mib: f64,
    /// The anonymous memory of one bare VMM, and nothing else.
    bare_vmm_mib: f64,
}

#[derive(Debug, Serialize, Deserialize)]
struct Overcommit {
    count: u32,
    files: u32,
    checkout_mib: f64,
    promised_mib: f64,
    /// The whole node, less the cache and the kernel memory that were there before.
    used_mib: Census,
    total_mib: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    idle: Vec<Idle>,
    overcommit: Option<Overcommit>,
    aims: Vec<Aim>,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let mut counts: Vec<_> = options.idle.iter().copied().filter(|&count| count > 0).collect();
    counts.sort_unstable();
    counts.dedup();
    let meter = Meter { bench, rest: Duration::from_secs(options.rest) };
    let idle = if counts.is_empty() { Vec::new() } else { idle(meter, &counts).await? };
    let overcommit = if options.workers == 0 { None } else { Some(overcommit(meter, options).await?) };
    let aims = aims(bench.conditions.emulated, &idle, overcommit.as_ref());
    Ok(Report { conditions: bench.conditions.clone(), idle, overcommit, aims })
}

async fn idle(meter: Meter<'_>, counts: &[u32]) -> anyhow::Result<Vec<Idle>> {
    let bench = meter.bench;
    // The first brings the snapshot into the page cache, for all of them.
    add_idle(bench, 1).await?;
    let (first, mut each, mut made) = (at_rest(meter).await?, Vec::new(), 0);
    for &count in counts {
        say(format_args!("making {count} idle sandboxes"));
        add_idle(bench, count - std::mem::replace(&mut made, count)).await?;
        each.push(at_rest(meter).await?.each_since(first, count));
    }
    bench.kill_all().await?;

    say(format_args!("starting {made} bare VMMs"));
    let (pids, _held) = bench.unless_stopped(bench.runner.bare_vms(&bench.base, made)).await??;
    bench.unless_stopped(sleep(2 * meter.rest)).await?;
    let figures = counts.iter().zip(each).map(|(&count, each_mib)| {
        let bare_vmm_mib = anonymous_mib(&pids[..count as usize])? / f64::from(count);
        Ok(Idle { count, each_mib, total_mib: each_mib.total(), bare_vmm_mib })
    });
    figures.collect()
}

/// Each comes from the pool, as a user's would, and runs one command.
async fn add_idle(bench: &Bench, count: u32) -> anyhow::Result<()> {
    for _ in 0..count {
        bench.settle_pool(1).await?;
        bench.shell(&bench.create().await?.sandbox, FIRST_COMMAND).await?;
    }
    bench.settle_pool(0).await
}

async fn overcommit(meter: Meter<'_>, options: &Options) -> anyhow::Result<Overcommit> {
    let (bench, &Options { workers: count, files, .. }) = (meter.bench, options);
    say(format_args!("making a repository of {files} files"));
    let (bundle, checkout_mib) = repository(bench, files).await?;
    bench.kill_all().await?;
    let before = Census { runner: 0.0, store: 0.0, ..at_rest(meter).await? };

    say(format_args!("running a Python script and a `git clone` in {count} guests"));
    let (mut working, mut outcome) = (JoinSet::new(), Ok(()));
    for _ in 0..count {
        if working.len() >= bench.conditions.host.cores {
            outcome = outcome.and(working.join_next().await.expect("some are working")?);
        }
        if outcome.is_ok() {
            let (bench, bundle) = (bench.clone(), bundle.clone());
            working.spawn(async move { work(&bench, &bench.create().await?.sandbox, bundle).await });
        }
    }
    working.join_all().await.into_iter().fold(outcome, Result::and)?;

    let used_mib = at_rest(meter).await?.each_since(before, 1);
    let promised_mib = f64::from(count) * f64::from(bench.conditions.guest.memory_mib);
    Ok(Overcommit { count, files, checkout_mib, promised_mib, used_mib, total_mib: used_mib.total() })
}

/// A bundle of real source files, and the MiB that they take. Cloning it does all that a fetch does, with no network.
async fn repository(bench: &Bench, files: u32) -> anyhow::Result<(Vec<u8>, f64)> {
    let maker = bench.create().await?.sandbox;
    let script =
        format!("{} && git bundle create -q {BUNDLE} HEAD main && du -sk usr | cut -f 1", make_repository(files));
    let checkout_kib: f64 = bench.shell(&maker, &script).await?.trim().parse().context("`du` printed no size")?;
    let (mut download, mut bundle) = (bench.client.envd(&maker)?.download(BUNDLE).await?, Vec::new());
    while let Some(piece) = download.next().await? {
        bundle.extend(piece);
    }
    Ok((bundle, checkout_kib / 1024.0))
}

async fn work(bench: &Bench, sandbox: &Sandbox, bundle: Vec<u8>) -> anyhow::Result<()> {
    bench.client.envd(sandbox)?.upload(BUNDLE, bundle.into()).await?;
    bench.shell(sandbox, &format!("{SCRIPT} && git clone -q {BUNDLE} clone && rm {BUNDLE}")).await.map(drop)
}

/// Waits until every guest is idle and has given back what it will, and takes a census.
async fn at_rest(Meter { bench, rest }: Meter<'_>) -> anyhow::Result<Census> {
    let (mut fewest, mut since, mut last_mib) = (usize::MAX, Instant::now(), f64::MAX);
    loop {
        bench.unless_stopped(sleep(rest)).await?;
        let node = bench.runner.memory().await?;
        if node.unsettled < fewest {
            (fewest, since) = (node.unsettled, Instant::now());
        }
        ensure!(since.elapsed() < PATIENCE, "{fewest} guests do not become idle; see memory.idle_cpu_percent");
        let mib = anonymous_mib(&node.vmm_pids)?;
        if node.unsettled == 0 && mib >= last_mib * 0.995 {
            let data_dir = bench.data_dir.clone();
            return tokio::task::spawn_blocking(move || Census::take(&node, &data_dir)).await?;
        }
        last_mib = mib;
    }
}

/// An emulator holds its translated code, so there the aim is for what the node adds to it.
fn aims(emulated: bool, idle: &[Idle], overcommit: Option<&Overcommit>) -> Vec<Aim> {
    let of_idle = |&Idle { count, total_mib, bare_vmm_mib, .. }: &Idle| {
        let (what, bare) = if emulated { (" above the bare VMM", bare_vmm_mib) } else { ("", 0.0) };
        Aim::under(&format!("each of {count} idle sandboxes{what}"), total_mib - bare, AIM_MIB, " MiB")
            .beside([total_mib, bare_vmm_mib], "MiB")
    };
    let ratio = overcommit.filter(|_| !emulated).map(|it| it.promised_mib / it.total_mib);
    let name = format!("guest RAM promised, above {AIM_TIMES} times the host RAM used");
    let of_workers = ratio.map(|ratio| Aim::new(name, ratio, AIM_TIMES, ratio > AIM_TIMES));
    idle.iter().map(of_idle).chain(of_workers).collect()
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = ["VMMs", "runner", "store", "VM cache", "layers", "kernel", "total", "bare VMM"];
        writeln!(
            f,
            "{}\n\n{:<28}{}",
            self.conditions,
            "Host memory, MiB",
            columns.map(|it| format!("{it:>10}")).concat()
        )?;
        let mut row = |name: String, census: Census, more: &[f64]| {
            let cells: String = census.parts().iter().chain(more).map(|mib| format!("{mib:>10.1}")).collect();
            writeln!(f, "  {name:<26}{cells}")
        };
        for Idle { count, each_mib, total_mib, bare_vmm_mib } in &self.idle {
            row(format!("each of {count} idle"), *each_mib, &[*total_mib, *bare_vmm_mib])?;
        }
        if let Some(Overcommit { count, files, checkout_mib, promised_mib, used_mib, total_mib }) = self.overcommit {
            row(format!("all of {count} that worked"), used_mib, &[total_mib])?;
            writeln!(f, "\nEach ran a Python script and cloned {files} files of {checkout_mib:.1} MiB.")?;
            writeln!(
                f,
                "{promised_mib} MiB of guest RAM are {:.1} times the host RAM used.",
                promised_mib / total_mib
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_emulator_is_held_against_its_bare_self() {
        let idle = [Idle { count: 10, each_mib: Census::default(), total_mib: 12.0, bare_vmm_mib: 5.0 }];
        let verdict =
            |emulated| aims(emulated, &idle, None).iter().map(|aim| (aim.measured, aim.met)).collect::<Vec<_>>();
        assert_eq!([verdict(false), verdict(true)], [[(12.0, false)], [(7.0, true)]]);
    }
}
