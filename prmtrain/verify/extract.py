"""Finding the final answer in a solution: its last box, else the last answer that it states, else its last number.

The gold answer plays no part, so a sample votes for the same answer that it is graded on.
"""

# ruff: noqa: RUF001 - the patterns name look-alike characters on purpose

import re

from prmtrain.verify.spelling import FUNCTIONS, SCALES

_MOST_WORDS = 3  # of an answer; "the answer is 3 times what she had" has more to come
_REACH = 2000  # characters: no answer is longer, and the bound keeps the search linear in a solution's length
_MOST_PHRASES = 50  # that are tried; a policy that is stuck may write thousands
_SCALE = "|".join(SCALES)

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$]|\\[()])*(?:,|,? ?and)(?:[\s$]|\\[()])*(?:[a-z] ?= ?)?")
# A dollar sign before a digit begins a price, so it cannot close a formula.
_FORMULA = re.compile(
    r"\$\$([^$]{1,500})\$\$|\\\[((?s:.{1,500}?))\\\]|\\\((.{1,500}?)\\\)"
    r"|(?<![\\\w])\$((?:\\.|[^$\\\n]){1,500})\$(?!\d)"
)
_COMMAND = re.compile(r"\\(?:text|math|mbox|operatorname|begin|end)\w*\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(
    rf"(?<![\w.])(?!(?:{FUNCTIONS}|{_SCALE}|percent)\b|(?:and|or) \W*\d[^A-Za-z]*$|(?:and|or) \(?[A-Za-z]\b(?! \w))"
    r"(?:[A-Za-z][a-z]{2,}|a(?= [a-z]{3})|as|at|by|i[fnst]|of|on|so|to|we|i\.e)\b"
)

# `# Answer`, `A:` and `####` are how PRM800K, GSM8K's model solutions and GSM8K end. `####` also begins a heading.
_PHRASE = re.compile(
    r"(?i:(?:answers?|final result)(?: to th(?:e|is) \w+)?\**(?: (?:is|are|would be)\b| ?=| [-–—] |(?P<label> ?[:：]))"
    r"|<answer>|^[#* ]{1,9}(?:final )?answer[* ]*$)"
    r"|^A:(?=.*\Z)|####(?=(?!#)(?:\\[a-z]+|[^A-Za-z\n]){1,80}$| ?\$?-?\d[\d,]*(?:\.\d+)?(?: [a-z]+){1,2}\.?$)",
    re.MULTILINE,
)
# What stands before and after "the answer is" when the writer is talking about the answer, and not giving it.
_SUPPOSING = re.compile(r"\b(?:if|since|because|whether|suppose|assume)(?: that)? \w+(?: \w+)? $", re.IGNORECASE)
_REMARK = re.compile(
    r",|(?:not|(?:in)?correct|right|wrong|simple|easy|clear|obvious|straightforward|reasonable|valid|consistent|unique"
    r"|verified|confirmed|given|as|in|what|Let|We|First|To|an? (?:\w+ )?(?:integer|number|fraction)|the [a-z]+$)\b"
)
_LEAD = re.compile(
    r"\A(?:[\s:≈~]|\*+(?=[\s:])|\\approx\b|(?:about|approximately|roughly|exactly|equal to|therefore|thus|indeed|still"
    r"|also|simply|just|actually|option|choice|Rs|USD|US(?=\$))\b[,.]?)*",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"(?<![ap]\.m)\.(?=[\s*]|\Z|[A-Z][a-z])|(?:(?<!\\)!|(?<=[A-Za-z])[?:])(?=[\s*]|\Z)|[\n—。]|<[/|]|ки"
    r"|(?:[,;]| [-–]) (?=(?!and|or)(?:\d+ )?[a-z]{4})"
)
_MORE_MATHS = re.compile(rf"[\w%]|,? *(?:and|or)? *(?:\$|\\\()| *(?:%|percent|{_SCALE})| [-+=] ")
_CHOICE = re.compile(
    r"(?:\([A-Ja-j]\)|[A-J]\))(?: -?\$?[\d.,/]+%?(?=$| [a-z]{2})|(?=$|,? (?!and|or)\w\w))|[A-J](?= \()"
)
_ASIDE = re.compile(r"(?<=\d) +\((?:[^A-Za-z]*[-+*/×][^A-Za-z]*|.*=.*|[^()]*)$")  # 24 (6 * 4)
_GOES_ON = re.compile(r"(?:times|more|less|fewer|plus|minus|divided|multiplied)\b")
_SECOND_PART = re.compile(r"[a-z]+ (?:or \d|(?:and )?\d+ (?:min|sec|hour|inch|cent|ounce))\S*(?: [a-z]+)?")

_DIGIT = re.compile(r"[\d¼-¾⅐-⅞]")
_NUMBER = re.compile(
    rf"""[(\[]-?\d[\d./]{{0,20}}(?:,[ ]-?\d[\d./]{{0,20}}){{1,9}}[)\]]        # a point or an interval
    | (?:(?<![\w)}}])(?:[-−–－]|negative[ ])(?:\\?[$€£¥])?)?
      (?<![\d^_])(?<!\^[{{-])(?<!\^\{{-)                                      # not an exponent or an index
      (?: \d{{0,9}}(?:(?:\\[dt]?frac|\\sqrt)(?:\{{(?:[^{{}}]|\{{[^{{}}]*\}}){{1,99}}\}}){{1,2}}|\\[dt]?frac\d\d)
        | \d{{0,9}}(?:√\d+|sqrt\(\d+\)|π(?=/\d))(?:/\d+)?
        | \d+(?::\d+)+(?:[ ]?[apAP]\.?[mM]\b)?                                # a time or a ratio
        | (?:\d{{1,9}}[ ])?\d+/\d+ | \d{{0,9}}[¼-¾⅐-⅞]
        | (?: (?:\d{{1,3}}(?:(?:,|\{{,\}}|,\\!|\\,|[\u2009\u202f]|[ ](?=0))\d{{3}})+(?!\d)|\d+)(?:\.\d+)?
            | (?<![\w.])\.\d+ )
          (?:[eE][-+]?\d+|[ ]?(?:\\times|\\cdot|[×x*])[ ]?10(?=[\^⁰-⁹⁻¹²³]))?(?:\^\{{?[-−]?\d+\}}?|[⁰-⁹⁻¹²³]+)? )
      (?:[ ]?\\?%|[ ](?:percent|{_SCALE})\b|[ ]?(?:π|\\pi\b))?""",
    re.VERBOSE,
)


