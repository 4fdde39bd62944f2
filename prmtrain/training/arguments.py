"""Turning the recipe's `train` section into `TrainingArguments`.

Keys that the section does not declare are passed on, after a check of their names and types, which a dataclass does not
make. Fields that would interfere with our batches or our loss are refused.
"""

import dataclasses
import json
import logging
import math
import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import TrainingArguments
from transformers.integrations.integration_utils import get_reporting_integration_callbacks

from prmtrain import compat
from prmtrain.config.recipe import BaseTrainSection, Recipe
from prmtrain.config.section import Section, check_unchanged, dotted_keys, unknown_key
from prmtrain.errors import InputError, brief, first_line
from prmtrain.runtime import launch, ranks
from prmtrain.runtime.files import user_path
from prmtrain.runtime.hardware import prefers_bf16
from prmtrain.training import distributed
from prmtrain.training.steps import passes_per_step

logger = logging.getLogger(__name__)

_OWN_LOSS = "prmtrain computes its own loss and metrics"
# Fields that would break the batches or the loss, or that would do nothing.
_BATCHING = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "auto_find_batch_size",
    "dataloader_drop_last",
    "remove_unused_columns",
    "train_sampling_strategy",
)
_REFUSED = {
    "average_tokens_across_devices": _OWN_LOSS,
    "label_names": _OWN_LOSS,
    "label_smoothing_factor": f"{_OWN_LOSS}; use soft labels, or a loss of your own as `objective` or prm.loss",
    "resume_from_checkpoint": "use train.resume=true",
    "hub_token": "the recipe is saved with the model; set HF_TOKEN in the environment",
}
_LEVEL = Literal["detail", "debug", "info", "warning", "error", "critical", "passive"]
_ANNOTATIONS = {"fsdp": bool | str | None, "log_level": _LEVEL, "log_level_replica": _LEVEL}  # in place of plain `str`
_FILES = ("deepspeed", "fsdp_config", "accelerator_config")  # each a mapping, or the path of a JSON file


@dataclasses.dataclass
class RunArguments(TrainingArguments):
    """`TrainingArguments` with prmtrain's own settings. An item is a pack, or a row in supervised tuning."""

    items_per_step: int = 1
    items_per_pass: int = 1
    kept_checkpoints: int | None = None  # Trainer's own limit removes old checkpoints before the new one is complete
    early_stopping_patience: int | None = None
    early_stopping_threshold: float = 0.0
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)  # by dotted key

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments and the recipe's keys in one mapping, which trackers record as the configuration."""
        values: dict[str, Any] = TrainingArguments.to_dict(self)
        del values["recipe"]
        return values | self.recipe


ArgumentsT = TypeVar("ArgumentsT", bound=RunArguments)


def training_arguments(
    train: BaseTrainSection,
    kind: type[ArgumentsT],
    *,
    metrics: Iterable[str],
    schema: type[Section] = Recipe,
    **fixed: Any,
) -> ArgumentsT:
    """Build the arguments, of class `kind`, from the `train` section. Building them also joins the ranks.

    `metrics` names what evaluation will measure, and is empty without evaluation data. `schema` is the kind of recipe,
    for advice on unknown keys. The fields in `fixed` override all others.
    """
    compat.check(compat.FOR_TRAINING)
    given = checked_extras(train.model_extra or {}, schema)
    device = ranks.own_device(use_cpu=given.get("use_cpu", False))
    half = mixed_precision(given, device)
    per_step, per_pass = train.batch()
    values = {
        "use_cpu": device.type == "cpu",
        "fp16": half == torch.float16,
        "bf16": half == torch.bfloat16,
        "dataloader_pin_memory": False,
        "hub_strategy": "end",
        "logging_steps": 10,
        "logging_nan_inf_filter": False,
        "remove_unused_columns": False,
        "items_per_step": per_step,
        "items_per_pass": per_pass,
        "per_device_train_batch_size": 1,  # our loader makes the batches
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": passes_per_step(per_step, per_pass, launch.size()),
        **train.model_dump(include=set(BaseTrainSection.model_fields) - {"resume"}, exclude_none=True),
        "output_dir": str(user_path(train.output_dir)),
        **_evaluation(train, given, tuple(metrics)),
        **fixed,
    }
    if train.max_steps == 0:  # which Trainer reads as unset
        values |= {"max_steps": -1, "num_train_epochs": 0}
    if "gradient_checkpointing" not in values:
        values.setdefault("activation_checkpointing", False)
    values |= {"kept_checkpoints": values.pop("save_total_limit", None), "enable_jit_checkpoint": False}
    # The best step is always saved, so Trainer's rule that saves and evaluations coincide does not apply.
    load_best = values.pop("load_best_model_at_end")
    if distributed.launched_with("deepspeed") or given.get("deepspeed"):
        distributed.start_deepspeed(device)
    try:
        arguments = kind(**values)
        get_reporting_integration_callbacks(arguments.report_to)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"train: {first_line(error)}") from error
    arguments.load_best_model_at_end = load_best
    distributed.adjust(arguments)
    compat.use_one_gpu(arguments)
    return arguments


