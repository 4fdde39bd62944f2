"""FLD's formulas: propositions, and predicates of one individual under quantifiers."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import z3
from lark import Tree

from prmtrain.labelling.solvers.grammar import Node, Unreadable, parse
from prmtrain.labelling.solvers.smt import Prover
from prmtrain.labelling.verdicts import Verdict

NAME = r"(?:fact|sent|int|assump)[0-9]+|hypothesis"
_SYMBOL = re.compile(r"\{[A-Za-z0-9_]+\}")
_LONGEST_SHAPE = 200

# An "open" formula ends in a quantifier, which covers the rest of its group, so nothing can follow it.
_GRAMMAR = rf"""
?start: formula
?formula: any | open_any | any _IMPLIES formula -> implies | any _IFF formula -> iff
?any: all (_OR all)*
?all: unary (_AND unary)*
?open_any: (all _OR)* open_all
?open_all: (unary _AND)* open_unary
?open_unary: _NOT open_unary -> not | FORALL formula -> forall | EXISTS formula -> exists
?unary: _NOT unary -> not
    | "(" formula ")"
    | SYMBOL -> proposition
    | SYMBOL (SYMBOL | VARIABLE) -> predicate
    | "#F#" -> absurd
    | NAME -> reference

FORALL.2: /\(\s*[xyz]\s*\)\s*:?/
EXISTS.2: /\(\s*E[xyz]\s*\)\s*:?/
SYMBOL: /{_SYMBOL.pattern}/
VARIABLE: /[xyz]/
NAME: /{NAME}/
_NOT: "¬" | "~"
_AND: "&" | "\u2227"
_OR: "v" | "\u2228"
_IMPLIES: "->" | "\u2192"
_IFF: "<->" | "\u2194"
%ignore /\s+/
"""
_OPERATORS = {"not": "not", "implies": "=>", "iff": "=", "any": "or", "open_any": "or", "all": "and", "open_all": "and"}
_SORTS = {"proposition": "() Bool", "predicate": "(Thing) Bool", "constant": "() Thing"}
_MAX_EXPANDED = 200_000  # a formula may name earlier ones, and so double at each step


@dataclass(frozen=True, slots=True)
class Formula:
    """A formula as SMT-LIB text, with the symbols that a query must declare for it."""

    smt: str
    symbols: frozenset[tuple[str, str]] = frozenset()  # kind and name


ABSURD = Formula("false")


def read_formula(text: str, named: Callable[[str], Formula] | None = None) -> Formula:
    """Parse a formula, or raise `Unreadable`. `named` gives the formula for a name such as `hypothesis`."""
    between = _SYMBOL.split(text) if len(text) <= _LONGEST_SHAPE else None
    if between is None or (shape := _shape(tuple(between))) is None:
        return _compile(parse(_GRAMMAR, text), frozenset(), named)
    names = _SYMBOL.findall(text)
    return Formula(shape.smt.format(*names), frozenset((kind, name.format(*names)) for kind, name in shape.symbols))


def combine(operator: str, *parts: Formula) -> Formula:
    if sum(len(part.smt) for part in parts) > _MAX_EXPANDED:
        raise Unreadable("it is too long with its names written out")
    return Formula(f"({operator} {' '.join(part.smt for part in parts)})", _symbols(parts))


def negated(formula: Formula) -> Formula:
    return Formula(f"(not {formula.smt})", formula.symbols)


def entails(prover: Prover, premises: Sequence[Formula], conclusion: Formula, *, explain: bool = True) -> Verdict:
    """Return whether the conclusion follows. With `explain`, an invalid verdict has a counter-model."""
    formulas = [*premises, negated(conclusion)]
    symbols = sorted(_symbols(formulas))
    lines = ["(declare-sort Thing 0)"]
    lines += [f"(declare-fun |{kind} {name}| {_SORTS[kind]})" for kind, name in symbols]
    describe = (lambda model: _truth_values(model, symbols)) if explain else None
    return prover.refute(lines, [formula.smt for formula in formulas], describe)


@lru_cache(maxsize=4096)
def _shape(between: tuple[str, ...]) -> Formula | None:
    """Return the formula with {0}, {1}... for its symbols, given the text between them.

    It is cached, since a corpus has few shapes and parsing costs more than solving.
    """
    text = between[0] + "".join(f"{{{place}}}{after}" for place, after in enumerate(between[1:]))
    try:
        return _compile(parse(_GRAMMAR, text), frozenset(), None)
    except Unreadable:
        return None


def _symbols(formulas: Iterable[Formula]) -> frozenset[tuple[str, str]]:
    return frozenset(symbol for formula in formulas for symbol in formula.symbols)


def _compile(node: Node, bound: frozenset[str], named: Callable[[str], Formula] | None) -> Formula:
    """Translate a tree to SMT-LIB. `bound` are the variables of the quantifiers around it."""
    match node:
        case Tree(data="proposition", children=[str(name)]):
            return Formula(f"|proposition {name}|", frozenset({("proposition", str(name))}))
        case Tree(data="predicate", children=[str(name), str(subject)]):
            symbols = {("predicate", str(name))}
            if subject in bound:
                return Formula(f"(|predicate {name}| {subject})", frozenset(symbols))
            symbols.add(("constant", str(subject)))  # a free variable is some individual, as a constant is
            return Formula(f"(|predicate {name}| |constant {subject}|)", frozenset(symbols))
        case Tree(data="forall" | "exists" as quantifier, children=[str(opening), Tree() as inner]):
            variable = next(letter for letter in opening if letter.islower())
            body = _compile(inner, bound | {variable}, named)
            return Formula(f"({quantifier} (({variable} Thing)) {body.smt})", body.symbols)
        case Tree(data="reference", children=[str(name)]):
            if named is None:
                raise Unreadable(f"it names {name}")
            return named(str(name))
        case Tree(data="absurd"):
            return ABSURD
    return combine(_OPERATORS[node.data], *[_compile(child, bound, named) for child in node.children])


def _truth_values(model: Any, symbols: Sequence[tuple[str, str]]) -> dict[str, bool]:
    """Return every atom's value in Z3's model. Individuals that no constant names are #1, #2 and so on.

    The language has no equality, so it does not matter whether two constants name one individual.
    """
    names = {kind: [name for own, name in symbols if own == kind] for kind in _SORTS}
    truth, thing = z3.BoolSort(model.ctx), z3.DeclareSort("Thing", model.ctx)

    def holds(atom: Any) -> bool:
        return bool(z3.is_true(model.eval(atom, model_completion=True)))

    values = {name: holds(z3.Const(f"proposition {name}", truth)) for name in names["proposition"]}
    predicates = {name: z3.Function(f"predicate {name}", thing, truth) for name in names["predicate"]}
    if not predicates:
        return values

    def traits(individual: Any) -> tuple[bool, ...]:
        return tuple(holds(predicate(individual)) for predicate in predicates.values())

    unnamed = list(model.get_universe(thing) or []) if thing in model.sorts() else []
    world = {name: traits(z3.Const(f"constant {name}", thing)) for name in names["constant"]}
    if not unnamed and not world:
        unnamed = [z3.Const("anything", thing)]
    others = sorted({traits(individual) for individual in unnamed} - set(world.values()))
    world |= {f"#{number}": own for number, own in enumerate(others, 1)}
    return values | {
        predicate + name: value for name, own in world.items() for predicate, value in zip(predicates, own, strict=True)
    }
