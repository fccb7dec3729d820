//! Real processes in the host's real cgroups.

use std::{fs, path::PathBuf};

use tempfile::TempDir;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::*;
use crate::process::{Process, Program, Recorded};

const SMALL: Resources = Resources { vcpus: 1, memory_mib: 0, disk_mib: 0 };

fn data_dir() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("run")).unwrap();
    dir
}

fn open(data_dir: &TempDir) -> Confinement {
    let limits = LimitSettings { vmm_memory_mib: 32, ..LimitSettings::default() };
    Confinement::open(&limits, &Settings::default(), data_dir.path()).unwrap()
}

struct Nothing;

impl crate::process::Holdings for Nothing {
    fn unblocker(&self) -> Box<dyn Fn() + Send + Sync> {
        Box::new(|| ())
    }
}

fn start(script: &str, group: &Group, dir: &TempDir) -> Process {
    let mut program = Program::new("/bin/bash".as_ref());
    program.args(["-c", script]);
    let entrances = group.entrances().unwrap();
    Process::spawn(&program, &entrances, dir.path(), CancellationToken::new(), Nothing, TaskTracker::new().token())
        .unwrap()
}

fn folders(confinement: &Confinement, id: &str) -> Vec<PathBuf> {
    confinement.home.for_old(id).into_iter().map(|group| group.path).collect()
}

#[tokio::test]
async fn a_process_is_killed_over_its_memory_limit_and_not_while_it_has_an_allowance() {
    let dir = data_dir();
    let confinement = open(&dir);
    let hog = "exec /bin/dd if=/dev/zero of=/dev/null bs=100M count=1";
    let (first, second) = (confinement.enclose("a", SMALL, 0).unwrap(), confinement.enclose("b", SMALL, 0).unwrap());
    let allowances = [&first, &second].map(|it| it.group.allow(100 << 20).unwrap());
    let [_kept, given_back] = allowances;
    std::thread::spawn(move || drop(given_back)).join().unwrap();

    assert!(start(hog, &first.group, &dir).exited().await.clean);
    assert!(start(hog, &second.group, &dir).exited().await.status.contains("SIGKILL"));
    let groups = [first.group.clone(), second.group.clone()];
    drop((first, second));
    assert_eq!(groups.map(|group| group.ran_out_of_memory()), [false, true]);
    assert!(folders(&confinement, "a").is_empty());
    confinement.close();
}

#[tokio::test]
async fn a_process_cannot_start_more_than_its_threads() {
    let dir = data_dir();
    let confinement = open(&dir);
    let enclosure = confinement.enclose("a", SMALL, 256).unwrap();
    // Unlike bash, dash gives up when it cannot fork.
    let script =
        |count| format!("exec /bin/dash -c 'i=0; while [ $i -lt {count} ]; do /bin/sleep 60 & i=$((i+1)); done'");
    assert!(start(&script(50), &enclosure.group, &dir).exited().await.clean);
    let greedy = start(&script(150), &enclosure.group, &dir);
    assert!(!greedy.exited().await.clean && greedy.console().contains("fork"), "{}", greedy.console());
    drop(enclosure);
    confinement.close();
}

#[tokio::test]
async fn the_next_start_ends_what_is_left_in_unwanted_groups_and_leaves_other_nodes_alone() {
    let (dir, other_dir) = (data_dir(), data_dir());
    let (killed, other) = (open(&dir), open(&other_dir));
    let run = |confinement: &Confinement, id, dir| {
        let enclosure = confinement.enclose(id, SMALL, 0).unwrap();
        let process = start("exec -a renamed /bin/sleep 300", &enclosure.group, dir);
        std::mem::forget(enclosure);
        process
    };
    let (stray, wanted) = (run(&killed, "stray", &dir), run(&killed, "wanted", &dir));
    let others = run(&other, "stray", &other_dir);
    // As if the data directory had been copied from the other node's.
    fs::copy(other_dir.path().join("run/cgroups.json"), dir.path().join("run/cgroups.json")).unwrap();

    let next = open(&dir);
    next.sweep(|id| id == "wanted");
    assert!(stray.exited().await.status.contains("SIGKILL") && folders(&next, "stray").is_empty());
    assert!(wanted.is_alive() && others.is_alive() && !folders(&next, "wanted").is_empty());
    assert!(Recorded::find(dir.path()).is_some(), "a process that rewrites its arguments is still found");

    for confinement in [next, other] {
        confinement.sweep(|_| false);
        confinement.close();
        assert!(confinement.home.groups().iter().all(|group| !group.path.exists()));
    }
}
