"""What must stay the same for a resumed run to be the run that was stopped."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from prmtrain.errors import InputError
from prmtrain.model.load import ModelSource
from prmtrain.training import backend
from prmtrain.training.arguments import RunArguments
from prmtrain.training.checkpoints import Checkpoint

# The names in a fingerprint are stored in checkpoints, so they must not change.
PACKS = "the packs (data, tokenizer, template or packing)"
ROWS = "the rows (data, tokenizer or template)"
# These set the order of the data, or are restored from a checkpoint whatever the recipe says.
_FIXED_ARGUMENTS = (
    "seed",
    "data_seed",
    "optim",
    "learning_rate",
    "lr_scheduler_type",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "metric_for_best_model",
    "greater_is_better",
)


@dataclass(frozen=True)
class Fingerprint:
    fixed: dict[str, Any]
    causes: dict[str, Any]  # what the packs or rows were made from; these may change as long as the result does not

    def stored(self) -> dict[str, Any]:
        values: dict[str, Any] = json.loads(json.dumps({"fingerprint": self.fixed, "causes": self.causes}))
        return values

    def check(self, checkpoint: Checkpoint) -> None:
        changed, causes = (_changed(checkpoint.seal.get(part, {}), now) for part, now in self.stored().items())
        if causes and {PACKS, ROWS} & set(changed):
            changed = [name for name in dict.fromkeys([*causes, *changed]) if name not in (PACKS, ROWS)]
        if changed:
            raise InputError(
                f"cannot resume from {checkpoint.folder}: {' and '.join(changed)} changed. "
                "Undo that, or set train.output_dir to a new folder."
            )


def of_run(
    arguments: RunArguments, source: ModelSource, fixed: Mapping[str, Any], causes: Mapping[str, Any]
) -> Fingerprint:
    tokenizer = source.tokenizer
    common = {
        "the base model": source.identity,
        "the tokenizer": digest([json.dumps(sorted(tokenizer.get_vocab().items())).encode()]),
        "the number of processes": arguments.world_size,
        "the sharding": backend.strategy(arguments),
        **{f"train.{key}": getattr(arguments, key) for key in _FIXED_ARGUMENTS},
    }
    return Fingerprint({**fixed, **common}, {**causes, "the tokenizer": tokenizer_digest(tokenizer)})


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """All that decides how a text is split."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    return digest([json.dumps([rules, tokenizer.special_tokens_map], sort_keys=True).encode()])


def digest(parts: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """An earlier release may have stored fewer names."""
    return [name for name, value in new.items() if name in old and old[name] != value]
