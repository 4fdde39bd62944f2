"""The arguments that say how a PRM is read, for the commands that load one."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from prmtrain.config.recipe import ModelFormat, Recipe
from prmtrain.data.formats.stepwise import fover_instruction
from prmtrain.data.sources import Listing
from prmtrain.files import user_path

if TYPE_CHECKING:
    from prmtrain.model.published import ScoringSource
    from prmtrain.scoring import PRM

SCORING_KEYS = (
    *("packing", "data.prm800k", "data.on_invalid"),
    *(f"model.{key}" for key in ("dtype", "revision", "attn_implementation", "trust_remote_code")),
)


def add_model_arguments(parser: ArgumentParser, *, serves: bool = True) -> None:
    parser.add_argument("--model-format", choices=get_args(ModelFormat), help="of a published PRM (default: detected)")
    parser.add_argument("--instruction", metavar="TEXT", help="a FoVer model's task, or @FILE to read it from a file")
    if serves:
        parser.add_argument("--server", metavar="URL", help="score through a vLLM server that has the model")


def model_source(name: str, arguments: Namespace, settings: Recipe, inputs: Sequence[Listing] = ()) -> "ScoringSource":
    from prmtrain.model.published import ScoringSource

    text = arguments.instruction
    if text is not None and text.startswith("@"):
        text = user_path(text[1:]).read_text(encoding="utf-8", errors="replace").removesuffix("\n")
    options = settings.model.model_dump(include={"revision", "trust_remote_code"})
    source = ScoringSource(name, format=arguments.model_format, instruction=text, **options)
    if source.format == "fover" and text is None:
        files = (table for listing in inputs for table in listing.tables if table.file and table.file.is_file())
        source.instruction = next(filter(None, (fover_instruction(next(table.rows(), None)) for table in files)), None)
    _ = source.scoring_spec  # so that a fault shows before any scoring
    return source


def load_prm(source: "ScoringSource", arguments: Namespace, settings: Recipe) -> "PRM":
    from prmtrain.scoring import PRM, LaunchedPRM

    return LaunchedPRM(source, settings) if arguments.server is None else PRM(source, settings, None, arguments.server)
