//! Getting the pinned Firecracker release.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use hotbed_images::{Context, guest::Progress};
use sha2::{Digest, Sha256};

use crate::error::{Error, describe};

/// A release, and the SHA-256 of its archive for x86-64.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Release<'a> {
    pub(crate) version: &'a str,
    sha256: &'a str,
}

pub(crate) const PINNED: Release =
    Release { version: "1.16.1", sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6" };

const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];
const MAX_ARCHIVE: usize = 128 << 20;

impl Release<'_> {
    /// Where `firecracker` is once the release is installed in `cache`.
    pub(crate) fn program(&self, cache: &Path) -> PathBuf {
        cache.join(format!("firecracker-{}", self.version)).join(PROGRAMS[0])
    }

    /// Downloads the release from under the URL `releases`, unless `cache` has it. Nothing is unpacked before the hash
    /// has matched.
    pub(crate) async fn install(
        &self,
        releases: &str,
        cache: &Path,
        progress: &dyn Progress,
    ) -> Result<PathBuf, Error> {
        let (program, version) = (self.program(cache), self.version);
        if program.exists() {
            return Ok(program);
        }
        progress.step(&format!("Downloading Firecracker {version}"));
        let url = format!("{}/v{version}/firecracker-v{version}-x86_64.tgz", releases.trim_end_matches('/'));
        let failure = |reason| Error::Download { url: url.clone(), reason };
        let archive = download(&url, progress).await.map_err(|error| failure(describe(&*error)))?;
        let sha256 = hex::encode(Sha256::digest(&archive));
        if sha256 != self.sha256 {
            return Err(failure(format!("its SHA-256 is {sha256}, and not the pinned {}", self.sha256)));
        }

        fs::create_dir_all(cache).context("create", cache)?;
        let staging = tempfile::tempdir_in(cache).context("create a folder in", cache)?;
        self.unpack(&archive, staging.path()).map_err(|error| failure(error.to_string()))?;
        match fs::rename(staging.path(), program.parent().unwrap_or(cache)) {
            // Another node that shares the cache was quicker.
            Err(_) if program.exists() => {}
            renamed => renamed.context("install", &program)?,
        }
        Ok(program)
    }

    fn unpack(&self, archive: &[u8], dir: &Path) -> io::Result<()> {
        let suffix = format!("-v{}-x86_64", self.version);
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
            let mut entry = entry?;
            let path = entry.path()?;
            let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix));
            if let Some(program) = PROGRAMS.into_iter().find(|program| Some(*program) == stem) {
                let mut file = File::options().write(true).create_new(true).mode(0o755).open(dir.join(program))?;
                io::copy(&mut entry, &mut file)?;
                file.sync_all()?;
            }
        }
        match PROGRAMS.into_iter().find(|program| !dir.join(program).exists()) {
            Some(missing) => Err(io::Error::other(format!("the archive has no {missing}{suffix}"))),
            None => Ok(()),
        }
    }
}

async fn download(url: &str, progress: &dyn Progress) -> Result<Vec<u8>, Box<dyn std::error::Error + Send + Sync>> {
    let patience = Duration::from_secs(60);
    let client = reqwest::Client::builder().connect_timeout(patience).read_timeout(patience).build()?;
    let response = client.get(url).send().await.and_then(reqwest::Response::error_for_status);
    let (mut response, mut archive) = (response.map_err(reqwest::Error::without_url)?, Vec::new());
    while let Some(chunk) = response.chunk().await? {
        archive.extend(chunk);
        if archive.len() > MAX_ARCHIVE {
            return Err(format!("it is larger than {} MiB", MAX_ARCHIVE >> 20).into());
        }
        progress.detail(&format!("{} KiB", archive.len() >> 10));
    }
    Ok(archive)
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::fs::PermissionsExt,
        sync::{
            Arc,
            atomic::{AtomicUsize, Ordering},
        },
    };

    use axum::{Router, response::Redirect, routing::get};

    use super::*;

    struct Quiet;

    impl Progress for Quiet {
        fn step(&self, _: &str) {}
        fn detail(&self, _: &str) {}
        fn is_cancelled(&self) -> bool {
            false
        }
    }

    fn archive(names: &[&str]) -> Vec<u8> {
        let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for name in names {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            tar.append_data(&mut header, format!("release-v1.16.1-x86_64/{name}"), name.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap().finish().unwrap()
    }

    /// Serves `archive` behind a redirect, as the real site does, and counts the downloads.
    async fn serve(archive: Vec<u8>) -> (String, Arc<AtomicUsize>) {
        let (listener, count) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
        let (url, counter) = (format!("http://{}", listener.local_addr().unwrap()), count.clone());
        let blob = async move || {
            counter.fetch_add(1, Ordering::SeqCst);
            archive
        };
        let app = Router::new()
            .route("/v1.16.1/firecracker-v1.16.1-x86_64.tgz", get(async || Redirect::temporary("/blob")))
            .route("/blob", get(blob));
        tokio::spawn(async { axum::serve(listener, app).await });
        (url, count)
    }

    const WHOLE: [&str; 3] =
        ["firecracker-v1.16.1-x86_64.debug", "firecracker-v1.16.1-x86_64", "jailer-v1.16.1-x86_64"];

    #[tokio::test]
    async fn a_release_with_the_pinned_hash_is_installed_once() {
        let (archive, cache) = (archive(&WHOLE), tempfile::tempdir().unwrap());
        let sha256 = hex::encode(Sha256::digest(&archive));
        let (release, (url, downloads)) = (Release { sha256: &sha256, ..PINNED }, serve(archive).await);
        for _ in 0..2 {
            let program = release.install(&url, cache.path(), &Quiet).await.unwrap();
            assert_eq!(fs::read_to_string(&program).unwrap(), WHOLE[1]);
            assert_eq!(fs::read_to_string(program.with_file_name("jailer")).unwrap(), WHOLE[2]);
            assert_ne!(fs::metadata(&program).unwrap().permissions().mode() & 0o100, 0);
        }
        assert_eq!(downloads.load(Ordering::SeqCst), 1);
    }

    #[tokio::test]
    async fn a_release_with_another_hash_is_refused_and_leaves_nothing() {
        let ((url, _), cache) = (serve(archive(&WHOLE)).await, tempfile::tempdir().unwrap());
        let message = PINNED.install(&url, cache.path(), &Quiet).await.unwrap_err().to_string();
        assert!(message.contains(&format!("not the pinned {}", PINNED.sha256)), "{message}");
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_missing_release_or_jailer_is_named() {
        let (archive, cache) = (archive(&WHOLE[..2]), tempfile::tempdir().unwrap());
        let sha256 = hex::encode(Sha256::digest(&archive));
        let (release, (url, _)) = (Release { sha256: &sha256, ..PINNED }, serve(archive).await);
        let message = release.install(&url, cache.path(), &Quiet).await.unwrap_err().to_string();
        assert!(message.contains("has no jailer"), "{message}");
        let message = release.install(&format!("{url}/elsewhere"), cache.path(), &Quiet).await.unwrap_err().to_string();
        assert!(message.contains("404") && message.contains("/elsewhere/"), "{message}");
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
    }
}
