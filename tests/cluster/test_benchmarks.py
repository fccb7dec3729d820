"""The benchmarks against a cluster, in runs too small to say anything about speed."""

import json
import os
import subprocess

import pytest

from harness import HOTBED, TARGET

pytestmark = [pytest.mark.cluster, pytest.mark.long]


@pytest.mark.timeout(1200)
def test_the_suite_runs_on_the_host_of_one_runner(fleet, tmp_path):
    runner = fleet.runners[0]
    (tmp_path / "site").mkdir()
    chosen = ["--only", "create,command,pause,fork,rl,growth,functions"]
    chosen += ["--with", f"functions --site {tmp_path}/site --imports json"]
    suite = [TARGET / "release/hotbed-loadtest", "all", "--quick", *chosen, "--out", tmp_path, "--hotbed", HOTBED]
    variables = {**os.environ, **fleet.edges[0].env, "HOTBED_CLUSTER_TOKEN": fleet.token}
    subprocess.run([*runner.within, *suite, "--data-dir", runner.data_dir], env=variables, check=True)
    entries = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert [entry["report"]["nodes"] for entry in entries] == [3] * 7
    assert fleet.http.get("/v2/sandboxes").json() == []
