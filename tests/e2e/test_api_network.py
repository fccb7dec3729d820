"""Network settings as the SDK and the CLI send and read them. What they do to traffic is tested with that traffic."""

import json

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException


@pytest.mark.sdk
def test_settings_and_the_traffic_token_read_back_after_a_pause_and_an_update_replaces_the_outbound_ones(node):
    inbound = {"allow_public_traffic": False, "mask_request_host": "app.test:${PORT}"}
    network = {"allow_out": ["*.example.test", "192.0.2.1"], "deny_out": [ALL_TRAFFIC], **inbound}

    def shown(box):
        return {name: value for name, value in box.get_info().network.items() if name in network}

    with Sandbox.create(network=network, allow_internet_access=False) as box:
        box.pause()
        again = Sandbox.connect(box.sandbox_id)
        assert box.traffic_access_token and again.traffic_access_token == box.traffic_access_token
        assert (shown(box), box.get_info().allow_internet_access) == (network, False)

        for refused, words in [
            ({"deny_out": ["a.test"]}, r"denyOut\[0\]"),
            ({"rules": {"a.test": []}}, "rules is not"),
        ]:
            with pytest.raises(SandboxException, match=words):
                box.update_network(refused)
        assert shown(box) == network
        box.update_network({"deny_out": ["198.51.100.0/24"]})
        assert (shown(box), box.get_info().allow_internet_access) == (
            {"deny_out": ["198.51.100.0/24"], **inbound},
            None,
        )


def test_the_cli_starts_a_sandbox_with_settings_and_changes_them_live(node):
    started = node.cli("start", "--allow", "a.test,192.0.2.0/24", "--private-ports", "--https-port", "8443").stdout
    box = json.loads(started)["sandboxID"]

    def network(*flags):
        return json.loads(node.cli("network", box, *flags).stdout)

    inbound = {"allowPublicTraffic": False, "exposeLocalhostPorts": True, "httpsPorts": [8443]}
    assert network() == {"allowInternetAccess": False, "allowOut": ["a.test", "192.0.2.0/24"], **inbound}
    token = node.cli("network", box, "--token").stdout.strip()
    assert token.decode() == Sandbox.connect(box).traffic_access_token and token not in started

    changed = network("--deny", "192.0.2.0/24", "--dns", "198.51.100.53")
    assert changed == {
        "allowInternetAccess": True,
        "denyOut": ["192.0.2.0/24"],
        "dnsServers": ["198.51.100.53"],
        **inbound,
    }
    assert node.cli("network", box, "--open", "--no-internet", check=False).returncode == 2
    assert network() == changed
    assert network("--no-internet") == {"allowInternetAccess": False, **inbound}
    assert network("--open") == {"allowInternetAccess": True, **inbound}
    node.cli("rm", box)
