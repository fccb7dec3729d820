//! The store's throughput beside `qemu-storage-daemon`'s, each serving a stack of the same layers as a FUSE file.
//!
//! Both files are opened with `O_DIRECT`, so that every request reaches its server. Both servers find their layers in
//! the host's page cache, and neither flushes. So this compares the servers, and not the host's disk.

mod content;
mod load;
mod qcow2;
mod store;

use std::{
    fmt,
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use clap::Args;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use self::{
    content::Content,
    load::{Device, Load},
    qcow2::Daemon,
    store::Store,
};
use crate::{aim::Aim, host::Host, outcome::Findings, say, site::Site, stats::median};

const AIM: f64 = 1.5;
const NAMES: [&str; 2] = ["qemu-storage-daemon", "the store"];

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// The disk's size in MiB. Four times as much must fit in the page cache
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    size: u64,
    /// How deep the stacks are
    #[arg(long, value_delimiter = ',', default_value = "1,16", value_parser = clap::value_parser!(u8).range(1..=64))]
    layers: Vec<u8>,
    /// Which loads to run
    #[arg(long, value_delimiter = ',', default_value = "read,random-read,write,random-write")]
    loads: Vec<Load>,
    /// How many requests are under way at a time
    #[arg(long, value_delimiter = ',', default_value = "1,4")]
    jobs: Vec<NonZero<u8>>,
    /// How long each run lasts. One that writes also ends when it has covered the disk
    #[arg(long, default_value = "1000")]
    run_ms: NonZero<u32>,
    /// How many runs each figure is the median of
    #[arg(long, default_value = "5")]
    rounds: NonZero<u32>,
    /// How qemu-storage-daemon reads its files [default: io_uring where that works]
    #[arg(long, value_parser = ["io_uring", "threads"])]
    aio: Option<String>,
}

/// Serves one disk at a time.
trait Server {
    /// Puts an empty writable layer on those that are sealed, and returns the file that shows them all.
    fn open(&mut self) -> anyhow::Result<PathBuf>;
    /// Takes the file away, and seals its writable layer or else drops it.
    fn close(&mut self, seal: bool) -> anyhow::Result<()>;
}

#[derive(Serialize)]
pub(crate) struct Report {
    host: Host,
    baseline: String,
    size_mib: u64,
    run_ms: u32,
    rounds: u32,
    cases: Vec<Case>,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Case {
    layers: u8,
    load: Load,
    jobs: u8,
    request_bytes: usize,
    baseline_mib_per_s: f64,
    store_mib_per_s: f64,
    ratio: f64,
}

pub(crate) fn run(options: &Options, Site { scratch, stop, .. }: &Site) -> anyhow::Result<Report> {
    let (mut cases, mut baseline) = (Vec::new(), String::new());
    for &layers in &options.layers {
        let folder = scratch.folder()?;
        let content = Content::new(options.size << 20, layers);
        let mut daemon = Daemon::start(&folder.path().join("qcow2"), content.size, options.aio.as_deref())?;
        let mut store = Store::start(&scratch.hotbed()?, &folder.path().join("store"), content.size)?;
        let mut servers: [&mut dyn Server; 2] = [&mut daemon, &mut store];
        say(format_args!("Writing {layers} layers..."));
        for (server, name) in servers.iter_mut().zip(NAMES) {
            for layer in 0..layers {
                with_device(*server, true, &content, stop, |device| device.write_layer(layer)).context(name)?;
            }
        }
        for &load in &options.loads {
            for jobs in &options.jobs {
                say(format_args!("Running {load:?}, {jobs} at a time..."));
                cases.push(compare(&mut servers, &content, load, jobs.get(), options, stop)?);
            }
        }
        baseline = daemon.description();
    }
    let aim =
        |case: &Case| Aim::at_least(&case.to_string(), [case.store_mib_per_s, case.baseline_mib_per_s], "MiB/s", AIM);
    let (aims, run_ms, rounds) = (cases.iter().map(aim).collect(), options.run_ms.get(), options.rounds.get());
    Ok(Report { host: Host::this(), baseline, size_mib: options.size, run_ms, rounds, cases, aims })
}

fn compare(
    servers: &mut [&mut dyn Server; 2],
    content: &Content,
    load: Load,
    jobs: u8,
    options: &Options,
    stop: &CancellationToken,
) -> anyhow::Result<Case> {
    let (mut rates, length) = ([Vec::new(), Vec::new()], Duration::from_millis(options.run_ms.get().into()));
    for round in 0..options.rounds.get() {
        // They take turns to go first, so that neither gains from a drift in the host's speed.
        for which in if round % 2 == 0 { [0, 1] } else { [1, 0] } {
            let rate = with_device(servers[which], false, content, stop, |device| device.run(load, jobs, length));
            rates[which].push(rate.context(NAMES[which])?);
        }
    }
    let [baseline_mib_per_s, store_mib_per_s] = rates.map(median);
    let (layers, request_bytes, ratio) = (content.layers, load.request_bytes(), store_mib_per_s / baseline_mib_per_s);
    Ok(Case { layers, load, jobs, request_bytes, baseline_mib_per_s, store_mib_per_s, ratio })
}

fn with_device<T>(
    server: &mut dyn Server,
    seal: bool,
    content: &Content,
    stop: &CancellationToken,
    work: impl FnOnce(&Device<'_>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let outcome = work(&Device::open(&server.open()?, content, stop)?)?;
    server.close(seal).map(|()| outcome)
}

/// Takes away a FUSE mount whose server may have died.
fn unmount(path: &Path) {
    let _ = rustix::mount::unmount(path, rustix::mount::UnmountFlags::DETACH);
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, depth {}, {} at a time", self.load, self.layers, self.jobs)
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, baseline, size_mib, run_ms, rounds, cases, .. } = self;
        writeln!(f, "Host:     {host}\nBaseline: {baseline}")?;
        writeln!(f, "Disk:     {size_mib} MiB; medians of {rounds} runs of {run_ms} ms\n")?;
        writeln!(f, "{:<38}{:>8}{:>16}{:>14}{:>8}", "", "KiB", "baseline MiB/s", "store MiB/s", "ratio")?;
        for case @ Case { request_bytes, baseline_mib_per_s: baseline, store_mib_per_s: store, ratio, .. } in cases {
            writeln!(f, "{:<38}{:>8}{baseline:>16.1}{store:>14.1}{ratio:>8.2}", case.to_string(), request_bytes >> 10)?;
        }
        Ok(())
    }
}
