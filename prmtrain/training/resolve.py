"""Settling the keys that a recipe leaves open. A trained PRM supplies them first, and the defaults otherwise."""

import logging
from typing import Any

from prmtrain.config.recipe import DEFAULT_MAX_LENGTH, BaseModelSection, LoraSection, Recipe
from prmtrain.config.section import validate
from prmtrain.config.spec import Head, LabelTokens, PRMSpec, Template
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.encoding.templates import named_template
from prmtrain.errors import InputError
from prmtrain.model import demo
from prmtrain.model.architecture import available_heads, length_limit
from prmtrain.model.load import ModelSource
from prmtrain.types import CLASSES

logger = logging.getLogger(__name__)


def model_source(model: BaseModelSection) -> ModelSource:
    if model.name_or_path is None:
        raise InputError("model.name_or_path is required: a model folder or a Hub id.")
    if model.trust_remote_code:  # it may stand in a recipe that someone else wrote
        logger.warning("model.trust_remote_code is on, so code that comes with %s may run.", model.name_or_path)
    if model.dtype == "float16":
        raise InputError("model.dtype=float16 is for scoring: such weights lose small updates. Set train.fp16=true.")
    return ModelSource(model.name_or_path, **model.model_dump(include={"revision", "trust_remote_code", "layers"}))


def resolve(recipe: Recipe, source: ModelSource) -> tuple[Recipe, PRMSpec]:
    """The recipe with its open keys filled in, and the spec of the model that it trains."""
    spec = _spec(recipe, source)
    prm = {key: getattr(spec, key) for key in ("head", "loss", "label_tokens", "score_neutral_as", "aggregate")}
    prm["template"] = recipe.prm.template or ("plain" if source.spec is None else spec.template)
    data: dict[str, Any] = {
        "neutral": recipe.data.neutral or ("class" if spec.classes == CLASSES else "positive"),
        "max_length": max_length(recipe.data.max_length, source),
    }
    if recipe.data.outcome_only:  # an outcome belongs to the whole solution
        data["prm800k"] = recipe.data.prm800k.model_copy(update={"unrated_tail": "keep"})
    sections = {
        "model": recipe.model.model_copy(update={"load_in_4bit": True} if spec.base_in_4bit else {}),
        "lora": _lora(recipe.lora, source),
        "prm": recipe.prm.model_copy(update=prm),
        "data": recipe.data.model_copy(update=data),
    }
    return recipe.model_copy(update=sections), spec


def _spec(recipe: Recipe, source: ModelSource) -> PRMSpec:
    prm, trained = recipe.prm, source.spec
    head = _head(prm.head, source)
    classes = trained.classes if trained else CLASSES if recipe.data.neutral == "class" else CLASSES[:2]
    if recipe.data.neutral == "class" and classes != CLASSES:
        raise InputError(f"{source.name} keeps its trained two-class head, so data.neutral cannot be `class`.")
    if prm.label_tokens is not None and head != "label_token":
        raise InputError(f"prm.label_tokens needs prm.head=label_token, not {head}.")
    if recipe.train.head_warmup_steps and head == "label_token":
        raise InputError("train.head_warmup_steps needs a scalar or classifier head; label_token adds no weights.")
    words = prm.label_tokens or (trained.label_tokens if trained else None) or LabelTokens()
    template = _template(recipe, source, words)
    pieces = PieceTokenizer(source.tokenizer)
    frame = template.prefix + template.step + template.marker + template.separator
    if max(pieces.encode_text(frame), default=0) >= source.config.get_text_config().vocab_size:
        raise InputError(f"the template uses a token that was added to {source.name}'s tokenizer but not to its model.")

    values: dict[str, Any] = {"head": head, "classes": classes, "template": template}
    _ids(pieces, template.marker, "the step marker")
    values["marker_ids"] = pieces.marker_ids(template)
    if head == "label_token":
        space = " " if template.separator.startswith(f" {words.correct}") else ""  # as the chat template writes it
        ids = [_ids(pieces, space + getattr(words, name), f"prm.label_tokens.{name}")[0] for name in classes]
        values |= {"label_tokens": words, "label_token_ids": ids}
    defaults = {"loss": "cross_entropy", "score_neutral_as": "positive", "aggregate": "min"}
    for key, default in defaults.items():
        values[key] = getattr(prm, key) or getattr(trained, key, default)
    if recipe.data.outcome_only:  # no other step is trained
        values["aggregate"] = prm.aggregate or "last"
    return validate(PRMSpec, values | {"base_in_4bit": _in_4bit(recipe, source)}, "the recipe")


def _lora(lora: LoraSection, source: ModelSource) -> LoraSection:
    if source.adapter is None:
        return lora.model_copy(update={"alpha": lora.alpha or 2.0 * lora.r}) if lora.r else lora
    if lora.r is not None:
        logger.warning("%s is an adapter and is trained further as it is; the lora keys do not apply.", source.name)
    return LoraSection()


def _in_4bit(recipe: Recipe, source: ModelSource) -> bool:
    if recipe.model.load_in_4bit is None:
        return source.spec is not None and source.spec.base_in_4bit
    if recipe.model.load_in_4bit and recipe.lora.r is None and source.adapter is None:
        raise InputError("model.load_in_4bit freezes the weights, so it needs an adapter. Set lora.r.")
    if recipe.model.load_in_4bit and source.name == demo.NAME:
        raise InputError(f"{demo.NAME} is drawn at random, so it has no stored weights to load in 4 bits.")
    return recipe.model.load_in_4bit


def _head(requested: Head | None, source: ModelSource) -> Head:
    if source.spec is not None:
        if requested not in (None, source.spec.head):
            raise InputError(
                f"{source.name} is a trained PRM and keeps its {source.spec.head} head. "
                f"Remove prm.head={requested}, or start from a base model."
            )
        return source.spec.head
    heads, architecture = available_heads(source.config), source.config.model_type
    if not heads:
        raise InputError(f"{source.name} ({architecture}) is neither a causal language model nor a token classifier.")
    if requested is not None and requested not in heads:
        raise InputError(
            f"transformers has no {architecture} class for prm.head={requested}. Use prm.head={' or '.join(heads)}."
        )
    return requested or heads[0]


def _template(recipe: Recipe, source: ModelSource, words: LabelTokens) -> Template:
    template, trained = recipe.prm.template, source.spec
    if template is None and trained is not None:
        template = trained.template
    elif not isinstance(template, Template):
        template = named_template(template or "plain", source.tokenizer, correct=words.correct, wrong=words.wrong)
    if recipe.prm.marker is not None:
        if recipe.prm.template == "fover":
            raise InputError("prm.marker does not apply to the fover template, which reads the assistant's header.")
        template = validate(Template, template.model_dump() | {"marker": recipe.prm.marker}, "prm.marker")
    if trained is not None and template != trained.template:
        logger.warning("%s was trained with another template than the recipe's.", source.name)
    return template


def _ids(pieces: PieceTokenizer, text: str, name: str) -> list[int]:
    if not (ids := pieces.encode_text(text)):
        raise InputError(f"{name}, {text!r}, has no tokens in this tokenizer. Choose another.")
    if pieces.has_unknown(ids):
        logger.warning("The tokenizer does not know %s, %r, and reads it as its unknown token.", name, text)
    return ids


def max_length(requested: int | None, source: ModelSource) -> int:
    limit = length_limit(source.config, source.tokenizer)
    if requested is None:
        return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
    if limit is not None and requested > limit:
        raise InputError(f"data.max_length is {requested}, but the model reads at most {limit} tokens.")
    return requested
