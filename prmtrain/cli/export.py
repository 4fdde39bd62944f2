"""Write a PRM as a merged, portable model with a card, and check that it scores the same."""

from argparse import ArgumentParser, Namespace
from typing import get_args

from prmtrain.cli.options.models import add_model_arguments, saved_prms
from prmtrain.config.recipe import DType, ModelSection
from prmtrain.runtime.files import show, user_path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a trained or a published PRM: a folder or a Hub id")
    parser.add_argument("--output-dir", required=True, metavar="D", help="a new or an empty folder")
    parser.add_argument("--format", choices=["token-classification", "babelscape"], default="token-classification")
    parser.add_argument("--dtype", choices=get_args(DType), default="float32", help="of the weights (default: float32)")
    add_model_arguments(parser, serves=False)


def run(arguments: Namespace) -> None:
    from prmtrain.scoring.export import export

    (saved,) = saved_prms([arguments.model], arguments, ModelSection())
    gap = export(
        saved, user_path(arguments.output_dir), babelscape=arguments.format == "babelscape", dtype=arguments.dtype
    )
    show(f"Exported to {arguments.output_dir}. Reloaded, its scores differ by at most {gap:.1e}.")
