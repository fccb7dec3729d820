//! Variables in the values of steps, as a Dockerfile has them.

use std::collections::BTreeMap;

use hotbed_protocol::guest::DEFAULT_PATH;

use crate::Error;

/// How deep `${A:-${B:-...}}` may go.
const MAX_DEPTH: usize = 16;

/// Replaces `$NAME`, `${NAME}`, `${NAME:-else}` and `${NAME:+then}`, the last two also without the colon. `\$` is a
/// dollar sign, and anything else stays as it is. The result may have `limit` bytes.
pub(super) fn expand(text: &str, env: &BTreeMap<String, String>, limit: usize) -> Result<String, Error> {
    let mut out = String::new();
    expand_into(&mut out, text, env, limit, 0);
    if out.len() > limit {
        return Err(Error::Build(format!("a value grows to more than {limit} bytes when its variables are put in")));
    }
    Ok(out)
}

fn expand_into(out: &mut String, mut text: &str, env: &BTreeMap<String, String>, limit: usize, depth: usize) {
    let value = |name: &str| env.get(name).map(String::as_str).or((name == "PATH").then_some(DEFAULT_PATH));
    while let Some((before, after)) = text.split_once('$').filter(|_| out.len() <= limit) {
        let escaped = before.strip_suffix('\\');
        out.push_str(escaped.unwrap_or(before));
        let found = reference(after).filter(|_| escaped.is_none() && depth < MAX_DEPTH);
        let Some((name, modifier, rest)) = found else {
            out.push('$');
            text = after;
            continue;
        };
        let (set, modifier) = match modifier.strip_prefix(':') {
            Some(modifier) => (value(name).filter(|value| !value.is_empty()), modifier),
            None => (value(name), modifier),
        };
        match (modifier.split_at_checked(1), set) {
            (Some(("-", word)), None) | (Some(("+", word)), Some(_)) => expand_into(out, word, env, limit, depth + 1),
            _ => out.push_str(set.unwrap_or_default()),
        }
        text = rest;
    }
    out.push_str(text);
}

/// What follows a dollar sign, if it refers to a variable: the name, what follows that in its braces, and the rest.
fn reference(text: &str) -> Option<(&str, &str, &str)> {
    fn name_of(text: &str) -> Option<(&str, &str)> {
        let (name, rest) =
            text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()));
        name.starts_with(|c: char| !c.is_ascii_digit()).then_some((name, rest))
    }
    let Some(inner) = text.strip_prefix('{') else { return name_of(text).map(|(name, rest)| (name, "", rest)) };
    let (name, tail) = name_of(inner)?;
    if !["}", "-", "+", ":-", ":+"].iter().any(|start| tail.starts_with(start)) {
        return None;
    }
    let mut open = 1;
    let end = tail.find(|c| {
        open += i32::from(c == '{') - i32::from(c == '}');
        open == 0
    })?;
    Some((name, &tail[..end], &tail[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env() -> BTreeMap<String, String> {
        [("A", "one"), ("EMPTY", ""), ("LOOP", "$A")].map(|(name, value)| (name.into(), value.into())).into()
    }

    #[test]
    fn variables_are_put_in_and_the_rest_stays_text() {
        for (text, expected) in [
            ("$A/${A}x$Ax.", "one/onex."),
            ("${NONE:-${A}!} ${EMPTY:-a} ${EMPTY-a}.", "one! a ."),
            ("${A:+yes} ${NONE:+no}${EMPTY:+no}${EMPTY+set}", "yes set"),
            (r"\$A $1 $(id) `id` ${A ${A%x} é$", "$A $1 $(id) `id` ${A ${A%x} é$"),
            ("$LOOP", "$A"),
            ("/x:$PATH", &format!("/x:{DEFAULT_PATH}")),
        ] {
            assert_eq!(expand(text, &env(), 1000).unwrap(), expected);
        }
    }

    #[test]
    fn a_value_cannot_grow_without_bound() {
        assert!(expand(&"$A".repeat(400), &env(), 1000).is_err());
    }

    #[test]
    fn fuzzed_values_of_steps_stay_as_they_are_without_a_dollar_sign() {
        hotbed_fuzz::fuzz(&[r"é${NONE:-${A+$LOOP}!}\$A"], |text| {
            let text = String::from_utf8_lossy(text);
            expand(&text, &env(), 1000).inspect(|value| assert!(text.contains('$') || *value == text)).is_ok()
        });
    }
}
