"""From a corpus to finished packs, with a count of everything that does not get there."""

import hashlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from prmtrain.config.recipe import PackingSection, Recipe
from prmtrain.data.split import text_key
from prmtrain.data.supervision import Conflicts
from prmtrain.encoding.encoder import TRACES_PER_BATCH, Encoder
from prmtrain.packing.plan import make_packs
from prmtrain.spool import PACKS, ROWS, Spool
from prmtrain.training.corpus import Corpus
from prmtrain.types import CLASSES, EncodedTrace, Label, Layout, Pack, Trace, class_of

# Stored checkpoints hold a digest of these.
_DIGESTED = ("input_ids", "subtree_end", "marker_index", "target_mass")


@dataclass(frozen=True)
class Supervised:
    """The weighted rows that row-by-row training would see: labelled steps only, within the length limit."""

    rows: Spool[EncodedTrace]
    problems: "array[int]"  # of each row, by number
    problem_keys: set[str]  # of all the traces
    labels: Counter[str]
    tokens: int
    digest: str  # of the traces' text, labels and weights


@dataclass(frozen=True)
class PackedCorpus:
    packs: Spool[Pack]
    traces: Spool[Trace]
    sizes: list[int]  # of each pack, in tokens
    masses: list[float]  # each pack's total target mass
    class_masses: list[float]  # each class's
    variance: float  # of the targets, which no model can take from the squared error
    limits: dict[str, int | None]  # the `packing` keys that made the packs
    summary: dict[str, Any]
    digest: str  # of the traces
    packs_digest: str

    @property
    def prior(self) -> list[float]:
        """Each class's share of the labels, as the loss weights them."""
        return [mass / sum(self.class_masses) for mass in self.class_masses]


@dataclass(frozen=True)
class Prepared:
    train: PackedCorpus
    held_out: PackedCorpus | None
    overlapping_problems: int


def supervise(corpus: Corpus, encoder: Encoder, recipe: Recipe) -> Supervised:
    rows, problems, tokens = Spool(ROWS), array("i"), 0
    numbers: dict[str, int] = defaultdict(count().__next__)
    conflicts, digest, labels = Conflicts(), hashlib.sha256(corpus.weights), Counter[str]()
    stream = iter(corpus.traces)
    for start in range(0, len(corpus.traces), TRACES_PER_BATCH):
        batch = list(islice(stream, TRACES_PER_BATCH))
        owners = [numbers[trace.problem] for trace in batch]
        conflicts.add(batch)
        digest.update("".join(["\0".join([t.problem, *t.steps, f"{t.labels}\n"]) for t in batch]).encode())
        kept: list[Label] = []
        for row in _rows(batch, start, corpus, encoder, recipe):
            rows.append(row)
            problems.append(owners[row.trace - start])
            kept += batch[row.trace - start].labels[: row.steps[-1] + 1]
            tokens += len(row.input_ids)
        labels += _classes(kept)
    corpus.counts["steps_with_conflicting_labels"] += conflicts.count()
    return Supervised(rows, problems, set(map(text_key, numbers)), labels, tokens, digest.hexdigest())


def _rows(batch: list[Trace], start: int, corpus: Corpus, encoder: Encoder, recipe: Recipe) -> Iterator[EncodedTrace]:
    """Labels are fixed to their steps before any cut, so a cut can lose a label but never move it."""
    class_weights = np.array([getattr(recipe.prm.class_weights, name) for name in CLASSES], dtype=np.float32)
    counts, limit, even = corpus.counts, recipe.data.max_length, bool((class_weights == 1).all())
    assert limit is not None, "the recipe is resolved first"
    for row in encoder.encode(batch, labelled_only=True, first=start):
        if not len(row.steps):
            counts["traces_without_labels"] += 1
            continue
        if len(row.input_ids) > limit:
            keep = (row.ends <= limit) & (recipe.data.on_overlong == "cut")
            counts["overlong_traces_cut" if keep.any() else "overlong_traces_dropped"] += 1
            lost = _classes([batch[row.trace - start].labels[step] for step in row.steps[~keep].tolist()])
            counts.update({f"{name}_labels_lost_to_length": number for name, number in lost.items()})
            row = row.select(keep)
        if not even or corpus.weights[row.trace] != 1:
            weights = class_weights[: row.target_mass.shape[1]] * np.float32(corpus.weights[row.trace])
            row = replace(row, target_mass=row.target_mass * weights)
        if len(row.steps):
            yield row


def pack_corpus(
    corpus: Corpus, data: Supervised, packing: PackingSection, layout: Layout, *, seed: int, fill: bool
) -> PackedCorpus:
    packs, sizes, masses, digest = Spool(PACKS), [], [], hashlib.sha256()
    limits, by_class, variance = packing.model_dump(include={"max_tokens", "branch_tokens"}), np.zeros(1), 0.0
    for pack in make_packs(data.rows, data.problems, layout=layout, seed=seed, fill=fill, **limits):
        packs.append(pack)
        sizes.append(len(pack.input_ids))
        masses.append(float(pack.target_mass.sum(dtype=np.float64)))
        by_class = by_class + pack.target_mass.sum(axis=0, dtype=np.float64)
        variance += float(pack.target_variance.sum())
        digest.update(b"".join(getattr(pack, name).tobytes() for name in _DIGESTED))
    oversized = Counter(packs_over_max_tokens=sum(size > limits["max_tokens"] for size in sizes))
    summary = {
        "problems": len(data.problem_keys),
        "traces": len(corpus.traces),
        "labelled_steps": data.labels.total(),
        "labels": {name: data.labels[name] for name in CLASSES},
        "layout": "tree" if layout == "tree" else "rows",
        "packs": len(packs),
        "row_tokens": data.tokens,
        "packed_tokens": sum(sizes),
        "sharing_ratio": data.tokens / sum(sizes) if sizes else None,
        "counts": dict(corpus.counts + oversized),
    }
    return PackedCorpus(
        packs,
        corpus.traces,
        sizes,
        masses,
        by_class.tolist(),
        variance,
        limits,
        summary,
        data.digest,
        digest.hexdigest(),
    )


def _classes(labels: list[Label]) -> Counter[str]:
    classes = Counter[str]()
    for label, number in Counter(labels).items():
        if label is not None:
            classes[CLASSES[class_of(label)]] += number
    return classes
