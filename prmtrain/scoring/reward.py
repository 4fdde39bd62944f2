"""A PRM as a reward function for TRL's `GRPOTrainer`."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from prmtrain.data.ledger import Ledger
from prmtrain.data.messages import media_kind, message_parts
from prmtrain.errors import InputError, brief
from prmtrain.scoring.scorer import Scorer
from prmtrain.types import Aggregate, ScoredTrace, Trace

logger = logging.getLogger(__name__)


Text = str | Sequence[dict[str, Any]]  # plain, or the messages of a conversation
Splitter = Literal["blank_line", "line"] | Callable[[str], Sequence[str]]


def _at_blank_lines(text: str) -> list[str]:
    return re.split(r"\n[ \t]*\n", text.replace("\r\n", "\n"))


_SPLITTERS: dict[str, Callable[[str], Sequence[str]]] = {"blank_line": _at_blank_lines, "line": re.compile("\n").split}


class Reward:
    """A function from prompts and completions to rewards. Make one with `PRM.reward_function`.

    It is not an `nn.Module`, since TRL would take that for a sequence classifier.
    """

    def __init__(
        self,
        scorer: Scorer,
        aggregate: Aggregate | None,
        splitter: Splitter,
        unscored: float | None,
        problem_column: str | None,
    ) -> None:
        if not callable(splitter) and splitter not in _SPLITTERS:
            raise InputError(f"splitter is {brief(splitter)}; choose from {', '.join(_SPLITTERS)}, or give a function.")
        scorer.score([], aggregate=aggregate)  # checks the aggregate
        self.__name__ = "prm"  # what TRL logs it as
        self._scorer, self._aggregate = scorer, aggregate
        self._split = splitter if callable(splitter) else _SPLITTERS[splitter]
        self._unscored, self._problem_column = unscored, problem_column
        self._reported: set[str] = set()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
        scored = self.score_steps(prompts, completions, **columns)
        if (log_metric := columns.get("log_metric")) is not None and scored:
            log_metric("prm_unscored", scored.count(None) / len(scored))
        return [self._unscored if each is None else each.score for each in scored]

    def score_steps(
        self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[ScoredTrace | None]:
        """Return each completion's steps and their scores; None if it is empty, or too long for the model."""
        if self._problem_column is not None and self._problem_column not in columns:
            raise InputError(f"the data set has no column {self._problem_column!r}.")
        problems = prompts if self._problem_column is None else columns[self._problem_column]
        if len(problems) != len(completions):
            raise InputError(f"there are {len(problems)} prompts but {len(completions)} completions.")
        media = ((media_kind(name), values) for name, values in columns.items() if isinstance(values, list))
        self._report(kind for kind, values in media if kind and any(each is not None for each in values))
        traces = [self._trace(problem, completion) for problem, completion in zip(problems, completions, strict=True)]
        scored = iter(self._scorer.score(filter(None, traces), aggregate=self._aggregate, ledger=Ledger("skip")))
        return [None if trace is None else next(scored) for trace in traces]

    def _trace(self, prompt: Text, completion: Text) -> Trace | None:
        if not isinstance(prompt, Sequence):
            raise InputError(f"a problem must be text or messages, not {brief(prompt)}.")
        if (problem := self._problem(prompt)) is None:
            raise InputError(f"a prompt has no message from the user: {brief(prompt)}.")
        parts = [self._split(text) for text in self._completion_texts(completion)]
        if any(isinstance(part, str) for part in parts):
            raise InputError("the splitter returned one string; it must return a list of steps.")
        steps = [step.strip() for part in parts for step in part if step.strip()]
        return Trace(problem.strip(), steps) if steps else None

    def _problem(self, prompt: Text) -> str | None:
        """Return the text of the user's last message."""
        if isinstance(prompt, str):
            return prompt
        if not (questions := [message for message in prompt if message.get("role", "user") == "user"]):
            return None
        return "\n\n".join(self._texts(questions[-1]))

    def _texts(self, message: Mapping[str, Any]) -> list[str]:
        parts = message_parts({**message, "content": message.get("content") or ""}, "a message")
        self._report(parts.unread)
        return parts.texts

    def _completion_texts(self, completion: Text) -> list[str]:
        if isinstance(completion, str):
            return [completion]
        roles = [message.get("role", "assistant") for message in completion]
        self._report(f"{role} messages" for role in roles if role != "assistant")
        own = (message for message, role in zip(completion, roles, strict=True) if role == "assistant")
        return [text for message in own for text in self._texts(message)]

    def _report(self, unread: Iterable[str]) -> None:
        """Warn once of each kind of content that the model is not given."""
        if new := sorted(set(unread) - self._reported):
            self._reported.update(new)
            logger.warning(
                "The reward does not read %s. Completions that differ only there get one reward.",
                " or ".join(new),
            )