def mixed_precision(given: Mapping[str, Any], device: torch.device) -> torch.dtype | None:
    """Return the dtype of mixed precision, or None for none.

    The recipe's choice comes first, and then the launcher's. The default is bf16 on a GPU that has it.
    """
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if given.get("fp16", launcher == "fp16" and not given.get("bf16")):
        return torch.float16
    return torch.bfloat16 if given.get("bf16", launcher == "bf16" or prefers_bf16(device)) else None


def warn_of_idle_devices(arguments: RunArguments, batch_key: str) -> None:
    """Warn if GPUs go unused, or if the batch does not divide among the processes. `batch_key` sets the batch."""
    if arguments.world_size == 1 and arguments.device.type == "cuda" and (found := torch.cuda.device_count()) > 1:
        logger.warning("Training on 1 of the %d GPUs; start with `accelerate launch` to use more.", found)
    if idle := -arguments.items_per_step % arguments.world_size:
        logger.warning("%d of the %d processes wait in each step: raise %s.", idle, ranks.count(), batch_key)


def _evaluation(train: BaseTrainSection, given: dict[str, Any], metrics: tuple[str, ...]) -> dict[str, Any]:
    """Return the given fields with our defaults for evaluating and for keeping the best model, and check them."""
    values = {"eval_strategy": "steps" if metrics else "no", "eval_steps": 0.2 if metrics else None, **given}
    load_best = values.setdefault("load_best_model_at_end", train.early_stopping_patience is not None)
    if load_best or train.early_stopping_patience:
        values["metric_for_best_model"] = given.get("metric_for_best_model") or "loss"
        if values["eval_strategy"] == "no":
            raise InputError("choosing the best model needs evaluation. Set data.eval or data.eval_fraction.")
    if not metrics and (values["eval_strategy"] != "no" or given.get("eval_on_start")):
        raise InputError("the recipe asks for evaluation but has no data for it. Set data.eval or data.eval_fraction.")
    if load_best:
        values = {"save_strategy": values["eval_strategy"], "save_steps": values["eval_steps"] or 500, **values}
        if values["save_strategy"] == "no":
            values["save_strategy"] = "best"
    if (best := values.get("metric_for_best_model")) is not None:
        values["metric_for_best_model"] = name = best.removeprefix("eval_").removeprefix("eval/")
        if metrics and name not in metrics:
            raise InputError(f"train.metric_for_best_model is {best!r}; choose from {', '.join(metrics)}.")
    return values


def checked_extras(extras: Mapping[str, Any], schema: type[Section] = Recipe) -> dict[str, Any]:
    """Return the `train` keys that are passed on to `TrainingArguments`, each converted to its field's type."""
    fields = check_extra_keys(extras, schema)
    return {key: _coerced(key, value, fields[key]) for key, value in extras.items()}


def check_extra_keys(keys: Iterable[str], schema: type[Section] = Recipe) -> dict[str, Any]:
    """Refuse any key that `TrainingArguments` lacks or that we cannot honour, and return the types of its fields."""
    own = list(dotted_keys(schema))
    sizes = " or ".join(key for key in own if key.endswith("_per_step"))
    refused = dict.fromkeys(_BATCHING, f"batches are set by {sizes}") | _REFUSED
    fields: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(TrainingArguments) if field.init}
    fields |= _ANNOTATIONS
    known = [*own, *(f"train.{name}" for name in fields if name not in refused)]
    faults = [
        f"train.{key} cannot be set: {refused[key]}." if key in refused else unknown_key(f"train.{key}", known)
        for key in keys
        if key in refused or key not in fields
    ]
    if faults:
        raise InputError("\n  ".join(faults))
    return fields


def _coerced(key: str, value: Any, annotation: Any) -> Any:
    """Return a value converted to its field's type. Left as text, the `no` of `bf16: no` would switch bf16 on."""
    if key == "report_to" and value is None:
        return "none"
    if key in _FILES and isinstance(value, str) and value.startswith("~"):
        return str(user_path(value))
    plain = json.loads(json.dumps(value))  # numbers without their spelling
    if type(plain) is int and float in (annotation, *typing.get_args(annotation)):
        return plain
    try:
        config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        converted = TypeAdapter(annotation, config=config).validate_python(plain)
        if value is not False:  # for a number it is 0, which switches clipping or a warm-up off
            check_unchanged(value, converted)
    except ValidationError as error:
        raise InputError(f"train.{key} is {brief(value)}. {error.errors()[0]['msg']}.") from None
    except ValueError as error:
        raise InputError(f"train.{key}: {error}") from None
    unclipped = (key, converted) == ("max_grad_norm", math.inf)
    if isinstance(converted, float) and not math.isfinite(converted) and not unclipped:
        raise InputError(f"train.{key} is {brief(value)}, which is not a finite number.")
    return converted
