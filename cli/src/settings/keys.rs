//! The keys that exist, taken from the settings structs themselves.

use std::fmt;

use serde_json::Value;

use super::Settings;

/// Starts the name of every variable that Hotbed reads.
pub(super) const VARIABLE_PREFIX: &str = "HOTBED_";

/// The place of one setting.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) section: Option<String>,
    pub(super) name: String,
}

impl Key {
    pub(super) fn new(section: Option<&str>, name: &str) -> Self {
        Self { section: section.map(str::to_owned), name: name.to_owned() }
    }

    pub(super) fn from_dotted(text: &str) -> Self {
        text.split_once('.').map_or_else(|| Self::new(None, text), |(section, name)| Self::new(Some(section), name))
    }

    /// The variable that sets it.
    pub(super) fn variable(&self) -> String {
        format!("{VARIABLE_PREFIX}{}", self.to_string().replace('.', "_").to_uppercase())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.section {
            Some(section) => write!(f, "{section}.{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// Every key. The defaults go through JSON, because TOML has no null and would drop the keys that are unset.
pub(super) fn all() -> Vec<Key> {
    let defaults = serde_json::to_value(Settings::default()).expect("the defaults are plain data");
    let mut keys = Vec::new();
    for (name, value) in defaults.as_object().into_iter().flatten() {
        match value {
            Value::Object(section) => keys.extend(section.keys().map(|key| Key::new(Some(name), key))),
            _ => keys.push(Key::new(None, name)),
        }
    }
    keys
}

/// How alike two names are, from 0 to 1, whatever their case. A shared start counts extra, so that `memory` finds
/// `memory_mib`.
pub(super) fn likeness(typed: &str, known: &str) -> f64 {
    let (typed, known) = (typed.to_lowercase().replace('-', "_"), known.to_lowercase());
    (strsim::jaro_winkler(&typed, &known) + strsim::normalized_damerau_levenshtein(&typed, &known)) / 2.0
}

/// The candidate with the highest score.
pub(super) fn nearest<T>(candidates: impl IntoIterator<Item = T>, score: impl Fn(&T) -> f64) -> T {
    candidates.into_iter().max_by(|a, b| score(a).total_cmp(&score(b))).expect("there are settings")
}
