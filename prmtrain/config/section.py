"""The base of every settings model, and pydantic's errors reworded as advice on dotted keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from pydantic_core import ErrorDetails

from prmtrain.config import other_tools
from prmtrain.config.yaml_text import Spelt
from prmtrain.errors import InputError, brief

_ABBREVIATIONS = {"rank": "r", "lr": "learning_rate", "epochs": "num_train_epochs", "batch_size": "labels_per_step"}
_EXPECTED = {"model_type": "Input should be a mapping of keys", "string_type": "Input should be text; put it in quotes"}
_NOT_TEXT = "this key is text, but its value reads as the number {}. Put it in quotes."
# What is meant by a value that stands in place of a whole section.
_MAIN_KEYS = {
    "model": "model.name_or_path",
    "lora": "lora.r",
    "data": "data.train",
    "packing": "packing.max_tokens (rows are always packed)",
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_lossy_conversion(cls, value: Any, convert: Callable[[Any], Any]) -> Any:
        converted = convert(value)
        if isinstance(value, float) and isinstance(converted, str):  # it may have lost its spelling on the way here
            raise ValueError(_NOT_TEXT.format(value))
        check_unchanged(value, converted)
        return converted


def check_unchanged(value: Any, converted: Any) -> None:
    """Refuse a conversion whose result is not what the user wrote."""
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise ValueError(f"this key is not a switch, so it cannot be {str(value).lower()}.")
    if isinstance(value, Spelt) and isinstance(converted, str):
        raise ValueError(_NOT_TEXT.format(value))


SectionT = TypeVar("SectionT", bound=Section)


def validate(model: type[SectionT], values: Any, origin: str) -> SectionT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        causes = [_explain(detail, model) for detail in error.errors()]
        raise InputError(f"{origin}: " + "\n  ".join(causes)) from None


def dotted_keys(model: type[Section]) -> Iterator[str]:
    """Every key of a model and of the sections inside it."""
    for name, field in model.model_fields.items():
        yield name
        for section in _sections(field.annotation):
            yield from (f"{name}.{key}" for key in dotted_keys(section))


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """The sections of a recipe as one mapping from `section.key`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def unknown_key(key: str, known: Iterable[str]) -> str:
    """Say that a key is unknown, and what to write instead."""
    return f"unknown key {key!r}. {key_advice(key, known)}".rstrip()


def key_advice(key: str, known: Iterable[str]) -> str:
    """Our key for another tool's, else the same name in another section, else the nearest spelling."""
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
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _explain(detail: ErrorDetails, model: type[Section]) -> str:
    key = ".".join(part for part in detail["loc"] if isinstance(part, str) and not part.startswith("<"))
    if detail["type"] == "extra_forbidden":
        if "." in (last := str(detail["loc"][-1])):
            return f"{last!r} is written as an override is. In a file, indent each key under its section."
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
