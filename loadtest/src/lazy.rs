//! How soon an empty node runs `import numpy` in a large template from S3, beside one that downloads it first.
//!
//! One node builds the template and is then deleted. Each start that is timed has a new node, which is given nothing
//! but a copy of that one's catalog.

mod link;
mod node;
mod seaweed;
mod template;

use std::{fmt, num::NonZero, path::PathBuf, time::Instant};

use anyhow::{Context, ensure};
use clap::Args;
use hotbed_protocol::{SnapshotId, api::NewSandbox};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use self::{
    link::{Link, Shape},
    node::Nodes,
    seaweed::Seaweed,
};
use crate::{
    aim::Aim,
    bench::{INTERRUPTED, LIFETIME_S, shell},
    host::Host,
    process::{Scratch, fixture},
    say,
    stats::median,
};

const COMMAND: &str = "python3 -c 'import numpy'";
const MIB: f64 = (1 << 20) as f64;

#[derive(Args)]
pub(crate) struct Options {
    /// How many MiB of incompressible files the template has
    #[arg(long, default_value = "2048")]
    size: NonZero<u32>,
    /// How many starts each figure is the median of
    #[arg(long, default_value = "3")]
    rounds: NonZero<u32>,
    /// The bandwidth of a second link to measure over, beside plain loopback. 0 leaves that out
    #[arg(long, default_value_t = 1000)]
    mbit: u32,
    /// What that link adds to each request
    #[arg(long, default_value_t = 10)]
    latency_ms: u32,
    /// An unpacked numpy wheel for the guest's Python [default: what scripts/fixture-numpy makes]
    #[arg(long, value_name = "DIR")]
    numpy: Option<PathBuf>,
    /// SeaweedFS's binary [default: what scripts/fixture-seaweedfs installs]
    #[arg(long, value_name = "FILE")]
    weed: Option<PathBuf>,
    #[command(flatten)]
    scratch: Scratch,
}

