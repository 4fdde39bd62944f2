"""The search tree, and the methods that grow it.

A method's `search` is a generator. It yields `Ask`s for candidates, is sent the scored nodes at which those candidates
end, and returns what it has `Found`. So a method reads as if it had the policy and the PRM to itself, while many
problems share their batches.
"""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import ClassVar, Literal

from prmtrain.evaluation.searches import Vote, elect
from prmtrain.types import ScoredTrace

THRESHOLDS = (0.3, 0.7)  # between a negative, a neutral and a positive step

# Why a candidate is unusable, or why a search gave up. These names are stored in results.
Flag = Literal["out_of_iterations", "all_rejected", "out_of_steps", "cut_off", "empty", "too_long_to_score"]


@dataclass(eq=False)
class Node:
    """A piece of the policy's text. A blank one, as when the policy ends or skips a line, adds no step."""

    parent: "Node | None" = None
    text: str = ""  # as the policy wrote it
    step: str = ""  # as the PRM reads it
    tokens: int = 0  # generated; a completion of several steps counts them all on its last node
    ends: bool = False  # the solution ends here
    flag: Flag | None = None
    scored: ScoredTrace | None = None  # the path up to here, where a candidate ended
    taken: bool = False  # the search went on from here, at least for a while
    unguided: bool = False  # sampled to complete a solution after the search gave up

    @property
    def can_answer(self) -> bool:
        """False if the solution was cut off or is empty. Any number in it is then not its answer."""
        return self.flag not in ("cut_off", "empty")

    def path(self) -> list["Node"]:
        """Return the nodes from the first step down to this one, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def steps(self) -> list[str]:
        return [node.step for node in self.path() if node.step]


@dataclass(frozen=True)
class Ask:
    """A request for `count` candidates after `node`: single steps or, with `to_end`, the rest of a solution."""

    node: Node
    count: int = 1
    to_end: bool = False


@dataclass(frozen=True)
class Found:
    """The last node of the chosen solution and, if the method gave up, why."""

    node: Node
    flag: Flag | None = None


Strategy = Generator[list[Ask], list[Node], Found]
Ballot = Callable[[Node], str | None]  # what a solution votes for: equal for solutions with the same answer


@dataclass(frozen=True)
class Greedy:
    """Greedy search with backtracking: HGS-PRM (Ma et al., 2023).

    An iteration samples and scores one step. A positive step is taken at once. When a node has had `bandwidth`
    candidates, its best neutral one is taken, or else the search goes back to its parent.
    """

    name: ClassVar[str] = "greedy"
    bandwidth: int = 4
    iterations: int = 100
    thresholds: tuple[float, float] | None = None

    def search(self, root: Node, ballot: Ballot) -> Strategy:
        children: dict[Node, list[Node]] = defaultdict(list)
        spare: dict[Node, list[Node]] = defaultdict(list)  # the neutral children that are still to be tried
        node, visited, left = root, [root], self.iterations
        while not node.ends:
            if len(children[node]) < self.bandwidth:
                if not left:
                    return (yield from _complete(node, "out_of_iterations"))
                (child,) = yield [Ask(node)]
                left -= 1
                # A repeat was turned down before, is waiting its turn, or has led nowhere.
                verdict = "negative" if any(_same(child, other) for other in children[node]) else self._verdict(child)
                children[node].append(child)
                if verdict == "neutral":
                    spare[node].append(child)
                if verdict != "positive":
                    continue
            elif spare[node]:
                spare[node].remove(child := max(spare[node], key=_chance_correct))
            elif node.parent is not None:
                node = node.parent
                continue
            else:
                furthest = max(visited, key=lambda each: (len(each.steps()), _rank(each)))
                return (yield from _complete(furthest, "all_rejected"))
            child.taken, node = True, child
            visited.append(child)
        return Found(node)

    def _verdict(self, node: Node) -> Literal["positive", "neutral", "negative"]:
        """Classify a node's step: by the likeliest class of a PRM that has three, or else by the thresholds."""
        if node.flag is not None:
            return "negative"
        if not node.step:
            return "positive"
        assert node.scored is not None
        classes = node.scored.step_probabilities
        if self.thresholds is None and "neutral" in classes:
            likeliest = max(classes, key=lambda name: classes[name][-1])
            return "positive" if likeliest == "correct" else "negative" if likeliest == "wrong" else "neutral"
        (low, high), score = self.thresholds or THRESHOLDS, node.scored.step_scores[-1]
        return "positive" if score >= high else "neutral" if score >= low else "negative"


@dataclass(frozen=True)
class Beam:
    """Beam search: each beam gets `bandwidth` candidates, and the best go on. A finished solution keeps its beam."""

    name: ClassVar[str] = "beam"
    beams: int = 2
    bandwidth: int = 4
    max_steps: int = 50

    def search(self, root: Node, ballot: Ballot) -> Strategy:
        live, finished = [root], list[Node]()
        flag: Flag = "out_of_steps"
        for _ in range(self.max_steps):
            room = self.beams - len(finished)
            candidates = yield [Ask(node, self.bandwidth * max(room // len(live), 1)) for node in live]
            kept: list[Node] = []
            for node in sorted(candidates, key=_rank, reverse=True):
                if len(kept) < room and node.flag is None and not any(_same(node, other) for other in kept):
                    node.taken = True
                    kept.append(node)
            if not kept:
                flag = "all_rejected"
                break
            finished += [node for node in kept if node.ends]
            if not (live := [node for node in kept if not node.ends]):
                break
        if finished:
            return Found(max(finished, key=_rank))
        return (yield from _complete(live[0], flag))


@dataclass(frozen=True)
class BestOfN:
    """Sample complete solutions, and choose one by its score or by a vote on the answers."""

    name: ClassVar[str] = "best-of-n"
    samples: int = 8
    vote: Vote = "best"

    def search(self, root: Node, ballot: Ballot) -> Strategy:
        leaves = yield [Ask(root, self.samples, to_end=True)]
        scores = [None if leaf.scored is None else leaf.scored.score for leaf in leaves]
        return Found(leaves[elect([*map(ballot, leaves)], scores, self.vote)])


class Majority(BestOfN):
    """The baseline that takes the most common answer."""

    name = "majority"


class Single(BestOfN):
    """The baseline that takes one sample."""

    name = "single"


Method = Greedy | Beam | BestOfN


def _complete(node: Node, flag: Flag) -> Strategy:
    """Finish the solution from `node` without the PRM's guidance, after a method has given up."""
    (leaf,) = yield [Ask(node, to_end=True)]
    for each in leaf.path()[len(node.path()) :]:
        each.unguided = True
    return Found(leaf, flag)


def _same(first: Node, second: Node) -> bool:
    return (first.parent, first.step, first.ends) == (second.parent, second.step, second.ends)


def _chance_correct(node: Node) -> float:
    assert node.scored is not None
    return node.scored.step_probabilities["correct"][-1]


def _rank(node: Node) -> tuple[float, float]:
    """Return a sort key: the solution's score so far, then its last step's, to break the ties that `min` leaves."""
    return (-1, -1) if node.scored is None else (node.scored.score, node.scored.step_scores[-1])
