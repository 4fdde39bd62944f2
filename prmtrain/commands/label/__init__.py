"""Make step labels with a verifier or with rollouts, as traces that `train` takes."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from importlib.util import find_spec

from prmtrain.errors import suggest

_NAMES = ("logic", "isabelle", "code", "planning", "rollouts")
COMMANDS = {name: import_module(f"{__name__}.{name}") for name in _NAMES if find_spec(f"{__name__}.{name}")}


def configure(parser: ArgumentParser) -> None:
    subparsers = parser.add_subparsers(title="labellers", metavar="LABELLER", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(command="label", labeller=name)
        command.configure(subparser)
    parser.set_defaults(subparsers=subparsers.choices)


def parse(parser: ArgumentParser, argv: list[str]) -> Namespace:
    labellers: dict[str, ArgumentParser] = parser.get_default("subparsers")
    if argv and argv[0] in labellers:  # only its own parser can take inputs on both sides of its options
        return labellers[argv[0]].parse_intermixed_args(argv[1:])
    if argv and (advice := suggest(argv[0], labellers)):
        parser.error(f"unknown labeller {argv[0]!r}.{advice}")
    return parser.parse_args(argv)


def run(arguments: Namespace) -> None:
    COMMANDS[arguments.labeller].run(arguments)
