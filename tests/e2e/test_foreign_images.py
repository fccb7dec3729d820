"""What the files of an image become in a sandbox, and what an image gets that has no shell, no user or no tools."""

import json
import re
import struct

import pytest
from e2b import CommandExitException, PtySize, Sandbox, Template

from harness import SLOWDOWN, debian, images
from harness.builds import SMALL
from harness.images import device, fifo, file, folder, hardlink, layer, opaque, symlink, whiteout
from harness.internet import Internet
from harness.registry import Registry

LIFETIME = 600 * SLOWDOWN
CAP_DAC_OVERRIDE, CAP_FOWNER = 1 << 1, 1 << 3
# More than a new filesystem has inodes for.
MANY = 17_000
# Connects to envd's socket as the user whose number it is given, and prints the answer.
ASK_FOR_VARIABLES = """perl -MSocket -e '$> = shift; socket(S, AF_UNIX, SOCK_STREAM, 0);
    connect(S, pack_sockaddr_un("\\0envd/envs")) or die; print <S>' """

LOWER = layer(
    *(file(f"t/{name}", "lower") for name in ("kept", "gone", "tree/deep/x", "hidden/old", "was-file", "was-folder/x")),
    symlink("lib", "usr/lib"),
    symlink("out", "../../.."),
    *(file(f"many/{number // 1000}/{number}") for number in range(MANY)),
)
UPPER = layer(
    file("t/hidden/new"),
    opaque("t/hidden"),
    whiteout("t/gone"),
    whiteout("t/tree"),
    folder("t/was-file", 0o2750, uid=7, gid=8),
    file("t/was-folder", mode=0o4711, uid=7),
    hardlink("t/twin", "t/kept"),
    fifo("t/fifo"),
    device("t/zero", "char", 1, 5),
    file("lib/through-link", "lib"),
    file("out/escaped", "inside"),
    file("secret", "read with a capability", mode=0o600),
    file(
        "opt/cat",
        images.busybox_program(),
        mode=0o755,
        uid=7,
        xattrs={"security.capability": struct.pack("<5I", 0x02000001, CAP_DAC_OVERRIDE | CAP_FOWNER, 0, 0, 0)},
    ),
    file("etc/profile", "echo Welcome\nexport PATH=/usr/bin:/bin FROM_PROFILE=1\n. /etc/profile.d/*.sh\n"),
    compression="zstd",
)


@pytest.fixture(scope="module")
def registry(node):
    with Registry() as own:
        yield own


def start(name, template):
    Template.build(template, name, **SMALL)
    return Sandbox.create(name, timeout=LIFETIME)


def run(sandbox, command, **options):
    done = sandbox.commands.run(command, timeout=LIFETIME, **options)
    assert done.stderr == ""
    return done.stdout.splitlines()


def type_in_terminal(sandbox, line):
    terminal, pieces = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.send_stdin(terminal.pid, f"{line}; exit\n".encode())
    terminal.wait(on_pty=pieces.append)
    return b"".join(pieces).decode()


@pytest.fixture(scope="module")
def busybox(registry):
    image = images.busybox(LOWER, UPPER, env={"PATH": f"/opt/bin:{images.PATH}"})
    with start("foreign-busybox", Template().from_image(registry.push(image, "layers:1"))) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def distroless(registry):
    image = images.distroless(env={"PATH": "/app"}, user="65532")
    template = Template().from_image(registry.push(image, "distroless:1")).run_cmd("id -u | tee /tmp/built-by")
    with start("foreign-distroless", template) as sandbox:
        yield sandbox


def test_layers_add_replace_and_hide_files(busybox):
    found = run(busybox, "cd /t; find * | sort | xargs stat -c '%n %F %a %u:%g %h'", user="root")
    assert found == [
        "fifo fifo 644 0:0 1",
        "hidden directory 755 0:0 2",
        "hidden/new regular empty file 644 0:0 1",
        "kept regular file 644 0:0 2",
        "twin regular file 644 0:0 2",
        "was-file directory 2750 7:8 2",
        "was-folder regular empty file 4711 7:0 1",
        "zero character special file 644 0:0 1",
    ]
    assert run(busybox, "stat -c %Y /t/was-file; head -c 3 /t/zero | wc -c") == [str(images.MTIME), "3"]
    assert [busybox.files.read(path) for path in ("/usr/lib/through-link", "/escaped")] == ["lib", "inside"]


