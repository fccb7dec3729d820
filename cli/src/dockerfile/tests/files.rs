//! `COPY` and `ADD`.

use std::io::{Read, Write};

use super::*;

/// Each step as its arguments, then each file of its archive with its content.
fn copies(lines: &str) -> anyhow::Result<Vec<String>> {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &[u8]| fs::write(folder.path().join(name), content).unwrap();
    fs::create_dir_all(folder.path().join("src/sub")).unwrap();
    for name in ["a.txt", "b c.txt", "sub", "src/a.txt", "src/sub/d"] {
        write(name, name.as_bytes());
    }
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(2);
    tar.append_data(&mut header, "packed", &b"in"[..]).unwrap();
    let tar = tar.into_inner().unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&tar).unwrap();
    write("plain", &tar);
    write("x.tgz", &gzip.finish().unwrap());
    write("x.tar.zst", &zstd::encode_all(tar.as_slice(), 1).unwrap());
    write("x.tar.xz", b"\xfd7zXZ\0");

    let context = Context::open(folder.path(), Ignore::default())?;
    let describe = |Step { step, files, .. }| {
        let (files, mut bytes, mut text) = (files?, Vec::new(), step.args.join("|"));
        if let Upload::Archive { path, .. } = &files {
            return Some(format!("{text} is {}", path.file_name()?.display()));
        }
        files.write(&mut bytes).unwrap();
        for mut entry in tar::Archive::new(bytes.as_slice()).entries().unwrap().map(Result::unwrap) {
            if entry.header().entry_type().is_file() {
                text += &format!(" {}=", entry.path().unwrap().display());
                entry.read_to_string(&mut text).unwrap();
            }
        }
        Some(text)
    };
    Ok(read(&format!("FROM a\n{lines}"), &context, &BTreeMap::new(), Goal::Template)?
        .steps
        .into_iter()
        .filter_map(describe)
        .collect())
}

#[test]
fn a_copy_is_one_file_or_one_folder_that_root_owns() {
    for (lines, expected) in [
        ("COPY src/a.txt /x", "a.txt|/x|0:0| a.txt=src/a.txt"),
        ("COPY --link a* none* .", "a.txt|./|0:0| a.txt=a.txt"),
        (r#"COPY ["b c.txt", "/x y/"]"#, "b c.txt|/x y/|0:0| b c.txt=b c.txt"),
        ("ARG U=me M=750\nCOPY --chown=$U:0 --chmod=$M sub $HOME", "sub|${HOME}|me:0|0750 sub=sub"),
        ("ENV D=src\nCOPY $D /x", "src|/x/|0:0| src/a.txt=src/a.txt src/sub/d=src/sub/d"),
    ] {
        assert_eq!(copies(lines).unwrap(), [expected], "{lines}");
    }
    assert!(copies("COPY none* /x").unwrap().is_empty());
}

#[test]
fn of_several_sources_the_later_replaces_the_earlier() {
    let expected = "a.txt and 2 more|/x/|0:0| a.txt and 2 more/a.txt=src/a.txt a.txt and 2 more/sub=sub";
    assert_eq!(copies("COPY a.txt src sub /x").unwrap(), [expected]);
}

#[test]
fn a_here_document_is_a_file_with_its_name() {
    let lines = "ARG V=1\nCOPY <<one <<-'two' /x/\n'$V' \\$V\none\n\t# $V\n\ttwo";
    let expected = "one and 1 more|/x/|0:0| one and 1 more/one='1' $V\n one and 1 more/two=# $V\n";
    assert_eq!(copies(lines).unwrap(), [expected]);
}

#[test]
fn add_unpacks_a_tar_whatever_its_name() {
    let expected =
        [".|/x/|0:0| is plain", "sub|/x/|0:0| sub/sub=sub", ".|/x/|0:0| is x.tgz", ".|/x/|0:0| is x.tar.zst"];
    assert_eq!(copies("ADD plain sub x.tgz x.tar.zst /x").unwrap(), expected);
    assert!(copies("COPY plain /x").unwrap()[0].starts_with("plain|/x|"));
    assert!(format!("{:#}", copies("ADD x.tar.xz /x").unwrap_err()).contains("xz or bzip2 archive is not supported"));
}
