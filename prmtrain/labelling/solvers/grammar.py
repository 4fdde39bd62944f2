"""Formulas to trees, within limits that keep every walk over a tree short and shallow."""

from functools import cache
from typing import Any

from lark import Lark, Tree, UnexpectedCharacters, UnexpectedToken

MAX_NESTING = 100
MAX_LENGTH = 10_000

Node = Tree[Any]


class Unreadable(ValueError):
    """The text is not in the language that a checker decides, so nothing is known of it."""


def parse(grammar: str, text: str) -> Node:
    """Return the text's tree, or raise `Unreadable`. The parser does not recurse, so no nesting can overflow it."""
    if len(text) > MAX_LENGTH:
        raise Unreadable(f"it is longer than {MAX_LENGTH:,} characters")
    try:
        tree = _parser(grammar).parse(text)
    except UnexpectedCharacters as error:
        raise Unreadable(f"unexpected {error.char!r} at character {(error.pos_in_stream or 0) + 1}") from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise Unreadable("it ends too early") from None
        raise Unreadable(f"unexpected {error.token[:20]!r} at character {(error.token.start_pos or 0) + 1}") from None
    return shallow(tree)


def shallow(tree: Node) -> Node:
    """Return the tree, or raise `Unreadable` if it is nested too deeply to walk by recursion."""
    level = [tree]
    for _ in range(MAX_NESTING + 1):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
        if not level:
            return tree
    raise Unreadable(f"its operators nest more than {MAX_NESTING} deep")


@cache
def _parser(grammar: str) -> Lark:
    return Lark(grammar, parser="lalr")
