"""Tune a language model on worked solutions, to be a policy or the base of a PRM."""

from argparse import ArgumentParser, Namespace

from prmtrain.commands.recipes import add_recipe_arguments, given_recipe
from prmtrain.config.load import SFT_FILE, load_sft_recipe
from prmtrain.files import show


def configure(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, SFT_FILE)


def run(arguments: Namespace) -> None:
    recipe = given_recipe(arguments, load_sft_recipe)

    from prmtrain.training.report import describe_run
    from prmtrain.training.sft import tune

    if (metrics := tune(recipe)) is None:
        return
    show(describe_run(metrics, recipe.train.output_dir))
