"""Has this release fill a data directory, and keeps it beside this file with what the API said of it.

docs/testing.md says how to run it. The keys in the archive were made for it, and open nothing else.
"""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from e2b import Template

from harness import HOTBED, TARGET, Node, builds, functions

# What changes by itself, or with the node's own `base`.
FLEETING = {"nextRuns", "instances", "warm", "usage", "pending"}


def lasting(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: lasting(part) for name, part in value.items() if name not in FLEETING}
    return [lasting(part) for part in value] if isinstance(value, list) else value


def fill(node: Node) -> list[str]:
    """Returns the routes that show what it has stored."""

    def post(path: str, **body: object) -> Any:
        reply = node.http.post(path, json=body)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    post("/tenants", name="acme", quotas={"sandboxes": 20, "storedBytes": 1 << 30})
    post("/keys", name="ci", tenant="acme")
    post("/access-keys", name="lambda")
    post("/webhooks", url="http://127.0.0.1:1/hook", events=["build.failed"])
    built = builds.build(node, Template().from_template("base").set_envs({"A": "b"}).run_cmd("echo 1 >one"), "built")
    post("/templates/tags", target="built", tags=["v1"])
    token = functions.folder({"token": "made up"}) / "token"
    functions.Function(node, "secretive").deploy(functions.server(), *functions.SERVE, "--secret", f"TOKEN=@{token}")

    network = {"denyOut": ["203.0.113.0/24"], "allowOut": ["*.example.com"], "allowPublicTraffic": False}
    settings = {"metadata": {"é": "a b"}, "envVars": {"A": "b"}, "network": network, "autoResume": {"enabled": True}}
    first = post("/v2/sandboxes", templateID="built:v1", **settings)["sandboxID"]
    post(f"/sandboxes/{first}/snapshots", name="taken:one")
    post(f"/sandboxes/{first}/snapshots", memory=False)
    child = post(f"/sandboxes/{first}/fork", timeout=300)[0]["sandbox"]["sandboxID"]
    post(f"/sandboxes/{first}/pause", durability="committed")
    post(f"/sandboxes/{child}/pause", durability="committed", memory=False)
    return [
        *("/v2/sandboxes", f"/sandboxes/{first}", f"/sandboxes/{child}", "/snapshots", "/tenants", "/webhooks"),
        *("/keys", "/keys?tenant=acme", "/access-keys", "/functions", "/functions/secretive/versions"),
        *("/templates/built", "/templates/built/tags", f"/templates/built/builds/{built.id}/status"),
    ]


def main() -> None:
    version = subprocess.check_output([HOTBED, "--version"], text=True).split()[1]
    archive = Path(__file__).with_name(f"{version}.tar.gz")
    assert not archive.exists(), f"{archive} is what release {version} wrote, and must stay so"
    with contextlib.closing(Node(env={"HOTBED_POOL_MANAGER_POOL_SIZE": "0"})) as node:
        node.start()
        routes = fill(node)
        node.stop()
        node.start()
        seen = {route: lasting(node.http.get(route).raise_for_status().json()) for route in routes}
        assert node.stop() == 0
        (node.home / "seen.json").write_text(json.dumps(seen, indent=1))
        sums = subprocess.check_output([TARGET / "release/examples/shrink", node.data_dir])
        (node.home / "sums.json").write_bytes(sums)
        for name in ("run", "uploads"):
            shutil.rmtree(node.data_dir / name, ignore_errors=True)
        subprocess.check_call(["tar", "--sparse", "-czf", archive, "data", "seen.json", "sums.json"], cwd=node.home)


if __name__ == "__main__":
    main()
