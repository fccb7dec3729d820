"""Starts real nodes for the end-to-end tests, and looks at what they do to their host."""

from .cluster import Cluster
from .node import Node, Server
from .setup import FIXTURES, HOTBED, IN_LAB, ROOT, SLOWDOWN, TARGET, wait_for
from .witness import Witness

__all__ = [
    "FIXTURES",
    "HOTBED",
    "IN_LAB",
    "ROOT",
    "SLOWDOWN",
    "TARGET",
    "Cluster",
    "Node",
    "Server",
    "Witness",
    "wait_for",
]
