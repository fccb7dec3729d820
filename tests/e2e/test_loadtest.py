"""The benchmarks, in runs too small to say anything about speed."""

import json
import os
import signal
import subprocess
import tempfile

import pytest

from harness import TARGET, wait_for
from harness.setup import NODE_VARIABLES

LOADTEST = TARGET / "release/hotbed-loadtest"
POOL = "/templates/base/pool"


@pytest.fixture
def benchmark(node):
    """The command, less its benchmark. Afterwards the node must be as it was."""
    size = node.http.get(POOL).json()["size"]
    yield [LOADTEST, "--data-dir", node.data_dir]
    assert node.http.get(POOL).json()["size"] == size
    assert its_sandboxes(node) == []
    assert "loadtest" not in node.http.get("/snapshots").text


def report_of(benchmark, *args, env=None):
    return json.loads(subprocess.check_output([*benchmark, *args, "--json"], env=env))


def its_sandboxes(node):
    return [entry for entry in node.http.get("/v2/sandboxes").json() if "hotbed-loadtest" in entry.get("metadata", {})]


def test_the_report_counts_every_create_beside_the_baseline(node, benchmark):
    # Three creates at once are more than a pool of one can serve.
    report = report_of(benchmark, "create", "--pool", "1", "--count", "3", "--rate", "10000", "--baselines", "2")

    assert report["vmm"].split()[0] == node.vmm
    assert report["emulated"] == (node.vmm == "qemu")
    assert report["guest"] == {"vcpus": 2, "memory_mib": 1024, "disk_mib": 20480}
    assert (report["rate_per_s"], report["pool_size"]) == (10000, 1)
    assert report["host"]["cpu_model"] and report["host"]["cores"] >= 1
    assert (report["hits"], report["misses"]) in [(1, 2), (2, 1)]
    warm = report["create"]["warm"]
    assert report["aims"][0]["met"] == (warm["p50_ms"] <= max(10, 0.1 * report["create"]["baseline"]["p50_ms"]))
    assert report["aim"]["met_at_p50"] == (warm["p50_ms"] < 50 and warm["p50_ratio"] <= 0.25)
    for figures in report["create"], report["first_output"]:
        counts = {name: line["count"] for name, line in figures.items()}
        assert counts == {"baseline": 2, "warm": report["hits"], "all_at_rate": 3, "pool_miss": 2}
        for line in figures.values():
            assert line["p50_ms"] <= line["p99_ms"] <= line["max_ms"]
            assert line["p50_ratio"] == pytest.approx(line["p50_ms"] / figures["baseline"]["p50_ms"])


@pytest.mark.long
def test_the_pause_report_has_every_stage_beside_the_baseline(benchmark):
    report = report_of(benchmark, "pause", "--dirty", "4", "--rounds", "1")
    [size] = report["sizes"]
    assert (size.pop("dirty_mib"), report["guest"]["memory_mib"]) == (4, 1024)
    # A capture this small may be over before the resume that aims at its middle.
    assert (size.pop("resume_mid_capture") or {"count": 1})["count"] == 1
    once = ["to_local", "to_committed", "resume_lingering", "resume_from_disk", "baseline"]
    assert {name: times["count"] for name, times in size.items()} == {"pause": 3, **dict.fromkeys(once, 1)}
    ratio = size["resume_from_disk"]["p50_ms"] / size["baseline"]["p50_ms"]
    expected = [size["pause"]["max_ms"], size["resume_lingering"]["max_ms"], ratio]
    assert [aim["measured"] for aim in report["aims"]] == pytest.approx(expected)


@pytest.mark.long
def test_the_fork_report_has_every_case_and_can_be_compared_with(benchmark, tmp_path):
    sizes = ["fork", "--dirty", "4", "--rounds", "1"]
    first = report_of(benchmark, *sizes, "--disk", "4", "--children", "2", "--save", tmp_path / "first.json")
    cases = first["cases"]
    assert [(case["children"], case["disk_mib"]) for case in cases] == [(0, 0), (1, 0), (2, 0), (0, 4), (1, 4)]
    assert all(case["stopped"]["count"] == 1 and case["captured_mib"] >= 4 for case in cases)
    assert first["bare"]["captured_mib"] >= 4
    assert first["aims"][-1]["measured"] == cases[1]["stopped"]["p50_ms"] / first["bare"]["stopped"]["p50_ms"]
    assert [case["children"] for case in cases if case["sharing"]] == [2]
    assert 0 < cases[2]["sharing"]["pss_mib"] < cases[2]["sharing"]["rss_mib"]

    second = report_of(benchmark, *sizes, "--disk", "0", "--children", "1", "--against", tmp_path / "first.json")
    growth = [second["cases"][n]["stopped"]["p50_ms"] / cases[n]["stopped"]["p50_ms"] for n in range(2)]
    assert [aim["measured"] for aim in second["aims"]] == pytest.approx(growth)


