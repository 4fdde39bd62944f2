"""Arithmetic terms to SMT-LIB, with HOL's meaning: `nat` subtraction stops at 0, and division by 0 gives 0.

Types follow Isabelle's coercions. An operator works in the widest type of its operands, so `a - b` on two `nat`s is
truncated even beside a `real`. A term of numerals and untyped variables takes the type of the term around it.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lark import Tree

from prmtrain.labelling.isabelle.syntax import in_plain_symbols
from prmtrain.labelling.solvers.grammar import Node, Unreadable, parse

NAT, INT, REAL = range(3)
TYPES = {"nat": NAT, "int": INT, "real": REAL}
MAX_POWER = 256

# The arithmetic fragment of HOL, with its priorities.
_GRAMMAR = r"""
?start: term
?term: rule | rule "::" NAME -> typed
?rule: choice | choice "==>" rule -> implies
?choice: implication | "if" term "then" term "else" choice -> if
?implication: either | either "-->" implication -> implies | either "<->" implication -> iff
?either: both ("|" both)*
?both: negation ("&" negation)*
?negation: relation | "~" negation -> not
?relation: sum
    | sum "=" sum -> equal | sum "==" sum -> equal | sum "~=" sum -> unequal
    | sum "<" sum -> less | sum "<=" sum -> at_most | sum ">" sum -> greater | sum ">=" sum -> at_least
    | sum "dvd" sum -> divides
?sum: product | sum "+" product -> plus | sum "-" product -> minus
?product: signed | product "*" signed -> times | product "/" signed -> over
    | product "div" signed -> div | product "mod" signed -> mod
?signed: power | "-" power -> negative
?power: call | call "^" power -> power
?call: atom | NAME atom+ -> call
?atom: "(" term ")" | NAME -> name | INTEGER -> integer | DECIMAL -> decimal | "..." -> previous
    | "\u230a" term "\u230b" -> floor | "\u2308" term "\u2309" -> ceiling

