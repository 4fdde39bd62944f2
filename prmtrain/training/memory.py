"""An estimate of the memory that training takes on one device, from the model's shapes and the largest pack.

It counts tensors only: not the libraries, the allocator's slack, or the buffers of DDP and sharding.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from prmtrain.config.recipe import Recipe
from prmtrain.config.spec import PRMSpec
from prmtrain.model.hardware import default_device, prefers_bf16
from prmtrain.model.heads import head_modules
from prmtrain.model.kernels import CPU_TILE
from prmtrain.model.load import ModelSource
from prmtrain.training.arguments import checked_extras
from prmtrain.types import Layout, Pack

_FOUR_BIT_BYTES = 0.52  # with the scales of its blocks


def estimate_memory(
    recipe: Recipe, spec: PRMSpec, source: ModelSource, packs: Iterable[Pack], layout: Layout
) -> dict[str, Any]:
    model, train = source.outline(spec), checked_extras(recipe.train.model_extra or {})
    on_gpu = not train.get("use_cpu") and prefers_bf16(default_device())
    stored = 2 if recipe.model.dtype == "bfloat16" else 4
    computed = 2 if train.get("fp16") or train.get("bf16", on_gpu) else stored
    recomputes = bool(train.get("activation_checkpointing") or train.get("gradient_checkpointing"))

    total = model.num_parameters()
    adapter = _adapter_weights(model, spec, recipe, source)
    trained, trained_bytes = (adapter, 4) if adapter else (total, stored)
    quantised = sum(weight.numel() for _, weight in _matrices(model)) if spec.base_in_4bit else 0
    saved, tokens = max(_activations(pack, layout, model.config, spec, stored, computed, recomputes) for pack in packs)
    parts = {
        "weights": (total - quantised) * stored + quantised * _FOUR_BIT_BYTES + adapter * 4,
        "gradients": trained * trained_bytes,
        "optimiser": trained * _state_bytes(train.get("optim", "adamw"), trained_bytes),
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


def _matrices(model: PreTrainedModel) -> list[tuple[str, Any]]:
    """The weights of the backbone's linear layers, by module."""
    modules = model.base_model.named_modules()
    return [(name, module.weight) for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")]


def _adapter_weights(model: PreTrainedModel, spec: PRMSpec, recipe: Recipe, source: ModelSource) -> int:
    settings = source.adapter or recipe.lora.model_dump()
    if not settings["r"]:
        return 0

    def named(name: str, key: str) -> bool:
        return any(f".{model.base_model_prefix}.{name}".endswith(f".{wanted}") for wanted in settings[key] or ())

    everywhere = "all-linear" in settings["target_modules"]
    adapted = [weight for name, weight in _matrices(model) if everywhere or named(name, "target_modules")]
    whole = {module for name, module in model.named_modules() if named(name, "modules_to_save")}
    whole.update(() if spec.head == "label_token" else head_modules(model).values())
    copied = sum(weight.numel() for module in whole for weight in module.parameters())
    return int(settings["r"] * sum(sum(weight.shape) for weight in adapted) + copied)


def _state_bytes(optimiser: str, size: int) -> int:
    """For each trained weight. An optimiser that is not named here is taken to keep two moments, as Adam does."""
    return 0 if optimiser in ("sgd", "adafactor") else 2 if "8bit" in optimiser else 2 * size


def _activations(
    pack: Pack, layout: Layout, config: PreTrainedConfig, spec: PRMSpec, stored: int, computed: int, recomputes: bool
) -> tuple[float, int]:
    """The bytes that a Llama-like model of this shape saves for the backward pass, and the tokens that it reads."""
    text, depths = config.get_text_config(), pack.position_ids
    width, layers = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    inner = np.max(inner) * (getattr(text, "num_experts_per_tok", None) or 1)
    heads = getattr(text, "num_attention_heads", None) or 1
    keys = width * (getattr(text, "num_key_value_heads", None) or heads) / heads
    if layout == "tree":  # each tile of attention has a mask, and a copy of its ancestors' keys and values
        tokens, seen = len(depths), CPU_TILE + float(depths.mean())
    else:
        tokens, seen = int((depths == 0).sum()) * (int(depths.max()) + 1), 0
    copies = max(1, seen / CPU_TILE)
    layer = 4 * width * 4 + (5 * width + 4 * inner + 2 * keys * copies) * computed  # the norms work in fp32
    per_token = layers * width * stored + layer if recomputes else layers * layer
    logits = 3 * 4 * len(pack.marker_index) * text.vocab_size if spec.head == "label_token" else 0
    return float(tokens * (per_token + seen * computed) + logits), tokens
