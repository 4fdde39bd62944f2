"""Reading a recipe: from a YAML file, a shipped name or a Python mapping, with `section.key=value` overrides.

A recipe that holds a secret is refused, since recipes are saved, sent to trackers and uploaded with the model.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from prmtrain.config import yaml_text
from prmtrain.config.recipe import Recipe, SFTRecipe
from prmtrain.config.section import flatten, validate
from prmtrain.errors import InputError, brief, suggest
from prmtrain.runtime.files import open_output, user_path

# The files of a run's folder.
RECIPE_FILE = "recipe.yaml"
METRICS_FILE = "metrics.json"
LOG_FILE = "log.jsonl"
# The files that may stand beside a shipped recipe.
SFT_FILE = "sft.yaml"
SWEEP_FILE = "sweep.yaml"

GivenRecipe = Mapping[str, Any] | str | os.PathLike[str] | Recipe | None
_OVERRIDE = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")
_SHORTEST = 16  # a shorter key is a placeholder, such as "EMPTY"
_SECRET_KEY = re.compile(r"(^|[._])((hub|hf|auth|access)_token|api_key|password)$|(^|\.)token$")
_SECRET_TEXT = {
    "a Hub token": re.compile(r"\bhf_[A-Za-z]{34}\b"),
    "an address with a password": re.compile(r"://[^/\s@:]*:[^/\s@]+@"),
    "an address with a token": re.compile(r"[?&][\w-]{0,20}(token|api_?key|signature|sig)=", re.IGNORECASE),
}
_ADVICE = (
    "Recipes are saved and sent to trackers, so they take no secret. "
    "Set HF_TOKEN or WANDB_API_KEY in the environment, and download any other private file first."
)


def load_recipe(recipe: str | None, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe by path or bundled name, if one is given, and apply the overrides in order."""
    return validate(Recipe, recipe_values(recipe, overrides), recipe or "the settings")


