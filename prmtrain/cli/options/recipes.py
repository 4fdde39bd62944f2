"""The arguments that `train` and `sft` have in common: a recipe and its overrides."""

import os
import re
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from prmtrain.config.load import SFT_FILE, as_overrides, bundled_recipes, is_override, read_yaml
from prmtrain.config.recipe import BaseTrainSection, Recipe, SFTRecipe
from prmtrain.config.section import Section, dotted_keys, key_advice
from prmtrain.errors import InputError

RecipeT = TypeVar("RecipeT", Recipe, SFTRecipe)


def add_recipe_arguments(parser: ArgumentParser, file: str) -> None:
    """Add RECIPE and the overrides, and end the help with the keys. `file` is the name of this kind of recipe."""
    names = ", ".join(bundled_recipes(file))
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help=f"a YAML file, or: {names}")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="recipe keys; a later one wins"
    )
    parser.epilog = _describe_keys(SFTRecipe if file == SFT_FILE else Recipe)  # argparse leaves a % here as it is
    parser.formatter_class = RawDescriptionHelpFormatter


def _describe_keys(schema: type[Section]) -> str:
    """Return a line for each key, with its default and the first sentence of its help."""
    lines = ["recipe keys, with their defaults (null is either off, or chosen for you):"]
    for key, field in dotted_keys(schema).items():
        if not isinstance(field.default, Section) and not key.startswith("data.eval."):  # they repeat data.train's
            setting = key if field.is_required() else as_overrides({key: field.default})[0]
            sentence = re.split(r"(?<=\.)\s", field.description or "")[0]
            lines.append(f"  {setting:<36}  {sentence}")
    return "\n".join([*lines, "", "Other fields of transformers' TrainingArguments go under train, as in train.optim."])


def refuse_flags(parser: ArgumentParser, command: str, words: Sequence[str]) -> None:
    """Name our key for each flag of a command line that was written for another trainer. No value is repeated."""
    flags = [word.partition("=")[0] for word in words if word.startswith("--") and word != "--"]
    if command not in ("train", "sft") or not flags or "--help" in flags or "-h" in words:
        return
    known = list(dotted_keys(Recipe if command == "train" else SFTRecipe))
    advice = {flag: f"Write {flag[2:]}=VALUE." if "." in flag else key_advice(flag[2:], known) for flag in flags}
    lines = [f"  {flag}: {text or 'No key is like it.'}" for flag, text in advice.items()]
    parser.error("settings are written section.key=value, not as flags.\n" + "\n".join(lines))


def given_recipe(arguments: Namespace, load: Callable[[str | None, Sequence[str]], RecipeT]) -> RecipeT:
    name: str | None = arguments.recipe
    overrides: list[str] = arguments.overrides
    if name is None:
        raise InputError(f"give a recipe or overrides. To see it work: prmtrain {arguments.command} quickstart")
    if is_override(name) and not Path(name).is_file():
        overrides, name = [name, *overrides], None
    if os.environ.get("WANDB_SWEEP_ID") and (run := os.environ.get("WANDB_RUN_ID")):
        overrides = _with_agent_parameters(overrides)
        overrides += _as_agent_trial(load(name, overrides).train, run)
    return load(name, overrides)


def _with_agent_parameters(overrides: list[str]) -> list[str]:
    """Taken from the agent's file. Its command line spells them as Python does, which loses `null` and groups."""
    path = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    stored = read_yaml(path) if path.is_file() else {}
    given = {key: entry["value"] for key, entry in stored.items() if isinstance(entry, dict)}
    return [*(text for text in overrides if text.partition("=")[0] not in given), *as_overrides(given)]


def _as_agent_trial(train: BaseTrainSection, run: str) -> list[str]:
    """A trial of `wandb agent` reports to W&B, and gets a folder of its own."""
    named = (train.model_extra or {}).get("report_to") or []
    trackers = {*([named] if isinstance(named, str) else named), "wandb"} - {"none"}
    report_to = "all" if "all" in trackers else sorted(trackers)
    return as_overrides({"train.report_to": report_to, "train.output_dir": str(Path(train.output_dir, run))})
