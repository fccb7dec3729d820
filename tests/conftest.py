"""The fixtures of the end-to-end tests. docs/testing.md describes them."""

import contextlib
import os
import signal
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, Cluster, Node, Server
from harness.fleet import Fleet
from harness.host import Footprint

LOG_LINES = 80
ON_CLUSTER = bool(os.environ.get("E2E_CLUSTER"))


def pytest_configure() -> None:
    # Fixtures are torn down after Ctrl-C, so SIGTERM is made to act like it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    # The oldest SDK's environment lacks what other files import, and the lab is slow to import it.
    marker = config.getoption("markexpr")
    if marker in ("sdk", "core", "smoke") and collection_path.match("test_*.py"):
        return f"mark.{marker}" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # The shared node lives from its first use to the end of the run, so tests that need it absent go first.
    items.sort(key=lambda item: "quiet_host" not in getattr(item, "fixturenames", ()))


def pytest_runtest_logfinish() -> None:
    Server.recent[:] = [server for server in Server.recent if server.running]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for server in Server.recent:
            report.sections.append((server.name, "\n".join(server.log.splitlines()[-LOG_LINES:])))
    return report


@pytest.fixture(scope="session")
def node() -> Iterator[Node]:
    """A healthy node that all tests share. The E2B_* variables point at it."""
    with contextlib.closing(Fleet() if ON_CLUSTER else Node()) as shared:
        shared.start()
        os.environ.update(shared.env)
        yield shared


@pytest.fixture(scope="session")
def fleet(node: Node) -> Fleet:
    """The shared node, which with E2E_CLUSTER=1 is a cluster."""
    assert isinstance(node, Fleet), "this test needs E2E_CLUSTER=1"
    return node


@pytest.fixture(autouse=ON_CLUSTER)
def _other_edge(fleet: Fleet) -> None:
    fleet.balancer.switch()


@pytest.fixture
def new_node() -> Iterator[Callable[..., Node]]:
    """Makes nodes of the test's own. Each one that is started costs a guest's boot."""
    with contextlib.ExitStack() as stack:

        def make(config: str = "", env: Mapping[str, str] | None = None, start: bool = True) -> Node:
            own = stack.enter_context(contextlib.closing(Node(config, env)))
            if start:
                own.start()
            return own

        yield make


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    """A node of the test's own whose three roles are separate processes."""
    with contextlib.closing(Cluster()) as own:
        own.start()
        yield own


@pytest.fixture
def quiet_host() -> Footprint:
    """What the host holds while no node runs."""
    assert not any(server.running for server in Server.recent), "another node is running"
    return Footprint.take()


@pytest.fixture
def sandbox(node: Node) -> Iterator[Sandbox]:
    """A fresh sandbox on the shared node."""
    with Sandbox.create(timeout=300 * SLOWDOWN) as fresh:
        yield fresh


@pytest.fixture(scope="module")
def shared_sandbox(node: Node) -> Iterator[Sandbox]:
    """One sandbox for all the tests of a file."""
    with Sandbox.create(timeout=3600) as shared:
        yield shared
