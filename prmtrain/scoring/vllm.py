"""Scoring through a vLLM server. We send token ids and pick out the markers ourselves, so it tokenises nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from prmtrain.errors import InputError
from prmtrain.model.architecture import is_causal
from prmtrain.model.published import SavedPRM
from prmtrain.runtime.http import Endpoint, NoReply, Refusal
from prmtrain.scoring.scorer import MarkerScorer, Probabilities
from prmtrain.types import EncodedTrace, Trace

_TRACES_PER_REQUEST = 32
_SECONDS = 600


class VLLMScorer(MarkerScorer):
    """A client of vLLM's /pooling route. Only the model's configuration and tokenizer are loaded here."""

    def __init__(self, saved: SavedPRM, address: str) -> None:
        super().__init__(saved.source, saved.spec)
        if not address.startswith(("http://", "https://")) or {"@", "?"} & set(address):  # it may hold a secret
            raise InputError(
                "the server's address must be like http://localhost:8000, with no password or query. "
                "Put a key in VLLM_API_KEY."
            )
        if not self.head.adds_weights:
            raise InputError("vLLM serves token classifiers, not label-token heads. Convert it with `prmtrain export`.")
        if self.head.has_own_module:
            raise InputError(f"vLLM cannot build the {self.head.name} head, so score {saved.name} without a server.")
        if not is_causal(saved.source.config):
            raise InputError(f"{saved.name} reads in both directions, so one pass cannot score all its steps.")
        self._url = address.rstrip("/").removesuffix("/v1") + "/pooling"
        self._endpoint = Endpoint(["VLLM_API_KEY"], _SECONDS)

    def read(self, traces: Sequence[Trace], rows: list[EncodedTrace], progress: bool) -> dict[int, Probabilities]:
        found = {}
        for start in tqdm(
            range(0, len(rows), _TRACES_PER_REQUEST), desc="Scoring", unit="request", disable=not progress
        ):
            batch = rows[start : start + _TRACES_PER_REQUEST]
            for row, logits in zip(batch, self._logits(batch), strict=True):
                found[row.trace] = self.head.probabilities(torch.from_numpy(logits[row.markers]))
        return found

    def _logits(self, rows: Sequence[EncodedTrace]) -> list[NDArray[np.float64]]:
        ids = [row.input_ids.tolist() for row in rows]
        reply = self._post(
            {"input": ids, "task": "token_classify", "use_activation": False, "add_special_tokens": False}
        )
        width = len(self.head.output_names())
        try:
            by_index = {item["index"]: np.array(item["data"], dtype=np.float64) for item in reply["data"]}
            tables = [by_index[index] for index in range(len(rows))]
        except (KeyError, TypeError, ValueError):
            said = self._endpoint.quote(reply)
            raise ConnectionError(f"{self._url} did not answer with one table for each trace: {said}") from None
        for table, own in zip(tables, ids, strict=True):
            if table.shape != (len(own), width) and (width, table.shape) != (1, (len(own),)):
                raise ConnectionError(
                    f"{self._url} gave a table of shape {table.shape} for {len(own)} tokens and {width} outputs. "
                    """Serve this model with --runner pooling --pooler-config '{"pooling_type": "ALL"}'."""
                )
        tables = [table.reshape(-1, width) for table in tables]
        values = np.concatenate(tables)
        if width > 1 and (values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=1e-2):
            raise ConnectionError(f"{self._url} gave probabilities, though we asked for logits. Upgrade vLLM.")
        return tables

    def _post(self, body: dict[str, Any]) -> Any:
        try:
            return self._endpoint.exchange(self._url, body)
        except Refusal as refusal:
            advice = self._endpoint.advice(refusal)
            raise ConnectionError(f"{self._url} answered {refusal.status}: {refusal.said}{advice}") from None
        except NoReply as error:
            raise ConnectionError(f"no scores from {self._url}: {error}") from None
