"""E2B's build flow, through the unmodified SDK."""

import contextlib
import random

import httpx
import pytest
from e2b import BuildException, Template, wait_for_port

from harness import Node, host, images, wait_for
from harness.builds import begin, build, create, has_logged, output, start, status
from harness.registry import Registry

UNIQUE = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture(scope="module")
def own():
    with contextlib.closing(Node()) as node:
        node.start()
        node.fill_pool(0)
        yield node


@pytest.fixture(scope="module")
def registry():
    with Registry() as registry:
        yield registry


@pytest.mark.sdk
def test_every_kind_of_step_shapes_the_template_and_its_server_is_already_up(own, tmp_path):
    (tmp_path / "site/deep").mkdir(parents=True)
    (tmp_path / "site/index.html").write_text("served")
    (tmp_path / "site/deep/more.txt").write_text("more")
    (tmp_path / "tool.sh").write_text("echo tool")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .run_cmd("whoami > /tmp/first; echo to the log; echo also >&2; sleep 1000 &")
        .set_user("root")
        .set_envs({"WORD": "one", "PATH": "/opt/bin:$PATH"})
        .set_envs({"WORDS": "$WORD two"})
        .copy("tool.sh", "/opt/bin/", mode=0o755)
        .set_user("app")
        .set_workdir("/srv")
        .set_workdir("www")
        .copy("site", ".")
        .run_cmd('echo "$WORDS $(whoami) $PWD $(tool.sh)" > seen')
        .set_start_cmd("echo $WORDS > started; exec python3 -m http.server 8000", wait_for_port(8000))
    )
    done = build(own, template, "steps")
    assert {"to the log", "also"} <= set(done.log)
    assert own.http.get("/templates/steps/pool").json()["warm"] == 0
    wait_for(lambda: not host.vmms(own.pid))

    with create(own, "steps") as sandbox:
        routed = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
        assert httpx.get(own.url, headers=routed, trust_env=False, timeout=60).text == "served"
        assert output(sandbox, "whoami; pwd; echo [$WORD]; cat /tmp/first seen started deep/more.txt").split("\n") == [
            *["app", "/srv/www", "[]", "user", "one two app /srv/www tool", "one two", "more"]
        ]
        assert output(sandbox, "stat -c '%U %a' index.html /opt/bin/tool.sh") == "app 644\nroot 755"
        assert output(sandbox, "nproc; pgrep -c sleep || true") == "1\n0"
        assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 512)
    wait_for(lambda: own.http.get("/templates/steps/pool").json()["warm"] >= 1, 120)

    # Another size boots the same disk, and runs the start command again.
    with start(own, "/v2/sandboxes", {"templateID": "steps", "cpuCount": 2, "memoryMB": 768}) as larger:
        assert output(larger, "nproc; curl -s localhost:8000") == "2\nserved"
        assert 650 << 10 < int(output(larger, "awk '/MemTotal/ {print $2}' /proc/meminfo")) <= 768 << 10
        boot = output(larger, "stat -c %y started")
    with start(own, "/v2/sandboxes", {"templateID": "steps", "cpuCount": 2, "memoryMB": 768}) as again:
        assert output(again, "stat -c %y started") == boot
        assert again.get_info().memory_mb == 768
    own.http.delete("/templates/steps").raise_for_status()


def test_a_rebuild_repeats_only_what_changed_and_a_failed_one_changes_nothing(own, registry, tmp_path):
    image = registry.push(images.busybox(env={"FROM_IMAGE": "yes"}), "cache")

    def template(text, last="true"):
        (tmp_path / "input").write_text(text)
        made = Template(file_context_path=tmp_path).from_image(image).run_cmd(f"{UNIQUE} > ~/before")
        return made.copy("input", "input").run_cmd(f"{UNIQUE} > ~/after; test $FROM_IMAGE = yes").run_cmd(last)

    def contents(name="cache"):
        with create(own, name) as sandbox:
            return output(sandbox, "cat before after input").split("\n")

    first = build(own, template("one"), "cache")
    before, after, _ = contents()
    with create(own, "cache") as survivor:
        second = build(own, template("two"), "cache")
        assert output(survivor, "cat input") == "one"
    assert second.template_id == first.template_id
    assert [line.split()[1] for line in second.lines("CACHED")] == ["[1/4]"]
    changed = contents()
    assert (changed[0], changed[2]) == (before, "two") and changed[1] != after

    snapshots = set(host.files(own.data_dir / "snapshots"))
    with pytest.raises(BuildException, match="exit.* 7") as failure:
        build(own, template("two", "echo last words; exit 7"), "cache")
    assert "step 4" in str(failure.value).lower()
    assert contents() == changed
    assert set(host.files(own.data_dir / "snapshots")) <= snapshots

    # A template on top of it sees its files and its image's variables.
    child = Template().from_template("cache").run_cmd("echo $FROM_IMAGE >> input")
    build(own, child, "cache-child", min_free_disk_mb=22 << 10)
    with create(own, "cache-child") as sandbox:
        assert output(sandbox, "cat before input") == f"{before}\ntwoyes"
        assert int(output(sandbox, "df -m / | awk 'END {print $4}'")) >= 22 << 10

    assert not build(own, template("two"), "cache", skip_cache=True).lines("CACHED")
    assert contents()[0] != before


