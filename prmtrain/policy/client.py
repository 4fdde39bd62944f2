"""JSON over HTTP, with bounded retries. The key is read here and goes nowhere but into the request's header."""

import json
import os
import random
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prmtrain.errors import InputError, first_line
from prmtrain.policy.contract import PolicyError

T = TypeVar("T")

_KEY_NAMES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_SHORT_KEY = 8
_LONGEST_TIMEOUT = 1e6  # sockets overflow on much more
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_LARGEST_REPLY = 2**26
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|max.model.len", re.IGNORECASE)


class BadReply(Exception):
    """Worth another try, after at least `pause` seconds."""

    def __init__(self, reason: str, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.pause = pause


class BadRequest(PolicyError):
    """The server will not take the request as it is. The message may name a field that it does not know."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """A redirect would turn a POST into a GET, or take the key to another host."""


class Client:
    def __init__(self, address: str, seconds: float, retries: int) -> None:
        self.address = address.rstrip("/") + ("" if urlsplit(address).path.strip("/") else "/v1")
        self._seconds, self._retries = min(seconds, _LONGEST_TIMEOUT), retries
        self._opener = urllib.request.build_opener(_NoRedirects)
        name = next((name for name in _KEY_NAMES if os.environ.get(name, "").strip()), None)
        self._key, self._key_name = (os.environ[name].strip(), name) if name else ("", _KEY_NAMES[-1])
        if not (self._key.isascii() and self._key.isprintable()):  # http.client would quote it in its complaint
            raise InputError(f"{name} holds a character that no key has.")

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

    def quote(self, said: object) -> str:
        """A server's words for a message. Some repeat the key that they refuse."""
        text = str(said)
        for spelling in filter(None, (json.dumps(self._key)[1:-1], self._key.replace("/", "\\/"), self._key)):
            # A stand-in such as "x" must not break the words by which a refusal is understood.
            short = len(self._key) < _SHORT_KEY
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)" if short else re.escape(spelling), "[key]", text)
        return " ".join(text.split())[:300]

    def _fetch(self, url: str, body: Any) -> Any:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        deadline = time.monotonic() + self._seconds
        try:
            try:
                response = self._opener.open(request, timeout=self._seconds)
            except urllib.error.HTTPError as error:
                with error:
                    said = self.quote(error.read(2**16).decode(errors="replace"))
                raise _refusal(url, error.code, said, error.headers.get("Retry-After", ""), self._key_name) from None
            with response:
                content = _content(response, deadline)
        except PolicyError:
            raise
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise BadReply(f"it took more than {self._seconds:g} seconds (--request-timeout)") from None
            raise BadReply(self.quote(first_line(cause) if isinstance(cause, Exception) else cause)) from None
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            said = self.quote(content.decode(errors="replace"))
            raise BadReply(f"the reply is cut off or not JSON: {said}" if said else "the reply is empty") from None


def _content(response: Any, deadline: float) -> bytearray:
    """A socket's own time-out starts anew with every byte, so a trickle would never end."""
    content = bytearray()
    while chunk := response.read1(2**16):
        content += chunk
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(content) > _LARGEST_REPLY:
            raise BadReply("the reply does not end")
    return content


def _refusal(url: str, code: int, said: str, retry_after: str, key_name: str) -> Exception:
    if code in (400, 413, 422) and _TOO_LONG.search(said):
        return InputError(f"the prompt and --max-tokens are too long for the policy: {said}")
    if code in (408, 429) or (code >= 500 and code != 501):
        return BadReply(f"status {code} {said}".strip(), float(retry_after) if retry_after.isdecimal() else 0.0)
    advice = f" Set {key_name} to the server's key." if code in (401, 403) else ""
    kind = BadRequest if code in (400, 422) else PolicyError
    return kind(f"{url} answered {code} {said}".strip().removesuffix(".") + f".{advice}")
