"""Give each calculating step of GSM8K-style solutions siblings with a wrong number."""

from argparse import ArgumentParser, Namespace

from prmtrain.cli.label.options import add_inputs, add_run_options, at_least, label, read_items
from prmtrain.cli.options.inputs import field_options
from prmtrain.config.recipe import Source
from prmtrain.config.section import validate
from prmtrain.data.ledger import Ledger


def configure(parser: ArgumentParser) -> None:
    add_inputs(parser, "problems with worked solutions, one step a line")
    parser.add_argument(
        "--siblings", type=at_least(1), default=2, metavar="N", help="wrong steps for each correct one (default: 2)"
    )
    add_run_options(parser, time_limit=60)


def run(arguments: Namespace, ledger: Ledger) -> None:
    from prmtrain.labelling.numbers import FIELDS, Numbers, read_solution, with_decoys

    separator = validate(Source, {"path": "INPUT", **field_options(arguments)}, "INPUT").step_separator
    items = read_items(arguments, ledger, lambda row: read_solution(row, separator, ledger), FIELDS)
    label(Numbers(arguments.siblings), with_decoys(items, arguments.seed), arguments, ledger)
