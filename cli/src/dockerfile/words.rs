//! Quotes, escapes and variables in the arguments of instructions, by Docker's rules.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};

use super::value::Value;
use crate::context::pattern;

/// The longest value, in bytes. Linux allows a variable no more.
const MAX_VALUE: usize = 128 << 10;
/// How deep `${A:-${B:-...}}` may go.
const MAX_DEPTH: usize = 15;
/// The longest value that `${A#x}` and its like search, in bytes.
const MAX_SEARCHED: usize = 1024;
const OPERATORS: [&str; 12] = [":-", ":+", ":?", "-", "+", "?", "##", "#", "%%", "%", "//", "/"];

/// The variables whose values the Dockerfile gives. `None` is an `ARG` that has none, which the image may still set.
pub(super) type Variables = BTreeMap<String, Option<Value>>;

/// What a variable is that has no value in the Dockerfile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Others {
    /// Unset, since there is no image yet.
    Unset,
    /// Left for the node to put in.
    Kept,
    /// An error, unless it is an `ARG`, since the text is needed here.
    Refused,
}

#[derive(Clone, Copy)]
pub(super) struct Expander<'a> {
    pub(super) variables: &'a Variables,
    pub(super) others: Others,
    pub(super) escape: char,
    /// In a here-document, quotes are plain text.
    pub(super) quotes: bool,
}

