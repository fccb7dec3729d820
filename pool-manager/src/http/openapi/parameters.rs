//! What the parameters in paths and queries mean.

use serde_json::{Value, json};

use crate::http::routes::Route;

/// Each with its type.
const IN_QUERIES: [(&str, &str, &str); 32] = [
    ("after", "integer", "Only what comes after this id or place."),
    ("cursor", "integer", "The time to begin at, in Unix milliseconds."),
    ("direction", "string", "`forward` or `backward`."),
    ("durability", "string", "Waits until its pause is `resident`, `local` or `committed`."),
    ("end", "integer", "The latest time, in Unix seconds."),
    ("expires", "integer", "A part of the link."),
    ("force", "boolean", "Also if it has sandboxes, templates or functions, which go with it."),
    ("level", "string", "The least level: `debug`, `info`, `warn` or `error`."),
    ("limit", "integer", "The most entries. It is cut down to the route's own limit."),
    ("logsOffset", "integer", "How many entries of the log to leave out."),
    ("metadata", "string", "Pairs of `name=value` joined by `&`, each part percent-encoded twice. All must match."),
    ("method", "string", "The method of the request that the program gets."),
    ("minutes", "integer", "How many of the last minutes."),
    ("name", "string", "Only this `name` or `name:tag`."),
    ("nextToken", "string", "The `X-Next-Token` of the page before."),
    ("order", "string", "`asc` or `desc`."),
    ("path", "string", "The path of the request that the program gets."),
    ("sandboxID", "string", "Only this sandbox's."),
    ("sandbox_ids", "string", "1 to 100 ids, joined by commas."),
    ("search", "string", "Only entries whose message has this text."),
    ("signature", "string", "A part of the link."),
    ("source", "string", "Taken for E2B's clients, and without effect."),
    ("start", "integer", "The earliest time: Unix seconds for metrics, and milliseconds for logs."),
    ("startedAfter", "string", "Only those that started at this RFC 3339 time or later."),
    ("state", "string", "`running`, `paused`, or both with a comma between."),
    ("status", "string", "`queued`, `running`, `succeeded` or `failed`."),
    ("statuses", "string", "Any of `waiting`, `building`, `ready` and `error`, joined by commas."),
    ("tags", "string", "Only builds with one of these tags, joined by commas."),
    ("teamID", "string", "Taken for E2B's clients, and without effect."),
    ("template", "string", "Only those of this template."),
    ("tenant", "string", "Only this tenant's."),
    ("version", "integer", "Only this version."),
];

pub(super) fn of(route: &Route) -> Vec<Value> {
    let in_path = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let in_path =
        in_path.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
    let in_query = route.query.iter().map(|name| {
        let (_, kind, about) = IN_QUERIES.iter().find(|(known, ..)| known == name).expect("each one is described");
        json!({ "name": name, "in": "query", "description": about, "schema": { "type": kind } })
    });
    in_path.chain(in_query).collect()
}
