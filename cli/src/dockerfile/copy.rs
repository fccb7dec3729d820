//! `COPY` and `ADD`.
//!
//! Globs and `.dockerignore` are settled here. The archive of a step holds one file, or one folder with all that goes
//! into the destination, and the step names that as its source.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Seek},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, bail, ensure};
use parse_dockerfile::{Flag, Source};

use super::{
    statements::{Document, Statement},
    words::Expander,
};
use crate::context::{Content, Context, Entry, Upload};

const ROOT: &str = "0:0";
const TAR_BLOCK: usize = 512;

/// The arguments of a step, and its files.
pub(super) type Copy = (Vec<String>, Upload);

/// What one source brings.
enum Part {
    File(Vec<Entry>),
    Folder { name: PathBuf, entries: Vec<Entry> },
    Unpacked(Upload),
}

pub(super) struct Instruction<'a> {
    pub(super) statement: &'a Statement,
    pub(super) flags: &'a [Flag<'a>],
    pub(super) sources: &'a [Source<'a>],
    pub(super) destination: &'a str,
}

impl Instruction<'_> {
    /// One step, and one more for each archive that `ADD` unpacks. None if its globs match nothing.
    pub(super) fn steps(&self, context: &Context, words: Expander<'_>) -> anyhow::Result<Vec<Copy>> {
        let (owner, mode) = self.owner_and_mode(words)?;
        let mut destination = words.value(self.destination)?.for_step()?;
        ensure!(!destination.is_empty(), "the destination is empty");
        if matches!(destination.rsplit('/').next(), Some("." | "..")) {
            destination.push('/');
        }
        let folder = format!("{}/", destination.trim_end_matches('/'));
        let step = |source: &Path, destination: &str, upload| {
            (vec![source.to_string_lossy().into_owned(), destination.into(), owner.clone(), mode.clone()], upload)
        };

        let mut parts = self.parts(context, words)?;
        if let [Part::File(entries)] = parts.as_mut_slice()
            && let [Entry { name, .. }] = entries.as_slice()
            && name.to_str().is_some()
        {
            return Ok(vec![step(&name.clone(), &destination, Upload::Entries(std::mem::take(entries)))]);
        }
        let (mut steps, mut parts) = (Vec::new(), parts.into_iter().peekable());
        loop {
            let copied =
                Vec::from_iter(std::iter::from_fn(|| parts.next_if(|part| !matches!(part, Part::Unpacked(_)))));
            steps.extend(merge(copied).map(|(name, upload)| step(&name, &folder, upload)));
            let Some(Part::Unpacked(upload)) = parts.next() else { return Ok(steps) };
            steps.push(step(Path::new("."), &folder, upload));
        }
    }

    fn owner_and_mode(&self, words: Expander<'_>) -> anyhow::Result<(String, String)> {
        let (keyword, mut owner, mut mode) = (&self.statement.keyword, ROOT.to_owned(), String::new());
        for flag in self.flags {
            let value = || words.text(flag.value.as_ref().map_or("", |value| &value.value));
            match &*flag.name.value {
                "chown" => owner = Some(value()?).filter(|owner| !owner.is_empty()).context("--chown names nobody")?,
                "chmod" => {
                    let text = value()?;
                    let bits = u32::from_str_radix(&text, 8).ok().filter(|bits| *bits <= 0o7777);
                    mode = format!("{:04o}", bits.with_context(|| format!("--chmod={text} is not an octal mode"))?);
                }
                // It changes only how Docker caches the step.
                "link" => {}
                "from" => bail!("{keyword} --from is not supported; build it with Docker, and use `hotbed pull`"),
                other => bail!("{keyword} --{other} is not supported"),
            }
        }
        Ok((owner, mode))
    }

    fn parts(&self, context: &Context, words: Expander<'_>) -> anyhow::Result<Vec<Part>> {
        let (is_add, mut documents) = (self.statement.keyword == "ADD", self.statement.documents.iter());
        let mut parts = Vec::new();
        for source in self.sources {
            let Source::Path(source) = source else {
                let document = documents.next().context("a here-document has no name")?;
                parts.push(Part::File(vec![written(document, words)?]));
                continue;
            };
            let source = words.text(&source.value)?;
            if source.contains("://") || source.starts_with("git@") {
                bail!("{} of a URL is not supported; fetch it with RUN", self.statement.keyword);
            }
            ensure!(!source.is_empty(), "a source is empty");
            for found in context.find(&source)? {
                let (entries, path) = (context.entries(&found, Path::new(""))?, context.path_of(&found));
                parts.push(if found.is_folder {
                    Part::Folder { name: found.name.unwrap_or_else(|| "context".into()), entries }
                } else if is_add && is_tar(&path).with_context(|| format!("cannot unpack {source}"))? {
                    Part::Unpacked(Upload::Archive { size: path.metadata()?.len(), path })
                } else {
                    Part::File(entries)
                });
            }
        }
        Ok(parts)
    }
}

