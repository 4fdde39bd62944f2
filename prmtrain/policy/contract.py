"""What a policy is asked and what it answers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

Finish = Literal["end", "stop", "length"]


class PolicyError(OSError):
    """The policy cannot answer, through no fault of the prompt. Going on with other prompts would be useless."""


@dataclass(frozen=True)
class Prompt:
    """Asks for `n` ways to go on from `prefix`, the part of the reply to `problem` that is already written."""

    problem: str
    prefix: str = ""
    n: int = 1
    seed: int = 0
    stop: tuple[str, ...] = ()

    def seeds(self) -> list[int]:
        """One for each completion, in 31 bits, which every server takes. A larger `n` only adds to them."""
        digests = (hashlib.sha256(f"{self.seed}/{place}".encode()).digest() for place in range(self.n))
        return [int.from_bytes(digest[:4]) >> 1 for digest in digests]

    def before_stop(self, text: str) -> str | None:
        """The text up to its first stop string, if it has one."""
        places = [place for stop in self.stop if (place := text.find(stop)) >= 0]
        return text[: min(places)] if places else None


@dataclass(frozen=True)
class Completion:
    """`text` holds neither the prefix nor the stop string. `tokens` is 0 if a server does not count them.

    `finish` says whether the model ended its reply, wrote a stop string, or ran out of tokens. Some servers do not
    tell the first two apart; with stop strings, the end then shows as "stop", and next as an empty "end".
    """

    text: str
    finish: Finish
    tokens: int


class Policy(Protocol):
    def sample(self, prompts: Sequence[Prompt]) -> list[list[Completion]]:
        """The completions of each prompt, in order. A prompt that is too long for the model raises `InputError`."""
