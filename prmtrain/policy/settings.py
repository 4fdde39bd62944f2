"""`PolicySettings`: which policy to load, and how it samples.

Each kind of policy is imported on first use, since one needs torch and the other an HTTP client.
"""

from dataclasses import dataclass, replace
from typing import Self

from prmtrain.errors import InputError, brief
from prmtrain.policy.base import PLACEHOLDER, BaseSettings, Policy
from prmtrain.runtime.digests import weights_digest
from prmtrain.runtime.files import user_path


@dataclass(frozen=True)
class PolicySettings(BaseSettings):
    """A policy that is not yet loaded. It is small and picklable, so it can be recorded and sent to other processes."""

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.prompt:
            raise InputError(f"the prompt must hold {PLACEHOLDER}, but it is {brief(self.prompt)}.")
        if self.server is not None:
            from prmtrain.runtime.http import check_address

            check_address(self.server, "OPENAI_API_KEY")
        elif not self.model:
            raise InputError("a policy needs a model or a server.")

    def pinned(self) -> Self:
        """Return a copy that identifies the model: by the name that its server lists, or by a digest of its weights."""
        if self.server is not None:
            from prmtrain.policy.server import ServerPolicy

            return replace(self, model=self.model or ServerPolicy(self).served_model())
        folder = user_path(str(self.model))
        return replace(self, weights=weights_digest(folder)[:16]) if folder.is_dir() else self

    def load(self) -> Policy:
        if self.server is not None:
            from prmtrain.policy.server import ServerPolicy

            return ServerPolicy(self.pinned())
        from prmtrain.policy.local import LocalPolicy

        return LocalPolicy(self)
