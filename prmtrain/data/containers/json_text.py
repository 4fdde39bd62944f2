"""JSON lines, a JSON array, or indented objects one after another. Only one row is held at a time."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from typing import IO, Any

import jiter

from prmtrain.data.containers.base import (
    CUT_OFF,
    MOST_ROW_BYTES,
    MOST_VALUES,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LARGE,
    Gap,
    Row,
    too_deep,
    too_large,
)
from prmtrain.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")
_BLOCK = 2**20
_LONGEST_WORD = 16  # such as -Infinity: so near the end of a block, what looks wrong or whole may only be cut
_SKIPPED_BLOCKS = 1024  # how far the end of too long a line is looked for
_SHOWN = 1000  # bytes of such a line


def json_rows(stream: IO[bytes], name: str) -> Iterator[Row]:
    lines, gap = enumerate(iter(partial(stream.readline, MOST_ROW_BYTES + 1), b""), 1), Gap(name)
    for number, line in lines:
        if not (text := line.strip()):
            gap.add(number, len(line))
        elif text.startswith(b"[") or text.endswith((b"{", b"[", b",")):
            return _Document(stream, name, line, number).rows()
        else:
            return _line_rows(chain([(number, line)], lines), stream, name)
    return iter(())


def parse(text: str) -> Any:
    """One JSON value, under the rules of a row. A fault of syntax is a JSONDecodeError, and any other an InputError."""
    try:
        value = json.loads(text, object_pairs_hook=_unique_fields)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except (json.JSONDecodeError, InputError):
        raise
    except ValueError:
        raise InputError("a number has too many digits") from None
    if too_deep(value):
        raise InputError(TOO_DEEP)
    return value


def _line_rows(lines: Iterator[tuple[int, bytes]], stream: IO[bytes], name: str) -> Iterator[Row]:
    gap = Gap(name)
    for number, line in lines:
        if len(line) > MOST_VALUES and too_large(line):
            yield Row(None, name, number, fault=TOO_LARGE, text=line[:_SHOWN].decode(errors="backslashreplace"))
            _skip_rest(line, stream, f"{name}, line {number}")
            continue
        try:  # several times faster than `json`, which has the last word on any line that it refuses
            fields = jiter.from_json(line, cache_mode="keys", catch_duplicate_keys=True)
        except ValueError as refusal:
            if (line := line.removeprefix(codecs.BOM_UTF8)).strip():  # joined files have a mark each
                cut_off = str(refusal).startswith("EOF") and not line.endswith(b"\n")
                yield _refused_row(line, name, number, cut_off)
            else:
                gap.add(number, len(line))
        else:
            yield Row(fields, name, number)


def _refused_row(line: bytes, name: str, number: int, cut_off: bool) -> Row:
    try:
        return Row(parse(line.decode().rstrip()), name, number)
    except json.JSONDecodeError as error:
        fault = _syntax_fault(error, error.colno)
        if _is_beginning(error.doc):
            fault += ". The line ends before the row does: it was cut off, or a line break in it is not escaped"
    except UnicodeDecodeError:
        fault = NOT_UTF8
    except InputError as error:
        fault, cut_off = str(error), False
    if cut_off:
        fault = f"not valid JSON: {CUT_OFF}, or pass over the row with --on-invalid skip"
    return Row(None, name, number, fault=fault, text=line.rstrip(b"\r\n").decode(errors="backslashreplace"))


def _skip_rest(part: bytes, stream: IO[bytes], origin: str) -> None:
    for _ in range(_SKIPPED_BLOCKS):
        if not part or part.endswith(b"\n"):
            return
        part = stream.readline(_BLOCK)
    raise InputError(f"{origin}: {TOO_LARGE}, and cannot be skipped, since the line goes on and on.")


class _Document:
    """Broken syntax cannot be skipped here, since nothing says where the next row starts."""

    def __init__(self, stream: IO[bytes], name: str, first: bytes, line: int) -> None:
        self._stream, self._name, self._utf8 = stream, name, codecs.getincrementaldecoder("utf-8")()
        self._text, self._at, self._line, self._ended = "", 0, line, False
        self._column = 0  # the characters of the text's first line that have been let go
        self._first = io.BytesIO(first)  # it may be a whole array

    def rows(self) -> Iterator[Row]:
        if in_array := self._next() == "[":
            self._at += 1
        for item in count(1):
            if (mark := self._next()) == ("]" if in_array else ""):
                break
            if in_array and item > 1:
                if mark != ",":
                    raise self._broken(json.JSONDecodeError("Expecting ',' or ']'", self._text, self._at))
                self._at += 1
                self._next()
            yield self._row(item)
        self._at += in_array
        if self._next():
            raise self._broken(json.JSONDecodeError("Text follows the array", self._text, self._at))

    def _next(self) -> str:
        """The next character that is not space, or "" at the end."""
        gap = Gap(self._name)
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            gap.add(self._line, space.end() - self._at, lines := self._text.count("\n", self._at, space.end()))
            self._at, self._line = space.end(), self._line + lines
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._read(_BLOCK)

    def _row(self, item: int) -> Row:
        end = self._end_of_value()
        text, line = self._text[self._at : end], self._line
        if too_large(text):
            raise InputError(f"{self._name}, line {line}: {TOO_LARGE}.")
        self._at, self._line = end, line + text.count("\n")
        try:
            return Row(_parse_quickly(text), self._name, line, item=item)
        except InputError as error:
            return Row(None, self._name, line, fault=str(error), item=item, text=text)

    def _end_of_value(self) -> int:
        while True:
            near_end = len(self._text) - _LONGEST_WORD
            try:
                end = _MEASURER.raw_decode(self._text, self._at)[1]
                if end < near_end or self._ended:
                    return end
            except json.JSONDecodeError as error:
                if self._ended or (error.pos < near_end and not error.msg.startswith("Unterminated")):
                    raise self._broken(error) from None
            except RecursionError:
                raise InputError(f"{self._name}, line {self._line}: {TOO_DEEP}.") from None
            if too_large(self._text[self._at : max(near_end, 0)]):
                raise InputError(f"{self._name}, line {self._line}: {TOO_LARGE}.")
            held = len(self._text) - self._at
            self._read(max(_BLOCK, min(held, MOST_ROW_BYTES - held)))

    def _read(self, size: int) -> None:
        block = self._first.read(size) or self._stream.read(size)
        start = self._text.rfind("\n", 0, self._at) + 1
        self._column = self._at - start + (0 if start else self._column)
        self._text, self._at, self._ended = self._text[self._at :], 0, not block
        try:
            self._text += self._utf8.decode(block, final=self._ended)
        except UnicodeDecodeError as error:
            line = self._line + self._text.count("\n") + error.object.count(b"\n", 0, error.start)
            raise InputError(f"{self._name}, line {line}: {CUT_OFF if self._ended else NOT_UTF8}.") from None

    def _broken(self, error: json.JSONDecodeError) -> InputError:
        fault = _syntax_fault(error, error.colno + (self._column if error.lineno == 1 else 0))
        if self._ended and _is_beginning(self._text[self._at :]):
            fault = f"not valid JSON: {CUT_OFF}"
        line = self._line + self._text.count("\n", self._at, error.pos)
        return InputError(f"{self._name}, line {line}: {fault}.")


# It only finds where a value ends.
_MEASURER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)


def _parse_quickly(text: str) -> Any:
    try:
        return jiter.from_json(text.encode(), cache_mode="keys", catch_duplicate_keys=True)
    except ValueError:
        return parse(text)


def _is_beginning(text: str) -> bool:
    """Whether more text could make a JSON value of it."""
    try:
        jiter.from_json(text.rstrip().encode())
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InputError(f"the field {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return fields


def _syntax_fault(error: json.JSONDecodeError, column: int) -> str:
    if error.msg == "Extra data" and error.doc.startswith("{", error.pos):
        return f"not valid JSON: a second object starts at column {column}. Put each on a line of its own"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {column})"
