"""Tasks and actions as sentences. A name with no template of its own gets a plain one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import field_validator

from prmtrain.config.load import read_yaml
from prmtrain.config.section import Section, validate
from prmtrain.errors import InputError, brief, suggest
from prmtrain.labelling.planning.task import Action, Atom, Condition, Effect, Schema, Task, Typed, conjuncts

NO_ACTION = "No action is needed."
_PLACE = re.compile(r"\{([^{}]*)\}")


class Templates(Section):
    """A sentence for each action and predicate.

    A template names an argument by its place from 0, or by its parameter without the `?`.
    """

    format_version: Literal[1] = 1
    actions: dict[str, str] = {}  # noqa: RUF012 - pydantic copies a default
    predicates: dict[str, str] = {}  # noqa: RUF012

    @field_validator("actions", "predicates")
    @classmethod
    def _ignore_case(cls, templates: dict[str, str]) -> dict[str, str]:
        return {name.lower(): template for name, template in templates.items()}

    def fault(self, task: Task) -> str | None:
        """Return why these do not fit the task, or None if they do.

        A template must use every argument, or two different actions would read alike.
        """
        signatures = {"action": _action_parameters(task), "predicate": task.predicates}
        for kind, templates in (("action", self.actions), ("predicate", self.predicates)):
            for name, template in templates.items():
                if (parameters := signatures[kind].get(name)) is None:
                    advice = suggest(name, signatures[kind]).removesuffix("?").replace(" Did you mean", "; it has")
                    return f"there is a template for the {kind} {name!r}, which the domain lacks{advice}"
                places = _places(parameters)
                if {places.get(word.lower()) for word in _PLACE.findall(template)} != set(range(len(parameters))):
                    wanted = " ".join(f"{{{parameter}}}" for parameter in parameters) or "none"
                    return f"the template {brief(template)} must use the parameters of {name} and no others: {wanted}"
        return None


def read_templates(path: Path) -> Templates:
    return validate(Templates, read_yaml(path), str(path))


@dataclass(frozen=True)
class Writer:
    """Writes a task and its actions as English."""

    task: Task
    templates: Templates

    def __post_init__(self) -> None:
        if fault := self.templates.fault(self.task):
            raise InputError(fault)

    def step(self, action: Action) -> str:
        """Return an action as a sentence."""
        name, *arguments = action
        parameters = _action_parameters(self.task).get(name, ())
        if name in self.templates.actions and len(arguments) == len(parameters):
            return _fill(self.templates.actions[name], parameters, arguments)
        # An unknown `pick_up` is rated 0, so it must not read like the domain's `pick-up`.
        words = re.sub("[-_]", " ", name) if name in self.task.schemas else name
        return f"{words.capitalize()} {', '.join(arguments)}".rstrip() + "."

    def problem(self, *, rules: bool) -> str:
        """Return the task as the text of a problem: with `rules`, what each action needs and does comes first."""
        kinds = defaultdict(list)
        for name, kind in self.task.objects.items():
            kinds[kind].append(name)
        objects = "; ".join(", ".join(names) + f" ({kind})" * (kind != "object") for kind, names in kinds.items())
        facts = [*map(self._fact, sorted(self.task.initial))]
        facts += [f"{self._fact(atom)} = {n}" for atom, n in self.task.numbers.items() if atom != ("total-cost",)]
        costs = any(schema.cost != 1 for schema in self.task.schemas.values())
        lines = [self._rule(name, schema, costs) for name, schema in self.task.schemas.items()]
        return "\n".join(
            [
                *(["Actions:", *lines] if rules else []),
                f"Objects: {objects or 'none'}.",
                f"At the start: {_listed(facts)}.",
                f"Goal: {_listed(map(self._clause, conjuncts(self.task.goal)))}.",
                f"Find the {'cheapest' if costs else 'shortest'} plan.",
            ]
        )

    def _rule(self, name: str, schema: Schema, costs: bool) -> str:
        typed = any(kind != "object" for _, kind in schema.parameters)
        parts = [
            self.step((name, *(variable for variable, _ in schema.parameters))),
            *([f"For {_variables(schema.parameters)}."] if typed else []),
            f"Needs: {_listed(map(self._clause, conjuncts(schema.precondition)))}.",
            f"Makes true: {_listed(self._change(effect) for effect in schema.effects if effect.adds)}.",
            f"Makes false: {_listed(self._change(effect) for effect in schema.effects if not effect.adds)}.",
            *([f"Costs {schema.cost if isinstance(schema.cost, int) else self._fact(schema.cost)}."] if costs else []),
        ]
        return f"- {' '.join(parts)}"

    def _change(self, effect: Effect) -> str:
        scope = f" for every {_variables(effect.variables)}" if effect.variables else ""
        condition = f" if {self._clause(effect.condition)}" if conjuncts(effect.condition) else ""
        return self._fact(effect.atom) + scope + condition

    def _fact(self, atom: Atom) -> str:
        name, *arguments = atom
        if name in self.templates.predicates:
            return _fill(self.templates.predicates[name], self.task.predicates[name], arguments)
        return f"{name}({', '.join(arguments)})" if arguments else name

    def _clause(self, condition: Condition) -> str:
        parts = [self._clause(part) for part in condition.parts]
        match condition.kind:
            case "atom":
                return self._fact(condition.atom)
            case "=":
                return " is ".join(condition.atom)
            case "not":
                return f"it is false that {parts[0]}"
            case "forall" | "exists":
                amount = "every" if condition.kind == "forall" else "some"
                return f"(for {amount} {_variables(condition.variables)}: {parts[0]})"
        return f"({f' {condition.kind} '.join(parts)})" if parts else str(condition.kind == "and").lower()


def _action_parameters(task: Task) -> Mapping[str, Sequence[str]]:
    return {name: [variable[1:] for variable, _ in schema.parameters] for name, schema in task.schemas.items()}


def _places(parameters: Sequence[str]) -> dict[str, int]:
    return {word: at for at, parameter in enumerate(parameters) for word in (str(at), parameter)}


def _fill(template: str, parameters: Sequence[str], arguments: Sequence[str]) -> str:
    places = _places(parameters)
    return _PLACE.sub(lambda found: arguments[places[found[1].lower()]], template)


def _variables(variables: Typed) -> str:
    return ", ".join(f"{kind} {variable}" for variable, kind in variables)


def _listed(clauses: Iterable[str]) -> str:
    return "; ".join(clauses) or "nothing"
