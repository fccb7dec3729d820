"""E2B's JavaScript SDK and its CLI, unmodified."""

import json
import re
import shutil

import pytest

from harness import ROOT, TARGET, wait_for

MODULES = TARGET / "js/node_modules"
NODE_20 = TARGET / "node-20/bin/node"
NODE_22 = TARGET / "node-22/bin/node"


@pytest.fixture(params=[(NODE_20, "e2b"), (NODE_22, "e2b-newest")], ids=["node-20", "node-22"])
def run_js(request, node, tmp_path):
    """Runs a script in a project that has the newest SDK that this Node can run."""
    runtime, package = request.param
    (tmp_path / "node_modules").mkdir()
    (tmp_path / "node_modules/e2b").symlink_to(MODULES / package)

    def run(script, *flags):
        done = node.run(runtime, *flags, shutil.copy(ROOT / script, tmp_path))
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    return run


def test_the_js_example_runs_in_a_guest(run_js):
    assert re.fullmatch(r"Linux [a-z0-9]{20} .*cloud.*\n42\n\n", run_js("examples/hello.mjs"))


@pytest.mark.cluster_too
def test_the_js_sdk_passes_its_main_flows(run_js):
    report = run_js("tests/js/sdk.test.mjs", "--test-reporter=tap")
    written = len(re.findall(r"^test\(", (ROOT / "tests/js/sdk.test.mjs").read_text(), re.MULTILINE))
    assert f"\n# pass {written}\n" in report


def test_e2bs_cli_takes_a_sandbox_through_its_life(node):
    def e2b(*args, input=b"", code=0):
        done = node.run(NODE_20, MODULES / ".bin/e2b", *args, input=input)
        assert done.returncode == code, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    def listed():
        return [entry["sandboxId"] for entry in json.loads(e2b("sandbox", "list", "--format", "json"))]

    created = e2b("sandbox", "create", "--detach", "base")
    (sandbox_id,) = set(re.findall(r"\b[a-z0-9]{20}\b", created))
    assert sandbox_id in listed()
    assert json.loads(e2b("sandbox", "info", "--format", "json", sandbox_id))["state"] == "running"
    assert e2b("sandbox", "exec", sandbox_id, "tr a-z A-Z; exit 3", input=b"quiet", code=3) == "QUIET"
    assert "exit status 3" in e2b("sandbox", "logs", sandbox_id)
    wait_for(lambda: "memTotal" in e2b("sandbox", "metrics", "--format", "json", sandbox_id))
    assert "base" in e2b("template", "list")

    e2b("sandbox", "kill", sandbox_id)
    assert node.http.get(f"/sandboxes/{sandbox_id}").status_code == 404
