"""The arguments that say how a PRM is read, for the commands that load one."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from prmtrain.commands.texts import given_text
from prmtrain.config.recipe import ModelFormat, Recipe
from prmtrain.data.formats.conversations import fover_instruction
from prmtrain.data.sources import Listing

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


def model_sources(
    names: Sequence[str], arguments: Namespace, settings: Recipe, inputs: Sequence[Listing] = ()
) -> list["ScoringSource"]:
    """An instruction goes to the models that take one, and is a mistake if none does."""
    from prmtrain.encoding.templates import FOVER_INSTRUCTION
    from prmtrain.model.published import ScoringSource

    text = arguments.instruction
    if text is not None and text.startswith("@"):
        text = given_text(text).removesuffix("\n")
    options = settings.model.model_dump(include={"revision", "trust_remote_code"})
    sources = [ScoringSource(name, format=arguments.model_format, **options) for name in names]
    for source in [source for source in sources if source.takes_instruction] or sources:
        source.instruction = text
        if source.format == "fover" and text is None:
            files = (table for listing in inputs for table in listing.tables if table.file and table.file.is_file())
            found = (fover_instruction(next(table.rows(), None)) for table in files)
            source.instruction = next((each for each in found if each and each != FOVER_INSTRUCTION), None)
    for source in sources:
        _ = source.scoring_spec  # so that a fault shows before any scoring
    return sources


def load_prm(source: "ScoringSource", arguments: Namespace, settings: Recipe) -> "PRM":
    from prmtrain.scoring import PRM, LaunchedPRM

    return LaunchedPRM(source, settings) if arguments.server is None else PRM(source, settings, None, arguments.server)
