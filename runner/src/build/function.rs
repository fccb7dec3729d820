//! The end of a function's build: its program is started, and must then answer in a copy of its snapshot.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use hotbed_protocol::{
    function::{Entry, FunctionOrder, Interface, Language, Program},
    guest::{RUNTIME_API_PORT, Request},
    node::Resources,
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{Job, Log, origin::Draft};
use crate::{
    Error,
    envd::{Envd, Heard},
    function::{Link, PROGRAM_TAG, Revived},
    library::Stored,
    lines::{Lines, tidy},
    working_set,
};

const PYTHON_RUNTIME: &str = include_str!("../../runtimes/handler.py");
const NODE_RUNTIME: &str = include_str!("../../runtimes/handler.cjs");
/// How long a program's last words may take to arrive.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// How many lines of the restored program are shown.
const MAX_SHOWN: usize = 200;
const REGION: &str = "us-east-1";

/// The command for a shell, unless it is a handler's or nothing names one.
pub(super) fn command(entry: &Entry, image_entrypoint: &[String], image_args: &[String]) -> Option<String> {
    let words = match entry {
        Entry::Command(command) => return Some(command.clone()),
        Entry::Handler(..) => return None,
        Entry::Inherited { entrypoint: Some(own), args } => [own, args.as_deref().unwrap_or_default()].concat(),
        Entry::Inherited { entrypoint: None, args } => {
            [image_entrypoint, args.as_deref().unwrap_or(image_args)].concat()
        }
    };
    exec(words.iter().map(String::as_str)).filter(|_| !words.is_empty())
}

fn exec<'a>(words: impl IntoIterator<Item = &'a str>) -> Option<String> {
    shlex::try_join(words).ok().map(|words| format!("exec {words}"))
}

/// Starts the program, and returns once it is ready to be captured.
pub(super) async fn start(
    envd: &Arc<Envd>,
    order: &FunctionOrder,
    draft: &Draft,
    size: Resources,
    log: &Log,
) -> Result<(), Error> {
    let (script, shown) = match &order.entry {
        Entry::Handler(Language::Python, name) => (exec(["python3", "-c", PYTHON_RUNTIME, name]), Some(name)),
        Entry::Handler(Language::Node, name) => (exec(["node", "-e", NODE_RUNTIME, name]), Some(name)),
        _ => (draft.start.clone(), draft.start.as_ref()),
    };
    let nothing =
        || Error::Build("there is nothing to start: give a command or a handler, or an image with a CMD".into());
    let (script, shown) = script.zip(shown).ok_or_else(nothing)?;
    let awaited = match order.program.interface {
        Interface::Http(port) => format!("listen on port {port}, which is $PORT,"),
        Interface::RuntimeApi => {
            let arn = format!("arn:aws:lambda:{REGION}:000000000000:function:{}:{}", order.name, order.version);
            envd.call(&Request::OfferRuntimeApi { arn }).await?;
            "ask for an invocation".into()
        }
    };
    log.info(&format!("Starting {shown}")).await;
    // One stream keeps its lines in order.
    let script = format!("exec 2>&1\n{script}");
    let mut command = envd.spawn_tagged(&script, PROGRAM_TAG, variables(order, draft, size)).await?;

    let mut lines = Lines::default();
    let follow = async {
        loop {
            match command.next().await? {
                Heard::Output(bytes) => log.output(lines.push(&bytes)).await,
                Heard::End(end) => {
                    return Err(Error::Build(format!("the program ended as it started, with {}", tidy(&end.status))));
                }
            }
        }
    };
    let (link, limit) =
        (Link::new(envd.clone(), order.program.clone()), Duration::from_secs(order.start_timeout_s.into()));
    let get_ready = async {
        let late =
            |_| Error::Build(format!("the program did not {awaited} within {} s (startTimeout)", limit.as_secs()));
        timeout(limit, link.until_ready()).await.map_err(late)??;
        if order.program.warm_up.is_some() {
            log.info("Sending the warm-up request").await;
            link.warm_up(limit).await?;
        }
        log.info("The program is ready").await;
        link.before_snapshot(limit).await
    };
    let outcome = tokio::select! {
        biased;
        ended = follow => ended,
        // What it has printed belongs in this log, and not in that of each instance.
        ready = async { (get_ready.await, link.hang_up(), sleep(LAST_WORDS).await).0 } => ready,
    };
    log.output(lines.rest()).await;
    outcome
}

