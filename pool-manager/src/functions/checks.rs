//! Checks what clients say of a function, and fills in the defaults.

use std::{collections::BTreeMap, ops::RangeInclusive};

use axum::http::{Method, uri::PathAndQuery};
use bytes::Bytes;
use hotbed_protocol::{
    api::{FunctionSettings, Isolate, ProgramSpec},
    function::{Entry, Interface, Message, Program},
    guest::INVOKE_PORT,
    route::is_envds,
};

use super::schedules;
use crate::{
    builds, catalog,
    error::{ApiError, Result},
};

const MAX_NAME_BYTES: usize = 64;
const USUAL_PORT: u16 = 8080;
const USUAL_SERVER_CONCURRENCY: u32 = 8;
const USUAL_TIMEOUT_S: u32 = 60;
const USUAL_START_TIMEOUT_S: u32 = 300;
const MAX_INSTANCES: u32 = 1000;
const MAX_SCHEDULES: usize = 20;
const MAX_PATH_BYTES: usize = 8192;
/// Of a warm-up request's body and a schedule's, of the variables, and of the secrets.
const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_VARIABLES: usize = 256;

/// A name in lowercase.
pub(super) fn name(asked: &str) -> Result<String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if asked.len() > MAX_NAME_BYTES
        || !asked.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !asked.bytes().all(allowed)
    {
        return Err(ApiError::invalid(format!(
            "a function's name has 1 to {MAX_NAME_BYTES} letters, digits, \"-\" and \"_\", and begins with a letter or a digit; it is {asked:?}"
        )));
    }
    Ok(asked.to_ascii_lowercase())
}

/// What `asked` leaves out is as in `earlier`. Naming another program drops what only fitted the earlier one.
pub(super) fn inherit(asked: ProgramSpec, earlier: &ProgramSpec) -> ProgramSpec {
    let earlier = earlier.clone();
    let (timeout, start_timeout) = (asked.timeout.or(earlier.timeout), asked.start_timeout.or(earlier.start_timeout));
    let asked = ProgramSpec { timeout, start_timeout, isolate: asked.isolate.or(earlier.isolate), ..asked };
    if asked.cmd.is_some() || asked.handler.is_some() || asked.entrypoint.is_some() || asked.args.is_some() {
        return asked;
    }
    ProgramSpec {
        cmd: earlier.cmd,
        handler: earlier.handler,
        language: earlier.language,
        lambda: asked.lambda.or(earlier.lambda),
        port: asked.port.or(earlier.port),
        warm_up: asked.warm_up.or(earlier.warm_up),
        on_restore: asked.on_restore.or(earlier.on_restore),
        concurrency: asked.concurrency.or(earlier.concurrency.filter(|_| asked.isolate == earlier.isolate)),
        ..asked
    }
}

/// The program with its defaults, what it starts, and how it is spoken to.
pub(super) fn program(mut spec: ProgramSpec, has_secrets: bool) -> Result<(ProgramSpec, Entry, Program)> {
    spec.cmd = builds::command("cmd", spec.cmd.as_deref())?;
    let mut words = spec.entrypoint.iter().chain(&spec.args).flatten();
    words.try_for_each(|word| text("entrypoint and args", word))?;
    let entry = match (&spec.cmd, &spec.handler, spec.language, spec.entrypoint.is_some() || spec.args.is_some()) {
        (Some(command), None, None, false) => Entry::Command(command.clone()),
        (None, Some(name), Some(language), false) => Entry::Handler(language, handler(name)?),
        (None, None, None, _) => Entry::Inherited { entrypoint: spec.entrypoint.clone(), args: spec.args.clone() },
        (None, Some(_), None, false) => return Err(ApiError::invalid("a handler needs a language: python or node")),
        _ => return Err(ApiError::invalid("give one of: cmd; handler with language; entrypoint and args")),
    };
    let (is_lambda, is_isolated) =
        (*spec.lambda.get_or_insert(false), *spec.isolate.get_or_insert(Isolate::Version) == Isolate::Request);
    let interface = if is_lambda || spec.handler.is_some() {
        if spec.port.is_some() || spec.on_restore.is_some() {
            return Err(ApiError::invalid("port and onRestore are for a program that serves HTTP"));
        }
        Interface::RuntimeApi
    } else {
        match *spec.port.get_or_insert(USUAL_PORT) {
            port if port == 0 || port == INVOKE_PORT || is_envds(port) => {
                return Err(ApiError::invalid(format!("port cannot be {port}")));
            }
            port => Interface::Http(port),
        }
    };
    let usual = if is_isolated || interface == Interface::RuntimeApi { 1 } else { USUAL_SERVER_CONCURRENCY };
    match within("concurrency", *spec.concurrency.get_or_insert(usual), 1..=1000)? {
        2.. if is_isolated => return Err(ApiError::invalid("with isolate: request, concurrency is 1")),
        2.. if is_lambda && spec.handler.is_none() => {
            return Err(ApiError::invalid("a Lambda runtime has a concurrency of 1"));
        }
        _ => {}
    }
    within("timeout", *spec.timeout.get_or_insert(USUAL_TIMEOUT_S), 1..=3600)?;
    within("startTimeout", *spec.start_timeout.get_or_insert(USUAL_START_TIMEOUT_S), 1..=3600)?;
    spec.on_restore.iter().try_for_each(|it| path("onRestore", it))?;
    if let Some(warm_up) = &spec.warm_up {
        warm_up.path.iter().try_for_each(|it| path("the path of warmUp", it))?;
        warm_up.body.iter().try_for_each(|it| text("the body of warmUp", it))?;
    }
    let program =
        Program { interface, warm_up: spec.warm_up.clone(), on_restore: spec.on_restore.clone(), has_secrets };
    Ok((spec, entry, program))
}

