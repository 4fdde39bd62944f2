"""Mutants that change one node of the syntax tree, and no character but that node's own.

Printing a mutated tree would reformat the line, and a model would learn the format. So each mutation is made twice, to
the tree and to the text, and is kept only if the new text parses to the new tree. That also drops a swap that would
regroup its neighbours, as `*` to `+` would in `a + b * c`.
"""

import ast
import builtins
import copy
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, zip_longest
from typing import Any

from prmtrain.data.programs import parse
from prmtrain.errors import InputError

_SYMBOLS: dict[type[ast.AST], str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"},
    **{ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not", ast.And: "and", ast.Or: "or"},
}
_OPERATORS = {symbol: kind for kind, symbol in _SYMBOLS.items()}
# Each member of a group may replace any other.
_GROUPS = [
    *(("+", "-"), ("+", "*"), ("*", "/"), ("*", "**"), ("/", "//"), ("//", "%"), ("&", "|", "^"), ("<<", ">>")),
    *(("<", "<=", ">", ">="), ("==", "!="), ("in", "not in"), ("is", "is not"), ("and", "or")),
    *(("min", "max"), ("any", "all"), ("len", "sum"), ("floor", "ceil"), ("lower", "upper"), ("keys", "values")),
    *(("append", "extend"), ("startswith", "endswith"), ("search", "match"), ("islower", "isupper")),
]
# People write `a != b` for `not a == b`, so only these are negated.
_PLAIN_CONDITIONS = (ast.Name, ast.Call, ast.Attribute, ast.Subscript)


@dataclass(frozen=True)
class Mutant:
    """A program with one change: `before` has become `after` on one line."""

    line: int  # the index of the changed line
    text: str  # that line, changed
    kind: str
    before: str
    after: str


@dataclass(frozen=True)
class _Edit:
    """One mutation in both forms: a node with its replacement, and a span of the source with its new text."""

    kind: str
    node: ast.AST
    replacement: ast.AST
    start: int  # in bytes, as `ast` counts
    end: int
    text: str


def mutants(lines: Sequence[str], first: int, rng: random.Random) -> Iterator[Mutant]:
    """Yield every distinct mutant of the lines from index `first`, in a random order that takes the lines in turn."""
    program = _Program(lines)
    by_line: dict[int, dict[str, list[_Edit]]] = defaultdict(lambda: defaultdict(list))
    for edit in program.edits():
        if (line := program.source.count(b"\n", 0, edit.start)) >= first:
            by_line[line][edit.kind].append(edit)
    queues = [_in_turn(list(kinds.values()), rng) for kinds in by_line.values()]
    seen = set()
    for edit in _in_turn(queues, rng, shuffle=False):
        if (mutant := program.apply(edit)) and (mutant.line, mutant.text) not in seen:
            seen.add((mutant.line, mutant.text))
            yield mutant


def _in_turn(groups: list[list[_Edit]], rng: random.Random, *, shuffle: bool = True) -> list[_Edit]:
    """Return one edit from each group, then another from each, so that a large group does not crowd out the rest."""
    groups = [rng.sample(group, len(group)) if shuffle else group for group in rng.sample(groups, len(groups))]
    return [edit for edit in chain.from_iterable(zip_longest(*groups)) if edit is not None]


def _alternatives(word: str) -> list[str]:
    return [other for group in _GROUPS if word in group for other in group if other != word]


def _changed(node: ast.AST, **fields: Any) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


class _Program:
    """A solution as source and as syntax tree, with the edits that can be made to it."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.source = "\n".join(lines).encode()
        self.tree = parse(self.source.decode(), "the solution")
        self.starts = [0, *accumulate(len(line.encode()) + 1 for line in lines)]
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def span(self, node: Any) -> tuple[int, int]:
        """Return where a node starts and ends in the source, in bytes."""
        return self.starts[node.lineno - 1] + node.col_offset, self.starts[node.end_lineno - 1] + node.end_col_offset

    def edits(self) -> Iterator[_Edit]:
        stack: list[tuple[ast.AST, dict[str, int]]] = [(self.tree, {})]
        while stack:
            node, variables = stack.pop()
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                variables = self._variables(node)
            yield from self._operator_edits(node)
            yield from self._word_edits(node, variables)
            if not isinstance(node, ast.JoinedStr):  # positions inside an f-string depend on Python's version
                stack += [(child, variables) for child in ast.iter_child_nodes(node)]

    def apply(self, edit: _Edit) -> Mutant | None:
        """Return the mutant, or None if the edit spans lines or the new text does not parse to the new tree."""
        before = self.source[edit.start : edit.end].decode()
        text = (self.source[: edit.start] + edit.text.encode() + self.source[edit.end :]).decode()
        try:
            if "\n" in before or ast.dump(parse(text, "a mutant")) != self._dump_with(edit):
                return None
        except InputError:
            return None
        line = self.source.count(b"\n", 0, edit.start)
        return Mutant(line, text.split("\n")[line], edit.kind, before.strip(), edit.text.strip())

    def _dump_with(self, edit: _Edit) -> str:
        """Return the dump of the tree as it would be with the edit."""
        fields = vars(self.parents[edit.node])
        saved = dict(fields)
        for name, value in saved.items():
            if isinstance(value, list):
                fields[name] = [edit.replacement if child is edit.node else child for child in value]
            elif value is edit.node:
                fields[name] = edit.replacement
        try:
            return ast.dump(self.tree)
        finally:
            fields.update(saved)

    def _variables(self, function: ast.AST) -> dict[str, int]:
        """Return where each of a function's variables is first bound. Those of an inner scope are left out."""
        bound: dict[str, int] = {}
        stack = list(ast.iter_child_nodes(function))
        while stack:
            node = stack.pop()
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                name, parent = node.arg if isinstance(node, ast.arg) else node.id, self.parents[node]
                at = self.span(parent if isinstance(parent, ast.Assign) else node)[1]
                bound[name] = min(at, bound.get(name, at))
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
                stack += [] if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
        return bound

    def _operator_edits(self, node: ast.AST) -> Iterator[_Edit]:
        if isinstance(node, ast.BinOp):
            yield from self._swaps("arithmetic", node, node.op, node.left, node.right)
        elif isinstance(node, ast.AugAssign):
            yield from self._swaps("assignment", node, node.op, node.target, node.value)
        elif isinstance(node, ast.BoolOp) and len(node.values) == 2:
            yield from self._swaps("boolean", node, node.op, *node.values)
        elif isinstance(node, ast.Compare):
            for index, (left, right) in enumerate(pairwise([node.left, *node.comparators])):
                yield from self._swaps("comparison", node, node.ops[index], left, right, index=index)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not | ast.USub):
            start, end = self.span(node)
            if sign := re.compile(rb"(not|-)[ \t]*").match(self.source, start, end):
                kind = "negation" if isinstance(node.op, ast.Not) else "sign"
                yield _Edit(kind, node, node.operand, start, sign.end(), "")
        elif isinstance(node, ast.If | ast.While | ast.IfExp) and isinstance(node.test, _PLAIN_CONDITIONS):
            start = self.span(node.test)[0]
            yield _Edit("negation", node.test, ast.UnaryOp(ast.Not(), node.test), start, start, "not ")

    def _swaps(self, kind: str, node: ast.AST, old: ast.AST, *operands: ast.AST, index: int = 0) -> Iterator[_Edit]:
        """Yield the edits that replace the operator between two operands.

        `ast` gives an operator no position, but only brackets, space and comments share the gap with it.
        """
        start, end, symbol = self.span(operands[0])[1], self.span(operands[1])[0], _SYMBOLS.get(type(old), "")
        gap = re.sub(rb"#.*", lambda comment: b" " * len(comment[0]), self.source[start:end])
        if found := re.search(rb"\s+".join(map(re.escape, symbol.encode().split())), gap):
            for other in _alternatives(symbol):
                new = _OPERATORS[other]()
                if isinstance(node, ast.Compare):
                    changed = _changed(node, ops=[*node.ops[:index], new, *node.ops[index + 1 :]])
                else:
                    changed = _changed(node, op=new)
                yield _Edit(kind, node, changed, start + found.start(), start + found.end(), other)

    def _word_edits(self, node: ast.AST, variables: dict[str, int]) -> Iterator[_Edit]:
        """Yield the edits that replace one word: `break`, `continue`, a constant, a function or a variable."""
        if not isinstance(node, ast.expr | ast.stmt):
            return
        (start, end), parent = self.span(node), self.parents[node]
        called = isinstance(parent, ast.Call) and parent.func is node
        if isinstance(node, ast.Break | ast.Continue):
            word, new = ("continue", ast.Continue()) if isinstance(node, ast.Break) else ("break", ast.Break())
            yield _Edit("loop", node, new, start, end, word)
        elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            for text in _nearby_constants(self.source[start:end].decode()):
                yield _Edit("constant", node, ast.Constant(ast.literal_eval(text)), start, end, text)
        elif isinstance(node, ast.Attribute) and called:
            for name in _alternatives(node.attr):
                yield _Edit("call", node, _changed(node, attr=name), end - len(node.attr), end, name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            if node.id in variables:
                kind, names = "variable", sorted(name for name, at in variables.items() if at < start)
            else:
                kind, names = "call", _alternatives(node.id) if called and node.id in vars(builtins) else []
            yield from (_Edit(kind, node, _changed(node, id=n), start, end, n) for n in names if n != node.id)


def _nearby_constants(text: str) -> list[str]:
    """Return one more and one less, written alike. Other spellings, such as 0xFF and 1e9, are left alone."""
    if text in ("True", "False"):
        return [str(text == "False")]
    if not (number := re.fullmatch(r"(\d{1,18})(\.\d*)?", text)):
        return []
    return [f"{whole}{number[2] or ''}" for whole in (int(number[1]) + 1, int(number[1]) - 1) if whole >= 0]
