use axum::{Router, routing::get};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
};

use super::*;

fn member_of(cluster: &str) -> Link {
    Link::encrypted(&cluster.repeat(MIN_TOKEN_LEN).into()).unwrap()
}

async fn serve(link: Link, answer: &'static str) -> SocketAddr {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    let router = Router::new().route("/", get(async move || answer));
    tokio::spawn(axum::serve(Listener::new(socket, link), router).into_future());
    address
}

async fn ask(link: &Link, address: SocketAddr) -> reqwest::Result<(u16, String)> {
    let response = link.client().build()?.get(link.origin(address)).send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

#[tokio::test]
async fn only_holders_of_one_token_talk_and_a_short_token_is_refused() {
    let address = serve(member_of("a"), "hello").await;
    assert_eq!(ask(&member_of("a"), address).await.unwrap(), (200, "hello".into()));
    assert!(ask(&member_of("b"), address).await.unwrap_err().is_connect());
    assert!(Link::encrypted(&"short".to_owned().into()).unwrap_err().to_string().contains("at least 32"));
}

#[tokio::test]
async fn a_server_refuses_a_client_that_trusts_it_and_has_another_key() {
    let address = serve(member_of("a"), "hello").await;
    let [own, other] = ["a", "b"].map(|cluster| member_of(cluster).0.unwrap());
    let mut client = rustls::ClientConfig::clone(&own.client);
    client.client_auth_cert_resolver = other.client.client_auth_cert_resolver.clone();
    let stranger = Link(Some(Arc::new(Identity { client: Arc::new(client), server: own.server.clone() })));
    assert!(ask(&stranger, address).await.is_err());
}

#[tokio::test]
async fn the_wire_shows_nothing_that_is_said() {
    let (server, tap) = (serve(member_of("a"), "the answer").await, TcpSocket::new_v4().unwrap());
    tap.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (address, tap) = (tap.local_addr().unwrap(), tap.listen(1).unwrap());
    let record = tokio::spawn(async move {
        let (mut near, mut far) = (tap.accept().await.unwrap().0, TcpStream::connect(server).await.unwrap());
        let (mut seen, mut up, mut down) = (Vec::new(), [0; 4096], [0; 4096]);
        loop {
            let (piece, to) = tokio::select! {
                len = near.read(&mut up) => (&up[..len.unwrap_or(0)], &mut far),
                len = far.read(&mut down) => (&down[..len.unwrap_or(0)], &mut near),
            };
            if piece.is_empty() || to.write_all(piece).await.is_err() {
                return String::from_utf8_lossy(&seen).into_owned();
            }
            seen.extend(piece);
        }
    });
    assert_eq!(ask(&member_of("a"), address).await.unwrap().1, "the answer");
    let seen = record.await.unwrap();
    assert!(seen.len() > 100 && !seen.contains("answer") && !seen.contains("HTTP"));
}

#[tokio::test]
async fn a_relay_passes_over_whoever_is_not_a_member_and_says_when_nobody_is_left() {
    let closed = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    let (stranger, member) = (serve(member_of("b"), "stranger").await, serve(member_of("a"), "member").await);
    for (managers, status, words) in
        [(vec![closed, stranger, member], 200, "member"), (vec![closed, stranger], 503, "no pool manager")]
    {
        let relay = Relay::bind(member_of("a"), managers).await.unwrap();
        let address = relay.address();
        tokio::spawn(relay.serve());
        let answer = ask(&Link::default(), address).await.unwrap();
        assert!(answer.0 == status && answer.1.contains(words), "{answer:?}");
    }
}
