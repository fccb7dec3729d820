//! `.dockerignore`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use globset::{GlobBuilder, GlobMatcher};

use super::{is_glob, plain_parts};

/// What is left out of a context. The last rule that matches a path, or a folder above it, decides.
#[derive(Default)]
pub(crate) struct Ignore(Vec<Rule>);

struct Rule {
    glob: GlobMatcher,
    admits: bool,
    /// The folders before its first wildcard.
    stem: PathBuf,
}

impl Ignore {
    pub(crate) fn parse(text: &str) -> anyhow::Result<Self> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with('#')) {
            let line = line.trim();
            let (admits, line) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim_start()));
            let Some(parts) = plain_parts(line).filter(|parts| !parts.is_empty()) else { continue };
            let stem = parts.iter().take_while(|part| !is_glob(part) && !part.contains('\\')).collect();
            let mut text = parts.join("/");
            // Docker finds `**.log` in every folder.
            if text.strip_prefix("**").is_some_and(|rest| !rest.is_empty() && !rest.starts_with('/')) {
                text.replace_range(..2, "**/*");
            }
            rules.push(Rule { glob: pattern(&text, true).with_context(|| format!("line {number}"))?, admits, stem });
        }
        Ok(Self(rules))
    }

    /// These rules, and after them others, which have the last word.
    pub(crate) fn then(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    pub(super) fn excludes(&self, path: &Path) -> bool {
        let paths = || path.ancestors().filter(|path| !path.as_os_str().is_empty());
        self.0.iter().rfind(|rule| paths().any(|path| rule.glob.is_match(path))).is_some_and(|rule| !rule.admits)
    }

    /// Whether a folder that is left out has to be searched all the same.
    pub(super) fn may_admit_below(&self, folder: &Path) -> bool {
        self.0.iter().any(|rule| rule.admits && (rule.stem.starts_with(folder) || folder.starts_with(&rule.stem)))
    }
}

/// A glob in Docker's dialect, where braces are plain text. In a path, `*` and `?` stop at a `/`.
pub(crate) fn pattern(text: &str, is_path: bool) -> anyhow::Result<GlobMatcher> {
    let (mut plain, mut escaped) = (String::new(), false);
    for c in text.chars() {
        plain.extend((matches!(c, '{' | '}') && !escaped).then_some('\\').into_iter().chain([c]));
        escaped = c == '\\' && !escaped;
    }
    let glob = GlobBuilder::new(&plain).literal_separator(is_path).backslash_escape(true).build();
    Ok(glob.map_err(|error| anyhow::anyhow!("{text:?} is not a pattern: {}", error.kind()))?.compile_matcher())
}