@pytest.mark.parametrize("args", [["create", "--baselines", "1000"], ["pause", "--dirty", "0", "--rounds", "1000"]])
@pytest.mark.long
def test_an_interrupted_run_leaves_the_node_as_it_was(node, benchmark, args):
    with subprocess.Popen([*benchmark, *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        try:
            state = "paused" if args[0] == "pause" else "running"
            wait_for(lambda: state in [entry["state"] for entry in its_sandboxes(node)])
        finally:
            run.send_signal(signal.SIGINT)
        stdout, stderr = run.communicate()
    assert (run.returncode, stdout) == (1, b"")
    assert b"interrupted" in stderr


@pytest.mark.long
def test_the_disk_report_has_every_load_beside_the_baseline(tmp_path):
    sizes = ["--size", "8", "--run-ms", "20", "--rounds", "1", "--jobs", "2", "--scratch", tmp_path]
    report = report_of([LOADTEST], "disk", *sizes)
    loads = {"read": 1 << 20, "random_read": 4096, "write": 1 << 20, "random_write": 4096}
    cases = report["cases"]
    assert [(case["layers"], case["load"], case["request_bytes"]) for case in cases] == [
        (layers, *load) for layers in (1, 16) for load in loads.items()
    ]
    ratios = [case["store_mib_per_s"] / case["baseline_mib_per_s"] for case in cases]
    assert [aim["measured"] for aim in report["aims"]] == pytest.approx(ratios)
    assert report["baseline"].startswith("qemu-storage-daemon")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_lazy_report_counts_what_each_kind_of_start_fetched():
    # Short, because the paths of sockets are.
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)
        sizes = ["--size", "64", "--rounds", "1", "--mbit", "0", "--scratch", scratch]
        report = report_of([LOADTEST], "lazy", *sizes, env={**os.environ, **NODE_VARIABLES})
        assert os.listdir(scratch) == []
    [link] = report["links"]
    lazy, baseline, whole = link["lazy"], link["baseline"], report["template_mib"]
    assert link["shape"] is None
    assert 0 < lazy["fetched_mib"] < baseline["fetched_mib"] - 48
    assert 64 < baseline["fetched_mib"] < whole
    expected = [100 * lazy["fetched_mib"] / baseline["fetched_mib"], baseline["imported_s"] / lazy["imported_s"]]
    assert [aim["measured"] for aim in report["aims"]] == pytest.approx(expected)


@pytest.mark.timeout(600)
@pytest.mark.long
def test_the_functions_report_has_each_kind_of_start_and_a_burst_of_50_and_a_deploy_fail_nothing(
    node, benchmark, tmp_path
):
    (tmp_path / "heavy.py").touch()
    small = ["--site", tmp_path, "--imports", "heavy", "--rounds", "1", "--baselines", "1", "--rate", "5"]
    report = report_of(benchmark, "functions", *small)
    assert [report[name]["count"] for name in ("boot_and_init", "restore", "pool", "paused", "running")] == [1] * 4 + [
        10
    ]
    assert (report["burst_from_zero"]["answered"]["count"], report["load_with_deploy"]["versions"]) == (50, [1, 3])
    gain, added = report["boot_and_init"]["p50_ms"] / report["restore"]["p50_ms"], report["pool"]["p50_ms"]
    assert [aim["measured"] for aim in report["aims"]] == pytest.approx(
        [gain, added - report["running"]["p50_ms"], 0, 0]
    )
    assert node.http.get("/functions").json() == []


def test_on_steady_demand_a_pool_hits_99_in_100_with_at_most_twice_the_best_fixed_size():
    report = report_of([LOADTEST], "pools")
    assert [aim["met"] for aim in report["aims"]] == [True] * 6
    daily = report["demands"][-1]
    assert daily["following"]["idle_mib"] < daily["best_fixed"]["idle_mib"]


def test_the_scale_report_has_every_sandbox_that_the_simulated_runners_were_given(tmp_path):
    sizes = ["--nodes", "2,60", "--per-node", "10", "--timed", "100", "--idle-s", "1"]
    report = report_of([LOADTEST], "scale", *sizes, "--scratch", tmp_path)
    rows = [(row["nodes"], row["sandboxes"], row["times"]["count"]) for row in report["rows"]]
    assert rows == [(2, 10, 10), (2, 20, 10), (60, 100, 100), (60, 600, 100)]
    assert all(row["reports_per_s"] > 0 for row in report["rows"]) and len(report["aims"]) == 2
    assert list(tmp_path.iterdir()) == []


def test_the_suite_reports_each_benchmark_beside_its_baseline_and_goes_on_after_one_that_fails(benchmark, tmp_path):
    missing = f"functions --site {tmp_path}/<i>missing"
    chosen = ["--only", "command,growth,functions,pools", "--with", "growth --count 2 --rate 2", "--with", missing]
    done = subprocess.run([*benchmark, "all", "--quick", *chosen, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "these failed: functions" in done.stderr, done.stderr
    command, growth, functions, pools = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert "<i>missing" in functions["error"] and pools["report"]["demands"]

    edge, direct = (command["report"][way]["command"] for way in ("edge", "direct"))
    [aim] = command["report"]["aims"]
    assert (edge["count"], direct["count"], aim["measured"]) == (20, 20, edge["p50_ms"] - direct["p50_ms"])
    assert (aim["beside"]["figure"], aim["beside"]["baseline"]) == (edge["p50_ms"], direct["p50_ms"])
    counts = [(row["baseline"]["count"], row["more_templates"]["count"]) for row in growth["report"]["operations"]]
    assert counts == [(4, 2), (80, 40), (80, 40), (80, 40)]

    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 5 and "&lt;i&gt;missing" in page and "<i>" not in page
    assert ("under emulation" in page) == command["report"]["emulated"]


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_benchmarks_with_nodes_of_their_own_leave_nothing():
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as out:
        os.chmod(scratch, 0o755)
        chosen = ["--new-node", "--quick", "--only", "ram,rl,peers", "--scratch", scratch, "--out", out]
        entries = report_of([LOADTEST], "all", *chosen, env={**os.environ, **NODE_VARIABLES})["benchmarks"]
        assert os.listdir(scratch) == []
    ram, rl, peers = (entry["report"] for entry in entries)
    assert (ram["guest"]["memory_mib"], len(ram["aims"])) == (4096, 2)
    assert [rl[way]["whole"]["count"] for way in ("forked", "booted")] == [2, 2]
    alone, apart, together = (case["from_s3_mib"] for case in peers["cases"])
    assert alone > 8 and together < apart
