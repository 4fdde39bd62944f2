"""Tune a language model on worked solutions, to be a policy or the base of a PRM."""

from argparse import ArgumentParser, Namespace

from prmtrain.cli.options.recipes import add_recipe_arguments, given_recipe
from prmtrain.config.load import SFT_FILE, load_sft_recipe
from prmtrain.runtime import launch
from prmtrain.runtime.files import show


def configure(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, SFT_FILE)


def run(arguments: Namespace) -> None:
    recipe = given_recipe(arguments, load_sft_recipe)

    from prmtrain.training.sft import tune
    from prmtrain.training.summaries import describe_run

    metrics = tune(recipe)
    if launch.is_first():
        show(describe_run(metrics, recipe.train.output_dir))