fn written(document: &Document, words: Expander<'_>) -> anyhow::Result<Entry> {
    let Document { name, expands, body } = document;
    ensure!(!name.contains('/') && !matches!(&**name, "." | ".."), "{name:?} cannot be the name of a file");
    let text = if *expands { Expander { quotes: false, ..words }.text(body)? } else { body.clone() };
    Ok(Entry { name: name.into(), mode: 0o644, modified: SystemTime::now(), content: Content::Text(text) })
}

/// One folder with all of them, where a later one replaces an earlier. Its name is what the build's log shows.
fn merge(parts: Vec<Part>) -> Option<(PathBuf, Upload)> {
    let first = match parts.first()? {
        Part::Folder { name, .. } => name,
        Part::File(entries) => &entries.first()?.name,
        Part::Unpacked(_) => return None,
    };
    let first: String = first.to_string_lossy().chars().filter(|c| !r"*?[]{}\".contains(*c)).take(40).collect();
    let first = if first.trim_matches('.').is_empty() { "files" } else { &first };
    let top =
        PathBuf::from(if parts.len() == 1 { first.into() } else { format!("{first} and {} more", parts.len() - 1) });

    let folder = Entry { name: top.clone(), mode: 0o755, modified: SystemTime::now(), content: Content::Folder };
    let mut merged = BTreeMap::from([(top.clone(), folder)]);
    for part in parts {
        let (Part::File(entries) | Part::Folder { entries, .. }) = part else { continue };
        for entry in entries {
            let (name, is_folder) = (top.join(&entry.name), entry.content == Content::Folder);
            let old = merged.insert(name.clone(), Entry { name: name.clone(), ..entry });
            if !is_folder && old.is_some_and(|old| old.content == Content::Folder) {
                merged.retain(|other, _| *other == name || !other.starts_with(&name));
            }
        }
    }
    Some((top, Upload::Entries(merged.into_values().collect())))
}

/// Docker goes by the content. Where that cannot be read here, the name has to tell.
fn is_tar(path: &Path) -> anyhow::Result<bool> {
    let (mut file, mut magic) = (File::open(path)?, Vec::new());
    (&file).take(6).read_to_end(&mut magic)?;
    file.rewind()?;
    let mut reader: Box<dyn Read> = match magic.as_slice() {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::new(file)?),
        [b'B', b'Z', b'h', ..] | b"\xfd7zXZ\0" => {
            let name = path.to_string_lossy();
            let is_tar = [".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz"].iter().any(|end| name.ends_with(end));
            ensure!(!is_tar, "ADD of an xz or bzip2 archive is not supported; COPY it, and RUN tar");
            return Ok(false);
        }
        _ => Box::new(file),
    };
    let mut block = [0; TAR_BLOCK];
    Ok(reader.read_exact(&mut block).is_ok() && block[257..].starts_with(b"ustar"))
}
