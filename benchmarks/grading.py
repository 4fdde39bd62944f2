"""Grade the gold answers of MATH-500 and GSM8K against respellings and near misses, and PRM800K's against its outcomes.

The variants come from fixed rules, so their right verdict is known without a grader.
"""

import json
import re
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from benchmarks.measure import print_table
from prmtrain import Trace, read_traces
from prmtrain.data.ledger import Ledger
from prmtrain.evaluation.outcomes import outcome_of
from prmtrain.verify.answers import Grader

MINUS = "\N{MINUS SIGN}"
_TINY = r"\times10^{-20}"
_INTEGER = re.compile(r"-?\d{1,3}(,\d{3})+|-?\d+")
_FRACTION = re.compile(r"(-?)\\d?frac\{(\d+)\}\{(\d+)\}")
_ENDINGS = (
    r"So it is \boxed{{{}}}.",
    r"So $\boxed {{{}}}$ holds in all 3 cases.",
    "The answer is ${}$. That took 3 steps.",
    "**Final answer:** \\({}\\)\n\nChecked in 2 ways.",
)


def spellings(gold: str) -> Iterator[str]:
    """Yield other ways to write an answer."""
    yield re.sub(r"\\left|\\right|\\!\s*", "", gold).replace(r"\dfrac", r"\frac")
    yield gold.replace(r"\frac", r"\dfrac").replace("-", MINUS).replace(r"\pi", "π").replace(r"^\circ", "°")
    yield re.sub(r"\\text\{(.*?)\}", r"\1", re.sub(r"\s*([+=])\s*", r"\1", gold))
    if _INTEGER.fullmatch(gold):
        number = int(gold.replace(",", ""))
        yield from (f"{number}.0", f"{number:,}", f"{number:,}".replace(",", "{,}"), rf"\frac{{{2 * number}}}{{2}}")
        yield from (f"{Decimal(number):e}", f"x = {number}", rf"{number} \text{{ apples}}", rf"\${number}")
    elif match := _FRACTION.fullmatch(gold):
        sign, over, under = match[1], int(match[2]), int(match[3])
        yield from (f"{sign}{over}/{under}", rf"\frac{{{sign}{3 * over}}}{{{3 * under}}}", f"{sign}{over / under:.9g}")
        if over > under:
            yield f"{sign}{over // under} {over % under}/{under}"


def near_misses(gold: str) -> Iterator[str]:
    """Yield answers that look like this one, and have another value."""
    if numbers := [*re.finditer(r"\d+", re.sub(r"\\(?:text|mbox).*", "", gold))]:
        for number in (numbers[0], numbers[-1]):
            yield f"{gold[: number.start()]}{int(number[0]) + 1:0{len(number[0])}}{gold[number.end() :]}"
    elif word := re.fullmatch(r"\\text\{(\w\w+)\}", gold):
        yield word[1][::-1]
    if _INTEGER.fullmatch(gold) and (value := int(gold.replace(",", ""))):
        yield from (
            str(-value).replace("-", MINUS),
            f"{value}0",
            f"{value}.0000001",
            rf"\frac{{1}}{{{abs(value) + 1}}}",
        )
    elif match := _FRACTION.fullmatch(gold):
        yield from (match[3], f"{match[1]}{float(Fraction(int(match[2]), int(match[3]))) * 1.0001:.9g}")


def trials(gold: str, solution: str) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each trial's kind, its solution text, its gold answer and its right verdict."""
    box, misses = _ENDINGS[0].format, [*dict.fromkeys(near_misses(gold))]
    for ending in _ENDINGS[1:]:
        yield "stated in other ways", ending.format(gold), gold, True
        yield from (("near misses", ending.format(miss), gold, False) for miss in misses[:1])
    yield from (("other spellings", box(each), gold, True) for each in dict.fromkeys(spellings(gold)) if each != gold)
    yield "gold given as its solution", box(gold), solution, True
    yield from (("near misses", box(miss), gold, False) for miss in misses)
    if gold.isdigit():
        yield "tiny near misses", box(misses[0] + _TINY), gold + _TINY, False


def verdict(text: str, gold: str, grader: Grader) -> bool:
    return outcome_of(Trace("", [text], gold_answer=gold), grader, Ledger())[1] == 1


def gold_answers(data: Path) -> dict[str, list[tuple[str, str]]]:
    """Return each set's gold answers, with the worked solutions that they end."""
    math, gsm8k = (
        [*map(json.loads, (data / "problems" / name).read_bytes().splitlines())]
        for name in ("math500.jsonl", "gsm8k_test.jsonl")
    )
    return {
        "MATH-500": [(row["answer"], row["solution"]) for row in math],
        "GSM8K": [(row["answer"].rpartition("#### ")[2], row["answer"]) for row in gsm8k],
    }


def disagreements(data: Path, grader: Grader) -> Iterator[tuple[Trace, bool | None]]:
    """Yield the PRM800K solutions whose outcome, as read from the ratings, is not the grader's verdict."""
    for trace in read_traces(data / "prm800k/phase2_test_sample500_flat.jsonl"):
        result = grader.verdict(str(trace.answer), str(trace.gold_answer))
        if trace.correct is not None and bool(result) != trace.correct:
            yield trace, result


def run(arguments: Namespace, folder: Path) -> None:
    rows = []
    with closing(Grader()) as grader:
        for name, golds in gold_answers(arguments.data).items():
            tried, failed = Counter[str](), Counter[str]()
            for kind, text, gold, right in (trial for each in golds for trial in trials(*each)):
                tried[kind] += 1
                if verdict(text, gold, grader) != right:
                    failed[kind] += 1
                    print(f"{name}, {kind}: {text!r} against {gold[-60:]!r}", file=sys.stderr)
            rows += [(name, kind, f"{count:,}", f"{failed[kind]:,}") for kind, count in tried.items()]
    print_table(("Gold answers", "Against", "Trials", "Wrong verdicts"), rows)
    print(f"Counts: {dict(grader.counts)}\n")
    with closing(Grader()) as grader:
        start, found = time.perf_counter(), [*disagreements(arguments.data, grader)]
    cells = [(trace.id, f"`{trace.answer}`", f"`{trace.gold_answer}`", trace.correct, own) for trace, own in found]
    print_table(("PRM800K id", "Answer", "Gold", "By the ratings", "Grader"), cells)
    print(f"{len(found)} differ. Grading took {time.perf_counter() - start:.1f} s: {dict(grader.counts)}")
