"""The batch and the schedule of a recipe that does not state them. `docs/defaults.md` gives the rule in words.

They follow from the training data and the model, and never from the number of ranks or the kind of device.
"""

import math

from transformers import PreTrainedConfig

from prmtrain.config.recipe import Recipe, TrainSection
from prmtrain.config.section import flatten
from prmtrain.data.pipeline import Packed
from prmtrain.errors import InputError
from prmtrain.model.source import ModelSource
from prmtrain.packing.sizes import usual_labels_per_step

CHOSEN_KEYS = (
    "packing.max_tokens",
    "packing.branch_tokens",
    "train.packs_per_step",
    "train.num_train_epochs",
    "train.learning_rate",
    "train.warmup_steps",
)

_ENOUGH_STEPS, _MOST_EPOCHS = 500, 3
_RATE, _AT_WIDTH = 1e-4, 576


def complete(recipe: Recipe, data: Packed, source: ModelSource) -> Recipe:
    """Return the recipe with all of `CHOSEN_KEYS` filled in."""
    train, packs, adapts = recipe.train, len(data.sizes), recipe.lora.r is not None or source.adapter is not None
    per_step = _packs_per_step(train, data.summary["labelled_steps"], packs)
    rate = learning_rate(source.config, adapts=adapts)
    per_epoch = math.ceil(packs / per_step)
    epochs = train.num_train_epochs
    if epochs is None:
        epochs = 1.0 if train.max_steps >= 0 else float(min(math.ceil(_ENOUGH_STEPS / per_epoch), _MOST_EPOCHS))
    steps = train.max_steps if train.max_steps >= 0 else math.ceil(epochs * per_epoch)
    chosen = {
        "packs_per_step": per_step,
        "num_train_epochs": epochs,
        "learning_rate": rate if train.learning_rate is None else train.learning_rate,
        "warmup_steps": (train.model_extra or {}).get("warmup_steps", steps // 10 + train.head_warmup_steps),
    }
    sections = {"packing": recipe.packing.model_copy(update=data.limits), "train": train.model_copy(update=chosen)}
    return recipe.model_copy(update=sections)


def as_begun(recipe: Recipe, stored: Recipe) -> Recipe:
    """Fill a resumed run's open keys with the values that it began with, whatever the rule says today."""
    begun, now = ({"train.warmup_steps": 0} | flatten(stored.model_dump()), flatten(recipe.model_dump()))
    kept = [key for key in CHOSEN_KEYS if now.get(key) is None]
    if recipe.train.labels_per_step not in (None, stored.train.labels_per_step):  # a new batch, not the one it had
        kept = [key for key in kept if key not in CHOSEN_KEYS[:3]]
    for section, key in (each.split(".") for each in kept):
        filled = getattr(recipe, section).model_copy(update={key: begun[f"{section}.{key}"]})
        recipe = recipe.model_copy(update={section: filled})
    return recipe


def learning_rate(config: PreTrainedConfig, *, adapts: bool) -> float:
    """Return the default rate. It falls with the square of the width: 1e-4 at 135M weights, about 2e-6 at 7B."""
    width = getattr(config.get_text_config(), "hidden_size", _AT_WIDTH)
    rate = _RATE * (_AT_WIDTH / width) ** 2
    rate = min(max(10 * rate, 1e-4), 1e-3) if adapts else min(max(rate, 1e-6), 1e-3)
    return float(f"{rate:.1e}")


def _packs_per_step(train: TrainSection, labels: int, packs: int) -> int:
    exact = max(min((train.labels_per_step or usual_labels_per_step(labels)) / labels, 1) * packs, 1)
    if train.labels_per_step is None:  # a power of two divides among the usual numbers of GPUs
        return train.packs_per_step or int(2 ** round(math.log2(exact)))
    if train.packs_per_step not in (None, round(exact)):
        raise InputError(
            f"train.labels_per_step={train.labels_per_step} is {round(exact)} packs of this data, but "
            f"train.packs_per_step is {train.packs_per_step}. Set one of the two to null."
        )
    return round(exact)
