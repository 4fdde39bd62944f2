"""Splitting a solution that comes as one string into steps. It is split only at a separator that the user states."""

import re

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError, brief

_LIST_AS_TEXT = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)


def split_solution(text: str, separator: str | None, ledger: Ledger) -> list[str]:
    """Return the steps between the separators, without blank ones. Lines keep their indentation, which code needs."""
    if _LIST_AS_TEXT.fullmatch(text):
        raise InputError(
            f"'steps' must be a list, but it is a list written as one string, {brief(text)}, as when a CSV file is "
            "saved again as JSON or Parquet. Give the CSV file itself, or save the column as lists"
        )
    if separator is None:
        raise InputError(
            f"'steps' must be a list, but the solution is one string, {brief(text)}. State what separates its steps "
            r"with --step-separator, or a source's `step_separator`, such as '\n\n'"
        )
    if "\r" not in separator:
        text = text.replace("\r\n", "\n")
    pieces = text.split(separator)
    ledger.count("solutions_without_the_separator", len(pieces) == 1)
    ledger.drop("blank_steps_dropped", sum(not piece.strip() for piece in pieces[1:-1]))
    if separator.isspace():
        return [piece.strip("\n") for piece in pieces if piece.strip()]
    return [piece.strip() for piece in pieces if piece.strip()]
