"""Rows, problem files and generated problems as the labeller's items."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prmtrain.data.formats.base import get
from prmtrain.data.problems import row_id
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.labelling.planning import bundled
from prmtrain.labelling.planning.text import check_pair, checked_pddl
from prmtrain.labelling.runner import Item
from prmtrain.runtime.text import read_text
from prmtrain.types import Trace

_REPLACED = ("labels", "correct", "answer", "gold_answer", "labelling")  # a trace has its own use for these


@dataclass(frozen=True)
class Job:
    domain: str
    problem: str
    steps: tuple[str, ...] | None = None  # None asks for candidates along an optimal plan
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_pair(self.domain, self.problem)


def read_pddl(path: Path, kind: str) -> str:
    return checked_pddl(read_text(path, errors="replace"), kind)  # only a comment may be other than ASCII


def row_item(row: Row, domain: str | None) -> Item:
    """`domain` is for a row that has none of its own."""
    fields = row.fields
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
    job = Job(domain, problem, None if steps is None else tuple(steps), extra)
    return Item(row_id(row), job, row.origin)


def file_item(path: Path, domain: str) -> Item:
    return Item(path.name, Job(domain, read_pddl(path, "problem")), str(path))


def generated_items(names: Sequence[str], count: int, size: int, seed: int) -> list[Item]:
    """The domains take turns. A problem depends on its place, not on the count."""
    domains = {name: checked_pddl(bundled.domain_text(name), "domain") for name in names}
    items = []
    for index in range(count):
        name = names[index % len(names)]
        problem = bundled.generate(name, size, random.Random(f"{seed}:{name}:{index}"))
        items.append(
            Item(
                f"{name}-{index}",
                Job(domains[name], problem, extra={"pddl_problem": problem}),
                f"generated problem {index}",
            )
        )
    return items
