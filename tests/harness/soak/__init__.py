"""Clients that mix every operation on a node while its processes are killed, and what the node holds afterwards."""

from .chaos import Chaos
from .level import Level
from .worker import Worker

__all__ = ["Chaos", "Level", "Worker"]
