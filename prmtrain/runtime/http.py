"""JSON requests to a model's server, with retries. The policy and the vLLM scorer share this client.

The API key is read from the environment for each request, and goes only into its header. So it is in no pickle, and it
is redacted from whatever a server says. Redirects are not followed, since one could take the key to another host.
"""

import json
import os
import random
import re
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2

from prmtrain.errors import InputError, first_line

T = TypeVar("T")

_SHORT_KEY = 8
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_LONGEST_TIMEOUT = 1e6  # sockets overflow on much more
_LARGEST_REPLY = 2**28
_RETRIED_STATUSES = {408, 429, *range(500, 600)} - {501}

_tls_context = cache(ssl.create_default_context)  # reading the certificates takes longer than many a request


class RequestError(ConnectionError):
    """A request failed. If the server refused it, `status` is the HTTP status and `said` the server's reason."""

    status: int | None = None
    said = ""


@dataclass(frozen=True)
class Client:
    """How to make requests. It holds no connection, so threads can share it and it can be pickled."""

    key_names: tuple[str, ...]  # environment variables; the first that is set holds the key
    seconds: float  # for each try, to the end of the reply
    retries: int
    timeout_hint: str = ""  # ends the message about a time-out

    def __post_init__(self) -> None:
        name, key = self._key()
        if not (key.isascii() and key.isprintable()):  # the library's own error would quote it
            raise InputError(f"{name} holds a character that no key has.")

    def request(self, url: str, body: Any, read: Callable[[Any], T], cancelled: threading.Event | None = None) -> T:
        """POST `body` as JSON, or GET if it is None, and return `read` of the parsed reply.

        A broken connection, a time-out, a busy server, and a reply for which `read` raises `ValueError` are retried,
        after pauses that double or follow Retry-After. Setting `cancelled` ends the retries. Any other status, or the
        last failure, raises `RequestError`.
        """
        for tries in range(1, self.retries + 2):
            retry_after = ""
            try:
                response, text = self._send(url, body)
                if response.is_success:
                    return read(json.loads(text))
                if response.status_code not in _RETRIED_STATUSES:
                    raise self._refusal(url, response.status_code, text)
                reason, retry_after = f"status {response.status_code} {text}", response.headers.get("Retry-After", "")
            except httpx2.TimeoutException:
                reason = f"it took more than {self.seconds:g} seconds{self.timeout_hint}"
            except httpx2.RemoteProtocolError as error:
                reason = f"the reply is cut off or not JSON: {error}"
            except (json.JSONDecodeError, RecursionError):
                reason = f"the reply is cut off or not JSON: {text}" if text.strip() else "the reply is empty"
            except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, ImportError) as error:  # the last: a SOCKS proxy
                reason = first_line(error)
            backoff = _FIRST_PAUSE * 2 ** min(tries - 1, 10) * random.uniform(1, 1.5)
            pause = min(max(backoff, float(retry_after) if retry_after.isdecimal() else 0), _LONGEST_PAUSE)
            if tries > self.retries or (cancelled or threading.Event()).wait(pause):
                break
        count = f"{tries} {'tries' if tries > 1 else 'try'}"
        raise RequestError(f"{url} gave no usable reply in {count}: {self._quote(reason).removesuffix('.')}.")

    def _send(self, url: str, body: Any) -> tuple[httpx2.Response, str]:
        """Make one try. The library's time-out starts anew with every byte, so a trickle needs our own deadline."""
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key := self._key()[1]:
            headers["Authorization"] = f"Bearer {key}"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        options: dict[str, Any] = {"proxy": _proxy(url), "trust_env": False, "verify": _tls_context()}
        seconds = min(self.seconds, _LONGEST_TIMEOUT)
        deadline, received = time.monotonic() + seconds, bytearray()
        with httpx2.stream(method, url, content=content, headers=headers, timeout=seconds, **options) as response:
            for chunk in response.iter_raw():
                received += chunk
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the deadline has passed")
                if len(received) > _LARGEST_REPLY:
                    raise ValueError("the reply does not end")
        return response, received.decode("utf-8-sig", errors="replace")

    def _refusal(self, url: str, status: int, text: str) -> RequestError:
        advice = f" Set {self._key()[0]} to the server's key." if status in (401, 403) else ""
        said = self._quote(text)
        error = RequestError(f"{url} answered {status} {said}".strip().removesuffix(".") + f".{advice}")
        error.status, error.said = status, said
        return error

    def _key(self) -> tuple[str, str]:
        """Return the variable's name and the key, which is empty if none is set."""
        keys = [(name, os.environ.get(name, "").strip()) for name in self.key_names]
        return next(((name, key) for name, key in keys if key), keys[-1])

    def _quote(self, text: str) -> str:
        """Shorten a server's words for a message, and redact the key, which some servers repeat when they refuse it."""
        key = self._key()[1]
        for spelling in filter(None, (json.dumps(key)[1:-1], key.replace("/", "\\/"), key)):
            # A placeholder such as "x" is redacted only as a word, so that "maximum context length" stays readable.
            pattern = rf"(?<!\w){re.escape(spelling)}(?!\w)" if len(key) < _SHORT_KEY else re.escape(spelling)
            text = re.sub(pattern, "[key]", text)
        return " ".join(text[:10_000].split())[:300]


def check_address(address: str, key_name: str) -> None:
    """Raise `InputError` unless this is a plain HTTP address. The message leaves it out, as it may hold a secret."""
    with suppress(ValueError):
        parts = urlsplit(address)
        is_http = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        if is_http and address.isascii() and address.isprintable() and set(address).isdisjoint(" @?#"):
            return
    raise InputError(
        f"a server's address must be like http://localhost:8000/v1, with no password or query. Put a key in {key_name}."
    )


def _proxy(url: str) -> str | None:
    """Return the proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY choose for a URL.

    The library's own choice would add ALL_PROXY. That is often a SOCKS proxy, which it refuses even for localhost.
    """
    parts = urlsplit(url)
    proxy = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
