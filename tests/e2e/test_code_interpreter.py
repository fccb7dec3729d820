"""The template `code-interpreter-v1`, built by its one command. test_code_interpreter_server.py has the details."""

import base64
import contextlib
import os
import subprocess
import sys

import httpx
import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from harness import FIXTURES, HOTBED, ROOT, Node, wait_for
from harness.internet import Internet

pytestmark = pytest.mark.timeout(1500)

DRAW = "import os, random, numpy; [os.environ['E2B_SANDBOX_ID'], random.random(), numpy.random.rand()]"


@pytest.fixture(scope="module")
def own():
    with Internet() as internet, contextlib.closing(Node("[pool_manager]\npool_size = 0\n")) as node:
        index = internet.add_wheels(FIXTURES / "interpreter/wheels")
        internet.add_package("greeting", "TEXT = 'installed'")
        node.start()
        command = [HOTBED, "template", "install", "code-interpreter-v1"]
        for argument in (f"PIP_INDEX_URL={index}", "PIP_TRUSTED_HOST=pypi.test", "EXTRA_PACKAGES=greeting>=1"):
            command += ["--build-arg", argument]
        subprocess.run(command, env={**os.environ, **node.env}, stdin=subprocess.DEVNULL, check=True)
        yield node


@pytest.fixture(scope="module")
def box(own):
    # The port is open to whoever knows the sandbox's id, unless it asks for the traffic token.
    private = {"allow_public_traffic": False}
    with Sandbox.create(envs={"GIVEN": "at create"}, network=private, timeout=3600, **own.sdk) as sandbox:
        yield sandbox


def value(execution):
    assert not execution.error, execution.error
    return execution.results[-1].json or execution.text


def test_a_new_sandbox_runs_code_with_state_errors_and_plots(box, own):
    first = box.run_code("import greeting, os; x = 6; print(greeting.TEXT, os.getcwd(), os.getuid())")
    assert (first.logs.stdout, first.execution_count) == (["installed /home/user 1000\n"], 1)
    assert value(box.run_code("x * 7")) == "42"
    error = box.run_code("x / 0").error
    assert error.name == "ZeroDivisionError" and "x / 0" in error.traceback

    [plot] = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 4]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert (plot.chart.type, plot.chart.elements[0].points) == ("line", [(1, 3), (2, 4)])
    assert box.run_code("from PIL import Image; Image.new('RGB', (2, 2)).show()").results[0].png

    route = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    assert httpx.post(f"{own.url}/execute", json={"code": "1"}, headers=route, trust_env=False).status_code == 403


def test_code_sees_the_sandboxs_variables_and_not_the_builds(box):
    show = "import os; [os.getenv(name) for name in ('GIVEN', 'E2B_SANDBOX_ID', 'PIP_INDEX_URL')]"
    assert value(box.run_code(show, envs={"GIVEN": "once"})) == ["once", box.sandbox_id, None]
    assert value(box.run_code(show)) == ["at create", box.sandbox_id, None]
    assert box.run_code("echo $GIVEN", language="bash").logs.stdout == ["at create\n"]


def test_a_context_has_a_kernel_of_its_own(box):
    box.run_code("mine = 1")
    context = box.create_code_context(cwd="/tmp", request_timeout=300)
    assert value(box.run_code("import os; [os.getcwd(), 'mine' in dir()]", context=context)) == ["/tmp", False]
    box.remove_code_context(context)
    assert context.id not in [left.id for left in box.list_code_contexts()]


def test_state_outlives_a_timeout_a_pause_and_a_fork_but_random_numbers_part(box):
    box.run_code("import time; kept = ['parent']")
    with pytest.raises(TimeoutException):
        box.run_code("time.sleep(3600)", timeout=3)
    assert value(box.run_code("kept")) == ["parent"]
    box.pause()
    box.connect(timeout=3600)
    assert value(box.run_code("kept")) == ["parent"]

    family = [box, *box.fork(count=2, timeout=600)]
    for member in family:
        assert value(member.run_code("kept.append(1); kept")) == ["parent", 1]
    ids, *draws = zip(*(value(member.run_code(DRAW)) for member in family), strict=True)
    assert list(ids) == [member.sandbox_id for member in family]
    assert [len(set(numbers)) for numbers in draws] == [3, 3]
    for child in family[1:]:
        child.kill()


def test_the_example_works(own, tmp_path):
    done = own.run(sys.executable, ROOT / "examples/code_interpreter.py", tmp_path / "sales.png")
    assert done.stdout.decode() == "625\nSales [('north', 150.0), ('south', 175.0), ('west', 300.0)]\n", done.stderr
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")


def test_the_server_comes_back_when_it_is_killed(box):
    server = value(box.run_code("import os; lost = 1; os.getppid()"))
    box.commands.run(f"kill {server}")
    is_up = "curl --silent --fail 127.0.0.1:49999/health; true"
    wait_for(lambda: box.commands.run(is_up).stdout, 600)
    assert value(box.run_code("import os; ['lost' in dir(), os.environ['GIVEN']]")) == [False, "at create"]
