"""`pull`, `build`, `template` and `start --image` against a real node and a real registry."""

import contextlib
import json
import os
import signal
import subprocess
import tarfile
from subprocess import DEVNULL, PIPE

import pytest
from test_cli_terminal import Terminal

from harness import HOTBED, images, wait_for
from harness.registry import PASSWORD, USERNAME, Registry

pytestmark = pytest.mark.timeout(900)

DOCKERFILE = r"""ARG IMAGE
FROM $IMAGE
ARG FLAVOUR=plain
ENV PATH=/opt/bin:$PATH \
    PRICE='$5' FROM_IMAGE="${ORIGIN:-none}"
COPY . app
COPY --chown=user --chmod=700 <<EOF /opt/bin/greet
#!/bin/sh
echo hello $FLAVOUR
EOF
ADD data.tgz notes.txt /srv/
RUN cat <<EOF >/built
$(id -u) $(pwd) $FLAVOUR
EOF
EXPOSE 80
WORKDIR /app
USER user
"""


def marked(mark):
    return images.busybox(images.layer(images.file("mark", mark)), env={"ORIGIN": "image"})


@pytest.fixture(scope="module")
def registry():
    with Registry(auth="basic") as private:
        yield private


@pytest.fixture(scope="module")
def image(registry):
    return registry.push(marked("registry"), "team/app:1")


@pytest.fixture
def login(monkeypatch):
    monkeypatch.setenv("REGISTRY_TOKEN", PASSWORD)
    return ["--username", USERNAME, "--password-env", "REGISTRY_TOKEN"]


@pytest.fixture(scope="module")
def hotbed(node):
    """Runs a verb, with time for a build. The templates of this file are removed afterwards."""

    def run(*args, input="", code=0):
        done = subprocess.run([HOTBED, *args], input=input, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    before = set(run("template", "ls", "-q").stdout.split())
    yield run
    for template in set(run("template", "ls", "-q").stdout.split()) - before:
        run("template", "rm", template)


@contextlib.contextmanager
def started(hotbed, *args):
    """A new sandbox, as a function that gives what a script prints in it."""
    box = hotbed("start", "-q", *args).stdout.strip()
    try:
        yield lambda script: hotbed("exec", box, "--", "sh", "-ec", script).stdout
    finally:
        hotbed("rm", box)


def log_of(hotbed, *args):
    return [json.loads(line)["message"] for line in hotbed("template", "logs", *args).stdout.splitlines()]


def test_a_private_image_is_pulled_listed_and_removed(hotbed, image):
    refused = hotbed("pull", image, "--username", USERNAME, "--password-stdin", input="wrong\n", code=1)
    assert refused.stderr.count("the build failed") == 1 and refused.stdout == ""

    flags = ["--cpus", "1", "--memory", "256", "--disk", "1GiB", "--tag", "stable"]
    flags += ["--start-cmd", "echo up >/tmp/state; sleep 9999", "--ready-cmd", "test -s /tmp/state"]
    done = hotbed("pull", image, *flags, "--username", USERNAME, "--password-stdin", input=f"{PASSWORD}\r\n")
    built = json.loads(done.stdout)
    assert (built["name"], sorted(built["tags"])) == ("team-app", ["1", "stable"])
    assert "Saving the template" in done.stderr and "\x1b" not in done.stderr and PASSWORD not in done.stderr
    with started(hotbed, "team-app:1") as shell:
        assert shell("cat /tmp/state /mark; echo; nproc; id -un") == "up\nregistry\n1\nuser\n"

    [listed] = [it for it in json.loads(hotbed("template", "ls").stdout) if it["templateID"] == built["templateID"]]
    assert (listed["cpuCount"], listed["memoryMB"], listed["diskSizeMB"]) == (1, 256, 1024)
    assert log_of(hotbed, "team-app") == log_of(hotbed, "team-app:stable", "--follow")
    assert "Saving the template" in log_of(hotbed, "team-app", built["buildID"])
    with Terminal("template", "ls") as terminal:
        assert terminal.wait() == 0
        terminal.expect(r"team-app +1 +256 MiB +1024 MiB +\d +ready")

    removed = hotbed("template", "rm", "missing", "team-app", code=1)
    assert json.loads(removed.stdout) == [{"templateID": "team-app"}] and "cannot remove missing" in removed.stderr
    assert built["templateID"] not in hotbed("template", "ls", "-q").stdout


def test_a_layout_is_pulled_with_bars_on_a_terminal(hotbed, tmp_path):
    layout = images.write_layout(marked("layout"), tmp_path / "Layout")
    with Terminal("pull", layout, "--memory", "256") as terminal:
        wait_for(lambda: terminal.read() is not None and terminal.process.poll() is not None, 600)
        assert terminal.wait() == 0, terminal.read()
        for shown in "uploading", "finishing", "Saving the template", "built layout:default":
            assert shown in terminal.read()
    with started(hotbed, "layout") as shell:
        assert shell("cat /mark") == "layout"


def test_a_saved_archive_is_pulled_quietly(hotbed, tmp_path):
    archive = images.write_docker_archive(marked("saved"), tmp_path / "saved.tar")
    done = hotbed("pull", archive, "-q", "--name", "other", "--memory", "256")
    assert done.stdout.startswith("other:") and done.stderr == ""
    with started(hotbed, done.stdout.strip()) as shell:
        assert shell("cat /mark") == "saved"


def test_a_dockerfile_means_what_it_does_to_docker_however_it_was_saved(hotbed, image, login, tmp_path):
    for name in "notes.txt", "[id].js", "secret.key", "lib/deep.py":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / "link").symlink_to("/mark")
    with tarfile.open(tmp_path / "data.tgz", "w:gz") as archive:
        archive.add(tmp_path / "lib", "./unpacked")

    def build(encoding, newline):
        for name, text in ("Dockerfile", DOCKERFILE), (".dockerignore", "*.key\n*ocker*\n*.tar\n"):
            (tmp_path / name).write_text(text, encoding, newline=newline)
        args = ["--build-arg", f"IMAGE={image}", "--build-arg", "FLAVOUR=mint", "--memory", "256"]
        return hotbed("build", tmp_path, "-t", "written", *args, *login).stderr

    clean = build("utf-8", "\n")
    assert "note: line 15: EXPOSE is passed over" in clean
    with started(hotbed, "written") as shell:
        assert shell('id -un; pwd; greet; echo "$PRICE $FROM_IMAGE ${FLAVOUR-unset}"; cat /built') == (
            "user\n/app\nhello mint\n$5 image unset\n0 / mint\n"
        )
        assert shell("ls -A; readlink link").split() == ["[id].js", "data.tgz", "lib", "link", "notes.txt", "/mark"]
        assert shell("cat /srv/unpacked/deep.py /srv/notes.txt") == "lib/deep.py\nnotes.txt\n"
        assert shell("stat -c '%U %a' lib/deep.py /opt/bin/greet") == "root 644\nuser 700\n"

    os.utime(tmp_path / "notes.txt", (0, 0))
    steps = [line for line in build("utf-8-sig", "\r\n").splitlines() if "] COPY" in line or "] RUN" in line]
    assert len(steps) == 5 and all(line.startswith("CACHED") for line in steps), steps


