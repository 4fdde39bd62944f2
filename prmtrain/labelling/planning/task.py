"""A classical planning task, and what an action does to a state. Whether a plan is valid needs no planner."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from prmtrain.errors import counted

Atom = tuple[str, ...]  # a predicate and its arguments; in a schema, those that begin with "?" are variables
Action = tuple[str, ...]  # a schema's name and its arguments
State = frozenset[Atom]
Typed = tuple[tuple[str, str], ...]  # variables with their types
Binding = Mapping[str, str]

_ACTION = re.compile(r"(?:\d+(?:\.\d+)?\s*:\s*)?(?:\(([^()]+)\)(?:\s*\[[\d.]+\])?|([^()]+))")


@dataclass(frozen=True)
class Condition:
    """A precondition or a goal, as a tree. `kind` is "atom", "=", "not", "and", "or", "forall" or "exists"."""

    kind: str
    parts: tuple["Condition", ...] = ()
    atom: Atom = ()  # for "=", its two terms
    variables: Typed = ()


@dataclass(frozen=True)
class Effect:
    """Adds or deletes an atom, for every value of its `variables` for which the condition holds."""

    atom: Atom
    adds: bool
    condition: Condition
    variables: Typed


@dataclass(frozen=True)
class Schema:
    """An action of the domain, with variables for its arguments."""

    parameters: Typed
    precondition: Condition
    effects: tuple[Effect, ...]
    cost: int | Atom  # a number, or the function that gives it


@dataclass(frozen=True)
class Task:
    """A domain together with a problem."""

    schemas: Mapping[str, Schema]
    predicates: Mapping[str, tuple[str, ...]]  # the names of each one's parameters
    objects: Mapping[str, str]  # each one's own type
    members: Mapping[str, tuple[str, ...]]  # the objects of each type and of its subtypes
    initial: State
    goal: Condition
    numbers: Mapping[Atom, int]  # the values of the cost functions

    def solved(self, state: State) -> bool:
        return self._holds(self.goal, state, {})

    def malformed(self, action: Action | None) -> str | None:
        """Return why this is no action of the task in any state, or None if it is one."""
        if action is None:
            return "it is not written as an action"
        if action[0] not in self.schemas:
            return f"the domain has no action {action[0]}"
        parameters = self.schemas[action[0]].parameters
        if len(parameters) != len(action) - 1:
            return f"{action[0]} takes {counted(len(parameters), 'argument')}"
        for (_, kind), name in zip(parameters, action[1:], strict=True):
            if name not in self.members[kind]:
                return f"{name} is not of type {kind}" if name in self.objects else f"there is no object {name}"
        return None

    def obstacle(self, state: State, action: Action | None) -> str | None:
        """Return why the action cannot be executed in this state, or None if it can."""
        if (fault := self.malformed(action)) or action is None:
            return fault
        schema, binding = self._bound(action)
        for part in conjuncts(schema.precondition):
            if not self._holds(part, state, binding):
                return f"it needs {_as_pddl(part, binding)}"
        if isinstance(schema.cost, tuple) and _ground(schema.cost, binding) not in self.numbers:
            return f"its cost, {written(_ground(schema.cost, binding))}, has no value"
        return None

    def apply(self, state: State, action: Action) -> State:
        """Return the next state. Conditions are read in the old one, and an atom both deleted and added holds."""
        schema, outer = self._bound(action)
        changes: dict[bool, set[Atom]] = {False: set(), True: set()}
        for effect in schema.effects:
            for binding in self._bindings(effect.variables, outer):
                if self._holds(effect.condition, state, binding):
                    changes[effect.adds].add(_ground(effect.atom, binding))
        return state - changes[False] | changes[True]

    def cost(self, action: Action) -> int:
        schema, binding = self._bound(action)
        return schema.cost if isinstance(schema.cost, int) else self.numbers[_ground(schema.cost, binding)]

    def run(self, actions: Sequence[Action | None], start: State | None = None) -> list[State]:
        """Return the first state and the state after each action, up to the first that cannot be executed."""
        states = [self.initial if start is None else start]
        for action in actions:
            if action is None or self.obstacle(states[-1], action):
                break
            states.append(self.apply(states[-1], action))
        return states

    def valid(self, actions: Sequence[Action | None]) -> bool:
        """Return whether the actions can all be executed, and reach the goal."""
        states = self.run(actions)
        return len(states) > len(actions) and self.solved(states[-1])

    def _bound(self, action: Action) -> tuple[Schema, Binding]:
        schema = self.schemas[action[0]]
        return schema, {variable: name for (variable, _), name in zip(schema.parameters, action[1:], strict=True)}

    def _bindings(self, variables: Typed, outer: Binding) -> Iterator[Binding]:
        for names in product(*(self.members[kind] for _, kind in variables)):
            yield {**outer, **{variable: name for (variable, _), name in zip(variables, names, strict=True)}}

    def _holds(self, condition: Condition, state: State, binding: Binding) -> bool:
        if condition.kind == "atom":
            return _ground(condition.atom, binding) in state
        if condition.kind == "=":
            return len(set(_ground(condition.atom, binding))) == 1
        if condition.kind == "not":
            return not self._holds(condition.parts[0], state, binding)
        bindings = self._bindings(condition.variables, binding) if condition.variables else [binding]
        values = (self._holds(part, state, inner) for inner in bindings for part in condition.parts)
        return all(values) if condition.kind in ("and", "forall") else any(values)


def read_action(text: str) -> Action | None:
    """Read `(stack a b)` in any case, with or without the brackets, a comment, or a planner's `3:` and `[1]`."""
    found = _ACTION.fullmatch(without_comments(text).lower())
    return tuple((found[1] or found[2]).split()) or None if found else None


def without_comments(step: str) -> str:
    """Return a step without its comments. Each ends with its line, and a step may have several lines."""
    return re.sub(r";[^\r\n]*", "", step).strip()


def written(atom: Atom) -> str:
    return f"({' '.join(atom)})"


def conjuncts(condition: Condition) -> list[Condition]:
    """Return the parts of a condition that must all hold, with nested `and`s flattened."""
    if condition.kind != "and":
        return [condition]
    return [inner for part in condition.parts for inner in conjuncts(part)]


def _ground(atom: Atom, binding: Binding) -> Atom:
    return tuple([binding.get(term, term) for term in atom])


def _as_pddl(condition: Condition, binding: Binding) -> str:
    if condition.kind == "atom":
        return written(_ground(condition.atom, binding))
    own = dict(condition.variables)
    variables = [written(tuple(f"{name} - {kind}" for name, kind in own.items()))] if own else []
    binding = {variable: name for variable, name in binding.items() if variable not in own}
    parts = [_as_pddl(part, binding) for part in condition.parts]
    return written((condition.kind, *variables, *_ground(condition.atom, binding), *parts))
