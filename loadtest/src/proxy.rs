//! The edge's throughput and latency beside nginx's, on one upstream.
//!
//! A guest would be slower than either proxy, and hide what they cost. So the upstream is a native server that takes a
//! sandbox's address in that sandbox's network namespace. The edge reaches it as it reaches any guest. nginx runs in
//! the namespace too, and listens on a socket of the host's, so that both proxies have the same two hops.

mod cores;
mod nginx;
mod stage;
mod wrk;

use std::{fmt, net::SocketAddr, num::NonZero, path::PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use hotbed_protocol::guest::GUEST_ADDR;
use serde::Serialize;

use self::{
    cores::Cores,
    nginx::{Nginx, UPSTREAM_PORT},
    stage::{Stage, cpu_seconds},
    wrk::Figures,
};
use crate::{
    aim::Aim,
    bench::{Bench, Conditions},
    outcome::{Findings, Plot},
    pace, say,
    stats::{self, Summary},
};

const AIM: f64 = 1.1;

#[derive(Args)]
pub(crate) struct Options {
    /// How long each run lasts
    #[arg(long, default_value = "3")]
    seconds: NonZero<u32>,
    /// How many runs each figure is the median of
    #[arg(long, default_value = "5")]
    rounds: NonZero<u32>,
    /// Which loads to run
    #[arg(long, value_delimiter = ',', default_value = "small,serial,fresh,large,routed")]
    loads: Vec<Load>,
    /// Requests a second for the latencies on schedule, from 0.01 to 10000
    #[arg(long, default_value_t = 2000.0, value_parser = pace::rate)]
    rate: f64,
    /// The nginx binary [default: nginx/nginx in this program's target folder, else nginx in PATH]
    #[arg(long, value_name = "FILE")]
    nginx: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
enum Load {
    /// 128 bytes on 64 kept connections
    Small,
    /// 128 bytes on one kept connection
    Serial,
    /// 128 bytes on 64 connections, a new one for each request
    Fresh,
    /// 1 MiB on 8 kept connections
    Large,
    /// As small, but by E2B's headers
    Routed,
}

impl Load {
    fn reply_bytes(self) -> usize {
        if self == Self::Large { 1 << 20 } else { 128 }
    }

    fn connections(self) -> u32 {
        match self {
            Self::Small | Self::Fresh | Self::Routed => 64,
            Self::Serial => 1,
            Self::Large => 8,
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    nginx_version: String,
    /// Of the edge, and as many workers of nginx.
    threads: usize,
    proxy_cores: usize,
    seconds: u32,
    rounds: u32,
    loads: Vec<Compared>,
    paced: Paced,
    aims: Vec<Aim>,
}

/// Small requests on schedule. wrk sends none while it waits, so its latencies leave queueing out.
#[derive(Serialize)]
struct Paced {
    rate_per_s: f64,
    nginx: Summary,
    edge: Summary,
}

#[derive(Serialize)]
struct Compared {
    load: Load,
    reply_bytes: usize,
    connections: u32,
    /// With no proxy.
    upstream: Figures,
    nginx: Figures,
    edge: Figures,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let data_dir = &bench.data_dir;
    let endpoint = std::fs::read_to_string(data_dir.join("endpoint")).context("cannot read the node's endpoint")?;
    let edge: SocketAddr = (endpoint.trim().strip_prefix("http://").and_then(|address| address.parse().ok()))
        .context("this benchmark needs a node that serves plain HTTP")?;
    let node = stage::node_pid(data_dir).await?;
    let sandbox = bench.create().await?.sandbox.sandbox_id;
    let stage = Stage::set(bench.namespace_of(&sandbox)?, &bench.name, Cores::share_out(node)?).await?;
    let threads = stage.cores.edge_threads();

    let program = options.nginx.clone().unwrap_or_else(nginx::default_program);
    let nginx_version = nginx::version(&program).await?;
    let sizes: Vec<_> = options.loads.iter().chain([&Load::Small]).map(|load| load.reply_bytes()).collect();
    let upstream = Nginx::upstream(&stage, &program, &sizes).await?;
    let (nginx, nginx_address) = Nginx::proxy(&stage, &program, threads).await?;
    let host = format!("{UPSTREAM_PORT}-{sandbox}.localhost");
    let targets =
        [(SocketAddr::from((GUEST_ADDR, UPSTREAM_PORT)), upstream.pid()), (nginx_address, nginx.pid()), (edge, node)];

    let (mut loads, http) = (Vec::new(), reqwest::Client::builder().no_proxy().build()?);
    for &load in &options.loads {
        say(format_args!("Running {load:?}..."));
        for (address, _) in &targets[1..] {
            check_reply(&http, *address, &host, load.reply_bytes()).await?;
        }
        let mut runs = [const { Vec::new() }; 3];
        for round in 0..options.rounds.get() {
            // The proxies take turns to go first, so that neither gains from a drift in the host's speed.
            for which in if round % 2 == 0 { [0, 1, 2] } else { [0, 2, 1] } {
                let (address, pid) = targets[which];
                let (is_nginx, inside) = (pid != node, which == 0);
                let before = cpu_seconds(pid, is_nginx)?;
                let run = wrk::run(&stage, inside, address, &sandbox, load, options.seconds.get());
                let run = bench.unless_stopped(run).await??;
                runs[which].push(run.figures(cpu_seconds(pid, is_nginx)? - before));
            }
        }
        let [upstream, nginx, edge] = runs.map(|runs| Figures::median(&runs));
        loads.push(Compared {
            load,
            reply_bytes: load.reply_bytes(),
            connections: load.connections(),
            upstream,
            nginx,
            edge,
        });
    }
    let count = (options.rate * f64::from(options.seconds.get())).ceil() as u32;
    let paced = async |address| {
        let get = async || check_reply(&http, address, &host, Load::Small.reply_bytes()).await;
        pace::time(options.rate, count, &bench.stop, get).await
    };
    let paced = Paced { rate_per_s: options.rate, nginx: paced(nginx_address).await?, edge: paced(edge).await? };

    let aims = loads.iter().flat_map(|Compared { load, nginx, edge, .. }| {
        [
            Aim::at_least(
                &format!("{load:?}: throughput"),
                [edge.requests_per_s, nginx.requests_per_s],
                "a second",
                AIM,
            ),
            Aim::at_most(&format!("{load:?}: p99"), [edge.p99_ms, nginx.p99_ms], "ms", 1.0),
        ]
    });
    let (conditions, seconds, rounds) = (bench.conditions.clone(), options.seconds.get(), options.rounds.get());
    let proxy_cores = stage.cores.proxy.split(',').count();
    Ok(Report { conditions, nginx_version, threads, proxy_cores, seconds, rounds, aims: aims.collect(), loads, paced })
}

/// wrk does not look at bodies.
async fn check_reply(http: &reqwest::Client, address: SocketAddr, host: &str, len: usize) -> anyhow::Result<()> {
    let request = http.get(format!("http://{address}/{len}"));
    let body = request.header("host", host).send().await?.bytes().await?;
    let start = String::from_utf8_lossy(&body[..body.len().min(200)]).into_owned();
    ensure!(body == nginx::content(len), "{address} does not pass on the upstream's reply: {start:?}");
    Ok(())
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        let Paced { rate_per_s, nginx, edge } = self.paced;
        vec![Plot::new(
            format!("Small: {rate_per_s} a second"),
            [("nginx (baseline)", Some(nginx)), ("edge", Some(edge))],
        )]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { conditions: Conditions { host, .. }, nginx_version, threads, seconds, rounds, .. } = self;
        writeln!(f, "Host:  {host}; the proxy has {}, and wrk and the upstream the rest", self.proxy_cores)?;
        writeln!(f, "Proxy: {threads} threads or workers; {nginx_version}; medians of {rounds} runs of {seconds} s")?;
        for Compared { load, reply_bytes, connections, upstream, nginx, edge } in &self.loads {
            let title = format!("{load:?}: {reply_bytes} bytes, {connections} at a time");
            writeln!(f, "\n{title:<38}{:>12}{:>10}{:>10}{:>16}", "requests/s", "p50 ms", "p99 ms", "CPU us/request")?;
            for (name, figures) in [("upstream alone", upstream), ("nginx (baseline)", nginx), ("edge", edge)] {
                let Figures { requests_per_s, p50_ms, p99_ms, cpu_us_per_request: cpu } = figures;
                writeln!(f, "  {name:<36}{requests_per_s:>12.0}{p50_ms:>10.3}{p99_ms:>10.3}{cpu:>16.1}")?;
            }
        }
        self.plots().iter().try_for_each(|plot| stats::table(f, plot))
    }
}
