"""`prmtrain label isabelle`: formal proofs from `.thy` files and rows, or that a policy makes of informal solutions."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, Self

from prmtrain.data.formats.base import answer_text, get
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import row_id
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.labelling.base import Item, Labelled, require, setting
from prmtrain.labelling.isabelle import formalise, program
from prmtrain.labelling.isabelle.theory import THEOREMS, ProofStep, Theorem, read_steps, read_theory
from prmtrain.labelling.rows import Inputs, matching_paths, other_fields, refuse_row_options, row_trace
from prmtrain.labelling.runner import RunOptions
from prmtrain.labelling.verdicts import ProofLabeller, Verdict, as_checked, together
from prmtrain.policy import PolicySettings, Prompt
from prmtrain.runtime.files import user_path
from prmtrain.runtime.text import read_text
from prmtrain.types import Trace

_FORMAL = re.compile(rf"^[ \t]*(?:theory|definition|fun|abbreviation|{'|'.join(THEOREMS)})\b", re.MULTILINE)
_SOLUTIONS = ("response", "solution", "steps", "solution_steps")


@dataclass(frozen=True)
class FormalProof:
    """A theorem and its trace. `sizes` says how many of the theorem's steps are in each step of the trace."""

    trace: Trace
    theorem: Theorem
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Isabelle(ProofLabeller):
    """Check each claim of Isabelle proofs, with Z3 or with Isabelle. A policy can first formalise informal solutions.

    INPUT is .thy files, folders of them, or rows; with --policy, rows of informal solutions. A claim is vacuous if it
    holds only because the facts before it contradict each other.
    """

    name = "isabelle"
    fields = ("steps", "theory", "response", "solution")

    engine: Literal["z3", "isabelle"] = setting(
        "z3", "Z3 decides arithmetic on nat, int and real (default); isabelle runs the program on the PATH"
    )
    vacuous: Literal["valid", "unknown"] = setting("valid", "a vacuous claim's verdict (default: valid, as in FoVer)")
    policy: PolicySettings | None = field(default=None, metadata={"max_tokens": 2048})
    samples: int | None = setting(None, "the policy's formal proofs a solution (default: 1)", least=1)
    seconds: float = field(default=ProofLabeller.time_limit, compare=False)

    def describe(self) -> dict[str, Any]:
        meaning = "true: the claim follows from the theorem's assumptions and the claims before it, right or wrong"
        solver = version("z3-solver") if self.engine == "z3" else program.program_version(program.find_program())
        return {"meaning": meaning, self.engine: solver}

    def _prepared(self, options: RunOptions) -> Self:
        if self.engine == "z3":
            require("z3", "z3", "lark")
        elif self.vacuous == "unknown":
            raise InputError("--vacuous unknown needs --engine z3.")
        else:
            program.find_program()
        return super()._prepared(options)

    def _items(self, inputs: Inputs) -> Iterator[Item]:
        files = [_theory_files(source.path) for source in inputs.sources]
        for source, theories in zip(inputs.sources, files, strict=True):
            if all(files):
                refuse_row_options(source, ".thy files")
            if theories and self.policy is not None:
                raise InputError(
                    f"--policy formalises rows of informal solutions, but {source.path} is formal already."
                )
            if theories:
                yield from inputs.file_items(theories, partial(_file_items, ledger=inputs.ledger))
            elif self.policy is not None:
                yield from inputs.items(source, _informal_solution, self.fields)
            else:
                read = partial(formal_items, ledger=inputs.ledger)
                yield from chain.from_iterable(inputs.rows(source, read, self.fields))

    def start(self) -> None:
        if self.engine == "z3":  # loads Z3 and builds the parser
            list(self._verdicts(Theorem("", (), (), ("True",)), 1))
        super().start()

    def label(self, item: Any, seed: int) -> Iterator[Labelled]:
        """Check a `FormalProof` or, with a policy, the formal proofs that it makes of an informal solution."""

        def check(proof: FormalProof) -> tuple[Trace, list[Verdict]]:
            verdicts = self._verdicts(proof.theorem, deadline - time.monotonic())
            return proof.trace, [together(list(islice(verdicts, size))) for size in proof.sizes]

        deadline = time.monotonic() + self.seconds
        proofs, dropped = ([item], Counter[str]()) if self.policy is None else self._formalise(item, seed)
        return as_checked([proof.trace for proof in proofs], map(check, proofs), dropped)

    def _verdicts(self, theorem: Theorem, seconds: float) -> Iterator[Verdict]:
        if self.engine == "isabelle":
            yield from program.check(theorem, program.find_program(), seconds)
            return
        from prmtrain.labelling.isabelle import z3_engine
        from prmtrain.labelling.solvers.smt import Prover

        for verdict in z3_engine.check(theorem, Prover(seconds, arithmetic=True)):
            withheld = verdict == z3_engine.VACUOUS and self.vacuous == "unknown"
            yield replace(verdict, valid=None) if withheld else verdict

    def _formalise(self, informal: Trace, seed: int) -> tuple[list[FormalProof], Counter[str]]:
        """Return the policy's formal proofs of a solution, and the counts of the replies that hold none."""
        text = formalise.prompt(informal.problem, informal.steps[0])
        prompt = Prompt(text, formalise.OPENING, seed=seed, stop=formalise.STOP)
        theorems, dropped = self._sample(prompt, formalise.read_reply, "samples_dropped_as_no_proof")
        extra = {**informal.extra, "informal_problem": informal.problem, "informal_solution": informal.steps[0]}
        known = {name: getattr(informal, name) for name in ("answer", "gold_answer", "correct")}
        return [_from_theorem(theorem, extra=extra, **known) for theorem in theorems], dropped


