"""Real Debian images, from what scripts/fixture-debian has made.

    with Internet() as internet:
        debian.publish_packages(internet)
        name = registry.push(debian.image(layer(file("etc/motd", "hi"))), "debian:1")

Its only package source is in the mock internet, and has just the tools that a build adds. Installing those takes
minutes under emulation. Without `publish_packages`, a build warns and goes on without them.
"""

import functools
from collections.abc import Mapping
from typing import Any

from .images import PATH, Image, Layer, file, folder, layer, layer_from_tar
from .internet import Internet
from .setup import FIXTURES

FOLDER = FIXTURES / "debian"
SOURCE = "http://good.test/debian"


@functools.cache
def _layer(name: str) -> Layer:
    assert (FOLDER / ".key").exists(), "run scripts/fixture-debian"
    return layer_from_tar(FOLDER / name, "zstd")


def image(*more: Layer, env: Mapping[str, str] | None = None, **config: Any) -> Image:
    """The smallest Debian system, as `debian:trixie-slim` is, with more layers on top. The keywords are `Image`'s."""
    sources = layer(folder("etc/apt"), file("etc/apt/sources.list", f"deb [trusted=yes] {SOURCE} ./\n"))
    return Image([_layer("base.tar"), sources, *more], {"PATH": PATH, **(env or {})}, **config)


def docker_layer() -> Layer:
    """What installing docker.io adds to `image()`."""
    return _layer("docker.tar")


def publish_packages(internet: Internet) -> None:
    assert internet.add_folder("debian", FOLDER / "repository") == SOURCE
