"""Items out of `.thy` files and rows."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from prmtrain.data.formats.base import answer_text, get
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import row_id
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.labelling.isabelle.theory import THEOREMS, Step, Theorem, read_steps, read_theory
from prmtrain.labelling.runner import Item
from prmtrain.labelling.stepwise import other_fields, row_trace
from prmtrain.runtime.files import user_path
from prmtrain.runtime.text import read_text
from prmtrain.types import Trace

_FORMAL = re.compile(rf"^[ \t]*(?:theory|definition|fun|abbreviation|{'|'.join(THEOREMS)})\b", re.MULTILINE)
_SOLUTIONS = ("response", "solution", "steps", "solution_steps")


@dataclass(frozen=True)
class Formal:
    """A step of the trace may hold several of the theorem's: `sizes` says how many."""

    trace: Trace
    theorem: Theorem
    sizes: tuple[int, ...]


def from_theorem(theorem: Theorem, extra: dict[str, object]) -> Formal:
    problem = f"{theorem.context}\n\n{theorem.statement}".strip()
    return Formal(
        Trace(problem, [step.text for step in theorem.steps], extra=extra), theorem, (1,) * len(theorem.steps)
    )


def theory_files(name: str) -> list[Path]:
    """The `.thy` files that an input names, as a file, a folder or a glob; none if it names rows."""
    path = user_path(name)
    if path.is_dir():
        return sorted(path.rglob("*.thy"))
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    theories = [file for file in found if file.suffix.lower() == ".thy"]
    if theories and any(file.is_file() and file not in theories for file in found):
        raise InputError(f"{name} matches both .thy files and others. Give each kind as an input of its own.")
    return theories


def file_items(path: Path, ledger: Ledger) -> Iterator[Item]:
    ledger.count("files_read")
    try:
        theorems = _proved(read_text(path), ledger)
    except InputError as error:
        ledger.reject("invalid_files_skipped", f"{path}: {error}.")
        return
    for theorem in theorems:
        name = path.stem if len(theorems) == 1 else f"{path.stem}:{theorem.line}"
        yield Item(name, from_theorem(theorem, {}), f"{path}, line {theorem.line}")


def formal_items(row: Row, ledger: Ledger) -> list[Item]:
    """A row with a whole `theory`, or one of FoVer's, with the statement as its problem and the claims as its steps."""
    name = row_id(row)
    if row.fields.get("theory") is not None:
        theorems = _proved(get(row.fields, "theory", str), ledger)
        extra = other_fields(row, "theory")
        return [
            Item(name if len(theorems) == 1 else f"{name}/{at}", from_theorem(theorem, extra), row.origin)
            for at, theorem in enumerate(theorems)
        ]
    problem = row.fields.get("problem")
    if not isinstance(problem, str) or (start := _FORMAL.search(problem)) is None:
        raise InputError(
            "the row needs a 'theory', or a 'problem' in which a line starts with `theorem`. "
            "To formalise an informal solution, give --policy"
        )
    if (trace := row_trace(row, problem)) is None:
        raise InputError("the row has neither 'solution_steps' nor 'steps'")
    theorem = read_theory(re.sub(r"\bproof\s*-?\s*\Z", "", problem[start.start() :]))[-1]
    groups = [_pieces(text, first=not at) for at, text in enumerate(trace.steps)]
    theorem = replace(theorem, steps=tuple(step for group in groups for step in group))
    return [Item(name, Formal(trace, theorem, tuple(map(len, groups))), row.origin)]


def informal_item(row: Row) -> Item:
    """Its data is a trace whose one step is the informal solution."""
    fields = row.fields
    question = "question" if fields.get("problem") is None and "question" in fields else "problem"
    problem = get(fields, question, str)
    key = next((key for key in _SOLUTIONS if fields.get(key) is not None), None)
    if key is None:
        raise InputError(f"the row has no solution to formalise, under any of {', '.join(map(repr, _SOLUTIONS))}")
    lines = Trace(problem, get(fields, key, list) if key.endswith("steps") else [get(fields, key, str)]).steps
    if not (solution := "\n".join(lines)).strip():
        raise InputError(f"{key!r} is empty")
    answers = {name: answer_text(fields, name) for name in ("answer", "gold_answer")}
    trace = Trace(
        problem,
        [solution],
        answer=answers["answer"],
        gold_answer=answers["gold_answer"],
        correct=get(fields, "correct", bool, optional=True),
        extra=other_fields(row, question, key),
    )
    return Item(row_id(row), trace, row.origin)


def _proved(text: str, ledger: Ledger) -> list[Theorem]:
    theorems = read_theory(text)
    if not (proved := [theorem for theorem in theorems if theorem.steps]):
        raise InputError("no theorem has a `proof ... qed` with steps in it")
    ledger.drop("theorems_skipped_as_without_steps", len(theorems) - len(proved))
    return proved


def _pieces(text: str, *, first: bool) -> list[Step]:
    try:
        return read_steps(text, first=first) or [Step(text, "aside")]
    except InputError:  # such as a quote that is never closed: there is no telling what it claims
        return [Step(text, "opaque")]
