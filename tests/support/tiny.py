"""Tiny models, tokenizers and rows that the tests build for themselves."""

import json
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from prmtrain.model.demo import demo_tokenizer

WINDOW = 4
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
# Weights this large make attention matter, so that a wrong mask shows.
_DECODER = {**_SHAPE, "num_key_value_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.2}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    **_DECODER,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_NEMOTRON_H = {
    **{key: value for key, value in _DECODER.items() if key != "num_hidden_layers"},
    "layers_block_type": ["linear_attention", "mlp", "full_attention"],
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 6,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 8,
}
_GRANITE = {
    **_DECODER,
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
    "time_step_limit": (0.3, 1.5),  # which padding must not be raised to
    "num_local_experts": 2,
    "shared_intermediate_size": 16,
}

CONFIGS = {
    "llama": (hf.LlamaConfig, _DECODER),
    "qwen2": (hf.Qwen2Config, {**_DECODER, **_MIXED, "use_sliding_window": True}),
    "qwen3": (hf.Qwen3Config, {**_DECODER, **_MIXED, "use_sliding_window": True, "head_dim": 8}),
    "mistral": (hf.MistralConfig, {**_DECODER, "sliding_window": WINDOW}),
    "gemma3": (hf.Gemma3TextConfig, {**_DECODER, **_MIXED, "head_dim": 8, "query_pre_attn_scalar": 8}),
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2}),
    "mixtral": (hf.MixtralConfig, {**_DECODER, "num_local_experts": 2}),
    "lfm2": (hf.Lfm2Config, {**_DECODER, "layer_types": ["conv", "full_attention"]}),
    "lfm2_moe": (
        hf.Lfm2MoeConfig,
        {**_DECODER, **_EXPERTS, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "conv_bias": True},
    ),
    "qwen3_5": (hf.Qwen3_5TextConfig, _DELTA_NET),
    "qwen3_5_moe": (hf.Qwen3_5MoeTextConfig, {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16}),
    "qwen3_next": (hf.Qwen3NextConfig, {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16}),
    "nemotron_h": (hf.NemotronHConfig, _NEMOTRON_H),
    "granite": (hf.GraniteMoeHybridConfig, _GRANITE),
    "mamba": (hf.MambaConfig, {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "bloom": (hf.BloomConfig, {"hidden_size": 32, "n_layer": 1, "n_head": 4}),
    "bert": (hf.BertConfig, {**_SHAPE, "initializer_range": 0.2}),
}
RECURRENT = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe", "nemotron_h", "granite")

_CORPUS = [
    "Problem: What is 2 + 3?\nSteps:\nStep 1: x = 2.\nки\nStep 2: so a = 1.\nки",
    "The answer is correct. The answer is incorrect. The answer is neutral.\n\nx = 2.\n\ny = 3.\n\n",
    "correct\nincorrect\nneutral\nuser\nassistant\nsystem\n",
] * 10


def config(family, vocab_size, **changes):
    config_class, values = CONFIGS[family]
    return config_class(vocab_size=vocab_size, bos_token_id=None, eos_token_id=0, pad_token_id=0, **values | changes)


def save_base_model(folder, family, tokenizer=None, dtype=torch.float32, **changes):
    tokenizer = tokenizer or (wordpiece_tokenizer() if family == "bert" else demo_tokenizer())
    torch.manual_seed(0)
    auto = hf.AutoModelForMaskedLM if family == "bert" else hf.AutoModelForCausalLM
    with_long_memory(auto.from_config(config(family, len(tokenizer), **changes), dtype=dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def with_long_memory(model):
    """A new recurrent layer forgets within a token or two, which would hide a wrong state. Its biases are zero, too."""
    for name, weight in model.named_parameters():
        if name.endswith(".A_log"):
            weight.uniform_(-4, -2)
        elif name.endswith((".dt_bias", ".D", ".conv1d.bias", ".conv.bias")):
            weight.uniform_(-1, 1)
    return model


def published_qwen3_5(vocab_size):
    """A configuration as Qwen publishes them, with a vision model. Only that kind has a stock token classifier."""
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    return hf.Qwen3_5Config(text_config=config("qwen3_5", vocab_size).to_dict(), vision_config=vision)


def merging_tokenizer():
    """Byte-level, and like Qwen's and Llama 3's it merges punctuation with the line breaks after it."""
    backend = Tokenizer(models.BPE())
    words = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    specials = ["<|end|>", "<|im_start|>", "<|im_end|>", "<extra_0>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def sentencepiece_tokenizer(more=()):
    """Like Llama 2's and Mistral's, it puts a BOS token and a space before every text."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in range(33, 127)]
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*_CORPUS, *more], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def wordpiece_tokenizer():
    """Like BERT's, it drops white space and frames a text in [CLS] and [SEP]."""
    letters = [chr(code) for code in range(33, 127)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    frame = [("[CLS]", 2), ("[SEP]", 3)]
    backend.post_processor = processors.TemplateProcessing(single="[CLS] $A [SEP]", special_tokens=frame)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]"
    )


def branching_rows(problems=4):
    """Per problem: a right solution, and two that leave it. Every kind of label occurs."""
    rows = []
    for n in range(problems):
        problem, first = f"What is {n} + 3 - 1?", f"{n} + 3 = {n + 3}"
        rows += [
            {
                "problem": problem,
                "steps": [first, "Subtract.", f"{n + 3} - 1 = {n + 2}"],
                "labels": [True, "neutral", True],
            },
            {"problem": problem, "steps": [first, f"{n + 3} - 1 = {n}", "Add."], "labels": [0.9, False, None]},
            {"problem": problem, "steps": [f"{n} + 3 = {n}"], "labels": [False]},
        ]
    return rows


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def poison(base, folder, text):
    """A copy of a model that gives NaN wherever the one-token `text` occurs."""
    shutil.copytree(base, folder)
    tensors = load_file(folder / "model.safetensors")
    (token,) = demo_tokenizer().encode(text)
    tensors["model.embed_tokens.weight"][token, 0] = torch.inf
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
