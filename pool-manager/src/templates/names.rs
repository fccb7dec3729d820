//! Which names and tags a client may choose, and which templates it may change.

use std::sync::Arc;

use axum::http::StatusCode;

use super::Shelf;
use crate::{
    catalog::{self, Template},
    error::{ApiError, Result},
};

const MAX_NAME_BYTES: usize = 128;
const MAX_TAGS_AT_ONCE: usize = 100;
const MAX_TAGS_OF_A_TEMPLATE: usize = 1000;

impl Shelf {
    /// Checks the `[tenant/]name[:tag]` that a client wants for a snapshot or a build, and gives its name and tag.
    pub(crate) fn new_name(&self, tenant: &str, asked: &str) -> Result<(String, Option<String>)> {
        let lower = asked.to_ascii_lowercase();
        let own = lower.strip_prefix(&format!("{tenant}/")).unwrap_or(&lower);
        let (name, tag) = own.split_once(':').map_or((own, None), |(name, tag)| (name, Some(tag)));
        if !is_spelled(name, "_-") || !tag.is_none_or(|tag| is_spelled(tag, "_-.")) {
            return Err(ApiError::invalid(format!(
                "name must be 1 to {MAX_NAME_BYTES} letters, digits, \"_\" and \"-\", then optionally \":\" and a tag, \
                 which may also have \".\"; it is {asked:?}"
            )));
        }
        let is_id = self.named(tenant, name).is_none() && self.get(name).is_some_and(|it| it.is_seen_by(tenant));
        if is_id || self.builtin(name).is_some() {
            return Err(ApiError::invalid(format!(
                "the name {name:?} belongs to a built-in template, or is a template's id"
            )));
        }
        Ok((name.into(), tag.map(Into::into)))
    }

    /// A template that the tenant may change. `deed` ends the sentence "it cannot be ...".
    pub(crate) fn own(&self, tenant: &str, name: &str, deed: &str) -> Result<Arc<Template>> {
        let template = self.template(tenant, name)?;
        if template.is_builtin() || template.tenant != tenant {
            let why = if template.is_builtin() { "built in" } else { "another tenant's" };
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                format!("template {name:?} is {why}, and cannot be {deed}"),
            ));
        }
        Ok(template)
    }
}

/// The tags in lower case, each once.
pub(crate) fn check_tags(asked: &[String]) -> Result<Vec<String>> {
    if !(1..=MAX_TAGS_AT_ONCE).contains(&asked.len()) {
        let count = asked.len();
        return Err(ApiError::invalid(format!("tags has {count} entries, and must have 1 to {MAX_TAGS_AT_ONCE}")));
    }
    let mut tags = Vec::new();
    for tag in asked.iter().map(|tag| tag.to_ascii_lowercase()) {
        if !is_spelled(&tag, "_-.") {
            return Err(ApiError::invalid(format!(
                "a tag must be 1 to {MAX_NAME_BYTES} letters, digits, \"_\", \"-\" and \".\"; it is {tag:?}"
            )));
        }
        if !tags.contains(&tag) {
            tags.push(tag);
        }
    }
    Ok(tags)
}

/// Whether a template can take these tags.
pub(super) fn check_room(template: &Template, tags: &[String]) -> Result<()> {
    let ids = template.build_ids();
    if let Some(tag) = tags.iter().find(|tag| ids.contains(tag)) {
        return Err(ApiError::invalid(format!("the tag {tag:?} is the id of one of the template's builds")));
    }
    let listed = template.listed_tags(catalog::now());
    let new = tags.iter().filter(|&tag| listed.iter().all(|known| &known.tag != tag)).count();
    if new > 0 && listed.len() + new > MAX_TAGS_OF_A_TEMPLATE {
        let name = template.name();
        return Err(ApiError::invalid(format!(
            "template {name:?} would have over {MAX_TAGS_OF_A_TEMPLATE} tags, which is the limit; remove some"
        )));
    }
    Ok(())
}

fn is_spelled(text: &str, marks: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}
