//! What a request may ask for. Anything that Hotbed would not carry out is refused by name.

use std::{collections::BTreeMap, ops::RangeInclusive};

use hotbed_protocol::{
    api::NewSandbox,
    node::{OnDeadline, Resources},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Settings,
    error::{ApiError, Result},
    sandbox::{Policy, Retention},
};

pub(crate) const MAX_METADATA_PAIRS: usize = 64;
const MAX_METADATA_BYTES: usize = 32 << 10;
const MAX_ENV_VARS: usize = 1024;
/// Below the 128 KiB that Linux allows for one variable.
const MAX_ENV_BYTES: usize = 120 << 10;
const MAX_NAME_BYTES: usize = 256;
const RETENTION_S: RangeInclusive<u64> = 3600..=100 * 36525 * 864;

pub(crate) fn check_create(request: &NewSandbox) -> Result<()> {
    let unbuilt = [
        ("volumeMounts", request.volume_mounts.iter().flatten().next().is_some(), "Hotbed has no volumes"),
        (
            "iam",
            request.iam.iter().flatten().any(|(name, value)| name != "tokens" || !is_empty(value)),
            "Hotbed issues no identity tokens",
        ),
    ];
    if let Some((field, _, why)) = unbuilt.into_iter().find(|(_, asked, _)| *asked) {
        return Err(unsupported(field, why));
    }
    if let Some(metadata) = &request.metadata {
        check_pairs("metadata", metadata, MAX_METADATA_PAIRS, MAX_METADATA_BYTES)?;
    }
    if let Some(env) = &request.env_vars {
        check_pairs("envVars", env, MAX_ENV_VARS, MAX_ENV_BYTES)?;
        if let Some(name) = env.keys().find(|name| name.contains('=')) {
            return Err(ApiError::invalid(format!("envVars: the name {name:?} holds \"=\"")));
        }
    }
    Ok(())
}

/// A guest cannot change the size that it has in its snapshot.
pub(crate) fn check_size(cpu_count: Option<u32>, memory_mb: Option<u32>, fixed: Resources) -> Result<()> {
    for (field, asked, fixed) in [("cpuCount", cpu_count, fixed.vcpus), ("memoryMB", memory_mb, fixed.memory_mib)] {
        if let Some(asked) = asked.filter(|&asked| asked != fixed) {
            return Err(unsupported(&format!("{field} {asked}"), &format!("the template fixes it at {fixed}")));
        }
    }
    Ok(())
}

/// What a create asks for its deadline and its pauses, and what the operator chose where it does not say.
pub(crate) fn policy(request: &NewSandbox, default_timeout_s: u32, settings: &Settings) -> Result<Policy> {
    let auto_resume = request.auto_resume.is_some_and(|resume| resume.enabled);
    let on_deadline = match (request.auto_pause.unwrap_or(settings.auto_pause), request.auto_pause_memory) {
        (false, Some(false)) => return Err(ApiError::invalid("autoPauseMemory: false needs autoPause: true")),
        (false, _) => OnDeadline::Kill,
        (true, Some(false)) if auto_resume => {
            let message = "autoResume cannot go with autoPauseMemory: false, since a request never boots a guest";
            return Err(ApiError::invalid(message));
        }
        (true, Some(false)) => OnDeadline::PauseDisk,
        (true, _) => OnDeadline::Pause,
    };
    let retention = match (request.paused_retention_seconds, request.auto_pause, settings.auto_pause_retention_s) {
        (Some(asked), ..) => retention(asked)?,
        (None, None, Some(seconds)) => Retention::UnaskedSeconds(seconds.into()),
        (None, ..) => Retention::UntilDeleted,
    };
    let timeout_s = first_timeout_s(request.timeout, default_timeout_s, settings)?;
    Ok(Policy::new(on_deadline, auto_resume, timeout_s, retention))
}

pub(crate) fn retention(asked_s: Option<u64>) -> Result<Retention> {
    match asked_s {
        Some(seconds) if !RETENTION_S.contains(&seconds) => Err(ApiError::invalid(format!(
            "pausedRetentionSeconds is {seconds}, and must be null or from {} (an hour) to {} (100 years)",
            RETENTION_S.start(),
            RETENTION_S.end()
        ))),
        Some(seconds) => Ok(Retention::Seconds(seconds)),
        None => Ok(Retention::UntilDeleted),
    }
}

/// A span that a client asked for in `field`, or else `default_s`, within the operator's limit.
pub(crate) fn lifetime(
    field: &str,
    asked_s: Option<u32>,
    default_s: u32,
    settings: &Settings,
) -> Result<SignedDuration> {
    within_limit(field, asked_s, default_s, settings).map(seconds)
}

/// The same for a sandbox that is about to start.
pub(crate) fn first_timeout_s(asked_s: Option<u32>, default_s: u32, settings: &Settings) -> Result<u32> {
    if asked_s == Some(0) {
        return Err(ApiError::invalid(
            "timeout must be at least 1 second, or the sandbox's time would be up as it starts",
        ));
    }
    within_limit("timeout", asked_s, default_s, settings)
}

fn within_limit(field: &str, asked_s: Option<u32>, default_s: u32, settings: &Settings) -> Result<u32> {
    let most = settings.max_timeout_s;
    match asked_s.unwrap_or(default_s.min(most)) {
        seconds if seconds <= most => Ok(seconds),
        seconds => Err(ApiError::invalid(format!(
            "{field} is {seconds} seconds, and the limit is {most} (pool_manager.max_timeout_s)"
        ))),
    }
}

pub(crate) fn seconds(count: u32) -> SignedDuration {
    SignedDuration::from_secs(count.into())
}

pub(crate) fn deadline(now: Timestamp, lifetime: SignedDuration) -> Timestamp {
    now.checked_add(lifetime).unwrap_or(Timestamp::MAX)
}

pub(crate) fn unsupported(field: &str, why: &str) -> ApiError {
    ApiError::invalid(format!("{field} is not supported: {why}"))
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn check_pairs(field: &str, pairs: &BTreeMap<String, String>, max_pairs: usize, max_bytes: usize) -> Result<()> {
    let bytes: usize = pairs.iter().map(|(name, value)| name.len() + value.len()).sum();
    let problem = if pairs.len() > max_pairs {
        format!("it has {} entries, and the limit is {max_pairs}", pairs.len())
    } else if bytes > max_bytes {
        format!("it holds {bytes} bytes, and the limit is {max_bytes}")
    } else if pairs.keys().any(|name| !(1..=MAX_NAME_BYTES).contains(&name.len())) {
        format!("a name must have 1 to {MAX_NAME_BYTES} bytes")
    } else if let Some((name, _)) = pairs.iter().find(|(name, value)| name.contains('\0') || value.contains('\0')) {
        format!("the entry {name:?} holds a NUL character")
    } else {
        return Ok(());
    };
    Err(ApiError::invalid(format!("{field}: {problem}")))
}
