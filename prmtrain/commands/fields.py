"""The flags that say how an input's fields and labels are to be read."""

from argparse import ArgumentParser, Namespace
from typing import Any, get_args

from prmtrain.config.recipe import ZeroMeans
from prmtrain.errors import InputError


def add_field_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("fields and labels").add_argument
    add("--column", action="append", default=[], metavar="OURS=THEIRS", help="such as problem=body; may be repeated")
    add("--step-separator", metavar="TEXT", help=r"what parts the steps of a solution in one string, such as '\n\n'")
    add("--zero-means", choices=get_args(ZeroMeans), help="the label 0 (default: neutral if any label is -1)")


def field_options(arguments: Namespace) -> dict[str, Any]:
    """The flags as keys of a source."""
    columns: dict[str, str] = {}
    for stated in arguments.column:
        ours, _, theirs = stated.partition("=")
        if not (ours and theirs):
            raise InputError(f"--column {stated} must be OURS=THEIRS, such as problem=body.")
        if columns.setdefault(ours, theirs) != theirs:
            raise InputError(f"--column states {ours!r} twice.")
    return {"columns": columns or None, "step_separator": arguments.step_separator, "zero_means": arguments.zero_means}