def as_recipe(recipe: GivenRecipe, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe that was given from Python. In either mapping, keys may be nested or dotted."""
    if isinstance(recipe, Recipe) and not overrides:
        return recipe
    name = os.fspath(recipe) if isinstance(recipe, str | os.PathLike) else None
    values = recipe_values(name, ())
    recipe = recipe.model_dump(mode="json", exclude_unset=True) if isinstance(recipe, Recipe) else recipe
    for given in (None if name else recipe, overrides):
        if given is not None and not isinstance(given, Mapping):
            raise InputError(
                f"a recipe is a mapping, a file or a shipped name, not {brief(given)}. Data goes in `data`."
            )
        for key, value in _by_dotted_key(given or {}):
            _set(values, key, json.loads(json.dumps(value, default=partial(_as_json, key))))
    refuse_secrets(values, name or "the recipe")
    return validate(Recipe, values, name or "the recipe")


def _as_json(key: str, value: Any) -> Any:
    """Return a path or a number of another library as a plain value, and refuse any other object."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Real):  # such as numpy's
        return int(value) if isinstance(value, Integral) else float(value)
    raise InputError(
        f"{key} is {brief(value)}, which a recipe cannot hold. Pass data and models as arguments of their own."
    )


def load_sft_recipe(recipe: str | None, overrides: Sequence[str] = ()) -> SFTRecipe:
    """Like `load_recipe`, for supervised tuning."""
    return validate(SFTRecipe, recipe_values(recipe, overrides, SFT_FILE), recipe or "the settings")


def recipe_values(recipe: str | None, overrides: Sequence[str], file: str = RECIPE_FILE) -> dict[str, Any]:
    """Return a recipe's values with the overrides applied, checked for secrets but not yet validated."""
    values = {} if recipe is None else read_yaml(find_recipe(recipe, file))
    for override in overrides:
        if (match := _OVERRIDE.fullmatch(override)) is None:
            refuse_secrets({"an argument": override}, "the settings")  # before the message repeats it
            raise InputError(f"{brief(override)} is not an override; write section.key=value, with no spaces.")
        _set(values, match[1], _override_value(match[2], match[1]))
    refuse_secrets(values, recipe or "the settings")
    return values


def is_override(argument: str) -> bool:
    return _OVERRIDE.fullmatch(argument) is not None


def without_dashes(argument: str) -> str:
    """Turn `--section.key=value`, as `wandb agent` writes it, into an override. Other arguments are unchanged."""
    return re.sub(r"^--(?=\w+\.[\w.]+=)", "", argument)


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """Return the values as `key=value` overrides. A mapping given for a section sets only the keys that it has."""
    return [_as_override(key, value) for key, value in _by_dotted_key(values)]


def _by_dotted_key(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from (flatten({key: value}) if "." not in key else {key: value}).items()


def _as_override(key: str, value: Any) -> str:
    text = value.spelling if isinstance(value, yaml_text.SpeltNumber) else json.dumps(value, ensure_ascii=False)
    return f"{key}={text}"


def bundled_folder(name: str) -> Path:
    """Return the folder `recipes`, `configs` or `launch`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def bundled_recipes(file: str = RECIPE_FILE) -> dict[str, Path]:
    """Return the path of `file` in each shipped recipe that has one, by the recipe's name."""
    return {path.parent.name: path for path in sorted(bundled_folder("recipes").glob(f"*/{file}"))}


def find_recipe(recipe: str, file: str) -> Path:
    """Return the path that `recipe` stands for. It is a file, a shipped name, or a folder that holds `file`."""
    path, bundled = user_path(recipe), bundled_recipes(file)
    if path.exists() and not path.is_dir():
        return path
    if recipe in bundled:
        return bundled[recipe]
    if (path / file).is_file():
        return path / file
    raise InputError(
        f"{recipe} is neither a file nor a bundled recipe ({', '.join(bundled)}).{suggest(recipe, bundled)}"
    )


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, without its empty sections."""
    if (values := yaml_text.read(path)) is None:
        return {}
    if not isinstance(values, dict):
        raise InputError(f"{path}: this must be a mapping of sections, such as `model:` and `data:`.")
    return {section: keys for section, keys in values.items() if keys is not None}


def write_yaml(path: Path, values: Mapping[str, Any], heading: str) -> None:
    with open_output(path) as stream:
        stream.write(heading)
        yaml_text.dump(values, stream)


def _set(values: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a dotted key in nested mappings. A single source counts as a mapping, even if it is written as a path."""
    *parents, name = dotted.split(".")
    if len(parents) >= yaml_text.MOST_LEVELS:
        raise InputError(f"the key {brief(dotted)} is nested more than {yaml_text.MOST_LEVELS} deep.")
    for depth, parent in enumerate(parents, 1):
        child = values.get(parent)
        if isinstance(child, list) and len(child) == 1:
            child = child[0]
        if isinstance(child, str) and parents[:depth] in (["data", "train"], ["data", "eval"]):
            child = {"path": child}
        if child is not None and not isinstance(child, dict):
            key = ".".join(parents[:depth])
            raise InputError(f"cannot set {dotted}: {key} is not a mapping. Set {key} as a whole.")
        values[parent] = values = dict(child or {})  # a copy, since a YAML anchor may share it
    values[name] = value


def _override_value(text: str, key: str) -> Any:
    """Parse a number, a boolean, null, a list, a mapping or a quoted string as YAML. Other text stays as typed."""
    is_yaml = text.startswith(("[", "{", '"', "'")) or yaml_text.is_scalar(text)
    return yaml_text.parse(text, f"the value of {key}") if is_yaml else text


def refuse_secrets(values: Any, origin: str) -> None:
    """Raise `InputError` if any value looks like a token or a password. The message names the key, never the value."""
    for key, value in _entries(values, ""):
        if found := "a secret" if value and _SECRET_KEY.search(key) else _secret_in(value):
            raise InputError(f"{origin}: {key} holds {found}. {_ADVICE}")


def _secret_in(value: Any) -> str | None:
    """Return the kind of secret that a value holds, or None."""
    if not isinstance(value, str):
        return None
    for name in _VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _SHORTEST and secret in value:
            return f"the value of {name}"
    return next((what for what, form in _SECRET_TEXT.items() if form.search(value)), None)


def _entries(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield a value and everything nested in it, each with its dotted key."""
    yield key, value
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _entries(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _entries(item, key)
