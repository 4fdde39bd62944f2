"""`prmtrain label planning`: PDDL2PRM's ratings, for a given plan or for candidates along an optimal one."""

import math
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from itertools import chain, cycle, zip_longest
from pathlib import Path
from typing import Any, Self

from prmtrain.data.formats.base import get
from prmtrain.errors import InputError, brief
from prmtrain.labelling.base import RECORD, Item, Labelled, Labeller, require, setting
from prmtrain.labelling.planning import bundled
from prmtrain.labelling.planning.planner import RATINGS, Planner, rate
from prmtrain.labelling.planning.sentences import NO_ACTION, Templates, Writer, read_templates
from prmtrain.labelling.planning.task import Action, State, read_action, without_comments, written
from prmtrain.labelling.planning.text import check_pair, checked_pddl, read_pddl
from prmtrain.labelling.rows import Inputs, matching_paths, protect, refuse_row_options
from prmtrain.labelling.runner import RunOptions
from prmtrain.runtime.files import user_path
from prmtrain.types import Trace

_BUNDLED = ", ".join(bundled.GENERATORS)
_SIZE = 5
_REPLACED = ("labels", "correct", "answer", "gold_answer", RECORD)  # a trace has its own use for these fields


@dataclass(frozen=True)
class Instance:
    """A domain and a problem as PDDL text, and perhaps a plan to rate."""

    domain: str
    problem: str
    steps: tuple[str, ...] | None = None  # None asks for candidates along an optimal plan
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_pair(self.domain, self.problem)


@dataclass(frozen=True)
class Planning(Labeller):
    """Rate the actions of PDDL plans, or of candidates along an optimal plan, with an optimal planner.

    INPUT is rows with `domain`, `problem` and perhaps `steps`, or .pddl problem files. A problem with no steps gets an
    optimal plan, with candidates beside each of its actions. Problem files, and rows with no domain, need --domain.
    """

    name = "planning"
    fields = ("steps", "domain")
    time_limit = 120.0

    candidates: int = setting(4, "the actions to rate beside each of an optimal plan's", least=0)
    rules: bool = setting(True, "leave the actions' rules out of the problem's text")
    templates: dict[str, Any] | None = None  # the content of `templates_file`
    templates_file: str | None = setting(
        None, "YAML with a sentence for each action and predicate", compare=False, flag="--templates", metavar="FILE"
    )
    domain: str | None = setting(None, f"a PDDL file, or one of {_BUNDLED}", compare=False, metavar="FILE")
    generate: int | None = setting(None, "make N problems of --domain, or of each bundled one", compare=False, least=1)
    size: int | None = setting(
        None, f"a generated problem's blocks, towns or islands (default: {_SIZE})", compare=False
    )

    def describe(self) -> dict[str, Any]:
        return {
            "meaning": ", ".join(f"{rating:g}: {name}" for name, rating in RATINGS.items()),
            **{name.replace("-", "_"): version(name) for name in ("unified-planning", "up-fast-downward")},
        }

    def _prepared(self, options: RunOptions) -> Self:
        require("planning", "unified_planning", "up_fast_downward", "fast_downward")
        if not self.templates_file:
            return self
        protect(options.output, [self.templates_file])
        return replace(self, templates=read_templates(user_path(self.templates_file)).model_dump())

    def _items(self, inputs: Inputs) -> Iterator[Item]:
        if bool(inputs.sources) == bool(self.generate):
            raise InputError("give INPUT or --generate, not both." if self.generate else "give INPUT, or --generate N.")
        return self._generated(self.generate, inputs.options.seed) if self.generate else self._given(inputs)

    def _generated(self, count: int, seed: int) -> Iterator[Item]:
        """Yield new problems, of each domain in turn. A problem depends on its place, and not on the count."""
        size = _SIZE if self.size is None else self.size
        if self.domain not in (None, *bundled.GENERATORS):
            raise InputError(f"--generate has no generator for {self.domain}; --domain must be one of {_BUNDLED}.")
        if not bundled.SMALLEST <= size <= bundled.LARGEST:
            raise InputError(f"--size must be from {bundled.SMALLEST} to {bundled.LARGEST}, not {size}.")
        domains = [(name, _read_domain(name)) for name in bundled.GENERATORS if self.domain in (None, name)]
        for index, (name, domain) in zip(range(count), cycle(domains)):
            problem = bundled.generate(name, size, random.Random(f"{seed}:{name}:{index}"))
            instance = Instance(domain, problem, extra={"pddl_problem": problem})
            yield Item(f"{name}-{index}", instance, f"generated problem {index}")

    def _given(self, inputs: Inputs) -> Iterator[Item]:
        """Yield the problems of rows and of PDDL files."""
        if self.size is not None:
            raise InputError("--size goes with --generate.")
        if all(_is_pddl(source.path) for source in inputs.sources):
            refuse_row_options(inputs.sources[0], "PDDL files")
        if self.domain and self.domain not in bundled.GENERATORS:
            protect(inputs.options.output, [self.domain])
        domain = None if self.domain is None else _read_domain(self.domain)
        for source in inputs.sources:
            if not _is_pddl(source.path):
                yield from inputs.items(source, partial(read_instance, domain=domain), self.fields)
            elif domain is None:
                raise InputError(f"{source.path} needs its domain. Give --domain FILE.")
            elif not (paths := matching_paths(source.path)):
                raise InputError(f"{source.path}: no such file.")
            else:  # `folder/*.pddl` usually matches the domain too
                paths = [path for path in paths if path.resolve() != user_path(str(self.domain)).resolve()]
                yield from inputs.file_items(paths, partial(_file_items, domain=domain))

    def start(self) -> None:
        from prmtrain.labelling.planning.parse import prepare_parser

        prepare_parser()

    def label(self, instance: Instance, seed: int) -> Iterator[Labelled]:
        from prmtrain.labelling.planning.parse import parse_task

        task = parse_task(instance.domain, instance.problem)
        templates = bundled.fitting_templates(task) if self.templates is None else Templates(**self.templates)
        writer = Writer(task, templates)
        maker = _TraceMaker(writer, writer.problem(rules=self.rules), instance.extra)
        steps = [step for step in instance.steps or () if without_comments(step)]  # a plan file ends in a comment
        maker.counts["blank_or_comment_steps_left_out"] = len(instance.steps or ()) - len(steps)
        with tempfile.TemporaryDirectory(prefix="prmtrain-planning-") as scratch:
            planner = Planner(task, instance.domain, instance.problem, Path(scratch))
            if steps:
                yield from _rate_plan(planner, steps, maker)
            elif instance.steps is not None or task.solved(task.initial):
                yield _empty_plan(task.solved(task.initial), maker)
            elif math.isinf(planner.distance(task.initial)):
                yield Labelled(counts={"problems_dropped_as_unsolvable": 1})
            else:
                yield from _grow_tree(planner, self.candidates, random.Random(seed), maker)


