"""Z3 for one item. Queries are SMT-LIB text, which Z3 reads several times faster than its Python API builds terms."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import z3

from prmtrain.labelling.verdicts import VALID, Verdict

Describe = Callable[[Any], Mapping[str, Any]]

_LONGEST_WAIT_MS = 2**31 - 1


class Prover:
    """Answers the queries of one item within `seconds`.

    A query gets half of the time that is left, so that a hard step does not cost the later ones their labels. Each
    prover has a Z3 context of its own, since Z3's models depend on what a context has seen before.
    """

    def __init__(self, seconds: float, *, arithmetic: bool = False) -> None:
        self._deadline = time.monotonic() + seconds
        self._context = z3.Context()
        self._shared = None if arithmetic else z3.SimpleSolver(ctx=self._context)
        self._declared: set[str] = set()

    def refute(self, declarations: Sequence[str], facts: Sequence[str], describe: Describe | None = None) -> Verdict:
        """Return a valid verdict if the facts have no model. If they have one, `describe` makes it a counter-model."""
        assertions = [f"(assert {fact})" for fact in facts]
        if self._shared is None:
            # A new solver first substitutes known values, which makes most word problems linear.
            return self._solve(z3.Solver(ctx=self._context), [*declarations, *assertions], describe)
        new = [line for line in declarations if line not in self._declared]  # they outlast `pop`
        self._declared.update(new)
        self._shared.push()
        verdict = self._solve(self._shared, [*new, *assertions], describe)
        self._shared.pop()
        return verdict

    def _solve(self, solver: Any, lines: list[str], describe: Describe | None) -> Verdict:
        solver.set("timeout", int(max(1, min(500 * (self._deadline - time.monotonic()), _LONGEST_WAIT_MS))))
        solver.from_string("\n".join(lines))
        answer = solver.check()
        if answer == z3.unsat:
            return VALID
        if answer == z3.sat:
            return Verdict(False, "does_not_follow", counter_model=describe(solver.model()) if describe else None)
        reason = solver.reason_unknown()
        if "timeout" in reason or "cancel" in reason:
            return Verdict(None, "time_out")
        return Verdict(None, "undecided", f"Z3 gave up: {reason}")
