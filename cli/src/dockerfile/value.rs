//! Text in which the variables of the image are still to be put. Only the node knows those.

use std::borrow::Cow;

use anyhow::ensure;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Value(Vec<Piece>);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Piece {
    Text(String),
    /// `${name}`, or with an operator such as `:-` and its word.
    Variable {
        name: String,
        operator: &'static str,
        word: Value,
    },
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        let mut value = Self::default();
        value.push(text);
        value
    }
}

impl Value {
    pub(super) fn variable(name: &str, operator: &'static str, word: Self) -> Self {
        Self(vec![Piece::Variable { name: name.into(), operator, word }])
    }

    pub(super) fn push(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Piece::Text(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(Piece::Text(text.into())),
        }
    }

    pub(super) fn append(&mut self, other: Self) {
        for piece in other.0 {
            match piece {
                Piece::Text(text) => self.push(&text),
                variable => self.0.push(variable),
            }
        }
    }

    /// All of it, if it has no variable.
    pub(super) fn text(&self) -> Option<&str> {
        match self.0.as_slice() {
            [] => Some(""),
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub(super) fn size(&self) -> usize {
        let size = |piece: &Piece| match piece {
            Piece::Text(text) => text.len(),
            Piece::Variable { name, word, .. } => name.len() + word.size(),
        };
        self.0.iter().map(size).sum()
    }

    pub(super) fn uses(&self, variable: &str) -> bool {
        let uses = |piece: &Piece| matches!(piece, Piece::Variable { name, word, .. } if name == variable || word.uses(variable));
        self.0.iter().any(uses)
    }

    /// As the argument of a step, where `\$` is a dollar sign and nothing else can be escaped.
    pub(super) fn for_step(&self) -> anyhow::Result<String> {
        let mut out = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => out.push_str(&text.replace('$', "\\$")),
                Piece::Variable { name, operator, word } => {
                    // A backslash would escape what follows, unless a variable that is always set brings it.
                    if out.ends_with('\\') {
                        out.replace_range(out.len() - 1.., r"${PATH+\}");
                    }
                    let word = word.for_step()?;
                    ensure!(has_paired_braces(&word), "the word after ${{{name}{operator} has a brace with no partner");
                    out.push_str(&format!("${{{name}{operator}{word}}}"));
                }
            }
        }
        Ok(out)
    }

    /// As one word of a shell.
    pub(super) fn for_shell(&self) -> anyhow::Result<String> {
        let word = |piece: &Piece| match piece {
            Piece::Text(text) => Ok(shlex::try_quote(text).map(Cow::into_owned)?),
            Piece::Variable { name, operator, word } => Ok(format!("${{{name}{operator}{}}}", word.for_shell()?)),
        };
        self.0.iter().map(word).collect()
    }
}

fn has_paired_braces(text: &str) -> bool {
    let step = |open: usize, c| if c == '}' { open.checked_sub(1) } else { Some(open + usize::from(c == '{')) };
    text.chars().try_fold(0, step) == Some(0)
}
