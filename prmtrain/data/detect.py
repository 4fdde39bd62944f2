"""Which format a row is in, and which of its keys are that format's fields.

Only the keys and the types of their values count, so the answer is worked out once for all rows of one shape.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType

from prmtrain.config.recipe import Source
from prmtrain.config.registry import FORMATS
from prmtrain.data.fields import COMMON, LABELS, SOLUTIONS, STEPS, fold, how_to_state, only, problem_keys, spellings
from prmtrain.data.formats.base import Format
from prmtrain.errors import InputError, brief, suggest

# They pass through a trace, and `eval` reads them.
_FOR_EVAL = ("step_scores", "is_correct", "prm_score", "orm_score", "given_answer", "ground_truth_answer")
_ANY_FORMAT = {*COMMON, *_FOR_EVAL, "score"}

_Names = Mapping[str, list[str]]  # our name, and the keys that may stand for it


@dataclass(frozen=True, slots=True)
class Match:
    format: str
    renames: Mapping[str, str]  # from the row's key to the format's field, where they differ
    labels: str | None  # the row's key for labels that are on the source's scale
    outcome: str | None  # the row's key for `correct`, if only its spelling in another case says so


def all_formats() -> dict[str, type[Format]]:
    """Return the formats by name, in their order of precedence."""
    return {name: FORMATS[name] for name in sorted(FORMATS.names(), key=lambda name: FORMATS[name].precedence)}


def known_fields() -> set[str]:
    """Return every field name that some format reads."""
    return _ANY_FORMAT.union(*((*each.fields, *each.optional) for each in all_formats().values()))


def detect(kinds: Mapping[str, type], source: Source) -> Match:
    """`kinds` has the type of each of a row's fields."""
    columns, formats = source.columns or {}, all_formats()
    optional_labels = {each.optional_labels for each in formats.values()}
    # A table that joins formats has nulls in the other formats' label columns.
    names = {
        name: keys
        for name, keys in spellings(kinds, columns).items()
        if name in columns or name not in optional_labels or kinds[keys[0]] is not NoneType
    }
    if "steps" in names and "steps" not in {*kinds, *columns} and kinds[names["steps"][0]] in (int, float):
        del names["steps"]  # the data's own count of them
    if source.step_separator and "steps" not in names and (solutions := _step_keys(names, kinds)):
        names["steps"] = solutions
    found = {name: _match(reader, names, kinds, source) for name, reader in formats.items()}
    likeliest = max(found, key=lambda name: _likeness(formats[name], found[name], names, kinds, columns))
    name = source.format or likeliest
    reader, keys = formats[name], found[name]
    if len(kinds) > 1 and {*kinds.values()} == {dict} and name not in ("prm800k", "math_aps_tree"):
        raise InputError(
            "every field is an object, as when pandas saves a table by columns. Save it by rows, with "
            "to_json(orient='records', lines=True)"
        )
    if source.format is None and len(keys) < min(2, len(reader.fields)):
        raise InputError(
            f"no known format has the fields {brief(list(kinds))}; prmtrain's own rows have 'problem', 'steps' and "
            f"'labels'. {how_to_state('steps' if problem_keys(names, kinds) else 'problem')}"
        )
    _check(name, keys, kinds, source)
    others = {*_ANY_FORMAT, *reader.optional}
    if "step_scores" not in names and "score" not in columns:  # then a `Score` is the data's own, not a model's
        others.remove("score")
    # An `Answer` that is a list is not our `answer`, and passes through as it is.
    others -= {
        other for other in COMMON if other in names and other not in columns and kinds[names[other][0]] in (list, dict)
    }
    if "format_version" not in columns:  # prmtrain writes it, and spells it one way
        others.discard("format_version")
    keys = {other: names[other] for other in others if other in names} | keys
    renames = {key: field for field, given in keys.items() if (key := only(field, given)) != field}
    outcome = next((key for key in renames if renames[key] == "correct" and "correct" not in columns), None)
    return Match(name, renames, keys[reader.scaled][0] if reader.scaled in keys else None, outcome)


def _match(reader: type[Format], names: _Names, kinds: Mapping[str, type], source: Source) -> dict[str, list[str]]:
    """The keys for each of the format's fields that the row has."""
    found = {}
    for field in reader.fields:
        role = reader.roles.get(field)
        if role in (source.columns or ()):
            found[field] = names[str(role)]
        elif field in names:
            found[field] = names[field]
        elif role == "problem":
            found[field] = problem_keys(names, kinds)
        elif role == "steps":
            found[field] = _step_keys(names, kinds)
        elif role == "labels" and not (source.format and field == reader.optional_labels):
            found[field] = _keys(names, kinds, LABELS, list)
    return {field: keys for field, keys in found.items() if keys}


def _step_keys(names: _Names, kinds: Mapping[str, type]) -> list[str]:
    labelled = _keys(names, kinds, LABELS, list)  # without labels, `completions` are often whole solutions
    lists = [name for name in (*STEPS, "solution") if labelled or name != "completions"]
    return _keys(names, kinds, lists, list) or _keys(names, kinds, [*SOLUTIONS, *lists], str)


def _keys(names: _Names, kinds: Mapping[str, type], synonyms: Sequence[str], kind: type) -> list[str]:
    return list(dict.fromkeys(key for name in synonyms for key in names.get(name, ()) if kinds[key] is kind))


def _likeness(
    reader: type[Format], found: _Names, names: _Names, kinds: Mapping[str, type], columns: Mapping[str, str]
) -> tuple[int, int, int]:
    """A format that is whole wins, then one that lacks only its labels; then the most fields, spelt as it does."""
    if _unused(reader, columns) or any(name in names for name in reader.unless):
        return -1, 0, 0
    missing = {field for field in reader.fields if field not in found}
    if not missing <= {reader.optional_labels}:
        rank = 0
    elif not reader.fits({field: kinds[keys[0]] for field, keys in found.items()}, kinds):
        rank = 1 if len(found) > 1 else -1
    else:
        rank = 2 if missing else 3
    return rank, len(found), sum(keys == [field] for field, keys in found.items())


def _unused(reader: type[Format], columns: Mapping[str, str]) -> list[str]:
    used = {*reader.fields, *reader.roles.values(), *reader.optional, *_ANY_FORMAT}
    return [name for name in columns if name not in used]


def _check(name: str, found: _Names, kinds: Mapping[str, type], source: Source) -> None:
    reader = FORMATS[name]
    if unused := _unused(reader, source.columns or {}):
        raise InputError(f"a column is stated for {unused[0]!r}, but the {name} format has no such field")
    for field in reader.fields:
        if field not in found and field != reader.optional_labels:
            raise InputError(f"the field {field!r} is missing, which the {name} format needs. {how_to_state(field)}")
    labels = reader.optional_labels
    if source.format is None and labels is not None and labels not in found:
        # Reading a labelled file as unlabelled would lose its labels without a word.
        stated = {*map(fold, (source.columns or {}).values())}
        for key in (key for key, kind in kinds.items() if kind is not NoneType and fold(key) not in stated):
            if fold(key).endswith(("label", "labels", "ratings")) or suggest(fold(key), [labels]):
                raise InputError(
                    f"the field {labels!r} is missing, but there is {key!r}. If that lists a label for each step, say "
                    f"so with --column labels={shlex.quote(key)} or a source's `columns`; or give the format as {name} "
                    "to read the rows unlabelled"
                )
