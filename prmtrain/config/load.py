"""From a YAML file and `section.key=value` overrides to a validated recipe."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from prmtrain.config.recipe import Recipe, SFTRecipe
from prmtrain.config.section import flatten, validate
from prmtrain.errors import InputError, first_line, suggest
from prmtrain.files import RECIPE_FILE, open_output, user_path

SFT_FILE = "sft.yaml"
SWEEP_FILE = "sweep.yaml"

_OVERRIDE = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_SCALARS = {
    "tag:yaml.org,2002:bool": r"true|True|TRUE|false|False|FALSE",
    "tag:yaml.org,2002:null": r"null|Null|NULL|~|",
    "tag:yaml.org,2002:int": r"[-+]?(0|[1-9][0-9_]*)",
    "tag:yaml.org,2002:float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "tag:yaml.org,2002:merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys. Unlike in YAML 1.1, `1e-5` is a number, while `no` and `007` are text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {None: [(tag, re.compile(f"(?:{text})$")) for tag, text in _SCALARS.items()]}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote line breaks, so that templates are legible, and anything that could be read back as a number."""
        quoted = "\n" in text or re.fullmatch(r"[-+.\deE]+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def load_recipe(recipe: str | None, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe by path or bundled name, if one is given, and apply the overrides in order."""
    return validate(Recipe, recipe_values(recipe, overrides), recipe or "the settings")


def load_sft_recipe(recipe: str | None, overrides: Sequence[str] = ()) -> SFTRecipe:
    return validate(SFTRecipe, recipe_values(recipe, overrides, SFT_FILE), recipe or "the settings")


def recipe_values(recipe: str | None, overrides: Sequence[str], file: str = RECIPE_FILE) -> dict[str, Any]:
    values = {} if recipe is None else read_yaml(find_recipe(recipe, file))
    for override in overrides:
        _apply(values, override)
    return values


def is_override(argument: str) -> bool:
    return _OVERRIDE.fullmatch(argument) is not None


def without_dashes(argument: str) -> str:
    """`wandb agent` writes an override as --section.key=value."""
    return re.sub(r"^--(?=\w+\.[\w.]+=)", "", argument)


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """A mapping given for a whole section sets those keys of it, and leaves the others."""
    flat = [flatten({key: value}) if "." not in key else {key: value} for key, value in values.items()]
    return [_as_override(key, value) for members in flat for key, value in members.items()]


def _as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def bundled_folder(name: str) -> Path:
    """A wheel holds `recipes` and `configs` inside the package; a checkout holds them beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def bundled_recipes(file: str = RECIPE_FILE) -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(bundled_folder("recipes").glob(f"*/{file}"))}


def find_recipe(recipe: str, file: str) -> Path:
    """A file, a bundled name, or a folder that holds `file`."""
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
    values = _parse(path.read_bytes(), str(path))
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise InputError(f"{path}: this must be a mapping of sections, such as `model:` and `data:`.")
    return {section: keys for section, keys in values.items() if keys is not None}


def write_yaml(path: Path, values: Mapping[str, Any], heading: str) -> None:
    with open_output(path) as stream:
        stream.write(heading)
        yaml.dump(values, stream, _Dumper, sort_keys=False, allow_unicode=True)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {first_line(error)}") from None


def _apply(values: dict[str, Any], override: str) -> None:
    match = _OVERRIDE.fullmatch(override)
    if match is None:
        raise InputError(f"{override!r} is not an override; write section.key=value.")
    *parents, name = match[1].split(".")
    for depth, parent in enumerate(parents, 1):
        child = values.get(parent)
        if isinstance(child, list) and len(child) == 1:
            child = child[0]
        if isinstance(child, str) and parents[:depth] in (["data", "train"], ["data", "eval"]):
            child = {"path": child}
        if child is not None and not isinstance(child, dict):
            key = ".".join(parents[:depth])
            raise InputError(f"cannot set {match[1]}: {key} is not a mapping. Set {key} as a whole.")
        values[parent] = values = dict(child or {})  # a copy, since a YAML anchor may share it
    values[name] = _override_value(match[2], override)


def _override_value(text: str, override: str) -> Any:
    """Numbers, booleans, null, lists, mappings and quoted strings are YAML; anything else stays as typed."""
    is_yaml = text.startswith(("[", "{", '"', "'")) or any(re.fullmatch(form, text) for form in _SCALARS.values())
    return _parse(text, override) if is_yaml and text != "<<" else text
