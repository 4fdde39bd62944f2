"""From a corpus to finished packs, with a count of everything that does not get there."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prmtrain.config.recipe import Recipe
from prmtrain.data.split import problems_of
from prmtrain.data.supervision import count_conflicts
from prmtrain.encoding.encoder import Encoder
from prmtrain.packing.plan import make_packs
from prmtrain.training.corpus import Corpus
from prmtrain.types import CLASSES, EncodedTrace, Layout, Pack, Trace, class_of


@dataclass(frozen=True)
class PackedCorpus:
    packs: list[Pack]
    summary: dict[str, Any]
    traces: dict[int, Trace]  # all of them for evaluation; for training, those of the first pack
    names: list[str]  # of every trace, for messages
    digest: str  # of the traces' text, labels and weights


@dataclass(frozen=True)
class Prepared:
    train: PackedCorpus
    held_out: PackedCorpus | None
    overlapping_problems: int


def supervised_rows(corpus: Corpus, encoder: Encoder, recipe: Recipe) -> list[EncodedTrace]:
    """The weighted rows that row-by-row training would see: labelled steps only, within the length limit.

    Labels are fixed to their steps before any cut, so a cut can lose a label but never move it.
    """
    class_weights = np.array([getattr(recipe.prm.class_weights, name) for name in CLASSES], dtype=np.float32)
    counts, limit, rows = corpus.counts, recipe.data.max_length, []
    assert limit is not None, "the recipe is resolved first"
    for row in encoder.encode(corpus.traces):
        row = row.select(row.target_mass.sum(axis=1) > 0)
        if not len(row.steps):
            counts["traces_without_labels"] += 1
            continue
        if len(row.input_ids) > limit:
            keep = (row.ends <= limit) & (recipe.data.on_overlong == "cut")
            counts["overlong_traces_cut" if keep.any() else "overlong_traces_dropped"] += 1
            counts.update(f"{name}_labels_lost_to_length" for name in _classes(corpus, row.select(~keep)))
            row = row.select(keep)
        if len(row.steps):
            weights = class_weights[: row.target_mass.shape[1]] * np.float32(corpus.weights[row.trace])
            rows.append(replace(row, target_mass=row.target_mass * weights))
    counts["steps_with_conflicting_labels"] += count_conflicts(corpus.traces)
    return rows


def pack_corpus(
    corpus: Corpus, rows: list[EncodedTrace], recipe: Recipe, layout: Layout, *, keep_traces: bool = False
) -> PackedCorpus:
    max_tokens = recipe.packing.max_tokens
    problems = [trace.problem for trace in corpus.traces]
    packs = make_packs(rows, problems, layout=layout, max_tokens=max_tokens, seed=recipe.data.seed)
    labels = Counter(name for row in rows for name in _classes(corpus, row))
    row_tokens = sum(len(row.input_ids) for row in rows)
    packed_tokens = sum(len(pack.input_ids) for pack in packs)
    oversized = Counter(packs_over_max_tokens=sum(len(pack.input_ids) > max_tokens for pack in packs))
    summary = {
        "problems": len(problems_of(corpus.traces)),
        "traces": len(corpus.traces),
        "labelled_steps": labels.total(),
        "labels": {name: labels[name] for name in CLASSES},
        "layout": "tree" if layout == "tree" else "rows",
        "packs": len(packs),
        "row_tokens": row_tokens,
        "packed_tokens": packed_tokens,
        "sharing_ratio": row_tokens / packed_tokens if packs else None,
        "counts": dict(corpus.counts + oversized),
    }
    kept = range(len(corpus.traces)) if keep_traces or not packs else packs[0].owners[:, 0].tolist()
    names = [f"{trace.id} ({trace.origin})" for trace in corpus.traces]
    return PackedCorpus(packs, summary, {at: corpus.traces[at] for at in kept}, names, _digest(corpus))


def _digest(corpus: Corpus) -> str:
    digest = hashlib.sha256()
    for trace, weight in zip(corpus.traces, corpus.weights, strict=True):
        digest.update(repr((trace.problem, trace.steps, trace.labels, weight)).encode())
    return digest.hexdigest()


def _classes(corpus: Corpus, row: EncodedTrace) -> list[str]:
    labels = corpus.traces[row.trace].labels
    return [CLASSES[class_of(label)] for step in row.steps.tolist() if (label := labels[step]) is not None]
