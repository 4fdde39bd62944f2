"""The error for a user's mistake, and helpers for wording messages."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Bad data, a bad recipe or a bad argument. The command line prints the message and exits 2."""


def counted(number: int, noun: str) -> str:
    """Return "1 step" or "1,200 steps". The noun must form its plural with an s."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def brief(value: object) -> str:
    """A value as it appears in a message: never longer than a line."""
    return reprlib.repr(value)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and then its causes."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def first_line(error: BaseException) -> str:
    """The gist of another library's error. A first line that ends in a colon needs what follows it."""
    line = str(error).strip().partition("\n")[0].rstrip()
    return " ".join(str(error).split())[:500] if line.endswith(":") else line or type(error).__name__
