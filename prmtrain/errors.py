"""The one error for a user's mistake, and the wording that its messages share."""

import difflib
import logging
import reprlib
from collections.abc import Iterable

logger = logging.getLogger(__name__)


class InputError(ValueError):
    """Bad data, a bad recipe or a bad argument. The command line prints the message and exits 2."""


def reject(message: str, on_invalid: str) -> None:
    """Stop at a piece of bad input, or name it so that the caller may count it and go on."""
    if on_invalid == "error":
        raise InputError(message) from None
    logger.warning("Skipped: %s", message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def brief(value: object) -> str:
    """A value as it appears in a message: never longer than a line."""
    return reprlib.repr(value)


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
