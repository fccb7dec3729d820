"""What a cluster has acknowledged under faults, and the checker that holds it to that.

Each sandbox has a log, to which clients append numbers. A sandbox that went back in time, or that ran in two places,
has a log without a number that was acknowledged.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass
class History:
    """Of a sandbox or a snapshot."""

    acknowledged: list[str] = field(default_factory=list)
    # Appends whose answers never came.
    doubtful: set[str] = field(default_factory=set)
    # Whether the repository has all of it.
    committed: bool = False
    # Whether a delete has been sent.
    deleted: bool = False

    def copy(self) -> "History":
        return History(list(self.acknowledged), set(self.doubtful))


@dataclass
class Ledger:
    sandboxes: dict[str, History] = field(default_factory=dict)
    snapshots: dict[str, History] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)

    def saw_log(self, name: str, history: History, log: list[str]) -> None:
        if [entry for entry in log if entry not in history.doubtful] != history.acknowledged:
            self.violations.append(f"{name} has the log {log}, and {history.acknowledged} was acknowledged")

    def saw_gone(self, name: str, message: str) -> None:
        history = self.sandboxes[name]
        if history.deleted:
            return
        if history.committed:
            self.violations.append(f"the committed pause of {name} is lost: {message}")
        else:
            self.violations.append(f"{name} was acknowledged, and is forgotten: {message}")

    def saw_running(self, by_node: Mapping[str, Iterable[str]]) -> None:
        """Takes sandboxes that ran at one instant."""
        places: dict[str, list[str]] = {}
        for node, names in by_node.items():
            for name in names:
                places.setdefault(name, []).append(node)
        self.violations += [f"{name} runs on {nodes}" for name, nodes in places.items() if len(nodes) > 1]

    def saw_left(self, things: Iterable[str]) -> None:
        self.violations += [f"leaked: {thing}" for thing in things]
