use std::{
    fs::{File, Permissions},
    os::unix::{fs::symlink, net::UnixListener},
};

use tempfile::TempDir;

use super::*;

/// Each file holds its own name.
fn folder(files: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
    folder
}

fn upload(folder: &Path, ignore: &str, source: &str) -> anyhow::Result<Upload> {
    let context = Context::open(folder, Ignore::parse(ignore)?)?;
    let mut entries = Vec::new();
    for found in context.find(source)? {
        entries.extend(context.entries(&found, Path::new(""))?);
    }
    Ok(Upload::Entries(entries))
}

/// The names in the archive, with spaces between.
fn sent(folder: &Path, ignore: &str, source: &str) -> String {
    let mut bytes = Vec::new();
    let summary = upload(folder, ignore, source).unwrap().write(&mut bytes).unwrap();
    assert_eq!(summary.length, bytes.len() as u64);
    let mut archive = tar::Archive::new(bytes.as_slice());
    let names = archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
    names.collect::<Vec<_>>().join(" ")
}

fn refusal(folder: &Path, ignore: &str, source: &str) -> String {
    format!("{:#}", upload(folder, ignore, source).unwrap_err())
}

#[test]
fn a_source_is_a_file_a_folder_or_a_glob() {
    let folder = folder(&["a.txt", ".b.txt", "[id].tsx", "{x}.js", "src/c.txt", "src/deep/d.txt"]);
    for (source, expected) in [
        ("a.txt", "a.txt"),
        ("/src/../a.txt", "a.txt"),
        ("./src/", "c.txt deep deep/d.txt"),
        ("*.txt", ".b.txt a.txt"),
        ("*/?.txt", "c.txt"),
        ("s*/*", "c.txt d.txt"),
        ("[^b-z].txt", "a.txt"),
        ("[[]id].tsx", "[id].tsx"),
        ("[id].tsx", "[id].tsx"),
        ("{x}.*", "{x}.js"),
        ("*.lock", ""),
    ] {
        assert_eq!(sent(folder.path(), "", source), expected, "{source}");
    }
    assert!(refusal(folder.path(), "", "b.txt").starts_with(r#"there is no "b.txt" in the context"#));
}

#[test]
fn the_last_rule_that_matches_a_path_or_its_folder_decides() {
    let folder = folder(&["a.log", "keep.md", "lib/b.log", "lib/x/keep.md", "x/c"]);
    for (ignore, expected) in [
        ("*.log", "keep.md lib lib/b.log lib/x lib/x/keep.md x x/c"),
        ("**/*.log\n**/x", "keep.md lib"),
        ("**.log\n/x/\n ./lib/x ", "keep.md lib"),
        ("# keep.md\n\n.\n*/*", "a.log keep.md lib x"),
        ("*\n!keep.md", "keep.md"),
        ("*\n!**/keep.md", "keep.md lib lib/x lib/x/keep.md"),
        ("*\n! lib\nlib/x", "lib lib/b.log"),
        ("!lib\n**", ""),
        ("lib/**\nx\n*.*", "lib"),
    ] {
        assert_eq!(sent(folder.path(), ignore, "."), expected, "{ignore:?}");
    }
    assert_eq!(sent(folder.path(), "lib\n!lib/x/keep.md", "lib"), "x x/keep.md");
    assert_eq!(sent(folder.path(), "a.*", "*.*"), "keep.md");
    assert_eq!(
        refusal(folder.path(), "lib", "lib/b.log"),
        r#""lib/b.log" is left out of the context by .dockerignore"#
    );
    assert!(refusal(folder.path(), "a\n[b", ".").starts_with(r#"line 2: "[b" is not a pattern"#));
}

#[test]
fn nothing_outside_the_context_is_sent() {
    let outer = folder(&["private", "context/a", "context/.env"]);
    let context = &outer.path().join("context");
    for (link, target) in [("file", "../private"), ("up", ".."), ("inner", "a"), ("alias", ".env")] {
        symlink(target, context.join(link)).unwrap();
    }
    for source in ["../private", "a/../../private", ".."] {
        assert!(refusal(context, "", source).ends_with("is outside the context"), "{source}");
    }
    for source in ["file", "up", "up/private", "f*", "up/p*", "*/private"] {
        assert!(refusal(context, "", source).ends_with("leads out of the context through a link"), "{source}");
    }
    assert!(refusal(context, "", outer.path().join("private").to_str().unwrap()).starts_with("there is no"));
    assert!(refusal(context, ".env", "alias").ends_with("by .dockerignore"));

    // In a folder a link stays one. As a source it is followed.
    let Upload::Entries(entries) = upload(context, "", ".").unwrap() else { panic!() };
    assert_eq!(entries.iter().filter(|entry| matches!(entry.content, Content::Link(_))).count(), 4);
    assert_eq!(entries.len(), 6);
    let listed = upload(context, "", "inner").unwrap();
    assert!(matches!(&listed, Upload::Entries(it) if matches!(it[0].content, Content::File { .. })));

    fs::remove_file(context.join("a")).unwrap();
    symlink("../private", context.join("a")).unwrap();
    assert!(listed.write(io::sink()).is_err());
}

#[test]
fn long_names_are_kept_and_sockets_are_left_out() {
    let long = format!("{}/é{}", "d".repeat(120), "f".repeat(200));
    let folder = folder(&[&long]);
    let _socket = UnixListener::bind(folder.path().join("socket")).unwrap();
    assert_eq!(sent(folder.path(), "", "."), format!("{} {long}", "d".repeat(120)));
    assert_eq!(refusal(folder.path(), "", "socket"), "socket is neither a file nor a folder");
}

#[test]
fn the_hash_covers_paths_modes_and_contents_but_not_times() {
    let hash_after = |change: &dyn Fn(&Path) -> io::Result<()>| {
        let folder = folder(&["a", "b"]);
        change(&folder.path().join("a")).unwrap();
        upload(folder.path(), "", ".").unwrap().write(io::sink()).unwrap().hash
    };
    let plain = hash_after(&|_| Ok(()));
    assert_eq!(hash_after(&|file| File::open(file)?.set_modified(SystemTime::UNIX_EPOCH)), plain);
    let all = std::collections::BTreeSet::from([
        plain,
        hash_after(&|file| fs::write(file, "A")),
        hash_after(&|file| fs::set_permissions(file, Permissions::from_mode(0o700))),
        hash_after(&|file| fs::rename(file, file.with_extension("x"))),
        hash_after(&|file| fs::create_dir(file.with_extension("x"))),
        hash_after(&|file| symlink("a", file.with_extension("x"))),
        hash_after(&|file| symlink("b", file.with_extension("x"))),
    ]);
    assert_eq!(all.len(), 7);
}
