"""Score every step of every trace with a trained PRM."""

import logging
import os
from argparse import ArgumentParser, Namespace

from prmtrain.cli.options.inputs import add_input_arguments, input_settings, ledger_for
from prmtrain.cli.options.models import SCORING_KEYS, add_model_arguments, load_scorer, saved_prms
from prmtrain.data.formats.samples import require_steps
from prmtrain.data.read import read_source
from prmtrain.data.sources import list_source
from prmtrain.errors import InputError, counted
from prmtrain.runtime import launch
from prmtrain.runtime.files import open_output, write_row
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
    output = arguments.output if launch.is_first() else os.devnull
    with ledger_for(arguments, data.on_invalid) as ledger:
        listing = list_source(data.train[0])
        traces = list(read_source(listing, ledger, data.prm800k))
        require_steps(traces, listing.source.path)
        with open_output(output) as stream:  # opened first, so that a bad path wastes no scoring
            (saved,) = saved_prms([arguments.model], arguments, settings.model, [listing])
            scorer = load_scorer(saved, arguments, settings)
            scored = [*filter(None, scorer.score(traces, aggregate=arguments.aggregate, ledger=ledger, progress=True))]
            if not scored:
                raise InputError(f"{arguments.input} has no trace short enough to score.")
            for trace in scored:
                write_row(stream, trace.to_dict())
        logger.info("Scored %s (%s).", counted(len(scored), "trace"), ledger.describe())
