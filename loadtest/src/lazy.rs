//! How soon an empty node runs `import numpy` in a large template from S3, beside one that downloads it first.
//!
//! One node builds the template and is then deleted. Each start that is timed has a new node, which is given nothing
//! but a copy of that one's catalog.

mod heirs;
mod template;

use std::{fmt, num::NonZero, path::PathBuf, time::Instant};

use anyhow::{Context, ensure};
use clap::Args;
use hotbed_protocol::{SnapshotId, api::NewSandbox};
use serde::Serialize;

use self::heirs::Heirs;
use crate::{
    aim::Aim,
    bench::{LIFETIME_S, shell},
    host::Host,
    outcome::Findings,
    process::fixture,
    runner::Runner,
    s3::{self, Link, S3, Shape},
    say,
    site::Site,
    stats::median,
};

const COMMAND: &str = "python3 -c 'import numpy'";
/// What a cache holds beside the files, so that the baseline has room for the whole template.
const SPARE_CACHE_MIB: u64 = 8192;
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
    #[command(flatten)]
    s3: s3::Options,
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

pub(crate) async fn run(site: &Site, options: &Options) -> anyhow::Result<Report> {
    let (mut nodes, files_mib, numpy) = (site.nodes()?, options.size.get(), fixture(&options.numpy, "numpy", "site")?);
    let s3 = S3::start(&options.s3, &mut nodes).await?;
    nodes.variables.push(("HOTBED_CACHE_SIZE_MIB", (2 * u64::from(files_mib) + SPARE_CACHE_MIB).to_string()));

    say(format_args!("Building a template with {files_mib} MiB of files..."));
    let builder = nodes.up(nodes.data_dir()?).await?;
    template::build(&nodes.hotbed, &builder, nodes.folder.path(), &numpy, files_mib).await?;
    let runner = Runner::find(builder.server.data_dir.path())?;
    let held = runner.report().await?;
    let snapshot = held.snapshots.into_iter().find(|it| it.builtin.is_none()).context("the build left no snapshot")?.id;
    let template_mib = runner.repository_bytes(&snapshot).await? as f64 / MIB;
    ensure!(template_mib > files_mib.into(), "the template takes only {template_mib:.0} MiB, so its files compress");
    let heirs = Heirs::of(&nodes, builder.server)?;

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
                let start = start(&heirs, &s3.link, shape, downloads.then_some(&snapshot), files_mib).await?;
                starts[usize::from(downloads)].push(start);
            }
        }
        let [lazy, baseline] = starts.map(|starts| Start::median(&starts));
        links.push(Compared { shape, lazy, baseline });
    }
    let aims = links.iter().flat_map(|Compared { shape, lazy, baseline }| {
        let (name, fetched) = (name(*shape), [lazy.fetched_mib, baseline.fetched_mib]);
        [
            Aim::under(&format!("{name}: fetched"), 100.0 * fetched[0] / fetched[1], 10.0, "%").beside(fetched, "MiB"),
            Aim::faster(&format!("{name}: imported"), [lazy.imported_s, baseline.imported_s], "s", 5.0),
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
    heirs: &Heirs<'_>,
    link: &Link,
    shape: Option<Shape>,
    download: Option<&SnapshotId>,
    files_mib: u32,
) -> anyhow::Result<Start> {
    let (before, node) = (link.received(), heirs.start().await?);
    link.until_quiet().await?;
    link.set(shape);

    let begun = Instant::now();
    if let Some(snapshot) = download {
        Runner::find(node.server.data_dir.path())?.fetch(snapshot).await?;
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

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vmm, emulated, host, files_mib, template_mib, rounds, links, .. } = self;
        writeln!(f, "VMM:      {vmm}, {}", if *emulated { "emulated" } else { "on KVM" })?;
        writeln!(f, "Host:     {host}")?;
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
        Ok(())
    }
}
