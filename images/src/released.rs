//! The bytes of the data directories in `tests/released`, which every later release must read as they were written.

use std::{collections::BTreeMap, fs, path::Path, process::Command, sync::Arc};

use crate::{
    files,
    layer::LayerDir,
    repository::{Repository, RepositorySettings, Shelf},
    snapshot::{Manifest, SnapshotDir, hash},
};

const SPAN: usize = 256 << 10;

fn sums(manifest: &Manifest, layers: &LayerDir) -> Vec<String> {
    let disks = manifest.disks.iter().map(|disk| (&disk.layers, disk.shape.size));
    let sum = |(stack, size): (&Vec<_>, _)| {
        let mut bytes = vec![0xaa; SPAN];
        layers.stack(stack, size).unwrap().read_at(&mut bytes, 0).map(|()| hash(bytes)).unwrap()
    };
    disks.chain([(&manifest.memory, u64::from(manifest.resources.memory_mib) << 20)]).map(sum).collect()
}

fn check(folder: &Path) {
    let (data_dir, empty) = (folder.join("data"), tempfile::tempdir().unwrap());
    let key = fs::read_to_string(data_dir.join("secret-key")).unwrap().trim().to_owned();
    let repository = Repository::open(&RepositorySettings::default(), &data_dir).unwrap().with_key(Some(key.into()));
    let (repository, local, fetched) =
        (Arc::new(repository), LayerDir::new(data_dir.join("layers")), LayerDir::new(empty.path().into()));
    fetched.set_repository(repository.clone());

    let mut found = BTreeMap::new();
    for shelf in Shelf::ALL {
        let dir = SnapshotDir::new(data_dir.join(shelf.name()));
        for id in dir.ids().unwrap() {
            let manifest = dir.manifest(&id).unwrap().unwrap();
            let state = dir.state(&id, &manifest).unwrap();
            assert_eq!(repository.entry(shelf, &id).unwrap(), Some((manifest.clone(), state)));
            assert!(manifest.layers().all(|layer| fetched.summon(layer).unwrap()));
            assert_eq!(sums(&manifest, &fetched), sums(&manifest, &local));
            found.insert(format!("{}/{id}", shelf.name()), sums(&manifest, &local));
        }
    }
    assert_eq!(found, serde_json::from_slice(&fs::read(folder.join("sums.json")).unwrap()).unwrap());
}

#[test]
fn every_entry_of_a_released_data_directory_reads_whole_from_its_layers_and_from_its_repository() {
    // From the crate's folder, where cargo starts a test. A cached build may be that of another clone.
    let mut archives = files::entries(&fs::canonicalize("../tests/released").unwrap()).unwrap();
    archives.retain(|path| path.extension().is_some_and(|extension| extension == "gz"));
    assert!(!archives.is_empty());
    for archive in archives {
        let folder = tempfile::tempdir().unwrap();
        assert!(Command::new("tar").arg("-xf").arg(archive).current_dir(&folder).status().unwrap().success());
        check(folder.path());
    }
}
