"""Asking a policy's server, with bounded retries."""

import random
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prmtrain.errors import InputError
from prmtrain.policy.contract import PolicyError
from prmtrain.runtime.http import Endpoint, NoReply, Refusal, TooSlow

T = TypeVar("T")

_KEY_NAMES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|max.model.len", re.IGNORECASE)


class BadReply(Exception):
    """Worth another try, after at least `pause` seconds."""

    def __init__(self, reason: str, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.pause = pause


class BadRequest(PolicyError):
    """The server will not take the request as it is. The message may name a field that it does not know."""


class Client(Endpoint):
    def __init__(self, address: str, seconds: float, retries: int) -> None:
        super().__init__(_KEY_NAMES, seconds)
        self.address = address.rstrip("/") + ("" if urlsplit(address).path.strip("/") else "/v1")
        self._retries = retries

    def ask(self, path: str, body: Any, read: Callable[[Any], T], given_up: threading.Event | None = None) -> T:
        """POST `body`, or GET without one. `read` may raise `BadReply`. `given_up` cuts the retries short."""
        url, given_up = f"{self.address}/{path}", given_up or threading.Event()
        for tries in range(1, self._retries + 2):
            try:
                return read(self._fetch(url, body))
            except BadReply as error:
                fault = error
            pause = max(fault.pause, _FIRST_PAUSE * 2 ** min(tries - 1, 10) * random.uniform(1, 1.5))
            if tries > self._retries or given_up.wait(min(pause, _LONGEST_PAUSE)):
                break
        raise PolicyError(f"{url} gave no usable reply in {tries} {'tries' if tries > 1 else 'try'}: {fault}.")

    def _fetch(self, url: str, body: Any) -> Any:
        try:
            return self.exchange(url, body)
        except NoReply as error:
            raise BadReply(f"{error}{' (--request-timeout)' if isinstance(error, TooSlow) else ''}") from None
        except Refusal as refusal:
            raise self._meaning(url, refusal) from None

    def _meaning(self, url: str, refusal: Refusal) -> Exception:
        code, said, wait = refusal.status, refusal.said, refusal.retry_after
        if code in (400, 413, 422) and _TOO_LONG.search(said):
            return InputError(f"the prompt and --max-tokens are too long for the policy: {said}")
        if code in (408, 429) or (code >= 500 and code != 501):
            return BadReply(f"status {code} {said}".strip(), float(wait) if wait.isdecimal() else 0.0)
        kind = BadRequest if code in (400, 422) else PolicyError
        return kind(f"{url} answered {code} {said}".strip().removesuffix(".") + f".{self.advice(refusal)}")
