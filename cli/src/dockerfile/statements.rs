//! A Dockerfile cut into its instructions.
//!
//! `parse_dockerfile` reads each of them, but cannot do the cutting: it misses a here-document in the middle of a
//! command, as in `RUN python3 <<EOF`, and would take its lines for instructions.

use std::iter::{Peekable, Zip};

use anyhow::{Context, anyhow, bail};
use parse_dockerfile::Instruction;

use super::words::split;

/// One instruction, on one line.
pub(super) struct Statement {
    /// Where it starts.
    pub(super) line: usize,
    /// In capitals.
    pub(super) keyword: String,
    pub(super) documents: Vec<Document>,
    /// A Dockerfile of a `FROM` and this instruction, with its here-documents emptied.
    alone: String,
    /// What follows the keyword and the flags.
    pub(super) arguments: String,
}

/// A here-document.
pub(super) struct Document {
    pub(super) name: String,
    /// Whether its name has no quotes, so that variables are put in.
    pub(super) expands: bool,
    /// Less the tabs that `<<-` strips.
    pub(super) body: String,
}

type Lines<'a> = Peekable<Zip<std::ops::RangeFrom<usize>, std::str::Lines<'a>>>;

impl Statement {
    pub(super) fn parse(&self) -> anyhow::Result<Instruction<'_>> {
        match parse_dockerfile::parse_iter(&self.alone).and_then(|mut all| all.nth(1).transpose()) {
            Ok(instruction) => instruction.context("expected an instruction"),
            Err(error) => {
                // Its position is not one in the user's file.
                let message = error.to_string();
                match message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause) {
                    cause if cause.starts_with("unknown") => bail!("{:?} is not an instruction", self.keyword),
                    cause => bail!("{cause}"),
                }
            }
        }
    }
}

/// The escape character, which the comments at the very top may change.
pub(super) fn escape(text: &str) -> anyhow::Result<char> {
    let top: String = text.split_inclusive('\n').take_while(|line| line.starts_with('#')).collect();
    let top = format!("{top}\nFROM x");
    Ok(parse_dockerfile::parse(&top)?.parser_directives.escape.map_or('\\', |directive| directive.value.value))
}

pub(super) fn statements(text: &str, escape: char) -> anyhow::Result<Vec<Statement>> {
    let (mut lines, mut statements) = ((1..).zip(text.lines()).peekable(), Vec::new());
    while let Some((line, text)) = joined(&mut lines, escape) {
        let (keyword, mut arguments) = first_word(&text);
        while arguments.starts_with("--") {
            arguments = first_word(arguments).1;
        }
        let keyword = keyword.to_ascii_uppercase();
        let is_json = serde_json::from_str::<Vec<String>>(arguments).is_ok();
        let documents = if matches!(&*keyword, "RUN" | "COPY" | "ADD" | "ONBUILD") && !is_json {
            documents(arguments, &mut lines).with_context(|| format!("line {line}"))?
        } else {
            Vec::new()
        };
        let ends: String = documents.iter().map(|document| format!("\n{}", document.name)).collect();
        let alone = format!("# escape={escape}\nFROM x\n{text}{ends}");
        statements.push(Statement { line, keyword, documents, alone, arguments: arguments.into() });
    }
    Ok(statements)
}

pub(super) fn first_word(text: &str) -> (&str, &str) {
    text.split_once(|c: char| c.is_ascii_whitespace()).map_or((text, ""), |(word, rest)| (word, rest.trim_ascii()))
}

/// The next line with its continuations, less the comments and the empty lines among them.
fn joined(lines: &mut Lines<'_>, escape: char) -> Option<(usize, String)> {
    let (mut start, mut text) = (None, String::new());
    for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty() && !line.trim_start().starts_with('#')) {
        start.get_or_insert(number);
        let continued = line.trim_ascii_end().strip_suffix(escape).filter(|rest| !rest.ends_with(escape));
        text.push_str(continued.unwrap_or(line));
        if continued.is_none() {
            break;
        }
    }
    Some((start?, text.trim_start().trim_ascii_end().to_owned()))
}

fn documents(arguments: &str, lines: &mut Lines<'_>) -> anyhow::Result<Vec<Document>> {
    let (words, mut documents) = (split(arguments, '\\'), Vec::new());
    for (index, word) in words.iter().enumerate() {
        let Some(rest) = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else { continue };
        let (strips, joined) = rest.strip_prefix('-').map_or((false, rest), |rest| (true, rest));
        let quoted = if joined.is_empty() { words.get(index + 1).copied().unwrap_or_default() } else { joined };
        let name = quoted.replace(['"', '\'', '\\'], "");
        if name.is_empty() || name.contains('<') {
            continue;
        }
        let mut rest = lines.clone().map(|(_, line)| if strips { line.trim_start_matches('\t') } else { line });
        let exact = rest.clone().position(|line| line == name);
        let Some(length) = exact.or_else(|| rest.clone().position(|line| line.trim_end() == name)) else {
            // With a space, it may be a shift in `$(( 1 << n ))`.
            if joined.is_empty() && arguments.contains("((") {
                continue;
            }
            return Err(anyhow!("no line ends the here-document {name}"));
        };
        let body = rest.by_ref().take(length).flat_map(|line| [line, "\n"]).collect();
        lines.nth(length);
        documents.push(Document { expands: name == quoted, name, body });
    }
    Ok(documents)
}
