"""Conversations in which the user gives a step and the assistant its label. The first turn also holds the problem."""

from collections.abc import Mapping

from prmtrain.data.formats.base import STEP_LISTS, Format, get
from prmtrain.data.formats.first_step import separate_problem, unnumbered
from prmtrain.data.labels import word_label
from prmtrain.data.messages import turns
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import Label, Trace

_PROBLEM, _TASK, _SOLUTION = "** Problem **\n", "\n\n** Task **\n", "\n\n** Sotluion **\n"  # FoVer's spelling


class RLHFlowFormat(Format):
    """The first turn is FoVer's if it has FoVer's headings, whatever the field is called."""

    name = "rlhflow"
    precedence = 16
    fields = ("conversations",)
    optional = ("messages_for_prediction",)  # the same text again
    unless = STEP_LISTS

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        return list in own.values()

    def read(self, row: Row) -> list[Trace]:
        texts, labels = self._exchanges(row)
        if opening := fover_opening(texts[0]):
            problem, steps = opening[0], [opening[2], *texts[1:]]
        else:
            problem, first, _ = separate_problem(texts[:1], labels[:1], self.ledger, guess=True)
            steps = [*first, *map(unnumbered, texts[1:])]
        return [self.trace(row, problem, steps, labels)]

    def _exchanges(self, row: Row) -> tuple[list[str], list[Label]]:
        """A last step that has no reply is unlabelled."""
        key = self.fields[0]
        found = turns(get(row.fields, key, list), key, self.ledger)
        if not found or any(role != ("user", "assistant")[place % 2] for place, (role, _) in enumerate(found)):
            raise InputError(
                f"in {key!r} the user and the assistant must take turns, not {brief([r for r, _ in found])}"
            )
        labels = [word_label(reply) for _, reply in found[1::2]]
        if not labels:
            raise InputError(f"{key!r} has no reply, and so no label")
        if None in labels:
            step = labels.index(None)
            raise InputError(
                f"the reply to step {step} is {brief(found[2 * step + 1][1])}, not a label such as '+' or 'incorrect'"
            )
        return [text for _, text in found[::2]], labels + [None] * (len(found) % 2)


class FoVerConversationFormat(RLHFlowFormat):
    name = "fover_conversation"
    precedence = 17
    fields = ("messages",)


def fover_opening(text: str) -> tuple[str, str, str] | None:
    """The problem, the instruction and the first step, if the text has FoVer's headings."""
    head, found, step = text.partition(_SOLUTION if _SOLUTION in text else _SOLUTION.replace("Sotluion", "Solution"))
    problem, task, instruction = head.removeprefix(_PROBLEM).rpartition(_TASK)
    return (problem, instruction, step) if found and task else None


def fover_instruction(row: Row | None) -> str | None:
    """The task's text in the first turn of a row's conversation, if it has one."""
    try:
        turn = next(turn for turn in row.fields["messages"] if turn["role"] == "user")  # type: ignore[union-attr]
        return found[1] if (found := fover_opening(turn["content"])) else None
    except (AttributeError, KeyError, TypeError, StopIteration):
        return None
