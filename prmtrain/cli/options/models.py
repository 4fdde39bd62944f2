"""The arguments that say how a PRM is read, for the commands that load one."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from prmtrain.cli.options.values import given_text
from prmtrain.config.recipe import ModelFormat, ModelSection, Recipe, unescaped
from prmtrain.data.formats.conversations import fover_instruction
from prmtrain.data.sources import Listing

if TYPE_CHECKING:
    from prmtrain.model.published import SavedPRM
    from prmtrain.scoring.scorer import MarkerScorer

SCORING_KEYS = (
    *("packing", "data.prm800k", "data.on_invalid"),
    *(f"model.{key}" for key in ("dtype", "revision", "attn_implementation", "trust_remote_code")),
)


def add_model_arguments(parser: ArgumentParser, *, serves: bool = True) -> None:
    parser.add_argument("--model-format", choices=get_args(ModelFormat), help="of a published PRM (default: detected)")
    parser.add_argument(
        "--model-separator", metavar="TEXT", help=r"the step_separator of a TRL or axolotl PRM (default: '\n')"
    )
    parser.add_argument("--instruction", metavar="TEXT", help="a FoVer model's task, or @FILE to read it from a file")
    if serves:
        parser.add_argument("--server", metavar="URL", help="score through a vLLM server that has the model")


def saved_prms(
    names: Sequence[str], arguments: Namespace, settings: ModelSection, inputs: Sequence[Listing] = ()
) -> list["SavedPRM"]:
    """Open and check the models, without their weights. A flag that suits only some of them goes to those."""
    from prmtrain.encoding.templates import FOVER_INSTRUCTION
    from prmtrain.model.published import SavedPRM

    text = arguments.instruction
    if text is not None and text.startswith("@"):
        text = given_text(text).removesuffix("\n")
    options = settings.model_dump(include={"revision", "trust_remote_code"})
    models = [SavedPRM(name, format=arguments.model_format, **options) for name in names]
    for saved in [saved for saved in models if saved.takes_instruction] or models:
        saved.instruction = text
        if saved.format == "fover" and text is None:
            files = (table for listing in inputs for table in listing.tables if table.file and table.file.is_file())
            found = (fover_instruction(next(table.rows(), None)) for table in files)
            saved.instruction = next((each for each in found if each and each != FOVER_INSTRUCTION), None)
    if (separator := arguments.model_separator) is not None:
        for saved in [saved for saved in models if saved.format == "trl"] or models:
            saved.separator = unescaped(separator)
    for saved in models:
        _ = saved.spec  # so that a fault shows before any scoring
    return models


def load_scorer(saved: "SavedPRM", arguments: Namespace, settings: Recipe) -> "MarkerScorer":
    """Return the scorer that the flags ask for. Under a launcher, a local one is shared among the processes."""
    from prmtrain.scoring.local import LocalScorer
    from prmtrain.scoring.vllm import VLLMScorer

    if arguments.server is not None:
        return VLLMScorer(saved, arguments.server)
    return LocalScorer.load(saved, settings.model, settings.packing, shared=True)