/// Cuts at the spaces that are neither quoted nor escaped. The words keep their quotes.
pub(super) fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let is_gap = |c: char| {
        match (std::mem::take(&mut escaped), quote) {
            (true, _) => {}
            (_, None | Some('"')) if c == escape => escaped = true,
            (_, Some(open)) if c == open => quote = None,
            (_, None) if matches!(c, '"' | '\'') => quote = Some(c),
            (_, None) => return c.is_ascii_whitespace(),
            _ => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

impl Expander<'_> {
    pub(super) fn value(self, mut word: &str) -> anyhow::Result<Value> {
        self.until(&mut word, None, 0)
    }

    /// For what has to be known before the build starts.
    pub(super) fn text(self, word: &str) -> anyhow::Result<String> {
        let others = if self.others == Others::Kept { Others::Refused } else { self.others };
        let value = Self { others, ..self }.value(word)?;
        value.text().map(Into::into).context("this uses an ARG that depends on the image's variables")
    }

    /// Reads up to `end`, which is taken too.
    fn until(self, rest: &mut &str, end: Option<char>, depth: usize) -> anyhow::Result<Value> {
        let (mut value, in_quotes) = (Value::default(), end == Some('"'));
        loop {
            match (take(rest), end) {
                (next, _) if next == end => return Ok(value),
                (None, _) => bail!("a closing {} is missing", end.unwrap_or_default()),
                (Some('$'), _) => {
                    value.append(self.variable(rest, depth)?);
                    ensure!(value.size() <= MAX_VALUE, "a value grows to more than {} KiB", MAX_VALUE >> 10);
                }
                (Some('"'), _) if self.quotes => value.append(self.until(rest, Some('"'), depth)?),
                (Some('\''), _) if self.quotes && !in_quotes => {
                    let (text, after) = rest.split_once('\'').context("a closing ' is missing")?;
                    value.push(text);
                    *rest = after;
                }
                (Some(c), _) if c == self.escape && (!in_quotes || rest.starts_with(['"', '$', c])) => {
                    value.push(&String::from_iter(take(rest)));
                }
                (Some(c), _) => value.push(c.encode_utf8(&mut [0; 4])),
            }
        }
    }

    /// Reads what follows a dollar sign.
    fn variable(self, rest: &mut &str, depth: usize) -> anyhow::Result<Value> {
        ensure!(depth < MAX_DEPTH, "variables are nested more than {MAX_DEPTH} deep");
        let braced = skip(rest, "{");
        let name = take_name(rest);
        if !braced {
            return if name.is_empty() { Ok("$".into()) } else { self.apply(name, "", Value::default()) };
        }
        ensure!(!name.is_empty(), "expected a variable's name after ${{");
        if skip(rest, "}") {
            return self.apply(name, "", Value::default());
        }
        let operator = OPERATORS.into_iter().find(|operator| skip(rest, operator));
        let operator = operator.with_context(|| format!("expected }} or an operator such as :- after ${{{name}"))?;
        if !operator.starts_with(['#', '%', '/']) {
            return self.apply(name, operator, self.until(rest, Some('}'), depth + 1)?);
        }
        let here = Self { others: if self.others == Others::Kept { Others::Refused } else { self.others }, ..self };
        let wanted = here.until(rest, Some(if operator.starts_with('/') { '/' } else { '}' }), depth + 1)?;
        let new = if operator.starts_with('/') { here.until(rest, Some('}'), depth + 1)? } else { Value::default() };
        let old = here.apply(name, "", Value::default())?;
        let (Some(old), Some(wanted), Some(new)) = (old.text(), wanted.text(), new.text()) else {
            bail!("${{{name}{operator}...}} uses an ARG that depends on the image's variables")
        };
        Ok(edit(old, operator, wanted, new)?.as_str().into())
    }

    fn apply(self, name: &str, operator: &'static str, word: Value) -> anyhow::Result<Value> {
        let can_be_set = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        let value = match (self.variables.get(name), self.others) {
            (Some(Some(value)), _) => Some(value),
            (_, Others::Kept) if can_be_set && !operator.ends_with('?') => {
                return Ok(Value::variable(name, operator, word));
            }
            (None, Others::Refused) if can_be_set => bail!(
                "${name} can come only from the image, which is not known here; give it a value with ARG or ENV, or \
                 write {}${name} for the text itself",
                self.escape
            ),
            _ => None,
        };
        let is_open = value.is_some_and(|value| value.text().is_none());
        ensure!(!is_open || !operator.starts_with(':'), "whether ${name} is empty depends on the image's variables");
        let value = value.filter(|value| !operator.starts_with(':') || value.text() != Some(""));
        match (operator.trim_start_matches(':'), value) {
            ("-", None) | ("+", Some(_)) => Ok(word),
            ("?", None) => bail!("{name}: {}", word.text().filter(|text| !text.is_empty()).unwrap_or("it must be set")),
            (_, value) => Ok(value.cloned().unwrap_or_default()),
        }
    }
}

/// Strips a prefix (`#`) or a suffix (`%`), or replaces (`/`). Doubled, the longest or all.
fn edit(old: &str, operator: &str, wanted: &str, new: &str) -> anyhow::Result<String> {
    ensure!(old.len() <= MAX_SEARCHED, "a pattern can be applied to at most {MAX_SEARCHED} bytes");
    let glob = pattern(&wanted.replace('[', "\\["), false)?;
    let cuts: Vec<_> = old.char_indices().map(|(at, _)| at).chain([old.len()]).collect();
    let mut halves = cuts.iter().map(|&at| old.split_at(at));
    let kept = match operator {
        "#" => halves.find(|(front, _)| glob.is_match(front)).map(|(_, back)| back),
        "##" => halves.rfind(|(front, _)| glob.is_match(front)).map(|(_, back)| back),
        "%" => halves.rfind(|(_, back)| glob.is_match(back)).map(|(front, _)| front),
        "%%" => halves.find(|(_, back)| glob.is_match(back)).map(|(front, _)| front),
        _ => {
            let (mut out, mut done) = (String::new(), 0);
            for &start in &cuts {
                let mut ends = cuts.iter().filter(|&&end| start >= done && end > start);
                if let Some(&end) = ends.rfind(|&&end| glob.is_match(&old[start..end])) {
                    out.extend([&old[done..start], new]);
                    done = end;
                    if operator == "/" {
                        break;
                    }
                }
            }
            return Ok(out + &old[done..]);
        }
    };
    Ok(kept.unwrap_or(old).into())
}

fn take(rest: &mut &str) -> Option<char> {
    rest.chars().next().inspect(|c| *rest = &rest[c.len_utf8()..])
}

fn skip(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

/// `$1` and `$@` are variables too, as in a shell, which are never set.
fn take_name<'a>(rest: &mut &'a str) -> &'a str {
    let end = match rest.chars().next() {
        Some('@' | '*' | '#' | '?' | '-' | '$' | '!') => Some(1),
        Some('0'..='9') => rest.find(|c: char| !c.is_ascii_digit()),
        _ => rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_'),
    };
    let (name, after) = rest.split_at(end.unwrap_or(rest.len()));
    *rest = after;
    name
}