def read_instance(fields: dict[str, Any], domain: str | None) -> Instance:
    """Read a row. `domain` is for one that has none of its own."""
    if (own := get(fields, "domain", str, optional=True)) is not None:
        domain = checked_pddl(own, "domain")
    elif domain is None:
        raise InputError("the field 'domain' is missing. Add it, or give --domain")
    problem, steps = checked_pddl(get(fields, "problem", str), "problem"), get(fields, "steps", list, optional=True)
    if steps:
        Trace("", steps)  # refuses what could not be written
    elif steps is None and (misnamed := {"plan", "actions", "step"} & set(fields)):
        raise InputError(f"the row has {brief(min(misnamed))} but no 'steps'. Rename it, or remove it to get a tree")
    extra = {
        f"input_{key}" if key in _REPLACED else key: value
        for key, value in fields.items()
        if key not in ("id", "domain", "problem", "steps")
    }
    return Instance(domain, problem, None if steps is None else tuple(steps), extra)


def _file_items(path: Path, domain: str) -> list[Item]:
    return [Item(path.name, Instance(domain, read_pddl(path, "problem")), str(path))]


def _is_pddl(name: str) -> bool:
    """Return whether an input is PDDL, by its suffix or by how it begins."""
    if name.lower().endswith(".pddl"):
        return True
    if not user_path(name).is_file():
        return False
    with user_path(name).open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(1024).lstrip().startswith(("(", ";"))


def _read_domain(name: str) -> str:
    if name in bundled.GENERATORS:
        return checked_pddl(bundled.domain_text(name), "domain")
    if not user_path(name).exists():
        raise InputError(f"--domain {name}: no such file, and not one of {_BUNDLED}.")
    try:
        return read_pddl(user_path(name), "domain")
    except InputError as error:
        raise InputError(f"{name}: {error}.") from None