#[derive(Serialize)]
pub(crate) struct Report {
    vmm: String,
    emulated: bool,
    host: Host,
    files_mib: u32,
    /// All of the template as it lies in the bucket: its disk with `base`'s files, and its memory.
    template_mib: f64,
    rounds: u32,
    links: Vec<Compared>,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Compared {
    /// None for plain loopback.
    shape: Option<Shape>,
    lazy: Start,
    baseline: Start,
}

/// The times run from the first call.
#[derive(Serialize)]
struct Start {
    created_s: f64,
    imported_s: f64,
    /// All that S3 has sent the node, from its own start until it is quiet after the import.
    fetched_mib: f64,
}

pub(crate) async fn run(options: &Options, stop: &CancellationToken) -> anyhow::Result<Report> {
    // Every server stops when it is dropped, so this can be cut off anywhere.
    stop.run_until_cancelled(measure(options)).await.context(INTERRUPTED)?
}

async fn measure(options: &Options) -> anyhow::Result<Report> {
    let (folder, hotbed, files_mib) = (options.scratch.folder()?, options.scratch.hotbed()?, options.size.get());
    let numpy = fixture(&options.numpy, "numpy", "site")?;
    let seaweed = Seaweed::start(&fixture(&options.weed, "seaweedfs", "bin/weed")?, &folder.path().join("s3")).await?;
    let link = Link::open(seaweed.address)?;
    let nodes = Nodes::new(&hotbed, folder.path(), link.address, files_mib)?;

    say(format_args!("Building a template with {files_mib} MiB of files..."));
    let builder = nodes.start().await?;
    template::build(&hotbed, &builder, folder.path(), &numpy, files_mib).await?;
    let held = builder.runner.report().await?;
    let snapshot = held.snapshots.into_iter().find(|it| it.builtin.is_none()).context("the build left no snapshot")?.id;
    let template_mib = builder.runner.repository_bytes(&snapshot).await? as f64 / MIB;
    ensure!(template_mib > files_mib.into(), "the template takes only {template_mib:.0} MiB, so its files compress");
    nodes.inherit_from(builder)?;

    let shaped = NonZero::new(options.mbit).map(|mbit| Shape { mbit, latency_ms: options.latency_ms });
    let mut links = Vec::new();
    for shape in [None].into_iter().chain(shaped.map(Some)) {
        let mut starts = [Vec::new(), Vec::new()];
        for round in 0..options.rounds.get() {
            // They take turns to go first, so that neither gains from a drift in the host's speed.
            for downloads in [round % 2 == 1, round % 2 == 0] {
                say(format_args!(
                    "{}: starting {}...",
                    name(shape),
                    if downloads { "after a download" } else { "lazily" }
                ));
                let start = start(&nodes, &link, shape, downloads.then_some(&snapshot), files_mib).await?;
                starts[usize::from(downloads)].push(start);
            }
        }
        let [lazy, baseline] = starts.map(|starts| Start::median(&starts));
        links.push(Compared { shape, lazy, baseline });
    }
    let aims = links.iter().flat_map(|Compared { shape, lazy, baseline }| {
        let (name, gain) = (name(*shape), baseline.imported_s / lazy.imported_s);
        [
            Aim::under_percent(&format!("{name}: fetched"), 100.0 * lazy.fetched_mib / baseline.fetched_mib, 10.0),
            Aim::at_least_times(&format!("{name}: speed"), gain, 5.0, "the baseline's"),
        ]
    });
    let (aims, rounds) = (aims.collect(), options.rounds.get());
    Ok(Report {
        vmm: held.vmm,
        emulated: held.emulated,
        host: Host::this(),
        files_mib,
        template_mib,
        rounds,
        links,
        aims,
    })
}

async fn start(
    nodes: &Nodes,
    link: &Link,
    shape: Option<Shape>,
    download: Option<&SnapshotId>,
    files_mib: u32,
) -> anyhow::Result<Start> {
    let (before, node) = (link.received(), nodes.start().await?);
    link.until_quiet().await?;
    link.set(shape);

    let begun = Instant::now();
    if let Some(snapshot) = download {
        node.runner.fetch(snapshot).await?;
    }
    let new = NewSandbox { template_id: template::NAME.into(), timeout: Some(LIFETIME_S), ..NewSandbox::default() };
    let sandbox = node.client.create(&new).await.context("a create failed")?.sandbox;
    let created_s = begun.elapsed().as_secs_f64();
    shell(&node.client, &sandbox, COMMAND).await?;
    let imported_s = begun.elapsed().as_secs_f64();

    link.until_quiet().await?;
    let fetched_mib = (link.received() - before) as f64 / MIB;
    link.set(None);
    template::check(&node.client, &sandbox, files_mib).await?;
    node.client.kill(&sandbox.sandbox_id).await?;
    Ok(Start { created_s, imported_s, fetched_mib })
}

impl Start {
    fn median(starts: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(starts.iter().map(figure).collect());
        Self {
            created_s: of(|it| it.created_s),
            imported_s: of(|it| it.imported_s),
            fetched_mib: of(|it| it.fetched_mib),
        }
    }
}

fn name(shape: Option<Shape>) -> String {
    shape.map_or("Loopback".into(), |Shape { mbit, latency_ms }| format!("{mbit} Mbit/s, {latency_ms} ms"))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vmm, emulated, host, files_mib, template_mib, rounds, links, aims } = self;
        writeln!(f, "VMM:      {vmm}, {}", if *emulated { "emulated" } else { "not emulated" })?;
        writeln!(f, "Host:     {}, {} cores", host.cpu_model, host.cores)?;
        writeln!(
            f,
            "Template: {template_mib:.0} MiB in S3, with {files_mib} MiB of files; medians of {rounds} starts"
        )?;
        for Compared { shape, lazy, baseline } in links {
            writeln!(f, "\n{:<38}{:>12}{:>12}{:>14}", name(*shape), "created s", "imported s", "fetched MiB")?;
            for (name, start) in [("download, then start (baseline)", baseline), ("lazy", lazy)] {
                let Start { created_s, imported_s, fetched_mib } = start;
                writeln!(f, "  {name:<36}{created_s:>12.2}{imported_s:>12.2}{fetched_mib:>14.1}")?;
            }
        }
        writeln!(f)?;
        aims.iter().try_for_each(|aim| writeln!(f, "{aim}"))
    }
}
