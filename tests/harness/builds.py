"""Builds templates through the SDK, and starts sandboxes from images."""

from dataclasses import dataclass, field
from typing import Any

from e2b import Sandbox, Template
from e2b.template.main import TemplateClass

from .node import Node
from .setup import SLOWDOWN

# Small guests boot and are captured sooner.
SMALL = {"cpu_count": 1, "memory_mb": 512}


@dataclass
class Build:
    """A build that succeeded."""

    id: str = ""
    template_id: str = ""
    log: list[str] = field(default_factory=list)

    def lines(self, text: str) -> list[str]:
        return [line for line in self.log if text in line]


def build(node: Node, template: TemplateClass, name: str, **options: Any) -> Build:
    done = Build()
    options = {**SMALL, **node.sdk, **options}
    info = Template.build(template, name, on_build_logs=lambda entry: done.log.append(entry.message), **options)
    done.id, done.template_id = info.build_id, info.template_id
    return done


def begin(node: Node, template: TemplateClass, name: str) -> str:
    """Starts a build, and returns the path of its status."""
    options: dict[str, Any] = {**SMALL, **node.sdk}
    info = Template.build_in_background(template, name, **options)
    return f"/templates/{info.template_id}/builds/{info.build_id}/status"


def status(node: Node, path: str) -> Any:
    return node.http.get(path, params={"limit": 100}).raise_for_status().json()


def has_logged(node: Node, path: str, line: str) -> bool:
    return any(entry["message"] == line for entry in status(node, path)["logEntries"])


def create(node: Node, template: str) -> Sandbox:
    options: dict[str, Any] = node.sdk
    return Sandbox.create(template, timeout=600 * SLOWDOWN, **options)


def start(node: Node, path: str, body: dict[str, object]) -> Sandbox:
    """Creates a sandbox by a call that may have to build first."""
    reply = node.http.post(path, json={"timeout": 600 * SLOWDOWN, **body}, timeout=280 * SLOWDOWN)
    assert reply.status_code == 201, reply.text
    options: dict[str, Any] = node.sdk
    sandbox: Sandbox = Sandbox.connect(reply.json()["sandboxID"], **options)
    return sandbox


def output(sandbox: Sandbox, command: str, user: str | None = None) -> str:
    return sandbox.commands.run(command, user=user, timeout=120 * SLOWDOWN).stdout.strip()
