//! Lists of sandboxes.

use axum::{Json, extract::State};
use hotbed_protocol::api::{SandboxDetail, SandboxState};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::{
    App,
    caller::Tenant,
    extract::{Params, bad_param},
    page::{Page, Paging},
    sandboxes::detail,
};
use crate::{
    Manager,
    admission::MAX_METADATA_PAIRS,
    catalog::{self, Filter, Kind, Position},
    error::Result,
};

/// How many rows the list without paging reads at a time.
const BATCH: u16 = 1000;

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Order {
    Asc,
    Desc,
}

pub(super) async fn v1(
    State(manager): App,
    Tenant(tenant): Tenant,
    mut params: Params,
) -> Result<Json<Vec<SandboxDetail>>> {
    let mut filter =
        Filter { metadata: metadata_filter(params.text("metadata"))?, paused: Some(false), ..Filter::default() };
    params.finish()?;
    let mut all = Vec::new();
    loop {
        let page = page(&manager, &tenant, &filter, BATCH).await?;
        all.extend(page.entries);
        filter.after = page.next;
        if filter.after.is_none() {
            return Ok(Json(all));
        }
    }
}

pub(super) async fn v2(State(manager): App, Tenant(tenant): Tenant, mut params: Params) -> Result<Page<SandboxDetail>> {
    let Paging { limit, after } = Paging::take(&mut params)?;
    let mut filter = Filter {
        metadata: metadata_filter(params.text("metadata"))?,
        started_after: params.parsed("startedAfter")?,
        oldest_first: params.word("order")? == Some(Order::Asc),
        after,
        ..Filter::default()
    };
    let (states, template) = (params.words::<SandboxState>("state")?, params.text("template"));
    params.finish()?;
    if let Some([first, rest @ ..]) = states.as_deref()
        && rest.iter().all(|state| state == first)
    {
        filter.paused = Some(*first == SandboxState::Paused);
    }
    let shelf = manager.templates.shelf();
    // A sandbox that was started from an image shows such an id.
    if let Some(derived) = template.as_ref().and_then(|id| shelf.get(id)).filter(|it| it.kind == Kind::Derived) {
        filter.template_id = Some(derived.id.clone());
    } else if let Some(template) = template {
        let Ok(found) = shelf.find(&tenant, &template) else { return Ok(Page { entries: Vec::new(), next: None }) };
        filter.template_id = Some(found.template.id.clone());
        filter.build_id = found.pinned().then(|| found.build.id.clone());
    }
    page(&manager, &tenant, &filter, limit).await
}

async fn page(manager: &Manager, tenant: &str, filter: &Filter, limit: u16) -> Result<Page<SandboxDetail>> {
    let rows = manager.catalog.list(tenant, filter, u32::from(limit) + 1, catalog::now()).await?;
    let Page { entries, next } = Page::cut(rows, limit, |row| Position(row.started_at, row.id.to_string()));
    let started = entries.into_iter().filter(|row| !manager.starting.is_locked(&row.id));
    let entries = started.map(|row| detail(manager, row).without_tokens()).collect();
    Ok(Page { entries, next })
}

/// Clients encode each name and value twice, join them as a query, and encode that as one parameter.
fn metadata_filter(param: Option<String>) -> Result<Vec<(String, String)>> {
    let Some(text) = param else { return Ok(Vec::new()) };
    let bad = |problem: &str| bad_param("metadata", &text, problem);
    let decode = |part: &str| {
        let once = percent_decode_str(part).decode_utf8().ok()?;
        let twice = percent_decode_str(&once).decode_utf8().ok()?;
        (!twice.contains('\0')).then(|| twice.into_owned())
    };
    if text.split('&').count() > MAX_METADATA_PAIRS {
        return Err(bad(&format!("it has more than {MAX_METADATA_PAIRS} pairs")));
    }
    let pairs = text.split('&').map(|pair| {
        let (name, value) = pair.split_once('=').ok_or_else(|| bad("it must be name=value pairs joined by &"))?;
        decode(name).zip(decode(value)).ok_or_else(|| bad("it must decode to UTF-8 with no NUL"))
    });
    pairs.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<(String, String)>> {
        metadata_filter(Some(text.into()))
    }

    #[test]
    fn a_filter_reads_back_as_the_text_that_the_client_was_given() {
        let pairs = parse("a%2520b=v&k%253D%2526=100%2525%252B&%25C3%25A9=").unwrap();
        assert_eq!(pairs, [("a b", "v"), ("k=&", "100%+"), ("é", "")].map(|(name, value)| (name.into(), value.into())));
    }

    #[test]
    fn a_malformed_filter_is_refused_and_does_not_match_everything() {
        for text in ["novalue", "a=b&", "a=%25FF", "a=%2500", &["a=b"; 65].join("&")] {
            assert!(parse(text).unwrap_err().message.contains("metadata"), "{text}");
        }
    }
}
