"""Traces to token ids, marker positions and targets.

A sequence is a chain of segments, each ending in the marker and each tokenised alone. So a prefix of a trace
encodes to a prefix of its tokens, a marker's position is known without searching for it, and a step that many
traces share is tokenised once. Labels never reach the ids.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from prmtrain.config.spec import PRMSpec
from prmtrain.encoding.pieces import Piece, PieceTokenizer
from prmtrain.errors import InputError
from prmtrain.types import EncodedTrace, Label, Trace

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from prmtrain.types import Floats, Ints

_PLACEHOLDER = re.compile(r"(\{problem\}|\{step\}|\{n\})")
_TRACES_PER_BATCH = 2048

_Segment = tuple[str | None, int, str]  # the problem if this is the first step, the step's number, the step


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, spec: PRMSpec) -> None:
        self._pieces = PieceTokenizer(tokenizer)
        self._template = template = spec.template
        self._num_classes = len(spec.classes)
        if tuple(self._pieces.marker_ids(template)) != spec.marker_ids:
            raise InputError("the tokenizer is not the one this PRM was trained with: its step marker has other ids.")
        self._bos = self._pieces.bos_ids() if template.add_bos else []
        self._marker_offset = len(spec.marker_ids) if template.read_at == "first" else 1
        self._marker_ids = list(spec.marker_ids)

    def encode(self, traces: Sequence[Trace], *, with_targets: bool = True) -> Iterator[EncodedTrace]:
        """Encode every step of every trace. A label has a mass of 1; an unlabelled step has none."""
        for start in range(0, len(traces), _TRACES_PER_BATCH):
            batch = traces[start : start + _TRACES_PER_BATCH]
            chains = [_segments(trace) for trace in batch]
            tokens = self._tokenise(list(dict.fromkeys(segment for chain in chains for segment in chain)))
            for index, (trace, chain) in enumerate(zip(batch, chains, strict=True), start):
                parts = [tokens[segment] for segment in chain]
                ends = np.cumsum([len(part) for part in parts], dtype=np.int32)
                yield EncodedTrace(
                    trace=index,
                    input_ids=np.concatenate(parts),
                    steps=np.arange(len(parts), dtype=np.int32),
                    markers=ends - np.int32(self._marker_offset),
                    ends=ends,
                    target_mass=self._targets(trace.labels if with_targets else [None] * len(parts)),
                )

    def _tokenise(self, segments: list[_Segment]) -> dict[_Segment, Ints]:
        template = self._template
        if template.tokenise_apart:
            return {segment: self._tokenise_apart(segment) for segment in segments}
        first, later = (_PLACEHOLDER.split(before + template.step) for before in (template.prefix, template.separator))
        rendered = [self._render(segment, later if segment[0] is None else first) for segment in segments]
        endings = self._pieces.encode_with_marker([pieces[-1] for pieces in rendered], self._template.marker)
        tokens = {}
        for segment, pieces, ending in zip(segments, rendered, endings, strict=True):
            opening = self._bos if pieces[0].opens else []
            middle = [token for ids in self._pieces.encode(pieces[:-1]) for token in ids]
            tokens[segment] = np.array(opening + middle + ending, dtype=np.int32)
        return tokens

    def _tokenise_apart(self, segment: _Segment) -> Ints:
        template, ids = self._template, [] if segment[0] is None else list(self._bos)
        for text in (template.separator if segment[0] is None else template.prefix, template.step):
            opening, *rest = self._render(segment, _PLACEHOLDER.split(text))
            ids += [token for part in self._pieces.encode([Piece(opening.text, opens=True), *rest]) for token in part]
        return np.array(ids + self._marker_ids, dtype=np.int32)

    def _render(self, segment: _Segment, parts: list[str]) -> list[Piece]:
        """A segment's text up to its marker, cut inside every special token that the data, not the template, spell."""
        problem, number, step = segment
        values = {"{problem}": problem or "", "{step}": step, "{n}": str(number)}
        text, filled = "", []
        for part in parts:
            if part in values:
                part = values[part].strip() if self._template.strip else values[part]
                filled.append((len(text), len(text) + len(part)))
            text += part
        cuts = [
            start + 1
            for start, end in self._pieces.special_spans(text)
            if any(start < high and low < end for low, high in filled)
        ]
        return [Piece(text[a:b], opens=problem is not None and a == 0) for a, b in pairwise([0, *cuts, len(text)])]

    def _targets(self, labels: Sequence[Label]) -> Floats:
        rows = []
        for label in labels:
            if isinstance(label, str):
                assert self._num_classes == 3, "neutral labels are settled before encoding"
                rows.append((0.0, 0.0, 1.0))
            else:
                rows.append((0.0, 0.0, 0.0) if label is None else (1.0 - label, label, 0.0))
        return np.array(rows, dtype=np.float32)[:, : self._num_classes]


def _segments(trace: Trace) -> list[_Segment]:
    return [(trace.problem if number == 1 else None, number, step) for number, step in enumerate(trace.steps, 1)]
