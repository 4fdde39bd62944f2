"""Check data before training: labels, lengths, repeats, overlap, memory, and what the model will read."""

import json
import logging
from argparse import ArgumentParser, Namespace

from prmtrain.cli.options.inputs import add_input_arguments, given_settings, input_settings, ledger_for
from prmtrain.config.recipe import Recipe, Source
from prmtrain.config.section import validate
from prmtrain.errors import InputError
from prmtrain.runtime.files import show, user_path

logger = logging.getLogger(__name__)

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
_TRAIN_KEYS = ("bf16", "optim", "activation_checkpointing", "labels_per_step", "packs_per_step")


def configure(parser: ArgumentParser) -> None:
    keys = (*(f"data.{key}" for key in _DATA_KEYS), *(f"train.{key}" for key in _TRAIN_KEYS))
    add_input_arguments(parser, ("model", "lora", "prm", "packing", *keys))
    parser.add_argument("--model", help="a base model or a trained PRM; its weights are not loaded")
    parser.add_argument("--recipe", help="take the model and the settings from this recipe")
    parser.add_argument(
        "--eval", action="append", default=[], metavar="DATA", help="count its problems in the input; may be repeated"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    recipe = input_settings(arguments, arguments.recipe)
    if arguments.recipe is not None:
        recipe = _read_as_in(given_settings(arguments, arguments.recipe), recipe)
    if arguments.model is not None:
        recipe = recipe.with_keys("model", name_or_path=arguments.model)
    if recipe.model.name_or_path is None:
        raise InputError("inspect needs a tokenizer: give --model, or --recipe.")
    held = [validate(Source, {"path": path}, "--eval") for path in arguments.eval]

    from prmtrain.inspection.measure import inspect_data
    from prmtrain.inspection.text import describe_inspection

    with ledger_for(arguments, recipe.data.on_invalid) as ledger:
        report = inspect_data(recipe, held, ledger)
    show(json.dumps(report, indent=2) if arguments.json else describe_inspection(report))


def _read_as_in(stated: Recipe, recipe: Recipe) -> Recipe:
    """An input that is one of the recipe's own sources is read as training would read it, unless a flag differs."""
    (given,) = recipe.data.train
    for source in (*stated.data.train, *stated.data.eval):
        same = user_path(source.path).resolve() == user_path(given.path).resolve()
        if same and given.split in (None, source.split) and given.subset in (None, source.subset):
            logger.info("Reading %s as the recipe's source states.", given.path)
            source = source.model_copy(update=given.model_dump(exclude_defaults=True))
            return recipe.with_keys("data", train=(source,))
    return recipe
