"""Check each step of formal-logic proofs with Z3. The proofs are given, generated, or sampled from a policy."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from prmtrain.cli.label import options
from prmtrain.cli.options.values import at_least, number
from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.labelling.runner import Item, require

_GENERATION: dict[str, Any] = {"depth": (1, 4), "error_rate": 0.3, "distractors": 3}
_MOST_DEPTH = 1000

_FIELDS = ("steps", "hypothesis_formula", "facts_formula", "proof_label", "world_assump_label")


def configure(parser: ArgumentParser) -> None:
    options.add_inputs(parser, "FoVer's formal-logic rows, or FLD's problems with --policy", required=False)
    parser.add_argument(
        "--verdict",
        choices=("steps", "gold"),
        default="steps",
        help="the final answer must follow from the steps before it (default), or be the gold answer",
    )
    parser.add_argument("--samples", type=at_least(1), metavar="N", help="the policy's proofs a problem (default: 1)")
    add = parser.add_argument_group("generated problems").add_argument
    add("--generate", type=at_least(1), metavar="N", help="make N problems with proofs, in place of INPUT")
    add("--depth", type=_depth, metavar="N[-M]", help="a proof's steps before its final answer (default: 1-4)")
    add(
        "--error-rate",
        type=number("from 0 to 1", lambda value: 0 <= value <= 1),
        metavar="P",
        help="the chance of an error in a step that cites a rule, and in the answer (default: 0.3)",
    )
    add("--distractors", type=at_least(0), metavar="N", help="facts that the proof does not need (default: 3)")
    options.add_run_options(parser, time_limit=300)
    options.add_policy_options(parser, max_tokens=1024)


def run(arguments: Namespace, ledger: Ledger) -> None:
    require("z3", "z3", "lark")
    from prmtrain.labelling.logic.labeller import Generation, Logic, read_item

    given = {name: value for name in _GENERATION if (value := getattr(arguments, name)) is not None}
    sampled = arguments.policy is not None
    if bool(arguments.inputs) == bool(arguments.generate):
        raise InputError("give either INPUT or --generate N.")
    if given and not arguments.generate:
        raise InputError(f"--{next(iter(given)).replace('_', '-')} has no effect without --generate.")
    if sampled and "error_rate" in given:
        raise InputError("--error-rate has no effect with --policy, which writes the proofs.")
    if arguments.samples and not sampled:
        raise InputError("--samples has no effect without --policy.")
    if arguments.generate:
        options.refuse_row_options(arguments, "--generate")
        if sampled:
            given["error_rate"] = 0.0
        generation = Generation(**(_GENERATION | given))
        items = [Item(f"logic-{arguments.seed}-{at}", at, f"problem {at}") for at in range(arguments.generate)]
    else:
        generation, items = (
            None,
            options.read_items(arguments, ledger, lambda row: read_item(row, sampled=sampled), _FIELDS),
        )
    policy, samples = options.policy_settings(arguments), (arguments.samples or 1) if sampled else None
    options.label(Logic(arguments.verdict, generation, policy, samples, arguments.time_limit), items, arguments, ledger)


def _depth(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= _MOST_DEPTH:
        raise ArgumentTypeError(f"{text!r} is not a depth from 1 to {_MOST_DEPTH}, such as 3 or 2-5")
    return int(found[1]), int(found[2] or found[1])
