//! What stands in for an image: the setting `builds.images`.

use std::{collections::BTreeMap, path::PathBuf};

use hotbed_protocol::{
    api::BASE_TEMPLATE,
    image::{DEFAULT_REGISTRY, Reference},
};

/// The image of an SDK's template that names none.
const E2B_BASE: &str = "e2bdev/base";

pub(super) struct ImageMap(Vec<(Name, Target)>);

/// What an image is replaced with.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum StandIn<'a> {
    Image(Reference),
    Template(&'a str),
    Path(&'a PathBuf),
}

enum Target {
    Image(Name),
    Template(String),
    Path(PathBuf),
}

/// A key or a value of the setting.
#[derive(PartialEq, Eq)]
enum Name {
    /// With a tag or a digest.
    Exact(Reference),
    Open {
        /// A registry and perhaps a path, below which other repositories lie.
        prefix: String,
        /// The repository that the same text names, unless it is only a registry.
        repository: Option<String>,
    },
}

impl ImageMap {
    pub(super) fn new(images: &BTreeMap<String, String>) -> Result<Self, String> {
        let mut rules = Vec::<(Name, Target)>::new();
        for (key, value) in images {
            let wrong = |problem| format!("builds.images has {key:?} = {value:?}: {problem}");
            let name = Name::parse(key).map_err(wrong)?;
            if rules.iter().any(|(known, _)| known == &name) {
                return Err(wrong("another key names the same images".into()));
            }
            rules.push((name, Target::parse(value).map_err(wrong)?));
        }
        // Of two equal matches the later one wins.
        rules.insert(0, (Name::parse(E2B_BASE)?, Target::Template(BASE_TEMPLATE.into())));
        Ok(Self(rules))
    }

    /// An error if the two names together make none.
    pub(super) fn find(&self, image: &Reference) -> Result<Option<StandIn<'_>>, String> {
        let full = format!("{}/{}", image.registry, image.repository);
        let matches = self.0.iter().filter_map(|(name, target)| Some((name.matched(image, &full)?, target)));
        let Some((length, target)) = matches.max_by_key(|&(length, _)| length) else { return Ok(None) };
        Ok(Some(match target {
            Target::Template(name) => StandIn::Template(name),
            Target::Path(path) => StandIn::Path(path),
            Target::Image(Name::Exact(reference)) => StandIn::Image(reference.clone()),
            Target::Image(Name::Open { prefix, repository }) => {
                let name = match (full.get(length..).unwrap_or_default(), repository) {
                    ("", Some(repository)) => repository.clone(),
                    ("", None) => format!("{prefix}/{}", image.repository),
                    (rest, _) => format!("{prefix}{rest}"),
                };
                let Reference { registry, repository, .. } = parse(&name)?;
                StandIn::Image(Reference { registry, repository, ..image.clone() })
            }
        }))
    }
}

impl Name {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_end_matches('/');
        let first = text.split(['/', ':', '@']).next().unwrap_or_default();
        let looks_like_a_host = first.contains(['.', '[']) || first == "localhost";
        if looks_like_a_host && !text.contains('/') {
            return Ok(Self::Open { prefix: parse(&format!("{text}/any/image"))?.registry, repository: None });
        }
        let reference = parse(text)?;
        if text.rsplit('/').next().is_some_and(|last| last.contains([':', '@'])) {
            return Ok(Self::Exact(reference));
        }
        // On Docker Hub one word is an official image, and also an organisation.
        let repository = format!("{}/{}", reference.registry, reference.repository);
        let prefix = match reference.repository.strip_prefix("library/") {
            Some(word) if reference.registry == DEFAULT_REGISTRY && !text.contains("library/") => {
                format!("{DEFAULT_REGISTRY}/{word}")
            }
            _ => repository.clone(),
        };
        Ok(Self::Open { prefix, repository: Some(repository) })
    }

    /// How much of an image's `registry/repository` it covers. A version counts for one more.
    fn matched(&self, image: &Reference, full: &str) -> Option<usize> {
        match self {
            Self::Exact(reference) => (reference == image).then_some(full.len() + 1),
            Self::Open { repository, .. } if repository.as_deref() == Some(full) => Some(full.len()),
            Self::Open { prefix, .. } => full.strip_prefix(prefix)?.starts_with('/').then_some(prefix.len()),
        }
    }
}

