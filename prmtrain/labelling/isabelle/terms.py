"""The grammar of the arithmetic fragment, with HOL's priorities."""

import re

from prmtrain.labelling.grammar import Node, parse
from prmtrain.labelling.isabelle.symbols import in_plain_symbols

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


def read_term(text: str) -> Node:
    return parse(_GRAMMAR, _BARS.sub(r"(abs (\1))", in_plain_symbols(text)))
