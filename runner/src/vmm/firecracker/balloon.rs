//! Firecracker's balloon device.

use http::Method;
use serde_json::{Value, json};

use super::FirecrackerMachine;
use crate::{Error, vmm::Version};

/// The first release with free page reporting.
const REPORTING: Version = Version(1, 14, 0);

pub(super) fn reports_free_pages(version: Version) -> bool {
    version >= REPORTING
}

/// The body of `PUT /balloon`.
pub(super) fn device(version: Version) -> Value {
    // Only the statistics tell how large the balloon is. The guest need hardly ever be woken for the rest of them.
    let mut device = json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 3600});
    if reports_free_pages(version) {
        device["free_page_reporting"] = true.into();
    }
    device
}

impl FirecrackerMachine {
    pub(super) async fn resize_balloon(&mut self, mib: u32) -> Result<(), Error> {
        self.api.call(Method::PATCH, "/balloon", &json!({"amount_mib": mib})).await
    }

    pub(super) async fn balloon_size(&mut self) -> Result<u32, Error> {
        let size = self.api.get("/balloon/statistics").await?["actual_mib"].as_u64().unwrap_or(0);
        Ok(size.try_into().unwrap_or(u32::MAX))
    }
}
