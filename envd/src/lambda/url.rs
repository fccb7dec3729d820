//! HTTP requests as events, and results as replies, in the form that Lambda's function URLs have: payload format 2.0.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hotbed_protocol::function::REQUEST_ID_HEADER;
use http::{
    HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE, SET_COOKIE, TRANSFER_ENCODING},
    request::Parts,
};
use http_body_util::BodyExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, failure};
use crate::body::{self, Body, Response};

pub(super) const JSON: &str = "application/json";
/// The type of a stream that begins with its status and headers as JSON, and then [`PRELUDE_END`].
const WITH_PRELUDE: &str = "application/vnd.awslambda.http-integration-response";
const PRELUDE_END: [u8; 8] = [0; 8];
const MAX_PRELUDE: usize = 64 << 10;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Described {
    status_code: Option<u16>,
    headers: Option<BTreeMap<String, Value>>,
    multi_value_headers: Option<BTreeMap<String, Vec<Value>>>,
    cookies: Option<Vec<Value>>,
    body: Value,
    is_base64_encoded: Option<bool>,
}

pub(super) fn event(head: &Parts, body: &[u8]) -> Bytes {
    let mut headers =
        joined(head.headers.iter().map(|(name, value)| (name, String::from_utf8_lossy(value.as_bytes()))));
    headers.remove("cookie");
    let cookies = head.headers.get_all("cookie").iter().filter_map(|cookies| cookies.to_str().ok());
    let cookies = Vec::from_iter(cookies.flat_map(|cookies| cookies.split(';')).map(str::trim));
    let header = |name: &str| headers.get(name).map_or("", String::as_str);
    let (path, query, now) = (head.uri.path(), head.uri.query().unwrap_or_default(), Timestamp::now());
    let text = str::from_utf8(body).ok();
    let mut event = json!({
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": path,
        "rawQueryString": query,
        "headers": headers,
        "isBase64Encoded": text.is_none(),
        "requestContext": {
            "accountId": "anonymous",
            "apiId": header("host").split('.').next(),
            "domainName": header("host"),
            "domainPrefix": header("host").split('.').next(),
            "http": {
                "method": head.method.as_str(),
                "path": percent_encoding::percent_decode_str(path).decode_utf8_lossy(),
                "protocol": "HTTP/1.1",
                // Only the last address is the edge's own word.
                "sourceIp": header("x-forwarded-for").rsplit(',').next().map(str::trim),
                "userAgent": header("user-agent"),
            },
            "requestId": header(REQUEST_ID_HEADER),
            "routeKey": "$default",
            "stage": "$default",
            "time": now.strftime("%d/%b/%Y:%H:%M:%S +0000").to_string(),
            "timeEpoch": now.as_millisecond(),
        },
    });
    if !body.is_empty() {
        event["body"] = text.map_or_else(|| STANDARD.encode(body), Into::into).into();
    }
    if !cookies.is_empty() {
        event["cookies"] = cookies.into();
    }
    if !query.is_empty() {
        event["queryStringParameters"] = json!(joined(form_urlencoded::parse(query.as_bytes())));
    }
    event.to_string().into()
}

/// The values of a name that is repeated are joined with commas.
fn joined(pairs: impl Iterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> BTreeMap<String, String> {
    let mut map = BTreeMap::<String, String>::new();
    for (name, value) in pairs {
        let value = value.as_ref();
        map.entry(name.as_ref().into()).and_modify(|all| all.extend([",", value])).or_insert_with(|| value.into());
    }
    map
}

pub(super) async fn reply(answer: Answer) -> Response {
    let made = match answer {
        // The caller may be anyone, and the error may hold anything.
        Answer::Failed(_) => return failure(502, "Function.Error", "the function failed; its log says how"),
        Answer::Whole(kind, bytes) => whole(kind, bytes),
        Answer::Streamed(kind, body) if kind.as_ref().is_some_and(|kind| kind == WITH_PRELUDE) => {
            after_prelude(body).await
        }
        Answer::Streamed(kind, body) => Ok(typed(kind, body)),
    };
    made.unwrap_or_else(|problem| {
        failure(502, "Function.InvalidResponse", &format!("its result is no reply: {problem}"))
    })
}

pub(super) fn typed(kind: Option<HeaderValue>, body: Body) -> Response {
    let mut response = body::response(200, JSON, body);
    response.headers_mut().extend(kind.map(|kind| (CONTENT_TYPE, kind)));
    response
}

fn whole(kind: Option<HeaderValue>, bytes: Bytes) -> Result<Response, String> {
    match serde_json::from_slice::<Value>(&bytes) {
        Ok(result) if result.get("statusCode").is_some() => {
            let mut described = Described::deserialize(result).map_err(|error| error.to_string())?;
            let bytes = match described.body.take() {
                Value::Null => Vec::new(),
                Value::String(text) if described.is_base64_encoded == Some(true) => {
                    STANDARD.decode(text).map_err(|_| "its body is not base64")?
                }
                body => plain(body).into(),
            };
            described.around(body::whole(bytes))
        }
        Ok(Value::String(text)) => Ok(typed(None, body::whole(text))),
        Ok(_) => Ok(typed(None, body::whole(bytes))),
        Err(_) => Ok(typed(kind, body::whole(bytes))),
    }
}

async fn after_prelude(body: Body) -> Result<Response, String> {
    let (mut pieces, mut start) = (body.into_data_stream(), Vec::new());
    let end = loop {
        if let Some(end) = memchr::memmem::find(&start, &PRELUDE_END) {
            break end;
        }
        let piece = pieces.next().await.and_then(Result::ok).filter(|_| start.len() < MAX_PRELUDE);
        start.extend(piece.ok_or("its stream does not begin with a status and headers")?);
    };
    let described: Described = serde_json::from_slice(&start[..end]).map_err(|error| error.to_string())?;
    let first = Bytes::from(start).slice(end + PRELUDE_END.len()..);
    described.around(body::streamed(stream::iter([Ok(first)]).chain(pieces)))
}

fn plain(value: Value) -> String {
    if let Value::String(text) = value { text } else { value.to_string() }
}

impl Described {
    fn around(self, body: Body) -> Result<Response, String> {
        let mut response = Response::new(body);
        let status = StatusCode::from_u16(self.status_code.unwrap_or(200)).ok();
        *response.status_mut() =
            status.filter(|it| (200..600).contains(&it.as_u16())).ok_or("its statusCode is not from 200 to 599")?;
        let lists =
            self.multi_value_headers.into_iter().flatten().chain(self.cookies.map(|all| (SET_COOKIE.to_string(), all)));
        let listed = lists.flat_map(|(name, values)| values.into_iter().map(move |value| (name.clone(), value)));
        let headers = response.headers_mut();
        for (name, value) in self.headers.into_iter().flatten().chain(listed) {
            let field = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(plain(value)).ok());
            let (name, value) = field.ok_or_else(|| format!("the header {name:?} is not valid"))?;
            // The body has its own length, whatever the handler believes.
            if ![CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
                headers.append(name, value);
            }
        }
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(JSON));
        Ok(response)
    }
}
