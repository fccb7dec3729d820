//! Archives as other programs write them, and damaged ones.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    process::Command,
};

use super::*;

#[test]
fn long_names_raw_names_and_sparse_files_come_out_of_each_of_gnu_tars_formats() {
    let source = tempfile::tempdir().unwrap();
    let name = OsStr::from_bytes(&[&b"\xff\n"[..], &[b'n'; 200]].concat()).to_owned();
    let sparse = fs::File::create(source.path().join(&name)).unwrap();
    for part in 1..=60 {
        sparse.write_all_at(&[part; 700], u64::from(part) << 16).unwrap();
    }
    sparse.set_len(8 << 20).unwrap();
    std::os::unix::fs::symlink(&name, source.path().join("link")).unwrap();
    let expected = fs::read(source.path().join("link")).unwrap();

    for format in ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        let mut packing = Command::new("tar");
        packing.args(["--create", "--sparse", "--format=pax", format, "."]).current_dir(&source);
        let (image, archive) = (Image::new(), packing.output().unwrap().stdout);
        assert!(archive.len() < 1 << 20, "{format}");
        image.order(&Order::Unpack, &archive).unwrap();
        assert!(fs::read(image.root.join("link")).unwrap() == expected, "{format}");
        assert!(fs::metadata(image.root.join(&name)).unwrap().blocks() < 2048, "{format}");
    }
}

#[test]
fn an_archive_needs_no_end_but_each_entry_must_be_whole() {
    let archive = tar(&[file("a", "12345")]);
    let data_end = 3 * 512 + 5;
    for len in [0, data_end, 4 * 512, archive.len()] {
        let image = Image::new();
        image.order(&Order::Unpack, &archive[..len]).unwrap();
        assert_eq!(image.list(""), if len == 0 { "" } else { "a" });
    }
    for len in [100, 515, 1024, 1100, data_end - 1] {
        let failure = Image::new().order(&Order::Unpack, &archive[..len]).unwrap_err();
        assert!(failure.contains("ends in the middle"), "{len}: {failure}");
    }
}

#[test]
fn a_damaged_archive_is_refused_with_its_fault() {
    let sparse = |map| file("a", "1234").record("GNU.sparse.size", "10").record("GNU.sparse.map", map);
    for (archive, reason) in [
        (vec![b'x'; 2048], "not a tar"),
        (tar(&[file("a", "").record("uid", "4294967295")]), "malformed owner"),
        (tar(&[file("a", "").record("mtime", "soon")]), "malformed time"),
        (tar(&[file("a", "").record("size", u64::MAX.to_string())]), "ends in the middle"),
        (tar(&[file("a", "").record("comment", vec![b'x'; 2 << 20])]), "over 1048576 bytes"),
        (tar(&[member(EntryType::new(b'M'), "a")]), "unknown type 'M'"),
        (tar(&[sparse("8,4")]), "malformed sparse"),
        (tar(&[sparse("0,2,1,2")]), "malformed sparse"),
        (tar(&[sparse("0,2")]), "malformed sparse"),
        (tar(&[file("a", "9999999\n").record("GNU.sparse.realsize", "1")]), "parts"),
    ] {
        let failure = Image::new().order(&Order::Unpack, &archive).unwrap_err();
        assert!(failure.contains(reason), "{failure}");
    }
}
