"""Scoring through a vLLM server. We send token ids and pick out the markers ourselves, so it tokenises nothing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prmtrain.errors import InputError
from prmtrain.model.architecture import is_causal
from prmtrain.model.published import SavedPRM
from prmtrain.runtime.digests import whole_weights_digest
from prmtrain.runtime.http import Client, check_address
from prmtrain.scoring.scorer import MarkerScorer, Probabilities, Shown, tracked
from prmtrain.types import EncodedTrace, Trace

_TRACES_PER_REQUEST = 32
_KEY_NAME = "VLLM_API_KEY"


class VLLMScorer(MarkerScorer):
    """A client of vLLM's /pooling route. Only the model's configuration and tokenizer are loaded here."""

    def __init__(self, saved: SavedPRM, address: str) -> None:
        super().__init__(saved.source, saved.spec)
        check_address(address, _KEY_NAME)
        if not self.head.adds_weights:
            raise InputError("vLLM serves token classifiers, not label-token heads. Convert it with `prmtrain export`.")
        if self.head.has_own_module:
            raise InputError(f"vLLM cannot build the {self.head.name} head, so score {saved.name} without a server.")
        if not is_causal(saved.source.config):
            raise InputError(f"{saved.name} reads in both directions, so one pass cannot score all its steps.")
        self._url = address.rstrip("/").removesuffix("/v1") + "/pooling"
        self._client = Client((_KEY_NAME,), seconds=600, retries=3)
        self._folder, self._origin = saved.source.folder, saved.source.address

    def identity(self) -> dict[str, Any]:
        """Identify the server, and the weights that it is said to have. It cannot be asked for its own."""
        weights = whole_weights_digest(self._folder)[:16] if self._folder else list(self._origin or ())
        return self._reading() | {"server": self._url, "weights": weights}

    def read(self, traces: Sequence[Trace], rows: list[EncodedTrace], progress: Shown) -> dict[int, Probabilities]:
        found = {}
        starts = range(0, len(rows), _TRACES_PER_REQUEST)
        for start in tracked(starts, progress, "request"):
            batch = rows[start : start + _TRACES_PER_REQUEST]
            for row, logits in zip(batch, self._logits(batch), strict=True):
                found[row.trace] = self.head.probabilities(torch.from_numpy(logits[row.markers]))
        return found

    def _logits(self, rows: Sequence[EncodedTrace]) -> list[NDArray[np.float64]]:
        """Return each row's logits at all its tokens: [tokens, the head's outputs]."""
        ids = [row.input_ids.tolist() for row in rows]
        body = {"input": ids, "task": "token_classify", "use_activation": False, "add_special_tokens": False}
        tables = self._client.request(self._url, body, partial(_read_tables, len(rows)))
        width = len(self.head.output_names())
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


def _read_tables(count: int, reply: Any) -> list[NDArray[np.float64]]:
    """Return the tables of a reply in the order of the request."""
    try:
        by_index = {item["index"]: np.array(item["data"], dtype=np.float64) for item in reply["data"]}
        return [by_index[index] for index in range(count)]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the reply does not hold one table for each trace: {reply}") from None
