"""Starts real nodes for the end-to-end tests, and looks at what they do to their host."""

from .node import Node, Server
from .setup import HOTBED, IN_LAB, ROOT, SLOWDOWN, TARGET, wait_for

__all__ = ["HOTBED", "IN_LAB", "ROOT", "SLOWDOWN", "TARGET", "Node", "Server", "wait_for"]
