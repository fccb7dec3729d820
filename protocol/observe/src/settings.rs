//! The `[telemetry]` section of the settings.

use std::net::SocketAddr;

use reqwest::Url;
use serde::{Deserialize, Serialize};

/// Where metrics are served, and where traces go.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where `/metrics`, `/live` and `/ready` are served. Unset, they are not.
    pub metrics_listen: Option<SocketAddr>,
    /// The base URL of a receiver of OTLP over HTTP. Unset, no trace is sent.
    pub otlp_endpoint: Option<String>,
    /// How many of a hundred requests are traced.
    pub trace_percent: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { metrics_listen: None, otlp_endpoint: None, trace_percent: 100.0 }
    }
}

impl Settings {
    /// Says what is wrong, if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        let is_usable = |url: Url| matches!(url.scheme(), "http" | "https") && url.query().is_none();
        if self.otlp_endpoint.as_deref().is_some_and(|url| !Url::parse(url).is_ok_and(is_usable)) {
            Err("telemetry.otlp_endpoint must be a URL such as http://127.0.0.1:4318".into())
        } else if !(0.0..=100.0).contains(&self.trace_percent) {
            Err("telemetry.trace_percent must be from 0 to 100".into())
        } else {
            Ok(())
        }
    }
}