def test_images_with_one_base_download_and_store_it_once(own, registry):
    shared = images.layer(images.file("shared", random.Random(1).randbytes(48 << 20)), compression="plain")
    names = [
        registry.push(images.busybox(shared, images.layer(images.file("own", word))), word) for word in ("a", "b", "c")
    ]

    def copies():
        marker = shared.blob.data[(24 << 20) + 512 :][:4096]
        large = [path for path in (own.data_dir / "layers").glob("*.data") if path.stat().st_blocks >= 48 << 11]
        return sum(_holds(path, marker) for path in large)

    paths = [begin(own, Template().from_image(name), f"task-{name[-1]}") for name in names]
    wait_for(lambda: all(status(own, path)["status"] in ("ready", "error") for path in paths), 240)
    for word in "abc":
        with create(own, f"task-{word}") as sandbox:
            assert output(sandbox, "cat /own; stat -c ' %s' /shared") == f"{word} {48 << 20}"
    assert registry.sent(shared.blob.digest) == len(shared.blob.data)
    assert copies() == 1


def _holds(path, block):
    with path.open("rb") as file:
        return any(block in piece for piece, _ in zip(iter(lambda: file.read(16 << 20), b""), range(32), strict=False))


def test_a_dockerfile_from_windows_builds_as_a_clean_one_does(own, registry, tmp_path):
    image = registry.push(images.busybox(), "windows")
    text = f'FROM {image}\nENV A="x y"\nWORKDIR /app\nRUN echo "$A" \\\n  z > out && {UNIQUE} >> out\n'
    seen = []
    for name, data in {
        "clean": text.encode(),
        "windows": b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    }.items():
        (tmp_path / "Dockerfile").write_bytes(data)
        build(own, Template(file_context_path=tmp_path).from_dockerfile(str(tmp_path / "Dockerfile")), name)
        with create(own, name) as sandbox:
            seen.append(sandbox.files.read("/app/out"))
    assert seen[0].startswith("x y z\n") and seen[1] == seen[0]


def test_a_start_command_that_fails_fails_the_build_and_logs_show_while_a_step_runs(own, registry):
    image = registry.push(images.busybox(), "failing")
    path = begin(own, Template().from_image(image).set_start_cmd("echo cannot bind; exit 3", "false"), "failing")
    wait_for(lambda: status(own, path)["status"] == "error", 240)
    reason = status(own, path)["reason"]
    assert reason["step"] == "finalize" and "start command failed" in reason["message"]
    assert has_logged(own, path, "cannot bind")
    assert not Template.exists("failing:default", **own.sdk)

    path = begin(own, Template().from_image(image).run_cmd("echo under way; sleep 1000"), "failing")
    wait_for(lambda: has_logged(own, path, "under way"), 240)
    assert status(own, path)["status"] == "building"
    own.http.delete(path.removesuffix("/status")).raise_for_status()
    wait_for(lambda: status(own, path)["status"] == "error")
    assert status(own, path)["reason"]["step"] == "1"


def test_a_template_from_a_snapshot_has_what_its_guest_had_not_written_out(own):
    with create(own, "base") as sandbox:
        sandbox.files.write("unsynced", "kept")
        snapshot = sandbox.create_snapshot()
    build(own, Template().from_template(snapshot.snapshot_id).run_cmd("cp unsynced copied"), "from-snapshot")
    with create(own, "from-snapshot") as sandbox:
        assert output(sandbox, "cat copied") == "kept"


def test_a_build_whose_runner_or_pool_manager_is_killed_leaves_nothing_and_the_old_version_serves(cluster, registry):
    image = registry.push(images.busybox(), "interrupted")
    cluster.fill_pool(0)
    build(cluster, Template().from_image(image).run_cmd("echo old > version"), "interrupted")
    cluster.http.put("/templates/interrupted/pool", json={"size": 0}).raise_for_status()
    slow = Template().from_image(image).run_cmd("echo old > version").run_cmd("echo new | tee version; sleep 1000")

    def kept():
        return {name for folder in ("snapshots", "layers", "run/vms") for name in host.files(cluster.data_dir / folder)}

    wait_for(lambda: not host.files(cluster.data_dir / "run/vms").keys() - {""})
    before, vmms = kept(), len(host.vmms())
    for role in ("runner", "pool-manager"):
        path = begin(cluster, slow, "interrupted")
        wait_for(lambda path=path: has_logged(cluster, path, "new"), 240)
        cluster.restart(role)
        wait_for(lambda path=path: status(cluster, path)["status"] == "error")
        assert status(cluster, path)["reason"]["step"] == "2"
        wait_for(lambda: kept() <= before and len(host.vmms()) <= vmms)
        with create(cluster, "interrupted") as sandbox:
            assert output(sandbox, "cat version") == "old"
