"""One exchange of JSON with a model's server. The key is read here and goes nowhere but into the request's header."""

import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any

from prmtrain.errors import InputError, first_line

_SHORT_KEY = 8
_LONGEST_TIMEOUT = 1e6  # sockets overflow on much more
_LARGEST_REPLY = 2**28


class NoReply(Exception):
    """The server was not reached, or sent no whole JSON."""


class TooSlow(NoReply):
    pass


class Refusal(Exception):
    def __init__(self, status: int, said: str, retry_after: str) -> None:
        super().__init__(status, said, retry_after)
        self.status, self.said, self.retry_after = status, said, retry_after


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """A redirect would turn a POST into a GET, or take the key to another host."""


class Endpoint:
    """The key is in the first of the environment's `key_names` that is set."""

    def __init__(self, key_names: Sequence[str], seconds: float) -> None:
        self._seconds = min(seconds, _LONGEST_TIMEOUT)
        self._opener = urllib.request.build_opener(_NoRedirects)
        self.key_name = next((name for name in key_names if os.environ.get(name, "").strip()), key_names[-1])
        self._key = os.environ.get(self.key_name, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # http.client would quote it in its complaint
            raise InputError(f"{self.key_name} holds a character that no key has.")

    def exchange(self, url: str, body: Any) -> Any:
        """POST `body`, or GET without one."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        deadline = time.monotonic() + self._seconds
        try:
            request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
            try:
                response = self._opener.open(request, timeout=self._seconds)
            except urllib.error.HTTPError as error:
                with error:
                    said = self.quote(error.read(2**16).decode(errors="replace"))
                raise Refusal(error.code, said, error.headers.get("Retry-After", "")) from None
            with response:
                content = _content(response, deadline)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise TooSlow(f"it took more than {self._seconds:g} seconds") from None
            raise NoReply(self.quote(first_line(cause) if isinstance(cause, Exception) else cause)) from None
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            said = self.quote(content.decode(errors="replace"))
            raise NoReply(f"the reply is cut off or not JSON: {said}" if said else "the reply is empty") from None

    def quote(self, said: object) -> str:
        """A server's words for a message. Some repeat the key that they refuse."""
        text = str(said)
        for spelling in filter(None, (json.dumps(self._key)[1:-1], self._key.replace("/", "\\/"), self._key)):
            # A stand-in such as "x" must not break the words by which a refusal is understood.
            short = len(self._key) < _SHORT_KEY
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)" if short else re.escape(spelling), "[key]", text)
        return " ".join(text.split())[:300]

    def advice(self, refusal: Refusal) -> str:
        return f" Set {self.key_name} to the server's key." if refusal.status in (401, 403) else ""


def _content(response: Any, deadline: float) -> bytearray:
    """A socket's own time-out starts anew with every byte, so a trickle would never end."""
    content = bytearray()
    while chunk := response.read1(2**16):
        content += chunk
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(content) > _LARGEST_REPLY:
            raise NoReply("the reply does not end")
    return content
