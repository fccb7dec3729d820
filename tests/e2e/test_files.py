"""Files: their contents, their descriptions, and what a bad request leaves behind."""

import gzip
import io
import random

import httpx
import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
)

from harness import wait_for
from harness.envd import Envd, peak_memory_mib

MIB = 1 << 20
OCTETS = {"Content-Type": "application/octet-stream"}


@pytest.fixture
def envd(node, shared_sandbox):
    with Envd(node, shared_sandbox) as client:
        yield client


@pytest.fixture
def files(shared_sandbox):
    return shared_sandbox.files


@pytest.mark.core
@pytest.mark.sdk
@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["multipart", "octets", "gzip"])
def test_a_file_comes_back_as_it_was_written(files, how):
    for content in [random.Random(1).randbytes(300_000), b"\r\n--", b""]:
        assert files.write("round/trip", io.BytesIO(content), **how).path == "/home/user/round/trip"
        assert files.read("~/round/trip", format="bytes") == content


@pytest.mark.sdk
def test_a_batch_keeps_each_whole_path_whatever_it_holds(files):
    names = ["a/b/ü 世界.txt", 'say "hi"', "back\\slash\\", "semi; filename=x", "100%25+&", "line\nbreak"]
    written = files.write_files([{"path": f"/tmp/batch/{name}", "data": name} for name in names])
    assert [entry.path for entry in written] == [f"/tmp/batch/{name}" for name in names]
    assert [files.read(entry.path) for entry in written] == names


@pytest.mark.sdk
def test_the_user_gives_the_home_and_the_owner_of_all_that_is_made(files):
    files.write("made/by/root", "x", user="root")
    files.write("/opt/made/by/number", "x", user="4242")
    described = [files.get_info(path) for path in ("/root/made", "/root/made/by/root", "/opt/made/by", "/opt")]
    assert [(entry.owner, entry.permissions) for entry in described] == [
        ("root", "drwxr-xr-x"),
        ("root", "-rw-r--r--"),
        ("4242", "drwxr-xr-x"),
        ("root", "drwxr-xr-x"),
    ]
    with pytest.raises(AuthenticationException, match="stranger"):
        files.read("/etc/passwd", user="stranger")


def test_an_upload_writes_in_place_and_replaces_all_metadata(shared_sandbox, files):
    files.write("kept", "a longer text", metadata={"One": "1", "k" * 246: "v" * 3000})
    assert files.get_info("kept").metadata == {"one": "1", "k" * 246: "v" * 3000}
    shared_sandbox.commands.run("chmod 755 kept && ln kept linked")
    files.write("kept", "short", metadata={"three": "3"})
    moved = files.rename("linked", "else/where")
    assert (files.read(moved.path), moved.mode, moved.metadata) == ("short", 0o755, {"three": "3"})


def test_a_large_file_passes_both_ways_in_bounded_memory(shared_sandbox, files, envd):
    content = random.Random(2).randbytes(MIB) * 48
    files.write("large", content)
    assert files.read("large", format="bytes") == content
    packed = gzip.compress(bytes(64 * MIB))
    envd.post("/files?path=large", content=packed, headers={**OCTETS, "Content-Encoding": "gzip"}).raise_for_status()
    assert files.get_info("large").size == 64 * MIB
    files.remove("large")
    assert peak_memory_mib(shared_sandbox) < 16


def test_files_that_misstate_their_size_are_returned_whole(shared_sandbox, files):
    assert files.read("/sys/class/net/lo/mtu") == "65536\n"
    variables = {f"V{number}": "x" * 100_000 for number in range(3)}
    handle = shared_sandbox.commands.run("touch /tmp/started-$$ && read", envs=variables, background=True, stdin=True)
    # While bash starts, it overwrites each "=" in its environment for a moment.
    wait_for(lambda: files.exists(f"/tmp/started-{handle.pid}"))
    environment = files.read(f"/proc/{handle.pid}/environ").split("\0")
    assert all(f"{name}={value}" in environment for name, value in variables.items())
    handle.kill()


def test_a_range_gives_part_of_a_file(files, envd):
    files.write("digits", "0123456789")
    part = envd.get("/files?path=digits", headers={"Range": "bytes=2-4"})
    assert (part.status_code, part.headers["Content-Range"], part.text) == (206, "bytes 2-4/10", "234")
    assert envd.get("/files?path=digits", headers={"Range": "bytes=10-"}).status_code == 416


@pytest.mark.sdk
def test_signed_urls_carry_a_file_both_ways(shared_sandbox):
    upload = httpx.post(shared_sandbox.upload_url("signed ü"), files={"file": ("ignored", b"hello")}, trust_env=False)
    assert upload.json() == [{"name": "signed ü", "path": "/home/user/signed ü", "type": "file"}]
    assert httpx.get(shared_sandbox.download_url("signed ü"), trust_env=False).content == b"hello"


