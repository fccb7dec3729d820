//! Layers on their way to the repository and back, through the cache.

use std::{
    os::unix::fs::{FileExt, MetadataExt},
    sync::{
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use super::*;
use crate::{
    layer::{BLOCK, Disk, Wait},
    overlaybd::PieceCache,
};

const C: usize = CHUNK as usize;

on_both!(
    a_layer_reads_the_same_on_another_node_which_fetches_only_what_it_reads,
    concurrent_misses_fetch_once_and_hold_no_lock_that_a_capture_needs,
    bad_bytes_are_fetched_again_and_then_an_error_but_never_read,
    readers_of_four_times_the_cache_get_the_right_bytes_within_its_bound,
    only_what_the_repository_has_is_evicted_and_the_coldest_first,
    damage_on_the_node_heals_from_the_repository,
    a_miss_in_a_large_cache_brings_its_neighbourhood_and_no_more,
    what_was_watched_can_be_fetched_ahead_in_few_requests,
    ready_packs_serve_the_next_upload_unless_they_are_damaged,
);

fn count_fetches(rig: &Rig) -> impl Fn() -> usize + use<> {
    let (count, seen) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let own = count.clone();
    rig.watch(move |verb, key| {
        own.fetch_add(usize::from(verb == "get" && key.ends_with(".pack")), SeqCst);
        None
    });
    move || count.load(SeqCst) - seen.swap(count.load(SeqCst), SeqCst)
}

fn on_disk(node: &Node, id: &LayerId) -> u64 {
    node.path.join(format!("{id}.data")).metadata().unwrap().blocks() * 512
}

fn a_layer_reads_the_same_on_another_node_which_fetches_only_what_it_reads(rig: &Rig) {
    // Two packs, with chunks that compress, chunks that do not, zeros that scatter them, and a short one at the end.
    let mut bytes = [noise(1, 20 * C), vec![7; 50 * C + 3 * BLOCK as usize]].concat();
    bytes.chunks_mut(BLOCK as usize).skip(3).step_by(29).for_each(|block| block.fill(0));
    let (id, other) = (rig.node("a", 100).upload(&bytes), rig.node("b", 100));
    let stack = other.open(&id, bytes.len());
    assert!((19 * CHUNK..21 * CHUNK).contains(&other.runner.summary(&id).unwrap().packed_len.unwrap()));
    stack.read_at(&mut [0; 10], 5 * CHUNK).unwrap();
    assert_eq!(other.cache.usage().fetched_bytes, CHUNK);
    // The runner merges what the cache lacks, too.
    let merged = other.runner.merge(std::slice::from_ref(&id)).unwrap();
    assert!(contents(&other.runner.stack(&[merged], stack.size()).unwrap()).unwrap() == bytes);
    let fetches = count_fetches(rig);
    assert!(contents(&stack).unwrap() == bytes);
    assert!(fetches() < 30);

    let third = rig.node("c", 100);
    assert!(third.runner.summon(&id).unwrap() && !third.runner.summon(&LayerId::random()).unwrap());
}

fn concurrent_misses_fetch_once_and_hold_no_lock_that_a_capture_needs(rig: &Rig) {
    let (mut bytes, node) = (noise(2, C), rig.node("b", 100));
    let below = Arc::new(node.open(&rig.node("a", 100).upload(&bytes), C));
    let disk = Disk::open(node.store.clone(), below).unwrap();
    assert!(matches!(disk.read(&mut [0], 0, Wait::No), Err(Error::Miss)));
    assert!(matches!(disk.write(&[0], 0, Wait::No), Err(Error::Miss)));
    let ((asked, requests), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    rig.watch(move |_, _| asked.send(()).ok().and(released.lock().recv().ok()).map(|()| Mishap::Down));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| disk.read_at(&mut [0; 100], 3 * BLOCK).unwrap());
        }
        scope.spawn(|| disk.write_at(b"patch", 10).unwrap());
        requests.recv().unwrap();
        disk.write_at(&[1; BLOCK as usize], BLOCK).unwrap();
        disk.cut().and_then(|()| disk.seal()).unwrap();
        drop(release);
    });
    assert_eq!(requests.try_iter().count(), 0);
    bytes[10..15].copy_from_slice(b"patch");
    bytes[BLOCK as usize..][..BLOCK as usize].fill(1);
    let mut read = vec![0; C];
    disk.read(&mut read, 0, Wait::No).unwrap();
    assert!(read == bytes);
}

fn bad_bytes_are_fetched_again_and_then_an_error_but_never_read(rig: &Rig) {
    let (bytes, node) = (noise(3, C), rig.node("b", 100));
    let id = rig.node("a", 100).upload(&bytes);
    let stack = node.open(&id, C);
    rig.watch(|_, _| Some(Mishap::Flip));
    assert!(contents(&stack).unwrap_err().to_string().contains("does not match its hash"));
    rig.watch(|_, _| Some(Mishap::Down));
    assert!(contents(&stack).is_err() && on_disk(&node, &id) == 0);
    assert!(node.cache.failure(&[id]).unwrap().ends_with("in 3 attempts: it is down"));
    let mishaps = Mutex::new(vec![Mishap::Flip, Mishap::Down]);
    rig.watch(move |_, _| mishaps.lock().pop());
    assert!(contents(&stack).unwrap() == bytes);
}

