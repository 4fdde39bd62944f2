"""PDDL2PRM's five ratings. None depends on which of several optimal plans the planner happens to return."""

import math
from collections.abc import Iterator, Sequence

from prmtrain.labelling.planning.planner import Planner
from prmtrain.labelling.planning.task import Action, State

RATINGS = {"not executable": 0.0, "dead end": 0.25, "backtracking": 0.5, "suboptimal": 0.75, "optimal": 1.0}


def rate(planner: Planner, visited: Sequence[State], action: Action) -> str:
    """The name of an action's rating in the last of the `visited` states."""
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
    """Whether some optimal plan from `start` avoids every visited state.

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
    """Lazy, and the planner's own choice first, since each of the others costs a search."""
    task = planner.task
    yield task.apply(state, planner.plan(state)[0])
    for action in planner.executable(state):
        after = task.apply(state, action)
        if after not in seen and task.cost(action) + planner.distance(after) == planner.distance(state):
            yield after
