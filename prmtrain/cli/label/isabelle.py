"""Check each claim of Isabelle proofs, with Z3 or with Isabelle. A policy can first formalise informal solutions."""

from argparse import ArgumentParser, Namespace

from prmtrain.cli.label import options
from prmtrain.cli.options.values import at_least
from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.labelling.runner import Item, require

_FIELDS = ("steps", "theory", "response", "solution")


def configure(parser: ArgumentParser) -> None:
    options.add_inputs(parser, ".thy files, folders of them, or rows; with --policy, rows of informal solutions")
    add = parser.add_argument
    add(
        "--engine",
        choices=("z3", "isabelle"),
        default="z3",
        help="Z3 decides arithmetic on nat, int and real (default); isabelle runs the program on the PATH",
    )
    add(
        "--vacuous",
        choices=("valid", "unknown"),
        default="valid",
        help="a claim that holds only because the facts before it contradict each other (default: valid, as in FoVer)",
    )
    add("--samples", type=at_least(1), metavar="N", help="the policy's formal proofs a solution (default: 1)")
    options.add_run_options(parser, time_limit=600)
    options.add_policy_options(parser, max_tokens=2048)


def run(arguments: Namespace, ledger: Ledger) -> None:
    if arguments.engine == "z3":
        require("z3", "z3", "lark")
    elif arguments.vacuous == "unknown":
        raise InputError("--vacuous unknown needs --engine z3.")
    from prmtrain.labelling.isabelle import program, read
    from prmtrain.labelling.isabelle.labeller import Isabelle

    if arguments.engine == "isabelle":
        program.find_program()
    sampled = arguments.policy is not None
    if arguments.samples and not sampled:
        raise InputError("--samples has no effect without --policy.")
    if all(map(read.theory_files, arguments.inputs)):
        options.refuse_row_options(arguments, ".thy files")
    items: list[Item] = []
    for name in arguments.inputs:
        if not (theories := read.theory_files(name)):
            parse = read.informal_item if sampled else lambda row: read.formal_items(row, ledger)
            items += options.read_items(arguments, ledger, parse, _FIELDS, paths=[name])
        elif sampled:
            raise InputError(f"--policy formalises rows of informal solutions, but {name} is formal already.")
        options.protect(arguments, map(str, theories))
        items += [item for path in theories for item in read.file_items(path, ledger)]
    policy, samples = options.policy_settings(arguments), (arguments.samples or 1) if sampled else None
    labeller = Isabelle(arguments.engine, arguments.vacuous, policy, samples, arguments.time_limit)
    options.label(labeller, items, arguments, ledger)
