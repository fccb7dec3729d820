//! Reads the steps of a build as clients write them.

use hotbed_protocol::{
    api::BuildStep,
    image::is_hash,
    node::{Action, CopyFiles, Step},
};

use crate::error::{ApiError, Result};

const MAX_STEPS: usize = 1000;
const MAX_VARIABLES: usize = 1024;
/// Below the 128 KiB that Linux allows for one argument or variable.
const MAX_TEXT_BYTES: usize = 120 << 10;
const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 256;
const MAX_MODE: u32 = 0o7777;

pub(super) fn read(steps: &[BuildStep], force: bool) -> Result<Vec<Step>> {
    if steps.len() > MAX_STEPS {
        return Err(ApiError::invalid(format!("the build has {} steps, and the limit is {MAX_STEPS}", steps.len())));
    }
    let read = |(number, step): (usize, &BuildStep)| match action(step) {
        Ok(action) => Ok(Step { action, force: force || step.force == Some(true) }),
        Err(problem) => Err(ApiError::invalid(format!("step {number} is not valid: {problem}"))),
    };
    (1..).zip(steps).map(read).collect()
}

/// A start or a ready command. An empty one is none.
pub(crate) fn command(field: &str, asked: Option<&str>) -> Result<Option<String>> {
    let asked = asked.filter(|asked| !asked.trim().is_empty());
    asked.map(|asked| text(field, asked, MAX_TEXT_BYTES)).transpose().map_err(ApiError::invalid)
}

pub(super) fn user(field: &str, asked: Option<&str>) -> Result<Option<String>> {
    asked.map(|asked| word(field, asked, MAX_NAME_BYTES)).transpose().map_err(ApiError::invalid)
}

pub(super) fn hash(field: &str, asked: &str) -> Result<String, String> {
    let lower = asked.to_ascii_lowercase();
    if is_hash(&lower) { Ok(lower) } else { Err(format!("{field} must be 64 hex digits; it is {asked:?}")) }
}

fn action(step: &BuildStep) -> Result<Action, String> {
    let args = Vec::from_iter(step.args.iter().map(String::as_str));
    let optional = |place: usize| args.get(place).copied().filter(|arg| !arg.trim().is_empty());
    let user = |what, place| optional(place).map(|name| word(what, name, MAX_NAME_BYTES)).transpose();
    let (kind, takes) = (step.kind.to_ascii_uppercase(), |what| Err(format!("{} takes {what}", step.kind)));
    match (kind.as_str(), &args[..]) {
        ("RUN", [command] | [command, _]) => {
            Ok(Action::Run { command: text("the command", command, MAX_TEXT_BYTES)?, user: user("the user", 1)? })
        }
        ("RUN", _) => takes("a command, and optionally a user"),
        ("COPY" | "ADD", [source, destination, rest @ ..]) if rest.len() <= 2 => Ok(Action::Copy(CopyFiles {
            upload: hash("filesHash", step.files_hash.as_deref().unwrap_or_default())?,
            source: word("the source", source, MAX_PATH_BYTES)?,
            destination: word("the destination", destination, MAX_PATH_BYTES)?,
            owner: user("the owner", 2)?,
            mode: optional(3).map(mode).transpose()?,
        })),
        ("COPY" | "ADD", _) => takes("a source, a destination, and optionally an owner and a mode"),
        ("ENV", pairs) if pairs.len() % 2 == 0 && pairs.len() <= 2 * MAX_VARIABLES => {
            pairs.chunks(2).map(|pair| variable(pair[0], pair[1])).collect::<Result<_, _>>().map(Action::Env)
        }
        ("ENV", _) => takes(&format!("a name and a value for each of at most {MAX_VARIABLES} variables")),
        ("WORKDIR", [path]) => word("the folder", path, MAX_PATH_BYTES).map(Action::Workdir),
        ("WORKDIR", _) => takes("one folder"),
        ("USER", [name]) => word("the user", name, MAX_NAME_BYTES).map(Action::User),
        ("USER", _) => takes("one user"),
        _ => Err(format!("its type is {:?}, and must be RUN, COPY, ENV, WORKDIR or USER", step.kind)),
    }
}

