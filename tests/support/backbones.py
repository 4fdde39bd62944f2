"""Tiny checkpoints of families that transformers has no token classifier for, or that also read images."""

from transformers import CONFIG_MAPPING

from benchmarks.architectures import tiny_model
from benchmarks.tiny_configs import tiny_config
from prmtrain.model.demo import demo_tokenizer


def save_backbone(folder, model_type, **changes):
    """`changes` are settings of the text model."""
    config = tiny_config(CONFIG_MAPPING[model_type])
    config.get_text_config().update({"max_position_embeddings": 1024} | changes)
    tiny_model(config).save_pretrained(folder)
    demo_tokenizer().save_pretrained(folder)
    return folder
