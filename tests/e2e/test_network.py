"""What guests can reach on a node with the default settings, and how their own rules narrow it."""

import contextlib
import random
import socket
import subprocess

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, wait_for
from harness.confine import Vmm
from harness.internet import (
    DNS,
    EXACT,
    HOST,
    NOWHERE,
    OTHER,
    OWN,
    PRIVATE,
    SECOND_DNS,
    SHARED,
    WILD,
    Internet,
)
from harness.visitor import Visitor

ALL = "0.0.0.0/0"
GATEWAY = "198.18.0.1"
# What TCP, UDP and a ping come to.
OPEN = ["ok"] * 3
DENIED = ["ECONNREFUSED", "EHOSTUNREACH", "EHOSTUNREACH"]
REFUSED_QUERY = {"code": 5, "truncated": 0, "answers": 0}
TXT = 16


@pytest.fixture(scope="module")
def internet():
    with Internet() as mock:
        yield mock


@pytest.fixture(scope="module")
def shared_visitor(internet, shared_sandbox):
    return Visitor.start(shared_sandbox, internet.certificate)


@pytest.fixture
def guest(shared_visitor):
    """A guest with no rules and no connections."""
    yield shared_visitor
    shared_visitor.release()
    shared_visitor.sandbox.update_network({})


def allow_only(guest, *entries, **more):
    guest.sandbox.update_network({"allow_out": list(entries), "deny_out": [ALL], **more})


def visits_to(internet, address):
    return [(sender, what) for to, sender, what in internet.visits() if to == address]


@pytest.mark.core
def test_a_guest_reaches_the_internet_and_no_private_host_until_its_rules_say_otherwise(internet, guest):
    assert guest.reach("other.test") == OPEN
    assert {sender for sender, _ in visits_to(internet, OTHER)} == {HOST}
    assert [guest.reach(PRIVATE[0]), guest.reach(HOST)] == [DENIED, DENIED]
    assert guest.hold("open", OTHER) == "ok"
    allow_only(guest, "good.test")
    assert [guest.wait("open"), guest.reach(OTHER)] == ["ECONNRESET", DENIED]
    assert guest.site("good.test", 80, None, "good.test", "evil.test") == ["good.test", "ECONNRESET"]


def test_pip_install_and_git_clone_work_by_default(internet, guest):
    index = internet.add_package("greeting", "TEXT = 'installed'")
    data = random.Random(1).randbytes(1 << 20)
    repository = internet.add_repository("default", {"data": data})
    script = f"""pip install --quiet --no-compile --cert /tmp/internet.pem --index-url {index} greeting &&
        git clone --quiet {repository} && python3 -c 'import greeting; print(greeting.TEXT)'"""
    assert guest.sandbox.commands.run(script, timeout=240 * SLOWDOWN).stdout == "installed\n"
    assert guest.sandbox.files.read("default/data", format="bytes") == data


def test_connections_behave_as_they_would_with_no_relay(guest):
    assert isinstance(guest.transfer(OTHER, 8 << 20), float)
    assert guest.talk(OTHER, 22, "hello") == ["SSH-2.0-mock\r\nhello", "end"]
    assert guest.talk(OTHER, 23, "hello") == ["bye", "ECONNRESET"]
    assert [guest.tcp(OTHER, 9), guest.udp(OTHER, 9)] == ["ECONNREFUSED"] * 2
    assert guest.tcp(NOWHERE) == "EHOSTUNREACH"
    assert [guest.udp(OTHER, 7, size) for size in (0, 1472, 1473, 20_000)] == ["ok"] * 4
    assert guest.ping(OTHER, 3001) == "ok"


def test_dns_gives_long_answers_over_tcp_and_no_ipv6_addresses(guest):
    assert [guest.resolve("Other.Test"), guest.resolve("missing.test")] == [[OTHER], "no such name"]
    assert guest.dig(GATEWAY, "long.test", TXT) == {"code": 0, "truncated": 1, "answers": 0}
    assert guest.dig(GATEWAY, "long.test", TXT, True) == {"code": 0, "truncated": 0, "answers": 3}
    assert guest.dig(GATEWAY, "other.test", 28) == {"code": 0, "truncated": 0, "answers": 0}
    assert guest.sandbox.commands.run("ip -6 address show dev eth0").stdout == ""


def test_no_rule_of_a_sandbox_opens_a_private_range(internet, guest):
    for address in PRIVATE:
        socket.create_connection((address, 22)).close()
        assert guest.tcp(address) == "ECONNREFUSED"
    allow_only(guest, ALL, *PRIVATE, "private.test", dns_servers=PRIVATE[:1])
    assert guest.resolve("private.test") == PRIVATE[:1]
    for address in PRIVATE:
        assert guest.tcp(address) == "ECONNREFUSED"
    assert guest.reach("private.test") == DENIED
    assert guest.dig(PRIVATE[0], "other.test", 1, True) == "ECONNREFUSED"
    assert {what for address in PRIVATE for _, what in visits_to(internet, address)} == {"tcp 22"}


