"""Other people's PRMs, read as their model cards say and without their remote code.

A head is recognised by its tensors. A PRM that is a plain language model can only be told by its name, or by the user.
"""

import logging
import re
from functools import cached_property
from itertools import pairwise
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prmtrain.config.recipe import ModelFormat
from prmtrain.config.section import validate
from prmtrain.config.spec import SPEC_FILE, LabelTokens, PRMSpec, Template
from prmtrain.encoding import templates
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.errors import InputError, brief
from prmtrain.model import demo
from prmtrain.model.architecture import available_heads
from prmtrain.model.heads import head_modules, keep_logits_exact
from prmtrain.model.load import ModelSource
from prmtrain.model.tensors import StoredTensors
from prmtrain.types import CLASSES

logger = logging.getLogger(__name__)

_NAMES: dict[ModelFormat, str] = {
    "math-shepherd": r"math-shepherd-mistral-7b-prm$",
    "rlhflow": r"llama3\.1-8b-prm-(mistral|deepseek)-data$",
    "fover": r"\db-fover-prm(-\w+)?$",
    "babelscape": r"babelscape|prm800k(-pddl)?-r$",
}
_LANGUAGE_MODELS = ("math-shepherd", "rlhflow", "fover", "judge")
# The layers of a head, and the width of its output.
_HEADS: dict[ModelFormat, tuple[list[str], int]] = {
    "qwen": (["score.0", "score.2"], 2),
    "skywork": (["v_head.summary"], 1),
}
_TRL_ADVICE = "If TRL's PRMTrainer trained it, and the second label means correct, give --model-format trl"
_EMBEDDING = re.compile(r"(.*?)(embed_tokens|wte|embeddings\.word_embeddings|word_embeddings)\.weight")


