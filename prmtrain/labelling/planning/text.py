"""Checks of PDDL text before any parser sees it, for mistakes that the parser misses or reports badly."""

import re
from pathlib import Path

from prmtrain.errors import InputError, brief
from prmtrain.runtime.text import read_text

MAX_DEPTH = 32  # of brackets; the parser takes some twenty stack frames for each


def read_pddl(path: Path, kind: str) -> str:
    return checked_pddl(read_text(path, errors="replace"), kind)  # only a comment may be other than ASCII


def checked_pddl(text: str, kind: str) -> str:
    """Return the text of a "domain" or "problem" without its comments, or raise `InputError` with the line at fault."""
    text = re.sub(r";.*", "", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    text = re.sub(r"[^\S\n]", " ", text)
    if not re.match(rf"\s*\(\s*define\s*\(\s*{kind}\b", text, re.IGNORECASE):
        raise InputError(f"the {kind} must be PDDL text that begins `(define ({kind}`, not {brief(text.strip())}")
    if unsupported := re.search(r"\(\s*(:derived|either|:durative-action)\s", text, re.IGNORECASE):
        raise InputError(f"the {kind} uses `{unsupported[1]}`, which is not supported")
    opened: list[int] = []
    for number, line in enumerate(text.split("\n"), 1):
        if odd := re.search(r"[^ -~]", line):
            raise InputError(f"the {kind} has the character {odd[0]!a} at its line {number}, but PDDL is ASCII")
        for bracket in re.findall(r"[()]", line):
            if bracket == "(":
                opened.append(number)
            elif not opened:
                raise InputError(f"the {kind} has a `)` too many at its line {number}")
            else:
                opened.pop()
            if len(opened) > MAX_DEPTH:
                raise InputError(f"the {kind} is nested more than {MAX_DEPTH} deep at its line {number}")
    if opened:
        raise InputError(f"the {kind} never closes the `(` at its line {opened[-1]}")
    _check_conditional_effects(text, kind)
    return text.rstrip()


def _check_conditional_effects(text: str, kind: str) -> None:
    """Refuse a `when` inside a `when`, which the parser would accept and then forget the outer condition."""
    depth = 0  # of brackets, from the `when` that is open
    for token in re.findall(r"\(\s*when(?=\s*\()|[()]", text, re.IGNORECASE):
        if token not in "()" and depth:
            raise InputError(f"the {kind} has a `when` inside a `when`. Join their conditions with `and`")
        if token not in "()" or depth:
            depth += -1 if token == ")" else 1


def check_pair(domain: str, problem: str) -> None:
    """Refuse a problem that names another domain than the one given."""
    defined = re.search(r"\(\s*domain\s+([^\s()]+)", domain.lower())
    wanted = re.search(r"\(\s*:domain\s+([^\s()]+)", problem.lower())
    if defined and wanted and defined[1] != wanted[1]:
        raise InputError(f"the problem is for the domain {brief(wanted[1])}, but the domain is {brief(defined[1])}")
