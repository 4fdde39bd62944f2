"""The quickstart's model: a two-layer Llama, and a tokenizer that needs no download."""

import copy
from functools import cached_property
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from prmtrain import compat
from prmtrain.config.spec import LabelTokens
from prmtrain.data import demo_task
from prmtrain.model.heads.base import Head
from prmtrain.model.source import ModelSource, configured, model_class

NAME = "demo:tiny"
_END = "<|end|>"


def demo_tokenizer() -> PreTrainedTokenizerBase:
    """One token for each word of the arithmetic task. Other text falls back to bytes, so nothing is unknown."""
    numbers = [f"{space}{number}" for number in range(demo_task.LARGEST + 1) for space in ("", " ")]
    words = [*demo_task.WORDS, *numbers, *LabelTokens().model_dump().values(), "\n\n"]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = [as_bytes.pre_tokenize_str(word)[0][0] for word in words]
    tokens = dict.fromkeys([_END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *spelt])
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END)


def demo_config() -> LlamaConfig:
    return LlamaConfig(
        vocab_size=len(demo_tokenizer()),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=16384,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=0,
    )


class DemoModel(ModelSource):
    """The demonstration model, with random weights that depend on the seed alone."""

    @cached_property
    def whole_config(self) -> PreTrainedConfig:
        return demo_config()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return demo_tokenizer()

    def build(self, head: Head | None, dropout: bool, seed: int, options: dict[str, Any]) -> tuple[Any, list[str]]:
        compat.forget_deepspeed()  # initialised in shards, the weights would depend on the number of ranks
        torch.manual_seed(seed)
        config = configured(copy.deepcopy(self.config), head, dropout)
        model = model_class(head, config).from_config(
            config, **{key: options[key] for key in ("dtype", "attn_implementation")}
        )
        return model.eval(), ["score.weight"] if head and head.adds_weights else []
