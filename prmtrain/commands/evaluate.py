"""Evaluate PRMs, or the scores already in the rows, and write performance.json and report.html."""

import logging
import os
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import get_args

from prmtrain.commands.fields import add_field_arguments, field_options
from prmtrain.commands.inputs import add_bad_row_arguments, given_settings
from prmtrain.commands.models import SCORING_KEYS, add_model_arguments, load_prm, model_sources
from prmtrain.config.load import is_override
from prmtrain.config.recipe import FormatName, Source
from prmtrain.config.section import validate
from prmtrain.config.spec import SPEC_FILE, PRMSpec
from prmtrain.data.sources import Listing, list_source
from prmtrain.errors import InputError
from prmtrain.files import drafted_files, show, user_path
from prmtrain.types import AGGREGATES, THRESHOLD

logger = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    keys = (*SCORING_KEYS, "data.neutral")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=f"data, then any KEY=VALUE under: {', '.join(keys)}")
    parser.add_argument("--model", action="append", default=[], help="a PRM; repeat it to compare several")
    parser.add_argument("--output-dir", required=True, metavar="D")
    parser.add_argument("--format", choices=get_args(FormatName), help="the inputs' format (default: detected)")
    parser.add_argument("--split", action="append", default=[], help="of a Hub data set; repeat it for several")
    parser.add_argument("--subset", help="the subset (configuration) of a Hub data set")
    add_bad_row_arguments(parser)
    add_field_arguments(parser)
    add_model_arguments(parser)
    threshold = parser.add_mutually_exclusive_group()
    threshold.add_argument("--threshold", type=float, default=THRESHOLD, help="for the first error (default: 0.5)")
    threshold.add_argument("--tune-on", metavar="NAME", help="the input on which to tune that threshold")
    parser.add_argument("--calibrate-on", metavar="NAME", help="the input on which to fit a temperature")
    parser.add_argument("--save-temperature", action="store_true", help="store it with the model")
    parser.add_argument("--by", action="append", default=[], metavar="FIELD", help="break the figures down by a field")
    parser.add_argument("--samples", type=int, metavar="M", help="drawn for each problem (default: the most found)")
    parser.add_argument(
        "--aggregate", choices=list(AGGREGATES), help="for weighted votes (default: the model's, or min)"
    )
    parser.add_argument(
        "--perturb", type=int, default=50, metavar="N", help="solutions to test robustness on (default: 50)"
    )
    parser.add_argument("--resamples", type=int, default=1000, metavar="N", help="for the intervals (default: 1000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(keys=keys)


def run(arguments: Namespace) -> None:
    arguments.overrides = [word for word in arguments.inputs if is_override(word) and not Path(word).exists()]
    settings = given_settings(arguments)
    _check(arguments, settings.data.neutral)

    from prmtrain.evaluation.results import Options
    from prmtrain.judging import Job, evaluate, short_names
    from prmtrain.report.table import as_text

    inputs, folder = _inputs(arguments), user_path(arguments.output_dir)
    plain = {key: getattr(arguments, key) for key in ("threshold", "by", "samples", "resamples", "seed")}
    tune_on, calibrate_on = (_named(arguments, key, inputs) for key in ("tune_on", "calibrate_on"))
    options = Options(**plain, tune_on=tune_on, calibrate_on=calibrate_on)
    names = short_names(arguments.model, lambda name: user_path(name).resolve().name)
    sources = model_sources(arguments.model, arguments, settings, [*inputs.values()]) if arguments.model else []
    models = {name: partial(load_prm, each, arguments, settings) for name, each in zip(names, sources, strict=True)}
    with drafted_files(folder) if os.environ.get("RANK", "0") == "0" else nullcontext(folder) as drafts:
        results = evaluate(Job(inputs, settings.data, options, drafts, arguments.aggregate, arguments.perturb), models)
    if results is None:
        return
    for path, result in zip(arguments.model if arguments.save_temperature else (), results.values(), strict=False):
        spec = PRMSpec.load(user_path(path) / SPEC_FILE)  # its scores were already tempered by its own
        spec = spec.model_copy(update={"temperature": spec.temperature * (result.settings.temperature or 1)})
        spec.save(user_path(path))
        logger.info("Saved a temperature of %.4g in %s.", spec.temperature, path)
    show(f"{as_text(results)}\n\nThe report is {folder / 'report.html'}")


def _check(arguments: Namespace, neutral: str | None) -> None:
    if neutral == "class":
        raise InputError("a step's score is one number, so data.neutral must be positive, negative or ignore here.")
    if not 0 <= arguments.threshold <= 1:
        raise InputError(f"--threshold is {arguments.threshold}; it must be from 0 to 1.")
    for flag, least in {"samples": 1, "perturb": 0, "resamples": 0, "seed": 0}.items():
        if (value := getattr(arguments, flag)) is not None and value < least:
            raise InputError(f"--{flag} is {value}; it must be {least} or more.")
    if not arguments.model and (arguments.model_format or arguments.instruction or arguments.server):
        raise InputError("--model-format, --instruction and --server need --model.")
    if arguments.server and len(arguments.model) > 1:
        raise InputError("--server has one model, so give --model once.")
    if arguments.save_temperature:
        if arguments.calibrate_on is None or not arguments.model:
            raise InputError("--save-temperature needs --model and --calibrate-on.")
        for name in arguments.model:
            if not (user_path(name) / SPEC_FILE).is_file():
                raise InputError(
                    f"a temperature is saved in a folder's {SPEC_FILE}; `prmtrain export {name}` makes one."
                )


def _inputs(arguments: Namespace) -> dict[str, Listing]:
    from prmtrain.judging import short_names

    if not (paths := [word for word in arguments.inputs if word not in arguments.overrides]):
        raise InputError("give at least one INPUT.")
    inputs = {}
    for path, name in zip(
        paths, short_names(paths, lambda path: "stdin" if path == "-" else Path(path).stem), strict=True
    ):
        for split in dict.fromkeys(arguments.split or [None]):
            given = {"path": path, "format": arguments.format, "split": split, "subset": arguments.subset}
            key = name if len(arguments.split) < 2 else split if len(paths) == 1 else f"{name}/{split}"
            inputs[key] = list_source(
                validate(Source, given | field_options(arguments), "INPUT"), ("test", "validation")
            )
    return inputs


def _named(arguments: Namespace, key: str, inputs: dict[str, Listing]) -> str | None:
    """An input goes by its name in the table, or by its path."""
    if (given := getattr(arguments, key)) is None:
        return None
    found = [name for name, each in inputs.items() if given in (name, each.source.path, each.source.split)]
    if len(found) != 1:
        raise InputError(f"--{key.replace('_', '-')} must name one of the inputs: {', '.join(inputs)}.")
    return found[0]
