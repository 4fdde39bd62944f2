"""PDDL text to a `Task`, by the Unified Planning library's parser."""

import re
import warnings
from typing import Any

from unified_planning.environment import get_environment
from unified_planning.io import PDDLReader
from unified_planning.model import InstantaneousAction, Problem

from prmtrain.errors import InputError
from prmtrain.labelling.planning.task import Atom, Condition, Effect, Schema, Task, Typed

_CONNECTIVES = {"AND": "and", "OR": "or", "NOT": "not", "FORALL": "forall", "EXISTS": "exists"}


def prepare_parser() -> None:
    """Load the parser, which takes a second. Let a type, a predicate, an action and an object share a name."""
    get_environment().error_used_name = False


def parse_task(domain: str, problem: str) -> Task:
    """Return the task, or raise `InputError` if it cannot be read or is not classical planning."""
    prepare_parser()
    try:
        parsed = _read(domain, problem)
    except InputError as error:
        try:
            _read(domain, None)
        except InputError as own:
            raise InputError(f"the domain cannot be read ({own})") from None
        raise InputError(f"the problem cannot be read ({error})") from None
    if type(parsed) is not Problem or parsed.timed_effects or parsed.processes or parsed.events:
        raise _unsupported("hierarchies, uncertainty, processes or timed facts")
    if parsed.trajectory_constraints:
        raise _unsupported("constraints")
    values = {_atom(atom): value for atom, value in parsed.explicit_initial_values.items()}
    members = {kind.name: tuple(thing.name for thing in parsed.objects(kind)) for kind in parsed.user_types}
    return Task(
        schemas={action.name: _schema(action, parsed.quality_metrics) for action in parsed.actions},
        predicates={fluent.name: tuple(parameter.name for parameter in fluent.signature) for fluent in parsed.fluents},
        objects={thing.name: thing.type.name for thing in parsed.all_objects},
        members=_Members(members, object=tuple(thing.name for thing in parsed.all_objects)),
        initial=frozenset(atom for atom, value in values.items() if value.is_true()),
        goal=Condition("and", tuple(map(_condition, parsed.goals))),
        numbers={atom: _number(value) for atom, value in values.items() if not value.is_bool_constant()},
    )


class _Members(dict[str, tuple[str, ...]]):
    """The objects of each type."""

    def __missing__(self, kind: str) -> tuple[str, ...]:
        """Return no objects. The parser does not list a type that has none and that only a quantifier names."""
        return ()


def _read(domain: str, problem: str | None) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return PDDLReader().parse_problem_string(domain, problem)
    except KeyError as error:
        raise InputError(f"it needs the type {error}, which the domain does not declare or use") from None
    except Exception as error:  # bad input raises anything from SyntaxError to IndexError
        cause = re.sub(r"\s*\(at char \d+\),?", "", " ".join(str(error).split()))
        raise InputError(cause[:300].rstrip(".") or type(error).__name__) from None


def _unsupported(what: str) -> InputError:
    return InputError(f"the task has {what}; only classical PDDL, with or without action costs, can be rated")


def _schema(action: Any, metrics: list[Any]) -> Schema:
    if type(action) is not InstantaneousAction:
        raise _unsupported("durative or sensing actions")
    effects, cost = [], _cost(action, metrics)
    for effect in action.effects:
        if effect.value.is_bool_constant():
            condition = _condition(effect.condition)
            effects.append(Effect(_atom(effect.fluent), effect.value.is_true(), condition, _typed(effect.forall)))
        elif effect.fluent.fluent().name != "total-cost":  # with no metric, that is never read
            raise _unsupported("numeric effects")
        elif metrics:  # the parser took the first for the action's cost
            raise _unsupported("an action that changes total-cost twice")
    precondition = Condition("and", tuple(map(_condition, action.preconditions)))
    return Schema(_typed(action.parameters), precondition, tuple(effects), cost)


def _cost(action: Any, metrics: list[Any]) -> int | Atom:
    if not metrics or metrics[0].is_minimize_sequential_plan_length():
        return 1
    if not metrics[0].is_minimize_action_costs():
        raise _unsupported("a metric other than to minimize a total-cost that starts at 0")
    cost = metrics[0].get_action_cost(action)
    return _atom(cost) if cost.is_fluent_exp() else _number(cost)


def _number(node: Any) -> int:
    if not node.is_constant() or node.constant_value() < 0 or node.constant_value() % 1:
        raise _unsupported(f"the quantity {node}, which is not a whole number from 0")
    return int(node.constant_value())


def _condition(node: Any) -> Condition:
    if node.is_bool_constant():
        return Condition("and" if node.is_true() else "or")
    if node.is_fluent_exp() and node.type.is_bool_type():
        return Condition("atom", atom=_atom(node))
    if node.is_equals():
        return Condition("=", atom=tuple(map(_term, node.args)))
    if node.is_implies():
        return Condition("or", (Condition("not", (_condition(node.arg(0)),)), _condition(node.arg(1))))
    if (kind := _CONNECTIVES.get(node.node_type.name)) is None:
        raise _unsupported("numeric conditions")
    variables = _typed(node.variables()) if kind in ("forall", "exists") else ()
    return Condition(kind, tuple(map(_condition, node.args)), variables=variables)


def _atom(node: Any) -> Atom:
    return (node.fluent().name, *map(_term, node.args))


def _term(node: Any) -> str:
    if node.is_object_exp():
        return str(node.object().name)
    if not (node.is_parameter_exp() or node.is_variable_exp()):
        raise _unsupported("numeric conditions")
    return f"?{(node.parameter() if node.is_parameter_exp() else node.variable()).name}"


def _typed(variables: Any) -> Typed:
    return tuple((f"?{variable.name}", variable.type.name) for variable in variables)
