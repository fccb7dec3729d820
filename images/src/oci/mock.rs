//! A registry on loopback that answers as a test tells it to. The end-to-end tests use a real one.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use hotbed_protocol::image::Reference;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Registries, RegistrySettings, manifest::digest_of};

const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Debug, Clone)]
pub(crate) struct Request {
    pub(crate) path: String,
    headers: HashMap<String, String>,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: String,
    pub(crate) body: Vec<u8>,
    /// How much of the body is sent before hanging up.
    pub(crate) cut: usize,
}

impl Reply {
    pub(crate) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), cut: usize::MAX }
    }

    pub(crate) fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

/// Blobs and manifests by digest or tag.
#[derive(Default, Clone)]
pub(crate) struct Content(pub(crate) HashMap<String, Vec<u8>>);

impl Content {
    /// Returns its descriptor.
    pub(crate) fn add(&mut self, media_type: &str, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let (digest, size) = (digest_of(&bytes), bytes.len());
        self.0.insert(digest.clone(), bytes);
        json!({ "mediaType": media_type, "digest": digest, "size": size })
    }

    /// The last one that is added is also `latest`.
    pub(crate) fn document(&mut self, document: Value) -> Value {
        self.0.insert("latest".into(), document.to_string().into());
        self.add("application/vnd.oci.image.manifest.v1+json", document.to_string())
    }

    /// An image whose layers are stored plain, with a variable `NAME`.
    pub(crate) fn image(&mut self, name: &str, architecture: &str, layers: &[Value]) -> Value {
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
        let commands = json!({ "Env": [format!("NAME={name}"), "BARE"], "User": "", "WorkingDir": "/w" });
        let config = json!({ "os": "linux", "architecture": architecture, "config": commands, "rootfs": { "diff_ids": diff_ids } });
        let config = self.add("application/vnd.oci.image.config.v1+json", config.to_string());
        self.document(json!({ "config": config, "layers": layers }))
    }

    pub(crate) fn layer(&mut self, bytes: impl Into<Vec<u8>>) -> Value {
        self.add("application/vnd.oci.image.layer.v1.tar", bytes)
    }

    /// What a sound registry answers.
    pub(crate) fn answer(&self, request: &Request) -> Reply {
        let Some(bytes) = self.0.get(request.path.rsplit('/').next().unwrap()) else {
            return Reply::new(404, r#"{"errors":[{"message":"manifest\nunknown"}]}"#);
        };
        match request.header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-')) {
            Some((first, last)) => Reply::new(206, &bytes[first.parse().unwrap()..=last.parse().unwrap()])
                .with("Content-Range", format!("bytes {first}-{last}/{}", bytes.len())),
            None => Reply::new(200, bytes.clone()).with("Docker-Content-Digest", digest_of(bytes)),
        }
    }
}

pub(crate) struct Server {
    pub(crate) host: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn new(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { host: listener.local_addr().unwrap().to_string(), seen: Arc::default() };
        let seen = server.seen.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Reply { status, headers, body, cut } = match read(&stream) {
                    Some(request) => {
                        seen.lock().push(request.clone());
                        answer(&request)
                    }
                    None => Reply::new(400, ""),
                };
                let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n", body.len());
                drop(
                    stream.write_all(
                        &[head.as_bytes(), headers.as_bytes(), b"\r\n", &body[..cut.min(body.len())]].concat(),
                    ),
                );
            }
        });
        server
    }

    pub(crate) fn of(content: Content) -> Self {
        Self::new(move |request| content.answer(request))
    }

    pub(crate) fn reference(&self) -> Reference {
        format!("{}/team/app", self.host).parse().unwrap()
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.seen.lock())
    }
}

fn read(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    reader.fill_buf().ok()?.first().filter(|&&byte| byte != TLS_HANDSHAKE)?;
    let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let path = lines.next()?.split(' ').nth(1)?.into();
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
    let request = Request { path, headers: lines.filter_map(header).collect() };
    reader.read_exact(&mut vec![0; request.header("content-length").map_or(0, |it| it.parse().unwrap())]).ok()?;
    Some(request)
}

/// Makes two attempts at each request.
pub(crate) fn registries(change: impl FnOnce(&mut RegistrySettings)) -> Registries {
    let mut settings = RegistrySettings { attempts: 2, ..RegistrySettings::default() };
    change(&mut settings);
    Registries::new(&settings).unwrap()
}

#[track_caller]
pub(crate) fn assert_says<T: std::fmt::Debug>(outcome: Result<T, impl ToString>, words: &str) {
    let error = outcome.map_err(|error| error.to_string()).unwrap_err();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}
