"""Handlers with no server code: under Hotbed's runtimes, and under AWS's own with boto3 as the client."""

import base64
import io
import json
import re
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from harness import FIXTURES, ROOT, TARGET, wait_for
from harness.functions import SMALL, Function, folder
from harness.internet import Internet

pytestmark = pytest.mark.timeout(900)

PYTHON = """
import random, threading, greeting
hooks, both = [], threading.Barrier(2)
def before_snapshot(): hooks.append("snapshot")
def after_restore(): hooks.append("restore")

def pieces():
    yield {"statusCode": 201, "headers": {"x-kind": "stream"}}
    yield "first\\n"
    both.wait()
    yield "last\\n"

def handler(event, context):
    match event.get("rawPath"):
        case "/stream": return pieces()
        case "/release": return both.wait()
        case "/fail": raise KeyError("private")
        case "/teapot": return {"statusCode": 418, "cookies": ["a=b"], "body": event["body"], "isBase64Encoded": True}
    return dict(event=event, hooks=hooks, random=random.random(), text=greeting.TEXT, name=context.function_name)
"""
NODE = """
import crypto from "node:crypto";
import text from "greeting";
const hooks = [Math.random() < 1, crypto.randomUUID().length];
export const afterRestore = () => hooks.push("restore");
export const handler = awslambda.streamifyResponse(async (event, out, context) => {
  if (event.fail) throw new RangeError("asked for");
  const random = [Math.random(), crypto.randomUUID(), crypto.randomBytes(8).toString("hex"), crypto.randomInt(2 ** 40)];
  out.write(JSON.stringify({ text, hooks, random, name: context.functionName }).slice(0, -1));
  out.end("}");
});
"""
LAMBDA = """
import os, time
from snapshot_restore_py import register_after_restore, register_before_snapshot
hooks = []
register_before_snapshot(hooks.append, "snapshot")
register_after_restore(hooks.append, "restore")

def lambda_handler(event, context):
    print("got", event)
    time.sleep(event.get("sleep", 0))
    return {
        "quotient": 6 // event.get("by", 1), "hooks": hooks, "type": os.environ["AWS_LAMBDA_INITIALIZATION_TYPE"],
        "id": context.aws_request_id, "left": context.get_remaining_time_in_millis(),
        "custom": context.client_context and context.client_context.custom,
    }
"""


@pytest.fixture(scope="module")
def internet():
    with Internet() as internet:
        yield internet


@pytest.fixture(scope="module")
def pip(internet):
    """The flags that point a deploy's pip at the mock index."""
    internet.add_package("greeting", "TEXT = 'installed'")
    index = internet.add_wheels(FIXTURES / "functions/wheels")
    return "--build-arg", f"PIP_INDEX_URL={index}", "--build-arg", "PIP_TRUSTED_HOST=pypi.test"


def from_two_instances(function):
    first = function.ask()
    function.scale_to_zero()
    return first, function.ask()


def test_a_python_handler_has_its_requirements_hooks_streams_and_random_numbers_of_its_own(node, pip):
    # As an editor on Windows saves them.
    options = '\ufeffhandler = "app.handler"\r\nconcurrency = 2\r\nmax_warm = 0\r\n'
    code = folder({"app.py": PYTHON, "requirements.txt": "greeting\r\n", "hotbed.toml": options})
    with Function(node, "py") as function:
        function.deploy(code, *pip)
        first, second = from_two_instances(function)
        assert (first["text"], first["name"], first["hooks"]) == ("installed", "py", ["snapshot", "restore"])
        assert first["random"] != second["random"]
        event = function.ask("/a?b=1&b=2", "POST", content="é")["event"]
        assert (event["rawPath"], event["queryStringParameters"], event["body"]) == ("/a", {"b": "1,2"}, "é")
        assert json.loads(function.cli("invoke", "--event", "-d", '{"n": 1}').stdout)["event"] == {"n": 1}

        teapot = function.call("/teapot", "POST", content=b"\xff\x00")
        assert (teapot.status_code, teapot.headers["set-cookie"], teapot.content) == (418, "a=b", b"\xff\x00")
        node.http.cookies.clear()
        with node.http.stream("GET", "/fn/py/stream") as reply:
            lines = reply.iter_lines()
            assert (reply.status_code, reply.headers["x-kind"], next(lines)) == (201, "stream", "first")
            function.ask("/release")
            assert list(lines) == ["last"]
        failed = function.call("/fail")
        assert failed.status_code == 502 and "private" not in failed.text
        wait_for(lambda: "KeyError: 'private'" in function.log())


def test_the_example_works(node):
    with Function(node, "hello") as function:
        function.deploy(ROOT / "examples/function")
        assert function.cli("invoke", "/?name=Ann").stdout == b"Hello, Ann!\n"


