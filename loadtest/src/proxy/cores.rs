//! Gives the proxy under test half of the cores, and wrk and the upstream the rest. Left to itself, the scheduler keeps
//! one proxy beside its client and another apart, and that outweighs what they cost.

use std::{
    fs,
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};

/// Lists for `taskset`. When dropped, it gives the edge's threads their cores back.
pub(super) struct Cores {
    pub(super) load: String,
    pub(super) proxy: String,
    /// Each thread of the edge, with the cores that it had.
    threads: Vec<(String, String)>,
}

impl Cores {
    pub(super) fn share_out(node: u32) -> anyhow::Result<Self> {
        let all = expand(&allowed("self")?).context("cannot read which cores this process may use")?;
        let (load, proxy) = if all.len() > 1 { all.split_at(all.len().div_ceil(2)) } else { (&all[..], &all[..]) };
        let mut cores = Self { load: load.join(","), proxy: proxy.join(","), threads: Vec::new() };
        for task in fs::read_dir(format!("/proc/{node}/task"))?.flatten() {
            if fs::read(task.path().join("comm")).is_ok_and(|name| name == b"edge\n") {
                let thread = task.file_name().to_string_lossy().into_owned();
                cores.threads.push((thread.clone(), allowed(&thread)?));
                confine(&thread, &cores.proxy)?;
            }
        }
        ensure!(!cores.threads.is_empty(), "the node's process has no edge; start it with `hotbed up`");
        Ok(cores)
    }

    pub(super) fn edge_threads(&self) -> usize {
        self.threads.len()
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        for (thread, cores) in &self.threads {
            // It fails only if the node has gone.
            let _ = confine(thread, cores);
        }
    }
}

fn allowed(task: &str) -> anyhow::Result<String> {
    let status = fs::read_to_string(format!("/proc/{task}/status"))?;
    Ok(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or_default().trim().into())
}

/// `0-2,5` is 0, 1, 2 and 5.
fn expand(list: &str) -> Option<Vec<String>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    Some(
        list.split(',')
            .map(range)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .map(|it| it.to_string())
            .collect(),
    )
}

fn confine(thread: &str, cores: &str) -> anyhow::Result<()> {
    let status = Command::new("taskset").args(["--pid", "--cpu-list", cores, thread]).stdout(Stdio::null()).status();
    ensure!(status.context("cannot run taskset")?.success(), "cannot move the edge to cores {cores}");
    Ok(())
}
