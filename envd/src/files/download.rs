//! `GET /files`.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
    sync::Arc,
};

use http::{HeaderValue, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Query, RestError, open_regular};
use crate::{
    body::{self, PIECE_LEN, Request, Response},
    guest::Life,
    paths::{Caller, name_of},
};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub(crate) async fn download(life: Arc<Life>, request: Request) -> Result<Response, RestError> {
    let query = Query::parse(request.uri());
    // No validator is ever sent, so none can match.
    let range =
        request.headers().get(header::RANGE).filter(|_| !request.headers().contains_key(header::IF_RANGE)).cloned();
    body::blocking(move || {
        let path = Caller::find(life, query.username.as_deref())?.resolve(query.path.as_deref().unwrap_or(""))?;
        let range = range.as_ref().and_then(|range| range.to_str().ok());
        serve(&path, range).map_err(|error| RestError::io("read", &path, &error))
    })
    .await?
}

fn serve(path: &Path, range: Option<&str>) -> io::Result<Response> {
    let (mut file, metadata) = open_regular(path, File::options().read(true))?;
    let mut first = read_piece(&mut file)?;
    // Files in /proc and /sys misstate their size.
    let is_whole = first.len() < PIECE_LEN;
    let len =
        if is_whole { Some(first.len() as u64) } else { Some(metadata.len()).filter(|&len| len >= PIECE_LEN as u64) };

    let mut headers = vec![(header::ACCEPT_RANGES, "bytes".to_owned())];
    let name = name_of(path);
    headers.push((
        header::CONTENT_DISPOSITION,
        format!("inline; filename*=UTF-8''{}", utf8_percent_encode(&name, ESCAPED_IN_NAMES)),
    ));
    let (status, part) = match len.zip(range).and_then(|(len, range)| Some((len, select(range, len)?))) {
        None => (200, 0..len.unwrap_or(u64::MAX)),
        Some((len, part)) if part.is_empty() => {
            let refusal = RestError::new(416, format!("the range lies outside the file's {len} bytes")).into_response();
            return with_headers(refusal, [(header::CONTENT_RANGE, format!("bytes */{len}"))]);
        }
        Some((len, part)) => {
            headers.push((header::CONTENT_RANGE, format!("bytes {}-{}/{len}", part.start, part.end - 1)));
            (206, part)
        }
    };
    headers.extend(len.map(|_| (header::CONTENT_LENGTH, (part.end - part.start).to_string())));

    let body = if part.end <= first.len() as u64 {
        body::whole(bytes::Bytes::from(first).slice(part.start as usize..part.end as usize))
    } else {
        let sent = if part.start == 0 { first.len() as u64 } else { file.seek(SeekFrom::Start(part.start))? };
        if part.start != 0 {
            first.clear();
        }
        let mut rest = file.take(part.end - sent);
        body::pulled(first, move || read_piece(&mut rest))
    };
    with_headers(body::response(status, "application/octet-stream", body), headers)
}

fn with_headers(
    mut response: Response,
    headers: impl IntoIterator<Item = (header::HeaderName, String)>,
) -> io::Result<Response> {
    for (name, value) in headers {
        response.headers_mut().insert(name, HeaderValue::try_from(value).map_err(io::Error::other)?);
    }
    Ok(response)
}

/// Shorter than [`PIECE_LEN`] only at the end.
fn read_piece(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(PIECE_LEN);
    file.take(PIECE_LEN as u64).read_to_end(&mut piece)?;
    Ok(piece)
}

/// The bytes that a `Range` header asks for: none of them if it cannot be met. HTTP lets a server ignore the header,
/// which this does unless it holds one well-formed range.
fn select(header: &str, len: u64) -> Option<Range<u64>> {
    Some(match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => len.saturating_sub(last.parse().ok()?)..len,
        (from, "") => from.parse().ok()?..len,
        (from, to) => {
            let (from, to): (u64, u64) = (from.parse().ok()?, to.parse().ok()?);
            (from <= to).then_some(from..to.saturating_add(1).min(len))?
        }
    })
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn every_range_of_a_small_or_a_large_file_gives_its_bytes() {
        for len in [10, PIECE_LEN, 3 * PIECE_LEN + 7] {
            let content: Vec<_> = (0..len).map(|index| (index % 251) as u8).collect();
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(file.path(), &content).unwrap();
            for (range, status, part) in [
                ("bytes=2-4", 206, 2..5),
                ("bytes=3-", 206, 3..len),
                ("bytes=-4", 206, len - 4..len),
                ("bytes=0-18446744073709551615", 206, 0..len),
                ("bytes=0-1,4-5", 200, 0..len),
                ("bytes=5-2", 200, 0..len),
            ] {
                let response = serve(file.path(), Some(range)).unwrap();
                assert_eq!(response.status(), status, "{range} of {len}");
                assert_eq!(response.headers()[header::CONTENT_LENGTH], part.len().to_string());
                assert!(response.into_body().collect().await.unwrap().to_bytes() == content[part], "{range} of {len}");
            }
            assert_eq!(serve(file.path(), Some(&format!("bytes={len}-"))).unwrap().status(), 416);
        }
    }
}
