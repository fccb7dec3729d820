"""The code interpreter's server, run on the host and driven by its SDK. test_code_interpreter.py has it in a guest."""

import base64
import json
import os
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from harness import FIXTURES, ROOT, wait_for

PYTHON = FIXTURES / "interpreter/venv/bin/python"
SERVER = ROOT / "templates/code-interpreter-v1/server"
PATIENCE_S = 8


@pytest.fixture(scope="module")
def envd():
    """The variables that a stand-in for envd's socket gives."""
    variables = {"E2B_SANDBOX_ID": "built", "ONLY_IN_BUILD": "1"}

    class Give(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(json.dumps(variables).encode())

    with socketserver.UnixStreamServer("\0envd/envs", Give) as server:
        threading.Thread(target=server.serve_forever).start()
        yield variables
        server.shutdown()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def url(envd, home):
    variables = {
        "PATH": os.environ["PATH"],
        "TMPDIR": os.environ["TMPDIR"],
        "HOME": str(home),
        "PYTHONPYCACHEPREFIX": str(FIXTURES / "interpreter/bytecode"),
    }
    command = [PYTHON, SERVER, "serve", "--host", "127.0.0.1", "--port", "0", "--patience", str(PATIENCE_S)]
    with subprocess.Popen(command, cwd=home, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{server.stdout.readline().split()[-1]}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def box(url):
    # In debug mode the SDK asks no API for a sandbox.
    return Sandbox.create(debug=True, sandbox_url=url, api_key="e2b_0")


@pytest.fixture
def bash(box):
    context = box.create_code_context(language="bash")
    yield context
    box.remove_code_context(context)


def printed(execution):
    assert not execution.error, execution.error
    return "".join(execution.logs.stdout)


def chart(box, code):
    execution = box.run_code(f"import matplotlib.pyplot as plt, numpy as np, pandas as pd\n{code}\nplt.show()")
    assert not execution.error, execution.error.traceback
    [figure] = execution.results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    return figure.chart


def test_the_warm_kernel_has_its_packages_loaded_and_no_trace_of_that(box, home):
    code = "import sys; print('pandas' in sys.modules, [n for n in dir() if n in ('np', 'pd', 'plt')], len(In))"
    first = box.run_code(code)
    assert (printed(first), first.execution_count, first.results) == ("True [] 2\n", 1, [])
    assert [(context.language, context.cwd) for context in box.list_code_contexts()] == [("python", str(home))]


def test_state_stays_and_runs_are_counted(box):
    first, second = box.run_code("x = 6"), box.run_code("x * 7")
    assert (first.text, second.text, second.execution_count) == (None, "42", first.execution_count + 1)
    assert box.run_code("import asyncio\nawait asyncio.sleep(0, 'slept')").text == "slept"


def test_an_error_has_its_name_and_a_plain_traceback(box):
    execution = box.run_code("def divide(n):\n    return 1 / n\nprint('before')\ndivide(0)")
    error = execution.error
    assert (error.name, error.value, execution.logs.stdout) == ("ZeroDivisionError", "division by zero", ["before\n"])
    assert "return 1 / n" in error.traceback and "\x1b" not in error.traceback
    names = [box.run_code(code).error.name for code in ("def (", "%nothing", "input()", "exit()", "raise SystemExit")]
    assert names == ["SyntaxError", "UsageError", "StdinNotImplementedError", "SystemExit", "SystemExit"]
    assert box.run_code("divide(1)").text == "1.0"


def test_output_comes_while_the_code_runs(box, tmp_path):
    code = f"import os, time\nprint('ready')\nwhile not os.path.exists('{tmp_path}/heard'): time.sleep(0.01)"
    assert printed(box.run_code(code, on_stdout=lambda _: (tmp_path / "heard").touch())) == "ready\n"


def test_output_is_whole_and_in_order_whoever_writes_it(box):
    execution = box.run_code(
        "import os, sys\n"
        "print('a'); os.system('echo b; echo wrong >&2'); sys.stdout.buffer.write(b'\\xff\\n')\n"
        "print('é\\u2028€' * 300_000, end='')"
    )
    assert printed(execution) == "a\nb\n\ufffd\n" + "é\u2028€" * 300_000
    assert execution.logs.stderr == ["wrong\n"]
    assert printed(box.run_code("!echo shell")).strip() == "shell"


def test_no_result_is_dropped_for_a_client_that_is_behind(box, tmp_path):
    code = f"for n in range(3000): display(f'{{n}} ' + 'x' * 5000)\nopen('{tmp_path}/done', 'w').close()"
    execution = box.run_code(code, on_result=lambda _: wait_for((tmp_path / "done").exists))
    assert [int(result.text.split()[0]) for result in execution.results] == list(range(3000))


def test_results_come_in_each_of_their_formats(box):
    execution = box.run_code("""
from IPython.display import HTML, JSON, Latex, Markdown, SVG
display(HTML('<b>x</b>'), Markdown('*x*'), Latex('$x$'), SVG('<svg></svg>'), JSON({'x': 1}))
display({'text/csv': 'x'}, raw=True)
{'n': [1, float('nan')], 2: None}""")
    html, markdown, latex, svg, given, other, main = execution.results
    assert (html.html, markdown.markdown, latex.latex, svg.svg) == ("<b>x</b>", "*x*", "$x$", "<svg/>")
    assert (given.json, other.extra, main.json) == ({"x": 1}, {"text/csv": "x"}, {"n": [1, None], "2": None})
    assert [result.is_main_result for result in execution.results] == [False] * 6 + [True]
    assert box.run_code("loop = [print]; loop.append(loop); loop").results[0].formats() == ["text"]


def test_a_table_comes_with_its_data(box):
    [table] = box.run_code("""import pandas as pd
pd.DataFrame({'n': [1, 2], 3: [0.5, None], 'day': pd.to_datetime(['2024-01-02', None]), 'z': [1j, 'x']})""").results
    assert table.data == {"n": [1, 2], "3": [0.5, None], "day": ["2024-01-02T00:00:00", None], "z": ["1j", "x"]}
    assert "<table" in table.html
    assert box.run_code("pd.DataFrame({'n': range(250_001)})").results[0].formats() == ["text", "html"]


def test_lines_and_dots_are_read_from_a_plot(box):
    line = chart(
        box,
        "plt.plot([1, 2], [10, 100], label='a'); plt.plot([1, 2], [np.nan, 5]); plt.axhline(3); plt.yscale('log')\n"
        "plt.title('T'); plt.xlabel('Time (s)'); plt.ylabel('Size'); plt.xticks([1, 2], ['one', 'two'])",
    )
    assert (line.type, line.title, line.x_label, line.x_unit, line.y_unit) == ("line", "T", "Time (s)", "s", None)
    assert (line.x_ticks, line.x_tick_labels, line.x_scale, line.y_scale) == ([1, 2], ["one", "two"], "linear", "log")
    series = [(series.label, series.points) for series in line.elements]
    assert series == [("a", [(1, 10), (2, 100)]), ("Line 1", [(1, None), (2, 5)])]

    dots = chart(box, "plt.scatter(np.array(['2024-01-02'], 'datetime64[D]'), ['up'], c=[1]); plt.colorbar()")
    assert (dots.type, dots.x_scale, dots.y_scale) == ("scatter", "datetime", "categorical")
    assert dots.elements[0].points == [("2024-01-02T00:00:00", "up")]

    monthly = chart(box, "pd.Series([1, 2], pd.date_range('2024-01-01', periods=2, freq='MS')).plot()")
    assert monthly.elements[0].points == [("2024-01-01T00:00:00", 1), ("2024-02-01T00:00:00", 2)]


def test_bars_pies_and_boxes_are_read_from_a_figure_of_several_plots(box):
    figure = chart(
        box,
        """figure, axes = plt.subplots(2, 4); axes = axes.ravel(); figure.suptitle('All')
pd.DataFrame({'a': [1, 2], 'b': [3, 4]}, index=['x', 'y']).plot.bar(ax=axes[0])
axes[1].barh(['x'], [5]); axes[1].set_xlabel('Count')
axes[2].hist([0, 1, 4], bins=2, label='h')
axes[3].pie([3, 1], labels=['most', 'rest'], shadow=True)
axes[4].boxplot([[1, 2, 3, 4, 50], [5, 6, 7]], tick_labels=['p', 'q'], showmeans=True)
axes[5].boxplot([1, 2, 3, 4, 50], orientation='horizontal', patch_artist=True, showcaps=False)
axes[6].imshow([[1]]); axes[7].set_visible(False)""",
    )
    grouped, lying, histogram, pie, boxes, lying_box, image = figure.elements
    assert (figure.type, figure.title, image.type) == ("superchart", "All", "unknown")

    def rows(plot):
        return [tuple(vars(element).values()) for element in plot.elements]

    assert rows(grouped) == [("x", 1, "a"), ("y", 2, "a"), ("x", 3, "b"), ("y", 4, "b")]
    assert (rows(lying), lying.y_label) == ([("x", 5, "Group 0")], "Count")
    assert rows(histogram) == [("1", 2, "h"), ("3", 1, "h")]
    assert rows(pie) == [("most", 270, 1), ("rest", 90, 1)]
    assert rows(boxes) == [("p", 1, 2, 3, 4, 4, [50]), ("q", 5, 5.5, 6, 6.5, 7, [])]
    assert rows(lying_box) == [("1", 1, 2, 3, 4, 4, [50])]


def test_a_kernel_takes_on_the_sandbox_that_it_finds_itself_in(box, envd, bash):
    def both(python, shell, **options):
        return [printed(box.run_code(python, **options)), printed(box.run_code(shell, context=bash, **options))]

    def show(**options):
        names = "E2B_SANDBOX_ID GIVEN ONLY_IN_BUILD OWN"
        return both(f"import os; os.system('printenv {names}')", f"printenv {names}; true", **options)

    def draw():
        return "".join(both("print(random.random(), numpy.random.rand())", "echo $RANDOM$RANDOM$RANDOM")).split()

    def seed():
        both("import random, numpy; random.seed(1); numpy.random.seed(1)", "RANDOM=1")

    both("import os; os.environ['OWN'] = 'kept'", "export OWN=kept")
    assert show() == ["built\n1\nkept\n"] * 2
    seed()
    seeded = draw()
    seed()
    assert draw() == seeded

    seed()
    envd.clear()
    envd.update(E2B_SANDBOX_ID="copy", GIVEN="it's $(a) b")
    assert not set(draw()) & set(seeded)
    assert show() == ["copy\nit's $(a) b\nkept\n"] * 2
    assert show(envs={"GIVEN": "once\n'", "ONLY_IN_BUILD": "2"}) == ["copy\nonce\n'\n2\nkept\n"] * 2
    assert show() == ["copy\nit's $(a) b\nkept\n"] * 2


def test_a_context_has_its_own_state_and_folder_until_it_is_restarted_or_removed(box, tmp_path):
    (tmp_path / "beside.py").write_text("VALUE = 7")
    (tmp_path / "zmq.py").write_text("raise SystemExit")
    context = box.create_code_context(cwd=str(tmp_path))
    assert vars(box.list_code_contexts()[-1]) == {"id": context.id, "language": "python", "cwd": str(tmp_path)}
    assert box.run_code("from beside import VALUE; VALUE", context=context).text == "7"
    assert box.run_code("VALUE").error.name == "NameError"

    code = "import time; print('begun'); time.sleep(600)"
    cut = box.run_code(code, context=context, on_stdout=lambda _: box.restart_code_context(context))
    assert (cut.error.name, cut.error.value) == ("KernelDied", "the kernel was restarted, and its state is lost")
    fresh = box.run_code("VALUE", context=context)
    assert (fresh.error.name, fresh.execution_count, fresh.logs.stderr) == ("NameError", 1, [])

    child = box.run_code("import subprocess; subprocess.Popen(['sleep', '600']).pid", context=context).text
    box.remove_code_context(context)
    wait_for(lambda: not Path(f"/proc/{child}").exists())
    for call in (box.restart_code_context, box.remove_code_context, lambda gone: box.run_code("1", context=gone)):
        with pytest.raises(NotFoundException, match=context.id):
            call(context)


@pytest.mark.parametrize(
    ("language", "code", "check"),
    [
        ("python", "kept = 1\nimport time\nwhile True: time.sleep(1)", "import os; print(kept, os.getenv('ONCE', 0))"),
        ("bash", "kept=1; wait() { sleep 1; }; while true; do wait; done", "echo $kept ${ONCE-0}"),
    ],
)
def test_a_run_is_interrupted_when_its_client_leaves_and_the_state_stays(box, language, code, check):
    class Left(Exception):
        pass

    def leave(_):
        raise Left

    begun = "kept = 1; print('begun')" if language == "python" else "kept=1; echo begun"
    with pytest.raises(Left):
        box.run_code(f"{begun}\n{code}", language=language, envs={"ONCE": "1"}, on_stdout=leave)
    assert printed(box.run_code(check, language=language)) == "1 0\n"
    with pytest.raises(TimeoutException):
        box.run_code(code, language=language, timeout=0.5)
    assert printed(box.run_code(check, language=language)) == "1 0\n"


def test_runs_take_turns_in_a_context_and_one_that_is_given_up_never_begins(box, bash, tmp_path):
    begun = threading.Event()
    code = f"import os, time; order = []; print()\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.01)"
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(box.run_code, code, on_stdout=lambda _: begun.set())
        assert begun.wait(60)
        with pytest.raises(TimeoutException):
            box.run_code("order.append('given up')", timeout=0.5)
        later = [pool.submit(box.run_code, f"order.append({n}); print({n})") for n in range(5)]
        box.run_code(f"sleep 1; touch {tmp_path}/go", context=bash)
    assert [printed(run.result()) for run in [first, *later]] == ["\n", *(f"{n}\n" for n in range(5))]
    assert box.run_code("sorted(order)").text == "[0, 1, 2, 3, 4]"


def test_bash_keeps_its_state_through_failures(box, bash, tmp_path):
    def run(code):
        return box.run_code(code, context=bash)

    first = run(f'cd {tmp_path}; declare -a list=(a b); greet() {{ echo "hi $1!"; }}; cat; echo out; echo err >&2')
    assert (first.logs.stdout, first.logs.stderr, first.execution_count) == (["out\n"], ["err\n"], 1)
    assert [(error.name, error.value) for error in (run("(exit 3)").error, run("if 'open").error)] == [
        ("ExitStatus", "3"),
        ("ExitStatus", "2"),
    ]
    run("PS1='(venv) '; PROMPT_COMMAND=; exec 3>a 9>b")
    last = run("sleep 600 &\ngreet ${list[1]}; pwd; cat <<EOF\n" + "x" * 100_000 + "\nEOF")
    assert (printed(last), last.logs.stderr) == (f"hi b!\n{tmp_path}\n{'x' * 100_000}\n", [])
    assert run("exit 5").error.value == "the kernel exited with status 5, and its state is lost"
    assert printed(run("echo ${list[1]-new}")) == "new\n"
    assert "no variable named 'a-b'" in box.run_code("true", context=bash, envs={"a-b": ""}).error.value


def test_a_run_that_outlasts_its_interrupts_costs_its_kernel(box, bash):
    with pytest.raises(TimeoutException):
        box.run_code("kept=1; trap '' INT; sleep 600", context=bash, timeout=2)
    after = box.run_code("echo ${kept-lost}", context=bash)
    assert printed(after) == "lost\n"
    assert f"went on for {PATIENCE_S} s" in after.logs.stderr[0]


def test_a_kernel_that_dies_is_reported_and_replaced(box):
    context = box.create_code_context()
    died = box.run_code("import os; x = 1; print('last words'); os.kill(os.getpid(), 11)", context=context)
    assert (died.error.name, died.logs.stdout) == ("KernelDied", ["last words\n"])
    assert "signal 11" in died.error.value

    fresh = box.run_code("import os; print('x' in dir()); os.getpid()", context=context)
    assert (printed(fresh), fresh.logs.stderr) == ("False\n", [])
    box.run_code(f"kill -KILL {fresh.text}; while [ -e /proc/{fresh.text} ]; do sleep 0.1; done", language="bash")
    after = box.run_code("1 + 1", context=context)
    assert after.text == "2" and "The last kernel was killed" in after.logs.stderr[0]
    box.remove_code_context(context)


def test_a_language_needs_a_jupyter_kernel(box, home):
    def install(language, *argv):
        folder = home / ".local/share/jupyter/kernels" / language
        folder.mkdir(parents=True)
        (folder / "kernel.json").write_text(json.dumps({"argv": argv, "language": language, "display_name": language}))

    before = len(box.list_code_contexts())
    with pytest.raises(SandboxException, match="no kernel for 'javascript' .* languages are bash, python"):
        box.run_code("1", language="js")
    install("broken", "sh", "-c", "echo no runtime >&2; exit 4")
    with pytest.raises(SandboxException, match="cannot start a broken kernel: it exited with status 4\nno runtime"):
        box.create_code_context(language="broken")
    assert len(box.list_code_contexts()) == before

    install("stock", str(PYTHON), "-m", "ipykernel_launcher", "-f", "{connection_file}")
    execution = box.run_code("print('hi'); 'quoted'", language="stock")
    assert (printed(execution), execution.text) == ("hi\n", "'quoted'")
    assert "takes no variables" in box.run_code("1", language="stock", envs={"A": "b"}).error.value


def test_bad_requests_are_refused_by_name(box, url):
    for path, body, status, words in [
        ("/execute", b"{", 400, "not JSON"),
        ("/execute", b"[]", 400, "JSON object"),
        ("/execute", b"{}", 400, "`code` is missing"),
        ("/execute", b'{"code": 1}', 400, "`code` must be a string"),
        ("/execute", b'{"code": "\\ud800"}', 400, "surrogate"),
        ("/execute", b'{"code": "", "env_vars": {"A=": ""}}', 400, "'A='"),
        ("/execute", b'{"code": "", "env_vars": {"A": "%s"}}' % (b"x" * 200_000), 400, "128 KiB"),
        ("/execute", b'{"code": "", "language": "bash", "context_id": "a"}', 400, "not both"),
        ("/execute", b" " * (16 << 20) + b"{}", 413, "16777216"),
        ("/contexts", b'{"cwd": "/nowhere"}', 400, "'/nowhere' is not a folder"),
    ]:
        reply = httpx.post(url + path, content=body, timeout=60, trust_env=False)
        assert (reply.status_code, words in reply.text) == (status, True), reply.text


def test_results_contexts_and_waiting_runs_have_limits(box, url, bash):
    large = box.run_code("display('x' * (33 << 20)); 1")
    assert (large.error.name, [result.text for result in large.results]) == ("ResultTooLarge", ["1"])

    more = [box.create_code_context(language="bash") for _ in range(64 - len(box.list_code_contexts()))]
    with pytest.raises(SandboxException, match="429 .* limit of 64 contexts"):
        box.create_code_context(language="bash")
    for context in more:
        box.remove_code_context(context)

    with httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_connections=None)) as client:
        request = client.build_request("POST", f"{url}/execute", json={"code": "sleep 600", "context_id": bash.id})
        running = client.send(request, stream=True).iter_lines()
        next(running)
        replies = [client.send(request, stream=True) for _ in range(257)]
        assert [reply.status_code for reply in replies] == [200] * 256 + [429]
        for reply in replies:
            reply.close()
