//! Layouts, the archives of `docker save`, and compression.

use std::{fs, io::Write};

use tar::EntryType;

use super::*;
use crate::oci::{decompress, manifest::digest_of};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn file(bytes: &[u8]) -> fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn tar(files: &[(String, Vec<u8>)], links: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    for &(path, kind, target) in links {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_entry_type(kind);
        builder.append_link(&mut header, path, target).unwrap();
    }
    builder.into_inner().unwrap()
}

fn read(archive: &[u8]) -> Result<Image, Error> {
    Image::from_archive(file(archive), &std::env::temp_dir())
}

fn layout(content: &Content, entries: &[Value]) -> Vec<(String, Vec<u8>)> {
    let blobs = content.0.iter().map(|(name, bytes)| (format!("blobs/{}", name.replace(':', "/")), bytes.clone()));
    blobs.chain([("index.json".into(), json!({ "manifests": entries }).to_string().into())]).collect()
}

/// An archive in the old form whose layers are all `layer` when they are unpacked.
fn saved(layers: &[&str], stored: &[u8], links: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let config = json!({ "rootfs": { "diff_ids": vec![digest_of(b"layer"); layers.len()] } });
    let manifest = json!([{ "Config": "./c.json", "RepoTags": null, "Layers": layers }]);
    let files =
        [("c.json", config), ("manifest.json", manifest)].map(|(it, text)| (it.into(), text.to_string().into()));
    tar(&[&files[..], &[("a/layer.tar".into(), stored.into())]].concat(), links)
}

#[tokio::test]
async fn a_layout_reads_alike_as_a_folder_and_as_any_archive() {
    let mut content = Content::default();
    let layer = content.layer("layer");
    let entries = [content.image("arm", "arm64", &[]), content.image("ours", "amd64", &[layer])];
    let (files, folder) = (layout(&content, &[&entries[..], &entries[1..]].concat()), tempfile::tempdir().unwrap());
    fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
    files.iter().for_each(|(path, bytes)| fs::write(folder.path().join(path), bytes).unwrap());
    let plain = tar(&files, &[]);
    for image in
        [Image::from_path(folder.path(), folder.path()), read(&plain), read(&gzip(&plain)), read(&zstd(&plain))]
    {
        let image = image.unwrap();
        assert_eq!(image.digest, entries[1]["digest"]);
        assert_eq!(unpacked(&image, 0).await.unwrap(), b"layer");
    }
}

#[tokio::test]
async fn a_layout_with_two_images_or_with_damage_is_refused() {
    let mut content = Content::default();
    let layer = content.layer("layer");
    let entries = ["one", "two"].map(|name| {
        let mut entry = content.image(name, "amd64", std::slice::from_ref(&layer));
        entry["annotations"] = json!({ "io.containerd.image.name": name });
        entry
    });
    let open = |content: &Content, entries| read(&tar(&layout(content, entries), &[]));
    assert_says(open(&content, &entries), "it holds 2 images for linux/amd64 (one, two)");
    // The other image does not stand in for a damaged one.
    content.0.get_mut(entries[1]["digest"].as_str().unwrap()).unwrap()[0] ^= 1;
    assert_says(open(&content, &entries), "is damaged");
    content.0.get_mut(layer["digest"].as_str().unwrap()).unwrap()[0] ^= 1;
    assert_says(unpacked(&open(&content, &entries[..1]).unwrap(), 0).await, "is damaged");
    content.0.remove(layer["digest"].as_str().unwrap());
    assert_says(open(&content, &entries[..1]), "it lacks blobs/sha256/");
}

#[tokio::test]
async fn links_in_an_archive_are_followed_within_it_alone() {
    let links = [
        ("b/layer.tar", EntryType::Symlink, "../a/layer.tar"),
        ("c", EntryType::Link, "b/layer.tar"),
        ("out", EntryType::Symlink, "/etc/passwd"),
        ("loop", EntryType::Symlink, "loop"),
    ];
    let image = read(&saved(&["a/layer.tar", "b/layer.tar", "c"], b"layer", &links)).unwrap();
    for layer in 0..3 {
        assert_eq!(unpacked(&image, layer).await.unwrap(), b"layer");
    }
    assert_says(read(&saved(&["out"], b"", &links)), "it lacks out");
    assert_says(read(&saved(&["../../../etc/passwd"], b"", &links)), "it lacks ../../../etc/passwd");
    assert_says(read(&saved(&["loop"], b"", &links)), "a loop of links");
}

#[test]
fn what_is_no_archive_of_an_image_is_refused() {
    assert_says(read(b""), "neither an OCI layout nor from `docker save`");
    assert_says(read(&[b'x'; 2000]), "it is no valid tar");
    assert_says(read(&tar(&[("a".into(), vec![1; 9000])], &[])[..5000]), "it is cut short in a");
    assert_says(read(b"\xfd7zXZ\0rest"), "compressed with xz");
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 32);
    header.set_cksum();
    let endless_name = file(header.as_bytes());
    endless_name.set_len(1 << 33).unwrap();
    assert_says(Image::from_archive(endless_name, &std::env::temp_dir()), "its headers take over 16 MiB");
    let bomb = super::super::files::Slice::whole(file(&zstd(&vec![0; 3 << 20]))).unwrap();
    assert_says(super::super::blob::expand(bomb, 2 << 20, &mut |_| Ok(())), "more than the 2 MiB");
}

#[tokio::test]
async fn a_layer_may_be_in_several_members_or_frames_and_must_have_its_diff_id() {
    let unpack = async |stored: &[u8]| unpacked(&read(&saved(&["a/layer.tar"], stored, &[])).unwrap(), 0).await;
    let skippable = b"\x50\x2a\x4d\x18\x03\0\0\0toc".to_vec();
    for stored in
        [[gzip(b"la"), gzip(b"yer")].concat(), [skippable.clone(), zstd(b"la"), zstd(b"yer"), skippable].concat()]
    {
        assert_eq!(unpack(&stored).await.unwrap(), b"layer");
        let mut out = Vec::new();
        decompress(file(&stored), &mut out).unwrap();
        assert_eq!(out, b"layer");
        assert_says(unpack(&stored[..stored.len() - 1]).await, "cannot be decompressed");
    }
    assert_says(unpack(&gzip(b"other")).await, "layer 1 of 1: it is damaged: it unpacks to sha256:");
    // An empty frame that asks for a window of 256 MiB.
    assert_says(unpack(b"\x28\xb5\x2f\xfd\0\x90\x01\0\0").await, "too much memory");
}
