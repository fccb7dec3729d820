//! A step's command, and what it leaves.

use super::*;

#[test]
fn a_command_has_its_user_folder_and_variables_and_its_output_is_in_order() {
    let image = Image::prepared(&[]);
    let context = Context { workdir: Some("/a/b".into()), env: [("A".into(), "1".into())].into(), ..context("4242") };
    let command = "id -u; pwd >&2; echo $A $HOME >/dev/stdout; cat; touch mine; printf last".into();
    assert_eq!(image.order(&Order::Run { command, context }, &[]).unwrap(), ["4242", "/a/b", "1 /", "last"]);
    assert_eq!([image.rights("a"), image.rights("a/b/mine")], [(4242, 0, 0o755), (4242, 0, 0o644)]);
}

#[test]
fn a_failure_names_the_exit_code_the_signal_or_the_missing_user() {
    let image = Image::prepared(&[]);
    assert_eq!(image.run("user", "exit 137").unwrap_err(), "the command ended with exit code 137");
    assert_eq!(image.run("user", "kill $$").unwrap_err(), "the command was ended by signal 15 (SIGTERM)");
    assert_eq!(image.run("bob", "true").unwrap_err(), "the image has no user \"bob\"");
    assert_eq!(Image::new().run("root", "true").unwrap_err(), "the image has no shell");
}

#[test]
fn orphans_are_reaped_and_nothing_outlives_the_command() {
    let image = Image::prepared(&[]);
    let command = "(true & echo $! >/tmp/pid); while [ -e /proc/$(cat /tmp/pid) ]; do sleep 0.1; done
        mkfifo /tmp/fifo; (exec 3<>/tmp/fifo; echo >&3; exec setsid sleep 1000) & read _ </tmp/fifo";
    image.run("root", command).unwrap();
    let flags = rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::NONBLOCK;
    let without_reader = rustix::fs::open(image.root.join("tmp/fifo"), flags, rustix::fs::Mode::empty());
    assert_eq!(without_reader.unwrap_err(), rustix::io::Errno::NXIO);
}

#[test]
fn the_surroundings_work_and_leave_no_trace() {
    let image = Image::prepared(&[file("etc/hosts", "10.0.0.1 db\n"), symlink("etc/resolv.conf", "/run/gone")]);
    let command = "cat /etc/resolv.conf /etc/hostname; grep -c -e db -e $(hostname) /etc/hosts; echo x >>/etc/hosts
        head -c 3 /dev/urandom | tee /dev/shm/x /dev/x | wc -c; ls /dev/pts";
    assert_eq!(image.run("root", command).unwrap(), ["nameserver 198.18.0.1", "hotbed", "2", "3", "ptmx"]);
    assert_eq!((&*image.read("etc/hosts"), &*image.read("etc/hostname")), ("10.0.0.1 db\n", ""));
    assert_eq!(["dev", "proc", "sys", "run"].map(|path| image.list(path)), [""; 4]);
}
