"""A chosen and a rejected step after a shared prefix. Each row gives two traces, which only label their last step."""

import re
from dataclasses import replace
from typing import ClassVar

from prmtrain.data.fields import numbered_steps, split_solution, text_of
from prmtrain.data.formats.base import Format
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.types import Trace

_BARE_HEADING = re.compile(r"(?:\A|\n)\s*(Step \d+:)\s*\Z")
_RSTAR_PROMPT = re.compile(r"(?:<\|user\|>:)?(.*?)<\|assistant\|>:(?: Let's think step by step[^.]*\.)?(.*)", re.DOTALL)
_AFTER_RSTAR_STEP = re.compile(r"(?<=<end_of_step>)|(?<=<end_of_output>)")


class StepDPOFormat(Format):
    """Step-DPO. The prefix is a list of steps or one text, which may end with the heading of the step to come."""

    name = "step_dpo"
    precedence = 20
    fields: ClassVar[tuple[str, ...]] = ("prompt", "initial_reason_steps", "chosen", "rejected")
    roles: ClassVar = {"prompt": "problem", "initial_reason_steps": "prefix"}

    def read(self, row: Row) -> list[Trace]:
        problem, prefix, heading = self.context(row)
        texts = [text_of(row.fields[key], key, "assistant", self.ledger).strip() for key in self.fields[-2:]]
        if not all(texts) or texts[0] == texts[1]:
            raise InputError(f"{self.fields[-2]!r} and {self.fields[-1]!r} must hold two different steps")
        pair = []
        for key, text, label in zip(self.fields[-2:], texts, (True, False), strict=True):
            trace = self.trace(row, problem, [*prefix, f"{heading} {text}".strip()], [*[None] * len(prefix), label])
            gold = trace.gold_answer or trace.answer  # one answer for both is the problem's
            pair.append(replace(trace, id=f"{trace.id}/{key}", answer=None, gold_answer=gold, correct=None))
        return pair

    def context(self, row: Row) -> tuple[str, list[str], str]:
        """Return the problem, the shared steps, and the text with which both last steps start."""
        problem, prefix = self.problem(row, "prompt"), row.fields["initial_reason_steps"] or ""
        if not isinstance(prefix, str):
            return problem, self.steps(row, "initial_reason_steps"), ""
        if separator := self.source.step_separator:
            steps = split_solution(prefix, separator, self.ledger)
        else:
            steps = numbered_steps(prefix) if "Step 1:" in prefix else [prefix.strip()] * bool(prefix.strip())
        return (
            (problem, steps[:-1], steps[-1].strip())
            if steps and _BARE_HEADING.search(steps[-1])
            else (problem, steps, "")
        )


class RStarFormat(StepDPOFormat):
    """rStar-Math's pairs. `prompt` holds the problem and the shared steps, each ended by a tag."""

    name = "rstar_pairs"
    precedence = 21
    fields = ("prompt", "pos", "neg")
    roles: ClassVar = {"prompt": "problem"}

    def context(self, row: Row) -> tuple[str, list[str], str]:
        text = self.problem(row, "prompt")
        if (found := _RSTAR_PROMPT.fullmatch(text.strip())) is None:
            self.ledger.count("prompts_read_whole_as_the_problem")
            return text, [], ""
        return found[1].strip(), [step.strip() for step in _AFTER_RSTAR_STEP.split(found[2]) if step.strip()], ""
