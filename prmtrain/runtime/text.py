"""Bytes to text, in one place."""

import codecs
from pathlib import Path

from prmtrain.errors import InputError

MOST_TEXT_BYTES = 2**24


def read_text(path: Path, errors: str = "strict") -> str:
    """A whole file of UTF-8, or of UTF-16 with its mark, with `\\n` for its line ends. The caller names the file."""
    try:
        with path.open("rb") as stream:
            data = b"".join(stream.read(2**20) for _ in range(MOST_TEXT_BYTES // 2**20 + 1))  # read(n) allocates n
        if len(data) > MOST_TEXT_BYTES:
            raise InputError(f"it is larger than {MOST_TEXT_BYTES >> 20} MiB")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig", errors)
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
