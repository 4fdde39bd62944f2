"""`Section`, the base class of all settings, and `validate`, which rewords pydantic's errors as advice on keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from prmtrain.config import other_tools
from prmtrain.config.yaml_text import SpeltNumber
from prmtrain.errors import InputError, brief

_ABBREVIATIONS = {"rank": "r", "lr": "learning_rate", "epochs": "num_train_epochs", "batch_size": "labels_per_step"}
_EXPECTED = {"model_type": "Input should be a mapping of keys", "string_type": "Input should be text; put it in quotes"}
_NOT_TEXT = "this key is text, but its value reads as the number {}. Put it in quotes."
# The key to suggest when a section is given a single value, as in `model: gpt2`.
_MAIN_KEYS = {
    "model": "model.name_or_path",
    "lora": "lora.r",
    "data": "data.train",
    "packing": "packing.max_tokens (rows are always packed)",
}


class Section(BaseModel):
    """An immutable group of settings that refuses unknown keys. The docstring under a field is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_lossy_conversion(cls, value: Any, convert: Callable[[Any], Any]) -> Any:
        converted = convert(value)
        if isinstance(value, float) and isinstance(converted, str):  # it may have lost its spelling on the way here
            raise ValueError(_NOT_TEXT.format(value))
        check_unchanged(value, converted)
        return converted


def check_unchanged(value: Any, converted: Any) -> None:
    """Refuse a conversion that changes what the user wrote, such as `true` to 1 or `1.10` to "1.1"."""
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise ValueError(f"this key is not a switch, so it cannot be {str(value).lower()}.")
    if isinstance(value, SpeltNumber) and isinstance(converted, str):
        raise ValueError(_NOT_TEXT.format(value))


SectionT = TypeVar("SectionT", bound=Section)


def validate(model: type[SectionT], values: Any, origin: str) -> SectionT:
    """Return `values` as a `model`, or raise one `InputError` that names `origin` and lists every mistake."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        causes = [_explain(detail, model) for detail in error.errors()]
        raise InputError(f"{origin}: " + "\n  ".join(causes)) from None


def dotted_keys(model: type[Section]) -> dict[str, FieldInfo]:
    """Return every key of a model and of the sections inside it, such as `data.train.path`, with its field."""
    fields = {}
    for name, field in model.model_fields.items():
        fields[name] = field
        for section in _sections(field.annotation):
            fields |= {f"{name}.{key}": inner for key, inner in dotted_keys(section).items()}
    return fields


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's sections as one mapping from `section.key` to its value. Deeper mappings stay nested."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def unknown_key(key: str, known: Iterable[str]) -> str:
    """Return the message for an unknown key, with what to write instead."""
    return f"unknown key {key!r}. {key_advice(key, known)}".rstrip()


def key_advice(key: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests a key in place of an unknown one, or "".

    In order of preference, that is our equivalent of another tool's key, the same name in another section, or the
    nearest spelling.
    """
    section, _, name = key.rpartition(".")
    name, known = name.lower().replace("-", "_"), list(known)
    name = _ABBREVIATIONS.get(name, name)
    if "train.learning_rate" in known:  # a recipe, and not a sweep's or a model's settings
        if advice := other_tools.advice(name, known):
            return advice
        known += [f"train.{field}" for field in other_tools.TRAINER_KEYS]
    everywhere: dict[str, str] = {}
    siblings: dict[str, str] = {}
    for other in known:
        other_section, _, other_name = other.rpartition(".")
        everywhere.setdefault(other_name, other)
        if other_section == section:
            siblings[other_name] = other
    for keys, closeness in ((everywhere, 1.0), (siblings, 0.6), (everywhere, 0.7)):
        if nearest := get_close_matches(name, list(keys), n=1, cutoff=closeness):
            return f"Did you mean {keys[nearest[0]]!r}?"
    return ""


def _sections(annotation: Any) -> Iterator[type[Section]]:
    """Yield the sections that a type is or contains, such as `Source` for `tuple[Source, ...]`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _explain(detail: ErrorDetails, model: type[Section]) -> str:
    """Reword one of pydantic's errors. Names in angle brackets are tags of a union, and no part of the key."""
    key = ".".join(part for part in detail["loc"] if isinstance(part, str) and not part.startswith("<"))
    if detail["type"] == "extra_forbidden":
        if "." in (last := str(detail["loc"][-1])):
            return f"{last!r} is written like an override. In a file, indent each key under its section."
        return unknown_key(key, dotted_keys(model))
    if detail["type"] == "model_type" and key in _MAIN_KEYS:
        return f"{key} is {brief(detail['input'])}, but it is a section of keys, such as {_MAIN_KEYS[key]}."
    if detail["type"] == "missing":
        return f"{key} is required."
    if detail["type"] == "value_error":
        cause = str(detail["ctx"]["error"])
        return f"{key}: {cause}" if key else cause
    expected = _EXPECTED.get(detail["type"], detail["msg"])
    return f"{key or 'the file'} is {brief(detail['input'])}. {expected}."
