"""Isabelle's tokens (words, punctuation and quoted terms), and its symbols in ASCII, `\\<name>` and Unicode."""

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
_SYMBOLS = {
    "and": ("\u2227", "&"),
    "or": ("\u2228", "|"),
    "not": ("¬", "~"),
    "noteq": ("\u2260", "~="),
    "le": ("\u2264", "<="),
    "ge": ("\u2265", ">="),
    "equiv": ("\u2261", "=="),
    "longrightarrow": ("\u27f6", "-->"),
    "longleftrightarrow": ("\u27f7", "<->"),
    "Longrightarrow": ("\u27f9", "==>"),
    "dots": ("\u2026", "..."),
    "bar": ("¦", "¦"),
    "lfloor": ("\u230a", "\u230a"),
    "rfloor": ("\u230b", "\u230b"),
    "lceil": ("\u2308", "\u2308"),
    "rceil": ("\u2309", "\u2309"),
}
_OTHER_SYMBOLS = {
    "\u2200": "forall",
    "\u2203": "exists",
    "\u22c0": "And",
    "\u2208": "in",
    "\u21d2": "Rightarrow",
    "\u03bb": "lambda",
    "\u2211": "Sum",
    "\u2039": "open",
    "\u203a": "close",
}
_SPELLINGS = {spelling: plain for name, (sign, plain) in _SYMBOLS.items() for spelling in (sign, f"\\<{name}>")}
_SPELLINGS["\\<^sup>2"] = "^2"
_SYMBOL = re.compile("|".join(map(re.escape, _SPELLINGS)))


@dataclass(frozen=True, slots=True)
class Token:
    """A word, a sign or a quoted term, with its place in the text."""

    word: str  # empty for a quoted term
    term: str | None
    start: int
    end: int
    line: int  # from 1
    column: int


def tokenize(text: str) -> list[Token]:
    """Return the text's tokens, without its comments."""
    tokens, in_remark = [], False
    at, line, counted = 0, 1, 0  # `line` is the line at the place `counted`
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
    """Return the tokens as they were laid out in `text`, without the comments and blank lines between them."""
    pieces = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if before is not None and before.end < token.start:
            pieces.append("\n" + " " * token.column if "\n" in text[before.end : token.start] else " ")
        pieces.append(text[token.start : token.end])
    return "".join(pieces)


def _closing(text: str, at: int, brackets: re.Pattern[str]) -> re.Match[str] | None:
    """Return the bracket that closes the one just before `at`. Comments and cartouches may be nested."""
    depth = 1
    for found in brackets.finditer(text, at):
        depth += 1 if found[1] else -1
        if not depth:
            return found
    return None


def in_plain_symbols(text: str) -> str:
    """Return the text with one spelling for each symbol: the ASCII one, where there is one."""
    return _SYMBOL.sub(lambda found: f" {_SPELLINGS[found[0]]} ", text)


def in_isabelle_symbols(text: str) -> str:
    """Return the text with its symbols as `\\<name>`, as Isabelle's files spell them. Only its editors show Unicode."""
    names = {sign: name for name, (sign, _) in _SYMBOLS.items()} | _OTHER_SYMBOLS
    return text.translate({ord(sign): f"\\<{name}>" for sign, name in names.items()})