def final_answer(text: str) -> str | None:
    """Return the answer that a solution states or, failing that, its last number."""
    return stated_answer(text) or last_number(text)


def own_answer(given: str | None, gold: str | None, text: str) -> str | None:
    """Return a row's `answer` field, unless that repeats the gold answer while the solution has a box of its own."""
    return (given is not None and given == gold and last_box(text)) or given


def stated_answer(text: str) -> str | None:
    """Return the content of the last box, or else the last answer after a phrase such as "the answer is"."""
    if (answer := last_box(text)) is not None:
        return answer
    text = text.rstrip()
    for phrase in reversed([*_PHRASE.finditer(text)][-_MOST_PHRASES:]):
        before, rest = text[max(phrase.start() - 40, 0) : phrase.start()], text[phrase.end() : phrase.end() + _REACH]
        may_be_working = bool(phrase["label"]) and not before.lower().endswith("final ")
        if not _SUPPOSING.search(before) and (answer := _answer_opening(rest, may_be_working)):
            return answer
    return None


def last_box(text: str) -> str | None:
    """Return the content of the last box that is closed and not empty. Boxes joined by "and" are one list."""
    contents: list[str] = []
    end = len(text)
    for box in reversed([*_BOX.finditer(text)]):
        content, after = (box[1].rstrip(".,"), box.end()) if box[1] else _braced(text, box.end(), end)
        if contents and not (content and _BETWEEN_BOXES.fullmatch(text, after, end)):
            break
        contents += [content] if content else []
        end = box.start()
    return ", ".join(dict.fromkeys(reversed(contents))) or None


def boxed(text: str) -> str | None:
    """Return the content of the last `\\boxed{...}`, spelt just so, or None.

    This reads the gold answers of problem files. Unfinished jobs hold a digest of those, so its result must not change.
    """
    start = text.rfind(r"\boxed{")
    return None if start < 0 else _braced(text, start + len(r"\boxed{"), len(text))[0] or None


def last_number(text: str) -> str | None:
    """Return the last number with its sign, or the result of the formula that it is part of."""
    if not (digit := _DIGIT.search(text[::-1])):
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
    if last_box(text) is not None:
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
    sentence, has_later_number = sentence.strip('*_`"“” '), _has_digit("".join(later))
    if not re.search(r"[\w∞∅]", sentence) or _REMARK.match(sentence):
        return None
    if choice := _CHOICE.match(sentence):
        return choice[0]
    cut = prose.start() if (prose := _prose_in(sentence)) else len(sentence)
    answer, tail = sentence[:cut].rstrip(" ,;:(*"), sentence[cut:]
    if re.fullmatch(
        r"\W*|[A-Z][a-z]|no" + ("|A|I" if tail and not re.match("because|since|as|which", tail) else ""), answer
    ):  # it opens with words
        words = re.split(r",| \(| (?:because|since)\b", sentence)[0]
        is_name = len(re.findall(r"\b[A-Z][a-z]", words)) > 1 and not may_be_working
        if (is_name or len(words.split()) <= _MOST_WORDS) and not _has_digit(words):
            return words
        return None if has_later_number and (may_be_working or "=" in sentence) else last_number(sentence)
    if has_later_number and (_GOES_ON.match(tail) or (may_be_working and _is_working(answer, tail))):
        return None
    if "=" in tail and (_GOES_ON.match(tail) or re.match(r"[A-Za-z ]+[-+*/] ", tail)):  # 3 bags * 4 = 12
        return last_number(sentence)
    if second := _SECOND_PART.match(tail):  # 3 hours 20 minutes
        return f"{answer} {second[0]}"
    answer = _ASIDE.sub("", answer)
    if not re.search("[A-Za-wyz]|[^ ]x|x[^ ]|^x", answer):  # 3 x 4 = 12
        answer = answer.rpartition("=")[2].strip()
    return f"{answer} {tail}" if re.fullmatch(r"[A-Za-z]+", tail) and answer[-1:].isdigit() else answer or None


def _is_working(opening: str, tail: str) -> bool:
    return bool(re.search(r"\d\W*[-+*/x]\W*\d.*=", opening)) or len(tail.split()) > _MOST_WORDS


def _has_digit(text: str) -> bool:
    return _DIGIT.search(text) is not None


def _inlined(formula: re.Match[str]) -> str:
    """Return a formula without its delimiters, on one line."""
    return " ".join(formula[formula.lastindex or 0].split())


def _prose_in(text: str) -> re.Match[str] | None:
    """Find the first word that is neither mathematics nor inside a LaTeX command."""
    return _PROSE.search(_COMMAND.sub(lambda command: "#" * len(command[0]), text))


def _braced(text: str, start: int, end: int) -> tuple[str, int]:
    """Return the text from `start` to the brace that closes it, and the place after that. It is empty if none does."""
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()].strip(), brace.end()
    return "", end
