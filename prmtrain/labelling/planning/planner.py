"""Optimal plans from any reachable state, by Fast Downward's A* with LM-cut, and the ratings that follow from them.

Fast Downward is under the GPL, and is only ever run as a program. Its translator, which takes a tenth of a second, runs
once for a task. Each search then gets the translation with another initial state, and starts in a few milliseconds.
"""

import math
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import distribution
from pathlib import Path

from prmtrain.errors import InputError
from prmtrain.labelling.planning.task import Action, Atom, State, Task, read_action

# PDDL2PRM's five ratings. None depends on which of several optimal plans the planner happens to return.
RATINGS = {"not executable": 0.0, "dead end": 0.25, "backtracking": 0.5, "suboptimal": 0.75, "optimal": 1.0}

# Fast Downward's exit codes.
_UNSOLVABLE = (11, 12)  # 12 is a search that ran out of states, which for A* is a proof too
_BAD_INPUT = (1, 31)  # of the translator
_UNSUPPORTED = 34


@dataclass(frozen=True)
class _Variable:
    """One of the translation's variables. Its value is the atom that holds, or else `otherwise`."""

    atoms: dict[Atom, int]
    otherwise: int

    def value(self, state: State) -> int:
        return next((value for atom, value in self.atoms.items() if atom in state), self.otherwise)


@dataclass(frozen=True)
class _Translation:
    """A task as Fast Downward's translator writes it, cut open at the initial state."""

    head: str  # the text before the initial state
    tail: str  # and after it
    variables: list[_Variable]
    actions: list[Action]


class Planner:
    """Finds optimal plans for one task. It remembers each, and with it the plans from all the states along it."""

    def __init__(self, task: Task, domain: str, problem: str, scratch: Path) -> None:
        self.task = task
        self._texts = {"domain.pddl": domain, "problem.pddl": problem}
        self._scratch = scratch
        self._heuristic = "lmcut"
        self._known: dict[State, tuple[float, tuple[Action, ...]]] = {}

    def distance(self, state: State) -> float:
        """Return the cost of an optimal plan, which is infinite at a dead end."""
        return self._solve(state)[0]

    def plan(self, state: State) -> tuple[Action, ...]:
        return self._solve(state)[1]

    @property
    def actions(self) -> list[Action]:
        """Every action that may change some reachable state."""
        return self._translation.actions

    def executable(self, state: State) -> list[Action]:
        return [action for action in self.actions if self.task.obstacle(state, action) is None]

    def _solve(self, state: State) -> tuple[float, tuple[Action, ...]]:
        if state not in self._known:
            plan = () if self.task.solved(state) else self._search(state)
            if plan is None:
                self._known[state] = math.inf, ()
            else:
                states = self.task.run(plan, state)
                if len(states) <= len(plan) or not self.task.solved(states[-1]):
                    raise RuntimeError("the planner and the parser read this task differently")
                for at, reached in enumerate(states):
                    self._known.setdefault(reached, (sum(map(self.task.cost, plan[at:])), plan[at:]))
        return self._known[state]

    def _search(self, state: State) -> tuple[Action, ...] | None:
        """Run Fast Downward from this state, and return its plan, or None if there is none."""
        translation, plan_file = self._translation, self._scratch / "plan"
        values = "".join(f"{variable.value(state)}\n" for variable in translation.variables)
        command = [str(_program()), "--search", f"astar({self._heuristic}())", "--internal-plan-file", str(plan_file)]
        done = self._call(command, f"{translation.head}begin_state\n{values}end_state{translation.tail}")
        if done.returncode == _UNSUPPORTED and self._heuristic == "lmcut":  # conditional effects, or quantifiers
            self._heuristic = "hmax"
            return self._search(state)
        if done.returncode in _UNSOLVABLE:
            return None
        if done.returncode:
            raise RuntimeError(f"Fast Downward's search ended with code {done.returncode}: {_gist(done)}")
        return tuple(filter(None, map(read_action, plan_file.read_text().splitlines())))

    @cached_property
    def _translation(self) -> _Translation:
        for name, text in self._texts.items():
            (self._scratch / name).write_text(text)
        done = self._call(
            [sys.executable, "-m", "fast_downward.translate", *self._texts, "--keep-unimportant-variables"]
        )
        if done.returncode in _BAD_INPUT:
            raise InputError(f"Fast Downward refuses the task ({_gist(done)})")
        if done.returncode:
            raise RuntimeError(f"Fast Downward's translator ended with code {done.returncode}: {_gist(done)}")
        head, rest = (self._scratch / "output.sas").read_text().split("begin_state\n", 1)
        initial, tail = rest.split("end_state", 1)
        blocks = re.findall(r"^begin_variable\n(.*?)\nend_variable$", head, re.DOTALL | re.MULTILINE)
        variables = [_variable(block, int(value)) for block, value in zip(blocks, initial.split(), strict=True)]
        names = re.findall(r"^begin_operator\n(.*)", tail, re.MULTILINE)
        return _Translation(head, tail, variables, sorted({tuple(name.split()) for name in names}))

    def _call(self, command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, input=text, cwd=self._scratch, capture_output=True, text=True, check=False)


def rate(planner: Planner, visited: Sequence[State], action: Action) -> str:
    """Return the name of an action's rating in the last of the `visited` states."""
    task, state = planner.task, visited[-1]
    if task.obstacle(state, action):
        return "not executable"
    after = task.apply(state, action)
    if math.isinf(planner.distance(state)) or math.isinf(planner.distance(after)):
        return "dead end"
    if task.cost(action) + planner.distance(after) == planner.distance(state):
        return "optimal"
    return "suboptimal" if _goes_on_without(planner, after, visited) else "backtracking"


def _goes_on_without(planner: Planner, start: State, visited: Sequence[State]) -> bool:
    """Return whether some optimal plan from `start` avoids every visited state.

    Distance never rises along an optimal plan, so a state nearer the goal than all the visited ones settles it.
    """
    nearest, seen = min(map(planner.distance, visited)), set(visited)
    stack = [iter([start])]
    while stack:
        if (state := next(stack[-1], None)) is None:
            stack.pop()
        elif state not in seen:
            if planner.distance(state) < nearest or planner.task.solved(state):
                return True
            seen.add(state)
            stack.append(_optimal_successors(planner, state, seen))
    return False


def _optimal_successors(planner: Planner, state: State, seen: set[State]) -> Iterator[State]:
    """Yield the next states on optimal plans. The planner's own comes first, since each other one costs a search."""
    task = planner.task
    yield task.apply(state, planner.plan(state)[0])
    for action in planner.executable(state):
        after = task.apply(state, action)
        if after not in seen and task.cost(action) + planner.distance(after) == planner.distance(state):
            yield after


def _variable(block: str, initial: int) -> _Variable:
    _, layer, _, *values = block.split("\n")
    if layer != "-1":  # derived: the search works it out from its default
        return _Variable({}, initial)
    atoms = {tuple(re.findall(r"[^\s(),]+", text)[1:]): at for at, text in enumerate(values) if text.startswith("Atom")}
    return _Variable(atoms, next((at for at in range(len(values)) if at not in atoms.values()), initial))


def _gist(done: subprocess.CompletedProcess[str]) -> str:
    """Return the end of a program's output, for an error message."""
    return " ".join(" ".join((done.stderr.strip() or done.stdout).splitlines()[-3:]).split())[-300:]


@cache
def _program() -> Path:
    program = "up_fast_downward/downward/builds/release/bin/downward"
    return Path(str(distribution("up-fast-downward").locate_file(program)))
