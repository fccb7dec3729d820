"""The system that envd sets up as the guest's init, and how it holds up against the guest's own users."""

import time

import pytest
from e2b import CommandExitException, NotFoundException, Sandbox

from harness import SLOWDOWN, wait_for
from harness.envd import Envd


@pytest.fixture
def envd(node, shared_sandbox):
    with Envd(node, shared_sandbox) as client:
        yield client


@pytest.mark.core
def test_each_sandbox_has_its_own_name_time_and_randomness(node):
    script = (
        "echo $E2B_SANDBOX $E2B_SANDBOX_ID $HOSTNAME $(</etc/hostname) $MINE $(getent hosts $HOSTNAME);"
        "echo $EPOCHREALTIME; echo $SRANDOM$SRANDOM"
    )
    random = set()
    for _ in range(2):
        before = time.time()
        with Sandbox.create(envs={"MINE": "mine"}) as sandbox:
            names, clock, drawn = sandbox.commands.run(script).stdout.splitlines()
        name = sandbox.sandbox_id
        assert names == f"true {name} {name} {name} mine 127.0.1.1 {name}"
        assert before - 1 < float(clock) < time.time() + 1
        random.add(drawn)
    assert len(random) == 2


def test_a_new_sandbox_shows_nothing_of_its_rehearsal(node, sandbox):
    assert sandbox.commands.list() == []
    first = sandbox.commands.run("true secret-argument", background=True, envs={"KEY": "secret-value"})
    first.wait()
    for pid in range(first.pid - 20, first.pid):
        with pytest.raises(NotFoundException):
            sandbox.commands.connect(pid)
    logs = node.http.get(f"/sandboxes/{sandbox.sandbox_id}/logs")
    entries = [(entry["message"], entry["fields"].get("pid")) for entry in logs.json()["logEntries"]]
    assert entries == [
        ("sandbox started", None),
        ("process started", str(first.pid)),
        ("process ended", str(first.pid)),
    ]
    assert "secret" not in logs.text


def test_the_guest_has_what_an_image_lacks(shared_sandbox):
    mounts = {line.split()[1]: line.split()[2] for line in shared_sandbox.files.read("/proc/mounts").splitlines()}
    expected = {"/": "ext4", "/dev/shm": "tmpfs", "/dev/pts": "devpts", "/sys": "sysfs", "/sys/fs/cgroup": "cgroup2"}
    assert expected.items() <= mounts.items()
    script = "cat <(echo fd); cut -d' ' -f1 /etc/resolv.conf; getent hosts 127.0.0.1; sudo id -u"
    result = shared_sandbox.commands.run(script)
    assert (result.stdout.split(), result.stderr) == (["fd", "nameserver", "127.0.0.1", "localhost", "0"], "")


def test_the_kernel_loads_a_module_when_it_needs_one(shared_sandbox):
    script = "mkdir /a /b /c && mount -t overlay -o lowerdir=/a:/b none /c && stat -f -c %T /c"
    assert shared_sandbox.commands.run(script, user="root").stdout == "overlayfs\n"


def test_an_image_without_bash_gets_its_sh(sandbox):
    sandbox.files.remove("/usr/bin/bash")
    assert sandbox.commands.run("readlink /proc/$$/exe").stdout == "/usr/bin/dash\n"


def test_orphans_are_reaped(shared_sandbox):
    orphan = shared_sandbox.commands.run("setsid sleep 0.2 >/dev/null 2>&1 & echo $!").stdout
    wait_for(lambda: not shared_sandbox.files.exists(f"/proc/{int(orphan)}"))


def test_a_user_inside_the_guest_cannot_reach_envd(shared_sandbox):
    script = """
import socket

def answer(address, port, request):
    try:
        with socket.create_connection((address, port), timeout=30) as connection:
            connection.sendall(request)
            return connection.recv(100)
    except ConnectionError:
        return b""

for address in "127.0.0.1", "198.18.0.2":
    print(answer(address, 49983, b"GET /health HTTP/1.0\\r\\n\\r\\n"), answer(address, 49982, b'{"op":"ping"}\\n'))
"""
    shared_sandbox.files.write("knock.py", script)
    assert shared_sandbox.commands.run("python3 knock.py").stdout.split() == ["b''"] * 4


def test_envd_answers_while_commands_take_all_cpu_and_memory(sandbox):
    spinners = sandbox.commands.run("for i in {1..16}; do while :; do :; done & done; echo on; wait", background=True)
    next(iter(spinners))
    sandbox.files.write("busy", "still here")
    assert sandbox.files.read("busy") == "still here"
    assert spinners.kill()

    script = "import mmap; held = [mmap.mmap(-1, 1 << 25, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) for _ in range(64)]"
    hog = sandbox.commands.run(f"exec python3 -c '{script}'", background=True, timeout=240 * SLOWDOWN)
    wait_for(lambda: sandbox.is_running() and not sandbox.commands.list(), timeout=240)
    with pytest.raises(CommandExitException, match="-1"):
        hog.wait()
    events = dict(line.split() for line in sandbox.files.read("/sys/fs/cgroup/users/memory.events").splitlines())
    assert int(events["max"]) > 0 and events["oom_kill"] == "1"
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_metrics_are_sampled_as_time_passes(shared_sandbox, envd):
    samples = wait_for(lambda: len(found := shared_sandbox.get_metrics()) >= 2 and found)
    assert samples[0].timestamp < samples[1].timestamp
    now = envd.get("/metrics").json()
    assert now["cpu_count"] == int(shared_sandbox.commands.run("nproc").stdout)
    assert 0 < now["mem_used"] < now["mem_total"] == samples[0].mem_total
    assert 0 < now["disk_used"] < now["disk_total"] and 0 <= now["cpu_used_pct"] <= 100


def test_the_plain_routes_answer_and_a_browser_may_use_them(shared_sandbox, envd):
    assert envd.get("/health").status_code == 204
    assert envd.post("/init", json={}).json()["code"] == 404
    assert envd.delete("/files").json()["code"] == 405
    variables = envd.get("/envs", headers={"Origin": "http://localhost"})
    assert variables.json()["E2B_SANDBOX_ID"] == shared_sandbox.sandbox_id
    assert variables.headers["Access-Control-Allow-Origin"] == "*"
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = envd.options("/files", headers={"Origin": "http://localhost", **asked})
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
