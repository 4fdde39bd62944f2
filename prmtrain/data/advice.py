"""Flags that make a refused file readable. Candidates come from the first row's values, and each is tried on the file.

The message shows what the flags give, since a reading that raises no error may still not be the one that was meant.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data.fields import MARKER, PROBLEMS, fold
from prmtrain.data.labels import is_label
from prmtrain.errors import InputError, brief, counted
from prmtrain.types import Trace

_MOST_TRIES = 400
_IN_A_RECIPE = "A recipe's source takes those as `columns`, `step_separator` and `first_step`"
_PROBLEM = re.compile("|".join((*PROBLEMS, "task", "src", "source")))
_REFERENCE = re.compile("truth|gold|target|answer|^tools|^messages")
_ERROR = re.compile("error|mistake|wrong|incorrect|invalid|bad")
_LABEL = re.compile(r"^(?!.*prob).*(label|correct|verdict|rating|annot|mark|judg|grade|valid|value|reward)")
_OUTCOME = re.compile("correct|outcome|^label$")
_SAMPLES = re.compile("pred|sample|responses|generation|solutions|outputs|candidates")
_NUMBER = re.compile(r"step|index|idx|position|order|turn|^(n|no|nr|k)$")

_Option = dict[str, Any]  # stated columns by our name, and a source's other keys with "--" before them


def working_flags(
    fields: dict[str, Any], source: Source, read: Callable[[Source], list[Trace]], *, for_labels: bool = False
) -> str | None:
    """Return a sentence that names flags with which `read` succeeds, or None. Flags that give labels are preferred.

    `for_labels` is for a file that reads already, but without labels. Only flags that give it some are returned.
    """
    unlabelled, values = None, dict(_leaves(fields))
    for option in islice(_label_options(values) if for_labels else _options(values), _MOST_TRIES):
        columns = {ours: path for ours, path in option.items() if not ours.startswith("--")}
        stated = (source.columns or {}).items()
        kept = {ours: path for ours, path in stated if ours not in columns and path not in columns.values()}
        replaced = [
            f"--column {ours}={path}" for ours, path in stated if ours not in kept and columns.get(ours) != path
        ]
        keys = {"columns": kept | columns, "step_separator": option.get("--step-separator", source.step_separator)}
        is_numbered = source.first_step is None and columns.keys() & {"first_error", "error_steps"}
        for start in (None, 0, 1) if is_numbered else [source.first_step]:
            with suppress(InputError):
                traces = read(source.model_copy(update=keys | {"first_step": start}))
                sentence = _sentence(option, replaced, traces[0], asks=start != source.first_step)
                telling = [trace for trace in traces if len(trace.steps) > 1 or not for_labels]
                if any(label is not None for trace in telling for label in trace.labels):
                    return sentence
                unlabelled = unlabelled or sentence
                break
    return None if for_labels else unlabelled


def _label_options(values: Mapping[str, Any]) -> Iterator[_Option]:
    return (each for path in values if "score" not in fold(path) for each in _as_labels(path, values[path]))


def _options(values: Mapping[str, Any]) -> Iterator[_Option]:
    """Yield the sets of flags to try, from the fewest and likeliest on."""
    by_size = sorted(values, key=lambda path: -len(str(values[path])))
    texts = [path for path in by_size if isinstance(_single(values[path]), str) and not _REFERENCE.search(path)]
    texts.sort(key=lambda path: not _PROBLEM.search(fold(path)))
    problems = [{}, *({"problem": path} for path in texts[:3])]
    solutions = [{}, *islice((each for path in by_size for each in _as_steps(path, values)), 12)]
    labels = [{}, *islice(_label_options(values), 7)]
    yield from ({"input": path} for path in texts if MARKER in values[path])
    if {"chosen", "rejected"} <= values.keys():
        yield from ({"prefix": path} for path in by_size if "step" in fold(path) or "prefix" in fold(path))
        yield {"pos": "chosen", "neg": "rejected"}
    yield from filter(None, (a | b | c for a, b, c in product(problems, solutions, labels) if _is_distinct(a, b, c)))


def _sentence(option: _Option, replaced: list[str], trace: Trace, *, asks: bool) -> str:
    words = (
        f"{ours} {shlex.quote(repr(value)[1:-1])}"
        if ours.startswith("--")
        else f"--column {shlex.quote(f'{ours}={value}')}"
        for ours, value in option.items()
    )
    flags = " ".join(words) + (f" in place of {' '.join(replaced)}" if replaced else "")
    if asks:
        return (
            f"It reads with {flags}, and --first-step to say whether its steps count from 0 or from 1. {_IN_A_RECIPE}"
        )
    labels = f"labelled {brief(list(trace.labels))}" if {*trace.labels} != {None} else "unlabelled"
    steps = counted(len(trace.steps), "step")
    return f"With {flags} it reads as the problem {brief(trace.problem)} and {steps}, {labels}. {_IN_A_RECIPE}"


def _is_distinct(*options: _Option) -> bool:
    paths = [path for option in options for ours, path in option.items() if not ours.startswith("--")]
    return len(paths) == len({*paths})


def _leaves(fields: Mapping[str, Any], above: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each field, and of those in its objects and lists of objects."""
    for key, value in islice(fields.items(), 50):
        path = above + (key if (not above and not _is_nested(value)) or key.isidentifier() else f'"{key}"')
        if not (depth and _is_nested(value)):
            yield path, value
        elif isinstance(value, dict):
            if all(key[-1:].isdigit() for key in value):
                yield f"{path}.*", list(value.values())
            yield from _leaves(value, f"{path}.", depth - 1)
        else:
            yield from _leaves({name: [each.get(name) for each in value] for name in value[0]}, f"{path}[*].", 0)


