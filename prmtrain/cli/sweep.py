"""Search a recipe's hyperparameters, from a sweep file in W&B's format."""

from argparse import ArgumentParser, Namespace

from prmtrain.cli.options.values import at_least
from prmtrain.config.load import SWEEP_FILE, bundled_recipes
from prmtrain.errors import InputError
from prmtrain.runtime import launch
from prmtrain.runtime.files import show, user_path


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sweep", metavar="SWEEP", help=f"a YAML file, or: {', '.join(bundled_recipes(SWEEP_FILE))}")
    add("overrides", nargs="*", default=[], metavar="section.key=value", help="for every trial")
    add("--output-dir", required=True, metavar="D", help="the same folder continues a sweep")
    add("--recipe", help="the base recipe (default: the one in the file's `command`)")
    add("--count", type=at_least(1), help="trials in all (default: run_cap, the whole grid, or 20)")
    add("--seed", type=int, help="the seed of the search (default: 0)")
    add("--launch", metavar="CONFIG", help="run trials under `accelerate launch`: a file, or e.g. zero3")
    add("--gpus", metavar="0,1,...", help="run trials side by side on these GPUs")
    add("--gpus-per-trial", type=at_least(1), default=1, metavar="N", help="more than 1 needs --launch")
    add("--retry-failed", action="store_true", help="when continuing, run the failed trials again")


def run(arguments: Namespace) -> None:
    if launch.size() > 1:
        raise InputError("a sweep starts its own trials. Run it without a launcher, and give it --launch CONFIG.")

    from prmtrain.sweep.definition import base_recipe, load_sweep
    from prmtrain.sweep.processes import Launcher
    from prmtrain.sweep.run import run_sweep

    launcher = Launcher.from_options(arguments.launch, arguments.gpus, arguments.gpus_per_trial)
    sweep = load_sweep(arguments.sweep)
    recipe = base_recipe(sweep, arguments.recipe, arguments.overrides)
    if sweep.method == "grid" and arguments.seed is not None:
        raise InputError("--seed has no effect on a grid, which draws nothing at random. A trial's is train.seed.")
    options = {"count": arguments.count, "seed": arguments.seed or 0, "retry_failed": arguments.retry_failed}
    if (report := run_sweep(sweep, recipe, user_path(arguments.output_dir), launcher, **options)) is not None:
        show(report)
