"""`upload` and `download` against a real node."""

import filecmp
import json
import os
import random
import resource
import subprocess

import pytest

from harness import HOTBED

MIB = 1 << 20


@pytest.fixture
def box(shared_sandbox):
    return shared_sandbox.sandbox_id


def describe(folder):
    """All that a copy must keep."""

    def entry(path):
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        return None if path.is_dir() else (path.read_bytes(), status.st_mode & 0o700, int(status.st_mtime))

    return {path.relative_to(folder): entry(path) for path in folder.rglob("*")}


def test_a_file_with_an_awkward_name_goes_there_and_back_and_stays_executable(node, box, tmp_path):
    script = tmp_path / "a b&c=%41+é'.sh"
    script.write_text('#!/bin/sh\nstat -c %U "$0"\n')
    script.chmod(0o755)
    sent = json.loads(node.cli("upload", box, script).stdout)
    assert sent == {"path": f"/home/user/{script.name}", "bytes": script.stat().st_size}
    assert node.cli("exec", box, sent["path"]).stdout == b"user\n"
    assert json.loads(node.cli("upload", "-u", "root", box, script, "/tmp").stdout)["path"] == f"/tmp/{script.name}"
    assert node.cli("exec", box, f"/tmp/{script.name}").stdout == b"root\n"

    (tmp_path / "back").mkdir()
    node.cli("download", box, script.name, tmp_path / "back")
    assert (tmp_path / "back" / script.name).read_bytes() == script.read_bytes()
    assert os.access(tmp_path / "back" / script.name, os.X_OK)


@pytest.mark.parametrize("data", [b"", bytes(range(256)) * 1000], ids=["empty", "binary"])
def test_a_dash_is_stdin_or_stdout(node, box, data):
    node.cli("upload", box, "-", "new/folder/piped", input=data)
    assert node.cli("download", box, "new/folder/piped", "-").stdout == data


def test_a_file_larger_than_the_memory_that_the_client_may_use_is_copied_both_ways(box, tmp_path):
    def hotbed(*args):
        limit = (24 * MIB, 24 * MIB)
        subprocess.run([HOTBED, *args], check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, limit))

    (tmp_path / "big").write_bytes(random.Random(2).randbytes(48 * MIB))
    hotbed("upload", box, tmp_path / "big")
    hotbed("download", box, "big", tmp_path / "back")
    assert filecmp.cmp(tmp_path / "big", tmp_path / "back", shallow=False)


def test_a_download_replaces_what_a_link_leads_to_and_keeps_its_mode(node, box, tmp_path):
    (tmp_path / "private").write_text("old")
    (tmp_path / "private").chmod(0o600)
    (tmp_path / "link").symlink_to("private")
    node.cli("download", box, "/proc/version", tmp_path / "link")
    assert (tmp_path / "private").read_text().startswith("Linux version")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "link").is_symlink()


def test_a_copy_that_cannot_be_made_names_the_cause_and_changes_nothing(node, shared_sandbox, box, tmp_path):
    (tmp_path / "kept").write_text("mine")
    shared_sandbox.files.write("kept", "theirs")
    before = describe(tmp_path)
    for args, expected in [
        (["download", box, "missing", tmp_path / "kept"], "missing"),
        (["download", box, "kept", tmp_path / "no/such"], "cannot write"),
        (["download", box, "kept", f"{tmp_path}/absent/"], "there is no folder"),
        (["download", box, "/etc/apt", tmp_path / "kept"], "only downloaded to a new name"),
        (["download", box, "/etc/apt", "-"], "it is a folder"),
        (["download", box, "/etc/..", tmp_path], "ends in no name"),
        (["upload", box, tmp_path / "missing", "kept"], "No such file"),
        (["upload", box, tmp_path, "kept"], "kept"),
        (["upload", box, f"{tmp_path}/.", "/usr"], "Permission denied"),
        (["upload", box, "-"], "stdin has no name"),
    ]:
        done = node.cli(*args, check=False)
        assert (done.returncode, done.stdout) == (1, b""), args
        assert expected in done.stderr.decode(), args
    assert describe(tmp_path) == before
    assert shared_sandbox.files.read("kept") == "theirs"


def test_a_folder_goes_there_and_back_with_its_modes_times_and_links(node, box, tmp_path):
    source = tmp_path / "project"
    (source / "deep/empty").mkdir(parents=True)
    (source / "deep" / ("n" * 200)).write_bytes(random.Random(3).randbytes(600_000))
    (source / os.fsdecode(b"-latin \xe9\n")).write_text("odd name")
    (source / "run").write_text("#!/bin/sh\n")
    (source / "run").chmod(0o755)
    os.utime(source / "run", (1e9, 1e9))
    (source / "deep/link").symlink_to("../run")

    assert json.loads(node.cli("upload", box, source).stdout)["path"] == "/home/user/project"
    assert node.cli("exec", box, "stat", "-c", "%U", "project", "project/run").stdout == b"user\nuser\n"
    node.cli("download", box, "project", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(source)


def test_a_downloaded_folder_has_no_link_that_leads_out_of_it(node, shared_sandbox, box, tmp_path):
    shared_sandbox.commands.run("mkdir trap; cd trap; echo x > a; ln a b; ln -s /tmp abs; ln -s .. up; mkfifo pipe")
    done = node.cli("download", box, "trap", tmp_path)
    assert sorted(map(str, describe(tmp_path))) == ["trap", "trap/a", "trap/b"]
    for name in ["abs", "up", "pipe"]:
        assert f'left out "{name}"' in done.stderr.decode()
