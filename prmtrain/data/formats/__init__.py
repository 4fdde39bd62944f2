"""One reader per row format, and detection by field names."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from prmtrain.data.formats.base import Reader
from prmtrain.data.formats.benchmarks import BigBenchMistakeReader, PRMBenchReader
from prmtrain.data.formats.math_shepherd import MathShepherdReader
from prmtrain.data.formats.prm800k import CandidateReader, RawReader
from prmtrain.data.formats.samples import (
    GSM8KSolutionsReader,
    PRM800KScoredReader,
    QwenSamplesReader,
    SearchAndLearnReader,
)
from prmtrain.data.formats.stepwise import FoVerReader, ProcessBenchReader, TraceReader, TRLReader
from prmtrain.errors import InputError, brief, suggest

# A format with all its fields present wins, then the one with the most present, then the first listed.
READERS: dict[str, type[Reader]] = {
    "trace": TraceReader,
    "processbench": ProcessBenchReader,
    "fover": FoVerReader,
    "trl": TRLReader,
    "prm800k": RawReader,
    "prm800k_candidates": CandidateReader,
    "math_shepherd": MathShepherdReader,
    "bigbench_mistake": BigBenchMistakeReader,
    "prmbench": PRMBenchReader,
    "search_and_learn": SearchAndLearnReader,
    "qwen_samples": QwenSamplesReader,
    "gsm8k_solutions": GSM8KSolutionsReader,
    "prm800k_scored": PRM800KScoredReader,
}
_OPTIONAL_LABELS = {reader.optional_labels for reader in READERS.values()}


def detect(row: Mapping[str, Any]) -> str:
    # A table that joins formats has nulls in the other formats' label columns.
    if _OPTIONAL_LABELS.isdisjoint(row):
        return _detect(tuple(row))
    return _detect(tuple(key for key, value in row.items() if value is not None or key not in _OPTIONAL_LABELS))


@lru_cache(maxsize=64)  # every row is checked, and nearly all have the fields of the one before
def _detect(fields: tuple[str, ...]) -> str:
    name = max(READERS, key=lambda name: _likeness(READERS[name], fields))
    reader = READERS[name]
    if sum(key in fields for key in reader.fields) < 2:
        raise InputError(
            f"no known format has the fields {brief(list(fields))}; "
            "prmtrain's own rows have 'problem', 'steps' and 'labels'"
        )
    require_fields(fields, name)
    if reader.optional_labels is not None and reader.optional_labels not in fields:
        # Reading a labelled file as unlabelled would lose its labels without a word.
        for key in fields:
            if key.lower().endswith(("label", "labels", "ratings")) or suggest(key, [reader.optional_labels]):
                raise InputError(
                    f"the field {reader.optional_labels!r} is missing, but there is {key!r}. Write each step's label "
                    f'there as true, false or "neutral" (0 would mean wrong, not neutral), or give the format as '
                    f"{name} to read the rows unlabelled"
                )
    return name


def require_fields(fields: Collection[str], name: str) -> None:
    reader = READERS[name]
    for key in reader.fields:
        if key not in fields and key != reader.optional_labels:
            raise InputError(f"the field {key!r} is missing, which the {name} format needs")


def _likeness(reader: type[Reader], fields: Collection[str]) -> tuple[bool, int]:
    found = sum(key in fields for key in reader.fields)
    if reader is PRM800KScoredReader and ("steps" in fields or "solution_steps" in fields):
        return False, 0
    return found == len(reader.fields), found