def test_compose_joins_files_or_changes_nothing(files, envd):
    files.write_files([{"path": "parts/1", "data": "one"}, {"path": "parts/2", "data": "two"}])

    def compose(sources, destination):
        return envd.post("/files/compose", json={"source_paths": sources, "destination": destination})

    assert compose(["parts/1", "parts/3"], "parts/all").status_code == 404
    assert compose(["parts/1", "parts/2"], "parts/2").status_code == 400
    assert compose(["parts/1"], "parts").status_code == 400
    assert compose(["parts/2", "parts/1"], "parts/all").json()["path"] == "/home/user/parts/all"
    assert [(entry.name, entry.owner) for entry in files.list("parts")] == [("all", "user")]
    assert files.read("parts/all") == "twoone"


def test_a_bad_upload_names_its_cause_and_leaves_the_file_alone(files, envd):
    files.write("precious", "safe")
    for headers, cause in [
        ({**OCTETS, "Content-Encoding": "gzip"}, "gzip"),
        ({**OCTETS, "Content-Encoding": "br"}, "encoding"),
        ({**OCTETS, "X-Metadata-Big": "x" * 5000}, "4096"),
        ({"Content-Type": "text/plain"}, "content type"),
        ({"Content-Type": "multipart/form-data"}, "boundary"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, "boundary"),
    ]:
        error = envd.post("/files?path=precious", content=b"nonsense" * 50_000, headers=headers).json()
        assert error["code"] == 400 and cause in error["message"]
    assert "path" in envd.post("/files", content=b"x", headers=OCTETS).json()["message"]
    assert files.read("precious") == "safe"


@pytest.mark.sdk
def test_what_is_not_a_regular_file_is_refused_at_once(shared_sandbox, files):
    shared_sandbox.commands.run("mkfifo /tmp/fifo")
    for path in ["/tmp", "/tmp/fifo", "/dev/zero"]:
        with pytest.raises(InvalidArgumentException, match=path):
            files.read(path)
        with pytest.raises(InvalidArgumentException, match=path):
            files.write(path, "x")
    for path in ["/tmp/missing", "/etc/passwd/below"]:
        with pytest.raises(FileNotFoundException):
            files.read(path)
        assert not files.exists(path)


def test_a_full_disk_is_reported_as_such(shared_sandbox, files):
    shared_sandbox.commands.run("mkdir /small && mount -t tmpfs -o size=64k none /small", user="root")
    with pytest.raises(NotEnoughSpaceException):
        files.write("/small/file", bytes(4 * MIB))


@pytest.mark.sdk
def test_folders_are_made_listed_moved_and_removed(shared_sandbox, files):
    assert files.make_dir("tree/b/deep") and not files.make_dir("tree/b")
    files.write("tree/a", "abc")
    with pytest.raises(InvalidArgumentException):
        files.make_dir("tree/a")
    with pytest.raises(InvalidArgumentException):
        files.list("tree/a")
    shared_sandbox.commands.run("ln -s b tree/c && ln -s tree shortcut")
    listed = files.list("shortcut", depth=5)
    assert [entry.path.removeprefix("/home/user/shortcut/") for entry in listed] == ["a", "b", "b/deep", "c"]
    assert (listed[0].type, listed[0].size, listed[1].type) == (FileType.FILE, 3, FileType.DIR)
    assert listed[3].symlink_target == "/home/user/tree/b"
    with pytest.raises(FileNotFoundException):
        files.rename("tree/missing", "never/made")
    with pytest.raises(InvalidArgumentException):
        files.remove("")
    files.remove("tree")
    files.remove("tree")
    assert [files.exists(path) for path in ("tree", "never", "shortcut")] == [False, False, True]


def test_a_long_listing_arrives_whole_and_sorted(shared_sandbox, files):
    shared_sandbox.commands.run("mkdir /dev/shm/many && cd /dev/shm/many && seq 2000 | xargs touch")
    assert [entry.name for entry in files.list("/dev/shm/many")] == sorted(map(str, range(1, 2001)))


@pytest.mark.parametrize("sent", [100_000, 3 * MIB])
def test_an_upload_that_is_cut_off_leaves_the_old_file_and_no_new_one(envd, shared_sandbox, sent):
    def cut_off():
        yield bytes(sent)
        # By then envd has read most of it.
        shared_sandbox.commands.run("sleep 0.5")
        raise ConnectionAbortedError

    folder = f"cut{sent}"
    shared_sandbox.files.write(f"{folder}/old", "good")
    for name in ("old", "new"):
        with pytest.raises(ConnectionAbortedError):
            envd.post("/files", params={"path": f"{folder}/{name}"}, content=cut_off(), headers=OCTETS)
    assert shared_sandbox.commands.run(f"sleep 0.5; ls -A {folder}; cat {folder}/old").stdout == "old\ngood"


def test_a_large_upload_keeps_the_links_and_the_mode_of_the_file_that_it_replaces(shared_sandbox):
    data = random.Random(8).randbytes(3 * MIB)
    shared_sandbox.commands.run("head -c 5M /dev/zero >replaced; chmod 750 replaced; ln replaced other-name")
    shared_sandbox.files.write("replaced", data)
    assert shared_sandbox.files.read("other-name", format="bytes") == data
    assert shared_sandbox.commands.run("stat -c %a replaced").stdout == "750\n"
