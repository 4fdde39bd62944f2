"""A policy behind an OpenAI-compatible server. Each completion is a request with its own seed, as not all take `n`."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import islice
from typing import Any

from prmtrain.encoding.templates import chat_text
from prmtrain.errors import InputError, brief
from prmtrain.policy.client import BadReply, BadRequest, Client
from prmtrain.policy.contract import Completion, PolicyError, Prompt
from prmtrain.policy.settings import PLACE, PolicySettings

# By default vLLM and llama.cpp may cut off unlikely tokens, and `transformers serve` ignores the temperature unless the
# model's own files ask for sampling. These fields are not standard, so each is dropped if a server refuses it.
_PLAIN_SAMPLING = {"top_k": -1, "min_p": 0, "generation_config": '{"do_sample": true, "top_k": 0}'}
_NO_PENALTY = {"repetition_penalty": 1.0}  # vLLM takes one from the model's own files, at any temperature
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
PROBE = "Say 1."
_MOST_TOKENS_OF_1 = 2  # some tokenizers put a space before it
_MOST_STOPS = 4  # in OpenAI's protocol; we cut the text at any others ourselves
_FINISHED = ("stop", "length", "eos", "eos_token", "stop_sequence")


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
        self._refused: set[str] = set()  # fields that the server does not know
        self._continues: bool | None = None
        self._trims: bool | None = None
        self._counts: bool | None = None  # whether the last reply with any text had a count of its tokens
        self._markup: str | None = None
        self._lock = threading.Lock()

    def sample(self, prompts: Sequence[Prompt]) -> list[list[Completion]]:
        if self._continues is None and self._settings.chat is not False and any(each.prefix for each in prompts):
            self._continues = self._seems_to_continue()
        if self._trims is None and self._continues and any(map(_follows_a_break, prompts)):
            self._trims = self._seems_to_trim()
        given_up = threading.Event()
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            futures = [pool.submit(self._complete, each, seed, given_up) for each in prompts for seed in each.seeds()]
            try:
                for future in as_completed(futures):
                    future.result()
            finally:
                given_up.set()
                pool.shutdown(cancel_futures=True)
        completions = (future.result() for future in futures)
        return [list(islice(completions, prompt.n)) for prompt in prompts]

    def _complete(self, prompt: Prompt, seed: int, given_up: threading.Event) -> Completion:
        completion = self._request(prompt, seed, given_up)
        # A caller that goes on step by step learns of the end from an empty step, so there the doubt must be settled.
        if completion.finish == "stop" and not completion.text:
            first = self._request(replace(prompt, stop=()), seed, given_up, max_tokens=1)
            return completion if first.text else replace(completion, finish="end")
        return completion

    def _request(self, prompt: Prompt, seed: int, given_up: threading.Event, **changes: Any) -> Completion:
        while True:
            body = self._spelt(self._sampling(prompt, seed) | self._text(prompt) | changes)
            path = "chat/completions" if "messages" in body else "completions"
            try:
                return self._client.ask(path, body, lambda reply: self._completion(reply, prompt), given_up)
            except BadRequest as error:
                if not self._learn(error, body):
                    advice = " If the model has no chat template, use --no-chat." if "messages" in body else ""
                    raise PolicyError(f"{error}{advice}") from None

    def _learn(self, error: BadRequest, body: dict[str, Any]) -> bool:
        """Note the fields that the refusal names, and say whether there are any that we can do without."""
        refused = {name for name in (*_PLAIN_SAMPLING, *_NO_PENALTY, *_CONTINUE) if name in body and name in str(error)}
        if "messages" in body and "max_tokens" in body and "max_completion_tokens" in str(error):
            refused.add("max_tokens")
        self._refused |= refused
        return bool(refused)

    def _spelt(self, body: dict[str, Any]) -> dict[str, Any]:
        """OpenAI has renamed `max_tokens` for chats, but some other servers ignore the new name."""
        renamed = {"max_tokens": "max_completion_tokens"} if "max_tokens" in self._refused else {}
        return {renamed.get(name, name): value for name, value in body.items()} if "messages" in body else body

    def _sampling(self, prompt: Prompt, seed: int) -> dict[str, Any]:
        body = {name: getattr(self._settings, name) for name in ("model", "temperature", "top_p", "max_tokens")}
        extras = _NO_PENALTY | (_PLAIN_SAMPLING if self._settings.temperature else {})
        body |= {name: value for name, value in extras.items() if name not in self._refused}
        return body | {"seed": seed, "stream": False} | ({"stop": prompt.stop[:_MOST_STOPS]} if prompt.stop else {})

    def _text(self, prompt: Prompt) -> dict[str, Any]:
        if self._settings.chat is False:
            return {"prompt": self._settings.plain_text(prompt.problem) + prompt.prefix}
        question = self._settings.question(prompt.problem)
        turns = [{"role": "user", "content": question}]
        if not prompt.prefix:
            return {"messages": turns}
        if self._continues and self._refused.isdisjoint(_CONTINUE) and not (self._trims and _follows_a_break(prompt)):
            return {"messages": [*turns, {"role": "assistant", "content": prompt.prefix}], **_CONTINUE}
        # Such a server would close the turn and answer afresh, so that every step got the same label.
        with self._lock:
            self._markup = self._markup or _chat_markup(str(self._settings.model), self._client.address)
        return {"prompt": self._markup.replace(PLACE, question) + prompt.prefix}

    def _seems_to_continue(self) -> bool:
        """A server may ignore `continue_final_message`. The tokens that it counts in a prompt then give it away.

        Its prompt is the same with and without the field, and has markup after the reply. Without counts we trust it.
        """
        asked = [{"role": "user", "content": PROBE}]
        begun = [*asked, {"role": "assistant", "content": "1"}]
        continued, alone = self._prompt_tokens(begun, **_CONTINUE), self._prompt_tokens(asked)
        if continued is None or alone is None or continued - alone <= _MOST_TOKENS_OF_1:
            return True
        return continued != self._prompt_tokens(begun)

    def _seems_to_trim(self) -> bool:
        """Llama 3's template drops the white space that ends a turn. The model writes it again, and stops at once."""
        turns = (
            [{"role": "user", "content": PROBE}, {"role": "assistant", "content": text}] for text in ("1", "1\n\n")
        )
        bare, broken = (self._prompt_tokens(each, **_CONTINUE) for each in turns)
        return bare is not None and bare == broken

    def _prompt_tokens(self, messages: list[dict[str, str]], **fields: Any) -> int | None:
        def read(reply: Any) -> int | None:
            try:  # llama.cpp always continues, and may add an empty thinking block that would pass for such markup
                return None if "timings" in reply else int(reply["usage"]["prompt_tokens"]) or None
            except (KeyError, TypeError, ValueError):
                return None

        body = self._spelt({"model": self._settings.model, "messages": messages, "max_tokens": 1, **fields})
        try:
            return self._client.ask("chat/completions", body, read)
        except BadRequest as error:
            renamed = self._learn(error, body) and self._refused.isdisjoint(_CONTINUE)
            return self._prompt_tokens(messages, **fields) if renamed else None

    def _completion(self, reply: Any, prompt: Prompt) -> Completion:
        try:
            choice = reply["choices"][0]
            text = choice["message"].get("content") if "message" in choice else choice["text"]
            # Half of a surrogate pair, from a character that was split between tokens, could not be saved as text.
            text = ("" if text is None else text).encode(errors="replace").decode()
            tokens = int((reply.get("usage") or {}).get("completion_tokens") or 0)
        except (AttributeError, KeyError, IndexError, TypeError, ValueError):
            raise BadReply(f"the reply holds no completion: {self._client.quote(reply)}") from None
        if (reason := choice.get("finish_reason")) not in _FINISHED:
            raise BadReply(f"the completion was cut off (finish_reason: {self._client.quote(reason)})")
        # A model that ends at once still spends a token on that. Where none are counted, a reply that is under way may
        # have ended, and one with a stop string is asked for again without it.
        if text:
            self._counts = tokens > 0
        elif not (tokens or (prompt.prefix and self._counts is False) or (prompt.stop and not self._counts)):
            raise BadReply("the completion is empty")
        if "message" in choice and "timings" in reply:  # llama.cpp repeats the start of the turn
            text = text.removeprefix(prompt.prefix if text.startswith(prompt.prefix) else prompt.prefix.strip())
        if (kept := prompt.before_stop(text)) is not None:
            return Completion(kept, "stop", tokens)
        if reason == "length":
            return Completion(text, "length", tokens)
        stopped = isinstance(choice["stop_reason"], str) if "stop_reason" in choice else bool(prompt.stop)
        return Completion(text, "stop" if stopped else "end", tokens)


def _follows_a_break(prompt: Prompt) -> bool:
    return prompt.prefix.endswith(tuple(stop for stop in prompt.stop if stop.isspace()))


def _chat_markup(model: str, address: str) -> str:
    """All that comes before the reply, from the model's own tokenizer, less the first token if the server adds it."""
    from prmtrain.model.load import open_model

    try:
        tokenizer = open_model(model).tokenizer
        markup = chat_text(tokenizer, [("user", PLACE)], prompt=True)
    except ValueError:
        raise PolicyError(
            f"{address} cannot continue a reply in a chat, and no chat template of {model} is to be had here. "
            "Use --no-chat, with the model's chat markup in --prompt if it has any."
        ) from None
    adds_start = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return markup.removeprefix(str(tokenizer.bos_token)) if adds_start else markup
