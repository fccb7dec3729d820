//! Nodes that fetch from each other, over real endpoints on loopback.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::Instant,
};

use super::*;
use crate::peers::{Peers, Sharing, Span, places};

const LEN: usize = 150 * CHUNK as usize;

fn members(count: usize) -> Vec<SocketAddr> {
    let sockets = Vec::from_iter((0..count).map(|_| UdpSocket::bind("127.0.0.1:0").unwrap()));
    sockets.iter().map(|socket| socket.local_addr().unwrap()).collect()
}

fn sharing(members: &[SocketAddr], own: usize, timeout_s: u64) -> Sharing {
    let (cluster_token, timeout) = ("token".to_owned().into(), Duration::from_secs(timeout_s));
    Sharing { address: members[own], cluster_token, timeout, members: members.into() }
}

fn join(rig: &Rig, sharing: Sharing) -> Node {
    let node = rig.node(&sharing.address.port().to_string(), 1000);
    node.cache.share(Some(&sharing)).map(|()| node).unwrap()
}

/// Reads the whole layer, and gives how many chunks came from the repository and from peers.
fn read(node: &Node, id: &LayerId, bytes: &[u8]) -> (u64, u64) {
    assert!(contents(&node.open(id, bytes.len())).unwrap() == bytes);
    let usage = node.cache.usage();
    (usage.fetched_bytes / CHUNK, usage.peer_bytes / CHUNK)
}

#[test]
fn nodes_that_miss_together_read_the_repository_once() {
    let (rig, bytes, members) = (Rig::new(Backend::S3), noise(1, LEN), members(3));
    let id = rig.node("maker", 1000).upload(&bytes);
    let nodes = [0, 1, 2].map(|own| join(&rig, sharing(&members, own, 60)));
    let counts = thread::scope(|scope| {
        nodes.each_ref().map(|it| scope.spawn(|| read(it, &id, &bytes))).map(|it| it.join().unwrap())
    });
    assert_eq!(counts.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1)), (150, 300));
}

#[test]
fn the_maker_serves_an_encrypted_layer_and_the_repository_what_that_has_evicted() {
    let (rig, bytes, members) = (Rig::new(Backend::PosixFs), noise(2, LEN), members(3));
    let [maker, first, last] = [0, 1, 2].map(|own| join(&rig, sharing(&members, own, 60)));
    let id = maker.seal(&bytes);
    maker.runner.upload_encrypted(&id, &|| false).unwrap();
    maker.cache.tidy().unwrap();
    let (began, ids) = (Instant::now(), [id.clone()]);
    // Its announcement is not waited for.
    while read(&first, &id, &bytes).1 == 0 {
        assert!(began.elapsed() < Duration::from_secs(60));
        first.cache.evict(&ids).unwrap();
    }
    [&maker, &first].iter().for_each(|node| node.cache.evict(&ids).unwrap());
    assert_eq!(read(&last, &id, &bytes), (150, 0));
}

#[test]
fn a_peer_that_is_slow_dead_or_wrong_costs_no_byte() {
    let (rig, bytes) = (Rig::new(Backend::PosixFs), noise(3, LEN));
    let id = rig.node("maker", 1000).upload(&bytes);
    for fault in ["slow", "dead", "flipped", "short", "other chunks"] {
        let (members, asked, own_bytes) = (members(2), Arc::new(Mutex::new(0)), Bytes::from(bytes.clone()));
        let (node, own_asked) = (join(&rig, sharing(&members, 0, 1)), asked.clone());
        let supply = move |span: &Span, _, _| {
            *own_asked.lock() += 1;
            let chunk = |place| own_bytes.slice((span.pack * 64 + place) * CHUNK as usize..).split_to(CHUNK as usize);
            let mut answer = Vec::from_iter(places(span.bits).flat_map(chunk));
            match fault {
                "slow" => thread::sleep(Duration::from_secs(3)),
                "flipped" => answer[9] ^= 1,
                "short" => answer.truncate(9),
                _ => return (!span.bits, vec![answer.into()]),
            }
            (span.bits, vec![answer.into()])
        };
        let bad = Peers::start(&sharing(&members, 1, 60), Box::new(supply)).unwrap();
        (0..3)
            .for_each(|pack| bad.gather(Span { layer: id.clone(), pack, bits: !0 }, &Default::default(), |_, _| false));
        let _alive = (fault != "dead").then_some(bad);
        assert_eq!(read(&node, &id, &bytes), (150, 0), "{fault}");
        assert_eq!(*asked.lock() > 0, fault != "dead", "{fault}");
    }
}

#[test]
fn only_a_member_with_the_token_is_served() {
    let (rig, bytes, all) = (Rig::new(Backend::PosixFs), noise(4, LEN), members(4));
    let id = rig.node("maker", 1000).upload(&bytes);
    let alone = Sharing { members: all[..1].into(), ..sharing(&all, 0, 60) };
    let holder = join(&rig, alone.clone());
    read(&holder, &id, &bytes);
    holder.cache.share(Some(&sharing(&all[..3], 0, 60))).unwrap();
    // Each takes the holder for the only member, and so for the tracker.
    let guest = |own: usize, token: &str| Sharing {
        address: all[own],
        cluster_token: token.to_owned().into(),
        ..alone.clone()
    };
    let got = [guest(3, "token"), guest(2, "other"), guest(1, "token")].map(|it| read(&join(&rig, it), &id, &bytes));
    assert_eq!(got, [(150, 0), (150, 0), (0, 150)]);
}
