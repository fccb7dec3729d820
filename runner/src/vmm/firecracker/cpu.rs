//! CPU templates, with which hosts of different CPUs show their guests the same one.

use hotbed_images::{Context, snapshot::hash};
use serde_json::Value;

use crate::error::Error;

const STATIC: [&str; 5] = ["C3", "T2", "T2A", "T2CL", "T2S"];

#[derive(Debug)]
pub(crate) enum CpuTemplate {
    Static(String),
    Custom(Value),
}

/// Says what is wrong with the setting.
pub(crate) fn check(text: &str) -> Result<(), String> {
    if STATIC.contains(&text) || text.starts_with('/') {
        return Ok(());
    }
    Err(format!("runner.cpu_template is {text:?}; it must be one of {}, or an absolute path", STATIC.join(", ")))
}

impl CpuTemplate {
    /// Of a setting that has been checked.
    pub(crate) fn read(text: &str) -> Result<Self, Error> {
        if STATIC.contains(&text) {
            return Ok(Self::Static(text.into()));
        }
        let json = std::fs::read_to_string(text).context("read", text)?;
        let parsed = serde_json::from_str(json.trim_start_matches('\u{feff}')).map(Value::Object);
        let wrong = |error| Error::Setting(format!("runner.cpu_template: {text} is not a JSON object: {error}"));
        let mut template = parsed.map_err(wrong)?;
        template.sort_all_objects();
        Ok(Self::Custom(template))
    }

    /// The CPU as a guest sees it. No template makes one vendor's look like another's.
    pub(crate) fn shown(&self, vendor: &str) -> String {
        match self {
            Self::Static(name) => format!("{vendor} with CPU template {name}"),
            Self::Custom(template) => format!("{vendor} with CPU template {}", &hash(template.to_string())[..16]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_template_is_known_by_what_it_says_however_it_is_written() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let shown = |text: &str| {
            std::fs::write(&file, text).unwrap();
            CpuTemplate::read(file.path().to_str().unwrap()).map(|template| template.shown("v"))
        };
        let plain = shown(r#"{"a":[1],"b":2}"#).unwrap();
        assert_eq!(shown("\u{feff}{\r\n \"b\": 2,\r\n \"a\": [1]\r\n}\r\n").unwrap(), plain);
        assert_ne!(shown(r#"{"a":[2],"b":2}"#).unwrap(), plain);
        assert!(shown("[]").unwrap_err().to_string().contains("not a JSON object"));
        assert_eq!(CpuTemplate::read("T2S").unwrap().shown("v"), "v with CPU template T2S");
        assert!(check("T2S").and(check("/a")).is_ok() && check("t2s").is_err());
    }
}
