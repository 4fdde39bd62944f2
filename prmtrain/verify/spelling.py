"""Reading the many spellings of an answer into one form, without sympy.

Numbers and words, which are most answers, can then be compared at once. The rest becomes LaTeX that math-verify reads
as it was meant: left alone, it takes `2e5` for a product with e, `BCA` for one of three letters, and `2t` for 2 tonnes.
"""

# ruff: noqa: RUF001 - the patterns name look-alike characters on purpose

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

FUNCTIONS = "sqrt|pi|(?:arc)?(?:sin|cos|tan|cot)h?|csc|sec(?= ?[(a-z])|log|ln|exp"
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_LONGEST = 2000  # characters
_COUNTING = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen"
    "|eighteen|nineteen|twenty"
)
# The units that are told apart, each with its spellings. Any other word after a number is ignored.
_UNITS = (
    *("mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "m|met(?:er|re)s?", "km|kilomet(?:er|re)s?"),
    *("in|inch(?:es)?", "ft|foot|feet", "yd|yards?", "mi|miles?", "ml|millilit(?:er|re)s?", "l|lit(?:er|re)s?"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?", "cents?", "dollars?"),
    *("s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?", "am", "pm"),
)
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–‐‑", "-")
    | dict.fromkeys("€£¥₹°`", "")
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "∪": r"\cup ", "√": "sqrt", "~": " "}
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_NOT_TEXT = re.compile(rf"[\s(-]*(?:[\d%]|[A-J][),]|percent|{'|'.join(SCALES)})")  # though it is set as text
_WORDS = re.compile(r"[^\W\d_]+(?:[ ']+[^\W\d_]+|(?<=\w\w)-[^\W\d_]{2,})*")
_NOT_WORDS = re.compile(rf"[a-np-z]{{2}}|[xyz]{{3}}|(?:{FUNCTIONS})(?: \w)?|-?inf(?:inity)?|.* (?:and|or) .*")
_CODE = re.compile(r"[A-Z]+\d[A-Z\d]*|\d+(?::\d+){2,}|\d{4}([-/])\d\d\1\d\d|\d\d?([-/])\d\d?\2\d{4}")
_Rules = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
_DECORATION: _Rules = (
    (r"(?:°|\^\s*\{?\\circ\}?)\s*(?:[CF]\b|\\\w+\{\s*[CF]\})", ""),
    (r"^(['\"])(.+)\1$", r"\2"),
    (r"^(?:negative|minus) (?=\W*\d)", "-"),
    (r"[⁰-⁹⁻¹²³]+", lambda power: f"^{{{power[0]}}}"),
    (r"[¼-¾⅐-⅞]", lambda part: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", part[0]).split("⁄"))),
    (r"(?s).+", lambda text: unicodedata.normalize("NFKC", text[0]).translate(_SYMBOLS)),
    (r"(\\\\)|\\!\s*|\\?\$|\\[()\[\]]|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![A-Za-z])", r"\1"),
    (r"(\\\\)|\\[,;: ]|\\q?quad\b|\s", r"\1 "),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree\b|(?<=\d)(?:\^\{?)(?:\\\w+\{)?(?:st|nd|rd|th)\}*", " "),
    (r"^[\s*]*(?:\\approx|≈)?\s*|(?<!\.\.)\.?[\s*]*$", ""),
    (r"\s*\{,\}\s*", ","),
    (r"\\[dtc]frac", r"\\frac"),
)
_NOTATION: _Rules = (
    (r"(?<![\d.])\d{1,3}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
    (r"(?<![\w.^])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"\\frac *(\d|\{\d+\}) *(\d|\{\d+\})", lambda it: rf"\frac{{{it[1].strip('{}')}}}{{{it[2].strip('{}')}}}"),
    (r"(?<=[\d.])[eE]\+?(-?)0*(\d+)", r"\\times10^{\1\2}"),
    (r"(?<=\d) *(?:[x*]|\\cdot|\\times) *10 *(?:\^|\*\*) *(?:[({] *\+?(-?\d+) *[)}]|(-?\d+))", r"\\times10^{\1\2}"),
    (r"\*\*", "^"),
    (r"\^(-\d+|\d{2,})", r"^{\1}"),
    (rf"(?<![A-Za-z\\])({FUNCTIONS})(?![A-Za-z])", r"\\\1"),
    (r"\\sqrt *(?:(\d+)|(\((?:[^()]|\([^()]*\))*\)))", r"\\sqrt{\1\2}"),
    (r"(?<![\w.^])(\d+) *(?=\(\d+\))", r"\1\\cdot"),  # math-verify would add them, as for a mixed number
)
_SCALE = re.compile(rf"(?<=[\d}}]) *({'|'.join(SCALES)})\b")
_POWER = r"(?:\^\{?-?\d\}?)?"
_MARKED_UNIT = re.compile(rf"(.*?(?:\d|\\pi\b).*?)((?:(?:\s|/|\\cdot)*{_TEXT.pattern}{_POWER})+)")
_PLAIN_UNIT = re.compile(
    rf"(.*(?:[\d}})]|\\pi\b))( +[A-Za-z]{{3,}}| *(?:[ckm][mgl]|mL|ft|in|lbs?|oz|hrs?|sq|mph|st|nd|rd|th)\b"
    rf"| +(?:[mgshlLNJWVKCF]|[kM][A-Z]|Hz|Pa)\b)((?:[ /.]+[A-Za-z]+)*\.?{_POWER})"
)
_NO_UNIT = re.compile(
    rf"\b(?:{FUNCTIONS}|or|and|not|squared|cubed|factorial|half|thirds?|hundred|dozen|xyz|abc)\b|^[ei]$|\d\d"
)
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<decimal>{_DECIMAL})|(?P<whole>\d*)\\frac\{{(?P<over>-?\d+)\}}\{{(?P<under>[1-9]\d*)\}}"
    r"|(?P<ratio>\d+/[1-9]\d*))(?:\\times10\^\{(?P<power>-?\d{1,3})\})?(?P<percent>\\%)?"
)
_SPACE = re.compile(r"(?<=\d)(,(?=\s+\d{3})|)\s+(?=\d)|\s+")  # 7 3/4 is not 73/4, nor is 1, 100 1,100


@dataclass(frozen=True, slots=True)
class Spelling:
    """An answer as it was read. Two with the same `key` are equal, unless their units differ."""

    kind: Literal["number", "word", "time", "formula", "unreadable"]
    key: str
    latex: str = ""
    number: Fraction | None = None
    is_decimal: bool = False  # and so perhaps rounded
    unit: str = ""  # one of `_UNITS`, or a number's base
    written: str = ""  # the text without decoration and spaces, since spaces can change how it is read
    also: "Spelling | None" = None  # a second meaning: 50 for "50%", or 42 for "(C) 42"

    @property
    def name(self) -> str:
        """A text that is the same for spellings that certainly vote together."""
        return " ".join(filter(None, (self.key, self.unit, f"({self.also.key})" if self.also else "")))


def read(answer: str) -> Spelling:
    """Read a bare answer."""
    if len(answer) > _LONGEST:
        return Spelling("unreadable", answer)
    text = _rewritten(" ".join(answer.split()), _DECORATION)
    text = _TEXT.sub(lambda it: f" {it[1]}" if _NOT_TEXT.match(it[1]) else it[0], text).strip()
    return replace(_read(text), written=_squeezed(_unwrapped(text)))


def _read(text: str) -> Spelling:
    bare = _unwrapped(text)
    if bare.lower() in ("", "n/a", "nan", "null"):
        return Spelling("unreadable", "")
    if special := _choice(bare) or _time(bare) or _based(bare) or _words(bare):
        return special
    text = _SCALE.sub(lambda scale: rf"\times10^{{{SCALES[scale[1]]}}}", text)
    text, unit = _without_unit(re.sub(r" *(?:\\?%|per ?cent\b)", r"\\%", text))
    also = replace(_quantity(text.replace(r"\%", "")), unit=unit) if r"\%" in text else None
    return replace(_quantity(text), unit=unit, also=also)


def _choice(text: str) -> Spelling | None:
    """Read "(C)" or "C)", perhaps with the option that it stands for."""
    if not (
        match := re.fullmatch(
            r"\(([A-Ja-j])\)(?:[.:]? +(?![-+*/^(]\D|and|or)(.{1,200}))?|([A-J])(?:\)|[).:] +(.{1,200}))", text
        )
    ):
        return None
    letter, option = match[1] or match[3], match[2] or match[4]
    return Spelling("word", letter.lower(), letter, also=_read(option) if option else None)


def _time(text: str) -> Spelling | None:
    """Read a time of day. Its half of the day is its unit, and 4:30 may also be a ratio."""
    if not (match := re.fullmatch(r"(\d{1,2})(?::([0-5]\d)|(?= *[ap]\.?m)) *(?:([ap])\.? ?m)?", text.lower())):
        return None
    hour, unit = int(match[1]), f"{match[3]}m" if match[3] else ""
    if 12 < hour < 24:
        hour, unit = hour - 12, "pm"
    if match[2] in (None, "00"):
        return replace(_quantity(str(hour)), unit=unit)
    return Spelling("time", f"{hour}:{match[2]}", f"{match[1]}:{match[2]}", unit=unit)


def _based(text: str) -> Spelling | None:
    """Read a number in a base, which is its unit."""
    digits = r"(?:[a-z] *= *)?\(?(-?\d[\dA-F.]*|[A-F]{2}[\dA-F]*)\)?"
    if not (match := re.fullmatch(rf"{digits}(?:_\{{? *| +\(?base +)(\d{{1,3}}|{_COUNTING}) *[}})]?", text)):
        return None
    number = Spelling("word", match[1].lower()) if re.search("[A-F]", match[1]) else _quantity(match[1])
    return replace(number, unit=f"base {_read(match[2]).key}")


def _words(text: str) -> Spelling | None:
    """Read words, or a code such as a date, in which the order matters. Short products such as xy are left alone."""
    if re.fullmatch(_COUNTING, text.lower()):
        return _quantity(str(_COUNTING.split("|").index(text.lower())))
    if _CODE.fullmatch(text):
        return Spelling("word", text.lower())
    if _WORDS.fullmatch(text) and not _NOT_WORDS.fullmatch(text):
        return Spelling("word", re.sub(r"^(?:an?|the) (?=\w\w)|[ -]", "", text.casefold()), text)
    return None


def _quantity(text: str) -> Spelling:
    """Read a number or a formula that has no unit."""
    text = _rewritten(text, _NOTATION).strip()
    key = _squeezed(_unwrapped(text))
    if match := _NUMBER.fullmatch(key):
        if match["under"]:
            value = int(match["whole"] or 0) + Fraction(int(match["over"]), int(match["under"]))
        else:
            value = Fraction(match["ratio"] or match["decimal"].replace(",", ""))
        value *= Fraction(10) ** (int(match["power"] or 0) - (2 if match["percent"] else 0))
        value *= -1 if match["sign"] == "-" else 1
        return Spelling("number", str(value), key.replace(",", ""), value, "." in key)
    words = re.findall(r"(?<![\\\w{])(?!and\b)[A-Za-z][a-z]{2,}\b(?= )", text)
    if len(words) > 1 and re.search(r"[A-Za-z]{2} [A-Za-z]{2}", text):  # prose, which would be read as a product
        return Spelling("unreadable", key.casefold())
    text = re.sub(
        r"(?:^|(?<=[(,=])|(?<=\band )|(?<=\bor )) *(?!inf)([A-Z]{2,}|[A-Za-z]{3,})(?= *(?:[),]|$| and | or ))",
        r"\\text{\1}",
        text,
    )
    return Spelling("formula", key.casefold() if key.isalpha() else key, text)


def _without_unit(text: str) -> tuple[str, str]:
    """Split off the unit. Return its name too, if it is one that is told apart from others."""
    if not (match := _MARKED_UNIT.fullmatch(text) or _PLAIN_UNIT.fullmatch(text)):
        return text, ""
    value, words = match[1].strip(), _unwrapped(text[match.end(1) :]).lower()
    if _NO_UNIT.search(words) or re.search(r"(?:[-+=,*/^_]|\\cdot|\\times)$", value):
        return text, ""
    first = re.sub(r"^(?:square|sq\.?|cubic) *|[\W\d].*", "", words)
    has_variable = re.search(r"\\pi|(?<![\\A-Za-z])[a-df-wyzA-Z]|x(?! *10)", value.rpartition("=")[2])
    if match.re is _PLAIN_UNIT and len(first) < 2 and has_variable:  # 2\pi h
        return text, ""
    known = (names.partition("|")[0].removesuffix("s?") for names in _UNITS if re.fullmatch(names, first))
    return value, next(known, "")


def _rewritten(text: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _unwrapped(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1", text).split()).rstrip(".")


def _squeezed(text: str) -> str:
    return _SPACE.sub(lambda gap: "" if gap[1] is None else gap[1] + " ", text)
