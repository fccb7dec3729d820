//! Every benchmark, and what each runs on.

use clap::Subcommand;

use crate::{
    command, create, density, disk, fork, functions, growth, lazy, outcome::Outcome, pause, peers, pools, proxy, rl,
    scale, site::Site,
};

#[derive(Subcommand)]
pub(crate) enum Benchmark {
    /// Time create, and create through to the first output, beside the bare VMM's restore
    Create(create::Options),
    /// Time a trivial command and file transfers through the edge, beside the same straight to envd
    Command(command::Options),
    /// Time pause, its way to the disk, and resume, beside the bare VMM's restore
    Pause(pause::Options),
    /// Time how long a fork or a snapshot stops its source, beside the bare VMM's capture, and sum the children's memory
    Fork(fork::Options),
    /// Time those stops with four times the guest RAM, beside the usual. It starts its own nodes
    Ram(fork::Options),
    /// Count rollouts a minute from forks of a prepared repository, beside a boot and a set-up for each
    Rl(rl::Options),
    /// Time create, list and route with ten times the sandboxes, and with ten times the templates
    Growth(growth::Options),
    /// Time a function's first request beside booting and initialising it, then a burst and a deploy under load
    Functions(functions::Options),
    /// Measure the host memory of idle sandboxes beside the bare VMM's, and of guests that have worked
    Density(density::Options),
    /// Measure the edge's throughput and latency beside nginx's, on the same upstream
    Proxy(proxy::Options),
    /// Measure the store's throughput beside qemu-storage-daemon's. It needs no node
    Disk(disk::Options),
    /// Time an empty node's start of a large template from S3, beside a download first. It starts its own nodes
    Lazy(lazy::Options),
    /// Count what several empty runners read from S3 with peers, beside what one reads. It starts its own cluster
    Peers(peers::Options),
    /// Simulate the sizing of a pool on steady, bursty and daily demand, beside fixed pools. It needs no node
    Pools(pools::Options),
    /// Time placement by a real pool manager and PostgreSQL, on simulated runners. It needs no node
    Scale(scale::Options),
}

impl Benchmark {
    /// Whether it looks into the one process of `hotbed up`, and so cannot measure a cluster.
    pub(crate) fn needs_single_node(&self) -> bool {
        matches!(self, Self::Density(_) | Self::Proxy(_))
    }

    pub(crate) async fn run(&self, site: &Site) -> anyhow::Result<Outcome> {
        match self {
            Self::Create(options) => Outcome::of(&site.bench(async |bench| create::run(bench, options).await).await?),
            Self::Command(options) => Outcome::of(&site.bench(async |bench| command::run(bench, options).await).await?),
            Self::Pause(options) => Outcome::of(&site.bench(async |bench| pause::run(bench, options).await).await?),
            Self::Fork(options) => Outcome::of(&site.bench(async |bench| fork::run(bench, options).await).await?),
            Self::Ram(options) => Outcome::of(&fork::with_more_ram(site, options).await?),
            Self::Rl(options) => Outcome::of(&site.bench(async |bench| rl::run(bench, options).await).await?),
            Self::Growth(options) => Outcome::of(&site.bench(async |bench| growth::run(bench, options).await).await?),
            Self::Functions(options) => {
                Outcome::of(&site.bench(async |bench| functions::run(bench, options, &site.scratch).await).await?)
            }
            Self::Density(options) => Outcome::of(&site.bench(async |bench| density::run(bench, options).await).await?),
            Self::Proxy(options) => Outcome::of(&site.bench(async |bench| proxy::run(bench, options).await).await?),
            Self::Disk(options) => {
                let (options, site) = (options.clone(), site.clone());
                Outcome::of(&tokio::task::spawn_blocking(move || disk::run(&options, &site)).await??)
            }
            // Every server of theirs stops when it is dropped, so they can be cut off anywhere.
            Self::Lazy(options) => Outcome::of(&site.unless_stopped(lazy::run(site, options)).await?),
            Self::Peers(options) => Outcome::of(&site.unless_stopped(peers::run(site, options)).await?),
            Self::Pools(options) => Outcome::of(&pools::run(options)),
            Self::Scale(options) => Outcome::of(&scale::run(options, site).await?),
        }
    }
}
