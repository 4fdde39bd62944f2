"""Estimating the memory that training takes on one device, and from that how many packs fit in one pass.

The estimate follows from the model's shapes, so no weights are loaded. It counts tensors only: not the libraries, the
allocator's overhead, or the buffers of sharding.
"""

import logging
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil
import torch
from transformers import PreTrainedModel

from prmtrain.config.recipe import DEFAULT_MAX_TOKENS, LoraSection, Recipe, TrainSection
from prmtrain.errors import InputError
from prmtrain.model import recurrent
from prmtrain.model.architecture import layer_settings
from prmtrain.model.attention.kernels import CPU_TILE, KEPT_MASK_KEYS
from prmtrain.model.heads.base import Head
from prmtrain.model.source import ModelSource
from prmtrain.packing.forest import build_pack
from prmtrain.packing.spans import PATH_PER_TILE
from prmtrain.runtime import launch, ranks
from prmtrain.runtime.hardware import available_device, prefers_bf16
from prmtrain.training import distributed
from prmtrain.training.arguments import RunArguments, checked_extras
from prmtrain.types import EncodedTrace, Layout, Pack

logger = logging.getLogger(__name__)

SMALLER_MODEL = (
    "Set lora.r, and model.dtype=bfloat16; set model.layers; or shard over more GPUs with configs/zero3.yaml."
)

_FOUR_BIT_BYTES = 0.52  # for each weight, including the scales of its block
_USABLE, _SLACK = 0.8, 1.5  # the share of a device's memory to use, and the margin on a pass's estimate
_MOST_ROOM, _TOKENS_PER_STEP = 2**17, 64
_GPU_PASS, _OTHER_PASS = 16384, 2048  # tokens, beyond which a larger pass is no faster


def estimate_memory(
    source: ModelSource,
    head: Head,
    dtype: str | None,
    lora: LoraSection,
    section: TrainSection,
    packs: Iterable[Pack],
    layout: Layout,
) -> dict[str, Any]:
    """Return the bytes that training takes with the costliest of these packs, part by part. `dtype` is the weights'."""
    model, train = source.outline(head), checked_extras(section.model_extra or {})
    on_gpu = not train.get("use_cpu") and prefers_bf16(available_device())
    stored = 2 if dtype in ("bfloat16", "float16") else 4
    computed = 2 if train.get("fp16") or train.get("bf16", on_gpu) else stored
    recomputes = bool(train.get("activation_checkpointing") or train.get("gradient_checkpointing"))

    total = model.num_parameters()
    adapter = _adapter_weights(model, head, source.adapter or lora.model_dump())
    trained, trained_bytes = (adapter, 4) if adapter else (total, stored)
    quantised = sum(weight.numel() for _, weight in _matrices(model)) if head.spec.base_in_4bit else 0
    device = torch.device("cpu") if train.get("use_cpu") else available_device()
    saved, tokens = max(_activations(pack, layout, model, head, stored, computed, recomputes, device) for pack in packs)
    parts = {
        "weights": (total - quantised) * stored + quantised * _FOUR_BIT_BYTES + adapter * 4,
        "gradients": trained * trained_bytes,
        "optimiser": trained * state_bytes(train.get("optim", "adamw"), trained_bytes),
        "working_copy": (total - quantised) * computed if computed < stored and not recomputes else 0,
        "activations": saved,
    }
    return {
        "total_bytes": sum(map(round, parts.values())),
        "bytes": {name: round(size) for name, size in parts.items()},
        "weights": total,
        "trained_weights": trained,
        "pack_tokens": tokens,
        "bits": 8 * computed,
        "activation_checkpointing": recomputes,
    }


def room_in_tokens(
    recipe: Recipe, source: ModelSource, head: Head, layout: Layout, arguments: RunArguments | None
) -> int:
    """Return the most tokens of one path that a pass has memory for, as a power of two, and at least a usual pack's.

    With `arguments`, every rank must call this, and all get the same number. Without, it is for one device.
    """
    if layout == "prefixes" or recipe.packing.kernel == "dense" or recipe.model.attn_implementation == "eager":
        return DEFAULT_MAX_TOKENS  # these take memory by the square of a path
    ends = np.arange(_TOKENS_PER_STEP, KEPT_MASK_KEYS + 1, _TOKENS_PER_STEP, dtype=np.int32)
    steps, targets = np.arange(len(ends), dtype=np.int32), np.ones((len(ends), 2), np.float32)
    path = build_pack([EncodedTrace(0, np.zeros(KEPT_MASK_KEYS, np.int32), steps, ends - 1, ends, targets)])
    estimate = estimate_memory(source, head, recipe.model.dtype, recipe.lora, recipe.train, [path], layout)
    activations = max(estimate["bytes"]["activations"], 1)
    if arguments is None:
        free = _USABLE * _capacity(available_device()) - (estimate["total_bytes"] - activations)
    else:
        free = min(ranks.gather(_USABLE * _capacity(arguments.device) - _resident(estimate, arguments)))
    tokens = min(max(KEPT_MASK_KEYS * free / (_SLACK * activations), DEFAULT_MAX_TOKENS), _MOST_ROOM)
    return int(2 ** math.floor(math.log2(tokens)))


def packs_per_pass(estimate: dict[str, Any], per_step: int, arguments: RunArguments) -> int:
    """Return how many packs to join in one forward pass: as many as fit, with a step's passes of equal size.

    Every rank must call this, and all get the same number. Large passes matter because the CPU spends about the same
    time on a pass of any size, so with small ones a GPU would wait for it.
    """
    room = _USABLE * _capacity(arguments.device) - _resident(estimate, arguments)
    tokens = _GPU_PASS if arguments.device.type == "cuda" else _OTHER_PASS
    fitting = min(room / (_SLACK * max(estimate["bytes"]["activations"], 1)), tokens / estimate["pack_tokens"])
    share, most = math.ceil(per_step / ranks.count()), max(int(min(ranks.gather(fitting))), 1)
    return math.ceil(share / math.ceil(share / most))


