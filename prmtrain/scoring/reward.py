"""A PRM as a reward function for TRL's `GRPOTrainer`."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError, brief
from prmtrain.scoring.scorer import Scorer
from prmtrain.types import Aggregate, ScoredTrace, Trace

logger = logging.getLogger(__name__)

_REASONING = ("reasoning_content", "reasoning", "thinking")  # as a message's field, or as the type of a part
_NO_CONTENT = ("role", "name", "id", "index", "tool_call_id")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio")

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
        self._report(name for name in _MEDIA_COLUMNS if any(each is not None for each in columns.get(name) or ()))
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
        texts, unread = _read_message(questions[-1])
        self._report(unread)
        return "\n\n".join(texts)

    def _completion_texts(self, completion: Text) -> list[str]:
        if isinstance(completion, str):
            return [completion]
        texts = []
        for message in completion:
            role = message.get("role", "assistant")
            own, unread = _read_message(message) if role == "assistant" else ([], [f"{role} messages"])
            self._report(unread)
            texts += own
        return texts

    def _report(self, unread: Iterable[str]) -> None:
        """Warn once of each kind of content that the model is not given."""
        if new := sorted(set(unread) - self._reported):
            self._reported.update(new)
            logger.warning(
                "The reward reads text and reasoning only, not %s. Completions that differ only there get one reward.",
                " or ".join(new),
            )


def _read_message(message: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return a message's texts, with its reasoning first, and the kinds of content in it that are not read."""
    thoughts = {key: message[key] for key in _REASONING if isinstance(message.get(key), str)}
    unread = [key for key, value in message.items() if value and key not in ("content", *thoughts, *_NO_CONTENT)]
    texts = [*dict.fromkeys(thoughts.values()), ""]  # some servers send the reasoning under two names
    content = message.get("content") or []
    for part in [content] if isinstance(content, str | Mapping) else content:
        part = {"text": part} if isinstance(part, str) else part
        if (kind := part.get("type") or "text") in _REASONING:
            inner = next(filter(None, map(part.get, (kind, "text", "content", "summary"))), None)
            own, others = _read_message({"content": inner})  # it may be a list of parts itself
            texts += [*own, ""]
            unread += others
        elif isinstance(part.get("text"), str):
            texts[-1] += part["text"]
        elif kind != "text" or "text" not in part:
            unread.append(f"{part.get('type') or 'untyped'} parts")
    return [text for text in texts if text], unread
