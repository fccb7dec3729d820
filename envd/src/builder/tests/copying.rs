//! Where `COPY` puts what.

use hotbed_protocol::node::CopyFiles;

use super::*;

fn image() -> Image {
    let accounts = [file("etc/passwd", "ann:x:5:6::/t/home:/bin/sh\n"), file("etc/group", "staff:x:50:\n")];
    Image::of(&[&accounts[..], &[folder("t")]].concat())
}

fn files(source: &str, destination: &str) -> CopyFiles {
    CopyFiles { upload: String::new(), source: source.into(), destination: destination.into(), owner: None, mode: None }
}

fn copy(image: &Image, files: CopyFiles, members: &[Member]) -> Result<Vec<String>, String> {
    image
        .order(&Order::Copy { files, context: Context { workdir: Some("/t".into()), ..context("ann") } }, &tar(members))
}

#[test]
fn the_source_and_the_destination_decide_where_each_entry_goes() {
    for (source, destination, names, expected) in [
        ("./a.txt", "b", "a.txt", "b"),
        ("d/a", "/t/new/", "d/a", "new/ new/a"),
        ("d/a", ".", "d/a", "a"),
        ("d/a", "/t", "d/a", "a"),
        ("d/a", "new/.", "d/a", "new/ new/a"),
        ("d/../a", "../../t/b", "a", "b"),
        ("a", "~", "a", "home/ home/a"),
        ("a", "~/b", "a", "home/ home/b"),
        ("a", "~b", "a", "~b"),
        (".", "new", "./ a d/ d/b", "new/ new/a new/d/ new/d/b"),
        ("d/", "new", "d/ d/a d/e/ d/.wh.a", "new/ new/.wh.a new/a new/e/"),
        ("d", "new", "d/", "new/"),
        ("d/*.p?", "new", "d/a.py d/b.pl", "new/ new/a.py new/b.pl"),
        ("*", ".", "a d/ d/b", "a b"),
        ("*/x", ".", "d/x/ d/x/a e/x", "a x"),
        ("d/**/*.py", ".", "d/a.py d/e/a.py", "a.py e/ e/a.py"),
        ("[id].tsx", "b", "[id].tsx", "b"),
    ] {
        let entry = |name: &str| if name.ends_with('/') { folder(name) } else { file(name, "") };
        let image = image();
        copy(&image, files(source, destination), &Vec::from_iter(names.split(' ').map(entry))).unwrap();
        assert_eq!(image.list("t"), expected, "{source} to {destination}");
    }
}

#[test]
fn what_is_new_gets_the_owner_and_folders_that_were_there_keep_theirs() {
    let image = image();
    image.unpack(&[folder("t/old").owner(1, 1).mode(0o700), symlink("t/via", "old"), file("t/old/f", "")]).unwrap();
    let members = [folder("old"), folder("via"), file("via/f", "new").mode(0o750), folder("new").mode(0o711)];
    copy(&image, files(".", "."), &[&members[..], &[symlink("l", "/x"), hard_link("h", "via/f")]].concat()).unwrap();
    assert_eq!(image.list("t"), "h l@ new/ old/ old/f via@");
    let rights = ["t", "t/old", "t/old/f", "t/new", "t/l"].map(|path| image.rights(path));
    assert_eq!(rights, [(0, 0, 0o755), (1, 1, 0o700), (5, 6, 0o750), (5, 6, 0o711), (5, 6, 0o777)]);
    assert_eq!(image.read("t/h"), "new");

    for (owner, uid, gid) in [("root", 0, 0), ("ann:staff", 5, 50), ("77", 77, 77), ("7:8", 7, 8)] {
        let order = CopyFiles { owner: Some(owner.into()), mode: Some(0o600), ..files("a", &format!("{owner}/b")) };
        copy(&image, order, &[file("a", "").owner(9, 9)]).unwrap();
        let rights = [format!("t/{owner}"), format!("t/{owner}/b")].map(|path| image.rights(&path));
        assert_eq!(rights, [(uid, gid, 0o755), (uid, gid, 0o600)]);
    }
}

#[test]
fn a_copy_that_cannot_be_made_says_why_and_destroys_nothing() {
    let image = image();
    image.unpack(&[file("t/d/x", ""), file("t/f", "")]).unwrap();
    for (files, member, reason) in [
        (files("a", "."), file("b", ""), "no file of the upload matches \"a\""),
        (files(".", "."), file("d", ""), "a folder of that name is in the way"),
        (files(".", "."), folder("f"), "is not a folder"),
        (files("a", "f/"), file("a", ""), "is not a folder"),
        (files(".", "/"), file("../canary", ""), "leads out"),
        (files("..", "/"), file("a", ""), "leads out"),
        (files("a", "."), hard_link("a", "etc/passwd"), "not copied"),
        (CopyFiles { owner: Some("bob".into()), ..files("a", ".") }, file("a", ""), "the image has no user \"bob\""),
    ] {
        let failure = copy(&image, files, &[member]).unwrap_err();
        assert!(failure.contains(reason), "{failure}");
    }
    assert_eq!(image.list("t"), "d/ d/x f");
}

#[test]
fn a_copy_stays_in_the_image_and_out_of_its_toolkit() {
    let image = Image::equipped(&[file("etc/passwd", "ann:x:5:6::/:/bin/sh\n")]);
    copy(&image, files(".", "/"), &[symlink("out", "../.."), file("out/canary", "inside")]).unwrap();
    assert_eq!(image.read("canary"), "inside");
    assert!(copy(&image, files("a", "/.hotbed/busybox"), &[file("a", "")]).unwrap_err().contains("Hotbed's own"));
}
