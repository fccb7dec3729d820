//! The bodies of requests and responses, moved a piece at a time between the main thread and blocking code.

use std::io::{self, BufRead, Read};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use hotbed_protocol::envd::{Code, RpcError, UNARY_CONTENT_TYPE};
use http::{HeaderValue, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use serde::Serialize;
use tokio::{runtime::Handle, task::spawn_blocking};

/// How much of a file or a listing is in memory at once.
pub(crate) const PIECE_LEN: usize = 128 << 10;

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;
pub(crate) type Request = http::Request<Incoming>;
pub(crate) type Response = http::Response<Body>;

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// An error breaks the connection, so that a client never takes a part for the whole.
pub(crate) fn streamed(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}

/// Sends `first`, then what `next` makes on a blocking thread until it makes nothing. No thread is held while the
/// client is slow.
pub(crate) fn pulled(first: Vec<u8>, next: impl FnMut() -> io::Result<Vec<u8>> + Send + 'static) -> Body {
    let rest = stream::try_unfold(next, |mut next| async move {
        let (piece, next) = spawn_blocking(move || (next(), next)).await?;
        let piece = piece?;
        Ok((!piece.is_empty()).then(|| (piece.into(), next)))
    });
    streamed(stream::iter([Ok(first.into())]).chain(rest))
}

pub(crate) fn response(status: u16, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(crate) fn json(status: u16, value: &impl Serialize) -> Response {
    response(status, UNARY_CONTENT_TYPE, whole(serde_json::to_vec(value).expect("responses have a JSON form")))
}

/// A response with an array of any length: the whole of it, or its one `field`. `items` may block, and so may this.
pub(crate) fn json_array<T: Serialize>(
    field: Option<&str>,
    mut items: impl Iterator<Item = io::Result<T>> + Send + 'static,
) -> io::Result<Response> {
    let (mut opening, closing) = field.map_or(("[".to_owned(), "]"), |field| (format!("{{\"{field}\":["), "]}"));
    let (mut started, mut finished) = (false, false);
    let mut next = move || {
        let mut piece = std::mem::take(&mut opening).into_bytes();
        while !finished && piece.len() < PIECE_LEN {
            match items.next() {
                Some(item) => {
                    piece.extend(std::mem::replace(&mut started, true).then_some(b','));
                    serde_json::to_writer(&mut piece, &item?)?;
                }
                None => {
                    piece.extend(closing.as_bytes());
                    finished = true;
                }
            }
        }
        Ok(piece)
    };
    let first = next()?;
    let body = if first.len() < PIECE_LEN { whole(first) } else { pulled(first, next) };
    Ok(response(200, UNARY_CONTENT_TYPE, body))
}

pub(crate) async fn next_piece(body: &mut Incoming) -> Result<Option<Bytes>, hyper::Error> {
    while let Some(frame) = body.frame().await {
        if let Ok(piece) = frame?.into_data()
            && !piece.is_empty()
        {
            return Ok(Some(piece));
        }
    }
    Ok(None)
}

/// Reads what is left of a request. Clients send all of it before they look at the response, and would see a reset
/// in place of the error if the connection closed under them.
pub(crate) async fn discard(body: &mut Incoming) {
    while let Ok(Some(_)) = next_piece(body).await {}
}

pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, RpcError> {
    spawn_blocking(work).await.map_err(|error| RpcError::new(Code::Internal, format!("envd failed: {error}")))
}

/// A request's body, for a blocking thread.
pub(crate) struct BodyReader<'a> {
    body: &'a mut Incoming,
    piece: Bytes,
}

impl<'a> BodyReader<'a> {
    pub(crate) fn new(body: &'a mut Incoming) -> Self {
        Self { body, piece: Bytes::new() }
    }
}

impl BufRead for BodyReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_empty() {
            self.piece =
                Handle::current().block_on(next_piece(self.body)).map_err(io::Error::other)?.unwrap_or_default();
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, len: usize) {
        self.piece.advance(len);
    }
}

impl Read for BodyReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_array_of_any_length_is_one_json_value_sent_in_bounded_pieces() {
        for len in [0, 1, 100_000] {
            let mut body = json_array(Some("n"), (0..len).map(Ok)).unwrap().into_body();
            let mut text = Vec::new();
            while let Some(frame) = body.frame().await {
                let piece = frame.unwrap().into_data().unwrap();
                assert!(piece.len() < PIECE_LEN + 10);
                text.extend(piece);
            }
            let expected = serde_json::json!({"n": (0..len).collect::<Vec<u32>>()});
            assert_eq!(serde_json::from_slice::<serde_json::Value>(&text).unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn a_failure_part_way_fails_the_body() {
        let items = (0..100_000).map(Ok).chain([Err(io::Error::other("disk"))]);
        assert!(json_array(None, items).unwrap().into_body().collect().await.is_err());
    }
}
