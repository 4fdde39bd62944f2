"""Choosing how large packs and branches are, when the recipe does not say. `docs/defaults.md` gives the rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prmtrain.config.recipe import DEFAULT_MAX_TOKENS, PackingSection, TrainSection
from prmtrain.packing.plan import packed_tokens
from prmtrain.types import EncodedTrace, Layout

_STEPS_PER_EPOCH = 1000
_FEWEST_LABELS, _MOST_LABELS = 16, 1024  # in an optimiser step
_PACK_SIZES = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, DEFAULT_MAX_TOKENS)
_BRANCHES_PER_STEP = 2
_SAMPLED_PROBLEMS = 500


@dataclass(frozen=True)
class PackSettings:
    """Everything but the data that decides how rows are packed. `plan.make_packs` explains the first five."""

    layout: Layout
    max_tokens: int | None = None
    branch_tokens: int | None = None
    fill: bool = True
    long_pack_tokens: int | None = None
    room: int = DEFAULT_MAX_TOKENS  # the most tokens that a pack may be chosen to have
    labels_per_step: int | None = None
    batch_in_packs: bool = False  # whether the recipe states its batch in packs, which means those of the usual size

    @classmethod
    def of(
        cls,
        packing: PackingSection,
        train: TrainSection,
        layout: Layout,
        *,
        fill: bool = True,
        room: int = DEFAULT_MAX_TOKENS,
    ) -> "PackSettings":
        sizes = packing.max_tokens, packing.branch_tokens, fill, packing.long_pack_tokens, room
        return cls(layout, *sizes, train.labels_per_step, train.packs_per_step is not None)

    def fitted(self, rows: Sequence[EncodedTrace], problems: Sequence[int], labels: int) -> "PackSettings":
        """Fill in the sizes: packs no larger than an optimiser step, and branches so small that a step mixes problems.

        `problems` numbers each row's problem, and `labels` counts the labelled steps of all rows.
        """
        long = self.long_pack_tokens
        if long is None and self.max_tokens is None and self.layout == "tree":
            wanted = min(2 * max((len(row.input_ids) for row in rows), default=0), self.room)
            long = wanted if wanted > DEFAULT_MAX_TOKENS else None
        if self.batch_in_packs or not rows:
            return replace(self, max_tokens=self.max_tokens or DEFAULT_MAX_TOKENS, long_pack_tokens=long)
        stride = math.ceil((max(problems) + 1) / _SAMPLED_PROBLEMS)
        places = [place for place, problem in enumerate(problems) if problem % stride == 0]
        sample, owners = [rows[place] for place in places], [problems[place] for place in places]
        share = (self.labels_per_step or usual_labels_per_step(labels)) / sum(len(row.steps) for row in sample)
        # In a pack of less than two paths, siblings would each repeat their path. A stated batch comes before that.
        long_path = 0 if self.labels_per_step else np.quantile([len(row.input_ids) for row in sample], 0.9)
        sizes = [size for size in _PACK_SIZES if size >= min(2 * long_path, DEFAULT_MAX_TOKENS)]
        sizes = [self.max_tokens] if self.max_tokens else sizes
        steps = [share * tokens for tokens in packed_tokens(sample, owners, self.layout, sizes)]  # in tokens, by size
        size, step = min(zip(sizes, steps, strict=True), key=lambda pair: abs(math.log(pair[0] / pair[1])))
        branch = max(step, size) / _BRANCHES_PER_STEP
        usual_tree = step / share / len(set(owners))  # cutting smaller trees would only separate siblings
        chosen = round(branch) if self.layout == "tree" and branch < min(size, usual_tree) else None
        return replace(self, max_tokens=size, branch_tokens=self.branch_tokens or chosen, long_pack_tokens=long)


def usual_labels_per_step(labels: int) -> float:
    """Return the default batch, in labelled steps, for data with this many."""
    return min(max(labels / _STEPS_PER_EPOCH, _FEWEST_LABELS), _MOST_LABELS)