class ScoringSource(ModelSource):
    """A model of ours, or a published one. `format` is then the layout that it was found, or said, to have."""

    def __init__(
        self, name: str, *, format: ModelFormat | None = None, instruction: str | None = None, **options: Any
    ) -> None:
        super().__init__(name, **options)
        if format not in (None, *get_args(ModelFormat)):
            raise InputError(f"the model's format is {brief(format)}; choose from {', '.join(get_args(ModelFormat))}.")
        self.instruction = instruction
        self.format = format
        if self.spec is None:
            self.format = format or self._recognised()
        elif format is not None:
            raise InputError(f"{name} has a {SPEC_FILE}, which says how to read it. Give no format.")

    @property
    def takes_instruction(self) -> bool:
        return self.format in ("fover", "judge")

    @property
    def has_deep_head(self) -> bool:
        return self.spec is None and self.format not in _LANGUAGE_MODELS and len(self._head_layers) > 1

    @cached_property
    def scoring_spec(self) -> PRMSpec:
        if self.instruction is not None:
            if not self.takes_instruction:
                raise InputError(f"{self.name} takes no instruction; only a FoVer model or a judge does.")
            if not self.instruction.strip():
                raise InputError("the instruction is empty.")
            if found := re.search(r"\{(problem|step|n)\}", self.instruction):
                raise InputError(f"the instruction holds {found[0]}, which a template would fill in.")
        if self.spec is not None:
            return self.spec
        logger.info("Reading %s in the %s format.", self.name, self.format)
        values = {"classes": CLASSES[:2], "loss": "cross_entropy", **self._reading()}
        values["marker_ids"] = PieceTokenizer(self.tokenizer).marker_ids(values["template"])
        if self.format == "qwen" and len(values["marker_ids"]) != 1:
            raise InputError(f"{self.name} has Qwen's head, but its tokenizer has no <extra_0> token.")
        if self.format in _LANGUAGE_MODELS and "label_token" not in available_heads(self.config):
            raise InputError(f"{self.name} is not a causal language model, which the {self.format} format needs.")
        return validate(PRMSpec, values, self.name)

    def scoring_model(self, **options: Any) -> PreTrainedModel:
        spec = self.scoring_spec
        if self.spec is not None or spec.head == "label_token":
            return self.model(spec, **options)
        head, prefix = self._head(1 if spec.head == "scalar" else 2), self._backbone_prefix
        if spec.head not in available_heads(self.config):
            raise InputError(f"transformers has no token classifier for {self.name} ({self.config.model_type}).")
        renamed = None if prefix in ("model.", "") or self.format == "trl" else {f"^{re.escape(prefix)}": "model."}
        settings = {key: options[key] for key in ("dtype", "attn_implementation")} | {"key_mapping": renamed}
        model = self._whole_model(spec, False, 0, settings, quiet=True)
        (name,) = head_modules(model)
        setattr(model, name, head.to(model.dtype).eval())
        keep_logits_exact(model, spec)
        return model

    def _reading(self) -> dict[str, Any]:
        tokenizer, words = self.tokenizer, LabelTokens()
        if self.format == "qwen":
            return {"head": "classifier", "template": self._named("qwen"), "aggregate": "product"}
        if self.format == "babelscape":
            return {"head": "scalar", "template": self._named("babelscape")}
        if self.format in ("skywork", "trl"):
            skywork = self.format == "skywork"
            # Skywork spells the BOS token before its text; TRL puts its id first, whether or not the tokenizer would.
            automatic = not skywork and PieceTokenizer(tokenizer).bos_ids() == [tokenizer.bos_token_id]
            prefix = ("" if automatic else tokenizer.bos_token or "") + "{problem}" + "\n" * skywork
            template = Template(prefix=prefix, marker="\n", add_bos=skywork or automatic, tokenise_apart=True)
            return {"head": "scalar" if skywork else "classifier", "template": template}
        if self.format in ("math-shepherd", "rlhflow"):
            words = LabelTokens(wrong="-", correct="+")
        ids = [tokenizer.encode(word, add_special_tokens=False)[0] for word in (words.wrong, words.correct)]
        if self.format == "math-shepherd":
            template = Template(prefix="{problem} ", step="Step {n}: {step}", marker=" ки", separator="\n")
            ids = tokenizer.encode("+ -", add_special_tokens=False)[-2:][::-1]
        elif self.format == "rlhflow":
            template = templates.dialogue(tokenizer, "{problem} ", words.correct)
        elif self.instruction is not None:
            template = templates.dialogue(tokenizer, templates.fover_opening(self.instruction), words.correct)
        elif self.format == "judge":
            template = self._named("fover")
        else:
            raise InputError(
                f"{self.name} is a FoVer model, and scores rightly only with the instruction that it was trained on. "
                "Give that text with --instruction, or an input whose rows have FoVer's `messages`."
            )
        aggregate = "mean" if self.format == "rlhflow" else "min"
        return {
            "head": "label_token",
            "template": template,
            "label_tokens": words,
            "label_token_ids": ids,
            "aggregate": aggregate,
        }

    def _named(self, name: Any) -> Template:
        return templates.named_template(name, self.tokenizer, correct="correct", wrong="incorrect")

    def _recognised(self) -> ModelFormat:
        config = self.config
        name = self._folder.resolve().name if self._folder.is_dir() else self.name
        named = next((kind for kind, form in _NAMES.items() if re.search(form, name.lower())), None)
        architecture, remote = (config.architectures or [""])[0], getattr(config, "auto_map", None) or {}
        # A language model on the Hub is not downloaded just to be refused.
        plain = not self._folder.is_dir() and not remote and not architecture.endswith(("Classification", "Model"))
        layers = [] if plain or self.name == demo.NAME else self._head_layers
        for kind, (expected, _) in _HEADS.items():
            if layers == expected:
                return kind
        if layers and architecture.endswith("ForTokenClassification") and config.num_labels == 2:
            if (labels := [*(config.id2label or {}).values()]) == ["LABEL_0", "LABEL_1"]:  # TRL names none
                return "trl"
            advice = "Copy it from the model that this was saved from" if labels == [*CLASSES[:2]] else _TRL_ADVICE
            raise InputError(f"{self.name} has no {SPEC_FILE}, and its labels are {brief(labels)}. {advice}.")
        if named == "babelscape" or (layers and "AutoModel" in remote):
            return "babelscape"
        if layers and not architecture.endswith("ForMaskedLM"):
            raise InputError(
                f"{self.name} has no {SPEC_FILE}, and its head, {brief(layers)}, is in no format that we know. "
                "If it is a scalar head read at ки, give --model-format babelscape."
            )
        if named is None:
            raise InputError(
                f"{self.name} is not a trained PRM: it has no {SPEC_FILE} and no head. "
                "Train one from it with `prmtrain train`. If it is a published PRM under another name, give "
                "--model-format math-shepherd, rlhflow or fover; to ask a plain language model, --model-format judge."
            )
        return named

    @cached_property
    def _tensors(self) -> StoredTensors:
        with self._loading("weights"):
            return StoredTensors(self._file, self._missing)

    @cached_property
    def _backbone_prefix(self) -> str:
        if not (found := next(filter(None, map(_EMBEDDING.fullmatch, self._tensors.files)), None)):
            raise InputError(f"{self.name} is not a trained PRM: it has no {SPEC_FILE}, and no embedding that we know.")
        return found[1]

    @cached_property
    def _head_layers(self) -> list[str]:
        """The modules outside the backbone and its output layer, in the order of their names' numbers."""
        inside = re.compile(
            rf"{re.escape(self._backbone_prefix)}(embed\w*|layers|h|norm|ln_f|w[tp]e|encoder|pooler|rotary_emb|final\w*)\."
        )
        modules = {name.rpartition(".")[0] for name in self._tensors.files if not inside.match(name)}
        modules = {name for name in modules if name.rpartition(".")[2] != "lm_head"}
        return sorted(modules, key=lambda name: [part.zfill(9) for part in re.split(r"(\d+)", name)])

    def _head(self, outputs: int) -> nn.Module:
        layers, width = self._head_layers, self.config.get_text_config().hidden_size
        expected = _HEADS[self.format][0] if self.format in _HEADS else layers
        with self._loading("head"):
            found = [[self._tensor(f"{layer}.{part}") for part in ("weight", "bias")] for layer in layers]
        shapes = [() if weight is None else tuple(weight.shape) for weight, _ in found]
        chained = all(len(shape) == 2 for shape in shapes) and all(a[0] == b[1] for a, b in pairwise(shapes))
        stray = [
            n for n in self._tensors.files if n.rpartition(".")[0] in layers and not n.endswith((".weight", ".bias"))
        ]
        fits = layers and layers == expected and chained and (shapes[0][1], shapes[-1][0]) == (width, outputs)
        needs_bias = self.format in _HEADS or (
            self.format == "trl" and getattr(self.config, "token_classification_bias", True)
        )
        if not fits or stray or (needs_bias and any(bias is None for _, bias in found)):
            raise InputError(
                f"{self.name} does not have a whole {self.format} head, of linear layers from {width} to {outputs}. "
                f"Beside its backbone it has {dict(zip(layers, shapes, strict=True)) or 'nothing'}."
            )
        if self.format == "babelscape":
            between = ", with ReLU assumed between them" if len(layers) > 1 else ""
            logger.warning(
                "Taking %s as the head%s. This is unverified for Babelscape's weights.", " then ".join(layers), between
            )
        modules = [module for weight, bias in found for module in (_linear(weight, bias), nn.ReLU())][:-1]
        return modules[0] if len(modules) == 1 else nn.Sequential(*modules)

    def _tensor(self, name: str) -> Any:
        return self._tensors[name] if name in self._tensors.files else None


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, torch.device("meta"))
    layer.load_state_dict({"weight": weight.clone()} | ({} if bias is None else {"bias": bias.clone()}), assign=True)
    return layer
