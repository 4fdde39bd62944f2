"""Rate the actions of PDDL plans, or of candidates along an optimal plan, with an optimal planner."""

import glob
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from prmtrain.cli.label.options import (
    add_inputs,
    add_run_options,
    at_least,
    label,
    protect,
    read_items,
    refuse_row_options,
)
from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.labelling.planning import bundled
from prmtrain.labelling.planning.items import file_item, generated_items, read_pddl, row_item
from prmtrain.labelling.planning.sentences import read_templates
from prmtrain.labelling.planning.text import checked_pddl
from prmtrain.labelling.runner import Item, require
from prmtrain.runtime.files import user_path

_BUNDLED = ", ".join(bundled.GENERATORS)
_SIZE = 5

_FIELDS = ("steps", "domain")


def configure(parser: ArgumentParser) -> None:
    add_inputs(parser, "rows with `domain`, `problem` and perhaps `steps`, or .pddl problem files", required=False)
    parser.add_argument(
        "--domain", metavar="FILE", help=f"for problem files and rows that have none: a PDDL file, or one of {_BUNDLED}"
    )
    parser.add_argument(
        "--generate", type=at_least(1), metavar="N", help="make N problems of --domain, or of each bundled one in turn"
    )
    parser.add_argument(
        "--size", type=int, metavar="N", help=f"the blocks, towns or islands of a generated problem (default: {_SIZE})"
    )
    parser.add_argument(
        "--candidates",
        type=at_least(0),
        default=4,
        metavar="N",
        help="for a problem with no steps, the actions to rate beside each of an optimal plan's (default: 4)",
    )
    parser.add_argument("--templates", metavar="FILE", help="YAML with a sentence for each action and predicate")
    parser.add_argument("--no-rules", action="store_true", help="leave the actions' rules out of the problem's text")
    add_run_options(parser, time_limit=120)


def run(arguments: Namespace, ledger: Ledger) -> None:
    require("planning", "unified_planning", "up_fast_downward", "fast_downward")
    from prmtrain.labelling.planning.labeller import Planning

    protect(arguments, [arguments.templates] if arguments.templates else [])
    templates = read_templates(user_path(arguments.templates)).model_dump() if arguments.templates else None
    items = _generated(arguments) if arguments.generate else _given(arguments, ledger)
    label(Planning(arguments.candidates, not arguments.no_rules, templates), items, arguments, ledger)


def _generated(arguments: Namespace) -> list[Item]:
    size = _SIZE if arguments.size is None else arguments.size
    if arguments.inputs:
        raise InputError("give INPUT or --generate, not both.")
    refuse_row_options(arguments, "--generate")
    if arguments.domain not in (None, *bundled.GENERATORS):
        raise InputError(f"--generate has no generator for {arguments.domain}; --domain must be one of {_BUNDLED}.")
    if not bundled.SMALLEST <= size <= bundled.LARGEST:
        raise InputError(f"--size must be from {bundled.SMALLEST} to {bundled.LARGEST}, not {size}.")
    names = [arguments.domain] if arguments.domain else list(bundled.GENERATORS)
    return generated_items(names, arguments.generate, size, arguments.seed)


def _given(arguments: Namespace, ledger: Ledger) -> list[Item]:
    if not arguments.inputs:
        raise InputError("give INPUT, or --generate N.")
    if arguments.size is not None:
        raise InputError("--size goes with --generate.")
    if all(map(_is_pddl, arguments.inputs)):
        refuse_row_options(arguments, "PDDL files")
    if arguments.domain not in (None, *bundled.GENERATORS):
        protect(arguments, [arguments.domain])
    domain, items = _domain(arguments.domain), []
    for name in arguments.inputs:
        if not _is_pddl(name):
            items += read_items(arguments, ledger, partial(row_item, domain=domain), _FIELDS, paths=[name])
            continue
        if domain is None:
            raise InputError(f"{name} needs its domain. Give --domain FILE.")
        for path in _problem_files(name, user_path(arguments.domain)):
            ledger.count("files_read")
            try:
                items.append(file_item(path, domain))
            except InputError as error:
                ledger.reject("invalid_files_skipped", f"{path}: {error}.")
    return items


def _is_pddl(name: str) -> bool:
    if name.lower().endswith(".pddl"):
        return True
    if not user_path(name).is_file():
        return False
    with user_path(name).open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(1024).lstrip().startswith(("(", ";"))


def _domain(name: str | None) -> str | None:
    if name is None:
        return None
    if name in bundled.GENERATORS:
        return checked_pddl(bundled.domain_text(name), "domain")
    if not user_path(name).exists():
        raise InputError(f"--domain {name}: no such file, and not one of {_BUNDLED}.")
    try:
        return read_pddl(user_path(name), "domain")
    except InputError as error:
        raise InputError(f"{name}: {error}.") from None


def _problem_files(name: str, domain: Path) -> list[Path]:
    """`folder/*.pddl` usually matches the domain too, which is no problem file."""
    path = user_path(name)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise InputError(f"{name}: no such file.")
    return [match for match in matches if match.resolve() != domain.resolve()]
