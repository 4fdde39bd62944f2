"""The arguments that the commands which read traces have in common."""

from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager
from typing import get_args

from prmtrain.commands.fields import add_field_arguments, field_options
from prmtrain.config.load import load_recipe
from prmtrain.config.recipe import FormatName, OnInvalid, Recipe, Source
from prmtrain.config.section import validate
from prmtrain.data import rejects
from prmtrain.errors import InputError


def add_input_arguments(parser: ArgumentParser, keys: tuple[str, ...]) -> None:
    """`keys` are the recipe keys, or whole sections, that the command takes as overrides."""
    parser.add_argument("input", metavar="INPUT", help="a data file, a glob, a folder, a Hub data set, or - for stdin")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help=f"recipe keys under: {', '.join(keys)}"
    )
    parser.add_argument("--format", choices=get_args(FormatName), help="the input's format (default: detected)")
    parser.add_argument("--split", help="the split of a Hub data set (default: train, or the only one)")
    parser.add_argument("--subset", help="the subset (configuration) of a Hub data set")
    add_bad_row_arguments(parser)
    add_field_arguments(parser)
    parser.set_defaults(keys=keys)


def add_bad_row_arguments(parser: ArgumentParser, default: OnInvalid | None = None) -> None:
    add = parser.add_argument
    add("--on-invalid", choices=get_args(OnInvalid), default=default, help="what a bad row does (default: error)")
    add("--rejects", metavar="FILE", help="where skipped rows go (default: with the output, or a temporary file)")


def recording_rejects(arguments: Namespace) -> AbstractContextManager[None]:
    given = vars(arguments)
    if "rejects" not in given:  # a run saves them in its own folder
        return rejects.recording(None, None, None, ())
    inputs = [given["input"]] if "input" in given else given.get("inputs", [])
    return rejects.recording(given["rejects"], given.get("output"), given.get("output_dir"), inputs)


def given_settings(arguments: Namespace, recipe_name: str | None = None) -> Recipe:
    flags = [] if arguments.on_invalid is None else [f"data.on_invalid={arguments.on_invalid}"]
    recipe = load_recipe(recipe_name, [*arguments.overrides, *flags])
    for key in (override.partition("=")[0] for override in arguments.overrides):
        if not any(f"{key}.".startswith(f"{taken}.") for taken in arguments.keys):
            raise InputError(f"{key} has no effect on `{arguments.command}`, which takes {', '.join(arguments.keys)}.")
    return recipe


def input_settings(arguments: Namespace, recipe_name: str | None = None) -> Recipe:
    """The settings as a recipe whose one training source is the input."""
    recipe = given_settings(arguments, recipe_name)
    given = {"path": arguments.input, "format": arguments.format, "split": arguments.split, "subset": arguments.subset}
    data = {"train": (validate(Source, given | field_options(arguments), "INPUT"),), "eval": (), "eval_fraction": 0.0}
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=data)})
