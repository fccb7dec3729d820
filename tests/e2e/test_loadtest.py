"""The `create` benchmark, in runs too small to say anything about speed."""

import json
import signal
import subprocess

import pytest

from harness import TARGET, wait_for

POOL = "/templates/base/pool"


@pytest.fixture
def benchmark(node):
    """The command, less its sizes. Afterwards the node must be as it was."""
    size = node.http.get(POOL).json()["size"]
    yield [TARGET / "release/hotbed-loadtest", "create", "--data-dir", node.data_dir, "--pool", "1"]
    assert node.http.get(POOL).json()["size"] == size
    assert its_sandboxes(node) == []


def its_sandboxes(node):
    return [entry for entry in node.http.get("/v2/sandboxes").json() if "hotbed-loadtest" in entry.get("metadata", {})]


def test_the_report_counts_every_create_beside_the_baseline(node, benchmark):
    # Three creates at once are more than a pool of one can serve.
    sizes = ["--count", "3", "--rate", "10000", "--baselines", "2"]
    report = json.loads(subprocess.run([*benchmark, *sizes, "--json"], stdout=subprocess.PIPE, check=True).stdout)

    assert report["vmm"].split()[0] == node.vmm
    assert report["emulated"] == (node.vmm == "qemu")
    assert report["guest"] == {"vcpus": 2, "memory_mib": 1024, "disk_mib": 20480}
    assert (report["rate_per_s"], report["pool_size"]) == (10000, 1)
    assert report["host"]["cpu_model"] and report["host"]["cores"] >= 1
    assert (report["hits"], report["misses"]) in [(1, 2), (2, 1)]
    warm = report["create"]["warm"]
    assert report["aim"]["met_at_p50"] == (warm["p50_ms"] < 50 and warm["p50_ratio"] <= 0.25)
    for figures in report["create"], report["first_output"]:
        counts = {name: line["count"] for name, line in figures.items()}
        assert counts == {"baseline": 2, "warm": report["hits"], "all_at_rate": 3, "pool_miss": 2}
        for line in figures.values():
            assert line["p50_ms"] <= line["p99_ms"] <= line["max_ms"]
            assert line["p50_ratio"] == pytest.approx(line["p50_ms"] / figures["baseline"]["p50_ms"])


def test_an_interrupted_run_kills_its_sandboxes_and_puts_the_pool_back(node, benchmark):
    with subprocess.Popen([*benchmark, "--baselines", "1000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        try:
            wait_for(lambda: its_sandboxes(node))
        finally:
            run.send_signal(signal.SIGINT)
        stdout, stderr = run.communicate()
    assert (run.returncode, stdout) == (1, b"")
    assert b"interrupted" in stderr
