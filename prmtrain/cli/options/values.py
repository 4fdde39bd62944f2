"""The values of arguments: numbers within bounds, and text that may come from a file."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress

from prmtrain.errors import InputError
from prmtrain.runtime.files import user_path
from prmtrain.runtime.text import read_text


def flag(name: str) -> str:
    """Return the flag of a parsed argument: "--max-steps" for "max_steps"."""
    return f"--{name.replace('_', '-')}"


def at_least(smallest: int) -> Callable[[str], int]:
    """Return an argparse type for integers from `smallest` on."""

    def parse(text: str) -> int:
        with suppress(ValueError):
            if int(text) >= smallest:
                return int(text)
        raise ArgumentTypeError(f"{text!r} is not a whole number of {smallest} or more")

    return parse


def number(wanted: str, holds: Callable[[float], bool]) -> Callable[[str], float]:
    """Return an argparse type for finite numbers for which `holds` is true. `wanted` says that in words."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if math.isfinite(float(text)) and holds(float(text)):
                return float(text)
        raise ArgumentTypeError(f"{text!r} is not a number {wanted}")

    return parse


above_zero = number("above 0", lambda value: value > 0)


def given_text(value: str) -> str:
    """Return an argument's text, which for @FILE is the file's content."""
    if not value.startswith("@"):
        return value
    try:
        return read_text(user_path(value[1:]))
    except InputError as error:
        raise InputError(f"{value} names a file, but {error}.") from None
