"""What an operator's settings open, close and limit, and what a guest's network makes of the node's restarts."""

import contextlib
import os
import signal
import socket
import time

import pytest
from e2b import Sandbox

from harness import Node, host, wait_for
from harness.internet import EXACT, HOST, MIRROR, OTHER, PRIVATE, SECOND_DNS, SHARED, WILD, Internet
from harness.visitor import Visitor

ALL = "0.0.0.0/0"
MAX_FLOWS = 24
QUERIES_PER_S = 10
SETTINGS = f"""
[pool_manager]
pool_size = 0

[network]
allow = [
    {{ name = "mirror", ranges = ["{MIRROR}", "{HOST}"], ports = [80] }},
    {{ name = "office", ranges = ["192.168.77.0/24", "{HOST}/29"] }},
]
deny = ["{OTHER}"]
dns_servers = ["{SECOND_DNS}"]
dns_names = ["mirror.test", "exact.test", "*.wild.test"]
max_flows = {MAX_FLOWS}
max_node_flows = {MAX_FLOWS - 16}
dns_queries_per_s = {QUERIES_PER_S}
upload_mbit = 4
download_mbit = 0
"""


@pytest.fixture(scope="module")
def internet():
    with Internet() as mock:
        yield mock


@pytest.fixture(scope="module")
def own(internet):
    with contextlib.closing(Node(SETTINGS)) as started:
        started.start()
        yield started


@pytest.fixture(scope="module")
def guest(internet, own):
    with Sandbox.create(timeout=3600, **own.sdk) as sandbox:
        yield Visitor.start(sandbox, internet.certificate)


def test_the_operator_opens_named_ranges_and_ports_and_closes_others(guest):
    assert guest.site("mirror.test", 80, None, "mirror.test") == ["mirror.test"]
    assert [guest.tcp(MIRROR, 7), guest.tcp(PRIVATE[0], 80)] == ["ECONNREFUSED"] * 2
    assert guest.reach(PRIVATE[2]) == ["ok"] * 3
    assert [guest.tcp(SHARED), guest.tcp(OTHER)] == ["ok", "ECONNREFUSED"]
    with socket.create_server((HOST, 80)), socket.create_server((HOST, 81)):
        assert [guest.tcp(HOST, 80), guest.tcp(HOST, 81)] == ["ok", "ECONNREFUSED"]
    assert [guest.resolve("own.wild.test"), guest.resolve("good.test")] == [["203.0.113.14"], "unresolved"]

    guest.sandbox.update_network({"deny_out": [ALL], "allow_out": [OTHER]})
    assert [guest.tcp(MIRROR, 80), guest.tcp(OTHER)] == ["ECONNREFUSED"] * 2
    guest.sandbox.update_network({})


def test_a_guest_that_takes_all_the_flows_it_can_leaves_its_neighbour_some(own, guest):
    (child,) = guest.sandbox.fork(timeout=600)
    with child:
        neighbour = Visitor(child)

        def hoards(visitor, count):
            visitor.release()
            return visitor.hoard(SHARED, count + 2) == ["ok"] * count + ["ECONNREFUSED"] * 2

        # Flows that have just ended may still count.
        wait_for(lambda: hoards(guest, MAX_FLOWS), 120)
        assert neighbour.hoard(SHARED, 18) == ["ok"] * 16 + ["ECONNREFUSED"] * 2
        guest.release()
        wait_for(lambda: hoards(neighbour, MAX_FLOWS))


def test_dns_queries_above_the_rate_are_dropped(internet, guest):
    began = time.monotonic()
    guest.flood_dns("198.18.0.1", "flood.wild.test", 1500)
    wait_for(lambda: guest.resolve("after.wild.test") == [WILD])
    passed = sum("query[A]" in line and ".flood." in line for line in internet.queries().splitlines())
    assert 0 < passed <= QUERIES_PER_S * (5 + time.monotonic() - began)


def test_after_a_kill_of_the_node_a_guests_network_works_again_under_its_rules_and_the_new_settings(own, guest):
    # At 4 Mbit/s, however slow or busy the host is, 1.5 MB take at least this long.
    size, seconds = 1_500_000, 2.8
    assert guest.transfer(SHARED, size) > seconds
    guest.sandbox.update_network({"deny_out": [ALL], "allow_out": ["exact.test", OTHER, MIRROR]})
    assert [guest.hold("before", "exact.test"), guest.tcp(MIRROR, 80), guest.tcp(OTHER)] == ["ok", "ok", "ECONNREFUSED"]

    own.stop(signal.SIGKILL)
    own.config_path.write_text("[pool_manager]\npool_size = 0\n[network]\nupload_mbit = 0\ndownload_mbit = 4\n")
    own.start()

    assert guest.wait("before") == "ECONNRESET"
    # The guest has this address from before, and does not ask for it again.
    assert [guest.tcp(EXACT), guest.tcp(SHARED)] == ["ok", "ECONNREFUSED"]
    assert [guest.tcp(MIRROR, 80), guest.tcp(OTHER)] == ["ECONNREFUSED", "ok"]
    assert guest.transfer(OTHER, size) > seconds
    guest.sandbox.update_network({})


def test_a_guests_connection_outlives_the_runner_and_new_ones_work_after_a_kill_of_the_proxy(own, guest):
    assert guest.hold("kept", SHARED) == "ok"
    own.stop(signal.SIGKILL)
    assert host.egress(own.data_dir)
    own.start()
    assert guest.use("kept") == "ok"

    for proxy in host.egress(own.data_dir):
        os.kill(proxy.pid, signal.SIGKILL)
    wait_for(lambda: guest.tcp(SHARED) == "ok")
