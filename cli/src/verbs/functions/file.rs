//! The `hotbed.toml` in a function's folder, which fills in what the flags leave out.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use hotbed_protocol::api::Schedule;
use serde::{Deserialize, de::IntoDeserializer};
use toml::{Value, de::DeTable};

use super::{
    deploy::Deploy,
    options::{in_front, schedule},
};
use crate::{
    text_file::read_toml,
    verbs::{args::seconds, machine::mebibytes},
};

pub(super) const FILE: &str = "hotbed.toml";
const KEYS: &str = "cmd handler language lambda port warm_up warm_up_body on_restore concurrency isolate timeout \
    start_timeout image dockerfile build_args env secrets cpus memory disk public min max min_warm max_warm queue \
    queue_timeout pause_after drop_after retries schedules";

/// Does nothing if the folder has no such file.
pub(super) fn fill_in(deploy: &mut Deploy, folder: &Path) -> anyhow::Result<()> {
    let path = folder.join(FILE);
    if !path.exists() {
        return Ok(());
    }
    let text = read_toml(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let place = |offset: usize| {
        format!("{}, line {}", path.display(), 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count())
    };
    // The line itself is left out, since it may hold a secret.
    let malformed = |error: toml::de::Error| {
        anyhow!("{}: not valid TOML: {}", place(error.span().map_or(0, |span| span.start)), error.message())
    };
    let has_program = deploy.program.cmd.is_some() || deploy.program.handler.is_some();
    let has_base = deploy.source.image.is_some() || deploy.source.dockerfile.is_some();
    for (key, value) in DeTable::parse(&text).map_err(malformed)?.into_inner() {
        let (at, key) = (key.span().start, key.get_ref().replace('-', "_"));
        let value = Value::deserialize(value.into_deserializer()).map_err(malformed)?;
        // A flag replaces the file's other choice too.
        if !(has_program && matches!(&*key, "cmd" | "handler") || has_base && matches!(&*key, "image" | "dockerfile")) {
            take(deploy, &key, value, folder).with_context(|| format!("{}: {}", place(at), key.escape_debug()))?;
        }
    }
    ensure!(
        deploy.program.cmd.is_none() || deploy.program.handler.is_none(),
        "{} has both cmd and handler",
        path.display()
    );
    ensure!(
        deploy.source.image.is_none() || deploy.source.dockerfile.is_none(),
        "{} has both image and dockerfile",
        path.display()
    );
    Ok(())
}

fn take(deploy: &mut Deploy, key: &str, value: Value, folder: &Path) -> anyhow::Result<()> {
    fn unless_set<T>(option: &mut Option<T>, value: anyhow::Result<T>) -> anyhow::Result<()> {
        option.get_or_insert(value?);
        Ok(())
    }
    ensure!(!value.to_string().contains(char::REPLACEMENT_CHARACTER), "it is not UTF-8; save the file as UTF-8");
    let Deploy { program, source, variables, settings, size, .. } = deploy;
    let text = || value.as_str().map(|text| text.trim().to_owned()).context("expected a text in quotes");
    let flag = || value.as_bool().context("expected true or false");
    let number = || value.as_integer().and_then(|it| it.try_into().ok()).context("expected a whole number from 0 up");
    let with = |read: fn(&str) -> Result<u32, &'static str>| {
        read(&text().unwrap_or_else(|_| value.to_string())).map_err(|error| anyhow!(error))
    };
    let one_of = |choices: [&str; 2]| {
        text()
            .ok()
            .filter(|it| choices.contains(&&**it))
            .with_context(|| format!("expected {:?} or {:?}", choices[0], choices[1]))
    };
    match key {
        "cmd" => unless_set(&mut program.cmd, text()),
        "handler" => unless_set(&mut program.handler, text()),
        "language" => unless_set(&mut program.language, one_of(["python", "node"])),
        "lambda" => unless_set(&mut program.lambda, flag()),
        "port" => {
            unless_set(&mut program.port, number().and_then(|port: u32| port.try_into().context("expected a port")))
        }
        "warm_up" => unless_set(&mut program.warm_up, text()),
        "warm_up_body" => unless_set(&mut program.warm_up_body, text()),
        "on_restore" => unless_set(&mut program.on_restore, text()),
        "concurrency" => unless_set(&mut program.concurrency, number()),
        "isolate" => unless_set(&mut program.isolate, one_of(["version", "request"])),
        "timeout" => unless_set(&mut program.timeout, with(seconds)),
        "start_timeout" => unless_set(&mut program.start_timeout, with(seconds)),
        "image" => unless_set(&mut source.image, text()),
        "dockerfile" => unless_set(&mut source.dockerfile, text().map(|path| folder.join(path))),
        "build_args" => pairs(&value).map(|pairs| in_front(pairs, &mut source.build_arg)),
        "env" => pairs(&value).map(|pairs| in_front(pairs, &mut variables.env)),
        "secrets" => {
            let wrong = "expected a list of names, such as [\"TOKEN\"]; their values come from your variables, and never from this file";
            let names: Vec<String> = value
                .clone()
                .try_into()
                .ok()
                .filter(|all: &Vec<String>| !all.iter().any(|name| name.contains('=')))
                .context(wrong)?;
            deploy.expected_secrets = names.iter().map(|name| name.trim().into()).collect();
            Ok(())
        }
        "cpus" => unless_set(&mut size.cpus, number()),
        "memory" => unless_set(&mut size.memory, with(mebibytes)),
        "disk" => unless_set(&mut size.disk, with(mebibytes)),
        "public" => unless_set(&mut settings.public, flag()),
        "min" => unless_set(&mut settings.min, number()),
        "max" => unless_set(&mut settings.max, number()),
        "min_warm" => unless_set(&mut settings.min_warm, number()),
        "max_warm" => unless_set(&mut settings.max_warm, number()),
        "queue" => unless_set(&mut settings.queue, number()),
        "queue_timeout" => unless_set(&mut settings.queue_timeout, with(seconds)),
        "pause_after" => unless_set(&mut settings.pause_after, with(seconds)),
        "drop_after" => unless_set(&mut settings.drop_after, with(seconds)),
        "retries" => unless_set(&mut settings.retries, number()),
        "schedules" => unless_set(&mut settings.schedules, schedules(&value)),
        _ => {
            let nearest =
                KEYS.split_whitespace().min_by_key(|known| strsim::osa_distance(known, &key.to_ascii_lowercase()));
            bail!("there is no such key; did you mean {:?}?", nearest.unwrap_or_default())
        }
    }
}

fn pairs(value: &Value) -> anyhow::Result<BTreeMap<String, String>> {
    let pair = |(name, value): (&String, &Value)| match value {
        Value::String(text) => Ok((name.clone(), text.clone())),
        Value::Integer(_) | Value::Boolean(_) => Ok((name.clone(), value.to_string())),
        // A float would lose the zero of 3.10.
        _ => bail!("write the value of {name:?} as a text in quotes"),
    };
    value.as_table().context("expected a table, such as { NAME = \"value\" }")?.iter().map(pair).collect()
}

fn schedules(value: &Value) -> anyhow::Result<Vec<Schedule>> {
    let one = |item: &Value| match item.as_str() {
        Some(text) => Ok(schedule(text)),
        None => item.clone().try_into().map_err(|error: toml::de::Error| anyhow!("{}", error.message())),
    };
    value.as_array().context("expected a list, such as [\"0 * * * *\"]")?.iter().map(one).collect()
}
