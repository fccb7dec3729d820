//! Hashing a build's files, and sending those that the node lacks.

use std::{
    io::{self, Write},
    sync::Arc,
};

use anyhow::Context;
use bytes::Bytes;
use futures_util::stream;
use hotbed_client::Client;
use hotbed_protocol::api::UploadLink;
use indicatif::ProgressBar;
use reqwest::Body;
use tokio::sync::mpsc;

use super::transfer::style;
use crate::context::{Summary, Upload};

const CHUNK: usize = 256 << 10;

/// An upload that has been read once.
pub(super) struct Hashed {
    upload: Arc<Upload>,
    pub(super) summary: Summary,
}

impl Hashed {
    pub(super) fn new(upload: Upload, bar: &ProgressBar) -> io::Result<Self> {
        bar.set_style(style("{spinner} reading {bytes}  {binary_bytes_per_sec}"));
        let summary = upload.write(io::BufWriter::with_capacity(CHUNK, bar.wrap_write(io::sink())))?;
        Ok(Self { upload: Arc::new(upload), summary })
    }

    pub(super) async fn send(
        &self,
        client: &Client,
        link: &UploadLink,
        force: bool,
        bar: &ProgressBar,
    ) -> anyhow::Result<()> {
        if link.present && !force {
            return Ok(());
        }
        bar.set_style(style("{spinner} uploading {wide_bar} {bytes} of {total_bytes}  {binary_bytes_per_sec}"));
        bar.set_length(self.summary.length);
        bar.reset();

        let (chunks, mut queue) = mpsc::channel(2);
        let (upload, summary, bar) = (self.upload.clone(), self.summary.clone(), bar.clone());
        let packing = tokio::task::spawn_blocking(move || pack(&upload, &summary, chunks));
        let body = stream::poll_fn(move |context| {
            let count = |chunk: Bytes| {
                bar.inc(chunk.len() as u64);
                io::Result::Ok(chunk)
            };
            queue.poll_recv(context).map(|chunk| chunk.map(count))
        });
        let sent = client.upload(link, self.summary.length, Body::wrap_stream(body)).await;
        // A node that refuses the files may never read the rest of them.
        if let Err(error @ hotbed_client::Error::Refused { status: 401.., .. }) = sent {
            return Err(error).context("cannot upload the build's files");
        }
        match packing.await? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => sent.context("cannot upload the build's files"),
        }
    }
}

/// The node cannot check a hash, and would use wrong files for it ever after. So the archive gets its last bytes only
/// once it is known to hold what was hashed.
fn pack(upload: &Upload, expected: &Summary, chunks: mpsc::Sender<Bytes>) -> io::Result<()> {
    let mut outlet = Outlet { chunks, held: Vec::new() };
    if upload.write(&mut outlet)? != *expected {
        return Err(io::Error::other("files of the build changed while they were read; try again"));
    }
    outlet.release()
}

/// Always holds back what was written last.
struct Outlet {
    chunks: mpsc::Sender<Bytes>,
    held: Vec<u8>,
}

impl Outlet {
    fn release(&mut self) -> io::Result<()> {
        let chunk = std::mem::replace(&mut self.held, Vec::with_capacity(2 * CHUNK));
        self.chunks.blocking_send(chunk.into()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.held.len() >= CHUNK && !bytes.is_empty() {
            self.release()?;
        }
        self.held.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_changes_after_it_was_hashed_never_arrives_whole() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let upload = Upload::Archive { path: file.path().into(), size: 2 * CHUNK as u64 };
        let send = |content: Vec<u8>, expected: &Summary| {
            std::fs::write(&file, content).unwrap();
            let (chunks, mut queue) = mpsc::channel(8);
            let outcome = pack(&upload, expected, chunks);
            (outcome.is_ok(), std::iter::from_fn(|| queue.blocking_recv()).map(|chunk| chunk.len()).sum::<usize>())
        };
        std::fs::write(&file, vec![1; 2 * CHUNK]).unwrap();
        let hashed = upload.write(io::sink()).unwrap();
        assert_eq!(send(vec![1; 2 * CHUNK], &hashed), (true, 2 * CHUNK));
        assert_eq!(send(vec![2; 2 * CHUNK], &hashed), (false, CHUNK));
        assert_eq!(send(vec![1; CHUNK + 1], &hashed), (false, CHUNK));
    }
}
