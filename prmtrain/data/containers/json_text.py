"""JSON lines, a JSON array, or indented objects one after another. All are read a row at a time, and parsed by jiter.

In an array, the standard library's decoder finds where each row ends. ijson cannot do that job: it refuses NaN and
large integers, changes half of a surrogate pair into "?", overlooks repeated fields and gives no line numbers.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

import jiter

from prmtrain.data.containers import backslashes
from prmtrain.data.containers.base import CUT_OFF, FETCH_AGAIN, MOST_ROW_CHARACTERS, NOT_UTF8, TOO_LARGE, Row, bad_row
from prmtrain.errors import InputError, brief

_BLOCK = 2**20
_SHOWN = 1000  # characters of a row that is too large
_TOO_DEEP = "nested too deeply; the limit is 200 levels"  # the limit is jiter's
_ENDS_EARLY = (
    "the line ends before the row does, so a line break in it is not escaped, or it was cut off. "
    f"{FETCH_AGAIN}, or pass over the row with --on-invalid skip"
)
# Our words for jiter's. It has one class of error for all causes.
_CAUSES = {
    r'Detected duplicate key "(.*)" at': r"the field '\1' is repeated",
    r"recursion limit": _TOO_DEEP,
    r"invalid unicode code point": NOT_UTF8,
}

# What may come before a row. The group `end` matches where no row follows.
_SPACE = r"[\s\ufeff]*+"  # files that were joined have a byte-order mark each
_BEFORE_OBJECT = re.compile(rf"{_SPACE}(?P<end>\Z)?")
_BEFORE_FIRST_ITEM = re.compile(rf"{_SPACE}\[{_SPACE}(?P<end>\]{_SPACE})?")
_BEFORE_NEXT_ITEM = re.compile(rf"{_SPACE}(?:,{_SPACE}|(?P<end>\]{_SPACE}))")
_UNFINISHED_WORD = re.compile(r"[\w.+\\-]*+")
_SKIPPER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)  # builds no values


class NotJSONError(InputError):
    """The text has not the syntax of JSON. Other errors are for JSON that is refused, such as a repeated field."""


def parse(text: str) -> Any:
    """Return the JSON value in the text. NaN and Infinity are numbers, as Python writes them."""
    try:
        return jiter.from_json(text.encode(), cache_mode="keys", catch_duplicate_keys=True)
    except ValueError:
        pass
    # jiter refuses half of a surrogate pair, which does no harm in a field that is only passed on. So it checks the
    # text again with those escapes disguised, and if they were all that it minded, the standard library reads it.
    try:
        jiter.from_json(re.sub(r"\\u[dD]", r"\\u0", text).encode(errors="surrogatepass"), catch_duplicate_keys=True)
    except ValueError as error:
        raise _explained(str(error).replace("at line 1 column", "at column"), text) from None
    return json.loads(text)


def _explained(message: str, text: str) -> InputError:
    """Return the error for one of jiter's messages, with advice where the cause is a common one."""
    for pattern, cause in _CAUSES.items():
        if found := re.match(pattern, message):
            return InputError(found.expand(cause))
    if message.startswith("trailing characters") and re.search(r"\}\s*\{", text):
        message = f"a second object starts at column {message.split()[-1]}. Put each on a line of its own"
    elif message.startswith("EOF"):
        message = _ENDS_EARLY
    elif message.startswith("invalid escape"):
        message = f"at column {message.split()[-1]}, {backslashes.ADVICE}"
    return NotJSONError(f"not valid JSON: {message}")


def json_rows(stream: IO[str], name: str) -> Iterator[Row]:
    """Yield the rows of a JSON file. Its first line shows whether each line is a row."""
    lines = enumerate(iter(partial(stream.readline, MOST_ROW_CHARACTERS + 1), ""), 1)
    number, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[", ",")):
        yield from _document_rows(stream, name, first, number)
        return
    for number, line in chain([(number, first)], lines):  # noqa: B020
        if len(line) > MOST_ROW_CHARACTERS:
            yield _row(line, name, number)
            while line and not line.endswith("\n"):  # pass over the rest of it
                line = stream.readline(_BLOCK)
        elif text := line.removeprefix("\ufeff").rstrip():
            yield _row(text, name, number)


def _row(text: str, name: str, number: int, item: int | None = None) -> Row:
    if len(text) > MOST_ROW_CHARACTERS:
        return bad_row(text[:_SHOWN], TOO_LARGE, name, number, item)
    try:
        fields, restored = backslashes.restored(parse(text), text)
        return Row(fields, name, number, "line", item, notes=(backslashes.RESTORED,) * restored)
    except InputError as error:
        return bad_row(text, str(error), name, number, item)


def _document_rows(stream: IO[str], name: str, text: str, line: int) -> Iterator[Row]:
    """Yield the rows of an array or of indented objects. `text` was already read from the stream, at `line`.

    Broken syntax cannot be skipped here, since nothing says where the next row starts.
    """
    before = _BEFORE_FIRST_ITEM if text.lstrip().startswith("[") else _BEFORE_OBJECT
    at = item = 0
    ended = False
    while True:
        try:
            start, end = _find_row(text, at, before)
        except RecursionError:
            raise InputError(f"{name}, line {line}: {_TOO_DEEP}.") from None
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or _UNFINISHED_WORD.fullmatch(text, error.pos)
            if ended or not is_cut:
                line += text.count("\n", at, error.pos)
                cause = CUT_OFF if is_cut else f"{error.msg.removesuffix(' at')} at {brief(text[error.pos :][:25])}"
                advice = f": {backslashes.ADVICE}" if error.msg.startswith("Invalid \\") and not is_cut else ""
                raise InputError(f"{name}, line {line}: not valid JSON: {cause}{advice}.") from None
            start = end = len(text)
        if not ended and _UNFINISHED_WORD.fullmatch(text, end):  # the row may go on in the next block
            if len(text) - at > MOST_ROW_CHARACTERS:
                raise InputError(f"{name}, line {line}: {TOO_LARGE}.")
            block = stream.read(max(_BLOCK, len(text) - at))
            text, at, ended = text[at:] + block, 0, not block
        elif start == end:
            return
        else:
            item += 1
            yield _row(text[start:end], name, line + text.count("\n", at, start), item)
            line += text.count("\n", at, end)
            at, before = end, before if before is _BEFORE_OBJECT else _BEFORE_NEXT_ITEM


def _find_row(text: str, at: int, before: re.Pattern[str]) -> tuple[int, int]:
    """Return where the row after `at` starts and ends. After the last row, both are the end of the text."""
    if (gap := before.match(text, at)) is None:
        raise json.JSONDecodeError("Expecting ',' or ']'", text, len(text) - len(text[at:].lstrip()))
    if gap["end"] is None:
        return gap.end(), _SKIPPER.raw_decode(text, gap.end())[1]
    if gap.end() < len(text):
        raise json.JSONDecodeError("Text follows the array", text, gap.end())
    return len(text), len(text)
