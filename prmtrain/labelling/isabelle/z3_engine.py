"""Checks each claim from the theorem's assumptions and the claims before it, right or wrong, as FoVer does."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import z3
from lark import Tree

from prmtrain.labelling.isabelle.theory import AFTER_OPAQUE, NOT_A_CLAIM, THESIS, Theorem
from prmtrain.labelling.isabelle.translate import NAT, PRELUDE, REAL, TYPES, Translator, read_term, smt_name
from prmtrain.labelling.solvers.grammar import Node, Unreadable, shallow
from prmtrain.labelling.solvers.smt import Prover
from prmtrain.labelling.verdicts import VALID, Verdict, together

VACUOUS = Verdict(True, "vacuous", "the assumptions and the earlier claims contradict each other")

_Consistency = dict[tuple[object, tuple[str, ...]], bool]  # by the variables' types and the facts
_LIBRARY = re.compile(r"Main|Complex_Main|HOL[.-].*")
_NAME = r"[A-Za-z](?:[A-Za-z0-9_']|\\<\^sub>)*"
_ANNOTATION = re.compile(rf"\(\s*({_NAME})\s*::([^()]*)\)(?!\s*[.(])")  # not that of a bound variable
_DEFINED = re.compile(rf"\b(?:definition|abbreviation|consts|axiomatization|fixes|and)\s+(?=({_NAME}))")


@dataclass(frozen=True)
class _Query:
    """One claim in SMT-LIB: do its `goals` follow from the assumptions and the earlier claims?"""

    types: tuple[tuple[str, int], ...]
    assumptions: tuple[str, ...]
    claims: tuple[str, ...]
    goals: tuple[str, ...]
    complete: bool  # False if some fact could not be translated


def check(theorem: Theorem, prover: Prover) -> Iterator[Verdict]:
    """Yield a verdict for each step. Where the text leaves a type open, `nat`, `int` and `real` must all agree."""
    translator = Translator(NAT)
    readings = [list(_queries(theorem, translator))]
    if translator.guessed:
        readings += [list(_queries(theorem, Translator(kind))) for kind in TYPES.values() if kind != NAT]
    known: _Consistency = {}
    for queries in zip(*readings, strict=True):
        distinct = dict.fromkeys(queries)
        verdicts = [_decide(query, prover, known) if isinstance(query, _Query) else query for query in distinct]
        if {True, False} <= {verdict.valid for verdict in verdicts}:
            yield Verdict(None, "ambiguous_type", "it holds for only some of nat, int and real, and names no type")
        else:
            yield next((verdict for verdict in verdicts if verdict.valid is None), together(verdicts))


def _queries(theorem: Theorem, translator: Translator) -> Iterator[_Query | Verdict]:
    """Yield each step's query, or its verdict if there is nothing to ask Z3."""
    translator.types |= dict.fromkeys(_DEFINED.findall(theorem.context))  # these are no variables of the theorem
    translator.declare(theorem.variables)
    texts = (*theorem.assumptions, *theorem.goals)
    stated = [_read(text) for text in texts]
    _keep_annotations(texts, stated, translator)
    statement = _translate(stated, translator)
    given, goals = statement[: len(theorem.assumptions)], statement[len(theorem.assumptions) :]
    assumptions = tuple(fact for fact in given if isinstance(fact, str))
    # A name from a definition would pass for a variable, of which a counter-model could say anything.
    complete = len(assumptions) == len(given) and not theorem.context and all(map(_LIBRARY.fullmatch, theorem.imports))
    claims: list[str] = []
    previous: Node | Unreadable | None = None
    lost = False
    for step in theorem.steps:
        lost |= step.kind == "opaque" or any(name in translator.types for name, _ in step.variables)
        if lost:
            yield AFTER_OPAQUE
            continue
        translator.declare(step.variables)
        texts = tuple(text for text in step.terms if text.strip() != THESIS)
        own = [_read(text, previous) for text in texts]
        _keep_annotations(texts, own, translator)
        parts = _translate(own, translator) + (goals if len(own) < len(step.terms) else [])
        if step.terms:
            previous = stated[-1] if step.terms[-1].strip() == THESIS else own[-1]
        facts = [part for part in parts if isinstance(part, str)]
        if step.kind != "claim":
            yield NOT_A_CLAIM
        elif faults := [part for part in parts if isinstance(part, Unreadable)]:
            yield Verdict(None, "outside_fragment", str(faults[0]))
        else:
            types = tuple((name, kind) for name, kind in translator.types.items() if kind is not None)
            yield _Query(types, assumptions, tuple(claims), tuple(facts), complete)
        claims += facts
        complete &= len(facts) == len(parts)


