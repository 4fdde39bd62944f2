"""Score every step of every trace with a trained PRM."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections import Counter

from prmtrain.commands.inputs import add_input_arguments, input_settings
from prmtrain.commands.models import SCORING_KEYS, add_model_arguments, load_prm, model_sources
from prmtrain.data.formats.samples import require_steps
from prmtrain.data.read import describe_counts, read_source
from prmtrain.data.sources import list_source
from prmtrain.errors import InputError
from prmtrain.files import open_output, write_row
from prmtrain.types import AGGREGATES

logger = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    add_input_arguments(parser, SCORING_KEYS)
    parser.add_argument("--model", required=True, help="a trained or a published PRM: a folder or a Hub id")
    add_model_arguments(parser)
    parser.add_argument(
        "--aggregate", choices=list(AGGREGATES), help="step scores to one score (default: the model's, usually min)"
    )
    parser.add_argument("--output", metavar="FILE", help="where to write (default: standard output)")


def run(arguments: Namespace) -> None:
    settings = input_settings(arguments)
    data = settings.data
    counts: Counter[str] = Counter()
    listing = list_source(data.train[0])
    traces = list(read_source(listing, counts, on_invalid=data.on_invalid, options=data.prm800k))
    require_steps(traces, listing.source.path)
    output = arguments.output if os.environ.get("RANK", "0") == "0" else os.devnull
    with open_output(output) as stream:  # opened first, so that a bad path wastes no scoring
        prm = load_prm(model_sources([arguments.model], arguments, settings, [listing])[0], arguments, settings)
        scored = prm.score_traces(traces, aggregate=arguments.aggregate, on_invalid=data.on_invalid, progress=True)
        counts["overlong_traces_skipped"] = len(traces) - len(scored)
        if not scored:
            raise InputError(f"{arguments.input} has no trace short enough to score.")
        for trace in scored:
            write_row(stream, trace.to_dict())
    logger.info("Scored %d traces (%s).", len(scored), describe_counts(counts))
