"""Finding the final answer in a solution: its last box, else the last answer that it states, else its last number.

The gold answer plays no part, so a sample votes for the same answer that it is graded on.
"""

# ruff: noqa: RUF001 - the patterns name look-alike characters on purpose

import re

from prmtrain.verify.spelling import FUNCTIONS, SCALES

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
# `####`, `A:` and `# Answer` are how GSM8K, its model solutions and PRM800K end. `####` also begins a heading.
_PHRASE = re.compile(
    r"(?i:answer(?: to (?:the|this) \w+)?\**(?: (?:is|would be|should be|must be)\b| ?=|(?P<label> ?[:：]))"
    r"|<answer>|^[#* ]{1,9}(?:final )?answer[* ]*$)"
    r"|^A:(?=.*\Z)|####(?= *[^\sA-Za-z]*\d[^\sA-Za-z]* *$|[^#\n].*\Z)",
    re.MULTILINE,
)
_LEAD = re.compile(
    r"\A(?:[\s:≈~]|\*+(?=[\s:])|\\approx\b|(?:about|approximately|roughly|exactly|equal to|therefore|thus|indeed|still"
    r"|also|simply|just|actually|option|choice|Rs\.?|USD)\b,?)*",
    re.IGNORECASE,
)
# A dollar sign before a digit begins a price, so it cannot close a formula.
_FORMULA = re.compile(
    r"\$\$([^$]{1,500})\$\$|\\\[((?s:.{1,500}?))\\\]|\\\((.{1,500}?)\\\)|(?<![\\\d])\$((?:\\.|[^$\\\n]){1,500})\$(?!\d)"
)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)\.(?=[\s*]|\Z)|(?:(?<!\\)!|(?<=[A-Za-z])[?:])(?=[\s*]|\Z)|\n|</answer>|ки")
_MORE_MATHS = re.compile(rf"[\w%]|,? *(?:and|or)? *(?:\$|\\\()| *(?:%|percent|{'|'.join(SCALES)})| [-+=] ")
_CHOICE = re.compile(
    r"(?:\([A-Ja-j]\)|[A-J]\))(?: -?\$?[\d.,/]+%?(?=$| [a-z]{2})|(?=$|,| \w\w))|[A-J](?=, [a-z]{2}| \(| [-–] \w\w)"
)
_ASIDE = re.compile(r"(?<=\d) +\((?:[^A-Za-z]*[-+*/×][^A-Za-z]*|.*=.*|[^()]*)$")  # 24 (6 * 4)
_COMMAND = re.compile(r"\\(?:text|math|mbox|operatorname|begin|end)\w*\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(
    rf"(?<![\w.])(?!(?:{FUNCTIONS}|{'|'.join(SCALES)}|percent)\b|(?:and|or) \W*\d[^A-Za-z]*$)"
    r"(?:[A-Za-z][a-z]{2,}|a(?= [a-z]{3})|as|at|by|i[fnst]|of|on|so|to|we|i\.e)\b"
)
# What follows "the answer is" when the writer is talking about the answer, and not giving it.
_REMARK = re.compile(
    r",|(?:not|(?:in)?correct|right|wrong|simple|easy|clear|obvious|straightforward|reasonable|valid|consistent|unique"
    r"|verified|confirmed|given|as|in|Let|We|First|To|an? (?:\w+ )?(?:integer|number|fraction))\b"
)
_GOES_ON = re.compile(r"(?:times|more|less|fewer|plus|minus|divided|multiplied)\b")
_NUMBER = re.compile(
    r"(?:(?<![\w)}])[-−–](?:\\?[$€£¥])?)?(?<![\d^_])(?<!\^[{-])(?<!\^\{-)"
    r"(?:\d{0,9}(?:\\[dt]?frac|\\sqrt)(?:\{(?:[^{}]|\{[^{}]*\}){1,99}\}){1,2}|\\[dt]?frac\d\d|\d{1,2}:\d\d(?: ?[apAP]\.?[mM]\b)?"
    r"|(?:\d{1,9} )?\d+/\d+|\d*[¼-¾⅐-⅞]|(?:(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d+| ?(?:\\times|\\cdot|[×x*]) ?10(?=[\^⁰-⁹⁻¹²³]))?(?:\^\{?[-−]?\d+\}?|[⁰-⁹⁻¹²³]+)?)"
    rf"(?: ?\\?%| percent\b| (?:{'|'.join(SCALES)})\b| ?(?:π|\\pi\b))?"
)
_MOST_WORDS = 3  # of an answer; "the answer is 3 times what she had" has more to come
_REACH = 2000  # characters: no answer is longer, and the bound keeps the search linear in a solution's length


def final_answer(text: str) -> str | None:
    """Return the answer that a solution states or, failing that, its last number."""
    return stated_answer(text) or last_number(text)


def own_answer(given: str | None, gold: str | None, text: str) -> str | None:
    """Return a row's `answer` field, unless that repeats the gold answer while the solution has a box of its own."""
    return (given is not None and given == gold and boxed(text)) or given


