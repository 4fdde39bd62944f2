"""One pass over the new tokens of many paths, which attend to the keys and values that earlier passes stored."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prmtrain.model.architecture import windows_by_layer
from prmtrain.model.attention import attention_arguments
from prmtrain.model.batch import send
from prmtrain.model.forward import MarkerForward
from prmtrain.model.kernels import CPU_TILE, GPU_TILE, MaskedSpans
from prmtrain.model.mask import additive
from prmtrain.packing.slots import Path
from prmtrain.packing.spans import PATH_PER_TILE, Spans

_Piece = tuple[Path, int, int]  # the queries: a path's tokens from one depth up to another


class CachedForward:
    """Holds the keys and values of `capacity` tokens for every layer."""

    def __init__(self, model: PreTrainedModel, forward: MarkerForward, capacity: int) -> None:
        self._model, self._forward, self._capacity = model, forward, capacity
        self._windows = windows_by_layer(model.config)
        self._stores: list[list[Tensor]] = []  # by call rather than by layer, since some layers attend twice

    @torch.inference_mode()
    def __call__(self, paths: Sequence[Path]) -> Tensor:
        """The [M, outputs] logits at the paths' new markers, in order. Each path must have new tokens."""
        device = self._model.device
        new = [np.arange(path.start, len(path.slots)) for path in paths]
        ids = np.concatenate([path.row.input_ids[path.start :] for path in paths], dtype=np.int64)
        slots = send(np.concatenate([path.slots[path.start :] for path in paths], dtype=np.int64), device)
        read = np.concatenate([np.isin(depths, path.row.markers) for path, depths in zip(paths, new, strict=True)])
        tiles = [*_tiles(paths, CPU_TILE if device.type == "cpu" else GPU_TILE)]
        kernels: dict[int | None, MaskedSpans] = {}
        calls = 0

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, _: float) -> Tensor:
            nonlocal calls
            if (window := self._windows[layer]) not in kernels:
                kernels[window] = _kernel(tiles, window, device, value.dtype)
            key, value = self._stored(calls, slots, key.to(value.dtype), value)
            calls += 1
            return kernels[window](query.to(value.dtype), key, value, scale, 0.0)

        arguments = {**attention_arguments(attend, device), "position_ids": send(np.concatenate(new), device)[None]}
        columns = send(np.flatnonzero(read), device)[None]
        return self._forward.at_columns(self._model, send(ids, device)[None], columns, arguments)[0].float()

    def _stored(self, call: int, slots: Tensor, *states: Tensor) -> list[Tensor]:
        """Store [1, heads, T, size] states, and return all that are stored in the same form."""
        if call == len(self._stores):
            self._stores.append([each.new_empty(self._capacity, each.shape[1], each.shape[3]) for each in states])
        pairs = zip(self._stores[call], states, strict=True)
        return [store.index_copy_(0, slots, each[0].transpose(0, 1)).transpose(0, 1)[None] for store, each in pairs]


def _tiles(paths: Sequence[Path], size: int) -> Iterator[list[_Piece]]:
    """Short siblings share a tile, and so one copy of their ancestors. A long path is cut into several."""
    for _, own in groupby(paths, lambda path: path.owner):
        tile: list[_Piece] = []
        filled = 0
        for path in own:
            start = path.start
            while start < len(path.slots):
                end = min(start + max(size, start // PATH_PER_TILE), len(path.slots))
                if tile and filled + end - start > size:
                    yield tile
                    tile, filled = [], 0
                tile.append((path, start, end))
                filled, start = filled + end - start, end
        yield tile


def _kernel(tiles: list[list[_Piece]], window: int | None, device: torch.device, dtype: torch.dtype) -> MaskedSpans:
    keys, masks = [], []
    for tile in tiles:
        paths = [path.slots[:end] for path, _, end in tile]
        keys.append(np.unique(np.concatenate(paths)))
        visible = []
        for slots, (_, start, end) in zip(paths, tile, strict=True):
            depths = np.full(len(keys[-1]), end)  # a key that is not on the path lies beyond all its queries
            depths[np.searchsorted(keys[-1], slots)] = np.arange(end)
            behind = np.arange(start, end)[:, None] - depths
            visible.append((behind >= 0) & (behind < (window or end)))
        masks.append(additive(send(np.concatenate(visible), device), dtype))
    spans = Spans([mask.shape[2] for mask in masks], [*map(len, keys)], np.concatenate(keys, dtype=np.int64))
    return MaskedSpans(spans, send(spans.keys, device), masks)
