"""A recipe's training and evaluation traces: read, split by problem, and labelled as the recipe asks."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from prmtrain.config.recipe import DataSection, Source
from prmtrain.data import supervision
from prmtrain.data.labels import warn_of_mixed_zeros
from prmtrain.data.read import read_source
from prmtrain.data.sources import Listing, list_source
from prmtrain.data.split import hold_out, problem_key, problems_of
from prmtrain.errors import InputError, brief
from prmtrain.spool import TRACES, Spool
from prmtrain.types import Trace

logger = logging.getLogger(__name__)

Listings = tuple[list[Listing], list[Listing]]  # for training and for evaluation


class Corpus:
    def __init__(self) -> None:
        self.traces, self.weights, self.counts = Spool(TRACES), array("d"), Counter[str]()

    def add(self, traces: Iterable[Trace], weight: float) -> None:
        self.traces.extend(traces)
        self.weights += array("d", [weight]) * (len(self.traces) - len(self.weights))


def list_sources(train: Sequence[Source], held: Sequence[Source]) -> Listings:
    return [list_source(source) for source in train], [list_source(source, ("validation", "test")) for source in held]


def read_corpora(data: DataSection, listings: Listings | None = None) -> tuple[Corpus, Corpus]:
    """The training and the evaluation corpus; the second is empty unless the recipe asks for one."""
    if data.outcome_only and data.balance_last_step:
        raise InputError("data.outcome_only trains on whole solutions and data.balance_last_step on prefixes; set one.")
    if data.outcome_only and data.neutral == "class":
        raise InputError("an outcome is never neutral, so data.outcome_only needs another data.neutral than `class`.")
    train, held = Corpus(), Corpus()
    train_listings, held_listings = listings or list_sources(data.train, data.eval)
    sources = [_read(listing, data, train.counts) for listing in train_listings]
    held_problems: set[str] = set()
    if data.eval_fraction:
        sources = [Spool(TRACES, traces) for traces in sources]
        held_problems = hold_out(problems_of(chain(*sources)), data.eval_fraction, data.seed)
    for traces, listing in zip(sources, train_listings, strict=True):
        if held_problems:
            traces = _without(held_problems, traces, listing.source.weight, held, train.counts)
        if data.balance_last_step:
            traces = supervision.balance_last_step(Spool(TRACES, traces), data.seed, train.counts)
        if data.last_step_only:
            traces = supervision.mask_earlier_steps(traces, train.counts)
        train.add(traces, listing.source.weight)
    for listing in held_listings:
        held.add(_read(listing, data, held.counts), listing.source.weight)
    warn_of_mixed_zeros(train.counts + held.counts)
    if data.balance_last_step and not data.last_step_only:
        logger.warning("data.balance_last_step balances last steps only; FoVer also sets data.last_step_only.")
    return train, held


def overlapping_problems(train: set[str], held: set[str]) -> int:
    """Count, and warn of, the evaluation problems that are also trained on."""
    overlap = held & train
    if overlap:
        logger.warning(
            "Overlap: %d of the %d evaluation problems are also in the training data, such as %s.",
            len(overlap),
            len(held),
            brief(min(overlap)),
        )
    return len(overlap)


def _read(listing: Listing, data: DataSection, counts: Counter[str]) -> Iterable[Trace]:
    assert data.neutral is not None, "the recipe is resolved first"
    read = read_source(listing, counts, on_invalid=data.on_invalid, options=data.prm800k)
    traces, labelled = supervision.settle_neutral(read, data.neutral, counts), False
    for trace in supervision.outcomes_only(Spool(TRACES, traces), counts) if data.outcome_only else traces:
        labelled = labelled or any(label is not None for label in trace.labels)
        yield trace
    if not labelled:
        logger.warning("%s has no labelled step.", listing.source.path)


def _without(
    problems: set[str], traces: Iterable[Trace], weight: float, held: Corpus, counts: Counter[str]
) -> Iterator[Trace]:
    """The traces of `problems` go to `held`."""
    for trace in traces:
        if problem_key(trace) in problems:
            held.add([trace], weight)
            counts["traces_held_out"] += 1
        else:
            yield trace