def test_a_guest_reaches_no_address_of_the_host_nor_its_services_nor_another_guest(node, guest, sandbox, internet):
    neighbour = Visitor.start(sandbox, internet.certificate)
    neighbour.listen(8000)
    assert neighbour.tcp("198.18.0.2", 8000) == "ok"
    with socket.create_server(("0.0.0.0", 0)) as server:
        port, api_port = server.getsockname()[1], int(node.url.rpartition(":")[2])
        socket.create_connection((HOST, port)).close()
        allow_only(guest, HOST, "host.test", "198.18.0.0/15", EXACT)
        targets = [(HOST, port), ("host.test", port), (GATEWAY, port), (GATEWAY, api_port), (GATEWAY, 1)]
        targets += [(GATEWAY, 8000), ("198.18.0.2", 8000)]
        assert [guest.tcp(*target) for target in targets] == ["ECONNREFUSED"] * len(targets)

        # An address that the host takes over is closed from then on.
        assert guest.ping(EXACT) == "ok"
        subprocess.run(["ip", "address", "add", EXACT, "dev", "lo"], check=True)
        try:
            socket.create_connection((EXACT, port)).close()
            assert [guest.tcp(EXACT, port), guest.ping(EXACT)] == ["ECONNREFUSED", "EHOSTUNREACH"]
        finally:
            subprocess.run(["ip", "address", "delete", f"{EXACT}/32", "dev", "lo"], check=True)


def test_a_packet_with_another_source_address_goes_nowhere(internet, guest):
    before = len(visits_to(internet, SECOND_DNS))
    for source in ("198.18.0.6", HOST, OTHER):
        assert guest.send_from(source, SECOND_DNS) is None
    # What is sent later has arrived by the time that it is answered.
    assert guest.udp(SECOND_DNS) == "ok"
    assert len(visits_to(internet, SECOND_DNS)) == before + 1
    assert guest.send_from("198.18.0.2", SECOND_DNS) is None
    wait_for(lambda: len(visits_to(internet, SECOND_DNS)) == before + 3)


def test_the_ruleset_drops_spoofed_packets_and_refuses_metadata_before_anything_is_let_out(node, guest):
    inside = ["nsenter", f"--net=/proc/{Vmm.of(node, guest.sandbox).pid}/ns/net"]
    listing = subprocess.check_output([*inside, "nft", "list", "chain", "ip", "hotbed", "from_guest"], text=True)
    rules = [line.partition(" comment")[0].strip() for line in listing.splitlines()[2:-2]]
    assert "policy drop" in rules[0]
    assert rules[1] == "ip saddr != 198.18.0.2 drop"
    for closed in ("169.254.0.0/16", "100.100.100.200", "168.63.129.16", "192.0.0.0/24", "224.0.0.0/3"):
        assert f"ip daddr {closed} goto refuse" in rules
    assert [rule for rule in rules[:-1] if "relay" in rule] == [f"ip daddr {GATEWAY} th dport 53 goto relay"]


def test_without_internet_access_nothing_leaves_not_even_a_dns_query(internet, guest):
    before = internet.visits()
    with Sandbox.create(timeout=300 * SLOWDOWN, allow_internet_access=False) as sandbox:
        closed = Visitor.start(sandbox, internet.certificate)
        assert closed.reach(OTHER) == DENIED
        assert closed.resolve("secret1.other.test") == "unresolved"
        assert closed.dig(GATEWAY, "secret2.other.test", TXT, True) == REFUSED_QUERY
        assert closed.dig(DNS, "secret3.other.test") == "EHOSTUNREACH"
        assert internet.visits() == before
        sandbox.update_network({})
        assert closed.reach("public.other.test") == OPEN
    assert "public.other.test" in internet.queries()
    assert "secret" not in internet.queries()


def test_deny_out_closes_addresses_and_allow_out_beats_it(guest):
    guest.sandbox.update_network({"deny_out": [OTHER]})
    assert [guest.reach("other.test"), guest.reach("good.test")] == [DENIED, OPEN]
    guest.sandbox.update_network({"deny_out": ["203.0.113.0/24", OTHER], "allow_out": [f"{OTHER}/32"]})
    assert [guest.reach(OTHER), guest.reach(SHARED)] == [OPEN, DENIED]


def test_a_domain_admits_its_addresses_for_any_protocol_and_resolves_no_other_name(internet, guest):
    internet.add_repository("by-name", {"file": "cloned"})
    allow_only(guest, "git.test", "*.wild.test")
    assert [guest.reach("git.test"), guest.reach("a.b.wild.test"), guest.reach(OTHER)] == [OPEN, OPEN, DENIED]
    assert guest.talk("git.test", 22, "SSH-2.0-guest\r\n") == ["SSH-2.0-mock\r\nSSH-2.0-guest\r\n", "end"]
    clone = "git clone --quiet git://git.test/by-name && cat by-name/file"
    assert guest.sandbox.commands.run(clone, timeout=120 * SLOWDOWN).stdout == "cloned"
    for name in ("hidden.git.test", "wild.test", "hiddenwild.test", "git.test.hidden.test"):
        assert guest.dig(GATEWAY, name) == REFUSED_QUERY
    assert "hidden" not in internet.queries()


