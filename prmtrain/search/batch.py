"""Many searches advance together: a round is one call to the policy and one to the PRM, for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from prmtrain.errors import InputError
from prmtrain.policy import Completion, Policy, Prompt
from prmtrain.search.methods import Method
from prmtrain.search.problems import Problem
from prmtrain.search.steps import FENCE
from prmtrain.search.tree import Ask, Found, Node
from prmtrain.types import Aggregate, ScoredTrace, Trace

_ASKS_PER_SEED = 2**32


class Scorer(Protocol):
    def score(self, traces: Iterable[Trace], *, aggregate: Aggregate | None = None) -> list[ScoredTrace | None]:
        """Leaves out a trace that is too long."""

    def release(self, owner: int) -> int:
        """The tokens computed for the traces with this id, of which no more will come."""


@dataclass(eq=False)
class Job:
    """One method at work on one problem. It ends with `found`, or with `refusal` if the policy cannot read it."""

    index: int
    problem: Problem
    method: Method
    seed: int
    nodes: list[Node] = field(default_factory=lambda: [Node()])  # the root first, and parents before children
    found: Found | None = None
    refusal: str | None = None
    tokens_scored: int = 0

    def __post_init__(self) -> None:
        self._search = self.method.search(self.nodes[0], self.ballot)
        self._asked = 0
        self.asks = next(self._search)

    def text(self, node: Node) -> str:
        return self.problem.boundary.separator.join(each.text for each in node.path())

    def ballot(self, node: Node) -> str | None:
        return None if node.fault in ("cut_off", "empty") else self.problem.ballot(self.text(node))

    def prompt(self, ask: Ask) -> Prompt:
        """Its seed follows from the job's and from its place in the job, never from the batch."""
        boundary, self._asked = self.problem.boundary, self._asked + 1
        written = "".join(node.text + boundary.separator for node in ask.node.path())
        stop = (boundary.separator,) if not ask.whole else (FENCE,) if boundary.code else ()
        seed = self.seed * _ASKS_PER_SEED + self._asked
        return Prompt(self.problem.question, self.problem.opening + written, ask.count, seed, stop)

    def grow(self, ask: Ask, completion: Completion) -> Node:
        """Add a candidate to the tree, and return its last node."""
        boundary, node = self.problem.boundary, ask.node
        text, fence, _ = completion.text.partition(FENCE) if boundary.code else (completion.text, "", "")
        for piece in boundary.pieces(text) if ask.whole else [text]:
            self.nodes.append(node := Node(node, piece, boundary.step(piece)))
        node.tokens = completion.tokens
        closed = bool(fence) or self.problem.is_answered(self.text(node))
        node.ends = ask.whole or completion.finish != "stop" or closed
        if completion.finish == "length" and not fence:
            node.fault = "cut_off"
        elif node.ends and not node.steps():
            node.fault = "empty"
        return node

    def resume(self, leaves: list[Node]) -> None:
        try:
            self.asks = self._search.send(leaves)
        except StopIteration as end:
            self.found = end.value


def advance(
    jobs: Iterable[Job], policy: Policy, scorer: Scorer | None, *, width: int, aggregate: Aggregate | None = None
) -> Iterator[Job]:
    """Yield each job as it ends. The next one takes its place, so that `width` are under way."""
    waiting, active = iter(jobs), list[Job]()
    while active := [*active, *islice(waiting, width - len(active))]:
        leaves = _sample(active, policy)
        if scorer is not None:
            _score(leaves, scorer, aggregate)
        for job in active:
            if job.refusal is None:
                job.resume(leaves[job])
            if job.found or job.refusal:
                job.tokens_scored = 0 if scorer is None else scorer.release(job.index)
                yield job
        active = [job for job in active if not (job.found or job.refusal)]


def _sample(jobs: Sequence[Job], policy: Policy) -> dict[Job, list[Node]]:
    asks = [(job, ask) for job in jobs for ask in job.asks]
    leaves: dict[Job, list[Node]] = {job: [] for job in jobs}
    for (job, ask), reply in zip(asks, _replies([job.prompt(ask) for job, ask in asks], policy), strict=True):
        if isinstance(reply, InputError) and ask.node.parent is None:
            job.refusal = str(reply)
        else:  # a solution that has outgrown the policy is cut off
            completions = [Completion("", "length", 0)] if isinstance(reply, InputError) else reply
            leaves[job] += [job.grow(ask, completion) for completion in completions]
    return leaves


def _replies(prompts: list[Prompt], policy: Policy) -> Sequence[list[Completion] | InputError]:
    try:
        return policy.sample(prompts)
    except InputError as error:  # one prompt is too long, and the others may not be
        if len(prompts) == 1:
            return [error]
    middle = len(prompts) // 2
    return [*_replies(prompts[:middle], policy), *_replies(prompts[middle:], policy)]


def _score(leaves: dict[Job, list[Node]], scorer: Scorer, aggregate: Aggregate | None) -> None:
    traces = {
        node: Trace(job.problem.text, steps or [""], id=job.index)
        for job, nodes in leaves.items()
        for node in nodes
        if (steps := node.steps()) or node.ends
    }
    scored = {id(each.trace): each for each in scorer.score(traces.values(), aggregate=aggregate) if each}
    for node, trace in traces.items():
        node.scored = scored.get(id(trace))
        if node.scored is None:
            node.fault = node.fault or "too_long_to_score"
