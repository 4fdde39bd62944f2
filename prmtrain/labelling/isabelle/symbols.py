"""The three spellings of Isabelle's symbols: ASCII, `\\<name>` and Unicode."""

import re

_SYMBOLS = {
    "and": ("\u2227", "&"),
    "or": ("\u2228", "|"),
    "not": ("¬", "~"),
    "noteq": ("\u2260", "~="),
    "le": ("\u2264", "<="),
    "ge": ("\u2265", ">="),
    "equiv": ("\u2261", "=="),
    "longrightarrow": ("\u27f6", "-->"),
    "longleftrightarrow": ("\u27f7", "<->"),
    "Longrightarrow": ("\u27f9", "==>"),
    "dots": ("\u2026", "..."),
    "bar": ("¦", "¦"),
    "lfloor": ("\u230a", "\u230a"),
    "rfloor": ("\u230b", "\u230b"),
    "lceil": ("\u2308", "\u2308"),
    "rceil": ("\u2309", "\u2309"),
}
_OTHER_SYMBOLS = {
    "\u2200": "forall",
    "\u2203": "exists",
    "\u22c0": "And",
    "\u2208": "in",
    "\u21d2": "Rightarrow",
    "\u03bb": "lambda",
    "\u2211": "Sum",
    "\u2039": "open",
    "\u203a": "close",
}
_SPELLINGS = {spelling: plain for name, (sign, plain) in _SYMBOLS.items() for spelling in (sign, f"\\<{name}>")}
_SPELLINGS["\\<^sup>2"] = "^2"
_SYMBOL = re.compile("|".join(map(re.escape, _SPELLINGS)))


def in_plain_symbols(text: str) -> str:
    return _SYMBOL.sub(lambda found: f" {_SPELLINGS[found[0]]} ", text)


def in_isabelle_symbols(text: str) -> str:
    """Isabelle's files spell symbols as `\\<name>`; only its editors show them as Unicode."""
    names = {sign: name for name, (sign, _) in _SYMBOLS.items()} | _OTHER_SYMBOLS
    return text.translate({ord(sign): f"\\<{name}>" for sign, name in names.items()})
