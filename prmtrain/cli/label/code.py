"""Label lines of Python by mutating MBPP or HumanEval solutions and running their tests. This executes the rows."""

import sys
from argparse import ArgumentParser, Namespace

from prmtrain.cli.label.options import add_inputs, add_run_options, at_least, label, read_items
from prmtrain.cli.options.values import above_zero
from prmtrain.data.ledger import Ledger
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


def run(arguments: Namespace, ledger: Ledger) -> None:
    if sys.platform == "win32":
        raise InputError("`label code` sets limits that Windows does not have. Use Linux, macOS or WSL.")
    from prmtrain.data.programs import FIELDS
    from prmtrain.labelling.code.labeller import Code, code_item

    items = read_items(arguments, ledger, code_item, FIELDS)
    label(Code(arguments.mutants, arguments.test_time_limit, arguments.memory_limit), items, arguments, ledger)