def _from_theorem(theorem: Theorem, **known: Any) -> FormalProof:
    """Return the proof whose trace has the theorem's steps. `known` are the trace's other fields."""
    problem = f"{theorem.context}\n\n{theorem.statement}".strip()
    trace = Trace(problem, [step.text for step in theorem.steps], **known)
    return FormalProof(trace, theorem, (1,) * len(theorem.steps))


def _theory_files(name: str) -> list[Path]:
    """Return the `.thy` files that an input names, as a file, a folder or a glob; none if it names rows."""
    if user_path(name).is_dir():
        return sorted(user_path(name).rglob("*.thy"))
    found = matching_paths(name)
    theories = [file for file in found if file.suffix.lower() == ".thy"]
    if theories and any(file.is_file() and file not in theories for file in found):
        raise InputError(f"{name} matches both .thy files and others. Give each kind as an input of its own.")
    return theories


def _file_items(path: Path, ledger: Ledger) -> list[Item]:
    theorems = _proved(read_text(path), ledger)
    ids = [path.stem] if len(theorems) == 1 else [f"{path.stem}:{theorem.line}" for theorem in theorems]
    return [
        Item(own, _from_theorem(theorem), f"{path}, line {theorem.line}")
        for own, theorem in zip(ids, theorems, strict=True)
    ]


def formal_items(row: Row, ledger: Ledger) -> list[Item]:
    """Read a row that has a `theory`, or one of FoVer's, whose problem is a theorem and whose steps are its claims."""
    name = row_id(row)
    if row.fields.get("theory") is not None:
        theorems = _proved(get(row.fields, "theory", str), ledger)
        extra = other_fields(row.fields, "theory")
        return [
            Item(name if len(theorems) == 1 else f"{name}/{at}", _from_theorem(theorem, extra=extra), row.origin)
            for at, theorem in enumerate(theorems)
        ]
    problem = row.fields.get("problem")
    if not isinstance(problem, str) or (start := _FORMAL.search(problem)) is None:
        raise InputError(
            "the row needs a 'theory', or a 'problem' in which a line starts with `theorem`. "
            "To formalise an informal solution, give --policy"
        )
    if (trace := row_trace(row.fields, problem)) is None:
        raise InputError("the row has neither 'solution_steps' nor 'steps'")
    theorem = read_theory(re.sub(r"\bproof\s*-?\s*\Z", "", problem[start.start() :]))[-1]
    groups = [_pieces(text, first=not at) for at, text in enumerate(trace.steps)]
    theorem = replace(theorem, steps=tuple(step for group in groups for step in group))
    return [Item(name, FormalProof(trace, theorem, tuple(map(len, groups))), row.origin)]


def _informal_solution(fields: dict[str, Any]) -> Trace:
    """Return the row as a trace whose one step is its whole solution."""
    question = "question" if fields.get("problem") is None and "question" in fields else "problem"
    problem = get(fields, question, str)
    key = next((key for key in _SOLUTIONS if fields.get(key) is not None), None)
    if key is None:
        raise InputError(f"the row has no solution to formalise, under any of {', '.join(map(repr, _SOLUTIONS))}")
    lines = Trace(problem, get(fields, key, list) if key.endswith("steps") else [get(fields, key, str)]).steps
    if not (solution := "\n".join(lines)).strip():
        raise InputError(f"{key!r} is empty")
    return Trace(
        problem,
        [solution],
        answer=answer_text(fields, "answer"),
        gold_answer=answer_text(fields, "gold_answer"),
        correct=get(fields, "correct", bool, optional=True),
        extra=other_fields(fields, question, key),
    )


def _proved(text: str, ledger: Ledger) -> list[Theorem]:
    """Return a theory's theorems that have steps, and count the others."""
    theorems = read_theory(text)
    if not (proved := [theorem for theorem in theorems if theorem.steps]):
        raise InputError("no theorem has a `proof ... qed` with steps in it")
    ledger.drop("theorems_skipped_as_without_steps", len(theorems) - len(proved))
    return proved


def _pieces(text: str, *, first: bool) -> list[ProofStep]:
    """Return the proof's steps in one step of a row, which may hold several."""
    try:
        return read_steps(text, first=first) or [ProofStep(text, "aside")]
    except InputError:  # such as a quote that is never closed: there is no telling what it claims
        return [ProofStep(text, "opaque")]
