//! `ARG` and `ENV`: which variables there are at each line.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};

use super::{
    statements::first_word,
    value::Value,
    words::{Expander, Others, Variables, split},
};

pub(super) const PLATFORM: &str = "linux/amd64";
/// A `FROM` sees these, and a stage those that it declares.
const PLATFORM_ARGS: [(&str, &str); 4] = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// `RUN` sees these with no `ARG`, in capitals or not.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub(super) struct Scope<'a> {
    escape: char,
    /// `--build-arg`.
    given: &'a BTreeMap<String, String>,
    declared: BTreeSet<String>,
    /// Those from before `FROM`, once that is passed.
    global: Option<Variables>,
    variables: Variables,
    /// Those of the variables that the node does not know, so that each `RUN` has to bring them.
    args: BTreeSet<String>,
}

impl<'a> Scope<'a> {
    pub(super) fn new(escape: char, given: &'a BTreeMap<String, String>) -> Self {
        let both =
            |(name, value): (&str, &str)| ["BUILD", "TARGET"].map(|side| (side.to_owned() + name, Some(value.into())));
        let variables = PLATFORM_ARGS.into_iter().flat_map(both).collect();
        Self { escape, given, declared: BTreeSet::new(), global: None, variables, args: BTreeSet::new() }
    }

    pub(super) fn enter_stage(&mut self) {
        let proxies = self.given.iter().filter(|(name, _)| PROXY_ARGS.contains(&&*name.to_ascii_uppercase()));
        let proxies = proxies.map(|(name, value)| (name.clone(), Some(value.as_str().into()))).collect();
        self.global = Some(std::mem::replace(&mut self.variables, proxies));
        self.args = self.variables.keys().cloned().collect();
        self.declared.extend(self.args.iter().cloned());
    }

    pub(super) fn expander(&self) -> Expander<'_> {
        let others = if self.global.is_some() { Others::Kept } else { Others::Unset };
        Expander { variables: &self.variables, others, escape: self.escape, quotes: true }
    }

    /// The given arguments that no `ARG` has asked for.
    pub(super) fn unused(&self) -> impl Iterator<Item = &String> {
        self.given.keys().filter(|name| !self.declared.contains(*name))
    }

    pub(super) fn arg(&mut self, arguments: &str) -> anyhow::Result<()> {
        for word in split(arguments, self.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let name = self.name(name)?;
            let value = match (self.given.get(&name), default) {
                (Some(given), _) => Some(given.as_str().into()),
                (None, Some(default)) => Some(self.expander().value(default)?),
                (None, None) => self.global.as_ref().and_then(|global| global.get(&name).cloned().flatten()),
            };
            self.declared.insert(name.clone());
            if value.is_some() {
                self.args.insert(name.clone());
                self.variables.insert(name, value);
            } else {
                self.variables.entry(name).or_default();
            }
        }
        Ok(())
    }

    /// The arguments of the step: names and values in turn.
    pub(super) fn env(&mut self, arguments: &str) -> anyhow::Result<Vec<String>> {
        let mut pairs = self.pairs(arguments)?;
        for (name, _) in &pairs {
            self.args.remove(name);
        }
        let mut step = Vec::new();
        while !pairs.is_empty() {
            // Docker puts in the values from before the line, and the node those so far. So readers go first.
            let is_read = |name: &str| pairs.iter().any(|(other, value)| other != name && value.uses(name));
            let next = pairs.iter().position(|(name, _)| !is_read(name));
            let (name, value) = pairs.remove(next.context("variables of the image cannot swap values in one ENV")?);
            let reads = |arg: &&String| self.variables.get(*arg).into_iter().flatten().any(|value| value.uses(&name));
            if let Some(arg) = self.args.iter().find(reads) {
                bail!("ARG {arg} holds the image's ${name}, which would change with it; make {arg} an ENV");
            }
            step.extend([name.clone(), value.for_step()?]);
            if value.text().is_some() {
                self.variables.insert(name, Some(value));
            } else {
                self.variables.remove(&name);
            }
        }
        Ok(step)
    }

    fn pairs(&self, arguments: &str) -> anyhow::Result<Vec<(String, Value)>> {
        let words = split(arguments, self.escape);
        let written = if words.first().is_some_and(|word| word.contains('=')) {
            let pair = |word: &&'_ str| word.find('=').with_context(|| format!("expected NAME=VALUE, not {word:?}"));
            words.iter().map(|word| pair(word).map(|at| (&word[..at], &word[at + 1..]))).collect::<Result<_, _>>()?
        } else {
            let (name, value) = first_word(arguments);
            ensure!(!value.is_empty(), "ENV {name} has no value; write {name}=\"\" for an empty one");
            vec![(name, value)]
        };
        let mut pairs = Vec::<(String, Value)>::new();
        for (name, value) in written {
            let name = self.name(name)?;
            pairs.retain(|(earlier, _)| *earlier != name);
            pairs.push((name, self.expander().value(value)?));
        }
        Ok(pairs)
    }

    fn name(&self, word: &str) -> anyhow::Result<String> {
        Some(self.expander().text(word)?).filter(|name| !name.is_empty()).context("a variable has no name")
    }

    /// What gives a command the `ARG`s, to put in front of it. A shell cannot hold one with a name such as `a-b`.
    pub(super) fn exports(&self) -> anyhow::Result<String> {
        let is_plain = |name: &&String| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let values =
            self.args.iter().filter(is_plain).filter_map(|name| Some((name, self.variables.get(name)?.as_ref()?)));
        let words = values.map(|(name, value)| Ok(format!(" {name}={}", value.for_shell()?)));
        let words = words.collect::<anyhow::Result<String>>()?;
        Ok(if words.is_empty() { words } else { format!("export{words}; ") })
    }
}