fn variables(order: &FunctionOrder, draft: &Draft, size: Resources) -> BTreeMap<String, String> {
    let (name, version) = (order.name.clone(), order.version.to_string());
    let mut usual = vec![("PYTHONUNBUFFERED", "1".into())];
    let mut fixed = vec![("HOTBED_FUNCTION", name.clone()), ("HOTBED_VERSION", version.clone())];
    fixed.push(("HOTBED_CONCURRENCY", order.concurrency.to_string()));
    match order.program.interface {
        Interface::Http(port) => fixed.push(("PORT", port.to_string())),
        Interface::RuntimeApi => {
            usual.extend(draft.context.workdir.clone().map(|folder| ("LAMBDA_TASK_ROOT", folder)));
            usual.extend(["AWS_REGION", "AWS_DEFAULT_REGION"].map(|name| (name, REGION.into())));
            fixed.extend([
                ("AWS_LAMBDA_RUNTIME_API", format!("127.0.0.1:{RUNTIME_API_PORT}")),
                ("AWS_LAMBDA_INITIALIZATION_TYPE", "snap-start".into()),
                ("AWS_LAMBDA_LOG_GROUP_NAME", format!("/aws/lambda/{name}")),
                ("AWS_LAMBDA_LOG_STREAM_NAME", version.clone()),
                ("AWS_LAMBDA_FUNCTION_NAME", name),
                ("AWS_LAMBDA_FUNCTION_VERSION", version),
                ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", size.memory_mib.to_string()),
            ]);
        }
    }
    usual.retain(|(name, _)| !draft.context.env.contains_key(*name));
    let owned = |(name, value): (&str, String)| (name.to_owned(), value);
    let secrets = order.secrets.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
    usual.into_iter().map(owned).chain(order.env.clone()).chain(secrets).chain(fixed.into_iter().map(owned)).collect()
}

/// Restores the snapshot as a warm VM would be, and keeps what that read as its working set.
pub(super) async fn try_out(job: &Job, stored: &Arc<Stored>, program: &Program) -> Result<(), Error> {
    job.log.info("Restoring it once").await;
    let _seat = super::guest::seat(job, stored.resources).await?;
    let (said, recording) = (Arc::new(Mutex::new(Vec::new())), working_set::Recording::begin(&job.node, stored).await);
    let hear = {
        let said = said.clone();
        move |line| {
            let mut said = said.lock();
            if said.len() < MAX_SHOWN {
                said.push(line);
            }
        }
    };
    let outcome = Revived::try_out(&job.node, stored, program, hear, LAST_WORDS).await;
    let said = std::mem::take(&mut *said.lock());
    job.log.output(said).await;
    outcome?;
    recording.keep().await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entrypoint_and_its_arguments_replace_an_images_as_in_docker_and_stay_words() {
        let list = |words: &[&str]| Vec::from_iter(words.iter().map(ToString::to_string));
        let with = |entrypoint: Option<&[&str]>, args: Option<&[&str]>| {
            let entry = Entry::Inherited { entrypoint: entrypoint.map(list), args: args.map(list) };
            command(&entry, &list(&["serve"]), &list(&["--usual"]))
        };
        assert_eq!(with(None, None).unwrap(), "exec serve --usual");
        assert_eq!(with(None, Some(&["a b", "$x;"])).unwrap(), "exec serve 'a b' '$x;'");
        assert_eq!(with(Some(&["other"]), None).unwrap(), "exec other");
        assert_eq!(with(Some(&[]), None), None);
    }
}
