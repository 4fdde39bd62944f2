"""Refusing a recipe that holds a secret, since recipes are saved, sent to trackers and uploaded with the model."""

import os
import re
from collections.abc import Iterator
from typing import Any

from prmtrain.errors import InputError

_VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")
_SHORTEST = 16  # a shorter key is a placeholder, such as "EMPTY"
_SECRET_KEY = re.compile(r"(^|[._])((hub|hf|auth|access)_token|api_key|password)$|(^|\.)token$")
_SECRET_TEXT = {
    "a Hub token": re.compile(r"\bhf_[A-Za-z]{34}\b"),
    "an address with a password": re.compile(r"://[^/\s@:]*:[^/\s@]+@"),
    "an address with a token": re.compile(r"[?&][\w-]{0,20}(token|api_?key|signature|sig)=", re.IGNORECASE),
}
_ADVICE = (
    "Recipes are saved and sent to trackers, so they take no secret. "
    "Set HF_TOKEN or WANDB_API_KEY in the environment, and download any other private file first."
)


def refuse_secrets(values: Any, origin: str) -> None:
    """Raise `InputError` if any value looks like a token or a password. The message names the key, never the value."""
    for key, value in _entries(values, ""):
        if found := "a secret" if value and _SECRET_KEY.search(key) else _secret_in(value):
            raise InputError(f"{origin}: {key} holds {found}. {_ADVICE}")


def _secret_in(value: Any) -> str | None:
    """Return the kind of secret that a value holds, or None."""
    if not isinstance(value, str):
        return None
    for name in _VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _SHORTEST and secret in value:
            return f"the value of {name}"
    return next((what for what, form in _SECRET_TEXT.items() if form.search(value)), None)


def _entries(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield a value and everything nested in it, each with its dotted key."""
    yield key, value
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _entries(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _entries(item, key)
