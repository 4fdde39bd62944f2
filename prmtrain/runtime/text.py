"""Bytes to text, in one place. Data files, PDDL, Isabelle theories and `@FILE` arguments are all decoded here."""

import io
import json
from pathlib import Path

from prmtrain.errors import InputError

MOST_TEXT_BYTES = 2**24


def as_text(stream: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """Return the stream as text, with universal newlines. Its first bytes tell UTF-8 from UTF-16 and UTF-32."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), errors)


def read_text(path: Path, errors: str = "strict") -> str:
    """Return all the text of a small file. An error calls the file "it", since the caller names it."""
    try:
        with path.open("rb") as stream:
            data = b"".join(stream.read(2**20) for _ in range(MOST_TEXT_BYTES // 2**20 + 1))  # read(n) allocates n
        if len(data) > MOST_TEXT_BYTES:
            raise InputError(f"it is larger than {MOST_TEXT_BYTES >> 20} MiB")
        return as_text(io.BufferedReader(io.BytesIO(data)), errors).read()
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text") from None