NAME: /[A-Za-z](?:[A-Za-z0-9_']|\\<\^sub>)*/
DECIMAL.2: /[0-9]+\.[0-9]+/
INTEGER: /[0-9]+/
%ignore /\s+/
"""
_BARS = re.compile("¦([^¦]*)¦")

PRELUDE = """
(define-fun monus ((a Int) (b Int)) Int (ite (< a b) 0 (- a b)))
(define-fun over ((a Real) (b Real)) Real (ite (= b 0.0) 0.0 (/ a b)))
(define-fun quotient ((a Int) (b Int)) Int (ite (= b 0) 0 (ite (> b 0) (div a b) (div (- a) (- b)))))
(define-fun remainder ((a Int) (b Int)) Int (ite (= b 0) a (ite (> b 0) (mod a b) (- (mod (- a) (- b))))))
"""
_CONNECTIVES = {"implies": "=>", "iff": "=", "either": "or", "both": "and", "not": "not"}
_RELATIONS = {"equal": "=", "unequal": "distinct", "less": "<", "at_most": "<=", "greater": ">", "at_least": ">="}
# The type of the argument, the type of the result, and the SMT-LIB.
_CONVERSIONS = {
    "real": (NAT, REAL, "(to_real {})"),
    "real_of_nat": (NAT, REAL, "(to_real {})"),
    "real_of_int": (INT, REAL, "(to_real {})"),
    "int": (NAT, INT, "{}"),
    "nat": (INT, NAT, "(monus {} 0)"),
    "Suc": (NAT, NAT, "(+ {} 1)"),
    "floor": (REAL, INT, "(to_int {})"),
    "ceiling": (REAL, INT, "(- (to_int (- {})))"),
    "round": (REAL, INT, "(to_int (+ {} 0.5))"),
}
_ARITY = {"abs": 1, "min": 2, "max": 2, "even": 1, "odd": 1, "of_nat": 1, "of_int": 1} | dict.fromkeys(_CONVERSIONS, 1)
_CONSTANTS = ("pi", "undefined", "top", "bot", "True", "False", "ALL", "EX", "div", "mod", "dvd", "if", "then", "else")
_WHOLE = ("div", "mod", "divides", "even", "odd")
_RESULTS = {"over": REAL, "decimal": REAL}
_AT_LEAST = {"negative": INT, "abs": INT, "of_int": INT}
_OPERATIONS = {
    "plus": "(+ {} {})",
    "minus": "(- {} {})",
    "times": "(* {} {})",
    "over": "(over {} {})",
    "div": "(quotient {} {})",
    "mod": "(remainder {} {})",
    "negative": "(- {})",
    "abs": "(abs {})",
    "min": "(let ((a {}) (b {})) (ite (< a b) a b))",
    "max": "(let ((a {}) (b {})) (ite (< a b) b a))",
    "divides": "(let ((a {}) (b {})) (= (remainder b a) 0))",
    "even": "(= (mod {} 2) 0)",
    "odd": "(= (mod {} 2) 1)",
}


def read_term(text: str) -> Node:
    """Parse a term of the arithmetic fragment, or raise `Unreadable`."""
    return parse(_GRAMMAR, _BARS.sub(r"(abs (\1))", in_plain_symbols(text)))


@dataclass
class Translator:
    """Translates the terms of one theorem, and collects their variables' `types` as it goes.

    Where nothing gives a type, it is `default`, and `guessed` is set.
    """

    default: int
    types: dict[str, int | None] = field(default_factory=dict)  # None for a type outside the fragment
    guessed: bool = False
    _settling: bool = False

    def declare(self, variables: Iterable[tuple[str, str | None]]) -> None:
        self.types |= {name: TYPES.get(kind) for name, kind in variables if kind is not None}

    def infer(self, terms: Sequence[Node]) -> None:
        """Give types to the variables of terms that Isabelle reads together, such as those of a statement."""
        for node in (node for term in terms for node in term.iter_subtrees()):
            match node:
                case Tree(data="typed", children=[Tree(data="name", children=[str(name)]), str(kind)]):
                    self.types.setdefault(str(name), TYPES.get(kind))
        self._settling, known = True, -1
        while known < len(self.types):
            known = len(self.types)
            for term in terms:
                with suppress(Unreadable):  # it is raised again when the term is translated for use
                    self.proposition(term)
        self._settling = False

    def proposition(self, node: Node) -> str:
        """Return a proposition as SMT-LIB, or raise `Unreadable`."""
        operator, parts = _split(node)
        if operator in _CONNECTIVES:
            return f"({_CONNECTIVES[operator]} {' '.join([self.proposition(part) for part in parts])})"
        if operator == "name" and parts[0] in ("True", "False"):
            return str(parts[0]).lower()
        if operator == "if":
            return f"(ite {' '.join([self.proposition(part) for part in parts])})"
        if operator not in (*_RELATIONS, "divides", "even", "odd"):
            raise Unreadable("a number stands where a proposition must")
        least, fixed = self._widest(parts)
        kind = least if fixed else None if self._settling else self._guess(node, least)
        operands = [self._number(part, kind, MAX_POWER) for part in parts]
        if operator in _RELATIONS:
            return f"({_RELATIONS[operator]} {' '.join(operands)})"
        if kind == REAL:
            raise Unreadable(f"{operator} is applied to reals")
        return _OPERATIONS[operator].format(*operands)

    def _guess(self, node: Node, least: int) -> int:
        self.guessed = True
        whole = any(_split(inner)[0] in _WHOLE for inner in node.iter_subtrees())
        return max(least, min(self.default, INT if whole else REAL))

    def _widest(self, nodes: Sequence[Node]) -> tuple[int, bool]:
        types = [self._type(node) for node in nodes]
        return max(kind for kind, _ in types), any(fixed for _, fixed in types)

    def _type(self, node: Node) -> tuple[int, bool]:
        """Return the narrowest type that the term can have, and whether the term itself fixes it."""
        operator, parts = _split(node)
        if operator == "name":
            kind = self.types.get(parts[0], NAT)
            if kind is None or parts[0] in _CONSTANTS:
                raise Unreadable(f"{parts[0]} is not a variable of type nat, int or real")
            return kind, parts[0] in self.types
        if operator == "typed":
            if parts[1] not in TYPES:
                raise Unreadable(f"the type {parts[1]} is not nat, int or real")
            return TYPES[parts[1]], True
        if operator in _CONVERSIONS or operator in _RESULTS:
            return _RESULTS[operator] if operator in _RESULTS else _CONVERSIONS[operator][1], True
        if operator in ("integer", "of_nat", "of_int"):
            return _AT_LEAST.get(operator, NAT), False
        if operator not in ("if", "power", *_OPERATIONS) or operator in ("divides", "even", "odd"):
            raise Unreadable("a proposition stands where a number must")
        kind, fixed = self._widest(parts[1:] if operator == "if" else parts[:1] if operator == "power" else parts)
        return max(kind, _AT_LEAST.get(operator, NAT)), fixed

    def _number(self, node: Node, wanted: int | None, power: int) -> str:
        """Return a number as SMT-LIB of the type `wanted`, which is None only while types are being inferred.

        `power` is the largest exponent that is still allowed inside it.
        """
        least, fixed = self._type(node)
        if wanted is not None and least > wanted:
            raise Unreadable(f"a term of type {[*TYPES][least]} stands where {[*TYPES][wanted]} must")
        kind = least if fixed else wanted
        smt = self._operation(node, kind, power)
        return f"(to_real {smt})" if wanted == REAL and kind != REAL else smt

    def _operation(self, node: Node, kind: int | None, power: int) -> str:
        """Return a number as SMT-LIB, with its outermost operator working in the type `kind`."""
        operator, parts = _split(node)
        if operator == "name":
            if kind is not None:
                self.types.setdefault(str(parts[0]), kind)
            return smt_name(parts[0])
        if operator in ("integer", "decimal"):
            return f"{parts[0]}.0" if operator == "integer" and kind == REAL else str(parts[0])
        if operator == "typed":
            return self._number(parts[0], kind, power)
        if operator in _CONVERSIONS:
            argument, _, form = _CONVERSIONS[operator]
            return form.format(self._number(parts[0], argument, power))
        if operator in ("of_nat", "of_int"):
            smt = self._number(parts[0], TYPES[operator[3:]], power)
            return f"(to_real {smt})" if kind == REAL else smt
        if operator == "power":
            exponent = _exponent(parts[1], power)
            base, one = self._number(parts[0], kind, power // max(exponent, 1)), "1.0" if kind == REAL else "1"
            return f"(let ((a {base})) (* {one} {one}{' a' * exponent}))"
        if operator == "if":
            branches = [self._number(part, kind, power) for part in parts[1:]]
            return f"(ite {self.proposition(parts[0])} {' '.join(branches)})"
        if operator in ("div", "mod") and kind == REAL:
            raise Unreadable(f"{operator} is applied to reals")
        form = "(monus {} {})" if operator == "minus" and kind == NAT else _OPERATIONS[operator]
        return form.format(*[self._number(part, kind, power) for part in parts])


def smt_name(name: str) -> str:
    return "|var " + name.replace("\\", "") + "|"


def _split(node: Node) -> tuple[str, list[Any]]:
    """Return a node's operator, or the function that it applies, and the operands."""
    if node.data == "previous":
        raise Unreadable("`...` follows no equation")
    if node.data != "call":
        return node.data, node.children
    name, *arguments = node.children
    if _ARITY.get(str(name)) != len(arguments):
        raise Unreadable(f"it applies {name}")
    return str(name), arguments


def _exponent(node: Node, most: int) -> int:
    match node:
        case Tree(data="integer", children=[str(digits)]) if len(digits) < 6 and int(digits) <= most:
            return int(digits)
    raise Unreadable(f"an exponent is not a numeral, or makes a power above {MAX_POWER}")
