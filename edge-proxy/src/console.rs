//! The web console's origin. It has the console's files, the API and envd's processes, and nothing that a browser would
//! show as a page of a guest or a function.

use bytes::Bytes;
use hotbed_protocol::guest::ENVD_PORT;
use http::{
    Method,
    header::{
        CACHE_CONTROL, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
    },
};
use pingora_http::{RequestHeader, ResponseHeader};

use crate::{
    failure::Failure,
    target::{self, Target},
};

const LABEL: &str = "console";
const PROCESSES: &str = "/process.Process/";
/// Trusted Types makes the browser refuse any text that a script would put into the page as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Asset {
    name: &'static str,
    text: &'static str,
}

macro_rules! assets {
    ($($name:literal),*) => { &[$(Asset { name: $name, text: include_str!(concat!("../console/", $name)) }),*] };
}

static ASSETS: &[Asset] = assets![
    "index.html",
    "style.css",
    "icon.svg",
    "main.js",
    "api.js",
    "dom.js",
    "format.js",
    "chart.js",
    "screen.js",
    "terminal.js",
    "overview.js",
    "sandboxes.js",
    "builds.js",
    "functions.js"
];

pub(crate) fn is_asked(request: &RequestHeader) -> bool {
    is_host(target::host(request))
}

pub(crate) fn is_host(host: &str) -> bool {
    host.split_once('.').is_some_and(|(label, _)| label.eq_ignore_ascii_case(LABEL))
}

pub(crate) fn target(request: &mut RequestHeader) -> Result<Target, Failure> {
    let name = match request.uri.path() {
        "/" => Some("index.html"),
        path => path.strip_prefix("/console/"),
    };
    if let Some(asset) = ASSETS.iter().find(|asset| Some(asset.name) == name)
        && [Method::GET, Method::HEAD].contains(&request.method)
    {
        return Ok(Target::Asset(asset));
    }
    let is_call = request.method == Method::POST && request.uri.path().starts_with(PROCESSES);
    match target::target(request)? {
        api @ Target::Api => Ok(api),
        envd @ Target::Guest(_, ENVD_PORT, _) if is_call => Ok(envd),
        _ => Err(Failure::new(404, "the console's host serves no guest's or function's pages; use the API's host")),
    }
}

impl Asset {
    pub(crate) fn reply(&self) -> pingora_core::Result<(ResponseHeader, Bytes)> {
        let kind = match self.name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        let mut head = ResponseHeader::build(200, None)?;
        head.insert_header(CONTENT_LENGTH, self.text.len())?;
        head.insert_header("Cross-Origin-Opener-Policy", "same-origin")?;
        for (name, value) in [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ] {
            head.insert_header(name, value)?;
        }
        Ok((head, Bytes::from_static(self.text.as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind_of(method: &str, path: &str, port: Option<&str>) -> Result<String, u16> {
        let mut request = RequestHeader::build(method, path.as_bytes(), None).unwrap();
        request.insert_header("host", "Console.example.test:8080").unwrap();
        if let Some(port) = port {
            request.insert_header("e2b-sandbox-id", "abc").unwrap();
            request.insert_header("e2b-sandbox-port", port).unwrap();
        }
        assert!(is_asked(&request));
        target(&mut request).map(|target| format!("{:?}", target.kind())).map_err(|failure| failure.status)
    }

    #[test]
    fn the_consoles_origin_has_its_files_the_api_and_processes_and_no_page_of_anybodys() {
        assert_eq!(kind_of("GET", "/", Some("8000")).unwrap(), "Edge");
        assert_eq!(kind_of("GET", "/v2/sandboxes", None).unwrap(), "Api");
        assert_eq!(kind_of("POST", "/process.Process/Start", Some("49983")).unwrap(), "Envd");
        for (method, path, port) in [
            ("GET", "/fn/public/page.html", None),
            ("POST", "/fn/public", None),
            ("GET", "/files?path=page.html&signature=s", None),
            ("GET", "/files?path=page.html", Some("49983")),
            ("GET", "/process.Process/Start", Some("49983")),
            ("POST", "/process.Process/Start", Some("8000")),
            ("GET", "/proxy/page.html", Some("8000")),
            ("GET", "/internal/v1/routes/abc", None),
        ] {
            assert_eq!(kind_of(method, path, port), Err(404), "{method} {path}");
        }
    }

    #[test]
    fn every_file_of_the_console_is_served() {
        let mut files = Vec::from_iter(std::fs::read_dir("console").unwrap().map(|it| it.unwrap().file_name()));
        files.retain(|name| ASSETS.iter().all(|asset| asset.name != name));
        assert!(files.is_empty(), "{files:?}");
    }
}
