"""From items to a file of traces. The file depends on the items, the settings and the seed, never on the workers."""

import json
import logging
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.labelling.runner.contract import RECORD, RECORD_FORMAT_VERSION, Item, Labeller
from prmtrain.labelling.runner.workers import usable_cores, work
from prmtrain.runtime.digests import as_json, digest, item_seeds
from prmtrain.runtime.files import open_output, write_row
from prmtrain.runtime.jobs import Outcome, Progress, progress_beside
from prmtrain.types import CLASSES, class_of

logger = logging.getLogger(__name__)

_STATUS_COUNTS = {"time-out": "items_timed_out", "crash": "items_crashed"}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Without `output`, traces go to standard output and the run cannot be continued."""

    output: str | Path | None = None
    workers: int | None = None  # None: one for each core
    time_limit: float = 60.0
    seed: int = 0


def run_labeller(labeller: Labeller, items: Iterable[Item], options: RunOptions, ledger: Ledger) -> None:
    """Write the items' traces in input order, and enter the whole run's counts in the ledger."""
    items = list(items)
    if not items:
        raise InputError("there is nothing to label.")
    contents = [digest(item.data) for item in items]
    how = json.loads(as_json({**labeller.describe(), "seed": options.seed, "settings": labeller}))
    run = how | {"time_limit": options.time_limit, "input": digest([[item.id for item in items], contents])}
    ledger.count("items", len(items))
    with (
        progress_beside(options.output, run, len(items)) as (progress, path),
        closing(_in_order(labeller, items, item_seeds(contents, options.seed), options, progress, ledger)) as outcomes,
    ):
        if path is not None:  # no draft of the output lies about while the work goes on
            for _ in outcomes:
                pass
        ready = outcomes if path is None else (progress[index] for index in range(len(items)))
        with open_output(options.output) as stream:
            for item, outcome in zip(items, ready, strict=True):
                _write(stream, item, outcome, how, ledger.counts)


def _in_order(
    labeller: Labeller,
    items: Sequence[Item],
    seeds: Iterable[int],
    options: RunOptions,
    progress: Progress,
    ledger: Ledger,
) -> Generator[Outcome, None, None]:
    """Do what `progress` lacks, and add it as it finishes."""
    from tqdm.auto import tqdm  # not in the workers, which would start more slowly

    if progress:
        logger.info("Continuing: %d of %d items are finished.", len(progress), len(items))
        for index in filter(progress.__contains__, range(len(items))):
            _report(items[index], progress[index], ledger)
    tasks = [(index, items[index], seed) for index, seed in enumerate(seeds) if index not in progress]
    given = 0
    with (
        closing(work(labeller, tasks, options.workers or usable_cores(), options.time_limit)) as outcomes,
        tqdm(desc="Labelling", total=len(items), initial=len(progress), unit="item", mininterval=1) as bar,
    ):
        for outcome in outcomes:
            if outcome.status != "done":
                bar.clear()
                _report(items[outcome.index], outcome, ledger)
            progress.add(outcome)
            bar.update()
            while given in progress:
                yield outcome if given == outcome.index else progress[given]
                given += 1


def _report(item: Item, outcome: Outcome, ledger: Ledger) -> None:
    if outcome.status == "invalid":
        message = f"{item.origin}: {str(outcome.reason).removesuffix('.')}."
        ledger.reject("invalid_items_skipped", message, json.loads(as_json(item.data)))
    elif outcome.status != "done":
        logger.warning("%s: %s (%s). What is undecided stays unlabelled.", item.origin, outcome.status, outcome.reason)


def _write(stream: TextIO, item: Item, outcome: Outcome, how: dict[str, Any], counts: Counter[str]) -> None:
    if outcome.status == "invalid":
        return
    if outcome.status != "done":
        counts[_STATUS_COUNTS[outcome.status]] += 1
    counts.update(outcome.counts)
    counts["items_without_traces"] += not outcome.rows
    unfinished = {} if outcome.status == "done" else {"unfinished": outcome.status}
    for place, row in enumerate(outcome.rows):
        record = {"format_version": RECORD_FORMAT_VERSION, **how, **row.get(RECORD, {}), **unfinished}
        write_row(stream, {"id": item.id if len(outcome.rows) == 1 else f"{item.id}/{place}", **row, RECORD: record})
        counts["traces"] += 1
        counts.update("steps_unlabelled" if x is None else f"steps_{CLASSES[class_of(x)]}" for x in row["labels"])
    stream.flush()
