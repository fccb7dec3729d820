//! The cost of a placement as a cluster grows. The pool manager and PostgreSQL are real, and the runners simulated.

mod meter;
mod runner;

use std::{
    cell::Cell,
    fmt, fs,
    io::{BufRead, BufReader, Write},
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

use self::{
    meter::{Meter, Spent},
    runner::Runner,
};
use crate::{
    aim::Aim,
    outcome::{Findings, Plot},
    pace,
    process::{PATIENCE, Process, command},
    say,
    site::Site,
    stats::{self, Summary},
};

const TOKEN: &str = "simulated";
const LIFETIME_S: u32 = 86_400;
const FLAT: f64 = 1.2;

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
    /// Further creates on schedule, at half of that rate. Only a cluster's last row has them.
    paced: Option<Summary>,
    /// The pool manager's, less what as many reports take as came in the same time.
    cpu_us_per_placement: f64,
    postgres_us_per_placement: f64,
    /// Those that are answered while nothing is created. Each runner sends one a second, unless it has to wait.
    reports_per_s: f64,
    /// Its share of a core while nothing is created.
    cpu_for_reports: f64,
    rss_mib: u64,
}

pub(crate) async fn run(options: &Options, site: &Site) -> anyhow::Result<Report> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let mut rows = Vec::new();
    for nodes in &options.nodes {
        let mut postgres = Command::new(&options.postgres);
        let postgres = postgres.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut postgres = postgres.with_context(|| format!("cannot run {}", options.postgres.display()))?;
        let mut greet = || {
            postgres.stdin.as_ref()?.write_all(b"pid\n").ok()?;
            let mut lines = BufReader::new(postgres.stdout.take()?).lines().map_while(Result::ok);
            Some((lines.next()?, lines.next()?.parse().ok()?))
        };
        let database = greet().context("PostgreSQL did not start");
        let measure = async { measure(options, site, nodes.get(), database?).await };
        let measured = site.unless_stopped(measure).await;
        postgres.wait()?;
        rows.extend(measured?);
    }
    let stays_flat = |whose: &str, cost: fn(&Row) -> f64| {
        // A cost that is lost in that of the reports shows nothing.
        let [first, last] = [rows.first(), rows.last()].map(|row| row.map(cost).filter(|cost| *cost > 0.0));
        let pair = last.zip(first).map_or([f64::INFINITY, 1.0], Into::into);
        Aim::at_most(&format!("{whose} CPU for a placement in the last row, beside the first"), pair, "µs", FLAT)
    };
    let aims = vec![
        stays_flat("the pool manager's", |row| row.cpu_us_per_placement),
        stays_flat("PostgreSQL's", |row| row.postgres_us_per_placement),
    ];
    Ok(Report { rows, aims })
}

async fn measure(
    options: &Options,
    site: &Site,
    nodes: u32,
    (url, postgres): (String, u32),
) -> anyhow::Result<Vec<Row>> {
    let (folder, address) = (site.scratch.folder()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let mut serve = command(site.scratch.hotbed()?);
    serve.args(["pool-manager", "--listen", &address.to_string(), "--data-dir"]).arg(folder.path());
    serve.envs([("HOTBED_POOL_MANAGER_DATABASE_URL", &*url), ("HOTBED_CLUSTER_TOKEN", TOKEN), ("HOTBED_LOG", "warn")]);
    let mut manager = Process::spawn("the pool manager", &mut serve)?;
    let key = manager.wait_for(|| fs::read_to_string(folder.path().join("api-key")).ok())?;
    let (_tasks, runners) = start_runners(nodes, 2 * options.per_node.get(), address).await?;
    manager.until(PATIENCE, async || runners.iter().all(|runner| runner.is_heard()).then_some(())).await?;

    let client = Client::new(&format!("http://{address}"), key.trim())?;
    let (total, meter) = (nodes * options.per_node.get(), Meter { manager: manager.id(), postgres, runners: &runners });
    let (timed, held) =
        (options.timed.get().min(total / 2).max(1), || runners.iter().map(|it| it.count()).sum::<u32>());
    let mut rows = Vec::new();
    for sandboxes in [timed, total] {
        say(format_args!("{nodes} nodes, up to {sandboxes} sandboxes"));
        create(&client, options, sandboxes.saturating_sub(timed + held())).await?;
        let idle = async || {
            let rest = tokio::time::sleep(Duration::from_secs(options.idle_s.get())).map(Ok);
            meter.during(rest).await.map(|(spent, ())| spent)
        };
        let before = idle().await?;
        let (busy, times) = meter.during(create(&client, options, timed)).await?;
        let after = idle().await?;
        let at_rest = |part: &dyn Fn(&Spent) -> f64| part(&before) + part(&after);
        let (reports, rest_s) = (at_rest(&|it| it.reports), at_rest(&|it| it.wall_s));
        let [cpu_us_per_placement, postgres_us_per_placement] = [0, 1].map(|whose| {
            let for_reports = at_rest(&|it| it.cpu_s[whose]) / reports.max(1.0) * busy.reports;
            (busy.cpu_s[whose] - for_reports) * 1e6 / f64::from(timed)
        });
        ensure!(runners.iter().all(|runner| runner.is_heard()), "the pool manager has refused a report");
        rows.push(Row {
            nodes,
            sandboxes: held(),
            placements_per_s: f64::from(timed) / busy.wall_s,
            times: Summary::of(times).context("nothing was timed")?,
            paced: None,
            cpu_us_per_placement,
            postgres_us_per_placement,
            reports_per_s: reports / rest_s,
            cpu_for_reports: at_rest(&|it| it.cpu_s[0]) / rest_s,
            rss_mib: meter.rss_mib()?,
        });
    }
    if let Some(last) = rows.last_mut() {
        let create = async || Ok(client.create(&new_sandbox()).await.map(drop)?);
        last.paced = Some(pace::time(last.placements_per_s / 2.0, timed.div_ceil(2), &site.stop, create).await?);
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

fn new_sandbox() -> NewSandbox {
    NewSandbox { template_id: BASE_TEMPLATE.into(), timeout: Some(LIFETIME_S), ..Default::default() }
}

async fn create(client: &Client, options: &Options, count: u32) -> anyhow::Result<Vec<Duration>> {
    let (new, left) = (new_sandbox(), Cell::new(count));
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

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        let rows = self.rows.iter().map(|row| (format!("{} simulated nodes", row.nodes), row.paced));
        vec![Plot::new("Creates at half of the highest rate", rows)]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "A real pool manager and PostgreSQL. The runners are simulated, and start no VM.\n")?;
        write!(f, " nodes  sandboxes  placements/s   p50 ms   p99 ms  CPU µs each  PostgreSQL µs")?;
        writeln!(f, "  reports/s  cores for reports  RSS MiB")?;
        for row in &self.rows {
            write!(f, "{:>6}{:>11}{:>14.0}", row.nodes, row.sandboxes, row.placements_per_s)?;
            write!(f, "{:>9.1}{:>9.1}", row.times.p50_ms, row.times.p99_ms)?;
            write!(f, "{:>13.0}{:>15.0}", row.cpu_us_per_placement, row.postgres_us_per_placement)?;
            writeln!(f, "{:>11.0}{:>19.2}{:>9}", row.reports_per_s, row.cpu_for_reports, row.rss_mib)?;
        }
        self.plots().iter().try_for_each(|plot| stats::table(f, plot))
    }
}
