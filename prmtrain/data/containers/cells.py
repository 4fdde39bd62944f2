"""The value in a table's cell. Lists and objects may be written as JSON, or as Python or numpy prints them.

Nothing is evaluated. Python would join numpy's `['a' 'b']` into one string, so its words are put into JSON instead.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from prmtrain.data.containers import json_text
from prmtrain.data.containers.base import MOST_DEPTH, TOO_DEEP, TOO_LARGE, too_large
from prmtrain.errors import InputError

_MOST_WORDS = 10**6  # of a cell that is not JSON, whose reading is slow
_FLAGS = {"true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_OF_TEXTS = re.compile(r"""\s*(\[\s*(\{\s*)?["']|\{\s*["']|\[\s*\]\s*$)""")
_ESCAPE = r"""\\(?:[\\'"ntr]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_WORD = re.compile(
    rf"""\s*+(?:
        (?P<wrapper>(?:array|np\.\w++)\( | (?:,\s*+dtype=(?:\w++|'[<>|\w]++'))?\))
      | (?P<text>'(?:[^'\\\r\n\0]++|{_ESCAPE})*+' | "(?:[^"\\\r\n\0]++|{_ESCAPE})*+")
      | (?P<number>[-+]?[0-9]{{1,99}}+(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?(?![-+.\w]))
      | (?P<name>np\.(?:True|False)_ | -?[A-Za-z]++ | \.\.\.)
      | (?P<mark>[][{{}},:])
    )""",
    re.VERBOSE,
)
_NAMES = {
    "none": "null",
    "nan": "NaN",
    "inf": "Infinity",
    "-inf": "-Infinity",
    "np.true_": "true",
    "np.false_": "false",
}


def any_value(cell: str) -> Any:
    text = cell.strip()
    if text.startswith(("[", "{")):
        return _structure(cell)
    if _NUMBER.fullmatch(text):
        return json.loads(text)
    return _FLAGS.get(text.lower(), cell) if text else None


def text_value(cell: str) -> Any:
    """In a column of text, `42` and `[1, 2]` are text. Only a list of strings or of messages, or an object, is not."""
    return _structure(cell) if _OF_TEXTS.match(cell) else cell or None


def id_value(cell: str) -> Any:
    return int(cell) if re.fullmatch(r"0|[1-9][0-9]{0,17}", cell) else cell or None


def _structure(cell: str) -> Any:
    """The cell as it is, if it only starts like one."""
    if too_large(cell):
        raise InputError(TOO_LARGE)
    with suppress(json.JSONDecodeError):
        return json_text.parse(cell)
    with suppress(json.JSONDecodeError):
        return json_text.parse(_as_json(cell.strip()) or "")
    return cell


def _as_json(text: str) -> str | None:
    words: list[str] = []
    separators: list[set[str]] = [set()]  # in each open list. With both commas and spaces, one may be a decimal mark
    at, after_value = 0, False
    while at < len(text):
        if (found := _WORD.match(text, at)) is None:
            return None
        at, kind = found.end(), found.lastgroup or ""
        if kind == "wrapper":
            continue
        if (word := found[kind]) == "..." and after_value:
            raise InputError("numpy shortened the list to its ends, with '...'. Write the cell with json.dumps")
        if word == "," or (after_value and word not in "]}:"):
            separators[-1].add(word if word == "," else " ")
            words += [] if word == "," else [","]
        if len(separators[-1]) > 1 or (word in "]}" and len(separators) == 1):
            return None
        if word in "[{":
            separators.append(set())
        elif word in "]}":
            separators.pop()
        if len(separators) > MOST_DEPTH + 1:
            raise InputError(TOO_DEEP)
        if len(words) > _MOST_WORDS:
            raise InputError(f"the list has more than {_MOST_WORDS:,} values and commas. Write it with json.dumps")
        words.append(_json_word(kind, word))
        after_value = word not in "[{,:"
    return "".join(words)


def _json_word(kind: str, word: str) -> str:
    if kind == "text":
        return json.dumps(ast.literal_eval(word) if "\\" in word else word[1:-1])
    if kind == "number":
        return re.sub(r"\.(?![0-9])", ".0", word.removeprefix("+"))
    return _NAMES.get(word.lower(), word.lower())