fn readers_of_four_times_the_cache_get_the_right_bytes_within_its_bound(rig: &Rig) {
    let node = rig.node("a", 16);
    let layers = Vec::from_iter((0..4).map(|seed| noise(seed, 16 * C)).map(|bytes| (node.seal(&bytes), bytes)));
    // They are open from before their upload, as those of a VM that was captured are.
    let stacks = Vec::from_iter(layers.iter().map(|(id, _)| node.store.stack(std::slice::from_ref(id), 16 * CHUNK)));
    thread::scope(|scope| {
        for ((id, bytes), stack) in layers.iter().zip(&stacks) {
            scope.spawn(|| (0..4).for_each(|_| assert!(contents(stack.as_ref().unwrap()).unwrap() == *bytes)));
            node.runner.upload(id, None, &|| false).unwrap();
            node.cache.tidy().unwrap();
        }
    });
    let taken = |node: &Node| layers.iter().map(|(id, _)| on_disk(node, id)).sum::<u64>();
    assert!(taken(&node) <= 16 * CHUNK + 4 * BLOCK, "{}", taken(&node));
    drop((stacks, node));
    let node = rig.node("a", 16);
    for (id, bytes) in &layers {
        assert!(contents(&node.open(id, 16 * C)).unwrap() == *bytes);
        assert!(node.cache.usage().used_bytes <= 16 * CHUNK);
    }
}

fn only_what_the_repository_has_is_evicted_and_the_coldest_first(rig: &Rig) {
    let node = rig.node("a", 10);
    let [local, pinned] = [1, 2].map(|seed| node.seal(&noise(seed, 12 * C)));
    node.runner.set_pinned(&pinned, true).unwrap();
    node.runner.upload(&pinned, None, &|| false).unwrap();
    let [hot, cold] = [3, 4].map(|seed| node.upload(&noise(seed, 4 * C)));
    node.cache.tidy().unwrap();
    contents(&node.open(&hot, 4 * C)).unwrap();
    node.cache.get([1; 32], &mut || Ok(noise(5, 4 * C))).unwrap();
    let whole = [&local, &pinned, &hot, &cold].map(|id| on_disk(&node, id) / CHUNK);
    assert_eq!(whole, [12, 12, 4, 1]);

    // A piece outlasts a restart, and counts.
    let node = rig.node("a", 10);
    assert!(node.cache.get([1; 32], &mut || Err(Error::Cancelled)).unwrap() == noise(5, 4 * C));
    assert_eq!(node.cache.usage().used_bytes, 9 * CHUNK + BLOCK);
    assert_eq!(rig.node("a", 0).cache.usage().used_bytes, 0);
    assert!(rig.node("a", 0).cache.get([1; 32], &mut || Err(Error::Cancelled)).is_err());
}

fn damage_on_the_node_heals_from_the_repository(rig: &Rig) {
    let (bytes, node) = (noise(6, 3 * C), rig.node("a", 100));
    let (id, fetches) = (node.upload(&bytes), count_fetches(rig));
    for (extension, expected) in [("data", 1), ("index", 0), ("packs", 0)] {
        let file = fs::OpenOptions::new().write(true).open(node.path.join(format!("{id}.{extension}"))).unwrap();
        file.write_all_at(b"wrong", 40).unwrap();
        assert!(contents(&rig.node("a", 100).open(&id, 3 * C)).unwrap() == bytes);
        assert_eq!(fetches(), expected, "{extension}");
    }
}

fn a_miss_in_a_large_cache_brings_its_neighbourhood_and_no_more(rig: &Rig) {
    let (id, node) = (rig.node("a", 100).upload(&noise(9, 40 * C)), rig.node("b", 1000));
    let (stack, fetches) = (node.open(&id, 40 * C), count_fetches(rig));
    let has = |chunk: u64| stack.read(&mut [0], chunk * CHUNK, Wait::No).is_ok();
    stack.read_at(&mut [0], 20 * CHUNK).unwrap();
    let arrived = (0..60_000).any(|_| (thread::sleep(std::time::Duration::from_millis(1)), (16..32).all(has)).1);
    assert_eq!((arrived, has(15), has(32), fetches()), (true, false, false, 3));
}

fn what_was_watched_can_be_fetched_ahead_in_few_requests(rig: &Rig) {
    let (first, second) = (rig.node("a", 100), rig.node("b", 100));
    let (id, chunks) = (first.upload(&noise(7, 16 * C)), [2, 3, 4, 9]);
    let read = |stack: &Stack, wait| chunks.map(|chunk| stack.read(&mut [0], chunk * CHUNK, wait).unwrap());
    let stack = first.open(&id, 16 * C);
    stack.read_at(&mut [0], 0).unwrap();
    let watch = first.cache.watch(std::slice::from_ref(&id)).unwrap();
    read(&stack, Wait::Yes);
    let watched = [(id.clone(), watch().into_iter().map(|(_, chunk)| chunk).collect())].into();

    let (stack, fetches) = (second.open(&id, 16 * C), count_fetches(rig));
    second.cache.prefetch(&watched).unwrap();
    read(&stack, Wait::No);
    assert_eq!((fetches(), second.cache.usage().used_bytes), (2, 4 * CHUNK));
    second.cache.complete(&[id]).unwrap();
    assert_eq!(second.cache.usage().fetched_bytes, 16 * CHUNK);
}

fn ready_packs_serve_the_next_upload_unless_they_are_damaged(rig: &Rig) {
    let (bytes, node, ready) = (noise(8, 2 * C), rig.node("a", 100), rig.dir.path().join("ready"));
    let id = node.seal(&bytes);
    for name in ["b", "c"] {
        rig.names(LAYERS).iter().for_each(|name| rig.repository.delete(&format!("{LAYERS}/{name}")).unwrap());
        node.runner.upload(&id, Some(&ready), &|| false).unwrap();
        assert!(contents(&rig.node(name, 100).open(&id, 2 * C)).unwrap() == bytes);
        let mut files = crate::files::entries(&ready.join(LAYERS)).unwrap().into_iter();
        fs::write(files.find(|path| path.extension().unwrap() == "pack").unwrap(), "wrong").unwrap();
    }
}
