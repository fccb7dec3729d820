"""Pulls from real registries, which may be private, down, slow or wrong."""

import contextlib
import random
from types import SimpleNamespace

import pytest
from e2b import BuildException, Sandbox, Template

from harness import SLOWDOWN, Node, builds, images
from harness.registry import PASSWORD, USERNAME, Fault, Registry

# A name that only the node's proxy can resolve.
BEHIND_PROXY = "mirror.invalid"


@pytest.fixture(scope="module")
def world():
    with contextlib.ExitStack() as stack:
        kinds = {"open": {}, "unlisted": {}, "basic": {"auth": "basic"}, "token": {"auth": "token", "tls": True}}
        it = SimpleNamespace(**{name: stack.enter_context(Registry(**kind)) for name, kind in kinds.items()})
        config = f"""
            [registries]
            private = ["{it.token.host}"]
            insecure = ["{it.open.host}", "{it.basic.host}", "{BEHIND_PROXY}"]
            logins = {{ "{it.basic.host}" = "{USERNAME}:{PASSWORD}" }}
            ca_file = "{it.token.ca_file}"
            attempts = 4
            timeout_s = {3 * SLOWDOWN}
            [builds]
            install_tools = false
            [pool_manager]
            pool_size = 0
        """
        proxy = {"http_proxy": f"http://{it.open.host}", "no_proxy": "127.0.0.1,localhost"}
        it.node = stack.enter_context(contextlib.closing(Node(config, proxy)))
        it.node.start()
        it.node.cli("tenant", "create", "team")
        it.tenant = it.node.cli("key", "create", "-q", "--tenant", "team").stdout.decode().strip()
        yield it


def failure(world, name, *login, **options):
    with pytest.raises(BuildException) as caught:
        builds.build(world.node, Template().from_image(name, *login), "failed", **options)
    assert f"cannot pull {name}" in str(caught.value)
    assert PASSWORD not in str(caught.value) + world.node.log
    return str(caught.value)


# A build from it ends once the manifest and the configuration are in, with an error that shows that they are.
FOREIGN = images.Image([], platform="linux/arm64")
WAS_READ = "no image for linux/amd64, only for linux/arm64"


def test_a_tenant_builds_from_a_private_index_while_the_registry_stumbles(world):
    noise = random.Random(1).randbytes(300_000)
    layers = [
        images.layer(images.file(f"etc/{kind}", kind), images.file(f"noise-{kind}", noise), compression=kind)
        for kind in ("gzip", "zstd", "plain")
    ]
    ours = images.busybox(*layers, env={"PLATFORM": "amd64"})
    others = [images.busybox(env={"PLATFORM": it}, platform=f"linux/{it}") for it in ("arm64", "amd64/v3")]
    name = world.token.push(images.Index([*others, ours]), "team/app:1")
    gzip, zstd, plain = (layer.blob.digest for layer in layers)
    faults = [Fault("down", "/token", 1), Fault("flip", "/manifests/sha256", 1), Fault("hang_up", gzip, 1)]
    faults += [Fault("flip", gzip, 1), Fault("cut", zstd, 1), Fault("stall", plain, 1)]
    with contextlib.ExitStack() as stack:
        for fault in faults:
            stack.enter_context(world.token.failing(fault))
        builds.build(world.node, Template().from_image(name, USERNAME, PASSWORD), "app", api_key=world.tenant)
    assert [fault.hits for fault in faults] == [1] * len(faults)
    # The layer that was cut went on where it stopped.
    assert world.token.sent(zstd) == len(layers[1].blob.data)

    with Sandbox.create("app", **{**world.node.sdk, "api_key": world.tenant}) as sandbox:
        assert builds.output(sandbox, "echo $PLATFORM; cat /etc/gzip /etc/zstd /etc/plain") == "amd64\ngzipzstdplain"
        assert sandbox.files.read("/noise-zstd", format="bytes") == noise


def test_a_private_registry_takes_the_right_credentials_alone(world):
    name = world.token.push(FOREIGN, "team/secret:1")
    assert WAS_READ in failure(world, name, USERNAME, PASSWORD)
    assert "unauthorised: the image needs credentials" in failure(world, name)
    assert "unauthorised: the credentials are wrong" in failure(world, name, USERNAME, "guess")
    assert "not found" in failure(world, f"{name}0", USERNAME, PASSWORD)

    name = world.basic.push(FOREIGN, "team/secret:1")
    assert WAS_READ in failure(world, name, api_key=world.tenant)
    assert "unauthorised: the credentials are wrong" in failure(world, name, USERNAME, "guess")


@pytest.mark.parametrize(
    ("kind", "part", "words"),
    [
        ("down", "manifest", "answered 503 Service Unavailable: down for a test"),
        ("hang_up", "config", "cannot reach"),
        ("trickle", "manifest", "is too slow"),
        ("flip", "layer", "layer 1 of 1: the registry sent damaged bytes"),
    ],
)
def test_a_registry_that_keeps_failing_is_tried_again_and_then_named(world, kind, part, words):
    image = images.Image([images.layer(images.file("a", random.Random(2).randbytes(9000)))], docker=True)
    name = world.open.push(image, "failing:1")
    paths = {"manifest": "/manifests/", "config": image.config().digest, "layer": image.layers[0].blob.digest}
    with world.open.failing(Fault(kind, paths[part])) as fault:
        message = failure(world, name)
    assert words in message and "tried 4 times" in message
    assert fault.hits >= 4


def test_only_the_operator_reaches_an_unlisted_private_address(world):
    name = world.unlisted.push(FOREIGN, "inside:1")
    for spelling in (name, name.replace("127.0.0.1", "localhost")):
        assert "is on a private address" in failure(world, spelling, api_key=world.tenant)
    assert world.unlisted.requests == []
    assert WAS_READ in failure(world, name)


def test_a_listed_registry_is_reached_through_the_nodes_proxy(world):
    world.open.push(FOREIGN, "far:1")
    assert WAS_READ in failure(world, f"{BEHIND_PROXY}/far:1", api_key=world.tenant)
    assert f"http://{BEHIND_PROXY}/v2/far/manifests/1" in [request.path for request in world.open.requests]
