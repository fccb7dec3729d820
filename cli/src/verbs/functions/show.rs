//! How the verbs print functions, versions, figures and invocations.

use std::io;

use hotbed_client::Client;
use hotbed_protocol::api::{Function, FunctionMetrics, Invocation, Version};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    output,
    verbs::report::{Format, age, print_ids},
};

/// Prints ids, JSON or a table, as the format says.
fn list<const N: usize>(
    json: &impl Serialize,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    format: &Format,
) -> io::Result<()> {
    if format.quiet {
        print_ids(rows.map(|row| row[0].clone()))
    } else if format.wants_json() {
        output::print_json(json)
    } else {
        output::print_table(header, rows)
    }
}

/// The API's word for a status.
fn word(status: impl Serialize) -> String {
    json!(status).as_str().unwrap_or_default().into()
}

/// Its own host name is the better one, where there is a domain for it.
fn urls(client: &Client, function: &Function) -> (String, Option<String>) {
    client.function_urls(function, std::env::var("E2B_DOMAIN").ok().filter(|domain| !domain.is_empty()).as_deref())
}

fn with_urls(client: &Client, function: &Function) -> Value {
    let (mut shown, (url, host_url)) = (json!(function), urls(client, function));
    (shown["url"], shown["hostURL"]) = (url.into(), host_url.into());
    shown
}

pub(super) fn functions(client: &Client, all: &[Function], format: &Format) -> io::Result<()> {
    table_of_functions(client, &Vec::from_iter(all.iter().map(|it| with_urls(client, it))), all, format)
}

pub(super) fn function(client: &Client, function: &Function, format: &Format) -> io::Result<()> {
    table_of_functions(client, &with_urls(client, function), std::slice::from_ref(function), format)
}

fn table_of_functions(client: &Client, json: &impl Serialize, all: &[Function], format: &Format) -> io::Result<()> {
    let row = |function: &Function| {
        let Function { name, settings, traffic, instances, warm, .. } = function;
        let traffic = Vec::from_iter(traffic.iter().map(|(version, weight)| format!("{version}={weight}%"))).join(" ");
        let access = if settings.public { "public" } else { "key" };
        let [running, paused, warm] = [instances.running, instances.paused, *warm].map(|count| count.to_string());
        [name.clone(), traffic, access.into(), running, paused, warm, urls(client, function).0]
    };
    list(json, ["NAME", "TRAFFIC", "ACCESS", "RUNNING", "PAUSED", "WARM", "URL"], all.iter().map(row), format)
}

pub(super) fn deployed(client: &Client, function: &Function, version: u32, format: &Format) -> io::Result<()> {
    let (mut shown, (url, host_url)) = (with_urls(client, function), urls(client, function));
    shown["version"] = version.into();
    if format.quiet {
        print_ids([url])
    } else if format.wants_json() {
        output::print_json(&shown)
    } else {
        let share = function.traffic.get(&version).unwrap_or(&0);
        let key = if function.settings.public { "" } else { ", for requests with X-API-Key" };
        let first = format!("deployed version {version} of {}, with {share}% of the traffic{key}", function.name);
        print_ids([first].into_iter().chain(host_url.into_iter().chain([url]).map(|url| format!("  {url}"))))
    }
}

pub(super) fn versions(all: &[Version], format: &Format) -> io::Result<()> {
    let row = |it: &Version| {
        let program = it.program.handler.as_ref().or(it.program.cmd.as_ref()).map_or("the image's", |text| text);
        let (traffic, instances) = (format!("{}%", it.traffic), it.instances.total().to_string());
        [
            it.version.to_string(),
            word(it.status),
            traffic,
            instances,
            age(it.created_at),
            program.chars().take(60).collect(),
        ]
    };
    list(&all, ["VERSION", "STATUS", "TRAFFIC", "INSTANCES", "AGE", "PROGRAM"], all.iter().map(row), format)
}

pub(super) fn metrics(metrics: &FunctionMetrics, format: &Format) -> io::Result<()> {
    let minutes = metrics.minutes.iter().map(|figures| (figures.start.strftime("%H:%M").to_string(), figures));
    let rows = minutes.chain([("all".into(), &metrics.total)]).map(|(span, figures)| {
        let it = &figures.tally;
        let [a, b, c, d, e, f] = [it.requests, it.errors, it.throttled, it.pool_hits, it.pool_misses, it.crashes]
            .map(|count| count.to_string());
        let [p50, p99] = [figures.p50_ms, figures.p99_ms].map(|ms| ms.map_or("-".into(), |ms| format!("{ms:.0} ms")));
        [span, a, b, c, p50, p99, d, e, f]
    });
    list(
        metrics,
        ["UTC", "REQUESTS", "ERRORS", "THROTTLED", "P50", "P99", "POOL HITS", "MISSES", "CRASHES"],
        rows,
        format,
    )
}

pub(super) fn invocations(all: &[Invocation], format: &Format) -> io::Result<()> {
    table_of_invocations(&all, all, format)
}

pub(super) fn invocation(invocation: &Invocation, format: &Format) -> io::Result<()> {
    table_of_invocations(invocation, std::slice::from_ref(invocation), format)
}

fn table_of_invocations(json: &impl Serialize, all: &[Invocation], format: &Format) -> io::Result<()> {
    let row = |it: &Invocation| {
        [it.invocation_id.clone(), word(it.status), it.attempts.len().to_string(), age(it.created_at), last_attempt(it)]
    };
    list(json, ["ID", "STATUS", "ATTEMPTS", "AGE", "LAST ATTEMPT"], all.iter().map(row), format)
}

pub(super) fn last_attempt(invocation: &Invocation) -> String {
    let last = invocation.attempts.last();
    last.and_then(|it| it.error.clone().or(it.status_code.map(|status| format!("it answered {status}"))))
        .unwrap_or_default()
}