fn variable(name: &str, value: &str) -> Result<(String, String), String> {
    let name = word("a variable's name", name, MAX_NAME_BYTES)?;
    if name.contains('=') {
        return Err(format!("the name {name:?} holds \"=\""));
    }
    // A value is the user's to the byte. No parser leaves a line's end in one.
    check(&format!("the value of {name}"), value, MAX_TEXT_BYTES)?;
    Ok((name, value.into()))
}

fn mode(asked: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(asked.trim(), 8).ok().filter(|&mode| mode <= MAX_MODE);
    mode.ok_or_else(|| format!("the mode must be octal, from 0 to {MAX_MODE:o}; it is {asked:?}"))
}

/// A script. The SDKs leave the CRLFs of a Dockerfile in its here-documents, where a shell would take each CR for a
/// part of a word.
fn text(what: &str, asked: &str, most: usize) -> Result<String, String> {
    let text = asked.trim_start_matches('\u{feff}').trim_end_matches('\r').replace("\r\n", "\n");
    check(what, &text, most).map(|()| text)
}

/// A name or a path.
fn word(what: &str, asked: &str, most: usize) -> Result<String, String> {
    match text(what, asked, most)? {
        word if word.is_empty() => Err(format!("{what} is empty")),
        word if word.contains(char::is_control) => Err(format!("{what} holds a control character; it is {word:?}")),
        word => Ok(word),
    }
}

fn check(what: &str, text: &str, most: usize) -> Result<(), String> {
    if text.len() > most {
        Err(format!("{what} has {} bytes, and the limit is {most}", text.len()))
    } else if text.contains('\0') {
        Err(format!("{what} holds a NUL character"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(kind: &str, args: &[&str]) -> Result<Action, String> {
        let args = args.iter().map(|&arg| arg.into()).collect();
        action(&BuildStep { kind: kind.into(), args, files_hash: Some("A".repeat(64)), ..BuildStep::default() })
    }

    #[test]
    fn what_a_dockerfile_from_windows_leaves_in_a_step_changes_nothing() {
        assert_eq!(step("RUN", &["\u{feff}echo a\r\necho b\r\n"]), step("RUN", &["echo a\necho b\n"]));
        assert_eq!(step("WORKDIR", &["/app\r"]), Ok(Action::Workdir("/app".into())));
        assert_eq!(step("RUN", &["echo 'a\rb'", ""]), Ok(Action::Run { command: "echo 'a\rb'".into(), user: None }));
        assert_eq!(step("ENV", &["A", "\r\n"]), Ok(Action::Env(vec![("A".into(), "\r\n".into())])));
    }

    #[test]
    fn a_copy_has_an_owner_and_a_mode_only_if_they_are_not_empty() {
        let (upload, source, destination) = ("a".repeat(64), "*.py".into(), "/app/".into());
        let plain = CopyFiles { upload, source, destination, owner: None, mode: None };
        assert_eq!(step("COPY", &["*.py", "/app/", "", ""]), Ok(Action::Copy(plain.clone())));
        let full = CopyFiles { owner: Some("a:b".into()), mode: Some(0o755), ..plain };
        assert_eq!(step("COPY", &["*.py", "/app/", "a:b", "0755"]), Ok(Action::Copy(full)));
    }

    #[test]
    fn a_bad_step_is_refused_with_its_cause() {
        let long = "x".repeat(MAX_TEXT_BYTES + 1);
        for (kind, args, words) in [
            ("EXPOSE", &["80"][..], "must be RUN"),
            ("RUN", &[], "takes a command"),
            ("RUN", &["a\0"], "NUL"),
            ("RUN", &[&long], "the limit is 122880"),
            ("COPY", &["a"], "takes a source"),
            ("COPY", &["a", ""], "destination is empty"),
            ("COPY", &["a", "b", "", "rwx"], "octal"),
            ("COPY", &["a", "b", "", "17777"], "octal"),
            ("ENV", &["A"], "a name and a value"),
            ("ENV", &["A=B", "c"], "holds \"=\""),
            ("USER", &["a\nroot"], "control character"),
            ("WORKDIR", &["a", "b"], "one folder"),
        ] {
            assert!(step(kind, args).unwrap_err().contains(words), "{kind} {words}");
        }
    }
}
