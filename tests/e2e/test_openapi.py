"""The OpenAPI document, held against a validator and against what a real node takes and answers."""

import json
import re

import httpx
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate


@pytest.fixture(scope="module")
def document(node):
    return httpx.get(f"{node.url}/openapi.json", trust_env=False).raise_for_status().json()


def test_the_document_is_valid_and_each_reference_leads_somewhere(document):
    validate(document)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == set(
        document["components"]["schemas"]
    )
    keyless = {
        path for path, methods in document["paths"].items() if any(it.get("security") == [] for it in methods.values())
    }
    assert keyless == {"/health", "/openapi.json", "/uploads/{tenant}/{hash}"}


def test_requests_and_replies_are_as_it_says(node, document):
    def errors(content, value):
        schema = {**content["application/json"]["schema"], "components": document["components"]}
        return [error.message for error in Draft202012Validator(schema).iter_errors(value)]

    def call(method, route, name="", body=None):
        operation = document["paths"][route][method]
        reply = node.http.request(method, re.sub(r"\{\w+\}", name, route), json=body)
        if body is not None:
            assert bool(errors(operation["requestBody"]["content"], body)) == (reply.status_code == 400), reply.text
        failure = document["components"]["responses"]["Failure"]
        described = operation["responses"][str(reply.status_code)] if reply.is_success else failure
        assert bool(reply.content) == ("content" in described), route
        assert not reply.content or errors(described["content"], reply.json()) == [], route
        return reply

    for wrong in (
        {},
        {"templateID": 7},
        {"templateID": "base", "templateId": "base"},
        {"templateID": "base", "timeout": -1},
    ):
        assert call("post", "/v2/sandboxes", body=wrong).status_code == 400
    asked = {
        "templateID": "base",
        "metadata": {"a": "b"},
        "network": {"denyOut": ["192.0.2.1"]},
        "pausedRetentionSeconds": None,
    }
    name = call("post", "/v2/sandboxes", body=asked).json()["sandboxID"]
    call(
        "delete",
        "/sandboxes/{id}",
        call("post", "/sandboxes/{id}/fork", name, {"count": 1}).json()[0]["sandbox"]["sandboxID"],
    )
    hook = call("post", "/webhooks", body={"url": "http://127.0.0.1:1/", "events": ["sandbox.moved"]}).json()[
        "webhookID"
    ]
    names = {
        "sandboxes": name,
        "templates": "base",
        "tenants": "default",
        "nodes": call("get", "/nodes").json()[0]["nodeID"],
    }
    answered = 0
    for route, methods in document["paths"].items():
        if "get" in methods:
            answered += call("get", route, names.get(methods["get"]["tags"][0], "none")).is_success
    assert answered >= 28
    assert call("post", "/sandboxes/{id}/pause", name, {"memory": True}).is_success
    assert call("get", "/sandboxes/{id}", name).json()["state"] == "paused"
    assert call("delete", "/webhooks/{id}", hook).is_success and call("delete", "/sandboxes/{id}", name).is_success
    login = {"type": "aws", "awsAccessKeyId": "a", "awsSecretAccessKey": "b", "awsRegion": "c"}
    start = document["paths"]["/v2/templates/{id}/builds/{build}"]["post"]["requestBody"]["content"]
    assert errors(start, {"fromImage": "a", "fromImageRegistry": login}) == []