impl Target {
    fn parse(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("template", "")) => Err("\"template:\" needs a template's name".into()),
            Some(("template", name)) => Ok(Self::Template(name.into())),
            Some(("path", path)) if path.starts_with('/') => Ok(Self::Path(path.into())),
            Some(("path", _)) => Err("\"path:\" needs an absolute path".into()),
            _ => Name::parse(text).map(Self::Image),
        }
    }
}

fn parse(text: &str) -> Result<Reference, String> {
    text.parse::<Reference>().map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(rules: &[(&str, &str)]) -> Result<ImageMap, String> {
        ImageMap::new(&rules.iter().map(|&(key, value)| (key.into(), value.into())).collect())
    }

    fn shown(map: &ImageMap, image: &str) -> String {
        match map.find(&image.parse().unwrap()).unwrap() {
            Some(StandIn::Image(reference)) => reference.to_string(),
            Some(StandIn::Template(name)) => format!("template {name}"),
            Some(StandIn::Path(path)) => path.display().to_string(),
            None => "itself".into(),
        }
    }

    #[test]
    fn the_longest_match_of_the_full_name_wins() {
        let map = map(&[
            ("docker.io", "mirror.test/hub/"),
            ("bitnami", "localhost:5000"),
            ("node", "mirror.test/js"),
            ("node:20", "template:node"),
            ("node:18", "mirror.test/old:1"),
            ("ghcr.io/team", "mirror.test/team"),
            ("index.docker.io/library/tools", "path:/srv/tools.tar"),
            ("[::1]:5000", "mirror.test"),
        ])
        .unwrap();
        let digest = format!("@sha256:{}", "a".repeat(64));
        for (image, stand_in) in [
            ("python:3.12", "mirror.test/hub/library/python:3.12"),
            ("bitnami/redis", "localhost:5000/redis:latest"),
            ("docker.io/library/node:22", "mirror.test/js:22"),
            ("node:20", "template node"),
            (&format!("node:20{digest}"), &format!("mirror.test/js:20{digest}")),
            ("node:18", "mirror.test/old:1"),
            ("nodejs", "mirror.test/hub/library/nodejs:latest"),
            ("ghcr.io/team/a/b:1", "mirror.test/team/a/b:1"),
            ("ghcr.io/teams/a", "itself"),
            ("tools:2", "/srv/tools.tar"),
            ("[::1]:5000/a", "mirror.test/a:latest"),
            ("e2bdev/base", "template base"),
        ] {
            assert_eq!(shown(&map, image), stand_in, "{image}");
        }
    }

    #[test]
    fn e2bs_base_image_is_the_base_template_unless_it_is_named() {
        assert_eq!(shown(&map(&[]).unwrap(), "docker.io/e2bdev/base:latest"), "template base");
        assert_eq!(shown(&map(&[("e2bdev/base", "a.test/b")]).unwrap(), "e2bdev/base"), "a.test/b:latest");
    }

    #[test]
    fn a_rule_that_makes_no_sense_is_refused_by_name() {
        for rule in [("A B", "c"), ("a", "https://b.test"), ("a", "path:b"), ("a", "template:"), ("", "a"), ("a", "")] {
            assert!(map(&[rule]).err().unwrap().contains(&format!("{:?} = {:?}", rule.0, rule.1)));
        }
        assert!(map(&[("a:1", "b"), ("docker.io/library/a:1", "c")]).is_err());
    }
}
