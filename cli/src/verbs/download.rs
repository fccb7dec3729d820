//! `download`: a file or a folder out of a sandbox.
//!
//! The copy is written beside its place and renamed when it is whole, so a failure damages nothing. Its name comes
//! from the command line, never from the guest.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use hotbed_client::{Client, Envd};
use hotbed_protocol::envd::filesystem::{Entry, FileType};
use indicatif::ProgressBar;
use tokio::{
    fs::File,
    io::{AsyncWrite, AsyncWriteExt},
    net::unix::pipe,
};

use super::{
    archive,
    args::Target,
    command, exec,
    signals::Stops,
    transfer::{self, Copied, STDIO},
};
use crate::output;

const STAGING_PREFIX: &str = ".hotbed-download-";

const HELP: &str = "\
As with `cp -r`, a LOCAL that is a folder gets the copy inside it. A file is replaced only once its copy is whole.
A folder is never merged into one that exists. Devices, and links that lead out of it, are left out with a warning.

Examples:
  hotbed download ID result.json
  hotbed download ID /var/log ./logs
  hotbed download ID /etc/os-release - | head -1";

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Download {
    #[command(flatten)]
    target: Target,
    /// A file or a folder: absolute, or relative to the user's home
    remote: String,
    /// Where to put it, or - for stdout
    #[arg(default_value = ".")]
    local: PathBuf,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
}

impl Download {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (envd, progress) = (self.target.open(client).await?, transfer::progress());
        let copied = self.copy(&envd, &progress).await.with_context(|| format!("cannot download {}", self.remote))?;
        Ok(transfer::report(copied, &progress, self.json)?)
    }

    async fn copy(&self, envd: &Envd, progress: &ProgressBar) -> anyhow::Result<Copied> {
        let entry = envd.stat(&self.remote).await?;
        let is_folder = entry.kind == FileType::Directory;
        // /dev/stdout may lead to a file that the shell is appending to, which must not be replaced.
        if [STDIO, "/dev/stdout"].map(Path::new).contains(&self.local.as_path()) {
            ensure!(!is_folder, "it is a folder; for an archive of it, run tar with `hotbed exec`");
            let mut content = envd.download(&self.remote).await?;
            while let Some(chunk) = content.next().await? {
                exec::write(tokio::io::stdout(), &chunk).await?;
            }
            return Ok(Copied::ToStdout);
        }
        let (local, mut stops) = (destination(&self.remote, &self.local)?, Stops::catch()?);
        if is_folder {
            return fetch_folder(envd, entry, &local, &mut stops, progress).await;
        }
        // Files under /proc claim to be empty.
        if let Ok(size @ 1..) = entry.size.try_into() {
            transfer::expect(progress, size);
        }
        tokio::select! {
            fetched = fetch_file(envd, &self.remote, entry.mode, &local, progress) => fetched,
            stop = stops.next() => Ok(Copied::Stopped(stop)),
        }
    }
}

fn destination(remote: &str, local: &Path) -> anyhow::Result<PathBuf> {
    if !local.is_dir() {
        ensure!(!local.as_os_str().as_encoded_bytes().ends_with(b"/"), "there is no folder {}", local.display());
        return Ok(local.to_owned());
    }
    let name = Path::new(remote).file_name().filter(|name| *name != "~");
    Ok(local.join(name.context("the path ends in no name; give a LOCAL that does not exist yet")?))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

async fn fetch_file(
    envd: &Envd,
    remote: &str,
    mode: u32,
    local: &Path,
    progress: &ProgressBar,
) -> anyhow::Result<Copied> {
    let cannot_write = || format!("cannot write {}", local.display());
    let fill = async |file: &mut (dyn AsyncWrite + Unpin)| {
        let mut content = envd.download(remote).await?;
        while let Some(chunk) = content.next().await? {
            file.write_all(&chunk).await.with_context(cannot_write)?;
            progress.inc(chunk.len() as u64);
        }
        file.flush().await.with_context(cannot_write)
    };

    let existing = fs::metadata(local).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        // A device or a pipe, such as /dev/null, must stay what it is.
        fill(&mut File::options().write(true).open(local).await.with_context(cannot_write)?).await?;
        return Ok(Copied::ToStdout);
    }
    // A link stays a link, and the file that it leads to is replaced.
    let place = fs::canonicalize(local).unwrap_or_else(|_| local.to_owned());
    let mut staging = tempfile::Builder::new();
    staging.prefix(STAGING_PREFIX).permissions(Permissions::from_mode(archive::file_mode(mode)));
    let staged = staging.tempfile_in(folder_of(&place)).with_context(cannot_write)?;
    if let Some(existing) = existing {
        // Only root may give a file away; for anyone else the copy is rightly theirs.
        let _ = fchown(staged.as_file(), Some(existing.uid()), Some(existing.gid()));
        staged.as_file().set_permissions(Permissions::from_mode(existing.mode() & 0o777))?;
    }
    let mut file = File::from_std(staged.as_file().try_clone()?);
    fill(&mut file).await?;
    file.sync_all().await.with_context(cannot_write)?;
    staged.persist(place).map_err(|failed| failed.error).with_context(cannot_write)?;
    Ok(Copied::To(local.to_string_lossy().into_owned()))
}

async fn fetch_folder(
    envd: &Envd,
    entry: Entry,
    local: &Path,
    stops: &mut Stops,
    progress: &ProgressBar,
) -> anyhow::Result<Copied> {
    let cannot_write = || format!("cannot write {}", local.display());
    ensure!(local.symlink_metadata().is_err(), "{} exists; a folder is only downloaded to a new name", local.display());
    let staging =
        tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(folder_of(local)).with_context(cannot_write)?;
    let tree = staging.path().join("tree");

    let (mut writer, reader) = pipe::pipe()?;
    let reader = progress.wrap_read(fs::File::from(reader.into_blocking_fd()?));
    let unpacking = tokio::task::spawn_blocking({
        let (tree, progress) = (tree.clone(), progress.clone());
        let warn = move |path: &Path, what: &str| {
            progress.suspend(|| output::report(&anyhow!("left out {path:?}, which is {what}")));
        };
        move || archive::unpack(io::BufReader::new(reader), &tree, warn)
    });

    let mut tar = command::request("tar", &["-cf", "-", "."]);
    tar.process.cwd = Some(entry.path);
    // As root, because that is how envd reads a single file.
    let root = envd.with_user(Some("root"));
    let forward = async |bytes: &[u8]| Ok(writer.write_all(bytes).await?);
    let packed = transfer::run_tool(&root, &tar, stops, async |_| Ok(()), forward).await;
    drop(writer);
    // When one side fails the other does too. An archive that was merely cut short is not the cause.
    match (packed, unpacking.await?) {
        (Ok(Some(stop)), _) => return Ok(Copied::Stopped(stop)),
        (Err(error), Ok(()) | Err(archive::Error::Malformed(_))) if !error.is::<io::Error>() => return Err(error),
        (packed, unpacked) => unpacked.map_err(anyhow::Error::from).and(packed)?,
    };
    fs::rename(tree, local).with_context(cannot_write)?;
    Ok(Copied::To(local.to_string_lossy().into_owned()))
}
