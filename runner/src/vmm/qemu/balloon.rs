//! QEMU's balloon device.

use serde_json::json;

use super::QemuMachine;
use crate::Error;

/// The value of `-device`. A page that was given back reads as it did in the snapshot, and not as zeros. Without the
/// promise of `page-poison`, a kernel that relies on what its free pages hold reports none.
pub(super) const DEVICE: &str = "virtio-balloon-device,deflate-on-oom=on,free-page-reporting=on,page-poison=off";

impl QemuMachine {
    pub(super) async fn resize_balloon(&mut self, mib: u32) -> Result<(), Error> {
        let left = self.memory_size.saturating_sub(u64::from(mib) << 20);
        self.qmp.call("balloon", json!({"value": left})).await.map(drop)
    }

    pub(super) async fn balloon_size(&mut self) -> Result<u32, Error> {
        let left = self.qmp.call("query-balloon", json!({})).await?["actual"].as_u64().unwrap_or(self.memory_size);
        Ok((self.memory_size.saturating_sub(left) >> 20) as u32)
    }
}