def test_a_failing_step_is_named_by_its_line(hotbed, image, login, tmp_path):
    dockerfile = f"FROM {image}\n\nRUN printf 'last \\033[2Jwords\\n'; exit 3\n"
    done = hotbed("build", tmp_path, "-f", "-", "-t", "failing", "-q", *login, input=dockerfile, code=1)
    assert "hotbed: stdin: line 3: the build failed at step 2" in done.stderr and "words" in done.stderr
    assert done.stdout == "" and "\x1b" not in done.stderr
    assert any(line.startswith("last ") for line in log_of(hotbed, "failing"))
    assert "the build failed" in hotbed("template", "logs", "failing", "--follow", code=1).stderr


def test_ctrl_c_cancels_a_build(node, hotbed, image, login, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nRUN echo begun; sleep 9999\n")
    command = [HOTBED, "build", tmp_path, "-t", "endless", *login]
    with subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True) as build:
        try:
            assert "begun\n" in iter(build.stderr.readline, "")
        finally:
            build.send_signal(signal.SIGINT)
        assert (build.communicate()[0], build.returncode) == ("", 130)
    assert [it["status"] for it in node.http.get("/templates/endless/builds").json()] == ["error"]


def test_what_cannot_be_built_is_refused_before_the_node_hears_of_it(hotbed, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM a\nCOPY ../outside /x\n")
    before = hotbed("template", "ls", "-q").stdout
    for args, code, cause in [
        (["build", tmp_path, "-t", "x"], 1, 'Dockerfile: line 2: "../outside" is outside the context'),
        (["build", tmp_path, "-t", "x", "-f", "missing"], 1, "cannot read missing"),
        (["pull", tmp_path], 1, "it is not an OCI layout"),
        (["pull", "https://example.com/a"], 1, "it has no scheme"),
        (["pull", "a", "--username", "me"], 2, "--password-stdin"),
        (["pull", "a", "--username", "me", "--password-stdin"], 1, "the password is empty"),
        (["template", "install", "other"], 2, "code-interpreter-v1"),
        (["start", "--disk", "1GiB"], 2, "--image"),
        (["start", "base", "--drive", "a"], 1, "only with --image"),
    ]:
        assert cause in hotbed(*args, code=code).stderr
    assert hotbed("template", "ls", "-q").stdout == before


def test_a_sandbox_starts_from_an_image_with_its_size_and_a_drive(hotbed, registry, image, login):
    data = registry.push(images.Image([images.layer(images.file("set/rows", "1,2\n"))]), "team/data:1")
    flags = ["--cpus", "1", "--memory", "256", "--disk", "2G", "--drive", f"{data},at=/data,from=/set", "-e", "A=b"]
    with started(hotbed, "--image", image, *flags, "-m", "suite=cold", *login) as shell:
        assert shell("echo $A; cat /data/rows /mark") == "b\n1,2\nregistry"
        [listed] = json.loads(hotbed("ls", "-m", "suite=cold").stdout)
        assert (listed["cpuCount"], listed["memoryMB"], listed["diskSizeMB"]) == (1, 256, 2048)
