"""Search a recipe's hyperparameters, from a sweep file in W&B's format."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from prmtrain.config.load import SWEEP_FILE, bundled_recipes
from prmtrain.errors import InputError
from prmtrain.runtime import launch
from prmtrain.runtime.files import show, user_path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="SWEEP", help=f"a YAML file, or: {', '.join(bundled_recipes(SWEEP_FILE))}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="section.key=value", help="for every trial")
    parser.add_argument("--output-dir", required=True, metavar="D", help="the same folder continues a sweep")
    parser.add_argument("--recipe", help="the base recipe (default: the one in the file's `command`)")
    parser.add_argument("--count", type=_positive, help="trials in all (default: run_cap, the whole grid, or 20)")
    parser.add_argument("--seed", type=int, default=0, help="of the search (default: 0)")
    parser.add_argument(
        "--launch", metavar="CONFIG", help="run trials under `accelerate launch`: a file, or e.g. zero3"
    )
    parser.add_argument("--gpus", metavar="0,1,...", help="run trials side by side on these GPUs")
    parser.add_argument("--gpus-per-trial", type=_positive, default=1, metavar="N", help="more than 1 needs --launch")
    parser.add_argument("--retry-failed", action="store_true", help="when continuing, run the failed trials again")


def run(arguments: Namespace) -> None:
    if launch.size() > 1:
        raise InputError("a sweep starts its own trials. Run it without a launcher, and give it --launch CONFIG.")

    from prmtrain.sweep.definition import base_recipe, load_sweep
    from prmtrain.sweep.processes import Launcher
    from prmtrain.sweep.run import run_sweep

    launcher = Launcher.from_options(arguments.launch, arguments.gpus, arguments.gpus_per_trial)
    sweep = load_sweep(arguments.sweep)
    recipe = base_recipe(sweep, arguments.recipe, arguments.overrides)
    options = {key: getattr(arguments, key) for key in ("count", "seed", "retry_failed")}
    if (report := run_sweep(sweep, recipe, user_path(arguments.output_dir), launcher, **options)) is not None:
        show(report)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
