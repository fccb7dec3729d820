//! The template: `base`, numpy, and files that do not compress.

use std::{fs, path::Path};

use anyhow::ensure;
use hotbed_client::Client;
use hotbed_protocol::api::Sandbox;
use tokio::process::Command;

use crate::{node::Node, noise, process::run};

pub(super) const NAME: &str = "large";
const FILE_BYTES: usize = 1 << 20;
/// What the disk has beside the files.
const SPARE_DISK_MIB: u32 = 20_480;

/// numpy is byte-compiled as `pip install` would, but for its own tests. Python is written anew, since the nodes of one
/// host all have the layer that it lies in.
const DOCKERFILE: &str = "\
FROM template:base
RUN for path in $(readlink -f /usr/bin/python3) /usr/lib/python3.*; do cp -a $path $path~ && rm -r $path && mv $path~ $path; done
COPY numpy /opt/numpy
ENV PYTHONPATH=/opt/numpy
RUN python3 -m compileall -q -x /tests/ /opt/numpy
COPY files /files
USER user
";

fn content(number: u32) -> Vec<u8> {
    let mut bytes = vec![0; FILE_BYTES];
    noise::fill(&mut bytes, u64::from(number) * FILE_BYTES as u64);
    bytes
}

/// Builds it as a user would, with `hotbed build`.
pub(super) async fn build(hotbed: &Path, node: &Node, folder: &Path, numpy: &Path, files: u32) -> anyhow::Result<()> {
    let context = tempfile::tempdir_in(folder)?;
    fs::write(context.path().join("Dockerfile"), DOCKERFILE)?;
    run(Command::new("cp").args(["-R", "-H"]).arg(numpy).arg(context.path().join("numpy"))).await?;
    fs::create_dir(context.path().join("files"))?;
    for number in 0..files {
        fs::write(context.path().join(format!("files/{number}")), content(number))?;
        tokio::task::yield_now().await;
    }
    run(Command::new("chmod").args(["-R", "a+rX"]).arg(context.path())).await?;

    let mut build = Command::new(hotbed);
    build.arg("build").arg(context.path()).args(["--quiet", "--name", NAME, "--disk"]);
    build.arg(files.saturating_add(SPARE_DISK_MIB).to_string());
    run(build.envs(node.variables.iter().cloned())).await
}

/// A start that is quick because the files are not there must not count.
pub(super) async fn check(client: &Client, sandbox: &Sandbox, files: u32) -> anyhow::Result<()> {
    for number in [0, files / 2, files - 1] {
        let (path, mut bytes) = (format!("/files/{number}"), Vec::new());
        let mut download = client.envd(sandbox)?.download(&path).await?;
        while let Some(chunk) = download.next().await? {
            bytes.extend_from_slice(&chunk);
        }
        ensure!(bytes == content(number), "the guest reads wrong bytes in {path}");
    }
    Ok(())
}