def stated_answer(text: str) -> str | None:
    """Return the content of the last box, or else the last answer after a phrase such as "the answer is"."""
    if (answer := boxed(text)) is not None:
        return answer
    text = text.rstrip()
    for phrase in reversed([*_PHRASE.finditer(text)]):
        rest = text[phrase.end() : phrase.end() + _REACH]
        may_be_working = (
            bool(phrase["label"]) and "final" not in text[max(phrase.start() - 6, 0) : phrase.start()].lower()
        )
        if answer := _answer_opening(rest, may_be_working):
            return answer
    return None


def boxed(text: str) -> str | None:
    """Return the content of the last `\\boxed{...}` that is closed and not empty, or None."""
    end = len(text)
    for box in reversed([*_BOX.finditer(text)]):
        if box[1]:
            return box[1].rstrip(".,")
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
        end = box.start()
    return None


def last_number(text: str) -> str | None:
    """Return the last number with its sign, or the result of the formula that it is part of."""
    if not (digit := re.search(r"[\d¼-¾⅐-⅞]", text[::-1])):
        return None
    at = len(text) - digit.end()
    start = max(text.rfind("\n\n", 0, at), at - _REACH, 0)
    for formula in _FORMULA.finditer(text, start, at + _REACH):
        if formula.start() < at < formula.end() and not _prose_in(content := formula[formula.lastindex or 0]):
            result = re.split(r"=|\\approx", re.sub(r"\\end\{(?:align|equation|gather)\w*\*?\}", "", content))[-1]
            return result.strip(" \n.,") + ("%" if text.startswith("%", formula.end()) else "")
    return next(reversed(_NUMBER.findall(text, start, at + _REACH)), None)


def concludes(text: str) -> bool:
    """Return whether a solution that is still being written has a box, or has just stated a number as its answer."""
    if boxed(text) is not None:
        return True
    text = text.rstrip()
    if not (phrases := [*_PHRASE.finditer(text)]):
        return False
    rest = text[phrases[-1].end() :].strip()
    is_short = len(rest.split()) <= _MOST_WORDS or _FORMULA.search(rest) is not None
    return is_short and "\n" not in rest and _has_digit(_answer_opening(rest[:_REACH], False) or "")


def _answer_opening(text: str, may_be_working: bool) -> str | None:
    """Return the answer with which the text after a phrase begins, or None if the phrase introduces none.

    `may_be_working` is for a bare "Answer:", which also stands before whole solutions.
    """
    text = _LEAD.sub("", text)
    if bold := re.match(r"\*\*(.+?)\*\*", text):
        text = _LEAD.sub("", f"{bold[1]}\n{text[bold.end() :]}")
    if (formula := _FORMULA.match(text)) and not _MORE_MATHS.match(text, formula.end()):
        is_work = may_be_working and _is_working(formula[0], "") and _has_digit(text[formula.end() :])
        return None if is_work else _inlined(formula).rstrip(".,") or None
    sentence, *later = _SENTENCE_END.split(_FORMULA.sub(_inlined, text), maxsplit=1)
    sentence, has_later_number = sentence.strip("*` "), _has_digit("".join(later))
    if not sentence or _REMARK.match(sentence):
        return None
    if choice := _CHOICE.match(sentence):
        return choice[0]
    cut = prose.start() if (prose := _prose_in(sentence)) else len(sentence)
    answer, tail = sentence[:cut].rstrip(" ,;:(*"), sentence[cut:]
    if re.fullmatch(
        r"\W*|[A-Z][a-z]|no" + ("|A|I" if tail and not re.match("because|since|as|which", tail) else ""), answer
    ):  # it opens with words
        words = re.split(r",| \(| (?:because|since)\b", sentence)[0]
        if len(words.split()) <= _MOST_WORDS and not _has_digit(words):
            return words
        return None if has_later_number else last_number(sentence)
    if has_later_number and (_GOES_ON.match(tail) or (may_be_working and _is_working(answer, tail))):
        return None
    if "=" in tail and (_GOES_ON.match(tail) or re.match(r"[A-Za-z ]+[-+*/] ", tail)):  # 3 bags * 4 = 12
        return last_number(sentence)
    answer = _ASIDE.sub("", answer)
    if not re.search("[A-Za-wyz]|[^ ]x|x[^ ]|^x", answer):  # 3 x 4 = 12
        answer = answer.rpartition("=")[2].strip()
    return f"{answer} {tail}" if re.fullmatch(r"[A-Za-z]+", tail) and answer[-1:].isdigit() else answer or None


def _is_working(opening: str, tail: str) -> bool:
    return bool(re.search(r"\d\W*[-+*/x]\W*\d.*=", opening)) or len(tail.split()) > _MOST_WORDS


def _has_digit(text: str) -> bool:
    return re.search(r"\d", text) is not None


def _inlined(formula: re.Match[str]) -> str:
    """Return a formula without its delimiters, on one line."""
    return " ".join(formula[formula.lastindex or 0].split())


def _prose_in(text: str) -> re.Match[str] | None:
    """Find the first word that is neither mathematics nor inside a LaTeX command."""
    return _PROSE.search(_COMMAND.sub(lambda command: "#" * len(command[0]), text))
