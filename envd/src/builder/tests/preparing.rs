//! What an image gets: accounts, commands, a profile and tools.

use super::*;

fn script(name: &str, text: &str) -> Member {
    file(name, format!("#!/bin/sh\n{text}\n")).mode(0o755)
}

#[test]
fn an_empty_image_gets_all_that_a_sandbox_needs_and_only_once() {
    let image = Image::prepared(&[]);
    let state = || (image.list(""), ["etc/passwd", "etc/group", "etc/profile"].map(|path| image.read(path)));
    let first = state();
    image.order(&Order::Prepare, &[]).unwrap();
    assert_eq!(state(), first);

    assert_eq!(image.read("etc/passwd"), "root:*:0:0::/root:/bin/sh\nuser:*:1000:1000::/home/user:/bin/sh\n");
    let rights = ["tmp", "code", "usr/local/bin", "home/user", "etc/sudoers.d/hotbed"].map(|path| image.rights(path));
    assert_eq!(rights, [(0, 0, 0o1777), (0, 0, 0o777), (0, 0, 0o777), (1000, 1000, 0o755), (0, 0, 0o440)]);
    let command = "id; pwd; /usr/bin/env which sleep; ls /lib/modules/6.1/";
    let expected =
        ["uid=1000(user) gid=1000(user) groups=1000(user)", "/home/user", "/.hotbed/bin/sleep", "modules.dep"];
    assert_eq!(image.run("user", command).unwrap(), expected);
}

#[test]
fn an_images_own_accounts_and_commands_stay() {
    let image = Image::prepared(&[
        file("etc/passwd", &b"root:x:0:0:\xe9:/root:/bin/sh\nubuntu:x:1000:1000::/home/ubuntu:/bin/sh"[..]),
        file("etc/group", "root:x:0:\nubuntu:x:1000:\ntaken:x:1001:\n"),
        file("etc/shadow", "root:*:1::::::\n").mode(0).owner(0, 42),
        file("etc/sudoers", "root ALL=(ALL) ALL").mode(0o440),
        file("root/.profile", "A=1\nmesg n || true\n"),
        symlink("bin", "usr/bin"),
        script("usr/bin/sleep", ""),
        script("usr/bin/apk", ""),
        file("tmp", ""),
        symlink("proc", "/etc"),
        folder("etc/resolv.conf"),
    ]);
    for user in ["ann:staff", "ubuntu", "4242:43"] {
        image.order(&Order::AddUser { user: user.into() }, &[]).unwrap();
    }
    let added = b"/bin/sh\nuser:x:1001:1002::/home/user:/bin/sh\nann:x:1002:1003::/home/ann:/bin/sh\n";
    let passwd = fs::read(image.root.join("etc/passwd")).unwrap();
    assert!(passwd.starts_with(b"root:x:0:0:\xe9:") && passwd.ends_with(added));
    assert!(image.read("etc/group").ends_with("user:x:1002:\nann:x:1003:\nstaff:x:1004:\n"));
    assert_eq!(image.read("etc/shadow"), "root:*:1::::::\nuser:*:::::::\nann:*:::::::\n");
    assert_eq!([image.rights("etc/shadow"), image.rights("home/ann")], [(0, 42, 0), (1002, 1003, 0o755)]);
    assert_eq!(image.read("etc/sudoers"), "root ALL=(ALL) ALL\n#includedir /etc/sudoers.d\n");
    assert_eq!(image.read("root/.profile"), "A=1\n");
    let is_lent = |name| image.root.join(".hotbed/bin").join(name).is_symlink();
    assert_eq!(["cat", "sleep", "wget"].map(is_lent), [true, false, false]);
    assert_eq!(image.run("ubuntu", "pwd").unwrap(), ["/"]);

    for user in ["a\nroot", "../x", "-x", "", "user:a b"] {
        assert!(image.order(&Order::AddUser { user: user.into() }, &[]).unwrap_err().contains("a name has"), "{user}");
    }
}

#[test]
fn a_login_is_silent_and_keeps_the_callers_path_and_the_images_additions() {
    let scripts = "for script in /etc/profile.d/*.sh; do . $script; done";
    for (rest, expected) in [(scripts, "1 /nvm:/conda:/.hotbed/bin"), ("", "1 /conda:/.hotbed/bin:/bin")] {
        let profile = file("etc/profile", format!("echo hello; export A=1 PATH=/bin\n{rest}\n"));
        let image = Image::prepared(&[profile, file("etc/profile.d/nvm.sh", "PATH=/nvm:$PATH; missing")]);
        let context = Context { env: [("PATH".into(), "/conda".into())].into(), ..context("user") };
        assert_eq!(image.order(&Order::Run { command: "echo $A $PATH".into(), context }, &[]).unwrap(), [expected]);
    }
}

#[test]
fn only_the_missing_tools_are_installed_and_only_with_a_package_manager() {
    let install = |members: &[Member]| Image::prepared(members).order(&Order::InstallTools { env: [].into() }, &[]);
    assert_eq!(install(&[]).unwrap(), [""; 0]);

    let mut has = ["sudo", "curl", "ss", "pgrep"].map(|name| script(&format!("bin/{name}"), "")).to_vec();
    for manager in ["apt-get", "apk", "dnf", "microdnf", "yum", "zypper", "pacman"] {
        let log = install(&[&has[..], &[script(&format!("bin/{manager}"), r#"echo "called $*""#)]].concat()).unwrap();
        let calls = Vec::from_iter(log.iter().filter(|line| line.starts_with("called")));
        assert_eq!(
            calls.iter().filter(|line| line.contains(" git") && line.contains(" ca-cert")).count(),
            1,
            "{log:?}"
        );
        assert!(!calls.iter().any(|line| line.contains("curl")), "{log:?}");
    }

    has.push(script("bin/apt-get", "exit 100"));
    assert_eq!(install(&has).unwrap_err(), "apt-get cannot fetch its package lists");
    has.extend([script("bin/git", ""), file("etc/ssl/cert.pem", "")]);
    assert_eq!(install(&has).unwrap(), [""; 0]);
}
