"""Published data sets that need no reader, only the flags that a user would otherwise type.

A preset applies to a file whose first row has all of its `signs`. What the user states comes first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data.fields import STATED_LABELS, STEPS, fold, key_of
from prmtrain.data.paths import with_paths
from prmtrain.data.rows import Row


@dataclass(frozen=True)
class Preset:
    name: str
    signs: tuple[str, ...]  # names or paths
    columns: Mapping[str, str]
    keys: Mapping[str, Any] = field(default_factory=dict)  # a source's other keys


_MR_ERROR, _BEN_ERROR = "model_output_solution_first_error_step", "Model_Solution_First_Error_Step"
_MR = {"first_error": _MR_ERROR, "gold_answer": "ground_truth_answer", "correct": "model_output_answer_correctness"}

PRESETS = (
    Preset("MR-GSM8K", ("model_output_steps", _MR_ERROR), {"steps": "model_output_steps", **_MR}, {"first_step": 1}),
    Preset(
        "MR-MATH",
        ("model_output_step_format",),
        {"steps": "model_output_step_format[*].join('\n', @)", **_MR},
        {"first_step": 1},
    ),
    Preset(
        "MR-Ben",
        ("Model_Solution_Steps", _BEN_ERROR),
        {
            "problem": "Question && join('\n\n', [Question, Options][?@])",
            "steps": "numbered(Model_Solution_Steps)",
            "first_error": _BEN_ERROR,
            "gold_answer": "Ground_Truth_Answer_Modified || Ground_Truth_Answer",
            "correct": "Model_Solution_Correctness",
        },
        {"first_step": 1},
    ),
    Preset(
        "DeltaBench",
        ("sections", "reason_error_section_numbers"),
        {
            "steps": "sections[*].content",
            "error_steps": "reason_error_section_numbers",
            "gold_answer": "answer",
            "correct": "final_correct",
        },
        {"first_step": 1},
    ),
    Preset("VersaPRM", ("chain_of_thoughts[0].augs",), {"solutions": "chain_of_thoughts"}, {"zero_means": "neutral"}),
    Preset("Qwen2.5-Math's samples", ("code", "pred", "score"), {"response": "code"}),
)


def with_preset(source: Source, first: Row) -> tuple[Source, str | None]:
    """Return the source with the settings of the preset that its first row fits, and that preset's name, if any."""
    stated = source.columns or {}

    def has(path: str) -> bool:
        return key_of(with_paths(first, [path]).fields or {}, path) is not None

    is_plain = source.format or source.step_separator or ("steps" not in stated and any(map(has, STEPS)))
    for preset in () if is_plain else PRESETS:
        if not all(map(has, preset.signs)):
            continue
        # A user who names the field that a preset's path starts from means that path.
        own = {ours: path for ours, path in stated.items() if not _is_part(path, preset.columns.get(ours, ""))}
        is_relabelled = not own.keys().isdisjoint(STATED_LABELS)
        columns = {
            ours: path
            for ours, path in preset.columns.items()
            if has(path) and fold(path) not in map(fold, own.values())
            if ours in stated or not has(ours)
            if not (is_relabelled and ours in STATED_LABELS)
        }
        if not columns.keys() & {"steps", "solutions", "response"}:
            continue
        keys = {key: value for key, value in preset.keys.items() if getattr(source, key) is None}
        if is_relabelled and not {*map(fold, own.values())} & {_MR_ERROR, *map(fold, preset.signs[1:])}:
            keys = {}
        return source.model_copy(update=keys | {"columns": columns | own}), preset.name
    return source, None


def _is_part(name: str, path: str) -> bool:
    return name.lower() in path.lower().replace("(", " ").replace(")", " ").replace("[", " ").split()