def check_fit(estimate: dict[str, Any], arguments: RunArguments, *, quantised: bool = False) -> None:
    """Refuse a GPU that cannot hold the model with its gradients and optimiser. Call it before loading the weights.

    It only warns where the estimate may be too high: for weights that are stored `quantised`, for an optimiser other
    than AdamW, under FSDP, which may offload, and on a CPU, which may swap.
    """
    needed = _resident(estimate, arguments) - estimate["bytes"]["working_copy"] * distributed.is_plain(arguments)
    fault, capacity = None, _capacity(arguments.device)
    if needed > capacity:
        fault = (
            f"the weights, gradients and optimiser need about {needed / 1e9:,.1f} GB on each device, and "
            f"{arguments.device} has {capacity / 1e9:,.1f} GB. {SMALLER_MODEL}"
        )
    if (fault := ranks.first_fault(fault)) is not None:
        known = arguments.optim in ("adamw_torch", "adamw_torch_fused") and distributed.strategy(arguments) != "fsdp"
        if arguments.device.type == "cuda" and known and not quantised:
            raise InputError(fault)
        logger.warning("This run may run out of memory: %s", fault)


def _capacity(device: torch.device) -> float:
    """Return the bytes of the device's memory that this process can use."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return float(psutil.virtual_memory().total) / launch.size_on_node()


def _resident(estimate: dict[str, Any], arguments: RunArguments) -> float:
    """Return the bytes that stay on one device between passes, after any sharding and offloading.

    DeepSpeed and FSDP keep fp32 weights and gradients of what they train.
    """
    parts, strategy, count = estimate["bytes"], distributed.strategy(arguments), ranks.count()
    if distributed.is_plain(arguments):
        return float(estimate["total_bytes"] - parts["activations"])
    trained, on_device = estimate["trained_weights"], not distributed.offloads(arguments, "optimizer")
    weights = min(parts["weights"], estimate["weights"] * estimate["bits"] / 8)
    weights *= (not distributed.offloads(arguments, "param")) / (count if distributed.shards_weights(arguments) else 1)
    gradients = 4 * trained / (1 if strategy in ("zero0", "zero1") else count)
    states = (4 + state_bytes(arguments.optim, 4)) * trained / (1 if strategy == "zero0" else count)
    return float(weights + (gradients + states) * on_device)


def _matrices(model: PreTrainedModel) -> list[tuple[str, Any]]:
    """Return the name and the weight of each linear layer in the backbone."""
    modules = model.base_model.named_modules()
    return [(name, module.weight) for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")]


def _adapter_weights(model: PreTrainedModel, head: Head, settings: dict[str, Any]) -> int:
    """Return the number of weights that an adapter with these LoRA settings trains, or 0 without one."""
    if not settings["r"]:
        return 0

    def named(name: str, key: str) -> bool:
        return any(f".{model.base_model_prefix}.{name}".endswith(f".{wanted}") for wanted in settings[key] or ())

    everywhere = "all-linear" in settings["target_modules"]
    adapted = [weight for name, weight in _matrices(model) if everywhere or named(name, "target_modules")]
    whole = {module for name, module in model.named_modules() if named(name, "modules_to_save")}
    whole.update(head.trained_modules(model).values())
    copied = sum(weight.numel() for module in whole for weight in module.parameters())
    return int(settings["r"] * sum(sum(weight.shape) for weight in adapted) + copied)


def state_bytes(optimiser: str, size: int) -> int:
    """Return the bytes of optimiser state for each trained weight of `size` bytes.

    An optimiser that is not named here is assumed to keep two moments, as Adam does.
    """
    return 0 if optimiser in ("sgd", "adafactor") else 2 if "8bit" in optimiser else 2 * size


def _activations(
    pack: Pack,
    layout: Layout,
    model: PreTrainedModel,
    head: Head,
    stored: int,
    computed: int,
    recomputes: bool,
    device: torch.device,
) -> tuple[float, int]:
    """Return the bytes that a pass over a pack saves for the backward pass, and its tokens with any padding.

    The model is assumed to be built like Llama, plus any recurrences over a tree. `stored` and `computed` are the bytes
    of a number in the weights and in the computation, and `recomputes` says whether activation checkpointing is on.
    """
    text, depths = layer_settings(model.config), pack.position_ids
    width, layers = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    inner = np.max(inner) * (getattr(text, "num_experts_per_tok", None) or 1)
    heads = getattr(text, "num_attention_heads", None) or 1
    keys = width * (getattr(text, "num_key_value_heads", None) or heads) / heads
    if layout == "tree":  # each tile of attention has a mask, and a copy of its ancestors' keys and values
        tokens, seen = len(depths), min(CPU_TILE + float(depths.mean()), KEPT_MASK_KEYS)
    else:
        tokens, seen = int((depths == 0).sum()) * (int(depths.max()) + 1), 0
    copies = min(max(1, seen / CPU_TILE), PATH_PER_TILE + 1)
    layer = 4 * width * 4 + (5 * width + 4 * inner + 2 * keys * copies) * computed  # the norms work in fp32
    per_token = layers * width * stored + layer if recomputes else layers * layer
    logits = 3 * 4 * len(pack.marker_index) * head.width(model.config)
    scans = recurrent.saved_bytes(model, pack, device) if layout == "tree" else []
    return float(tokens * (per_token + seen * computed) + logits + sum(scans[:1] if recomputes else scans)), tokens
