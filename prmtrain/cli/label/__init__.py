"""Make step labels with a verifier or with rollouts, as traces that `train` takes."""

from argparse import ArgumentParser, Namespace

from prmtrain.cli.label import code, isabelle, logic, numbers, planning, rollouts
from prmtrain.cli.options.inputs import ledger_for
from prmtrain.errors import suggest

_COMMANDS = {
    "logic": logic,
    "isabelle": isabelle,
    "code": code,
    "planning": planning,
    "numbers": numbers,
    "rollouts": rollouts,
}


def configure(parser: ArgumentParser) -> None:
    subparsers = parser.add_subparsers(title="labellers", metavar="LABELLER", required=True)
    for name, command in _COMMANDS.items():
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
    with ledger_for(arguments, arguments.on_invalid) as ledger:
        _COMMANDS[arguments.labeller].run(arguments, ledger)
