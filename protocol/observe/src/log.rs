//! Sets up the process's log and its traces.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_sdk::{
    Resource,
    trace::{Sampler, SdkTracerProvider},
};
use serde::{Deserialize, Serialize};
use tracing::{Level, Metadata, level_filters::LevelFilter};
use tracing_subscriber::{
    Layer,
    filter::{Targets, filter_fn},
    fmt,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::{
    Settings,
    export::exporter,
    request::{LOGGED, TRACED},
};

/// Libraries that log every connection and request that does not go as planned. Hotbed says what matters of that.
const NOISY: [&str; 4] = ["pingora_core", "fuser", "libublk", "sqlx"];
const LAST_EXPORT: Duration = Duration::from_secs(2);

/// How the lines of the log are written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One object on each line.
    Json,
}

/// Sends the spans that are left when it is dropped.
#[derive(Debug)]
pub struct Traces(SdkTracerProvider);

impl Drop for Traces {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(LAST_EXPORT);
    }
}

/// Starts the log on stderr, filtered by `log`, and the traces of `service`.
pub fn start(service: &'static str, log: &str, format: LogFormat, settings: &Settings) -> io::Result<Traces> {
    let wanted: Targets =
        log.parse().map_err(|bad| io::Error::other(format!("cannot read the `log` setting: {bad}")))?;
    let quiet = NOISY.into_iter().filter(|noisy| wanted.iter().all(|(target, _)| !target.starts_with(noisy)));
    let quiet: Vec<_> =
        quiet.filter(|noisy| wanted.would_enable(noisy, &Level::WARN)).map(|it| (it, Level::ERROR)).collect();
    let wanted = wanted.with_targets(quiet);
    let most = wanted.iter().map(|(_, level)| level).chain(wanted.default_level()).fold(LevelFilter::INFO, Ord::max);
    let is_logged = move |about: &Metadata<'_>| match about.is_span() {
        true => about.target() == LOGGED,
        false => wanted.would_enable(about.target(), about.level()),
    };
    let lines = fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.with_ansi(false).json().flatten_event(true).with_span_list(false).boxed(),
    };

    let provider = provider(service, settings)?;
    let is_traced = |about: &Metadata<'_>| about.is_span() && [LOGGED, TRACED].contains(&about.target());
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("hotbed")).with_context_activation(false);
    let spans = spans.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
    tracing_subscriber::registry()
        .with(lines.with_filter(filter_fn(is_logged).with_max_level_hint(most)))
        .with(spans.with_filter(filter_fn(is_traced).with_max_level_hint(LevelFilter::INFO)))
        .try_init()
        .map_err(io::Error::other)?;
    Ok(Traces(provider))
}

/// One that sends nothing still makes the requests' ids.
fn provider(service: &'static str, settings: &Settings) -> io::Result<SdkTracerProvider> {
    let Some(endpoint) = &settings.otlp_endpoint else {
        return Ok(SdkTracerProvider::builder().with_sampler(Sampler::AlwaysOff).build());
    };
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned();
    let about = [KeyValue::new("service.version", env!("CARGO_PKG_VERSION")), KeyValue::new("host.name", host)];
    // The choice is a function of the trace's id, so all roles make the same one.
    Ok(SdkTracerProvider::builder()
        .with_sampler(Sampler::TraceIdRatioBased(settings.trace_percent / 100.0))
        .with_resource(Resource::builder().with_service_name(service).with_attributes(about).build())
        .with_batch_exporter(exporter(endpoint)?)
        .build())
}
