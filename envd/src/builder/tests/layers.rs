//! What a layer does to those below it, and what it cannot do.

use std::os::unix::fs::FileTypeExt;

use super::*;

/// Version 2, effective, with CAP_DAC_OVERRIDE and CAP_FOWNER, which together make the byte of a line break.
const CAPABILITY: [u8; 20] = [1, 0, 0, 2, b'\n', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

#[test]
fn every_kind_of_entry_keeps_its_owner_mode_time_and_attributes() {
    let mut device = member(EntryType::Char, "d/null").mode(0o666).owner(3, 4);
    device.header.set_device_major(1).unwrap();
    device.header.set_device_minor(3).unwrap();
    let image = Image::of(&[
        folder("./").mode(0o751),
        folder("d").mode(0o2775).owner(1, 2).record("SCHILY.xattr.user.old", "1"),
        file("./d/tool", "x").mode(0o6755).owner(5, 6).record("SCHILY.xattr.security.capability", CAPABILITY),
        file("d/roots", "").record("mtime", "12.5").record("SCHILY.xattr.com.apple.provenance", "1"),
        file("d/far", "").record("uid", "3000000000"),
        symlink("d/link", "tool").owner(7, 8),
        member(EntryType::Fifo, "d/fifo"),
        device,
    ]);
    let rights = ["", "d", "d/tool", "d/roots", "d/far", "d/link", "d/null"].map(|path| image.rights(path));
    let far = (3_000_000_000, 0, 0o644);
    assert_eq!(
        rights,
        [(0, 0, 0o751), (1, 2, 0o2775), (5, 6, 0o6755), (0, 0, 0o644), far, (7, 8, 0o777), (3, 4, 0o666)]
    );
    assert_eq!(["", "d", "d/tool", "d/link", "d/fifo"].map(|path| image.stat(path).mtime() as u64), [MTIME; 5]);
    assert_eq!((image.stat("d/roots").mtime(), image.stat("d/roots").mtime_nsec()), (12, 500_000_000));
    assert_eq!(xattr(&image.root.join("d/tool"), "security.capability").unwrap(), CAPABILITY);
    assert!(image.stat("d/fifo").file_type().is_fifo());
    assert_eq!(image.stat("d/null").rdev(), rustix::fs::makedev(1, 3));

    image.unpack(&[folder("d").record("SCHILY.xattr.user.new", "2")]).unwrap();
    assert_eq!(["user.old", "user.new"].map(|key| xattr(&image.root.join("d"), key)), [None, Some(b"2".into())]);
    assert_eq!((image.rights("d"), &*image.read("d/tool")), ((0, 0, 0o755), "x"));
}

#[test]
fn a_folders_default_permissions_do_not_change_a_files_mode() {
    // Version 2, then the entries of the owner, the group and the others. Only the owner may do anything.
    let private =
        [&[2, 0, 0, 0][..], &[[1, 7], [4, 0], [32, 0]].map(|[who, may]| [who, 0, may, 0, 255, 255, 255, 255]).concat()]
            .concat();
    let image = Image::of(&[folder("d").record("SCHILY.xattr.system.posix_acl_default", &private), file("d/f", "")]);
    assert_eq!(xattr(&image.root.join("d"), "system.posix_acl_default"), Some(private));
    assert_eq!(image.rights("d/f"), (0, 0, 0o644));
}

#[test]
fn a_whiteout_removes_only_what_is_below_its_layer() {
    let image = Image::of(&[file("a", ""), file("d/e/f", ""), symlink("l", "kept"), file("kept/x", ""), file("b", "")]);
    let gone = [".wh.a", ".wh.d", ".wh.l", ".wh.absent", "absent/.wh.x", ".wh.b", ".wh..wh.plnk/1"];
    image.unpack(&[&[file("b", "new")], &gone.map(|name| file(name, ""))[..]].concat()).unwrap();
    assert_eq!((&*image.list(""), &*image.read("b")), ("b kept/ kept/x", "new"));
}

#[test]
fn an_opaque_folder_hides_the_lower_layers_wherever_its_marker_comes() {
    let own = [file("d/new", ""), folder("d/empty"), file("d/sub/new", ""), file("alias/through", "")];
    for place in 0..own.len() {
        let lower = ["d/old", "d/sub/old", "d/gone/old", "d/empty/old", "other"].map(|name| file(name, ""));
        let image = Image::of(&[&lower[..], &[symlink("alias", "d/sub")]].concat());
        let mut layer = own.to_vec();
        layer.insert(place + 1, file("d/.wh..wh..opq", ""));
        image.unpack(&layer).unwrap();
        assert_eq!(image.list(""), "alias@ d/ d/empty/ d/new d/sub/ d/sub/new d/sub/through other", "{place}");
    }
}

#[test]
fn an_entry_replaces_one_of_any_other_kind_and_never_writes_through_it() {
    let lower = [file("f", ""), file("g", ""), file("d/e/x", ""), file("t/x", "old"), hard_link("twin", "t/x")];
    let image = Image::of(&[&lower[..], &[symlink("to-file", "t/x"), symlink("to-folder", "t")]].concat());
    let upper =
        [folder("f"), file("g/x", ""), file("d", ""), file("to-file", ""), folder("to-folder"), file("twin", "")];
    image.unpack(&upper).unwrap();
    assert_eq!(image.list(""), "d f/ g/ g/x t/ t/x to-file to-folder/ twin");
    assert_eq!(image.read("t/x"), "old");
}

#[test]
fn a_path_follows_the_links_of_its_moment() {
    let image = Image::of(&[
        symlink("lib", "usr/lib"),
        file("lib/a", ""),
        symlink("lib", "/opt"),
        file("lib/b", ""),
        file("/absolute/../c", ""),
    ]);
    assert_eq!(image.list(""), "c lib@ opt/ opt/b usr/ usr/lib/ usr/lib/a");
    assert_eq!(image.rights("usr/lib"), (0, 0, 0o755));
}

#[test]
fn a_hard_link_may_name_a_file_of_a_lower_layer() {
    let image = Image::of(&[file("a", "x").mode(0o4755), file("b", "")]);
    image.unpack(&[hard_link("b", "./a"), hard_link("d/c", "/b"), hard_link("a", "a")]).unwrap();
    assert_eq!((image.stat("a").nlink(), image.rights("d/c").2, &*image.read("b")), (3, 0o4755, "x"));
}

#[test]
fn a_name_that_climbs_out_is_refused() {
    for (member, reason) in [
        (file("../canary", "dead"), "leads out of the image"),
        (file("a/../../new", ""), "leads out of the image"),
        (file("../.wh.canary", ""), "leads out of the image"),
        (hard_link("a", "../canary"), "leads out of the image"),
        (file(".wh...", ""), "has to name something"),
        (file("a/.wh..", ""), "has to name something"),
        (file(".wh.", ""), "has to name something"),
        (symlink(".", ".."), "the root has to be a folder"),
    ] {
        let failure = Image::new().unpack(&[member]).unwrap_err();
        assert!(failure.contains(reason), "{failure}");
    }
}

#[test]
fn a_link_leads_nowhere_but_into_the_image() {
    let image = Image::new();
    let outside = image.home.path().to_str().unwrap();
    for target in ["..", "../../../../../../..", outside] {
        let link = symlink("out", target);
        image.unpack(&[link.clone(), file("out/canary", "dead"), file("out/new", "")]).unwrap();
        image.unpack(&[link.clone(), file("out/.wh.canary", "")]).unwrap();
        assert!(image.unpack(&[link.clone(), hard_link("twin", "out/canary")]).unwrap_err().contains("is a link to"));
        image.unpack(&[link, file("out/.wh..wh..opq", "")]).unwrap();
    }
    assert!(image.unpack(&[symlink("loop", "loop"), file("loop/x", "")]).unwrap_err().contains("symbolic links"));
}

#[test]
fn no_layer_changes_the_toolkit() {
    let image = Image::equipped(&[symlink("kit", "/.hotbed"), symlink("top", "/")]);
    let state = || (image.list(".hotbed"), image.rights(".hotbed"), image.stat(".hotbed/busybox").ctime_nsec());
    let before = state();
    for member in [
        file("kit/busybox", ""),
        file("kit/new/x", ""),
        file("kit/.wh.busybox", ""),
        file("top/.wh..hotbed", ""),
        file("top/.hotbed", ""),
        folder("top/.hotbed").mode(0),
        hard_link("twin", ".hotbed/busybox"),
    ] {
        let failure = image.unpack(&[member]).unwrap_err();
        assert!(failure.contains("Hotbed's own files"), "{failure}");
    }
    image.unpack(&[".hotbed/busybox", ".hotbed", ".wh..hotbed", ".wh..wh..opq"].map(|name| file(name, ""))).unwrap();
    assert_eq!((state(), fs::read_dir(&image.root).unwrap().count()), (before, 1));

    image.order(&Order::Equip, &tar(&[file("busybox", "new")])).unwrap();
    assert_eq!(image.list(""), ".hotbed/ .hotbed/busybox");
}
