"""Worked solutions for supervised tuning, as traces: from pairs of texts, or the right ones among labelled rows."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from prmtrain.config.recipe import OnInvalid, PRM800KOptions
from prmtrain.data.read import describe_counts, read_source
from prmtrain.data.rows import Row, peek
from prmtrain.data.sources import Listing, Table
from prmtrain.errors import InputError, brief, reject
from prmtrain.types import WRONG, Trace, class_of

logger = logging.getLogger(__name__)

# GSM8K's `answer` is a worked solution, but beside a `solution` it is a bare result.
_PAIRS = (("problem", "solution"), ("question", "solution"), ("question", "answer"), ("prompt", "completion"))
_VERDICTS = ("correct", "is_correct", "label")


def read_solutions(listing: Listing, counts: Counter[str], on_invalid: OnInvalid) -> list[Trace]:
    if listing.source.weight != 1:
        raise InputError(f"{listing.source.path}: supervised tuning takes no source weights.")
    counts.update(listing.counts)
    solutions: list[Trace] = []
    for table in listing.tables:
        fields, rows = peek(table.rows())
        pair = next((pair for pair in _PAIRS if set(pair) <= set(fields) and "steps" not in fields), None)
        if pair is not None and listing.source.format is None:
            logger.info("Reading %r as the problem and %r as its solution in %s.", *pair, table.name)
            solutions += _pairs(rows, pair, counts, on_invalid)
        else:
            peeked = Table(table.name, rows.__iter__)
            solutions += _right_traces(replace(listing, tables=[peeked], counts=Counter()), counts, on_invalid)
    if not solutions:
        raise InputError(f"{listing.source.path} gave no right solution ({describe_counts(counts)}).")
    return solutions


def _pairs(rows: Iterator[Row], pair: tuple[str, str], counts: Counter[str], on_invalid: OnInvalid) -> Iterator[Trace]:
    for row in rows:
        counts["rows_read"] += 1
        try:
            if row.fault is not None or not isinstance(row.fields, dict):
                raise InputError(row.fault or f"a row must be an object, not {brief(row.fields)}")
            for key in pair:
                if not isinstance(text := row.fields.get(key), str) or not text.strip():
                    raise InputError(f"the field {key!r} must hold text, not {brief(text)}")
            if any(row.fields.get(key) in (False, -1) for key in _VERDICTS):
                counts["wrong_or_unfinished_traces_dropped"] += 1
                continue
            yield Trace(row.fields[pair[0]], [row.fields[pair[1]]], id=row.default_id, origin=row.origin)
        except InputError as error:
            reject(f"{row.origin}: {error}.", on_invalid)
            counts["invalid_rows_skipped"] += 1


def _right_traces(listing: Listing, counts: Counter[str], on_invalid: OnInvalid) -> list[Trace]:
    try:
        traces = list(read_source(listing, counts, on_invalid=on_invalid, options=PRM800KOptions()))
    except InputError as error:
        if "no known format" not in str(error):
            raise
        pairs = ", ".join(" and ".join(map(repr, pair)) for pair in _PAIRS)
        raise InputError(f"{error} For supervised tuning a row may also have {pairs}.") from None
    has_outcomes = any(trace.correct is not None for trace in traces)  # then a trace without one is unfinished
    continued = set()
    if not has_outcomes:
        logger.warning(
            "%s does not say which solutions are finished; all that no other row continues are taken to be.",
            listing.source.path,
        )
        continued = {(t.problem, tuple(t.steps[:end])) for t in traces for end in range(1, len(t.steps))}
    right = [
        trace
        for trace in traces
        if (trace.correct if has_outcomes else (trace.problem, tuple(trace.steps)) not in continued)
        and all(label is None or class_of(label) != WRONG for label in trace.labels)
    ]
    counts["wrong_or_unfinished_traces_dropped"] += len(traces) - len(right)
    return right
