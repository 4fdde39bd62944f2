"""The value in a cell of a CSV file. A list or an object may be written as JSON, or as Python or numpy prints it.

Nothing is evaluated. `ast.literal_eval` would join numpy's `['a' 'b']` into one string, so such a cell is rewritten as
JSON instead.
"""

import ast
import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from prmtrain.data.containers.json_text import NotJSONError, parse
from prmtrain.errors import InputError

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_STARTS_WITH_TEXT = re.compile(r"""\s*(\[\s*(\{\s*)?["']|\{\s*["']|\[\s*\]\s*$)""")
_ESCAPE = r"""\\(?:[\\'"ntr]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_TOKEN = re.compile(
    rf"""(?:array|np\.\w++)\( | (?:,\s*+dtype=(?:\w++|'[<>|\w]++'))?\)  # numpy's wrappers, which are left out
    | ( '(?:[^'\\\r\n\0]++|{_ESCAPE})*+' | "(?:[^"\\\r\n\0]++|{_ESCAPE})*+"
      | [-+]?[0-9]{{1,99}}+(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?(?![-+.\w])
      | np\.(?:True|False)_ | -?[A-Za-z]++ | \.\.\. | [][{{}},;:] )
    | (\S.*)  # anything else""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"none": "null", "nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def any_value(cell: str) -> Any:
    """Return the list, object, number or boolean that a cell spells, or else its text. An empty cell is None."""
    text = cell.strip()
    if text.startswith(("[", "{")):
        return _list_or_object(cell)
    if _NUMBER.fullmatch(text):
        return json.loads(text)
    return {"true": True, "false": False, "": None}.get(text.lower(), cell)


def text_value(cell: str) -> Any:
    """Read a cell in a column of text. `42` and `[1, 2]` stay text; an object or a list of strings or objects not."""
    return _list_or_object(cell) if _STARTS_WITH_TEXT.match(cell) else cell or None


def score_value(cell: str) -> Any:
    """Read a cell in a column of scores, which may have decimal commas: `0,35` or `[0,9; 0,1]`."""
    if isinstance(value := any_value(cell), str) and re.search(r"\d,\d", cell):
        scores = [any_value(item.replace(",", ".")) for item in items_in(cell)]
        if all(isinstance(score, int | float) for score in scores):
            return scores if cell.lstrip().startswith("[") or len(scores) > 1 else scores[0]
    return value


def items_in(text: str) -> list[str]:
    """Return the items of a list that was typed by hand. Beside another separator, a comma is a decimal mark."""
    text = text.strip().removeprefix("[").removesuffix("]").strip()
    separator = next((each for each in (r"[;|\n]", r",\s", r"\s+") if re.search(each, text)), ",")
    items = [text] if re.fullmatch(r"-?\d+,\d+", text) else re.split(separator, text)
    return [item.strip(" \t\r'\"") for item in items]


def id_value(cell: str) -> Any:
    """Read a cell in a column of ids. `7` is a number, but `007` and `1.10` stay text."""
    return int(cell) if re.fullmatch(r"0|[1-9][0-9]{0,17}", cell) else cell or None


def _list_or_object(cell: str) -> Any:
    """Return the value of a cell that starts with a bracket, or its text if it only looks like a list or an object."""
    with suppress(NotJSONError):
        return parse(cell)
    with suppress(NotJSONError):
        return parse(_as_json(cell))
    return cell


def _as_json(cell: str) -> str:
    """Rewrite what Python or numpy printed as JSON, with the commas that numpy leaves out. Return "" if it is not."""
    found = _TOKEN.findall(cell)
    if found[-1][1] or {",", ";"} <= {token for token, _ in found}:  # in `[0,5;0,7]`, commas are decimal marks
        return ""
    tokens: list[str] = []  # with a space wherever a comma is missing
    for before, token in pairwise([",", *("," if token == ";" else token for token, _ in found if token)]):
        tokens += [token] if before in "[{,:" or token in "]},:" else [" ", token]
    if any({before, after} == {",", " "} for before, after in zip(tokens, tokens[2:], strict=False)):
        return ""  # in `[0,5 0,7]`, the commas may be decimal marks
    if (" ", "...") in pairwise(tokens):
        parse("".join(_json_token("0" if token == "..." else token) for token in tokens))  # text may have dots too
        raise InputError("numpy shortened the list to its ends, with '...'. Write the cell with json.dumps")
    return "".join(map(_json_token, tokens))


def _json_token(token: str) -> str:
    if token[0] in "'\"":
        return json.dumps(ast.literal_eval(token) if "\\" in token else token[1:-1])
    if token[-1] in "0123456789.":
        return re.sub(r"\.(?![0-9])", ".0", token.removeprefix("+"))
    word = token.lower().removeprefix("np.").removesuffix("_")
    return "," if word == " " else _CONSTANTS.get(word, word)
