"""Which policy, and how it samples. Small and picklable, so that it can be recorded and sent to other processes."""

from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import urlsplit

from prmtrain.errors import InputError, brief
from prmtrain.policy.contract import Policy
from prmtrain.runtime.digests import weights_digest
from prmtrain.runtime.files import user_path

PLACE = "{problem}"


@dataclass(frozen=True)
class PolicySettings:
    """`model` is a folder or a Hub id or, with `server`, a name there. Only compared fields decide a sample."""

    model: str | None = None
    server: str | None = field(default=None, compare=False, repr=False)
    prompt: str = PLACE
    chat: bool | None = None  # None: as the model was tuned
    temperature: float = 1.0
    top_p: float = 1.0
    max_tokens: int = 1024
    weights: str | None = None  # of a folder, whose name may stay when its model changes
    concurrency: int = field(default=16, compare=False)  # sequences in a batch, or requests in flight
    request_timeout: float = field(default=300.0, compare=False)
    retries: int = field(default=5, compare=False)

    def __post_init__(self) -> None:
        if PLACE not in self.prompt:
            raise InputError(f"the prompt must hold {PLACE}, but it is {brief(self.prompt)}.")
        if self.server is None:
            if not self.model:
                raise InputError("a policy needs a model or a server.")
            return
        try:
            parts = urlsplit(self.server)
            sound = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        except ValueError:
            sound = False
        # The address is not repeated, since it may hold a secret.
        if not sound or not self.server.isascii() or not self.server.isprintable() or " " in self.server:
            raise InputError("the policy's address must be like http://localhost:8000/v1.")
        if "@" in self.server or parts.query or parts.fragment:
            raise InputError("the policy's address must hold no password or query. Put a key in OPENAI_API_KEY.")

    def pinned(self) -> Self:
        """With what tells this model from another: the name that a server lists, or a digest of a folder's weights."""
        if self.server is not None:
            from prmtrain.policy.server import served_model

            return replace(self, model=self.model or served_model(self))
        folder = user_path(str(self.model))
        return replace(self, weights=weights_digest(folder)[:16]) if folder.is_dir() else self

    def load(self) -> Policy:
        if self.server is not None:
            from prmtrain.policy.server import ServerPolicy

            return ServerPolicy(self)
        from prmtrain.policy.local import LocalPolicy

        return LocalPolicy(self)

    def question(self, problem: str) -> str:
        """The user's turn, or without `chat` all that comes before the solution."""
        return self.prompt.replace(PLACE, problem)

    def plain_text(self, problem: str) -> str:
        """By default as `prmtrain sft` writes it. A prompt of the user's own is taken as it is."""
        return f"{problem}\n\n" if self.prompt == PLACE else self.question(problem)
