//! Libraries and their repository.

use super::*;

/// Settings for nodes that share the repository in `folder`.
fn shared(folder: &tempfile::TempDir) -> RepositorySettings {
    RepositorySettings { path: Some(folder.path().join("shared")), attempts: 1, ..Default::default() }
}

fn objects(settings: &RepositorySettings, folder: &str) -> usize {
    fs::read_dir(settings.path.as_ref().unwrap().join(folder)).unwrap().count()
}

/// Keeps house until `condition` holds.
async fn until(library: &Arc<Library>, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let registries = Registries::new(&Default::default()).unwrap();
    let keep_house = tokio::time::timeout(Duration::from_secs(120), library.keep_house(&registries));
    tokio::select! { () = wait => {} _ = keep_house => panic!("it never came to that") }
}

#[tokio::test]
async fn another_node_finds_a_snapshot_and_keeps_its_layers_from_collection_while_it_uses_them() {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let settings = shared(&dirs[0]);
    let [first, second] = dirs.each_ref().map(|dir| Arc::new(open_with(dir, &settings, &Default::default()).unwrap()));
    let key = keep(&first, &[layer(&first, 1), layer(&first, 2)]).await;
    let other = keep(&first, &[layer(&first, 3)]).await;
    let vm = second.find(&key).await.unwrap().unwrap().disk_image();

    for key in [&key, &other] {
        first.discard(key.clone()).await.unwrap();
        assert!(first.find(key).await.unwrap().is_none());
    }
    until(&first, || objects(&settings, "layers") == 4).await;
    assert_eq!(read(&second, &key, 4), [2, 1, 2, 0]);
    second.discard(key).await.unwrap();
    drop(vm);
    until(&second, || objects(&settings, "layers") == 0).await;
}

#[tokio::test]
async fn idle_snapshots_leave_the_node_oldest_first_and_come_back() {
    let (dir, cache) = (tempfile::tempdir().unwrap(), CacheSettings { max_snapshots: 1, ..Default::default() });
    let (library, mut keys) = (Arc::new(open_with(&dir, &Default::default(), &cache).unwrap()), Vec::new());
    for number in 1..=3 {
        keys.push(keep(&library, &[layer(&library, number)]).await);
    }
    let _in_use = library.get(&keys[0]);
    until(&library, || library.layers.dir.ids().unwrap().len() == 2).await;
    assert_eq!(Vec::from_iter(keys.iter().map(|key| library.get(key).is_some())), [true, false, true]);
    let _back = library.find(&keys[1]).await.unwrap();
    assert_eq!(read(&library, &keys[1], 3), [2, 0, 2]);
}

#[tokio::test]
async fn what_is_kept_or_deleted_while_the_repository_is_away_is_made_up_for_after_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let (settings, cache) = (shared(&dir), CacheSettings { max_snapshots: 0, ..Default::default() });
    let (folder, away) = (settings.path.clone().unwrap(), dir.path().join("away"));
    let library = Arc::new(open_with(&dir, &settings, &cache).unwrap());
    let (old, new) = (keep(&library, &[layer(&library, 1)]).await, Key::Snapshot(SnapshotId::random()));
    fs::rename(&folder, &away).unwrap();
    let stored = library.get(&old).unwrap();
    let stored = library.keep(new.clone(), stored.image().await.unwrap(), stored.purpose.clone());
    assert!(matches!(stored.reach(Durability::Committed).await, Err(Error::Uncommitted(_))));
    library.discard(old.clone()).await.unwrap();
    stored.stop_writing();
    assert!(library.find(&Key::Snapshot(SnapshotId::random())).await.is_err());

    fs::rename(&away, &folder).unwrap();
    let library = Arc::new(open_with(&dir, &settings, &cache).unwrap());
    assert!(library.find(&old).await.unwrap().is_none());
    let exists = |key: &Key| folder.join("snapshots").join(key.place().1.as_str()).exists();
    until(&library, || exists(&new) && !exists(&old) && library.get(&new).is_none()).await;
    let _back = library.find(&new).await.unwrap();
    assert_eq!(read(&library, &new, 2), [1, 1]);
}

#[tokio::test]
async fn a_node_refuses_another_repository_unless_that_is_a_copy() {
    let dir = tempfile::tempdir().unwrap();
    let (library, moved) = (open(&dir), shared(&dir));
    fs::write(dir.path().join("repository-location"), RepositorySettings::default().location()).unwrap();
    keep(&library, &[layer(&library, 1)]).await;
    let refusal = open_with(&dir, &moved, &Default::default()).err().unwrap().to_string();
    assert!(refusal.contains("copy all of the one to the other"), "{refusal}");
    fs::rename(dir.path().join("repository"), dir.path().join("shared")).unwrap();
    assert!(open_with(&dir, &moved, &Default::default()).is_ok());
}

#[tokio::test]
async fn a_snapshot_from_before_there_was_a_repository_is_uploaded() {
    let dir = tempfile::tempdir().unwrap();
    let library = open(&dir);
    let key = keep(&library, &[layer(&library, 1)]).await;
    let (folder, id) = library.place(&key);
    let packs = format!("layers/{}.packs", library.get(&key).unwrap().layer_ids()[0]);
    let newer = ["repository", "cluster-id", "deleted", &packs].map(|name| dir.path().join(name));
    newer.iter().chain([&folder.file(&id, "committed")]).for_each(|path| hotbed_images::files::remove(path).unwrap());

    let library = open(&dir);
    library.get(&key).unwrap().reach(Durability::Committed).await.unwrap();
    let (repository, (shelf, id)) = (Repository::open(&Default::default(), dir.path()).unwrap(), key.place());
    assert!(repository.entry(shelf, &id).unwrap().is_some() && dir.path().join(packs).exists());
}
