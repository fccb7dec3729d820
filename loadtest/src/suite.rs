//! Every benchmark in one run, with one report.

use std::{fmt, fs, path::PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, Parser, builder::PossibleValuesParser};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{bench::INTERRUPTED, benchmark::Benchmark, host::Host, html, outcome::Outcome, say, site::Site};

/// Each benchmark, with the flags that `--quick` gives it.
const BENCHMARKS: [(&str, &str); 15] = [
    ("create", "--count 10 --baselines 3"),
    ("command", "--count 20 --mib 2 --rounds 1"),
    ("pause", "--dirty 16 --rounds 1"),
    ("fork", "--disk 16 --children 2 --rounds 1"),
    ("ram", "--rounds 1"),
    ("rl", "--width 2 --rounds 1 --steps 1 --think-ms 100 --files 10"),
    ("growth", "--base 1 --count 10"),
    ("functions", "--rounds 1 --baselines 1 --burst 10"),
    ("density", "--idle 2 --workers 1 --files 20"),
    ("proxy", "--seconds 1 --rounds 1"),
    ("disk", "--size 32 --run-ms 100 --rounds 1"),
    ("lazy", "--size 64 --rounds 1 --mbit 0"),
    ("peers", "--runners 2 --mib 8"),
    ("pools", ""),
    ("scale", "--nodes 10,100 --per-node 10 --timed 200 --idle-s 1"),
];

#[derive(Args)]
pub(crate) struct Options {
    /// The folder for report.json and report.html
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Run only these
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = names())]
    only: Vec<String>,
    /// Leave these out
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = names())]
    skip: Vec<String>,
    /// Flags for one benchmark, such as 'fork --rounds 3'. It may be repeated
    #[arg(long, value_name = "NAME AND FLAGS")]
    with: Vec<String>,
    /// Take so few samples that the run shows only that everything works
    #[arg(long)]
    quick: bool,
}

fn names() -> PossibleValuesParser {
    BENCHMARKS.map(|(name, _)| name).into()
}

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct Line {
    #[command(subcommand)]
    benchmark: Benchmark,
}

pub(crate) struct Suite {
    pub(crate) began: Timestamp,
    pub(crate) host: Host,
    pub(crate) entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub(crate) name: &'static str,
    /// What repeats it alone.
    pub(crate) command: String,
    pub(crate) outcome: Result<Outcome, String>,
}

/// A benchmark that fails is reported so, and the others go on. The report is written anew after each.
pub(crate) async fn run(site: &Site, options: &Options) -> anyhow::Result<Suite> {
    let plan = plan(options)?;
    let mut suite = Suite { began: Timestamp::now(), host: Host::this(), entries: Vec::new() };
    suite.write(options)?;
    for (name, words, benchmark) in plan {
        say(format_args!("== {name}"));
        let mut site = site.clone();
        site.new_node |= benchmark.needs_single_node();
        let outcome = Box::pin(benchmark.run(&site)).await.map_err(|error| format!("{error:#}"));
        ensure!(!site.stop.is_cancelled(), INTERRUPTED);
        let words = words.iter().map(String::as_str).chain(site.new_node.then_some("--new-node"));
        suite.entries.push(Entry { name, command: format!("hotbed-loadtest {}", shlex::try_join(words)?), outcome });
        suite.write(options)?;
    }
    say(format_args!("The report is {}", options.out.join("report.html").display()));
    Ok(suite)
}

/// Every flag is checked before anything runs.
fn plan(options: &Options) -> anyhow::Result<Vec<(&'static str, Vec<String>, Benchmark)>> {
    let split = |line: &String| shlex::split(line).with_context(|| format!("--with {line:?} has an open quote"));
    let given = options.with.iter().map(split).collect::<anyhow::Result<Vec<_>>>()?;
    for words in &given {
        let name = words.first().map_or("", String::as_str);
        ensure!(BENCHMARKS.iter().any(|(known, _)| *known == name), "--with names {name:?}, which is no benchmark");
    }
    let is_in = |list: &[String], name: &str| list.iter().any(|listed| listed == name);
    let is_chosen = |name| (options.only.is_empty() || is_in(&options.only, name)) && !is_in(&options.skip, name);
    let planned = BENCHMARKS.into_iter().filter(|(name, _)| is_chosen(name)).map(|(name, quick)| {
        let own = Vec::from_iter(given.iter().filter(|words| words[0] == name).flat_map(|words| &words[1..]).cloned());
        // A flag that takes a list would add to the quick one.
        let quick = Vec::from_iter(quick.split_whitespace().filter(|_| options.quick).map(String::from));
        let quick = quick.chunks(2).filter(|flag| !own.contains(&flag[0])).flatten().cloned();
        let words = Vec::from_iter([name.to_owned()].into_iter().chain(quick).chain(own.clone()));
        let line = Line::try_parse_from(&words).with_context(|| format!("the flags for {name} are wrong"))?;
        Ok((name, words, line.benchmark))
    });
    planned.collect()
}

impl Suite {
    pub(crate) fn json(&self) -> Value {
        let entries = self.entries.iter().map(|Entry { name, command, outcome }| match outcome {
            Ok(outcome) => json!({"name": name, "command": command, "report": outcome.json}),
            Err(error) => json!({"name": name, "command": command, "error": error}),
        });
        let (version, entries) = (env!("CARGO_PKG_VERSION"), Vec::from_iter(entries));
        json!({"version": version, "began": self.began, "host": self.host, "benchmarks": entries})
    }

    /// Fails if a benchmark has.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        let failed = Vec::from_iter(self.entries.iter().filter(|entry| entry.outcome.is_err()).map(|entry| entry.name));
        ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
        Ok(())
    }

    fn write(&self, Options { out, .. }: &Options) -> anyhow::Result<()> {
        let files = [("report.json", serde_json::to_string_pretty(&self.json())?), ("report.html", html::page(self)?)];
        let write = |(name, text): (_, String)| fs::create_dir_all(out).and_then(|()| fs::write(out.join(name), text));
        files.into_iter().try_for_each(write).with_context(|| format!("cannot write the report in {}", out.display()))
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries.iter().try_for_each(|Entry { name, outcome, .. }| match outcome {
            Ok(outcome) => writeln!(f, "== {name}\n{}\n", outcome.table),
            Err(error) => writeln!(f, "== {name}\nIt failed: {error}\n"),
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn planned(with: &[&str]) -> anyhow::Result<Vec<String>> {
        let with = with.iter().map(|line| line.to_string()).collect();
        let options = Options { out: PathBuf::new(), only: Vec::new(), skip: Vec::new(), with, quick: true };
        Ok(plan(&options)?.into_iter().map(|(_, words, _)| words.join(" ")).collect())
    }

    #[test]
    fn every_benchmark_is_in_the_suite_and_takes_its_quick_flags() {
        let names = Vec::from_iter(Line::command().get_subcommands().map(|it| it.get_name().to_owned()));
        assert_eq!(names, BENCHMARKS.map(|(name, _)| name));
        assert_eq!(planned(&["pause --dirty 1,2"]).unwrap()[2], "pause --rounds 1 --dirty 1,2");
    }

    #[test]
    fn a_wrong_flag_is_named_before_anything_runs() {
        for (line, named) in [("scale --node 1", "--node"), ("frok", "frok"), ("", "no benchmark"), ("rl '", "quote")] {
            assert!(format!("{:#}", planned(&[line]).unwrap_err()).contains(named), "{line}");
        }
    }
}
