//! Reads the `HOTBED_*` variables.

use std::ffi::OsString;

use super::{
    Assignment, Error,
    keys::{Key, VARIABLE_PREFIX, likeness, nearest},
};

/// Names the settings file.
pub(super) const CONFIG: &str = "HOTBED_CONFIG";

/// An empty variable counts as unset, since that is what service managers make of one that is passed on but missing.
pub(super) fn read(
    environment: impl IntoIterator<Item = (OsString, OsString)>,
    keys: &[Key],
) -> Result<Vec<Assignment>, Error> {
    let mut assignments = Vec::new();
    for (name, value) in environment {
        let name = name.to_string_lossy();
        if !name.starts_with(VARIABLE_PREFIX) || name == CONFIG {
            continue;
        }
        let Some(key) = keys.iter().find(|key| key.variable() == name) else {
            return Err(Error::invalid(&name, format!("unknown variable; did you mean {}?", meant(&name, keys))));
        };
        let text = value.to_str().ok_or_else(|| Error::invalid(&name, "the value is not UTF-8"))?;
        if !text.trim().is_empty() {
            assignments.push(Assignment::from_text(&name, key.clone(), text)?);
        }
    }
    Ok(assignments)
}

/// The known variable that is most like `name`, which may have left out its section.
fn meant(name: &str, keys: &[Key]) -> String {
    let typed = &name[VARIABLE_PREFIX.len()..];
    let config = Key::new(None, &CONFIG[VARIABLE_PREFIX.len()..]);
    // Of equals the last wins: in reverse, that is the edge's `listen`.
    let score = |key: &&Key| likeness(typed, &key.variable()[VARIABLE_PREFIX.len()..]).max(likeness(typed, &key.name));
    nearest(keys.iter().rev().chain([&config]), score).variable()
}