def test_a_layer_may_have_more_files_than_a_new_filesystem_holds(busybox):
    assert run(busybox, "ls -R /many | grep -c '^[0-9]'") == [str(MANY + MANY // 1000)]


def test_a_layer_that_outgrows_the_disk_says_what_to_raise(node, registry):
    name = registry.push(images.busybox(layer(file("large", bytes(300 << 20)))), "large:1")
    refusal = node.http.post("/sandboxes-cold", json={"image": name, "diskSizeMB": 300}, timeout=LIFETIME)
    assert refusal.is_client_error
    assert re.search(r'cannot write "large": No space left.*raise diskSizeMB', refusal.json()["message"])


def test_a_program_keeps_its_capabilities(busybox):
    with pytest.raises(CommandExitException, match="Permission denied"):
        run(busybox, "cat /secret")
    assert run(busybox, "/opt/cat /secret") == ["read with a capability"]


def test_an_image_without_bash_runs_commands_and_terminals_with_its_own_path(busybox):
    name, from_profile, path = run(busybox, "whoami; echo $FROM_PROFILE; echo $PATH")
    assert (name, from_profile) == ("user", "1")
    assert path.removesuffix(":/.hotbed/bin") == f"/opt/bin:{images.PATH}"
    assert "24 80 /home/user" in type_in_terminal(busybox, "echo $(stty size) $PWD")


def test_an_image_of_one_program_builds_and_runs_commands_terminals_and_files(distroless):
    assert run(distroless, "/app/echo hi; cat /tmp/built-by; id -u; pwd") == ["hi", "65532", "65532", "/"]
    assert "24 80 65532" in type_in_terminal(distroless, "echo $(stty size) $(id -u)")
    distroless.files.write("script", "#!/usr/bin/env sh\nwhoami", user="user")
    assert run(distroless, "chmod +x script; ./script", user="user") == ["user"]


def test_every_command_that_is_lent_exists(distroless):
    lent = {entry.name for entry in distroless.files.list("/.hotbed/bin")}
    assert {"ls", "sleep", "wget"} <= lent <= set(run(distroless, "/.hotbed/busybox --list"))


def test_the_kernels_modules_load_for_the_kernel_and_for_a_user(distroless):
    def loaded():
        return {line.split()[0] for line in distroless.files.read("/proc/modules").splitlines()}

    assert not loaded() & {"veth", "nf_conntrack"}
    run(distroless, "ip link add type veth && /sbin/modprobe nf_conntrack", user="root")
    assert loaded() >= {"veth", "nf_conntrack"}


@pytest.mark.timeout(900 * SLOWDOWN)
def test_a_debian_image_gets_sudo_curl_git_and_certificates(registry):
    with Internet() as internet:
        debian.publish_packages(internet)
        image = debian.image(layer(file("usr/local/share/ca-certificates/mock.crt", internet.certificate)))
        image.env = {"PATH": f"/opt/conda/bin:{images.PATH}"}
        template = Template().from_image(registry.push(image, "debian:1")).run_cmd("sudo id -u >in-step 2>&1")
        with start("foreign-debian", template) as sandbox:
            assert run(sandbox, "cat in-step; sudo whoami; echo $PATH") == ["0", "root", image.env["PATH"]]
            assert run(sandbox, "curl -sS https://good.test/host") == ["<good.test>"]
            url = internet.add_repository("demo", {"a": "cloned"})
            assert run(sandbox, f"git clone -q {url} && cat demo/a") == ["cloned"]
            assert run(sandbox, "ss -Hltn sport 49983 | wc -l; pgrep -c ^no-such$ || true") == ["1", "0"]
            assert run(sandbox, "sudo find /var/cache /var/lib/apt -name '*.deb' -o -name '*Packages*'") == []

            # A program that was started before the sandbox was can ask for its variables, unless it is a stranger's.
            answers = [run(sandbox, f"{ASK_FOR_VARIABLES} {uid}", user="root") for uid in (0, 1000, 65534)]
            assert answers == [answers[0], answers[0], []]
            assert json.loads(answers[0][0])["E2B_SANDBOX_ID"] == sandbox.sandbox_id
