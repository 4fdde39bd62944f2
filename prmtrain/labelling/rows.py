"""A labeller's rows, with their field names, steps and earlier labels read as every other command reads them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TypeVar

from prmtrain.data.fields import PROBLEMS, Names, fold, with_problem
from prmtrain.data.labels import Scale
from prmtrain.data.ledger import Ledger
from prmtrain.data.read import each_row
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing
from prmtrain.data.steps import split_solution
from prmtrain.labelling.stepwise import LISTS

T = TypeVar("T")

_WHOLE_PROBLEMS = ("theory", "hypothesis_formula")  # beside one of these, a `question` is only a note


def parse_rows(listing: Listing, parse: Callable[[Row], T], own: Collection[str], ledger: Ledger) -> Iterator[T]:
    """`own` are the fields that `parse` reads. With `steps` among them, the rows are problems with solutions."""
    source, stepwise = listing.source, "steps" in own
    names = Names(source, ledger, (*own, *LISTS, *LISTS.values()) if stepwise else own)

    def labels_key(row: Row) -> str | None:
        return next((LISTS[key] for key in LISTS if row.fields.get(key) is not None), None)

    def given_labels(row: Row) -> tuple[str, object] | None:
        row = names.standard(row)
        return (key, row.fields.get(key)) if (key := labels_key(row)) else None

    scale = Scale(listing, ledger, given_labels)

    def standard(row: Row) -> Row:
        row = names.standard(row)
        if not stepwise:
            return row
        present = {fold(key) for key, value in row.fields.items() if value is not None}
        if (
            not isinstance(row.fields.get("problem"), str)
            and present & {*PROBLEMS}
            and not present & {*_WHOLE_PROBLEMS}
        ):
            row = with_problem(row, ledger)
        fields = dict(row.fields)
        for key in (key for key in LISTS if isinstance(fields.get(key), str)):
            fields[key] = split_solution(fields[key], source.step_separator, ledger)
        if (labels := labels_key(row)) and isinstance(fields.get(labels), list):
            fields[labels] = scale.read(fields[labels])
        return replace(row, fields=fields)

    with scale.deciding():
        for table in listing.open(ledger):
            yield from each_row(table, lambda row: parse(standard(row)), ledger)
    scale.report()
