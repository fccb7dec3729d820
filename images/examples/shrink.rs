//! Makes a stopped node's data directory small enough to keep as a fixture: `shrink DATA_DIR`.
//!
//! Each layer is replaced by one of a few made-up blocks, which is sealed, committed and uploaded as any other. The node's
//! own `base` goes. It prints the hash that the first [`SPAN`] bytes of each entry's stacks must have.

use std::{
    collections::{BTreeMap, HashMap},
    error::Error,
    fs,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use hotbed_images::{
    files,
    layer::{BLOCK, LayerDir},
    repository::{Repository, RepositorySettings, Shelf},
    snapshot::{Purpose, SnapshotDir, hash},
};
use hotbed_protocol::LayerId;

const SPAN: usize = 256 << 10;

/// What the layer with this number has, and where: more than a chunk of text, and a block of zeros.
fn parts(number: usize) -> [(usize, Vec<u8>); 2] {
    let block = BLOCK as usize;
    let text = (0..34).flat_map(|at| format!("{number}:{at} ").repeat(block).into_bytes().into_iter().take(block));
    [(number % 16 * block, text.collect()), ((49 + number % 3) * block, vec![0; block])]
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = std::env::args().nth(1).ok_or("usage: shrink DATA_DIR")?;
    let data_dir = Path::new(&argument);
    let key = fs::read_to_string(data_dir.join("secret-key"))?.trim().to_owned();
    let repository = Arc::new(Repository::open(&RepositorySettings::default(), data_dir)?.with_key(Some(key.into())));
    for folder in ["layers", "repository/layers", "repository/working-sets"] {
        files::entries(&data_dir.join(folder))?.iter().try_for_each(|path| files::remove(path))?;
    }
    let layers = LayerDir::new(data_dir.join("layers"));
    layers.set_repository(repository.clone());

    let (mut made, mut sums) = (HashMap::<LayerId, (usize, LayerId)>::new(), BTreeMap::new());
    for shelf in Shelf::ALL {
        let dir = SnapshotDir::new(data_dir.join(shelf.name()));
        for id in dir.ids()? {
            let old = dir.manifest(&id)?.ok_or("an entry is unfinished")?;
            if matches!(old.purpose, Purpose::Builtin { .. }) {
                dir.remove(&id)?;
                continue;
            }
            let (mut new, mut hashes) = (old.clone(), Vec::new());
            let disks = new.disks.iter_mut().map(|disk| (&mut disk.layers, disk.shape.size));
            for (stack, size) in disks.chain([(&mut new.memory, u64::from(old.resources.memory_mib) << 20)]) {
                let mut model = vec![0; SPAN];
                for layer in stack {
                    if !made.contains_key(layer) {
                        made.insert(
                            layer.clone(),
                            (made.len(), make(&layers, made.len(), size, old.is_secret(layer))?),
                        );
                    }
                    let number;
                    (number, *layer) = made[layer].clone();
                    parts(number).iter().for_each(|(at, bytes)| model[*at..][..bytes.len()].copy_from_slice(bytes));
                }
                hashes.push(hash(model));
            }
            files::remove(&dir.file(&id, "working-set"))?;
            dir.rewrite(&id, &new)?;
            repository.put_entry(shelf, &id, &new, &dir.state(&id, &new)?)?;
            sums.insert(format!("{}/{id}", shelf.name()), hashes);
        }
    }
    println!("{}", serde_json::to_string_pretty(&sums)?);
    Ok(())
}

fn make(layers: &LayerDir, number: usize, size: u64, is_secret: bool) -> Result<LayerId, Box<dyn Error>> {
    let file = layers.scratch_file()?;
    file.as_file().set_len(size)?;
    parts(number).iter().try_for_each(|(at, bytes)| file.as_file().write_all_at(bytes, *at as u64))?;
    let id = layers.import(file.as_file())?;
    layers.commit(&id)?;
    if is_secret { layers.upload_encrypted(&id, &|| false) } else { layers.upload(&id, None, &|| false) }?;
    Ok(id)
}
