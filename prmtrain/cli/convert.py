"""Convert a supported file or Hub data set to prmtrain's JSONL traces, or to TRL's or FoVer's rows."""

import logging
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from prmtrain.cli.options.inputs import add_input_arguments, input_settings, ledger_for
from prmtrain.config.recipe import DataSection
from prmtrain.data.convert import fover_rows, trl_rows
from prmtrain.data.ledger import Ledger
from prmtrain.data.read import read_source
from prmtrain.data.sources import list_source
from prmtrain.errors import InputError, counted
from prmtrain.runtime.files import open_output, write_row
from prmtrain.types import Trace

logger = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    add_input_arguments(parser, ("data.prm800k", "data.on_invalid", "data.neutral"))
    parser.add_argument("--output", metavar="FILE", help="where to write (default: standard output)")
    parser.add_argument(
        "--to", choices=("trace", "trl", "fover"), default="trace", help="the output's format (default: trace)"
    )


def run(arguments: Namespace) -> None:
    data = input_settings(arguments).data
    if arguments.to != "trace" and data.neutral == "class":
        raise InputError(f"{arguments.to} has no neutral label, so data.neutral must be positive, negative or ignore.")
    with ledger_for(arguments, data.on_invalid) as ledger:
        _convert(arguments, data, ledger)


def _convert(arguments: Namespace, data: DataSection, ledger: Ledger) -> None:
    from prmtrain.data.supervision import settle_neutral

    listing = replace(list_source(data.train[0]), needs_labels=True)
    traces, losses = read_source(listing, ledger, data.prm800k), ledger.part()
    if arguments.to == "trace":
        traces = settle_neutral(traces, data.neutral, ledger)
    else:
        traces = settle_neutral(traces, data.neutral or "positive", losses)
    written = labelled = 0
    with open_output(arguments.output) as stream:
        for row in _rows(traces, arguments.to, losses.counts):
            write_row(stream, row)
            labels = row["error_labels" if arguments.to == "fover" else "labels"]
            written += 1
            labelled += len(labels) - labels.count(None) - labels.count(-100)
        if not written:
            raise InputError(f"{arguments.input} has no labelled step, and TRL's rows need labels.")
    logger.info(
        "Wrote %s with %s (%s).", counted(written, "trace"), counted(labelled, "labelled step"), ledger.describe()
    )
    if losses.describe():
        logger.warning("The %s format cannot hold all of that: %s.", arguments.to, losses.describe())


def _rows(traces: Iterator[Trace], to: str, losses: Counter[str]) -> Iterator[dict[str, Any]]:
    if to == "fover":
        from prmtrain.encoding.templates import FOVER_INSTRUCTION, fover_opening

        return fover_rows(traces, fover_opening(FOVER_INSTRUCTION), losses)
    return trl_rows(traces, losses) if to == "trl" else map(Trace.to_dict, traces)
