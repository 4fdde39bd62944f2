"""A search tree, and what a method may ask for to grow it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from prmtrain.types import ScoredTrace

# Why a result is less than the method meant it to be.
Flag = Literal["out_of_iterations", "all_rejected", "out_of_steps", "cut_off", "empty", "too_long_to_score"]


@dataclass(eq=False)
class Node:
    """A piece of the policy's text. One that is blank, as when the policy ends or skips a line, adds no step."""

    parent: Node | None = None
    text: str = ""
    step: str = ""
    tokens: int = 0  # generated; a whole solution's are all on its last node
    ends: bool = False
    fault: Flag | None = None
    scored: ScoredTrace | None = None  # the path up to here, where a candidate ended
    taken: bool = False  # the search went on from here, at least for a while
    unguided: bool = False  # sampled to complete a solution after the search gave up

    def path(self) -> list[Node]:
        """From the first step down to this node."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def steps(self) -> list[str]:
        return [node.step for node in self.path() if node.step]


@dataclass(frozen=True)
class Ask:
    """For `count` candidates after `node`: single steps, or with `whole` all the rest of a solution."""

    node: Node
    count: int = 1
    whole: bool = False


@dataclass(frozen=True)
class Found:
    node: Node
    flag: Flag | None = None
