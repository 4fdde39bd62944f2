"""Check this machine, or this launch, before a long run: devices, versions, collectives, gradients, memory, speed."""

import json
from argparse import ArgumentParser, Namespace

from prmtrain.cli.options.recipes import add_recipe_arguments, given_recipe
from prmtrain.config.load import RECIPE_FILE, load_recipe
from prmtrain.errors import InputError
from prmtrain.runtime import launch
from prmtrain.runtime.files import show


def configure(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, RECIPE_FILE)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    recipe = load_recipe(None) if arguments.recipe is None else given_recipe(arguments, load_recipe)

    from prmtrain.doctor import describe, examine

    report = examine(recipe)
    if launch.is_first() or "device" in report["faults"]:  # then the first is still waiting for this process
        show(json.dumps(report, indent=2) if arguments.json else describe(report))
    if report["faults"]:
        raise InputError(" ".join(f"The {check} check failed: {fault}" for check, fault in report["faults"].items()))
