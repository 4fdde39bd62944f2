"""Label lines of Python by mutating MBPP or HumanEval solutions and running their tests. This executes the rows."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter

from prmtrain.commands.label.options import add_inputs, add_run_options, at_least, label, read_items
from prmtrain.commands.numbers import above_zero
from prmtrain.errors import InputError


def configure(parser: ArgumentParser) -> None:
    add_inputs(parser, "MBPP or HumanEval rows")
    parser.add_argument(
        "--mutants", type=at_least(0), default=20, metavar="N", help="the most for one solution (default: 20)"
    )
    parser.add_argument(
        "--test-time-limit",
        type=above_zero,
        default=10.0,
        metavar="SECONDS",
        help="CPU time for one run of the tests (default: 10). A mutant gets ten times its original's, "
        "at least 1 and at most this",
    )
    parser.add_argument(
        "--memory-limit",
        type=at_least(64),
        default=1024,
        metavar="MIB",
        help="for one run of the tests (default: 1024)",
    )
    add_run_options(parser, time_limit=600)


def run(arguments: Namespace) -> None:
    if sys.platform == "win32":
        raise InputError("`label code` sets limits that Windows does not have. Use Linux, macOS or WSL.")
    from prmtrain.labelling.code.labeller import Code, code_item
    from prmtrain.labelling.code.problems import FIELDS

    counts: Counter[str] = Counter()
    items = read_items(arguments, counts, code_item, FIELDS)
    label(Code(arguments.mutants, arguments.test_time_limit, arguments.memory_limit), items, arguments, counts)
