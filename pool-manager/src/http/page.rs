//! Paging by position, so that entries which come and go between two pages make no other entry repeat or go missing.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hotbed_protocol::api::NEXT_TOKEN_HEADER;
use jiff::Timestamp;
use serde::Serialize;

use super::extract::{Params, bad_param};
use crate::{catalog::Position, error::Result};

const MAX_PAGE: u16 = 100;

/// The page that a request asks for.
pub(super) struct Paging {
    pub(super) limit: u16,
    pub(super) after: Option<Position>,
}

/// Some entries, and where the next ones start.
pub(super) struct Page<T> {
    pub(super) entries: Vec<T>,
    pub(super) next: Option<Position>,
}

impl Paging {
    pub(super) fn take(params: &mut Params) -> Result<Self> {
        let read = |token: String| decode(&token).ok_or_else(|| bad_param("nextToken", &token, "no list gave it"));
        Ok(Self { limit: params.limit(MAX_PAGE)?, after: params.text("nextToken").map(read).transpose()? })
    }

    /// The page of a whole list, newest first.
    pub(super) fn of<T>(&self, mut all: Vec<T>, position: impl Fn(&T) -> Position) -> Page<T> {
        all.retain(|entry| self.after.as_ref().is_none_or(|after| position(entry) < *after));
        all.sort_by_cached_key(|entry| std::cmp::Reverse(position(entry)));
        Page::cut(all, self.limit, position)
    }
}

impl<T> Page<T> {
    /// There is a next page if `entries` has more than `limit`.
    pub(super) fn cut(mut entries: Vec<T>, limit: u16, position: impl Fn(&T) -> Position) -> Self {
        let more = entries.len() > limit.into();
        entries.truncate(limit.into());
        Self { next: entries.last().filter(|_| more).map(position), entries }
    }

    pub(super) fn next_token(&self) -> Option<[(&'static str, String); 1]> {
        self.next.as_ref().map(|next| [(NEXT_TOKEN_HEADER, encode(next))])
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        (self.next_token(), Json(self.entries)).into_response()
    }
}

fn encode(Position(time, id): &Position) -> String {
    URL_SAFE_NO_PAD.encode(format!("{} {id}", time.as_microsecond()))
}

fn decode(token: &str) -> Option<Position> {
    let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (time, id) = text.split_once(' ').filter(|(_, id)| id.bytes().all(|byte| byte.is_ascii_graphic()))?;
    Some(Position(Timestamp::from_microsecond(time.parse().ok()?).ok()?, id.to_owned()))
}
