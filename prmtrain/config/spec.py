"""`prm.json`: all that is needed, beside the weights and the tokenizer, to read a model."""

import json
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from prmtrain.config.section import Section, validate
from prmtrain.errors import InputError
from prmtrain.runtime.files import write_json
from prmtrain.types import CLASSES, Aggregate

SPEC_FILE = "prm.json"
SPEC_FORMAT_VERSION: Final = 1

Side = Literal["positive", "negative"]
_Text = Annotated[str, Field(min_length=0)]  # with any constraint, pydantic refuses what is not Unicode


class Template(Section):
    """A trace reads `prefix step marker separator step marker ...`. The defaults are the plain template.

    Only `{problem}`, `{step}` and `{n}` are filled in; every other brace is text.
    """

    prefix: _Text = "{problem}\n\n"
    """Comes once, first; holds `{problem}`."""
    step: _Text = "{step}"
    """Holds `{step}`, and may hold its number `{n}`, from 1."""
    marker: str = Field(default="\n\n", min_length=1)
    """Follows every step; the step's score is read here."""
    separator: _Text = ""
    """Stands between a marker and the next step."""
    read_at: Literal["first", "last"] = "last"
    """Which of the marker's tokens is read."""
    add_bos: bool = True
    """Start with the special tokens that the tokenizer puts before a text."""
    strip: bool = False
    """Remove white space around the problem and each step."""
    tokenise_apart: bool = Field(default=False, exclude_if=lambda apart: not apart)
    """Tokenise the prefix or separator, the step and the marker each as a text of its own, as some trainers do."""

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        homes = {"{problem}": "prefix", "{step}": "step", "{n}": "step"}
        for placeholder, home in homes.items():
            if placeholder != "{n}" and placeholder not in getattr(self, home):
                raise ValueError(f"{home} must contain {placeholder}.")
            for part in ("prefix", "step", "marker", "separator"):
                if part != home and placeholder in getattr(self, part):
                    raise ValueError(f"{placeholder} belongs in {home}, not in {part}.")
        return self


class LabelTokens(Section):
    """What a `label_token` head says for each class. Only the first token of each word is read."""

    wrong: _Text = "incorrect"
    correct: _Text = "correct"
    neutral: _Text = "neutral"


class PRMSpec(Section):
    format_version: Literal[1] = SPEC_FORMAT_VERSION
    head: str
    classes: tuple[str, ...]
    loss: str
    template: Template
    marker_ids: tuple[int, ...]
    label_tokens: LabelTokens | None = None
    label_token_ids: tuple[int, ...] = ()
    score_neutral_as: Side = "positive"
    aggregate: Aggregate = "min"
    temperature: PositiveFloat = Field(default=1.0, exclude_if=lambda temperature: temperature == 1)
    """Divides the logit of every step's score."""
    base_in_4bit: bool = Field(default=False, exclude_if=lambda quantised: not quantised)
    """The model is an adapter that was trained over 4-bit weights, and scores the same only over those."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if self.classes not in (CLASSES[:2], CLASSES):
            raise ValueError(f"classes must be {list(CLASSES[:2])} or {list(CLASSES)}.")
        return self

    def save(self, folder: Path) -> None:
        write_json(folder / SPEC_FILE, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        version = values.get("format_version") if isinstance(values, dict) else None
        if isinstance(version, int) and version > SPEC_FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, from a newer prmtrain. Upgrade prmtrain.")
        return validate(cls, values, str(path))
