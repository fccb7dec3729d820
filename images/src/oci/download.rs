//! Reading a registry's blobs, whole or by ranges.

use std::ops::Range;

use http::{HeaderMap, HeaderValue, StatusCode, header};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};

use super::{Error, Failure, Part, Remote, client::Answer, manifest::finish};

/// A download that got this much further before it was cut has all its attempts again.
const HEADWAY: u64 = 1 << 20;

/// Where a download goes.
pub(crate) trait Sink: Send {
    fn append(&mut self, bytes: &[u8]) -> impl Future<Output = std::io::Result<()>> + Send;

    /// Starts again from the first byte.
    fn restart(&mut self) -> impl Future<Output = std::io::Result<()>> + Send;
}

impl Sink for Vec<u8> {
    async fn append(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        self.extend_from_slice(bytes);
        Ok(())
    }

    async fn restart(&mut self) -> std::io::Result<()> {
        self.clear();
        Ok(())
    }
}

impl Sink for BufWriter<tokio::fs::File> {
    async fn append(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        self.write_all(bytes).await
    }

    async fn restart(&mut self) -> std::io::Result<()> {
        self.rewind().await.map(drop)
    }
}

pub(super) fn cannot_keep(error: std::io::Error) -> Error {
    Error::Unavailable(format!("the node cannot store it: {error}"))
}

/// A download between its attempts.
struct Download<'a, S> {
    sink: &'a mut S,
    on_bytes: &'a (dyn Fn(u64) + Send + Sync),
    hasher: Sha256,
    done: u64,
    /// The most that `done` has been, which is what `on_bytes` has been told.
    furthest: u64,
}

impl<S: Sink> Download<'_, S> {
    async fn restart(&mut self) -> Result<(), Failure> {
        (self.hasher, self.done) = (Sha256::new(), 0);
        self.sink.restart().await.map_err(|error| Failure::Final(cannot_keep(error)))
    }

    async fn attempt(&mut self, remote: &Remote, part: &Part) -> Result<(), Failure> {
        let rest = (1..part.size).contains(&self.done).then_some(self.done..part.size);
        let mut answer = remote.blob(&part.name, rest.as_ref()).await?;
        if answer.status() != StatusCode::PARTIAL_CONTENT {
            self.restart().await?;
        }
        while let Some(chunk) = answer.chunk().await? {
            if self.done + chunk.len() as u64 > part.size {
                self.restart().await?;
                return Err(Failure::damaged(format!("{} is longer than its manifest says", part.name)));
            }
            self.sink.append(&chunk).await.map_err(|error| Failure::Final(cannot_keep(error)))?;
            self.hasher.update(&chunk);
            self.done += chunk.len() as u64;
            (self.on_bytes)(self.done.saturating_sub(self.furthest));
            self.furthest = self.furthest.max(self.done);
        }
        if self.done < part.size {
            return Err(Failure::passing(format!(
                "{} was cut short at {} of {} bytes",
                part.name, self.done, part.size
            )));
        }
        if finish(self.hasher.clone()) != part.name {
            self.restart().await?;
            return Err(Failure::damaged(format!("they do not have the digest {}", part.name)));
        }
        Ok(())
    }
}

impl Remote {
    /// Gets a whole blob, checked against its digest. One that is cut short goes on where it stopped.
    pub(crate) async fn download(
        &self,
        part: &Part,
        sink: &mut impl Sink,
        on_bytes: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<(), Error> {
        let mut download = Download { sink, on_bytes, hasher: Sha256::new(), done: 0, furthest: 0 };
        let mut attempts = self.attempts();
        loop {
            let before = download.furthest;
            let Err(failure) = download.attempt(self, part).await else { return Ok(()) };
            if download.done >= before + HEADWAY {
                attempts.renew();
            }
            attempts.after(failure).await?;
        }
    }

    /// Gets a range of a blob until `check` accepts it, and returns what that makes of it.
    pub(crate) async fn range<T>(
        &self,
        digest: &str,
        range: Range<u64>,
        check: impl Fn(Vec<u8>) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let mut attempts = self.attempts();
        loop {
            let failure = match self.try_range(digest, &range).await.and_then(&check) {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            self.storage.lock().remove(digest);
            attempts.after(failure).await?;
        }
    }

    async fn try_range(&self, digest: &str, range: &Range<u64>) -> Result<Vec<u8>, Failure> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let (answer, length) = (self.blob(digest, Some(range)).await?, range.end - range.start);
        let is_whole = range.start == 0 && answer.header(header::CONTENT_LENGTH) == Some(&length.to_string());
        if answer.status() != StatusCode::PARTIAL_CONTENT && !is_whole {
            return Err(Failure::refused("the registry does not answer range requests"));
        }
        let bytes = answer.bytes(length as usize).await?;
        if (bytes.len() as u64) < length {
            return Err(Failure::passing(format!("a range was cut short at {} of {length} bytes", bytes.len())));
        }
        Ok(bytes)
    }

    /// An answer with the range of a blob that was asked for, or else with all of the blob.
    async fn blob(&self, digest: &str, range: Option<&Range<u64>>) -> Result<Answer, Failure> {
        let wanted = range.map(|range| format!("{}-{}", range.start, range.end - 1));
        let value = wanted.as_ref().and_then(|wanted| HeaderValue::try_from(format!("bytes={wanted}")).ok());
        let headers: HeaderMap = value.into_iter().map(|value| (header::RANGE, value)).collect();
        let answer = match self.stored(digest, &headers).await {
            Some(answer) => answer,
            None => self.get(&format!("blobs/{digest}"), headers).await?,
        };
        if !self.gave(&answer) {
            self.storage.lock().insert(digest.into(), answer.url().clone());
        }
        let given = answer.header(header::CONTENT_RANGE).and_then(|it| it.strip_prefix("bytes ")?.split('/').next());
        if answer.status() == StatusCode::PARTIAL_CONTENT && (given.is_none() || given != wanted.as_deref()) {
            return Err(Failure::damaged("they are not the range that was asked for"));
        }
        Ok(answer)
    }

    /// Asks the blob's storage directly, which saves a round trip for as long as its signed URL lasts.
    async fn stored(&self, digest: &str, headers: &HeaderMap) -> Option<Answer> {
        let url = self.storage.lock().get(digest)?.clone();
        let answer = self.registries.get(self.reach, url, headers.clone()).await.ok();
        let answer = answer.filter(|answer| answer.status().is_success());
        if answer.is_none() {
            self.storage.lock().remove(digest);
        }
        answer
    }
}
