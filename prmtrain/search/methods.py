"""The search methods. Each is a generator that asks for candidates and is sent the nodes at which they end, scored.

So a method reads as if it had the policy and the PRM to itself, while many problems share their batches.
"""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import ClassVar, Literal

from prmtrain.evaluation.searches import Vote, elect
from prmtrain.search.tree import Ask, Flag, Found, Node

Search = Generator[list[Ask], list[Node], Found]
Ballot = Callable[[Node], str | None]  # equal for solutions with the same answer

THRESHOLDS = (0.3, 0.7)
_Verdict = Literal["positive", "neutral", "negative"]


@dataclass(frozen=True)
class Greedy:
    """HGS-PRM (Ma et al., 2023). An iteration samples and scores one step, and a node gets `bandwidth` at most."""

    name: ClassVar[str] = "greedy"
    bandwidth: int = 4
    iterations: int = 100
    thresholds: tuple[float, float] | None = None

    def search(self, root: Node, ballot: Ballot) -> Search:
        children: dict[Node, list[Node]] = defaultdict(list)
        spare: dict[Node, list[Node]] = defaultdict(list)  # the neutral children that are still to be tried
        node, visited, left = root, [root], self.iterations
        while not node.ends:
            if len(children[node]) < self.bandwidth:
                if not left:
                    return (yield from _complete(node, "out_of_iterations"))
                (child,), left = (yield [Ask(node)]), left - 1
                # A repeat was turned down before, is waiting its turn, or has led nowhere.
                verdict = "negative" if any(_same(child, other) for other in children[node]) else self._verdict(child)
                children[node].append(child)
                if verdict == "neutral":
                    spare[node].append(child)
                if verdict != "positive":
                    continue
            elif spare[node]:
                spare[node].remove(child := max(spare[node], key=_promise))
            elif node.parent is not None:
                node = node.parent
                continue
            else:
                furthest = max(visited, key=lambda each: (len(each.steps()), _merit(each)))
                return (yield from _complete(furthest, "all_rejected"))
            child.taken, node = True, child
            visited.append(child)
        return Found(node)

    def _verdict(self, node: Node) -> _Verdict:
        if node.fault is not None:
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
    """Each beam gets `bandwidth` candidates, and the best go on. A finished solution keeps its beam to itself."""

    name: ClassVar[str] = "beam"
    beams: int = 2
    bandwidth: int = 4
    max_steps: int = 50

    def search(self, root: Node, ballot: Ballot) -> Search:
        live, finished = [root], list[Node]()
        flag: Flag = "out_of_steps"
        for _ in range(self.max_steps):
            room = self.beams - len(finished)
            candidates = yield [Ask(node, self.bandwidth * max(room // len(live), 1)) for node in live]
            kept: list[Node] = []
            for node in sorted(candidates, key=_merit, reverse=True):
                if len(kept) < room and node.fault is None and not any(_same(node, other) for other in kept):
                    node.taken = True
                    kept.append(node)
            if not kept:
                flag = "all_rejected"
                break
            finished += [node for node in kept if node.ends]
            if not (live := [node for node in kept if not node.ends]):
                break
        if finished:
            return Found(max(finished, key=_merit))
        return (yield from _complete(live[0], flag))


@dataclass(frozen=True)
class BestOfN:
    name: ClassVar[str] = "best-of-n"
    samples: int = 8
    vote: Vote = "best"

    def search(self, root: Node, ballot: Ballot) -> Search:
        leaves = yield [Ask(root, self.samples, whole=True)]
        scores = [None if leaf.scored is None else leaf.scored.score for leaf in leaves]
        return Found(leaves[elect([*map(ballot, leaves)], scores, self.vote)])


class Majority(BestOfN):
    name = "majority"


class Single(BestOfN):
    name = "single"


Method = Greedy | Beam | BestOfN


def _complete(node: Node, flag: Flag) -> Search:
    (leaf,) = yield [Ask(node, whole=True)]
    for each in leaf.path()[len(node.path()) :]:
        each.unguided = True
    return Found(leaf, flag)


def _same(first: Node, second: Node) -> bool:
    return (first.parent, first.step, first.ends) == (second.parent, second.step, second.ends)


def _promise(node: Node) -> float:
    assert node.scored is not None
    return node.scored.step_probabilities["correct"][-1]


def _merit(node: Node) -> tuple[float, float]:
    """The solution's score so far. The last step breaks the ties that taking the minimum leaves."""
    return (-1, -1) if node.scored is None else (node.scored.score, node.scored.step_scores[-1])
