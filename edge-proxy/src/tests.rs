//! The edge in front of a scripted pool manager, runner and guest, for faults that real ones do not show on cue.

use std::{net::SocketAddr, sync::Arc};

use hotbed_protocol::{
    Secret,
    envd::{Code, RpcError, frame},
};
use parking_lot::Mutex;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Door, Settings, failure::STREAM_NOT_FOUND};

/// What the other roles know of the one sandbox.
#[derive(Default)]
struct World {
    epoch: u32,
    gone: bool,
    paused: bool,
    pool_manager_down: bool,
    lookups: usize,
    /// The path of each request that reached the guest, with the epoch of its tunnel.
    seen: Vec<(u32, String)>,
}

struct Rig {
    world: Arc<Mutex<World>>,
    edge: SocketAddr,
    client: Client,
    _stop: DropGuard,
}

impl Rig {
    async fn new() -> Self {
        let world = Arc::new(Mutex::new(World { epoch: 1, ..World::default() }));
        let backend = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let settings = Settings { pool_manager: backend.local_addr().unwrap(), threads: 1, ..Settings::default() };
        let shared = world.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = backend.accept().await {
                tokio::spawn(play(socket, shared.clone()));
            }
        });
        let (listener, stop) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), CancellationToken::new());
        let edge = listener.local_addr().unwrap();
        let door = Door { listener, tls: None, handover: None };
        tokio::spawn(crate::serve(settings, door, Secret::random(), stop.clone()));
        Self { world, edge, client: Client::builder().no_proxy().build().unwrap(), _stop: stop.drop_guard() }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.edge))
    }

    fn envd(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path).header("host", "49983-abc.localhost")
    }

    async fn status_and_message(&self, path: &str) -> (u16, String) {
        let response = self.envd(path).send().await.unwrap();
        let (status, body) = (response.status().as_u16(), response.json::<Value>().await.unwrap());
        (status, body["message"].as_str().unwrap_or_default().into())
    }
}

/// Answers as the pool manager, the runner or, once a tunnel is open, the guest.
async fn play(socket: TcpStream, world: Arc<Mutex<World>>) -> Option<()> {
    let address = socket.local_addr().ok()?;
    let (mut socket, mut tunnel) = (BufReader::new(socket), None);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            socket.read_line(&mut head).await.ok().filter(|&read| read > 0)?;
        }
        let path = head.split(' ').nth(1)?;
        let (reply, close) = answer(&mut world.lock(), &mut tunnel, path, address);
        socket.write_all(&reply).await.ok().filter(|()| !close)?;
    }
}

