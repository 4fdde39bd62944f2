"""Train a PRM from a recipe."""

from argparse import ArgumentParser, Namespace

from prmtrain.commands.recipes import add_recipe_arguments, given_recipe
from prmtrain.config.load import load_recipe
from prmtrain.data import arithmetic
from prmtrain.files import RECIPE_FILE, show

_DEMONSTRATION = """
This was a demonstration on generated arithmetic; the model knows nothing else. For a real model and PRM800K:

  prmtrain train model.name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=tasksource/PRM800K"""


def configure(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, RECIPE_FILE)


def run(arguments: Namespace) -> None:
    recipe = given_recipe(arguments, load_recipe)

    from prmtrain.training.report import describe_run
    from prmtrain.training.run import train

    if (result := train(recipe)) is None:
        return
    show(describe_run(result.metrics, recipe.train.output_dir))
    if result.example is not None:
        show(f"\nA held-out solution:\n\n{result.example}")
    if [source.path for source in recipe.data.train] == [arithmetic.NAME]:
        show(_DEMONSTRATION)