def test_a_domain_admits_no_other_site_at_its_address_and_its_name_no_other_address(internet, guest):
    assert guest.site(SHARED, 443, "evil.test", "evil.test") == ["evil.test"]
    assert guest.udp(SHARED, 443) == "ok"
    allow_only(guest, "good.test")
    before = len(internet.visits())
    assert guest.site("good.test", 443, "good.test", "good.test") == ["good.test"]
    assert [guest.site(SHARED, 443, sni) for sni in ("evil.test", None)] == ["ECONNRESET"] * 2
    for port in (80, 8080):
        assert guest.site(SHARED, port, None, "good.test", "evil.test") == ["good.test", "ECONNRESET"]
        assert guest.site(SHARED, port, None, SHARED) == ["ECONNRESET"]
    assert guest.udp(SHARED, 443) == "EHOSTUNREACH"
    assert [guest.site(OTHER, port, "good.test", "good.test") for port in (80, 443)] == ["ECONNREFUSED"] * 2
    assert {(to, what) for to, _, what in internet.visits()[before:] if not what.startswith("tcp")} == {
        (SHARED, "http good.test")
    }


def test_a_domain_entry_admits_the_dns_servers_and_what_they_answer(guest):
    allow_only(guest, "*.wild.test")
    assert [guest.dig(SECOND_DNS, "own.wild.test"), guest.tcp(OWN)] == ["EHOSTUNREACH", "ECONNREFUSED"]
    allow_only(guest, "*.wild.test", dns_servers=[SECOND_DNS])
    assert [guest.dig(SECOND_DNS, name)["answers"] for name in ("own.wild.test", "other.test")] == [1, 1]
    assert [guest.tcp(OWN), guest.tcp(OTHER), guest.tcp(DNS, 53)] == ["ok", "ECONNREFUSED", "ECONNREFUSED"]


def test_new_rules_end_the_flows_that_they_forbid_and_no_others(guest):
    for key, *target in [
        ("kept", OTHER),
        ("cut", EXACT),
        ("good", "good.test", 443, "good.test"),
        ("evil", "evil.test", 443, "evil.test"),
    ]:
        assert guest.hold(key, *target) == "ok"
    assert [guest.hold_udp("udp kept", OTHER), guest.hold_udp("udp cut", EXACT)] == ["ok"] * 2
    allow_only(guest, OTHER, "good.test")
    assert [guest.wait("cut"), guest.wait("evil"), guest.use("udp cut")] == ["ECONNRESET"] * 2 + ["EHOSTUNREACH"]
    guest.sandbox.set_timeout(3600)
    assert [guest.use("kept"), guest.use("udp kept"), guest.ask("good", "good.test")] == ["ok", "ok", "good.test"]


def test_rules_and_known_addresses_outlast_a_fork_a_pause_and_a_rollback_and_connections_fail(node, internet):
    def post(action, **body):
        return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{action}", json=body).raise_for_status()

    def hold_connections():
        assert [guest.hold("plain", WILD), guest.hold_mapped("mapped", WILD)] == ["ok"] * 2

    def check(restored):
        assert [restored.wait("plain"), restored.wait("mapped")] == ["ECONNRESET"] * 2
        assert [restored.reach(WILD), restored.reach(OTHER)] == [OPEN, DENIED]
        assert restored.resolve("other.test") == "unresolved"

    with contextlib.ExitStack() as stack:
        rules = {"allow_out": ["*.kept.wild.test"], "deny_out": [ALL]}
        sandbox = stack.enter_context(Sandbox.create(timeout=600 * SLOWDOWN, network=rules))
        guest = Visitor.start(sandbox, internet.certificate)
        assert [guest.tcp(WILD), guest.resolve("a.kept.wild.test")] == ["ECONNREFUSED", [WILD]]

        hold_connections()
        check(Visitor(stack.enter_context(sandbox.fork(timeout=600 * SLOWDOWN)[0])))
        snapshot_id = post("snapshots", durability="resident").json()["snapshotID"]
        stack.callback(node.http.delete, f"/templates/{snapshot_id}")
        assert guest.use("plain") == "ok"

        for durability in ("resident", "local"):
            hold_connections()
            post("pause", durability=durability)
            sandbox.connect(timeout=600 * SLOWDOWN)
            check(guest)
        post("rollback", snapshotID=snapshot_id)
        check(guest)


def test_a_connection_that_misses_its_reset_after_a_fork_gets_it_later(internet, sandbox):
    def run(where, command):
        where.commands.run(command, user="root", timeout=60 * SLOWDOWN)

    assert Visitor.start(sandbox, internet.certificate).hold("plain", OTHER) == "ok"
    # What the guest sends itself to set the reset off is lost while `lo` is down.
    run(sandbox, "ip link set lo down")
    with sandbox.fork(timeout=300 * SLOWDOWN)[0] as child:
        run(child, "sleep 0.5; ip link set lo up")
        assert Visitor(child).wait("plain") == "ECONNRESET"
