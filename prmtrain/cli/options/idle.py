"""Refusing a flag that can have no effect, whatever the data, because of the rest of the command line.

These are the rules that several commands share, or that need to know what was typed. A model, a policy, a search method
and a labeller each check their own flags.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from prmtrain.config.load import is_override, load_recipe
from prmtrain.data.ledger import rejects_path
from prmtrain.errors import InputError

_LOCAL_MODEL = ("packing", "model.dtype", "model.attn_implementation", "--cache-tokens")
_MODEL = ("--model-format", "--model-separator", "--instruction", "--server", "--perturb", "model", *_LOCAL_MODEL)


def refuse_idle_flags(arguments: Namespace, words: Sequence[str]) -> None:
    """Raise `InputError` for the first of the typed flags and recipe keys that has no effect, and say why."""
    given = vars(arguments)
    overrides = given.get("overrides", [])
    if arguments.command == "eval":  # it takes them among its inputs
        overrides = [word for word in arguments.inputs if is_override(word) and not Path(word).exists()]
    typed = [word.partition("=")[0] for word in [*(word for word in words if word.startswith("--")), *overrides]]
    for names, reason in _idle(arguments, overrides):
        for name in typed:
            if any(f"{name}.".startswith(f"{each}.") for each in names):
                raise InputError(f"{name} has no effect {reason}.")


def _idle(arguments: Namespace, overrides: list[str]) -> Iterator[tuple[Sequence[str], str]]:
    """Yield flags and keys that would have no effect here, each group with its reason."""
    command, given = arguments.command, vars(arguments)
    if given.get("rejects") is not None and not _skips(arguments, overrides):
        rejects_path(arguments.rejects, given.get("output"))  # a fault of the path itself comes first
        yield ["--rejects"], "without --on-invalid skip, since a bad row then stops the command"
    if command in ("eval", "search") and not arguments.model:
        yield _MODEL, "without --model"
    if given.get("server") is not None:
        yield _LOCAL_MODEL, "with --server, since the server runs the model"
    if given.get("temperature") == 0:
        yield ["--top-p"], "at --temperature 0, which always takes the likeliest token"
        if command == "search":
            yield ["--seed"], "at --temperature 0, since nothing is then drawn at random"
    if command == "inspect" and arguments.model is not None:
        yield ["model.name_or_path"], "with --model, which names the model"
    if command == "sweep" and arguments.gpus is None and arguments.gpus_per_trial == 1:
        yield ["--gpus-per-trial"], "without --gpus"
    checks_proofs = command == "label" and arguments.labeller.name in ("logic", "isabelle")
    if checks_proofs and not (arguments.policy or arguments.generate):
        yield ["--seed"], "on given proofs, since nothing is drawn at random to check them"


def _skips(arguments: Namespace, overrides: list[str]) -> bool:
    if arguments.on_invalid is not None:
        return bool(arguments.on_invalid == "skip")
    stated = [word for word in overrides if word.startswith("data")]
    return load_recipe(getattr(arguments, "recipe", None), stated).data.on_invalid == "skip"
