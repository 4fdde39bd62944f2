"""Convert a supported file or Hub data set to prmtrain's JSONL traces, or to TRL's or FoVer's rows."""

import logging
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prmtrain.commands.inputs import add_input_arguments, input_settings
from prmtrain.config.recipe import NeutralPolicy
from prmtrain.data.read import describe_counts, read_source
from prmtrain.data.write import fover_rows, trl_rows
from prmtrain.errors import InputError
from prmtrain.files import open_output, write_row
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
    counts, losses = Counter[str](), Counter[str]()
    traces = read_source(data.train[0], counts, on_invalid=data.on_invalid, options=data.prm800k)
    if data.neutral is not None or arguments.to != "trace":
        traces = _without_neutral(traces, data.neutral or "positive", counts if arguments.to == "trace" else losses)
    written = labelled = 0
    with open_output(arguments.output) as stream:
        for row in _rows(traces, arguments.to, losses):
            write_row(stream, row)
            labels = row["error_labels" if arguments.to == "fover" else "labels"]
            written, labelled = written + 1, labelled + len(labels) - labels.count(None) - labels.count(-100)
        if not written:
            raise InputError(f"{arguments.input} has no labelled step, and TRL's rows need labels.")
    logger.info("Wrote %d traces with %d labelled steps (%s).", written, labelled, describe_counts(counts))
    if +losses:
        logger.warning("The %s format cannot hold all of that: %s.", arguments.to, describe_counts(losses))


def _without_neutral(traces: Iterator[Trace], policy: NeutralPolicy, counts: Counter[str]) -> Iterator[Trace]:
    from prmtrain.data.supervision import settle_neutral

    return settle_neutral(traces, policy, counts)


def _rows(traces: Iterator[Trace], to: str, losses: Counter[str]) -> Iterator[dict[str, Any]]:
    if to == "fover":
        from prmtrain.encoding.templates import FOVER_INSTRUCTION, fover_opening

        return fover_rows(traces, fover_opening(FOVER_INSTRUCTION), losses)
    return trl_rows(traces, losses) if to == "trl" else map(Trace.to_dict, traces)
