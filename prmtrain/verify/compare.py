"""Comparing formulas with math-verify, in the grader's own process, which runs this file as a script.

The process ends when a formula takes too long, since an alarm cannot interrupt 9^{9^{9}}. Unlike multiprocessing, a
script never imports the caller's main module, so it works from a notebook or another worker.

Only math-verify's LaTeX grammar is used. Its parser of plain expressions evaluates text, so it is left out.
"""

import faulthandler
import json
import logging
import math
import os
import random
import sys
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

_START_SECONDS = 120.0
_MEMORY_BYTES = 4 * 2**30
_DIGITS = 200  # to which irrational numbers are evaluated
_ROUNDING = Fraction(5, 10**6)  # the most that rounding to six significant digits changes a number, relatively
_FLOAT_ERROR = Fraction(1, 10**15)
NEAR = 1e-4  # the landmarks of equal answers are within this of each other, relatively


def same_number(first: Fraction, second: Fraction, decimals: tuple[bool, bool]) -> bool:
    """Return whether two numbers are equal, or one that was written as a decimal is the other, finely rounded."""
    if first == second or first.denominator == second.denominator == 1 or not any(decimals):
        return first == second
    gap, size = abs(first - second), max(abs(first), abs(second))
    if gap > size * _ROUNDING:
        return False
    for number, is_decimal in zip((first, second), decimals, strict=True):
        if is_decimal and number.denominator > 1:
            scale = next((10**places for places in range(1100) if not 10**places % number.denominator), 0)
            if gap <= size * _FLOAT_ERROR or (abs(number) * scale >= 10**4 and 2 * gap * scale <= 1):
                return True
    return False


def _numbers_equal(stock: Any, first: Any, second: Any, *precision: int) -> bool:
    """Stand in for math-verify's comparison of numbers, which it also applies inside tuples, sets and matrices.

    Its options only set a number of decimal places, by which all tiny numbers are equal.
    """
    from sympy import Expr, Float, Rational

    if first.is_Matrix and second.is_Matrix:
        return bool(stock(first, second, *precision))  # which comes back here for each entry
    if not (isinstance(first, Expr) and isinstance(second, Expr)):
        return False
    decimals = first.has(Float), second.has(Float)
    exact = [each.xreplace({it: Rational(str(it)) for it in each.atoms(Float)}).doit() for each in (first, second)]
    if not all(each.is_number and each.is_finite for each in exact):
        return bool((exact[0] - exact[1]).expand() == 0)
    if all(each.is_Rational for each in exact):
        return same_number(Fraction(exact[0].p, exact[0].q), Fraction(exact[1].p, exact[1].q), decimals)
    values = [each.evalf(_DIGITS) for each in exact]
    gap, size = abs((values[0] - values[1]).evalf(_DIGITS)), abs(values[0])
    if gap <= size / 10 ** (_DIGITS - 20) or gap > size * NEAR:
        return bool(gap <= size * NEAR)
    parts = zip(*(value.as_real_imag() for value in values), strict=True)
    return all(same_number(Fraction(str(one)), Fraction(str(other)), decimals) for one, other in parts)


@lru_cache(maxsize=256)
def _parsed(latex: str) -> Any:
    """Return a formula as sympy's expression. Raise `IndexError` if the grammar cannot read all of it."""
    from math_verify import LatexExtractionConfig, parse

    cleaning = replace(LatexExtractionConfig().normalization_config, units=False)  # its units include t, c and ab
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)
    return parse(rf"\boxed{{{latex}}}", [config], "no_fallback", "first_match", parsing_timeout=None)[0]


def _equal(answer: str, gold: str) -> bool:
    from math_verify import verify
    from sympy import Expr

    pair = _parsed(gold), _parsed(answer)
    if all(isinstance(each, Expr) for each in pair):  # most differ plainly, and simplifying them would be slow
        first, second = map(_landmark, pair)
        if first and second and not math.isclose(first, second, rel_tol=NEAR):
            return False
    return bool(verify(*pair, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True))


def _landmarks(latex: str) -> list[float]:
    """Return numbers of which equal answers share one, so that a vote need not compare every pair of answers."""
    from sympy import Eq

    formula = _parsed(latex)
    # Equations that are rearrangements of each other have only their variables in common.
    shared = (
        [sum(map(_point, formula.free_symbols))] if isinstance(formula, Eq) and len(formula.free_symbols) > 1 else []
    )
    return [_landmark(formula), *shared]


def _landmark(formula: Any) -> float:
    """Return a formula's value at a fixed point, a blend of its parts' if it has parts, or 0 if it has none."""
    from sympy import And, Eq, Expr, Interval

    try:
        if isinstance(formula, And) and all(isinstance(part, Eq) for part in formula.args):
            formula = min(formula.args, key=lambda part: len(part.rhs.free_symbols))
        if isinstance(formula, Eq):
            return _landmark(formula.rhs)
        if formula.is_Matrix:
            parts = list(formula.doit())
        elif isinstance(formula, Expr):
            point = {symbol: _point(symbol) for symbol in formula.free_symbols}
            value = complex(formula.doit().evalf(30, subs=point or None))
            return total if 1e-100 < abs(total := value.real + 0.7 * value.imag) < math.inf else 0.0
        elif isinstance(formula, And) or formula.is_Relational:
            return _landmark(formula.as_set())
        else:
            parts = formula.args[:2] if isinstance(formula, Interval) else formula.args
    except (TypeError, ValueError, AttributeError, NotImplementedError, OverflowError):
        return 0.0
    values = [_landmark(part) for part in parts]
    return values[0] if len(values) == 1 else math.fsum(abs(value) ** (0.7 if value > 0 else 0.6) for value in values)


def _point(symbol: Any) -> float:
    return random.Random(str(symbol).lower()).uniform(1.1, 1.9)


def _limit_memory() -> None:
    """Cap this process's memory, unless it inherited a lower cap."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or soft > _MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, hard))


def _serve(seconds: float) -> None:
    """Answer each line of JSON: [answer, gold] with whether they are equal, and [answer] with its landmarks.

    The reply is null for what math-verify cannot read or compare. After `seconds` the process exits instead:
    faulthandler's watchdog is a C thread, so it works even while one long C call holds the interpreter.
    """
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(_START_SECONDS, exit=True, file=nowhere)
    logging.disable()
    try:
        from math_verify import grader

        grader.sympy_numeric_eq = partial(_numbers_equal, grader.sympy_numeric_eq)
        _limit_memory()
        _parsed(r"\frac{x}{2}")  # the first one builds the grammar
    except Exception as error:
        print(repr(error), flush=True)
        return
    faulthandler.cancel_dump_traceback_later()
    print("ready", flush=True)
    for line in sys.stdin:
        formulas = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        try:
            reply = json.dumps(_equal(*formulas) if len(formulas) == 2 else _landmarks(*formulas))
        except MemoryError:
            return
        except Exception:  # sympy raises every kind
            reply = "null"
        faulthandler.cancel_dump_traceback_later()
        print(reply, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
