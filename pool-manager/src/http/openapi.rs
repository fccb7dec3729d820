//! The OpenAPI document. A route's key, body and reply are read off its handler's signature.

mod parameters;

use std::{collections::BTreeMap, marker::PhantomData, sync::LazyLock};

use axum::{
    Json,
    body::{Body, Bytes},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use hotbed_protocol::api::{API_KEY_HEADER, ErrorBody, NEXT_TOKEN_HEADER};
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{
    App,
    caller::{Caller, Operator, Tenant},
    events::STREAM_TYPE,
    extract::{Id, Name, Object, Pair, Params},
    functions::Own,
    page::Page,
    routes::{self, Route},
};
use crate::error::ApiError;

const SCHEMAS: &str = "#/components/schemas/";
const BYTES_TYPE: &str = "application/octet-stream";

/// What is known of one route.
#[derive(Default)]
pub(crate) struct Operation {
    key: Option<&'static str>,
    body: Option<Value>,
    reply: Option<Value>,
    is_paged: bool,
    schemas: Map<String, Value>,
}

/// An argument or the result of a handler.
pub(super) trait Part {
    fn describe(_: &mut Operation) {}
}

/// A handler whose every part is described.
pub(super) trait Described<Arguments> {
    fn describe(&self) -> Operation;
}

/// A reply with a JSON body of this type, and a status and headers of its own.
pub(super) struct Reply<T>(Response, PhantomData<fn() -> T>);

/// A reply with any bytes.
pub(super) struct Raw(pub(super) Response);

impl<T: Serialize> Reply<T> {
    pub(super) fn new(head: impl IntoResponse, body: T) -> Self {
        Self::like(head, Json(body))
    }

    /// With a body that has all the fields of the type, and may have more.
    pub(super) fn like(head: impl IntoResponse, body: Json<impl Serialize>) -> Self {
        Self::otherwise((head.into_response().into_parts().0, body).into_response())
    }

    /// For a client that has asked for another form.
    pub(super) fn otherwise(response: Response) -> Self {
        Self(response, PhantomData)
    }
}

impl<T> IntoResponse for Reply<T> {
    fn into_response(self) -> Response {
        self.0
    }
}

impl IntoResponse for Raw {
    fn into_response(self) -> Response {
        self.0
    }
}

impl Operation {
    fn json<T: ToSchema>(&mut self) -> Value {
        let (mut named, name) = (Vec::new(), T::name());
        T::schemas(&mut named);
        self.schemas.extend(named.into_iter().map(|(name, schema)| (name, json!(schema))));
        let schema = match &*name {
            "Vec" | "Value" => json!(T::schema()),
            // JSON has only text for keys.
            "BTreeMap" => {
                json!({ "type": "object", "additionalProperties": json!(T::schema())["additionalProperties"] })
            }
            _ => {
                self.schemas.insert(name.to_string(), json!(T::schema()));
                json!({ "$ref": format!("{SCHEMAS}{name}") })
            }
        };
        json!({ "application/json": { "schema": schema } })
    }
}

macro_rules! parts {
    ($($(@$generic:ident)? $part:ty => |$it:pat_param| $describe:expr,)*) => {
        $(impl$(<$generic: ToSchema>)? Part for $part {
            fn describe($it: &mut Operation) {
                $describe;
            }
        })*
    };
}

parts! {
    Tenant => |it| it.key = Some(""),
    Own => |it| it.key = Some(""),
    Caller => |it| it.key = Some("An operator's key may do this for any tenant."),
    Operator => |it| it.key = Some("It needs an operator's key."),
    @T Object<T> => |it| it.body = Some(it.json::<T>()),
    Bytes => |it| it.body = Some(json!({ BYTES_TYPE: {} })),
    Body => |it| Bytes::describe(it),
    @T Json<T> => |it| it.reply = Some(it.json::<T>()),
    @T (StatusCode, Json<T>) => |it| Json::<T>::describe(it),
    @T Reply<T> => |it| Json::<T>::describe(it),
    @T Page<T> => |it| {
        let schema = json!({ "type": "array", "items": it.json::<T>()["application/json"]["schema"] });
        (it.reply, it.is_paged) = (Some(json!({ "application/json": { "schema": schema } })), true)
    },
    Raw => |it| it.reply = Some(json!({ "*/*": {} })),
}

impl Part for App {}
impl Part for Id {}
impl Part for Name {}
impl Part for Pair {}
impl Part for Params {}
impl Part for HeaderMap {}
impl Part for StatusCode {}

impl<T: Part> Part for Result<T, ApiError> {
    fn describe(operation: &mut Operation) {
        T::describe(operation);
    }
}

macro_rules! handlers {
    ($(($($argument:ident)*))*) => {
        $(impl<F, R, $($argument: Part),*> Described<($($argument,)*)> for F
        where
            F: Fn($($argument),*) -> R,
            R: Future<Output: Part>,
        {
            fn describe(&self) -> Operation {
                let mut operation = Operation::default();
                $($argument::describe(&mut operation);)*
                R::Output::describe(&mut operation);
                operation
            }
        })*
    };
}

handlers! { () (A) (A B) (A B C) (A B C D) (A B C D E) }

pub(super) async fn serve() -> Json<Value> {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(document);
    Json(DOCUMENT.clone())
}

fn document() -> Value {
    let (mut paths, mut shared) = (BTreeMap::<_, Map<_, _>>::new(), Operation::default());
    let failure = json!({ "description": "The call failed.", "content": shared.json::<ErrorBody>() });
    for route in routes::all() {
        let Some(mut operation) = route.describe.map(|describe| describe()) else { continue };
        shared.schemas.append(&mut operation.schemas);
        paths.entry(route.path).or_default().insert(route.method.into(), entry(&route, operation));
    }
    let mut paths = json!(paths);
    name_items(&mut paths, &shared.schemas);
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Hotbed",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Sandboxes, templates, functions and nodes. The calls to a sandbox's envd and to a function are not part of it.",
            "license": { "name": "MIT", "identifier": "MIT" },
        },
        "security": [{ "key": [] }],
        "paths": paths,
        "components": {
            "schemas": shared.schemas,
            "responses": { "Failure": failure },
            "securitySchemes": { "key": { "type": "apiKey", "in": "header", "name": API_KEY_HEADER } },
        },
    })
}

