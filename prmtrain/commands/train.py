"""Train a PRM from a recipe."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from prmtrain.commands.recipes import add_recipe_arguments, given_recipe
from prmtrain.config.load import load_recipe
from prmtrain.data import arithmetic
from prmtrain.files import RECIPE_FILE

_DEMONSTRATION = """
This was a demonstration on generated arithmetic; the model knows nothing else. For a real model and PRM800K:

  prmtrain train model.name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=tasksource/PRM800K"""


def configure(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, RECIPE_FILE)


def run(arguments: Namespace) -> None:
    recipe = given_recipe(arguments, load_recipe)
    with redirect_stdout(sys.stderr):  # DeepSpeed and the trackers print their notes
        from prmtrain.training.report import describe_run
        from prmtrain.training.run import train

        if (result := train(recipe)) is None:
            return
    print(describe_run(result.metrics, recipe.train.output_dir))
    if result.example is not None:
        print(f"\nA held-out solution:\n\n{result.example}")
    if [source.path for source in recipe.data.train] == [arithmetic.NAME]:
        print(_DEMONSTRATION)
