"""The language model's own output layer, read at one token for each class, such as "correct" and "incorrect"."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from prmtrain.config.spec import LabelTokens, PRMSpec, Template
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.errors import InputError
from prmtrain.model.architecture import is_language_model, stock_class
from prmtrain.model.backbone import lend_backbone
from prmtrain.model.heads.base import Head, head_modules, head_of


class LabelTokenHead(Head):
    name = "label_token"
    peft_task = "CAUSAL_LM"
    adds_weights = False

    def __init__(self, spec: PRMSpec) -> None:
        if len(set(spec.label_token_ids)) != len(spec.classes):
            raise InputError(
                f"the label words must start with different tokens, but their first ids are "
                f"{list(spec.label_token_ids)}. Set prm.label_tokens, for example to {{correct: '+', wrong: '-'}}."
            )
        super().__init__(spec)

    def class_logits(self, outputs: Tensor) -> Tensor:
        columns = [outputs[:, token] for token in self.spec.label_token_ids]  # indexing by a list would wait for a GPU
        return torch.stack(columns, dim=1)

    def width(self, config: PreTrainedConfig) -> int:
        return int(config.get_text_config().vocab_size)

    def read_outputs(self) -> Sequence[int]:
        return self.spec.label_token_ids

    @classmethod
    def fits(cls, config: PreTrainedConfig) -> bool:
        stock = stock_class(config)
        return is_language_model(config) or (stock is not None and stock.can_generate())

    def model_class(self, config: PreTrainedConfig) -> Any:
        reads_images = not is_language_model(config) and stock_class(config) is not None
        return AutoModelForImageTextToText if reads_images else AutoModelForCausalLM

    @classmethod
    def spec_fields(
        cls, words: LabelTokens, classes: Sequence[str], template: Template, pieces: PieceTokenizer
    ) -> dict[str, Any]:
        space = " " if template.separator.startswith(f" {words.correct}") else ""  # as the chat template writes it
        ids = [pieces.required_ids(space + getattr(words, name), f"prm.label_tokens.{name}")[0] for name in classes]
        return {"label_tokens": words, "label_token_ids": ids}

    def configure(self, config: PreTrainedConfig) -> None:
        """A language model is built as it is."""

    def export_obstacle(self, config: PreTrainedConfig) -> str | None:
        capped = getattr(config.get_text_config(), "final_logit_softcapping", None)
        return "soft-caps its logits, which a linear classifier cannot do" if capped else None

    def as_classifier(self, model: PreTrainedModel) -> tuple[PreTrainedModel, PRMSpec]:
        """Put the label tokens' rows of the output layer on the same backbone."""
        changes = {"head": "classifier", "loss": "cross_entropy", "label_tokens": None, "label_token_ids": ()}
        spec, config = self.spec.model_copy(update=changes), copy.deepcopy(model.config)
        head = head_of(spec)
        head.configure(config)
        config.classifier_dropout = 0.0
        with torch.device("meta"):
            classifier: PreTrainedModel = head.model_class(config).from_config(config)
        lend_backbone(model, classifier)
        (layer,), output = head_modules(classifier).values(), model.get_output_embeddings()
        rows = list(self.spec.label_token_ids)
        weights = {"weight": output.weight[rows]}
        if layer.bias is not None:
            weights["bias"] = torch.zeros(len(rows)) if output.bias is None else output.bias[rows]
        text = config.get_text_config()  # Cohere multiplies its logits, and Granite divides them
        scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        layer.load_state_dict({name: scale * weight for name, weight in weights.items()}, assign=True)
        return classifier, spec
