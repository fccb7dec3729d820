//! `upload`: a file, a folder or stdin into a sandbox.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use clap::Args;
use futures_util::TryStreamExt;
use hotbed_client::{Client, Envd, Process};
use hotbed_protocol::envd::filesystem::FileType;
use indicatif::ProgressBar;
use reqwest::Body;
use tokio::{fs::File, io::AsyncRead, net::unix::pipe};
use tokio_util::io::ReaderStream;

use super::{
    archive,
    args::Target,
    command,
    signals::Stops,
    transfer::{self, Copied, STDIO},
};

const CHUNK: usize = 256 << 10;

const HELP: &str = "\
As with `cp -r`, a REMOTE that is a folder, or ends in /, gets the copy inside it. Files of the same name are replaced.

Examples:
  hotbed upload ID data.csv
  hotbed upload ID ./project /tmp/work
  date | hotbed upload ID - now.txt";

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Upload {
    #[command(flatten)]
    target: Target,
    /// A file, a folder, or - for stdin
    local: PathBuf,
    /// Where to put it: absolute, or relative to the user's home
    #[arg(default_value = "~/")]
    remote: String,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
}

impl Upload {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (envd, progress) = (self.target.open(client).await?, transfer::progress());
        let copied = self.copy(&envd, &progress).await;
        let copied = copied.with_context(|| format!("cannot upload {}", self.local.display()))?;
        Ok(transfer::report(copied, &progress, self.json)?)
    }

    async fn copy(&self, envd: &Envd, progress: &ProgressBar) -> anyhow::Result<Copied> {
        if self.local == Path::new(STDIO) {
            ensure!(!self.remote_is_folder(envd).await?, "stdin has no name; give the whole path of the file to write");
            return send_file(envd, tokio::io::stdin(), &self.remote, progress).await.map(Copied::To);
        }
        let file = File::open(&self.local).await?;
        let metadata = file.metadata().await?;
        let remote = self.destination(envd).await?;
        if metadata.is_dir() {
            return send_folder(envd, self.local.clone(), &remote, progress).await;
        }
        if metadata.is_file() {
            transfer::expect(progress, metadata.len());
        }
        let path = send_file(envd, file, &remote, progress).await?;
        if metadata.is_file() && metadata.permissions().mode() & 0o100 != 0 {
            // envd's file calls cannot set a mode.
            let (chmod, mut stops) = (command::request("chmod", &["+x", &path]), Stops::catch()?);
            if let Some(stop) = transfer::run_tool(envd, &chmod, &mut stops, async |_| Ok(()), async |_| Ok(())).await?
            {
                return Ok(Copied::Stopped(stop));
            }
        }
        Ok(Copied::To(path))
    }

    async fn destination(&self, envd: &Envd) -> anyhow::Result<String> {
        // `folder/.` means what is in the folder, but `file_name` would skip the dot.
        let name = self.local.file_name().filter(|_| !self.local.as_os_str().as_encoded_bytes().ends_with(b"/."));
        match name {
            Some(name) if self.remote_is_folder(envd).await? => {
                let name = name.to_str().context("its name is not UTF-8; give the whole path of the copy")?;
                let folder = if self.remote.is_empty() { "~" } else { self.remote.trim_end_matches('/') };
                Ok(format!("{folder}/{name}"))
            }
            _ => Ok(self.remote.clone()),
        }
    }

    async fn remote_is_folder(&self, envd: &Envd) -> anyhow::Result<bool> {
        if self.remote.ends_with('/') {
            return Ok(true);
        }
        match envd.stat(&self.remote).await {
            Err(error) if error.is_not_found() => Ok(false),
            entry => Ok(entry?.kind == FileType::Directory),
        }
    }
}

async fn send_file(
    envd: &Envd,
    source: impl AsyncRead + Send + 'static,
    remote: &str,
    progress: &ProgressBar,
) -> anyhow::Result<String> {
    let progress = progress.clone();
    let chunks = ReaderStream::with_capacity(source, CHUNK).inspect_ok(move |chunk| progress.inc(chunk.len() as u64));
    Ok(envd.upload(remote, Body::wrap_stream(chunks)).await?.path)
}

/// A folder goes through the guest's `tar`, since envd's file calls keep neither modes nor links.
async fn send_folder(envd: &Envd, local: PathBuf, remote: &str, progress: &ProgressBar) -> anyhow::Result<Copied> {
    let path = envd.make_dir(remote).await?.path;
    let mut tar = command::request("tar", &["-xof", "-"]);
    (tar.process.cwd, tar.stdin) = (Some(path.clone()), Some(true));

    let (writer, reader) = pipe::pipe()?;
    let writer = progress.wrap_write(std::fs::File::from(writer.into_blocking_fd()?));
    let packing = tokio::task::spawn_blocking(move || archive::pack(&local, writer));
    let feed = async |process: &Process| {
        command::feed(process, reader).await?;
        Ok(process.close_stdin().await?)
    };
    // A failure to pack also ends the archive, which tar may or may not notice. If tar failed first, it is the cause.
    let unpacked = transfer::run_tool(envd, &tar, &mut Stops::catch()?, feed, async |_| Ok(())).await;
    match (unpacked, packing.await?) {
        (Ok(Some(stop)), _) => Ok(Copied::Stopped(stop)),
        (_, Err(error)) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        (unpacked, _) => unpacked.map(|_| Copied::To(path)),
    }
}
