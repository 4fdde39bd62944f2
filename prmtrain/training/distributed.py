"""The differences between DDP, DeepSpeed and FSDP, and the settings that each needs in order to follow the recipe."""

import os
from importlib.util import find_spec
from typing import Any, Literal

import torch
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.trainer_utils import unwrap_peft_model

from prmtrain import compat
from prmtrain.config.recipe import BaseModelSection
from prmtrain.errors import InputError
from prmtrain.model.backbone import text_model
from prmtrain.model.heads.base import head_modules
from prmtrain.model.source import ModelSource
from prmtrain.runtime import launch


def launched_with(name: str) -> bool:
    """Return whether `accelerate launch` was configured for this strategy: `deepspeed` or `fsdp`."""
    return os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true"


def start_deepspeed(device: torch.device) -> None:
    """Check that DeepSpeed can run, and on CPUs join the ranks through it. Call it before building the arguments."""
    if find_spec("deepspeed") is None:
        raise InputError("DeepSpeed is not installed: pip install deepspeed")
    if "LOCAL_RANK" not in os.environ:
        raise InputError("DeepSpeed needs a launcher: accelerate launch --config_file configs/zero2.yaml -m prmtrain")
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        compat.skip_deepspeed_shared_memory()
        deepspeed.init_distributed("gloo")


def adjust(arguments: TrainingArguments) -> None:
    """Correct the settings of DeepSpeed or FSDP in place.

    Call it after building the arguments and before loading the model. Their defaults would ignore parts of the recipe,
    lose precision or waste memory.
    """
    if (plugin := arguments.deepspeed_plugin) is not None:
        config = plugin.deepspeed_config
        save_whole_model(arguments)
        keep_optimiser(arguments)
        config.setdefault("gradient_clipping", "auto")  # else train.max_grad_norm is not applied
        if arguments.bf16 and plugin.zero_stage > 0:  # else a step's passes are summed in bf16; stage 0 refuses this
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        if offloads(arguments, "optimizer") and torch.get_num_threads() == 1:  # as torchrun leaves it
            cores = len(os.sched_getaffinity(0)) // launch.size_on_node()
            torch.set_num_threads(max(cores, 1))  # Adam runs on these
    elif _uses_fsdp(arguments):
        # Between passes FSDP would otherwise hold every gradient unsharded.
        settings: Any = arguments.accelerator_config
        settings.gradient_accumulation_kwargs = {
            "sync_each_batch": True,
            **(settings.gradient_accumulation_kwargs or {}),
        }
        compat.shard_on_cpus(arguments)


def freeze_towers(model: PreTrainedModel, arguments: TrainingArguments) -> None:
    """Under FSDP, freeze a stock class's vision and audio towers, and any adapters on them.

    Text gives them no gradient, and FSDP cannot resume if a trainable weight has no state in the optimiser.
    """
    if _uses_fsdp(arguments) and model.config.get_text_config() is not model.config:
        bare = unwrap_peft_model(model)
        used = {weight for part in (text_model(bare), *head_modules(bare).values()) for weight in part.parameters()}
        for weight in set(bare.parameters()) - used:
            weight.requires_grad_(False)


def keep_optimiser(arguments: TrainingArguments) -> None:
    """Stop DeepSpeed's offloading from silently putting Adam in place of another optimiser."""
    if (plugin := arguments.deepspeed_plugin) is not None and not arguments.optim.startswith("adamw_torch"):
        plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False


def save_whole_model(arguments: TrainingArguments) -> None:
    """Make ZeRO-3 gather the weights when a model is saved. By default it leaves shards that nothing can load."""
    if (plugin := arguments.deepspeed_plugin) is not None:
        plugin.deepspeed_config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True


def strategy(arguments: TrainingArguments) -> str:
    """Return how the run is distributed: single, ddp, fsdp, or zero0 to zero3."""
    if arguments.deepspeed_plugin is not None:
        return f"zero{arguments.deepspeed_plugin.zero_stage}"
    if _uses_fsdp(arguments):
        return "fsdp"
    return "ddp" if arguments.world_size > 1 else "single"


def offloads(arguments: TrainingArguments, what: Literal["optimizer", "param"]) -> bool:
    """Return whether DeepSpeed keeps the optimiser's state, or the weights, in the host's memory or on disk."""
    zero = arguments.deepspeed_plugin.deepspeed_config["zero_optimization"] if arguments.deepspeed_plugin else {}
    return zero.get(f"offload_{what}", {}).get("device") in ("cpu", "nvme")


def half_precision(arguments: TrainingArguments) -> torch.dtype | None:
    """Return the dtype of mixed precision, or None if it is off."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(arguments.mixed_precision)


def is_plain(arguments: TrainingArguments) -> bool:
    """Return whether the run uses neither DeepSpeed nor FSDP."""
    return strategy(arguments) in ("single", "ddp")


def shards_weights(arguments: TrainingArguments) -> bool:
    """Return whether each rank holds only a part of the weights."""
    return strategy(arguments) in ("zero3", "fsdp")


def weights_dtype(model: BaseModelSection, source: ModelSource, arguments: TrainingArguments) -> torch.dtype:
    """Return the dtype in which to load the weights: the recipe's, or else fp32.

    Under DeepSpeed with bf16 the default is bf16. It casts the model in any case, and an fp32 copy could fill the GPU
    first.
    """
    cast = arguments.deepspeed_plugin is not None and arguments.bf16 and source.is_stored
    dtype: torch.dtype = getattr(torch, model.dtype or ("bfloat16" if cast else "float32"))
    return dtype


def may_skip_weights(config: PreTrainedConfig) -> bool:
    """Return whether a pass can leave weights unused, as in a multimodal model or a mixture of experts.

    DDP must then search for those weights after every pass, at some cost.
    """
    return config.get_text_config() is not config or any("expert" in key for key in config.to_dict())


def _uses_fsdp(arguments: TrainingArguments) -> bool:
    return launched_with("fsdp") or bool(arguments.fsdp)
