//! Receives an upload.

use std::{io, sync::Arc, time::Duration};

use axum::{body::BodyDataStream, http::StatusCode};
use futures_util::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;

use super::{
    Folder, Uploads, blocking, failed,
    ledger::{Ledger, charge},
};
use crate::error::{ApiError, Result};

/// How long a client may be silent in the middle of an upload.
const SILENCE: Duration = Duration::from_secs(60);

/// Room for an upload that is arriving, until this is dropped.
struct Room {
    folder: Arc<Folder>,
    bytes: Mutex<u64>,
}

impl Uploads {
    /// `len` is what the client announced. `open_since` is when the tenant opened its oldest build that is not started
    /// yet: it may have been told of any upload that was used since, so those stay.
    pub(crate) async fn receive(
        &self,
        tenant: &str,
        hash: &str,
        len: Option<u64>,
        body: &mut BodyDataStream,
        open_since: impl Fn() -> Option<Timestamp>,
    ) -> Result<()> {
        let room = Arc::new(Room { folder: self.folder(tenant), bytes: Mutex::new(0) });
        let widen = async |len| {
            let (room, most, before) = (room.clone(), self.most, open_since().unwrap_or(Timestamp::MAX));
            blocking(move || room.widen(charge(len), most, before)).await
        };
        widen(len.unwrap_or(0)).await?;
        let folder = room.folder.clone();
        let (file, path) = blocking(move || folder.draft().map_err(failed)).await?.into_parts();
        let (mut file, mut written) = (tokio::fs::File::from_std(file), 0);
        let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the upload stalled for {SILENCE:?}"));
        while let Some(piece) = tokio::time::timeout(SILENCE, body.next()).await.map_err(late)? {
            let piece = piece.map_err(|error| ApiError::invalid(format!("the upload broke off: {error}")))?;
            written += piece.len() as u64;
            if written > *room.bytes.lock() {
                widen(written).await?;
            }
            file.write_all(&piece).await.map_err(failed)?;
        }
        file.flush().await.and(file.sync_all().await).map_err(failed)?;
        let (file, hash) = (NamedTempFile::from_parts(file.into_std().await, path), hash.to_owned());
        blocking(move || room.fill(file, &hash, written).map_err(failed)).await
    }
}

impl Room {
    fn widen(&self, bytes: u64, most: u64, spare_before: Timestamp) -> Result<()> {
        let limit = format!("the limit for all of a tenant's uploads is {} MiB (builds.max_uploads_mib)", most >> 20);
        if bytes > most {
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the upload is too large: {limit}")));
        }
        let (mut ledger, mut own) = (self.folder.ledger.lock(), self.bytes.lock());
        let lack = |ledger: &Ledger| (ledger.taken + bytes - *own).saturating_sub(most);
        if lack(&ledger) > 0 {
            let spare = ledger.spare(spare_before);
            if spare.iter().map(|(_, bytes)| bytes).sum::<u64>() < lack(&ledger) {
                let message = format!("there is no room for the upload until other builds have ended: {limit}");
                return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
            }
            for (hash, _) in spare {
                if lack(&ledger) > 0 {
                    self.folder.delete(&mut ledger, &hash).map_err(failed)?;
                }
            }
        }
        ledger.taken += bytes - std::mem::replace(&mut *own, bytes);
        Ok(())
    }

    /// A build that is reading the upload's last version goes on reading that.
    fn fill(&self, file: NamedTempFile, hash: &str, len: u64) -> io::Result<()> {
        let mut ledger = self.folder.ledger.lock();
        // If the tenant was deleted meanwhile, the file went with its folder, and this fails.
        let (file, now) = (file.persist(self.folder.path.join(hash))?, Timestamp::now());
        ledger.taken -= std::mem::take(&mut *self.bytes.lock());
        ledger.add(hash, len, now);
        file.set_modified(now.into())
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.folder.ledger.lock().taken -= *self.bytes.get_mut();
    }
}
