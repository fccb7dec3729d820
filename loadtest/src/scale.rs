//! The cost of a placement as a cluster grows. The pool manager and PostgreSQL are real, and the runners simulated.

mod runner;

use std::{
    cell::Cell,
    fmt, fs,
    io::{BufRead, BufReader},
    net::{SocketAddr, TcpListener},
    num::NonZero,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::Args;
use futures_util::{FutureExt, future::try_join_all};
use hotbed_client::Client;
use hotbed_protocol::{
    api::{BASE_TEMPLATE, NewSandbox},
    node::REPORT_INTERVAL,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::runner::Runner;
use crate::{
    aim::Aim,
    process::{PATIENCE, Process, Scratch, command},
    say,
    stats::Summary,
};

const TOKEN: &str = "simulated";
const LIFETIME_S: u32 = 86_400;
const FLAT: f64 = 1.5;

#[derive(Args)]
pub(crate) struct Options {
    /// The sizes of the clusters
    #[arg(long, value_delimiter = ',', default_value = "100,1000")]
    nodes: Vec<NonZero<u32>>,
    /// How many sandboxes each is filled with, for each node
    #[arg(long, default_value = "100")]
    per_node: NonZero<u32>,
    /// How many creates are timed, at the start and at the end of that
    #[arg(long, default_value = "5000")]
    timed: NonZero<u32>,
    /// How many are under way at a time
    #[arg(long, default_value = "16")]
    clients: NonZero<u32>,
    /// For how long the cost of the reports alone is measured, before and after them, in seconds
    #[arg(long, default_value = "5")]
    idle_s: NonZero<u64>,
    /// A program that prints the URL of an empty database, and serves it until its input ends
    #[arg(long, value_name = "FILE", default_value = "scripts/postgres")]
    postgres: PathBuf,
    #[command(flatten)]
    scratch: Scratch,
}

#[derive(Serialize)]
pub(crate) struct Report {
    rows: Vec<Row>,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Row {
    nodes: u32,
    /// After the timed creates.
    sandboxes: u32,
    placements_per_s: f64,
    times: Summary,
    /// The pool manager's, less what the reports take in the same time.
    cpu_us_per_placement: f64,
    /// Its share of a core while nothing is created.
    cpu_for_reports: f64,
    rss_mib: u64,
}

pub(crate) async fn run(options: &Options, stop: &CancellationToken) -> anyhow::Result<Report> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let mut rows = Vec::new();
    for nodes in &options.nodes {
        let mut postgres = Command::new(&options.postgres);
        let postgres = postgres.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut postgres = postgres.with_context(|| format!("cannot run {}", options.postgres.display()))?;
        let url = postgres.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
        let measure = async { measure(options, nodes.get(), &url.context("PostgreSQL did not start")?).await };
        let measured = stop.run_until_cancelled(measure).await;
        postgres.wait()?;
        rows.extend(measured.context("stopped")??);
    }
    let cost = |row: Option<&Row>| row.map_or(f64::NAN, |row| row.cpu_us_per_placement);
    let growth = cost(rows.last()) / cost(rows.first());
    let aims = vec![Aim::at_most_times("CPU for a placement in the last row", growth, FLAT, "that in the first")];
    Ok(Report { rows, aims })
}

async fn measure(options: &Options, nodes: u32, url: &str) -> anyhow::Result<Vec<Row>> {
    let (folder, address) = (options.scratch.folder()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let mut serve = command(options.scratch.hotbed()?);
    serve.args(["pool-manager", "--listen", &address.to_string(), "--data-dir"]).arg(folder.path());
    serve.envs([("HOTBED_POOL_MANAGER_DATABASE_URL", url), ("HOTBED_CLUSTER_TOKEN", TOKEN), ("HOTBED_LOG", "warn")]);
    let mut manager = Process::spawn("the pool manager", &mut serve)?;
    let key = manager.wait_for(|| fs::read_to_string(folder.path().join("api-key")).ok())?;
    let (_tasks, runners) = start_runners(nodes, 2 * options.per_node.get(), address).await?;
    manager.until(PATIENCE, async || runners.iter().all(|runner| runner.is_heard()).then_some(())).await?;

    let client = Client::new(&format!("http://{address}"), key.trim())?;
    let (total, pid) = (nodes * options.per_node.get(), manager.id());
    let (timed, held) =
        (options.timed.get().min(total / 2).max(1), || runners.iter().map(|it| it.count()).sum::<u32>());
    let mut rows = Vec::new();
    for sandboxes in [timed, total] {
        say(format_args!("{nodes} nodes, up to {sandboxes} sandboxes"));
        create(&client, options, sandboxes.saturating_sub(timed + held())).await?;
        let idle = async || {
            let rest = tokio::time::sleep(Duration::from_secs(options.idle_s.get())).map(Ok);
            spend(pid, rest).await.map(|(cpu_s, wall_s, ())| cpu_s / wall_s)
        };
        let before = idle().await?;
        let (cpu_s, wall_s, times) = spend(pid, create(&client, options, timed)).await?;
        let cpu_for_reports = (before + idle().await?) / 2.0;
        ensure!(runners.iter().all(|runner| runner.is_heard()), "the pool manager has refused a report");
        rows.push(Row {
            nodes,
            sandboxes: held(),
            placements_per_s: f64::from(timed) / wall_s,
            times: Summary::of(times).context("nothing was timed")?,
            cpu_us_per_placement: (cpu_s - cpu_for_reports * wall_s) * 1e6 / f64::from(timed),
            cpu_for_reports,
            rss_mib: (proc_field(pid, "statm", 1)? * rustix::param::page_size() as u64) >> 20,
        });
    }
    Ok(rows)
}

async fn start_runners(
    count: u32,
    max_sandboxes: u32,
    manager: SocketAddr,
) -> anyhow::Result<(JoinSet<()>, Vec<std::sync::Arc<Runner>>)> {
    let (mut tasks, mut runners) = (JoinSet::new(), Vec::new());
    let client = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).build()?;
    for place in 0..count {
        let (runner, serving) = Runner::bind(max_sandboxes).await?;
        tasks.spawn(serving);
        tasks.spawn(runner.clone().keep_reporting(client.clone(), manager, REPORT_INTERVAL * place / count));
        runners.push(runner);
    }
    Ok((tasks, runners))
}

async fn create(client: &Client, options: &Options, count: u32) -> anyhow::Result<Vec<Duration>> {
    let new = NewSandbox { template_id: BASE_TEMPLATE.into(), timeout: Some(LIFETIME_S), ..Default::default() };
    let left = Cell::new(count);
    let work = async |_| {
        let mut times = Vec::new();
        while left.replace(left.get().saturating_sub(1)) > 0 {
            let began = Instant::now();
            client.create(&new).await?;
            times.push(began.elapsed());
        }
        anyhow::Ok(times)
    };
    Ok(try_join_all((0..options.clients.get()).map(work)).await?.concat())
}

/// The seconds of a process's CPU and of the clock that pass during `work`, and its outcome.
async fn spend<T>(pid: u32, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<(f64, f64, T)> {
    let ticks = || anyhow::Ok(proc_field(pid, "stat", 13)? + proc_field(pid, "stat", 14)?);
    let (before, began) = (ticks()?, Instant::now());
    let outcome = work.await?;
    let cpu_s = (ticks()? - before) as f64 / rustix::param::clock_ticks_per_second() as f64;
    Ok((cpu_s, began.elapsed().as_secs_f64(), outcome))
}

fn proc_field(pid: u32, file: &str, place: usize) -> anyhow::Result<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    Ok(text.split_whitespace().nth(place).with_context(|| format!("/proc/{pid}/{file} is too short"))?.parse()?)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "A real pool manager and PostgreSQL. The runners are simulated, and start no VM.\n")?;
        writeln!(f, " nodes  sandboxes  placements/s   p50 ms   p99 ms  CPU µs each  cores for reports  RSS MiB")?;
        for Row { nodes, sandboxes, placements_per_s, times, cpu_us_per_placement, cpu_for_reports, rss_mib } in
            &self.rows
        {
            write!(f, "{nodes:>6}{sandboxes:>11}{placements_per_s:>14.0}{:>9.1}{:>9.1}", times.p50_ms, times.p99_ms)?;
            writeln!(f, "{cpu_us_per_placement:>13.0}{cpu_for_reports:>19.2}{rss_mib:>9}")?;
        }
        self.aims.iter().try_for_each(|aim| write!(f, "\n{aim}"))
    }
}
