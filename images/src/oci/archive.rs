//! Finding the one image in an OCI layout, or in what `docker save` wrote.

use std::sync::Arc;

use futures_util::FutureExt;
use serde::Deserialize;

use super::{
    Error, Image, Part,
    files::Files,
    manifest::{Document, UNSTATED, candidates, digest_of, is_mismatch, parse},
    quote,
    source::Source,
};

/// How many entries of the top list are looked into.
const MAX_IMAGES: usize = 32;
const NAME_KEYS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// An entry of the top list: its name if it has one, and what it leads to.
type Entry = (Option<String>, Result<Image, Error>);

pub(super) fn read(subject: String, open: impl FnOnce() -> Result<Files, Error>) -> Result<Image, Error> {
    let image = open().and_then(|files| {
        let files = Arc::new(files);
        let source = Source::Files { files: files.clone(), subject: subject.clone() };
        let entries = if files.find("index.json")?.is_some() {
            layout(&source, &files.document(&named("index.json"))?)?
        } else if files.find("manifest.json")?.is_some() {
            saved(&source, &files)?
        } else {
            let problem = "it is neither an OCI layout nor from `docker save`: it has no index.json or manifest.json";
            return Err(Error::Refused(problem.into()));
        };
        let image = only(entries)?;
        image.parts.iter().try_for_each(|part| files.open(part).map(drop))?;
        Ok(image)
    });
    image.map_err(|error| error.about(subject))
}

fn named(path: &str) -> Part {
    Part { name: path.into(), ..Part::default() }
}

fn few_enough(count: usize) -> Result<(), Error> {
    if count > MAX_IMAGES {
        return Err(Error::Refused(format!("it lists {count} images; save one by itself")));
    }
    Ok(())
}

fn layout(source: &Source, index: &[u8]) -> Result<Vec<Entry>, Error> {
    let Document::Index(entries) = Document::parse(index)? else {
        return Err(Error::Refused("its index.json is not an index".into()));
    };
    let mut entries = candidates(&entries)?;
    // Variants of one image are not rivals, but an entry that names no platform may be.
    let best = entries.iter().map(|(rank, _)| *rank).find(|&rank| rank != UNSTATED);
    entries.retain(|&(rank, _)| rank == UNSTATED || Some(rank) == best);
    few_enough(entries.len())?;
    let entry = |(_, part): (u8, Part)| {
        let image = async { source.resolve(part.name.clone(), &source.manifest(&part).await?).await };
        let image = image.now_or_never().unwrap_or_else(|| Err(Error::Unavailable("a file was not ready".into())));
        (NAME_KEYS.iter().find_map(|&key| part.annotations.get(key)).cloned(), image)
    };
    Ok(entries.into_iter().map(entry).collect())
}

/// The form before Docker 25, where layers have paths and no digests.
fn saved(source: &Source, files: &Files) -> Result<Vec<Entry>, Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        repo_tags: Option<Vec<String>>,
        layers: Option<Vec<String>>,
    }

    let image = |saved: &Saved| {
        let config = files.document(&named(&saved.config))?;
        let sized = |part: Part| Ok(Part { size: files.open(&part)?.len(), ..part });
        let parts = saved.layers.iter().flatten().map(|path| sized(named(path))).collect::<Result<_, Error>>()?;
        source.image(digest_of(&config), &config, parts)
    };
    let list: Vec<Saved> = parse("manifest.json", &files.document(&named("manifest.json"))?)?;
    few_enough(list.len())?;
    Ok(list.iter().map(|saved| (saved.repo_tags.iter().flatten().next().cloned(), image(saved))).collect())
}

/// The one image for linux/amd64, under however many names.
fn only(entries: Vec<Entry>) -> Result<Image, Error> {
    let (mut images, mut names, mut first_error) = (Vec::<Image>::new(), Vec::new(), None);
    for (name, image) in entries {
        match image {
            Ok(image) if images.iter().any(|other| other.digest == image.digest) => {}
            Ok(image) => {
                names.push(name.unwrap_or_else(|| image.digest.clone()));
                images.push(image);
            }
            Err(error) if is_mismatch(&error) => drop(first_error.get_or_insert(error)),
            Err(error) => return Err(error),
        }
    }
    if images.len() > 1 {
        let (count, names) = (images.len(), quote(&names.join(", ")));
        return Err(Error::Refused(format!("it holds {count} images for linux/amd64 ({names}); save one by itself")));
    }
    images.pop().ok_or_else(|| first_error.unwrap_or_else(|| Error::Refused("it lists no image".into())))
}
