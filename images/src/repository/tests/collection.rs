//! Collecting beside nodes that upload and use layers.

use std::{
    collections::BTreeSet,
    slice::from_ref,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::repository::collect::Condemned;

on_both!(
    a_layer_stays_while_an_entry_names_it_or_a_node_holds_it,
    a_hold_at_any_moment_of_a_collection_either_keeps_the_layer_or_knows_that_it_has_gone,
    nothing_is_collected_while_an_entry_is_unreadable,
    the_list_of_a_collector_that_died_is_heeded_only_for_a_while,
);

const DAY: Duration = Duration::from_secs(86_400);

fn collect(rig: &Rig, keep_steps: Duration) -> Result<usize, Error> {
    Collector::new(rig.repository.clone(), &NodeId::random(), keep_steps).collect()
}

fn layers(rig: &Rig) -> BTreeSet<LayerId> {
    rig.names(LAYERS).iter().map(|name| name.split('.').next().unwrap().parse().unwrap()).collect()
}

fn a_layer_stays_while_an_entry_names_it_or_a_node_holds_it(rig: &Rig) {
    let (node, holds, id) = (rig.node("a", 100), rig.holds(), SnapshotId::random());
    let [snapshot, pause, step, held, _unused] = [1, 2, 3, 4, 5].map(|seed| node.upload(&noise(seed, 4096)));
    rig.repository.put(&format!("{LAYERS}/{}.00.pack", LayerId::random()), "of a torn upload").unwrap();
    for (shelf, layer) in Shelf::ALL.into_iter().zip([&snapshot, &pause, &step]) {
        rig.repository.put_entry(shelf, &id, &manifest(from_ref(layer)), b"state").unwrap();
    }
    holds.hold(from_ref(&held)).unwrap();
    let mut collector = Collector::new(rig.repository.clone(), &NodeId::random(), DAY);
    assert_eq!(collector.collect().unwrap(), 2);
    assert_eq!(layers(rig), [snapshot.clone(), pause, step.clone(), held.clone()].into());

    // The sandbox's next pause is on the layer that was only held.
    rig.repository.put_entry(Shelf::Pauses, &id, &manifest(from_ref(&held)), b"state").unwrap();
    assert!(holds.release(&held));
    holds.publish().unwrap();
    collector.collect().unwrap();
    assert_eq!(layers(rig), [snapshot.clone(), step, held.clone()].into());
    collect(rig, Duration::ZERO).unwrap();
    assert_eq!(layers(rig), [snapshot, held].into());
    assert!(rig.names(CONDEMNED).is_empty() && rig.names("steps").is_empty());
}

fn a_hold_at_any_moment_of_a_collection_either_keeps_the_layer_or_knows_that_it_has_gone(rig: &Rig) {
    let (node, mut outcomes) = (rig.node("a", 100), BTreeSet::new());
    for moment in 0.. {
        let (id, holds, seen) = (node.upload(&noise(1, 4096)), Arc::new(rig.holds()), Arc::new(OnceLock::new()));
        let (calls, repository) = (AtomicUsize::new(0), rig.repository.clone());
        let (own_id, own_holds, own_seen) = (id.clone(), holds.clone(), seen.clone());
        rig.watch(move |_, _| {
            if calls.fetch_add(1, SeqCst) == moment {
                let index = || repository.get(&format!("{LAYERS}/{own_id}.index"), None, Ok).unwrap();
                own_seen.set(own_holds.hold(from_ref(&own_id)).ok().map(|()| index().is_some())).unwrap();
            }
            None
        });
        collect(rig, DAY).unwrap();
        rig.watch(|_, _| None);
        let Some(&seen) = seen.get() else { break };
        let kept = rig.names(LAYERS).len();
        assert!(kept == 2 || (kept == 0 && seen != Some(true)), "at {moment}: {seen:?}, {kept}");
        outcomes.insert((seen, kept));
        rig.names(HOLDS).iter().for_each(|name| rig.repository.delete(&format!("{HOLDS}/{name}")).unwrap());
        collect(rig, DAY).unwrap();
    }
    assert!(outcomes.is_superset(&[(Some(true), 2), (None, 2), (None, 0)].into()), "{outcomes:?}");
}

fn nothing_is_collected_while_an_entry_is_unreadable(rig: &Rig) {
    let id = rig.node("a", 100).upload(&noise(1, 4096));
    rig.repository.put("snapshots/torn", "{").unwrap();
    assert!(collect(rig, DAY).unwrap_err().to_string().contains("snapshots/torn"));
    assert_eq!(layers(rig), [id].into());
}

fn the_list_of_a_collector_that_died_is_heeded_only_for_a_while(rig: &Rig) {
    let (id, holds) = (LayerId::random(), rig.holds());
    for (minutes, is_heeded) in [(10, true), (30, false)] {
        let list = Condemned { at: Timestamp::now() - SignedDuration::from_mins(minutes), layers: [id.clone()].into() };
        rig.repository.put_record(&format!("{CONDEMNED}/dead"), &list).unwrap();
        assert_eq!(holds.hold(from_ref(&id)).is_err(), is_heeded);
    }
}
