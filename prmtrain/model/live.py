"""A model that is already in memory, as a `ModelSource`. It is used in place: training changes its weights."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_utils import unwrap_peft_model

from prmtrain import compat
from prmtrain.config.spec import PRMSpec
from prmtrain.data.labels import word_label
from prmtrain.errors import InputError, brief, counted, first_line
from prmtrain.model.backbone import lend_backbone
from prmtrain.model.heads.base import Head, head_modules, head_of
from prmtrain.model.load import fitted_tokenizer, open_model
from prmtrain.model.source import ModelSource, configured, zero_dropout_rates


class LiveModel(ModelSource):
    """A language model, a token classifier or a bare backbone, or one of the first two inside a LoRA adapter."""

    def __init__(self, model: Any) -> None:
        self.given, self.bare = model, unwrap_peft_model(model) if hasattr(model, "peft_config") else model
        if not isinstance(self.bare, PreTrainedModel):
            raise InputError(f"the model is {brief(model)}. Give a folder, a Hub id or a model of transformers.")
        super().__init__(self.bare.name_or_path or f"<{type(self.bare).__name__}>")
        self._is_classifier = any(kind.__name__.endswith("ForTokenClassification") for kind in type(self.bare).__mro__)
        first, *later = [word_label(name) for _, name in sorted((self.config.id2label or {}).items())] or [None]
        if self._is_classifier and later and (first is True or later[0] is False):
            raise InputError(
                f"the model's labels are {brief(self.config.id2label)}, but 0 must be wrong and 1 correct."
            )
        self.own_head = (
            ("scalar" if self.config.num_labels == 1 else "classifier") if self._is_classifier else "label_token"
        )
        if self._is_classifier or self.adapter is not None:
            self.default_heads = (self.own_head,)

    @cached_property
    def whole_config(self) -> PreTrainedConfig:
        config: PreTrainedConfig = self.bare.config
        return config

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._origin is None:
            raise InputError(f"{self.name} was not loaded from a folder or the Hub, so give its tokenizer too.")
        return self._origin.tokenizer

    @cached_property
    def spec(self) -> PRMSpec | None:
        """The spec that prmtrain built this model with, or else the one stored where it was loaded from."""
        spec: PRMSpec | None = getattr(self.given, "prm_spec", None)
        with suppress(InputError):
            spec = spec or (self._origin.spec if self._origin else None)
        return spec if spec is not None and self.has_head(head_of(spec)) else None

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        if self.given is self.bare:
            return None
        config: dict[str, Any] = self.given.active_peft_config.to_dict()
        if config["peft_type"] != "LORA":
            raise InputError(f"{self.name} has a peft adapter that is not LoRA. Merge it into its base model first.")
        return config

    @property
    def address(self) -> tuple[str, str | None]:
        """Where the model was loaded from. As peft does, we take the weights there to be the ones in memory."""
        if self._origin is None or self._origin.address is None or hasattr(self.bare.base_model, "trained_by_prmtrain"):
            raise InputError(
                f"an adapter refers to its base model by name, but these weights of {self.name} are stored nowhere. "
                "Load the model from the folder of the run that trained it, or save it and load it from there."
            )
        return self._origin.address

    def has_head(self, head: Head) -> bool:
        """Return whether the model's last layers are already this head."""
        if not head.adds_weights:
            return self.bare.get_output_embeddings() is not None
        if head.has_own_module:
            return bool(getattr(getattr(self.given, "prm_spec", None), "head", None) == head.name)
        return self._is_classifier and self.config.num_labels == len(head.output_names())

    def require_head(self, head: Head) -> None:
        if not self.has_head(head):
            labels = counted(self.config.num_labels or 0, "label")
            found = type(self.bare).__name__ + f" with {labels}" * self._is_classifier
            raise InputError(
                f"the model is a {found}, which has no {head.name} head over {', '.join(head.spec.classes)}. "
                "Check prm.head and data.neutral."
            )

    def build(self, head: Head | None, dropout: bool, seed: int, options: dict[str, Any]) -> tuple[Any, list[str]]:
        assert head is not None
        has_head = self.has_head(head)
        if self.adapter is None and any(hasattr(module, "lora_A") for module in self.bare.modules()):
            raise InputError(
                "the model has LoRA layers but is no PeftModel, as after `lora.r`. Use `result.prm.model`."
            )
        replaceable = not self._is_classifier or self.config.num_labels == len(head.output_names())
        if self.adapter is not None or not head.adds_weights or not replaceable:
            self.require_head(head)
        self.bare.lent_backbone = not has_head
        configured(self.config, head, dropout)
        for module in () if dropout else self.bare.modules():
            zero_dropout_rates(module)
        if has_head:
            return self.bare, []
        model = self.outline(head).eval()
        lend_backbone(self.bare, model)
        model.config, model.name_or_path = self.config, self.bare.name_or_path  # the backbone must share its config
        for part in head_modules(model).values():
            part.to_empty(device=self.bare.device).to(self.bare.dtype)
        return model, [f"{name}.{key}" for name, part in head_modules(model).items() for key in part.state_dict()]

    def model(self, head: Head | None, **options: Any) -> PreTrainedModel:
        model = super().model(head, **options)
        if self.adapter is not None:
            self.given.prm_spec = model.prm_spec
        result: PreTrainedModel = (model if self.adapter is None else self.given).eval()
        return result

    @cached_property
    def _origin(self) -> ModelSource | None:
        with suppress(InputError):
            return open_model(self.name, revision=compat.commit_of(self.config))
        return None


def with_tokenizer(source: ModelSource, tokenizer: Any) -> ModelSource:
    """Have a source use this tokenizer, or the one stored under this name. With None it keeps its own."""
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        try:
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot load the tokenizer {brief(tokenizer)}: {first_line(error)}") from error
    if tokenizer is not None:
        source.tokenizer = fitted_tokenizer(tokenizer, source.config, source.name)
    return source
