"""Train a PRM from a recipe."""

from argparse import ArgumentParser, Namespace
from typing import Any

from prmtrain.cli.options.recipes import add_recipe_arguments, given_recipe
from prmtrain.config.load import RECIPE_FILE, load_recipe
from prmtrain.data import demo_task
from prmtrain.runtime import launch
from prmtrain.runtime.files import show

_DEMONSTRATION = """
This was a demonstration on generated arithmetic; the model knows nothing else. For a real model and PRM800K:

  prmtrain train model.name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=tasksource/PRM800K"""


def configure(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, RECIPE_FILE)


def run(arguments: Namespace) -> None:
    recipe = given_recipe(arguments, load_recipe)

    from transformers import TrainerCallback

    from prmtrain.runtime.hardware import reuse_freed_memory
    from prmtrain.training.summaries import describe_run
    from prmtrain.training.train import train

    class TuneAllocator(TrainerCallback):
        """The change cannot be undone, so only the command makes it, and `train` does not."""

        def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
            reuse_freed_memory(args.device)

    result = train(recipe, callbacks=[TuneAllocator()])
    if not launch.is_first():
        return
    show(describe_run(result.metrics, recipe.train.output_dir))
    if result.example is not None:
        show(f"\nA held-out solution:\n\n{result.example}")
    if [source.path for source in recipe.data.train] == [demo_task.NAME]:
        show(_DEMONSTRATION)
