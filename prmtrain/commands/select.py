"""Pick the scored samples that are most worth labelling next."""

import logging
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import closing

from prmtrain.commands.inputs import add_input_arguments, input_settings
from prmtrain.commands.label.options import protect
from prmtrain.commands.numbers import at_least, number
from prmtrain.data.read import describe_counts, read_source
from prmtrain.errors import InputError
from prmtrain.files import open_output, write_row
from prmtrain.types import AGGREGATES

logger = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    add_input_arguments(parser, ("data.on_invalid",))
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--per-problem", type=at_least(1), metavar="K", help="pick K samples of each problem")
    size.add_argument("--overall", type=at_least(1), metavar="K", help="pick K samples in all")
    parser.add_argument(
        "--strategy",
        choices=("convincing", "uncertain"),
        default="convincing",
        help="high scores with wrong answers (default), or step scores near 0.5",
    )
    parser.add_argument(
        "--wrong-share",
        type=number("from 0 to 1", lambda share: 0 <= share <= 1),
        metavar="SHARE",
        help="of the picks, kept for wrong answers; the others are the best of the rest (default: 0.8)",
    )
    parser.add_argument(
        "--aggregate", choices=list(AGGREGATES), help="rank by this of the step scores (default: the rows' own score)"
    )
    parser.add_argument("--output", metavar="FILE", help="where to write (default: standard output)")


def run(arguments: Namespace) -> None:
    from prmtrain.evaluation.answers import Grader
    from prmtrain.evaluation.selection import Rule, select

    given = {key: value for key in ("wrong_share", "aggregate") if (value := getattr(arguments, key)) is not None}
    if given and arguments.strategy == "uncertain":
        raise InputError("--wrong-share and --aggregate have no effect with --strategy uncertain.")
    rule = Rule(arguments.per_problem or arguments.overall, bool(arguments.per_problem), arguments.strategy, **given)
    protect(arguments, [arguments.input])
    data = input_settings(arguments).data
    counts: Counter[str] = Counter()
    traces = read_source(data.train[0], counts, on_invalid=data.on_invalid, options=data.prm800k)
    written = wrong = 0
    with open_output(arguments.output) as stream, closing(Grader()) as grader:
        grader.counts = counts
        for row in select(traces, rule, grader, counts, data.on_invalid):
            write_row(stream, row)
            written, wrong = written + 1, wrong + (row.get("correct") is False)
    logger.info("Selected %d samples, %d with a wrong answer (%s).", written, wrong, describe_counts(counts))
