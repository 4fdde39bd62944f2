"""A recipe's training and evaluation traces: read, split by problem, and labelled as the recipe asks."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from prmtrain.config.recipe import DataSection, Source
from prmtrain.data import supervision
from prmtrain.data.read import read_source
from prmtrain.data.sources import Listing, list_source
from prmtrain.data.split import hold_out, problem_key, problems_of
from prmtrain.errors import InputError, brief
from prmtrain.types import Trace

logger = logging.getLogger(__name__)

_Weighted = tuple[list[Trace], float]
Listings = tuple[list[Listing], list[Listing]]  # for training and for evaluation


@dataclass
class Corpus:
    traces: list[Trace] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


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
    train_sources, held_sources = _read(train_listings, data, train), _read(held_listings, data, held)
    held_problems = hold_out(
        problems_of(trace for traces, _ in train_sources for trace in traces), data.eval_fraction, data.seed
    )
    for traces, weight in train_sources:
        if moved := [trace for trace in traces if problem_key(trace) in held_problems]:
            _add(held, moved, weight)
            traces = [trace for trace in traces if problem_key(trace) not in held_problems]
            train.counts["traces_held_out"] += len(moved)
        if data.balance_last_step:
            traces = supervision.balance_last_step(traces, data.seed, train.counts)
        if data.last_step_only:
            traces = supervision.mask_earlier_steps(traces, train.counts)
        _add(train, traces, weight)
    for traces, weight in held_sources:
        _add(held, traces, weight)
    if data.balance_last_step and not data.last_step_only:
        logger.warning("data.balance_last_step balances last steps only; FoVer also sets data.last_step_only.")
    return train, held


def overlapping_problems(train: Sequence[Trace], held: Sequence[Trace]) -> int:
    """Count, and warn of, the evaluation problems that are also trained on."""
    problems = problems_of(held)
    overlap = problems & problems_of(train)
    if overlap:
        logger.warning(
            "Overlap: %d of the %d evaluation problems are also in the training data, such as %s.",
            len(overlap),
            len(problems),
            brief(min(overlap)),
        )
    return len(overlap)


def _read(listings: Sequence[Listing], data: DataSection, corpus: Corpus) -> list[_Weighted]:
    assert data.neutral is not None, "the recipe is resolved first"
    counts, weighted = corpus.counts, []
    for listing in listings:
        read = read_source(listing, counts, on_invalid=data.on_invalid, options=data.prm800k)
        traces = supervision.settle_neutral(list(read), data.neutral, counts)
        if data.outcome_only:
            traces = supervision.outcomes_only(traces, counts)
        if all(label is None for trace in traces for label in trace.labels):
            logger.warning("%s has no labelled step.", listing.source.path)
        weighted.append((traces, listing.source.weight))
    return weighted


def _add(corpus: Corpus, traces: list[Trace], weight: float) -> None:
    corpus.traces += traces
    corpus.weights += [weight] * len(traces)