fn entry(route: &Route, operation: Operation) -> Value {
    let words = route.path.split(['/', '-', '.', '{', '}']).filter(|word| !word.is_empty());
    let topic = words.clone().find(|word| !matches!(*word, "v2" | "v3"));
    let mut success = json!({ "description": "The call worked." });
    if let Some(mut content) = operation.reply {
        if route.path == "/events" {
            content[STREAM_TYPE] = json!({ "schema": { "type": "string" } });
        }
        success["content"] = content;
    }
    if operation.is_paged {
        let about = "The nextToken of the next page. The last page has none.";
        success["headers"] = json!({ NEXT_TOKEN_HEADER: { "description": about, "schema": { "type": "string" } } });
    }
    let mut entry = json!({
        "operationId": Vec::from_iter([route.method].into_iter().chain(words)).join("_"),
        "tags": [topic],
        "summary": route.summary,
        "parameters": parameters::of(route),
        "responses": { "default": { "$ref": "#/components/responses/Failure" } },
    });
    route.statuses.iter().for_each(|status| entry["responses"][status.to_string()] = success.clone());
    match operation.key {
        None => entry["security"] = json!([]),
        Some("") => {}
        Some(remark) => entry["description"] = remark.into(),
    }
    if let Some(content) = operation.body {
        entry["requestBody"] = json!({ "content": content });
    }
    entry
}

/// A list's schema comes with its items written out. Generated clients are better off with their name.
fn name_items(value: &mut Value, schemas: &Map<String, Value>) {
    for (key, inner) in value.as_object_mut().into_iter().flatten() {
        match schemas.iter().find(|(_, schema)| key == "items" && *schema == inner) {
            Some((name, _)) => *inner = json!({ "$ref": format!("{SCHEMAS}{name}") }),
            None => name_items(inner, schemas),
        }
    }
}