fn answer(world: &mut World, tunnel: &mut Option<u32>, path: &str, address: SocketAddr) -> (Vec<u8>, bool) {
    let reply = |status, body: Value| {
        let body = body.to_string();
        (format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes(), false)
    };
    let refusal = |status, kind| reply(status, json!({ "kind": kind, "message": "scripted" }));
    let hang_up = (Vec::new(), true);
    if let Some(epoch) = *tunnel {
        if world.gone {
            return hang_up;
        }
        world.seen.push((epoch, path.into()));
        world.gone = path.ends_with("/die");
        return match path {
            "/crash" => hang_up,
            "/stream/crash" | "/stream/die" => {
                let frames = [&frame::message(&"whole")[..], &frame::message(&"partial")[..8]].concat();
                let head = "HTTP/1.1 200 OK\r\ncontent-type: application/connect+json\r\ntransfer-encoding: chunked";
                ([format!("{head}\r\n\r\n{:x}\r\n", frames.len()).as_bytes(), &frames, b"\r\n"].concat(), true)
            }
            "/download/die" => (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n".into(), true),
            "/close" => (b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}".into(), true),
            _ => reply(200, json!({})),
        };
    }
    match path.split_once("&epoch=") {
        None if world.pool_manager_down => hang_up,
        _ if world.gone => refusal(404, "not_found"),
        Some((_, epoch)) if epoch != world.epoch.to_string() => refusal(409, "conflict"),
        Some(_) if world.paused => refusal(409, "paused"),
        Some(_) => {
            *tunnel = Some(world.epoch);
            (b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: hotbed-tunnel\r\n\r\n".into(), false)
        }
        None => {
            world.lookups += 1;
            world.paused &= !path.ends_with("/wake");
            let World { epoch, paused, .. } = world;
            let route = json!({ "sandbox": "abc", "epoch": epoch, "runner": address, "auto_resume": true, "paused": paused, "ingress": {} });
            reply(200, route)
        }
    }
}

#[tokio::test]
async fn a_pooled_connection_to_a_dead_sandbox_reads_as_not_found() {
    let rig = Rig::new().await;
    assert_eq!(rig.status_and_message("/ok").await.0, 200);
    rig.world.lock().gone = true;
    for _ in 0..2 {
        assert_eq!(rig.status_and_message("/ok").await, (502, "The sandbox was not found".into()));
    }
}

#[tokio::test]
async fn a_request_that_may_have_run_is_not_repeated() {
    let rig = Rig::new().await;
    assert_eq!(rig.status_and_message("/ok").await.0, 200);
    let (status, message) = rig.status_and_message("/crash").await;
    assert!(status == 502 && message.contains("broke"), "{message}");
    assert_eq!(rig.world.lock().seen, [(1, "/ok".into()), (1, "/crash".into())]);
}

#[tokio::test]
async fn only_a_safe_request_to_a_users_port_is_repeated_when_a_kept_connection_breaks() {
    let rig = Rig::new().await;
    // The first takes the short cut.
    for (method, sent) in [(Method::GET, 2), (Method::OPTIONS, 2), (Method::POST, 1), (Method::DELETE, 1)] {
        let status = async |path| {
            rig.request(method.clone(), path).header("host", "80-abc.localhost").send().await.unwrap().status()
        };
        assert_eq!([status("/ok").await, status("/crash").await], [200, 502]);
        assert_eq!(std::mem::take(&mut rig.world.lock().seen).len(), 1 + sent, "{method}");
    }
}

#[tokio::test]
async fn a_route_is_looked_up_once_and_again_when_its_epoch_is_refused() {
    let rig = Rig::new().await;
    for epoch in [1, 1, 2, 2] {
        rig.world.lock().epoch = epoch;
        assert_eq!(rig.status_and_message("/close").await.0, 200);
        assert_eq!(rig.world.lock().seen.pop(), Some((epoch, "/close".into())));
    }
    assert_eq!(rig.world.lock().lookups, 2);
}

#[tokio::test]
async fn a_stream_that_breaks_in_mid_frame_ends_at_the_last_whole_one_and_says_why() {
    let rig = Rig::new().await;
    let alive = "The sandbox cannot be reached: the stream from envd broke off";
    for (path, message) in [("/stream/crash", alive), ("/stream/die", STREAM_NOT_FOUND)] {
        let body = rig.envd(path).header("connection", "close").send().await.unwrap().bytes().await.unwrap();
        let end = frame::end(Some(&RpcError::new(Code::Unavailable, message)));
        assert_eq!(body, [frame::message(&"whole"), end].concat());
    }
}

#[tokio::test]
async fn a_download_that_breaks_cannot_pass_for_whole() {
    let rig = Rig::new().await;
    assert!(rig.envd("/download/die").send().await.unwrap().bytes().await.is_err());
}

#[tokio::test]
async fn a_pool_manager_that_fails_is_not_mistaken_for_a_dead_sandbox_and_invites_no_second_create() {
    let rig = Rig::new().await;
    rig.world.lock().pool_manager_down = true;
    let (status, message) = rig.status_and_message("/health").await;
    assert!(status == 503 && message.contains("pool manager"), "{message}");
    let response = rig.request(Method::POST, "/v2/sandboxes").send().await.unwrap();
    assert_eq!(response.status(), 502);
    assert_eq!(response.headers()["should-retry"], "false");
}

#[tokio::test]
async fn a_sandbox_that_has_moved_and_paused_is_woken_and_gets_the_request_once() {
    let rig = Rig::new().await;
    assert_eq!(rig.status_and_message("/close").await.0, 200);
    *rig.world.lock() = World { epoch: 2, paused: true, ..World::default() };
    assert_eq!(rig.status_and_message("/ok").await.0, 200);
    assert_eq!(rig.world.lock().seen, [(2, "/ok".into())]);
}
