"""The outcome of a solution: which final answer it gives, and whether that is the gold answer."""

import re

from prmtrain.verify.answers import Grader, boxed, normal_form, unboxed

# The ways in which GSM8K, its model solutions, PRM800K and Math-Shepherd end a solution.
_CLOSING = re.compile(
    r"(?:[Aa]nswer is\b(?! not \W?\d):?|^(?:Final )?[Aa]nswer:|^# Answer|^####(?= *[-$]?\d[\d,.]*\Z)|^A:)", re.MULTILINE
)
_INTEGER = re.compile(r"-?\d+")
_NUMBER = re.compile(r"-?\d+(/\d+)?")


def stated_answer(text: str, gold: str) -> str | None:
    """Return the answer that a solution declares: in its last box, or on its last line after a closing phrase.

    Only the form of `gold` is used: if it is a number, the answer's unit is left out.
    """
    if (answer := boxed(text)) is not None:
        return answer
    *before, rest = _CLOSING.split(text.rstrip())
    if not before or "\n" in (rest := rest.strip()):
        return None
    if _NUMBER.fullmatch(normal_form(gold)) and "\\" not in rest and "^" not in rest:
        return unboxed(f"answer is {rest}")  # the number without its unit
    formula = re.search(r"\$([^$]+)\$|\\\((.+)\\\)", rest)
    return (formula[1] or formula[2] if formula else rest.strip("*. ")) or None


def final_answer(text: str, gold: str) -> str | None:
    """Return the declared answer or, failing that, a guess such as the solution's last number."""
    return stated_answer(text, gold) or unboxed(text)


def is_right(answer: str | None, gold: str, grader: Grader) -> bool | None:
    """Return whether the answer equals the gold answer, or None if the grader ran out of time."""
    if answer is None:
        return False
    forms = normal_form(answer), normal_form(gold)
    if all(map(_INTEGER.fullmatch, forms)):  # most answers, and then no grader needs to start
        return forms[0] == forms[1]
    return grader.verdict(answer, gold)
