"""A token classifier for the causal backbones that transformers has none for, such as Gemma 4 and Qwen3-VL.

It is the text model of the stock language model under a linear layer named `score`. The text model's weights keep
their names, so transformers itself loads, quantises, shards and saves them. The output layer, and any vision or audio
tower, are neither loaded nor saved.

Shapes: B rows, T tokens in a row, O outputs of the head.
"""

import inspect
import re
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import TokenClassifierOutput

from prmtrain import compat
from prmtrain.errors import InputError
from prmtrain.model.architecture import stock_class

VERSION_KEY = "prmtrain_classifier_version"  # in the config.json of a model that was saved in this layout
VERSION = 1


class BackboneClassifier(PreTrainedModel):
    """What the classes from `classifier_class` have in common. Like a stock class, it is built from a configuration."""

    stock: ClassVar[type[PreTrainedModel]]
    text_path: str

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        whole: Any = self.stock(config)
        self.text_path = text_path(whole) or whole.base_model_prefix or "model"
        self.base_model_prefix = self.text_path.partition(".")[0]
        *outer, name = self.text_path.split(".")
        parent: nn.Module = self
        for part in outer:  # empty modules stand where the towers hung, so that the weights keep their names
            parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(name, text_model(whole))
        width = getattr(whole.get_output_embeddings(), "in_features", None) or config.get_text_config().hidden_size
        self.score = nn.Linear(width, len(config.id2label or ()))
        self._takes_use_cache = "use_cache" in inspect.signature(self.stock.forward).parameters
        self.post_init()  # type: ignore[no-untyped-call]
        compat.copy_loading_hints(whole, self, {type(module).__name__ for module in self.modules()})

    @classmethod
    def from_config(cls, config: PreTrainedConfig, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
        """Build a model with random weights, as the auto classes do."""
        model: PreTrainedModel = compat.from_config(cls, config, **options)
        return model

    def get_input_embeddings(self) -> nn.Module:
        embeddings: nn.Module = text_model(self).get_input_embeddings()
        return embeddings

    def forward(self, input_ids: Tensor | None = None, **options: Any) -> TokenClassifierOutput:
        """Map [B, T] ids to [B, T, O] logits. The `options` go to the text model."""
        options = {key: value for key, value in options.items() if value is not None}  # peft passes every one it knows
        if self._takes_use_cache:
            options.setdefault("use_cache", False)
        outputs = text_model(self)(input_ids=input_ids, **options | {"return_dict": True})
        return TokenClassifierOutput(logits=self.score(outputs[0]), hidden_states=outputs.get("hidden_states"))


def has_stock_classifier(config: PreTrainedConfig) -> bool:
    """Return whether transformers, or the model's own code, has a token classifier for the architecture."""
    remote = getattr(config, "auto_map", None) or {}
    return type(config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING or "AutoModelForTokenClassification" in remote


def classifier_class(config: PreTrainedConfig) -> Any:
    """Return the class whose `from_config` and `from_pretrained` build a token classifier for this architecture.

    A model that was saved in our layout stays in it, even if transformers has since gained a class of its own.
    """
    version = getattr(config, VERSION_KEY, None)
    if version not in (None, VERSION):
        raise InputError(f"the model's {VERSION_KEY} is {version}, from a newer prmtrain. Upgrade prmtrain.")
    stock = stock_class(config)
    if stock is None or (version is None and has_stock_classifier(config)):
        return AutoModelForTokenClassification
    config_class: Any = type(config)
    return _classifier_on(stock, config_class)


def text_path(model: PreTrainedModel) -> str:
    """Return the name of the module that turns token ids into the last hidden states; "" if the model is that."""
    if isinstance(model, BackboneClassifier):
        return model.text_path
    kind = type(model.config.get_text_config())
    for name, part in model.named_modules():
        if isinstance(part, PreTrainedModel) and type(part.config) is kind and not _has_head(part):
            return str(name)
    raise InputError(f"cannot find the text model inside {type(model).__name__}.")


def text_model(model: PreTrainedModel) -> Any:
    """Return the module that `text_path` names."""
    return model.get_submodule(text_path(model))


def lend_backbone(lender: PreTrainedModel, model: PreTrainedModel) -> None:
    """Put one model's backbone in the place of another's. They then share its weights."""
    if type(lender.base_model) is type(model.base_model) and not isinstance(model, BackboneClassifier):
        setattr(model, model.base_model_prefix, lender.base_model)
    else:
        model.set_submodule(text_path(model), text_model(lender))


def without_towers(model: PreTrainedModel) -> PreTrainedModel:
    """Return a classifier of ours on a vision-language model as one on its text model alone, sharing its weights.

    Its configuration then names no tower, so `AutoModel` finds every weight that it looks for.
    """
    text = model.config.get_text_config()
    if not isinstance(model, BackboneClassifier) or text is model.config or stock_class(text) is None:
        return model
    text.id2label, text.label2id, text.classifier_dropout = model.config.id2label, model.config.label2id, 0.0
    if not has_stock_classifier(text):
        setattr(text, VERSION_KEY, VERSION)
    with torch.device("meta"):
        alone: PreTrainedModel = classifier_class(text).from_config(text)
    lend_backbone(model, alone)
    alone.score = model.score
    return alone


def _has_head(model: PreTrainedModel) -> bool:
    return model.can_generate() or re.search(r"\wFor[A-Z]", type(model).__name__) is not None


@cache
def _classifier_on(stock: type[PreTrainedModel], config_class: type[PreTrainedConfig]) -> type[BackboneClassifier]:
    """Return a subclass of the family's base class, which says how its weights start and which kernels it takes."""
    family = next(kind for kind in stock.__mro__ if kind.__name__.lower().endswith("pretrainedmodel"))
    name = config_class.__name__.removesuffix("Config") + "ForTokenClassification"
    # transformers goes by a class's module to decide whether it renames stored weights and may swap kernels.
    members = {"stock": stock, "config_class": config_class, "__module__": stock.__module__}
    compat.share_weight_names(stock.__name__, name)
    return type(name, (BackboneClassifier, family), members)
