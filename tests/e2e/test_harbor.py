"""Harbor, unchanged, on the task in examples/harbor."""

import json
import os
import subprocess

import pytest

from harness import FIXTURES, ROOT, debian
from harness.registry import Registry


def run_task(node, agent):
    """Runs the task as its README says, and returns the reward."""
    variables = {
        **node.env,
        "PATH": os.environ["PATH"],
        "HOME": str(node.home),
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    task, folder = ROOT / "examples/harbor/sales-report", node.home / agent
    folder.mkdir()
    command = [FIXTURES / "harbor/venv/bin/harbor", "run", "--path", task, "--env", "e2b", "--agent", agent]
    done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [trial] = [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]
    assert not trial["exception_info"], trial["exception_info"]["exception_traceback"]
    return trial["verifier_result"]["rewards"]["reward"]


@pytest.mark.timeout(900)
def test_harbor_builds_a_task_once_and_rewards_only_its_solution(new_node):
    with Registry() as registry:
        registry.push(debian.image(), "hub/library/debian:trixie-slim")
        mirror = f'[builds]\nimages = {{ "docker.io" = "{registry.host}/hub" }}\n'
        node = new_node(f"[pool_manager]\npool_size = 0\n{mirror}{registry.settings}")
        assert run_task(node, "oracle") == 1

    assert run_task(node, "nop") == 0
    [template] = [found for found in node.http.get("/templates").json() if found["names"][0].startswith("harbor-")]
    assert [template[key] for key in ("buildCount", "spawnCount", "cpuCount", "memoryMB")] == [1, 2, 1, 512]
    assert node.http.get("/v2/sandboxes").json() == []
