"""The one error for a user's mistake, and the wording that its messages share."""

import difflib
import logging
import reprlib
from collections.abc import Iterable

logger = logging.getLogger(__name__)


class InputError(ValueError):
    """Bad data, a bad recipe or a bad argument. The command line prints the message and exits 2."""


def reject(message: str, on_invalid: str, row: object = None) -> None:
    """Stop at a piece of bad input, or name it so that the caller may count it and go on.

    `row` is its fields or its text, which the warning carries to the rejects file.
    """
    if on_invalid == "error":
        raise InputError(message) from None
    logger.warning("Skipped: %s", message, extra={"rejected": (message, row)})


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def brief(value: object) -> str:
    """A value as it appears in a message: never longer than a line."""
    return reprlib.repr(value)


def first_line(error: BaseException) -> str:
    """The gist of another library's error. A first line that ends in a colon needs what follows it."""
    line = str(error).strip().partition("\n")[0].rstrip()
    return " ".join(str(error).split())[:500] if line.endswith(":") else line or type(error).__name__
