"""Isabelle's outer syntax: words, punctuation and quoted terms, with comments left out."""

import re
from dataclasses import dataclass

from prmtrain.errors import InputError

_TOKEN = re.compile(
    r"""(?P<comment>\(\*) | (?P<cartouche>\\<open>|\u2039) | (?P<remark>\\<comment>|\u2015)
    | "(?P<string>[^"]*)" | `(?P<quoted_fact>[^`]*)` | (?P<unclosed>["`])
    | (?P<word>\??[A-Za-z](?:[A-Za-z0-9_']|\.(?=[A-Za-z])|\\<\^sub>)* | [0-9]+ | :: | \.\.? | \S)""",
    re.VERBOSE,
)
_BRACKETS = {"comment": re.compile(r"(\(\*)|\*\)"), "cartouche": re.compile(r"(\\<open>|\u2039)|\\<close>|\u203a")}


@dataclass(frozen=True, slots=True)
class Token:
    word: str  # empty for a quoted term
    term: str | None
    start: int
    end: int
    line: int  # from 1
    column: int


def tokenize(text: str) -> list[Token]:
    tokens, at, line, counted, in_remark = [], 0, 1, 0, False
    while found := _TOKEN.search(text, at):
        kind, start, at = found.lastgroup or "", found.start(), found.end()
        line, counted = line + text.count("\n", counted, start), start
        term = None if kind == "word" else found[kind]
        if kind == "unclosed":
            raise InputError(f"the quotation that opens on line {line} is never closed")
        if kind in _BRACKETS:
            if (closing := _closing(text, at, _BRACKETS[kind])) is None:
                raise InputError(f"the {kind} that opens on line {line} is never closed")
            term, at = text[at : closing.start()], closing.end()
        if kind not in ("comment", "remark") and not (in_remark and kind == "cartouche"):
            column = start - text.rfind("\n", max(0, start - 80), start) - 1
            tokens.append(Token(found[kind] if term is None else "", term, start, at, line, min(column, 80)))
        in_remark = kind == "remark"
    return tokens


def written(tokens: list[Token], text: str) -> str:
    """The tokens as they were laid out, without the comments and blank lines between them."""
    pieces = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if before is not None and before.end < token.start:
            pieces.append("\n" + " " * token.column if "\n" in text[before.end : token.start] else " ")
        pieces.append(text[token.start : token.end])
    return "".join(pieces)


def _closing(text: str, at: int, brackets: re.Pattern[str]) -> re.Match[str] | None:
    depth = 1
    for found in brackets.finditer(text, at):
        depth += 1 if found[1] else -1
        if not depth:
            return found
    return None
