"""What the labellers' commands have in common: their inputs, their run and their policy."""

import glob
import logging
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence

from prmtrain.cli.options import policies
from prmtrain.cli.options.inputs import add_bad_row_arguments, add_field_arguments, field_options
from prmtrain.cli.options.policies import add_policy_options
from prmtrain.cli.options.values import above_zero, at_least
from prmtrain.config.recipe import Source
from prmtrain.config.section import validate
from prmtrain.data.ledger import Ledger, describe_counts
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing, list_source
from prmtrain.errors import InputError
from prmtrain.labelling.rows import parse_rows
from prmtrain.labelling.runner import Item, Labeller, RunOptions, run_labeller
from prmtrain.policy import PolicySettings
from prmtrain.runtime.files import user_path

__all__ = [
    "add_inputs",
    "add_policy_options",
    "add_run_options",
    "at_least",
    "label",
    "listings",
    "policy_settings",
    "protect",
    "read_items",
    "refuse_row_options",
]

logger = logging.getLogger(__name__)

_REQUESTS_PER_WORKER = 4
_MOST_SERVER_WORKERS = 32


def add_inputs(parser: ArgumentParser, what: str, *, required: bool = True) -> None:
    parser.add_argument("inputs", nargs="+" if required else "*", default=[], metavar="INPUT", help=what)
    parser.add_argument("--split", help="the split of a Hub data set (default: train, or the only one)")
    parser.add_argument("--subset", help="the subset (configuration) of a Hub data set")
    add_field_arguments(parser)


def add_run_options(parser: ArgumentParser, *, time_limit: float) -> None:
    add = parser.add_argument_group("the run").add_argument
    add("--output", metavar="FILE", help="where to write, so that a killed run continues (default: standard output)")
    add("--workers", type=at_least(1), metavar="N", help="processes (default: one a core, or to suit the policy)")
    add(
        "--time-limit",
        type=above_zero,
        default=float(time_limit),
        metavar="SECONDS",
        help="for each item (default: %(default)g)",
    )
    add("--seed", type=int, default=0, metavar="N", help="decides all that is drawn at random (default: 0)")
    add_bad_row_arguments(parser, "error")


def policy_settings(arguments: Namespace) -> PolicySettings | None:
    """With one worker's share of a server's requests."""
    sharing = _workers(arguments) if policies.is_server(arguments) else None
    return policies.policy_settings(arguments, sharing or 1)


def refuse_row_options(arguments: Namespace, given: str) -> None:
    """For input that has no rows, on which these flags would have no effect."""
    for name in ("split", "subset", "column", "step_separator", "zero_means"):
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} is for rows of data, and has no effect with {given}.")


def listings(arguments: Namespace, paths: Sequence[str] | None = None) -> Iterator[Listing]:
    for path in arguments.inputs if paths is None else paths:
        given = {"path": path, "split": arguments.split, "subset": arguments.subset, **field_options(arguments)}
        listing = list_source(validate(Source, given | {"format": getattr(arguments, "format", None)}, "INPUT"))
        protect(arguments, [str(table.file) for table in listing.tables if table.file])
        yield listing


def read_items(
    arguments: Namespace,
    ledger: Ledger,
    parse: Callable[[Row], Item | Sequence[Item]],
    fields: Sequence[str],
    *,
    paths: Sequence[str] | None = None,
) -> list[Item]:
    """Every row becomes items, an error or a count. `parse` reads `fields`, or raises `InputError` with the cause."""
    items: list[Item] = []
    for listing in listings(arguments, paths):
        for parsed in parse_rows(listing, parse, fields, ledger):
            items += [parsed] if isinstance(parsed, Item) else parsed
    return items


def label(labeller: Labeller, items: Iterable[Item], arguments: Namespace, ledger: Ledger) -> None:
    items, counts = list(items), ledger.counts
    if not items:
        raise InputError(f"there is nothing to label ({describe_counts(counts) or 'no rows'}).")
    for path in map(user_path, getattr(arguments, "inputs", [])):
        protect(arguments, [str(path)] if path.exists() else glob.iglob(str(path), recursive=True))  # noqa: PTH207
    given = {name: getattr(arguments, name) for name in ("output", "time_limit", "seed")}
    run_labeller(labeller, items, RunOptions(workers=_workers(arguments), **given), ledger)
    steps = {name: counts.pop(f"steps_{name}", 0) for name in ("correct", "wrong", "neutral", "unlabelled")}
    traces, kinds = counts.pop("traces", 0), ", ".join(f"{count:,} {name}" for name, count in steps.items())
    logger.info("Wrote %s traces. Steps: %s (%s).", f"{traces:,}", kinds, describe_counts(counts))
    if steps["unlabelled"] == sum(steps.values()):
        logger.warning("No step got a label.")


def _workers(arguments: Namespace) -> int | None:
    workers: int | None = arguments.workers
    if getattr(arguments, "policy", None) is None:
        return workers
    if not policies.is_server(arguments):
        return workers or 1  # each would hold a copy of the model
    requests: int = arguments.concurrency or PolicySettings.concurrency
    return min(workers or min(math.ceil(requests / _REQUESTS_PER_WORKER), _MOST_SERVER_WORKERS), requests)


def protect(arguments: Namespace, inputs: Iterable[str]) -> None:
    """Refuse an --output that would replace one of these files."""
    output = user_path(arguments.output or "")
    if output.is_file() and any(path.is_file() and path.samefile(output) for path in map(user_path, inputs)):
        raise InputError(f"--output {arguments.output} is also an input. Choose another file.")
