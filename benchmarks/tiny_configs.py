"""A tiny configuration for any architecture of transformers, made by shrinking its default one key by key.

Windows, chunks and other reaches become `REACH` tokens: more than the start-up check's rows, and less than those of
`architectures.py`. So an error that only shows on long traces shows there, and is not caught before.
"""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig

REACH, VOCABULARY = 24, 512
_LAYERS = 4
_DEPTH = r"(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(en|de)coder_layers|depth"
# The first pattern that matches the whole of a key gives its value, if the default is a positive integer.
_SIZES = {
    _DEPTH: _LAYERS,
    r".*vocab_size.*": VOCABULARY,
    r"max_window_layers": 2,
    r".*(window|window_size|attention_chunk_size|floor_scale|index_topk|indexer_budget).*": REACH,
    r"original_max_position_embeddings": REACH,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 256,
    r".*chunk_size": 8,
    r"(mamba_)?(n|num)_groups|mamba_n_?groups|n_group|num_expert_group|topk_group": 1,
    r".*shared_experts?|first_k_dense_replace": 1,
    r".*(experts_per_tok.*|top_?k.*)|moe_k": 2,
    r".*(num|n)_(\w+_)?experts": 4,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_(d_head|head_?dim)": 16,
    r"indexer_kv_heads": 1,
    r"index_n_heads": 32,  # as published. With few, an indexer's scores tie, and the stock model contradicts itself
    r".*heads?(_kv)?|.*n_kv": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*(head_dim|head_size|kv_channels|d_kv)": 16,
    r".*(state_size|d_state|_rank|per_layer_input)": 8,
    r"mamba_d_ssm": 128,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|proj_dim|lru_width)": 64,
    r"d_model|n_embd|emb_dim": 64,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|ff_dim|mlp_dim)|d_ff|dff|n_inner": 64,
}
# What an architecture's defaults leave open, or the patterns get wrong.
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": REACH}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"], _MROPE),
    **dict.fromkeys(["glm4v_text", "glm_ocr_text", "hunyuan_vl_text"], _MROPE),
    "hy_v4_vl_text": {"qk_rope_head_dim": 16, "head_dim": 16},
    "hrm_text": {"use_cache": False},
    "zaya": {"num_experts_per_tok": 1},
    "step3p5": {"sliding_window": REACH},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "gemma3n_text": _GEMMA,
    "gemma4_text": _GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_unified_text": _GEMMA | {"global_head_dim": 32},
    "glm4v_moe_text": _MROPE | {"head_dim": 32},
    "glm5_next_text": {"index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1, 3], "index_num_heads": 1},
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 8},
    "xlnet": {"d_head": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"kv_channels": 16, "hybrid_layer_ids": [1, 3]},
}


def tiny_config(kind: type[PreTrainedConfig]) -> PreTrainedConfig:
    """Return a small configuration of this class. Nothing here proves that it is small, or valid."""
    return kind(**_shrunk(kind()))


def _shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    values = {key: value for key, value in vars(config).items() if not key.startswith("_")}
    depth = next((value for key, value in values.items() if re.fullmatch(_DEPTH, key) and value), None)
    small = {key: _value(key, value, depth) for key, value in values.items()}
    for derived in ("per_layer_config", "qk_head_dim", "ignore_keys_at_rope_validation"):
        small.pop(derived, None)
    if "qk_rope_head_dim" in small and small.get("head_dim") and values["head_dim"] == values["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "use_sliding_window" in small:
        small |= {"use_sliding_window": True, "sliding_window": REACH}
    for spread in small.keys() & {"initializer_range", "init_std"}:
        small[spread] = 0.1  # weights this large make attention matter
    return small | copy.deepcopy(_EXCEPTIONS.get(config.model_type, {}))  # a configuration edits its dictionaries


def _value(key: str, value: Any, depth: int | None) -> Any:
    if isinstance(value, PreTrainedConfig):
        return type(value)(**_shrunk(value))
    if key in ("mrope_section", "xdrope_section"):
        return value and [4, 2, 2]
    if isinstance(value, dict):
        return {name: _value(str(name), each, depth) for name, each in value.items()}
    if isinstance(value, list | tuple) and len(value) == depth:
        return [_value(key, each, None) for each in _of_every_kind(list(value))]
    if key == "vision_feature_layer":
        return [0] if isinstance(value, list) else value
    if re.search(r"token_(id|index)", key) and isinstance(value, int | list):
        return value if isinstance(value, int) and value < 3 else VOCABULARY - 1
    if value is None and re.fullmatch(r"num_key_value_heads|head_dim|.*_experts(_per_tok)?|n_group|topk_group", key):
        value = 1
    if type(value) is int and value > 0:
        return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
    return value


def _of_every_kind(layers: list[Any]) -> list[Any]:
    """Cut a list with an entry for each layer to the new depth, keeping each kind of layer that fits."""
    kinds = [each for at, each in enumerate(layers) if each not in layers[:at]]
    return (kinds * _LAYERS)[:_LAYERS]
