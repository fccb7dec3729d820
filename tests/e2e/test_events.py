"""Lifecycle events of real sandboxes: streamed through the edge, posted to a webhook, and shown by the CLI."""

import json
import subprocess

import pytest
from e2b import Sandbox
from standardwebhooks import Webhook, WebhookVerificationError

from harness import HOTBED, wait_for
from harness.telemetry import Receiver


def until_ended(lines, sandbox):
    events = []
    for event in (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith(("data: ", "{"))):
        events += [event] if event["data"].get("sandboxID") == sandbox.sandbox_id else []
        if events and events[-1]["type"] == "sandbox.ended":
            return events
    raise AssertionError(f"the stream ended after {events}")


def test_a_sandboxs_life_is_streamed_posted_with_a_signature_and_followed(node):
    with (
        Receiver(503) as receiver,
        node.http.stream("GET", "/events", headers={"Accept": "text/event-stream"}) as stream,
    ):
        made = json.loads(node.cli("webhook", "create", f"{receiver.url}/hook?token=t").stdout)
        sandbox = Sandbox.create(metadata={"run": "<b>7</b>"})
        with subprocess.Popen(
            [HOTBED, "events", "-f", sandbox.sandbox_id], stdout=subprocess.PIPE, text=True
        ) as follower:
            try:
                node.http.post(
                    f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": "committed"}
                ).raise_for_status()
                sandbox.connect()
                sandbox.kill()
                followed = until_ended(follower.stdout, sandbox)
            finally:
                follower.terminate()
        events = until_ended(stream.iter_lines(), sandbox)
        life = ["created", "paused", "committed", "resumed", "ended"]
        assert [event["type"] for event in events] == [f"sandbox.{step}" for step in life] and followed == events
        assert events[-1]["data"]["reason"] == "killed" and events[-1]["data"]["metadata"] == {"run": "<b>7</b>"}

        wait_for(lambda: json.loads(node.cli("webhook", "ls").stdout)[0]["pending"] == 0)
        node.cli("webhook", "rm", made["webhookID"])
    posted = [Webhook(made["secret"]).verify(body, headers) for _, headers, body in receiver.posts]
    assert all(event in posted for event in events) and posted.count(posted[0]) == 2
    path, headers, body = receiver.posts[0]
    assert path == "/hook?token=t"
    with pytest.raises(WebhookVerificationError):
        Webhook(made["secret"]).verify(body + b" ", headers)
    key = made["secret"].removeprefix("whsec_")
    assert (
        not any(key.encode() in file.read_bytes() for file in node.data_dir.glob("catalog.db*")) and key not in node.log
    )
