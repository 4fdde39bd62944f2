"""Check data before training: labels, lengths, repeats, overlap, memory, and what the model will read."""

import json
from argparse import ArgumentParser, Namespace

from prmtrain.commands.inputs import add_input_arguments, input_settings
from prmtrain.config.recipe import Source
from prmtrain.config.section import validate
from prmtrain.errors import InputError

_DATA_KEYS = (
    "neutral",
    "last_step_only",
    "balance_last_step",
    "outcome_only",
    "seed",
    "max_length",
    "on_overlong",
    "on_invalid",
    "prm800k",
)
_MEMORY_KEYS = ("bf16", "optim", "activation_checkpointing")


def configure(parser: ArgumentParser) -> None:
    keys = (*(f"data.{key}" for key in _DATA_KEYS), *(f"train.{key}" for key in _MEMORY_KEYS))
    add_input_arguments(parser, ("model", "lora", "prm", "packing", *keys))
    parser.add_argument("--model", help="a base model or a trained PRM; its weights are not loaded")
    parser.add_argument("--recipe", help="take the model and the settings from this recipe")
    parser.add_argument(
        "--eval", action="append", default=[], metavar="DATA", help="count its problems in the input; may be repeated"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    recipe = input_settings(arguments, arguments.recipe)
    if arguments.model is not None:
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"name_or_path": arguments.model})})
    if recipe.model.name_or_path is None:
        raise InputError("inspect needs a tokenizer: give --model, or --recipe.")
    held = [validate(Source, {"path": path}, "--eval") for path in arguments.eval]

    from prmtrain.training.inspection import inspect_data
    from prmtrain.training.inspection_text import describe_inspection

    report = inspect_data(recipe, held)
    print(json.dumps(report, indent=2) if arguments.json else describe_inspection(report))
