"""What a model's configuration says about the heads, layouts and lengths that it can take. No weights are read."""

import copy
import dataclasses
import inspect
import logging
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_MAPPING,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from prmtrain.errors import InputError
from prmtrain.model.attention import IMPLEMENTATION
from prmtrain.model.recurrent import family_of
from prmtrain.types import Layout

logger = logging.getLogger(__name__)

# Any other kind of layer mixes tokens in a way that our mask does not describe, and needs a family in `recurrent/`.
_MASKABLE_LAYERS = {"full_attention", "sliding_attention"}
_KEYS_OF_KINDS = ("layer_types", "layers_block_type")  # some hybrids use the second
_MASKABLE_KERNELS = {None, "sdpa", "eager", IMPLEMENTATION}


def is_language_model(config: PreTrainedConfig) -> bool:
    """Return whether the architecture can be loaded as a causal language model."""
    remote = getattr(config, "auto_map", None) or {}
    return is_causal(config) and (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote)


def stock_class(config: PreTrainedConfig) -> Any:
    """Return the class of transformers that holds a causal text model of this architecture, or None.

    That is a vision-language model, a language model, or the bare text model that only the former has.
    """
    if not is_causal(config):
        return None
    mappings: list[Any] = [MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.get_text_config() is not config or not config.sub_configs:  # else text and images share their layers
        mappings.insert(0, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)  # first, since a checkpoint has the whole's names
    if config.base_config_key == "text_config":
        mappings.append(MODEL_MAPPING)
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


def is_causal(config: PreTrainedConfig) -> bool:
    """Return whether each token sees only the tokens before it."""
    text = config.get_text_config()
    if config.is_encoder_decoder or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False))
    return bool(getattr(text, "is_causal", True))


def first_layers(config: PreTrainedConfig, count: int) -> PreTrainedConfig:
    """Return a copy of the configuration with only the first `count` layers. It still describes a stock model."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if not count <= (total := getattr(text, "num_hidden_layers", 0)):
        raise InputError(f"model.layers is {count}, but the model has {total} layers.")
    for key, value in list(vars(text).items()):
        by_layer = "layer" in key or key.endswith(("_size", "_heads"))
        if by_layer and isinstance(value, list | tuple) and len(value) == total:
            setattr(text, key, value[:count])
    if getattr(text, "num_kv_shared_layers", 0):  # the last layers, which reuse the keys of earlier ones
        text.num_kv_shared_layers = max(text.num_kv_shared_layers - (total - count), 0)
    if overrides := text.to_dict().get("per_layer_config"):
        text.per_layer_config = {at: own for at, own in overrides.items() if int(at) < count}
    text.num_hidden_layers = count
    if overrides and _declared(type(text).from_dict(text.to_dict()), "layer_types") != _declared(text, "layer_types"):
        raise InputError(
            f"model.layers is {count}, but a {config.model_type} model must end in a full-attention layer."
        )
    return config


def layer_settings(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the text model's configuration or, where its layers differ in shape as in Gemma 4, the first layer's."""
    text = config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def layer_windows(config: PreTrainedConfig) -> dict[str, int | None]:
    """Return the sliding window of each kind of attention in the model, or None for a kind that has none."""
    text = config.get_text_config()
    if not (kinds := _layer_kinds(text)):
        window = _declared(text, "sliding_window")
        return {"sliding_attention" if window else "full_attention": window or None}
    kinds = [kind for kind in kinds if kind in _MASKABLE_LAYERS] or ["full_attention"]  # a model takes a mask anyway
    return {kind: getattr(text, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds}


def windows_by_layer(config: PreTrainedConfig) -> list[int | None]:
    """Return each layer's sliding window, or None for a layer that has none."""
    text, windows = config.get_text_config(), layer_windows(config)
    return [windows.get(kind) for kind in _layer_kinds(text) or [*windows] * text.num_hidden_layers]


def head_shape(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Return the number of query heads, the number of key heads, and the size of a head."""
    text = layer_settings(config)
    heads = text.num_attention_heads
    size = getattr(text, "head_dim", None) or text.hidden_size // heads
    return heads, getattr(text, "num_key_value_heads", None) or heads, size


def length_limit(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the most tokens that the model can read in one trace, or None if it states no limit.

    Up to this length, a trace's scores do not depend on what else is in the batch.
    """
    text = config.get_text_config()
    limits = [getattr(text, "max_position_embeddings", None)]
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, one long path changes the frequencies for all
        limits.append(rope.get("original_max_position_embeddings"))
    limits.append(_declared(text, "keep_window_size"))  # past this, Doge chooses among equal keys by their place
    if not is_causal(config) and limits[0]:
        # RoBERTa cannot use two of its positions. Its tokenizer says so, if it says anything.
        limits.append(tokenizer.model_max_length if tokenizer.model_max_length <= limits[0] else limits[0] - 2)
    return min((limit for limit in limits if limit is not None and 0 < limit < 2**31), default=None)


def choose_layout(config: PreTrainedConfig, requested: str | None, kernel: str | None) -> Layout:
    """Return the best layout that the architecture and the user allow.

    `requested` is `packing.layout`, and `kernel` is the attention implementation of transformers.
    """
    if not is_causal(config):
        return fall_back(requested, "it reads in both directions", "prefixes")
    if requested == "rows":
        return "rows"
    obstacle = _tree_obstacle(config, kernel)
    return "tree" if obstacle is None else fall_back(requested, obstacle, "rows")


def fall_back(requested: str | None, reason: str, layout: Layout) -> Layout:
    """Warn that `layout` replaces the tree layout, and return it. If the user asked for trees, raise instead."""
    if requested == "tree":
        raise InputError(f"this model cannot use packing.layout=tree: {reason}. Use packing.layout=rows.")
    detail = ", with one row for each step so that no score sees a later step" if layout == "prefixes" else ""
    logger.warning("This model cannot take a tree mask: %s. Using the rows layout%s.", reason, detail)
    return layout


def _tree_obstacle(config: PreTrainedConfig, kernel: str | None) -> str | None:
    """Return why the architecture cannot run a tree, or None if nothing in its configuration prevents it."""
    text, family = config.get_text_config(), family_of(config)
    kinds = {kind for key in _KEYS_OF_KINDS for kind in _declared(text, key) or ()}
    known = _MASKABLE_LAYERS | ({family.kind, *family.other_kinds} if family else set())
    if others := sorted(kinds - known):
        return f"it has {' and '.join(others)} layers"
    if config.model_type == "moshi":
        return "its sliding window depends on the kernel"
    if kernel not in _MASKABLE_KERNELS:
        return f"{kernel} takes no such mask"
    if (model_class := stock_class(config)) is None:
        return "its architecture is not a language model that transformers knows"
    if "position_ids" not in inspect.signature(model_class.forward).parameters:
        return "it takes no position ids"
    # Such models may build windows from token indices, which the short start-up check would not notice. Those of
    # a known family are tested: their attention is standard, though they do not all declare it.
    if family is None and not model_class.is_backend_compatible():
        return "it does not use the standard attention of transformers"
    return None


def _layer_kinds(text: PreTrainedConfig) -> list[str]:
    """Return each layer's kind, or nothing if the configuration does not list them."""
    return next((list(kinds) for key in _KEYS_OF_KINDS if (kinds := _declared(text, key))), [])


def _declared(config: PreTrainedConfig, key: str) -> Any:
    """Return a setting if the architecture declares it. A config.json may hold others, which the model ignores."""
    declared = hasattr(type(config), key) or any(field.name == key for field in dataclasses.fields(config))
    return getattr(config, key, None) if declared else None