pub(super) fn settings(settings: &FunctionSettings) -> Result<()> {
    let most = within("maxInstances", settings.max_instances, 1..=MAX_INSTANCES)?;
    within("minInstances", settings.min_instances, 0..=most)?;
    within("maxWarm", settings.max_warm, 0..=MAX_INSTANCES)?;
    within("minWarm", settings.min_warm, 0..=MAX_INSTANCES)?;
    within("queue", settings.queue, 1..=10_000)?;
    within("queueTimeout", settings.queue_timeout, 1..=3600)?;
    within("pauseAfter", settings.pause_after, 1..=86_400)?;
    within("dropAfter", settings.drop_after, 1..=86_400)?;
    within("retries", settings.retries, 0..=20)?;
    if settings.schedules.len() > MAX_SCHEDULES {
        return Err(ApiError::invalid(format!("a function has at most {MAX_SCHEDULES} schedules")));
    }
    settings.schedules.iter().try_for_each(|schedule| {
        schedule.path.iter().try_for_each(|it| path("the path of a schedule", it))?;
        schedule.body.iter().try_for_each(|it| text("the body of a schedule", it))?;
        schedules::next(&schedule.cron, catalog::now()).map(drop)
    })
}

/// Applies changes to a version's variables or secrets. No value is ever quoted.
pub(super) fn variables<T>(
    field: &str,
    mut all: BTreeMap<String, T>,
    changes: BTreeMap<String, Option<T>>,
    value: fn(&T) -> &str,
) -> Result<BTreeMap<String, T>> {
    for (name, change) in changes {
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_word || name.len() > 256 || name.starts_with(|c: char| c.is_ascii_digit()) || name.is_empty() {
            return Err(ApiError::invalid(format!(
                "a name in {field} is not 1 to 256 letters, digits and \"_\" with no digit first"
            )));
        }
        match change {
            Some(_) if name == "PORT" => return Err(ApiError::invalid(format!("{field} cannot set PORT; use port"))),
            Some(new) if value(&new).contains('\0') => {
                return Err(ApiError::invalid(format!("{name} in {field} holds a NUL character")));
            }
            Some(new) => all.insert(name, new),
            None => all.remove(&name),
        };
    }
    if all.len() > MAX_VARIABLES
        || all.iter().map(|(name, it)| name.len() + value(it).len()).sum::<usize>() > MAX_TEXT_BYTES
    {
        return Err(ApiError::invalid(format!(
            "{field} may have {MAX_VARIABLES} entries, and {MAX_TEXT_BYTES} bytes in all"
        )));
    }
    Ok(all)
}

/// A request to store. With neither a method nor a path, it is an event.
pub(crate) fn message(
    method: Option<String>,
    asked: Option<String>,
    content_type: Option<String>,
    body: Bytes,
) -> Result<Message> {
    let http = (method.is_some() || asked.is_some()).then(|| {
        (method.map_or("POST".into(), |method| method.to_ascii_uppercase()), asked.unwrap_or_else(|| "/".into()))
    });
    if let Some((method, asked)) = &http {
        path("path", asked)?;
        if method.len() > 32 || !method.parse::<Method>().is_ok_and(|method| method != Method::CONNECT) {
            return Err(ApiError::invalid(format!("method cannot be {method:?}")));
        }
    }
    Ok(Message { http, content_type, body })
}

fn handler(asked: &str) -> Result<String> {
    let is_plain = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-./$".contains(c));
    let parts = asked.rsplit_once(['.', ':']).filter(|_| asked.len() <= 256 && !asked.starts_with('-'));
    match parts {
        Some((module, function)) if is_plain(module) && is_plain(function) => Ok(asked.into()),
        _ => Err(ApiError::invalid(format!("handler must be module.function, such as app.handler; it is {asked:?}"))),
    }
}

fn path(what: &str, asked: &str) -> Result<()> {
    if asked.starts_with('/') && asked.len() <= MAX_PATH_BYTES && asked.parse::<PathAndQuery>().is_ok() {
        return Ok(());
    }
    Err(ApiError::invalid(format!(
        "{what} must begin with \"/\", be escaped as in a URL, and have at most {MAX_PATH_BYTES} bytes; it is {asked:?}"
    )))
}

fn text(what: &str, asked: &str) -> Result<()> {
    match asked.len() <= MAX_TEXT_BYTES && !asked.contains('\0') {
        true => Ok(()),
        false => Err(ApiError::invalid(format!("{what} may have {MAX_TEXT_BYTES} bytes, and no NUL character"))),
    }
}

fn within(field: &str, value: u32, range: RangeInclusive<u32>) -> Result<u32> {
    match range.contains(&value) {
        true => Ok(value),
        false => {
            Err(ApiError::invalid(format!("{field} is {value}, and must be from {} to {}", range.start(), range.end())))
        }
    }
}