def node_template(node):
    """`base` with this host's Node and npm, since Debian's take minutes to install under emulation."""
    program, context = (TARGET / "node-22/bin/node").resolve(), folder({})
    (context / "usr/local/bin").mkdir(parents=True)
    shutil.copytree(Path(shutil.which("npm")).resolve().parents[1], context / "usr/local/lib/npm")
    (context / "usr/local/bin/npm").symlink_to("../lib/npm/bin/npm-cli.js")
    shutil.copy(program, context / "usr/local/bin")
    for library in re.findall(r"=> (\S+)", subprocess.check_output(["ldd", program], text=True)):
        if not library.startswith(("/lib/", "/usr/lib/")):
            shutil.copy(library, context / "usr/local/lib")
    (context / "Dockerfile").write_text("FROM template:base\nCOPY usr /usr\n")
    node.cli("build", context, "--name", "with-node", *SMALL)
    shutil.rmtree(context)


def test_a_node_handler_has_its_packages_and_random_numbers_of_its_own(node, internet, tmp_path):
    with tarfile.open(tmp_path / "greeting.tgz", "w:gz") as package:
        files = {"package.json": '{"name": "greeting", "version": "1.0.0"}', "index.js": "module.exports = 'installed'"}
        package.add(folder(files), "package")
    manifest = {"dependencies": {"greeting": f"{internet.add_folder('npm', tmp_path)}/greeting.tgz"}}
    node_template(node)
    with Function(node, "js") as function:
        code = folder({"app.mjs": NODE, "package.json": json.dumps(manifest)})
        function.deploy(code, "--handler", "app.handler", "--image", "template:with-node", "--max-warm", "0")
        first, second = from_two_instances(function)
        assert (first["text"], first["name"], first["hooks"]) == ("installed", "js", [True, 36, "restore"])
        assert all(mine != theirs for mine, theirs in zip(first["random"], second["random"], strict=True))
        failed = function.cli("invoke", "--event", "-d", '{"fail": true}', check=False)
        assert (failed.returncode, json.loads(failed.stdout)["errorType"]) == (1, "RangeError")
    node.cli("template", "rm", "with-node")


@pytest.fixture(scope="module")
def aws(node, pip):
    with Function(node, "aws") as function:
        flags = ("--handler", "lambda_function.lambda_handler", "--lambda", "--timeout", "5s", "--max", "1")
        function.deploy(folder({"lambda_function.py": LAMBDA}), *flags, *pip)
        yield function


@pytest.fixture
def key(node):
    return json.loads(node.cli("fn", "keys", "create", "--json").stdout)


def client(node, key, **changed):
    names = {"aws_access_key_id": key["accessKeyID"], "aws_secret_access_key": key["secretAccessKey"], **changed}
    config = Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="standard")
    return boto3.client("lambda", "eu-west-1", endpoint_url=node.url, config=config, **names)


def invoke(lambdas, event, name="aws", **more):
    reply = lambdas.invoke(FunctionName=name, Payload=io.BytesIO(json.dumps(event).encode()), **more)
    return reply, json.loads(reply["Payload"].read() or "null")


def test_awss_runtime_runs_its_snapstart_hooks_and_boto3_invokes_it(node, aws, key):
    lambdas = client(node, key)
    context = base64.b64encode(b'{"custom": {"a": 1}}').decode()
    reply, result = invoke(lambdas, {"by": 2}, ClientContext=context)
    assert (reply["StatusCode"], reply["ExecutedVersion"], "FunctionError" in reply) == (200, "1", False)
    assert (result["quotient"], result["hooks"], result["type"]) == (3, ["snapshot", "restore"], "snap-start")
    assert (result["id"], result["custom"]) == (reply["ResponseMetadata"]["RequestId"], {"a": 1})
    assert 0 < result["left"] <= 6000
    assert invoke(lambdas, {}, "arn:aws:lambda:eu-west-1:123456789012:function:aws", Qualifier="1")[1]["quotient"] == 6
    assert aws.ask()["quotient"] == 6

    for event, kind in [({"by": 0}, "ZeroDivisionError"), ({"sleep": 60}, "Sandbox.Timedout")]:
        reply, error = invoke(lambdas, event)
        assert (reply["FunctionError"], error["errorType"]) == ("Unhandled", kind)
    reply, _ = invoke(lambdas, {"by": 3}, InvocationType="Event")
    route = f"/invocations/{reply['ResponseMetadata']['RequestId']}"
    assert (reply["StatusCode"], aws.outcome(route)["status"]) == (202, "succeeded")
    assert aws.read(f"{route}/result")["quotient"] == 2
    wait_for(lambda: "got {'by': 3}" in aws.log())


def test_boto3_is_refused_with_lambdas_errors(node, aws, key):
    def refusal(lambdas, name="aws", **event):
        try:
            invoke(lambdas, event, name)
        except ClientError as error:
            return error.response["Error"]["Code"]

    lambdas = client(node, key)
    assert refusal(lambdas, "missing") == "ResourceNotFoundException"
    assert refusal(lambdas, text="x" * (6 << 20)) == "RequestTooLargeException"
    assert refusal(client(node, key, aws_secret_access_key=node.api_key)) == "InvalidSignatureException"
    assert node.http.get("/functions", headers={"X-API-Key": key["secretAccessKey"]}).status_code == 401
    aws.set(queue=1)
    with ThreadPoolExecutor() as threads:
        wait_for(lambda: "TooManyRequestsException" in threads.map(lambda _: refusal(lambdas, sleep=1), range(3)))
    node.cli("fn", "keys", "revoke", key["accessKeyID"])
    assert refusal(lambdas) == "UnrecognizedClientException"