def _is_nested(value: Any) -> bool:
    return bool(value) and all(isinstance(each, dict) for each in (value if isinstance(value, list) else [value]))


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _as_steps(path: str, values: Mapping[str, Any]) -> Iterator[_Option]:
    """Yield the ways in which a field may hold the steps."""
    value = values[path]
    if _REFERENCE.search(fold(path)):
        return
    if (
        isinstance(value, list)
        and value
        and isinstance(_single(value[:1]), str | list)
        and not all(map(is_label, value))
    ):
        above, _, own = path.partition("[*].")
        if own and (type(value[0]) is list or _SAMPLES.search(fold(above))):
            yield {"solutions": above, "steps": own}
            return
        if _SAMPLES.search(fold(path).rpartition(".")[2]):
            yield {"solutions": path}
        yield {"steps": path}
    elif isinstance(value, str) and not is_label(value):
        for separator in ("\n\n", "\n"):
            if separator in value.replace("\r", "").strip():
                yield {"steps": path, "--step-separator": separator}
        for number in (
            key for key, each in values.items() if each in (0, 1) and "." not in key and _NUMBER.search(fold(key))
        ):
            yield {"step": path, "step_number": number}


def _as_labels(path: str, value: Any) -> Iterator[_Option]:
    """Yield the ways in which a field may hold the labels. A number is taken for a step's only if its name says so."""
    items = value if isinstance(value, list) else [value]
    if "[*]." in path and all(type(item) is list for item in items):  # each of several solutions has its own
        yield from _as_labels(path.partition("[*].")[2], items[0])
        return
    name, flat = fold(path), [each for item in items for each in (item if type(item) is list else [item])]
    if _ERROR.search(name):  # true would mean wrong there, so it is no label of ours
        if not any(isinstance(item, bool) for item in items):
            yield {"error_steps" if isinstance(value, list) else "first_error": path}
    elif flat and all(map(is_label, flat)) and (_LABEL.search(name) or all(type(each) in (bool, str) for each in flat)):
        yield {"labels": path}
        if isinstance(value, list) and len(value) == 1:
            yield {"last_label": path}
        elif _OUTCOME.search(fold(path)):
            yield {"correct": path}
