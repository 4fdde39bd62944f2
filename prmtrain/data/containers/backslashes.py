r"""LaTeX that was typed into JSON with single backslashes, where `\frac` would be read as a form feed and "rac".

The backslash is put back wherever the control character cannot have been meant. Valid files are full of line breaks
before short words, such as `eq1 = ...` or `u = 3`, so `\ne` and `\nu` count only between dollar signs on one line.
"""

import re
from typing import Any

RESTORED = "latex_backslashes_restored"
ADVICE = r"a backslash is not escaped. Write LaTeX's \sqrt as \\sqrt"

_LETTERS = {"\b": "b", "\f": "f", "\t": "t", "\r": "r", "\n": "n"}
# What follows the first letter of a command. The short ones are also words, or the names of variables.
_T, _SHORT_T = (
    r"imes|heta|ext[a-z]*(?=\{)|frac|binom|riangle[a-z]*|herefore|ilde|ag(?=\{)|hinspace",
    r"o|op|anh?|au|ext|iny",
)
_R = r"ight[a-z]*|angle|floor|ceil|ho|[vV]ert|brac[ek]|times|ef(?=\{)|m"
_N, _SHORT_N = r"abla|otin|subseteq|ewline|onumber", r"eq?|u|eg|ot|i|mid|leq|geq"
_END = r"(?![A-Za-z])"

_SUSPECT = re.compile(rf"\\(?<![^\\]\\\\)(?:[bf][a-z]|(?:t(?:{_T}|{_SHORT_T})|r(?:{_R})|n(?:{_N}|{_SHORT_N})){_END})")
_DAMAGE = re.compile(
    rf"""[\b\f](?=[a-z])
    | \t(?=(?:{_T}){_END}) | (?<![\t\n])\t(?=(?:{_SHORT_T})(?![A-Za-z\t\n]))  # but a tab may indent, or part cells
    | \r(?=(?:{_R}){_END})
    | \n(?=(?:{_N}){_END}) | (?<=[\w)}}]\ )\n(?=eq\ +(?![=(]|\d+\ *[:=.)]\ )|eq[-\\]|eq\d+(?!\w|\ *[-+*/]?[:=.(,]))""",
    re.VERBOSE,
)
_IN_FORMULA = re.compile(rf"\n(?=(?:{_SHORT_N}){_END})")
_FORMULA = re.compile(rf"\$\$.*?\$\$|(?P<inline>\$(?:[^$\n]|{_IN_FORMULA.pattern})+(?<!\s)\$(?![\w{{(]))", re.DOTALL)


def restored(value: Any, typed: str) -> tuple[Any, int]:
    """Return a value with its backslashes back, and how many those were. `typed` is the text it was parsed from."""
    if not _SUSPECT.search(typed):
        return value, 0
    total = 0

    def backslash(found: re.Match[str]) -> str:
        nonlocal total
        total += 1
        return f"\\{_LETTERS[found[0]]}"

    def mend(each: Any) -> Any:
        if isinstance(each, str):
            text = _DAMAGE.sub(backslash, each)
            if "\\" in each:  # its writer escapes backslashes, so these are line breaks
                return text
            return _FORMULA.sub(lambda found: _IN_FORMULA.sub(backslash, found[0]) if found[1] else found[0], text)
        if isinstance(each, dict):
            return {key: mend(item) for key, item in each.items()}
        return [*map(mend, each)] if isinstance(each, list) else each

    return mend(value), total
