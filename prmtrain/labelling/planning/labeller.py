"""PDDL2PRM's labels, for a given plan or for candidates drawn along an optimal one."""

import math
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from prmtrain.labelling.planning.bundled import fitting_templates
from prmtrain.labelling.planning.items import Job
from prmtrain.labelling.planning.planner import Planner
from prmtrain.labelling.planning.ratings import RATINGS, rate
from prmtrain.labelling.planning.sentences import NO_ACTION, Templates, Writer
from prmtrain.labelling.planning.task import Action, State, read_action, without_comments, written
from prmtrain.labelling.runner import Item, Labeller, Result
from prmtrain.types import Trace


@dataclass(frozen=True)
class Planning(Labeller):
    candidates: int = 4
    rules: bool = True
    templates: dict[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        return {
            "method": "planning",
            "meaning": ", ".join(f"{rating:g}: {name}" for name, rating in RATINGS.items()),
            **{name.replace("-", "_"): version(name) for name in ("unified-planning", "up-fast-downward")},
        }

    def start(self) -> None:
        from prmtrain.labelling.planning.parse import prepare_parser

        prepare_parser()

    def label(self, item: Item, seed: int) -> Iterator[Result]:
        from prmtrain.labelling.planning.parse import parse_task

        job: Job = item.data
        task = parse_task(job.domain, job.problem)
        writer = Writer(task, fitting_templates(task) if self.templates is None else Templates(**self.templates))
        page = _Page(writer, writer.problem(rules=self.rules), job.extra)
        steps = [step for step in job.steps or () if without_comments(step)]  # a plan file ends in a comment
        page.counts["blank_or_comment_steps_left_out"] = len(job.steps or ()) - len(steps)
        with tempfile.TemporaryDirectory(prefix="prmtrain-planning-") as scratch:
            planner = Planner(task, job.domain, job.problem, Path(scratch))
            if steps:
                yield from _rate_plan(planner, steps, page)
            elif job.steps is not None or task.solved(task.initial):
                yield _empty_plan(task.solved(task.initial), page)
            elif math.isinf(planner.distance(task.initial)):
                yield Result(counts={"problems_dropped_as_unsolvable": 1})
            else:
                yield from _grow_tree(planner, self.candidates, random.Random(seed), page)


@dataclass(frozen=True)
class _Page:
    """Writes the traces of one problem, and counts their ratings."""

    writer: Writer
    problem: str
    extra: dict[str, Any]
    counts: Counter[str] = field(default_factory=Counter)

    def trace(self, steps: Sequence[str], ratings: Sequence[str | None], correct: bool | None, **record: Any) -> Trace:
        sentences = list(map(self._sentence, steps))
        labels = [None if name is None else RATINGS[name] for name in ratings]
        record = {"actions": list(steps)} | {key: value for key, value in record.items() if value is not None}
        return Trace(self.problem, sentences, labels, correct=correct, extra=self.extra | {"labelling": record})

    def _sentence(self, step: str) -> str:
        """Prose stays as it is."""
        action = read_action(step)
        return self.writer.step(action) if action and ("(" in step or action[0] in self.writer.task.schemas) else step

    def count(self, rating: str) -> str:
        self.counts[f"actions_{rating.replace(' ', '_')}"] += 1
        return rating


def _empty_plan(solved: bool, page: _Page) -> Result:
    """A trace needs a step, so it gets the claim that an empty plan makes."""
    extra: dict[str, Any] = page.extra | {"labelling": {"actions": []}}
    page.counts["empty_plans"] += 1
    return Result([Trace(page.problem, [NO_ACTION], [float(solved)], correct=solved, extra=extra)], page.counts)


def _rate_plan(planner: Planner, steps: Sequence[str], page: _Page) -> Iterator[Result]:
    """The verdict and the first impossible action are known before any search, so a time-out keeps them."""
    task, actions = planner.task, [read_action(step) for step in steps]
    states, valid = task.run(actions), task.valid(actions)
    executed, reason = len(states) - 1, None
    ratings: list[str | None] = [None] * len(steps)
    if executed < len(steps):
        ratings[executed] = page.count("not executable")
        reason = task.obstacle(states[-1], actions[executed])
        page.counts["actions_unlabelled_after_one_not_executable"] += len(steps) - executed - 1
        page.counts["actions_malformed"] += task.malformed(actions[executed]) is not None
    for at, action in enumerate(filter(None, actions[:executed])):
        yield Result([page.trace(steps, ratings, valid, not_executable=reason)], dict(page.counts))
        ratings[at] = page.count("dead end" if "dead end" in ratings else rate(planner, states[: at + 1], action))
    yield Result([page.trace(steps, ratings, valid, not_executable=reason)], page.counts)


def _grow_tree(planner: Planner, candidates: int, rng: random.Random, page: _Page) -> Iterator[Result]:
    """The optimal plan, then each candidate after its part of that plan, which is left unlabelled to count once."""
    task, plan = planner.task, planner.plan(planner.task.initial)
    states, steps = task.run(plan), list(map(written, plan))
    traces = [page.trace(steps, [page.count("optimal") for _ in plan], True)]
    for at, chosen in enumerate(plan):
        yield Result(list(traces), dict(page.counts))
        for action in _draw(planner, states[at], chosen, rng)[:candidates]:
            rating = page.count(rate(planner, states[: at + 1], action))
            # A plan that may yet be finished has no outcome.
            correct = False if rating in ("not executable", "dead end") else task.valid([*plan[:at], action]) or None
            reason = task.obstacle(states[at], action)
            traces.append(
                page.trace([*steps[:at], written(action)], [*[None] * at, rating], correct, not_executable=reason)
            )
    yield Result(traces, page.counts)


def _draw(planner: Planner, state: State, chosen: Action, rng: random.Random) -> list[Action]:
    """Executable and other actions in turn. Drawn evenly from all of them, nearly every one would be impossible."""
    executable = planner.executable(state)
    others = sorted(set(planner.actions).difference(executable))
    groups = [rng.sample(group, len(group)) for group in ([a for a in executable if a != chosen], others)]
    return list(filter(None, chain.from_iterable(zip_longest(*rng.sample(groups, 2)))))
