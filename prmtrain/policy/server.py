"""A policy behind an OpenAI-compatible server. Each completion is a request with its own seed, as not all take `n`."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from prmtrain.errors import InputError, brief
from prmtrain.policy.client import BadReply, Client
from prmtrain.policy.contract import Completion, PolicyError, Prompt
from prmtrain.policy.settings import PolicySettings

_PROBE = "Well, the sum"
_NO_CHAT = "Use --no-chat, with the model's chat markup in --prompt if it has any."


def served_model(settings: PolicySettings) -> str:
    client = _client(settings)

    def read(reply: Any) -> list[str]:
        try:
            return [str(model["id"]) for model in reply["data"]]
        except (KeyError, TypeError):
            raise BadReply(f"the reply is no list of models: {client.quote(reply)}") from None

    try:
        names = client.ask("models", None, read)
    except PolicyError as error:
        raise PolicyError(f"{error} If it is running but lists no models, name one with --policy-model.") from None
    if len(names) != 1:
        raise InputError(f"{client.address} lists the models {brief(names)}. Name one with --policy-model.")
    return names[0]


def _client(settings: PolicySettings) -> Client:
    return Client(str(settings.server), settings.request_timeout, settings.retries)


class ServerPolicy:
    def __init__(self, settings: PolicySettings) -> None:
        self._settings = settings.pinned()
        self._client = _client(settings)
        self._chat = settings.chat is not False
        self._path = "chat/completions" if self._chat else "completions"

    def sample(self, prompts: Sequence[Prompt]) -> list[list[Completion]]:
        echoes = self._chat and any(prompt.prefix for prompt in prompts) and self._echoes_prefix
        given_up = threading.Event()
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            futures = [pool.submit(self._complete, p, seed, echoes, given_up) for p in prompts for seed in p.seeds()]
            try:
                for future in as_completed(futures):
                    future.result()
            finally:
                given_up.set()
                pool.shutdown(cancel_futures=True)
        completions = (future.result() for future in futures)
        return [list(islice(completions, prompt.n)) for prompt in prompts]

    def _complete(self, prompt: Prompt, seed: int, echoes: bool, given_up: threading.Event) -> Completion:
        return self._client.ask(
            self._path, self._body(prompt, seed), lambda reply: self._completion(reply, prompt, echoes), given_up
        )

    def _body(self, prompt: Prompt, seed: int) -> dict[str, Any]:
        settings = self._settings
        body = {name: getattr(settings, name) for name in ("model", "temperature", "top_p", "max_tokens")}
        body |= {"seed": seed, "stream": False} | ({"stop": list(prompt.stop)} if prompt.stop else {})
        if not self._chat:
            return body | {"prompt": settings.plain_text(prompt.problem) + prompt.prefix}
        body["messages"] = [{"role": "user", "content": settings.question(prompt.problem)}]
        if prompt.prefix:
            body["messages"].append({"role": "assistant", "content": prompt.prefix})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def _completion(self, reply: Any, prompt: Prompt, echoes: bool) -> Completion:
        text, choice = self._text(reply)
        if echoes:
            text = text.removeprefix(prompt.prefix if text.startswith(prompt.prefix) else prompt.prefix.strip())
        tokens = _usage(reply, "completion_tokens")
        if not text and not tokens:  # a model that ends at once still spends a token on that
            raise BadReply("the completion is empty")
        if (kept := prompt.before_stop(text)) is not None:
            return Completion(kept, "stop", tokens)
        if choice["finish_reason"] == "length":
            return Completion(text, "length", tokens)
        stopped = isinstance(choice["stop_reason"], str) if "stop_reason" in choice else bool(prompt.stop and text)
        return Completion(text, "stop" if stopped else "end", tokens)

    def _text(self, reply: Any) -> tuple[str, dict[str, Any]]:
        try:
            choice = reply["choices"][0]
            text = choice["message"].get("content") if self._chat else choice["text"]
        except (AttributeError, KeyError, IndexError, TypeError):
            raise BadReply(f"the reply holds no completion: {self._client.quote(reply)}") from None
        if (reason := choice.get("finish_reason")) not in ("stop", "length", "eos", "eos_token", "stop_sequence"):
            raise BadReply(f"the completion was cut off (finish_reason: {self._client.quote(reason)})")
        if not isinstance(text, str | None):
            raise BadReply(f"the completion is not text: {self._client.quote(text)}")
        # Half of a surrogate pair, from a character that was split between tokens, could not be saved as text.
        return (text or "").encode(errors="replace").decode(), choice

    @cached_property
    def _echoes_prefix(self) -> bool:
        """Whether replies repeat the prefix. Also makes sure that the server goes on from a prefix at all.

        One that closes the turn and opens another would answer afresh, and every step would get the same label. The
        markup for that takes 3 tokens or more, beyond the prefix's own 4.
        """
        question = Prompt("What is 2 + 2?")
        (_, without), (text, with_prefix) = (self._probe(p) for p in (question, replace(question, prefix=_PROBE)))
        if without and with_prefix and not 0 < with_prefix - without <= 6:
            raise PolicyError(f"{self._client.address} does not continue a reply that is already begun. {_NO_CHAT}")
        return text.startswith(_PROBE)

    def _probe(self, prompt: Prompt) -> tuple[str, int]:
        body = self._body(prompt, 0) | {"max_tokens": 1}
        try:
            return self._client.ask(self._path, body, lambda r: (self._text(r)[0], _usage(r, "prompt_tokens")))
        except PolicyError as error:
            raise PolicyError(f"{error} If it cannot continue a chat: {_NO_CHAT}") from None


def _usage(reply: Any, name: str) -> int:
    usage = reply.get("usage")
    return count if isinstance(usage, dict) and isinstance(count := usage.get(name), int) else 0
