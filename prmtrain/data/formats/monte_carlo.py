"""OpenR's OmegaPRM output: for each prefix of a solution, the share of rollouts from it that ended right.

There is a trace for each leaf of the search tree. A step that traces share is labelled in the first of them only, so
every value is supervised exactly once.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from prmtrain.data.formats.base import STEP_LISTS, Format, answer_text, get, member
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import Trace

_NEW_LINE = re.compile(r"[^\S\n]*\n")


@dataclass(slots=True)
class _Node:
    step: str
    value: float | None
    children: list["_Node"] = field(default_factory=list)


class _TreeFormat(Format):
    """A format whose row holds a tree of steps. A subclass builds the tree, and `read` walks it depth first."""

    roles: ClassVar = {"question": "problem"}
    optional = ("final_answer",)
    unless = STEP_LISTS

    def first_steps(self, row: Row, problem: str) -> list[_Node]:
        """Return the nodes that follow the problem, each with its descendants."""
        raise NotImplementedError

    def read(self, row: Row) -> list[Trace]:
        problem = self.problem(row, "question")
        shared = self.trace(row, problem, [""])
        gold = answer_text(row.fields, "final_answer") or shared.gold_answer
        traces: list[Trace] = []
        steps: list[str] = []
        labels: list[float | None] = []
        waiting = [(0, node) for node in reversed(self.first_steps(row, problem))]
        while waiting:
            depth, node = waiting.pop()
            steps[depth:], labels[depth:] = [node.step], [node.value]
            waiting += [(depth + 1, child) for child in reversed(node.children)]
            if not node.children:
                name = f"{shared.id}/{len(traces)}"
                traces.append(replace(shared, steps=steps, labels=labels, id=name, gold_answer=gold))
                labels = [None] * len(steps)
        self.ledger.count("rows_without_steps", not traces)
        return traces


class PrefixFormat(_TreeFormat):
    """A list of prefixes, which all start with the question. A prefix's step is what it adds to its parent."""

    name = "math_aps"
    precedence = 18
    fields = ("question", "reasoning_steps")
    types: ClassVar = {"reasoning_steps": list}

    def first_steps(self, row: Row, problem: str) -> list[_Node]:
        texts, nodes, root = [], [], _Node("", None)
        for place, item in enumerate(get(row.fields, "reasoning_steps", list)):
            within = f"reasoning_steps[{place}]"
            if isinstance(item, str):
                raise InputError(
                    f"{within} is text, not a prefix with its 'mc_value'. If these are a solution's steps, say so with "
                    "--column steps=reasoning_steps, or in a source's `columns`"
                )
            text, value = get(item, "solution_prefix", str, within=within).rstrip(), _value(item, within)
            if not text.startswith(problem.rstrip()):
                raise InputError(f"{within}.solution_prefix does not start with the question")
            if text == problem.rstrip():
                self.ledger.drop("values_of_the_bare_problem_dropped", value is not None)
            else:
                texts.append(text)
                nodes.append(_Node("", value))
        for text, node, parent in zip(texts, nodes, _parents(texts), strict=True):
            node.step = text[len(problem.rstrip() if parent is None else texts[parent]) :].strip()
            (root if parent is None else nodes[parent]).children.append(node)
        return root.children


class NestedFormat(_TreeFormat):
    """Nested objects with `children`. Each holds its own step, and the root may hold the question."""

    name = "math_aps_tree"
    precedence = 19
    fields = ("question", "reasoning_steps")
    types: ClassVar = {"reasoning_steps": dict}

    def first_steps(self, row: Row, problem: str) -> list[_Node]:
        top: list[_Node] = []
        waiting = [(top, get(row.fields, "reasoning_steps", dict), "reasoning_steps")]
        for siblings, item, within in waiting:  # the list grows as it is walked, so nothing recurses
            siblings.append(node := _Node(get(item, "text", str, within=within).strip(), _value(item, within)))
            children = get(item, "children", list, optional=True, within=within) or []
            waiting += [(node.children, child, f"{within}.children[{place}]") for place, child in enumerate(children)]
        if top[0].step not in ("", problem.strip()):
            return top
        self.ledger.drop("values_of_the_bare_problem_dropped", top[0].value is not None)
        return top[0].children


def _value(item: dict[str, Any], within: str) -> float | None:
    value = member(item, "mc_value", "missing")
    if value is not None and not (type(value) in (int, float) and 0 <= value <= 1):
        raise InputError(f"{within}.mc_value is {brief(value)}; it must be a number from 0 to 1, or null")
    return None if value is None else float(value)


def _parents(texts: list[str]) -> list[int | None]:
    """Return for each text the index of the longest other that it continues on a new line: of equal ones, the first."""
    parents: list[int | None] = [None] * len(texts)
    above: list[int] = []  # in sorted order, a text follows all those that it starts with
    for at in sorted(range(len(texts)), key=texts.__getitem__):
        text = texts[at]
        while above and not text.startswith(texts[above[-1]]):
            above.pop()
        parents[at] = next((other for other in reversed(above) if _NEW_LINE.match(text, len(texts[other]))), None)
        if not above or texts[above[-1]] != text:
            above.append(at)
    return parents
