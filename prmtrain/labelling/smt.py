"""Z3 for one item. Queries are SMT-LIB text, which Z3 reads several times faster than its Python API builds terms."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import z3

from prmtrain.labelling.verdicts import VALID, Verdict

_LONGEST_WAIT_MS = 2**31 - 1


class Prover:
    """It has a context of its own, since Z3's models depend on what a context has seen before.

    A query gets half of the time that is left, so that a hard step does not cost the later ones their labels.
    """

    def __init__(self, seconds: float, *, arithmetic: bool = False) -> None:
        self._deadline = time.monotonic() + seconds
        self._context = z3.Context()
        # The full solver first substitutes known values, which makes most word problems linear. It is slower to start.
        self._solver = z3.Solver if arithmetic else z3.SimpleSolver

    def refute(self, query: str, describe: Callable[[Any], Mapping[str, Any]] | None = None) -> Verdict:
        """Valid if the query has no model. Otherwise `describe` turns Z3's model into the counter-model."""
        solver = self._solver(ctx=self._context)
        solver.set("timeout", int(max(1, min(500 * (self._deadline - time.monotonic()), _LONGEST_WAIT_MS))))
        solver.from_string(query)
        answer = solver.check()
        if answer == z3.unsat:
            return VALID
        if answer == z3.sat:
            return Verdict(False, "does_not_follow", counter_model=describe(solver.model()) if describe else None)
        reason = solver.reason_unknown()
        if "timeout" in reason or "cancel" in reason:
            return Verdict(None, "time_out")
        return Verdict(None, "undecided", f"Z3 gave up: {reason}")