def _read(text: str, previous: Node | Unreadable | None = None) -> Node | Unreadable:
    """Return a term's tree, or the error that says why it has none.

    `...` stands for the right side of the `previous` claim. Isabelle turns `>` round, so that is not read.
    """
    try:
        term = read_term(text)
        holes = list(term.find_data("previous"))
        match previous:
            # With more than one hole, a term could double at every step.
            case Tree(data="equal" | "less" | "at_most", children=[Tree(), Tree() as side]) if len(holes) == 1:
                holes[0].set(side.data, side.children)
        return shallow(term)
    except Unreadable as error:
        return error


def _keep_annotations(texts: Sequence[str], terms: Sequence[Node | Unreadable], translator: Translator) -> None:
    """Take the variables' types from terms that cannot be read. Without them, an `int` may pass for a `nat`."""
    for text, term in zip(texts, terms, strict=True):
        if isinstance(term, Unreadable):
            for name, kind in _ANNOTATION.findall(text):
                translator.types.setdefault(name, TYPES.get(kind.strip()))


def _translate(terms: Sequence[Node | Unreadable], translator: Translator) -> list[str | Unreadable]:
    """Return each term as SMT-LIB, or the error that says why it cannot be translated."""
    translator.infer([term for term in terms if isinstance(term, Tree)])
    results: list[str | Unreadable] = []
    for term in terms:
        try:
            results.append(translator.proposition(term) if isinstance(term, Tree) else term)
        except Unreadable as error:
            results.append(error)
    return results


def _decide(query: _Query, prover: Prover, known: _Consistency) -> Verdict:
    """Return the verdict on a claim. One that holds only because its facts contradict each other is `VACUOUS`."""

    def follows(facts: Sequence[str], goal: str) -> Verdict:
        lines = [f"(declare-const {smt_name(name)} {'Real' if kind == REAL else 'Int'})" for name, kind in query.types]
        bounds = [f"(>= {smt_name(name)} 0)" for name, kind in query.types if kind == NAT]
        return prover.refute(
            [PRELUDE, *lines], [*bounds, *facts, f"(not {goal})"], lambda model: _values(model, query.types)
        )

    def consistent(facts: Sequence[str]) -> bool:
        key = query.types, tuple(facts)
        if key not in known:
            known[key] = follows(facts, "false").valid is not True
        return known[key]

    facts, goal = (*query.assumptions, *query.claims), f"(and {' '.join(query.goals)})"
    verdict = follows(facts, goal)
    if verdict.valid is False and not query.complete and not follows(facts, f"(not {goal})").valid:
        return Verdict(None, "outside_fragment", "it may follow from a fact that is outside the fragment")
    if not verdict.valid:
        return verdict
    known[query.types, (*facts, *query.goals)] = consistent(facts)  # what follows from them changes nothing
    if consistent(facts):
        return verdict
    grounds = (query.assumptions, query.claims[-1:])
    return VALID if any(consistent(some) and follows(some, goal).valid for some in grounds) else VACUOUS


def _values(model: Any, types: Sequence[tuple[str, int]]) -> dict[str, str]:
    """Return the variables' values in Z3's model."""
    values = {}
    for name, kind in types:
        variable = (z3.Real if kind == REAL else z3.Int)(smt_name(name).strip("|"), model.ctx)
        value = model.eval(variable, model_completion=True)
        values[name] = value.as_decimal(12) if z3.is_algebraic_value(value) else value.as_string()
    return values
