//! Reads a settings file.

use std::path::Path;

use serde::{Deserialize, de::IntoDeserializer};
use toml::{
    Spanned, Value,
    de::{DeTable, DeValue},
};

use super::{
    Assignment, Error,
    keys::{Key, likeness, nearest},
};
use crate::text_file::read_toml;

pub(super) fn read(path: &Path, keys: &[Key]) -> Result<Vec<Assignment>, Error> {
    let text = read_toml(path).map_err(|source| Error::Unreadable { path: path.to_owned(), source })?;
    let file = Document { path, text: &text, keys };
    let root = DeTable::parse(&text).map_err(|error| file.malformed(&error))?;

    let mut assignments = Vec::new();
    for (name, value) in root.get_ref() {
        let (at, name) = (name.span().start, name.get_ref().as_ref());
        let is_section = file.sections().any(|section| section == name);
        match value.get_ref() {
            DeValue::Table(section) if is_section => {
                for (key, value) in section {
                    assignments.push(file.assignment(key.span().start, Key::new(Some(name), key.get_ref()), value)?);
                }
            }
            _ if is_section => {
                return Err(file.error(at, format!("{name} is a section; write [{name}] above its keys")));
            }
            DeValue::Table(_) if !keys.iter().any(|key| key.name == name) => {
                let meant = nearest(file.sections(), |section| likeness(name, section));
                return Err(
                    file.error(at, format!("unknown section [{}]; did you mean [{meant}]?", name.escape_debug()))
                );
            }
            _ => assignments.push(file.assignment(at, Key::new(None, name), value)?),
        }
    }
    Ok(assignments)
}

struct Document<'a> {
    path: &'a Path,
    text: &'a str,
    keys: &'a [Key],
}

impl Document<'_> {
    fn sections(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().filter_map(|key| key.section.as_deref())
    }

    fn origin(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    fn error(&self, offset: usize, problem: String) -> Error {
        Error::invalid(&self.origin(offset), problem)
    }

    /// The line itself is left out, since it may hold the cluster token.
    fn malformed(&self, error: &toml::de::Error) -> Error {
        self.error(error.span().map_or(0, |span| span.start), format!("not valid TOML: {}", error.message()))
    }

    fn assignment(&self, offset: usize, key: Key, value: &Spanned<DeValue<'_>>) -> Result<Assignment, Error> {
        if !self.keys.contains(&key) {
            return Err(self.error(offset, self.unknown(&key)));
        }
        let value = match Value::deserialize(value.clone().into_deserializer()) {
            Ok(Value::String(text)) => text.trim().into(),
            Ok(value) => value,
            Err(error) => return Err(self.malformed(&error)),
        };
        if value.to_string().contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.error(offset, format!("the value of {key} is not UTF-8; save the file as UTF-8")));
        }
        Assignment::new(&self.origin(offset), key, value)
    }

    fn unknown(&self, key: &Key) -> String {
        let meant = nearest(self.keys, |known| {
            // Among equals, the same section wins, then the edge, whose `listen` is the one that most people mean.
            let preference = match &known.section {
                section if *section == key.section => 0.1,
                Some(section) if section == "edge" => 0.01,
                _ => 0.0,
            };
            likeness(&key.name, &known.name) + preference
        });
        let place = match &meant.section {
            section if *section == key.section => String::new(),
            Some(section) => format!(" under [{section}]"),
            None => " above the first section".to_owned(),
        };
        format!("unknown key {:?}; did you mean {:?}{place}?", key.to_string(), meant.name)
    }
}