@dataclass(frozen=True)
class _TraceMaker:
    """Makes the traces of one problem, and counts their ratings."""

    writer: Writer
    problem: str
    extra: dict[str, Any]
    counts: Counter[str] = field(default_factory=Counter)

    def trace(self, steps: Sequence[str], ratings: Sequence[str | None], correct: bool | None, **record: Any) -> Trace:
        sentences = list(map(self._sentence, steps))
        labels = [None if name is None else RATINGS[name] for name in ratings]
        record = {"actions": list(steps)} | {key: value for key, value in record.items() if value is not None}
        return Trace(self.problem, sentences, labels, correct=correct, extra=self.extra | {RECORD: record})

    def _sentence(self, step: str) -> str:
        """Return an action as a sentence. A step that is prose already stays as it is."""
        action = read_action(step)
        return self.writer.step(action) if action and ("(" in step or action[0] in self.writer.task.schemas) else step

    def count(self, rating: str) -> str:
        """Count a rating, and return it."""
        self.counts[f"actions_{rating.replace(' ', '_')}"] += 1
        return rating


def _empty_plan(solved: bool, maker: _TraceMaker) -> Labelled:
    """Rate a plan with no actions. A trace needs a step, so it gets the claim that no action is needed."""
    extra: dict[str, Any] = maker.extra | {RECORD: {"actions": []}}
    maker.counts["empty_plans"] += 1
    return Labelled([Trace(maker.problem, [NO_ACTION], [float(solved)], correct=solved, extra=extra)], maker.counts)


def _rate_plan(planner: Planner, steps: Sequence[str], maker: _TraceMaker) -> Iterator[Labelled]:
    """Rate each action of a given plan, and yield the trace after each.

    The outcome and the first impossible action are known before any search, so a time-out keeps them.
    """
    task, actions = planner.task, [read_action(step) for step in steps]
    states, valid = task.run(actions), task.valid(actions)
    executed, reason = len(states) - 1, None
    ratings: list[str | None] = [None] * len(steps)
    if executed < len(steps):
        ratings[executed] = maker.count("not executable")
        reason = task.obstacle(states[-1], actions[executed])
        maker.counts["actions_unlabelled_after_one_not_executable"] += len(steps) - executed - 1
        maker.counts["actions_malformed"] += task.malformed(actions[executed]) is not None
    for at, action in enumerate(filter(None, actions[:executed])):
        yield Labelled([maker.trace(steps, ratings, valid, not_executable=reason)], dict(maker.counts))
        ratings[at] = maker.count("dead end" if "dead end" in ratings else rate(planner, states[: at + 1], action))
    yield Labelled([maker.trace(steps, ratings, valid, not_executable=reason)], maker.counts)


def _grow_tree(planner: Planner, candidates: int, rng: random.Random, maker: _TraceMaker) -> Iterator[Labelled]:
    """Yield an optimal plan, with a growing list of rated candidates for each of its actions.

    A candidate follows its part of the plan, which is left unlabelled so that each step counts once.
    """
    task, plan = planner.task, planner.plan(planner.task.initial)
    states, steps = task.run(plan), list(map(written, plan))
    traces = [maker.trace(steps, [maker.count("optimal") for _ in plan], True)]
    for at, chosen in enumerate(plan):
        yield Labelled(list(traces), dict(maker.counts))
        for action in _draw(planner, states[at], chosen, rng)[:candidates]:
            rating = maker.count(rate(planner, states[: at + 1], action))
            # A plan that may yet be finished has no outcome.
            correct = False if rating in ("not executable", "dead end") else task.valid([*plan[:at], action]) or None
            reason = task.obstacle(states[at], action)
            traces.append(
                maker.trace([*steps[:at], written(action)], [*[None] * at, rating], correct, not_executable=reason)
            )
    yield Labelled(traces, maker.counts)


def _draw(planner: Planner, state: State, chosen: Action, rng: random.Random) -> list[Action]:
    """Return the candidates to `chosen` in a random order, with executable and other actions in turn.

    If they were drawn evenly from all actions, nearly every one would be impossible.
    """
    executable = planner.executable(state)
    others = sorted(set(planner.actions).difference(executable))
    groups = [rng.sample(group, len(group)) for group in ([a for a in executable if a != chosen], others)]
    return list(filter(None, chain.from_iterable(zip_longest(*rng.sample(groups, 2)))))
