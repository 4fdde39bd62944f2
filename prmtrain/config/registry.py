"""Finding a format, a head or an objective by the name that a recipe gives.

Each is a class that registers itself when it is defined, so a new one is one file, inside the package or outside it.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from prmtrain.errors import InputError


class Registry:
    """The classes of one kind, by name.

    With `by_file`, each of the package's classes is named after its file. The names are then known without importing
    anything, so a recipe is checked before torch is loaded.
    """

    def __init__(self, package: str, *, by_file: bool) -> None:
        self._package, self._by_file = f"prmtrain.{package}", by_file
        folder = Path(__file__).parents[1].joinpath(*package.split("."))
        self._files = sorted({path.stem for path in folder.glob("*.py")} - {"__init__", "base"})
        self._classes: dict[str, Any] = {}

    def add(self, kind: Any) -> None:
        """Register a class under its `name`. Defining it again, as a notebook does, replaces it."""
        if not self._is_ours(kind) and kind.name in self.names() and self._is_ours(self[kind.name]):
            raise InputError(f"{kind.__name__}: the name {kind.name!r} is one of prmtrain's own. Choose another.")
        self._classes[kind.name] = kind

    def names(self) -> list[str]:
        for file in () if self._by_file else self._files:
            import_module(f"{self._package}.{file}")
        return sorted({*self._classes, *(self._files if self._by_file else ())})

    def __getitem__(self, name: str) -> Any:
        if name not in self._classes and name in self.names() and self._by_file:
            module = import_module(f"{self._package}.{name}")
            if name not in self._classes:
                raise TypeError(f'{module.__file__} must define a class with `name = "{name}"`.')
        return self._classes[name]

    def checked(self, name: str) -> str:
        """Return the name if it is known, and otherwise raise the `ValueError` that pydantic expects."""
        if name not in self.names():
            raise ValueError(f"{name!r} is unknown; choose from {', '.join(self.names())}.")
        return name

    @property
    def has_outside_classes(self) -> bool:
        return not all(map(self._is_ours, self._classes.values()))

    def _is_ours(self, kind: Any) -> bool:
        return bool(kind.__module__.startswith(f"{self._package}."))


FORMATS = Registry("data.formats", by_file=False)
HEADS = Registry("model.heads", by_file=True)
OBJECTIVES = Registry("objectives", by_file=True)
FROM_PYTHON = "python:"  # in a saved recipe, before the name of a loss that was passed to `train`
