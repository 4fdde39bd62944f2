"""Solve problems with a policy that a PRM steers, or with the baselines to compare that with."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from prmtrain.cli.options.inputs import add_input_arguments, input_settings, ledger_for
from prmtrain.cli.options.models import add_model_arguments, load_scorer, saved_prms
from prmtrain.cli.options.policies import add_policy_options, policy_settings
from prmtrain.cli.options.search_methods import add_method_arguments, given_methods
from prmtrain.cli.options.values import above_zero, at_least
from prmtrain.config.recipe import Recipe
from prmtrain.data.ledger import Ledger, describe_counts
from prmtrain.data.sources import Listing, list_source
from prmtrain.errors import InputError
from prmtrain.evaluation.searches import RECORD
from prmtrain.runtime import launch
from prmtrain.runtime.digests import weights_digest
from prmtrain.runtime.files import open_output, user_path, write_row
from prmtrain.search.methods import BestOfN, Method, Single
from prmtrain.search.steps import BOUNDARIES
from prmtrain.types import AGGREGATES

if TYPE_CHECKING:
    from prmtrain.search.batch import Scorer

logger = logging.getLogger(__name__)

CACHE_TOKENS = 32_768
_KEYS = ("packing", *(f"model.{key}" for key in ("dtype", "revision", "attn_implementation", "trust_remote_code")))
_NEED_A_MODEL = ("aggregate", "cache_tokens", "model_format", "instruction", "server")


def configure(parser: ArgumentParser) -> None:
    add_input_arguments(parser, _KEYS)
    add = parser.add_argument
    add("--output", metavar="FILE", help="where to write, so that a killed run continues (default: standard output)")
    add("--samples-output", metavar="FILE", help="write every whole sample here too, for `eval` and `select`")
    add("--report", metavar="FILE", help="write an HTML page of accuracy against tokens, and of search trees")
    add("--seed", type=int, default=0, metavar="N", help="decides all that is drawn at random (default: 0)")
    add("--separator", choices=BOUNDARIES, help="what ends a step (default: blank-line, or code-line for code)")
    add(
        "--test-time-limit", type=above_zero, default=10.0, metavar="SECONDS", help="of a program's tests (default: 10)"
    )
    add("--memory-limit", type=at_least(64), default=1024, metavar="MIB", help="of a program's tests (default: 1024)")

    add_method_arguments(parser)
    add = parser.add_argument_group("the PRM").add_argument
    add("--model", help="a trained or a published PRM: a folder or a Hub id. The baselines need none")
    add("--aggregate", choices=list(AGGREGATES), help="step scores to one score (default: the model's, usually min)")
    add(
        "--cache-tokens",
        type=at_least(0),
        metavar="N",
        help=f"whose keys and values are kept (default: {CACHE_TOKENS})",
    )
    add_model_arguments(parser)
    add_policy_options(parser, required=True)


def run(arguments: Namespace) -> None:
    settings = input_settings(arguments)
    with ledger_for(arguments, settings.data.on_invalid) as ledger:
        _search(arguments, settings, ledger)


def _search(arguments: Namespace, settings: Recipe, ledger: Ledger) -> None:
    from prmtrain.evaluation.report.searches import SearchReport
    from prmtrain.search.problems import Judge
    from prmtrain.search.read import read_problems
    from prmtrain.search.results import sample_rows
    from prmtrain.search.run import Plan, searching

    methods, counts = given_methods(arguments), ledger.counts
    _check(arguments, methods)
    listing = list_source(settings.data.train[0])
    _check_outputs(arguments, listing)
    problems = read_problems(listing, ledger, BOUNDARIES.get(arguments.separator))
    policy = policy_settings(arguments)
    assert policy is not None
    if not policy.temperature and any(not isinstance(method, Single) for method in methods):
        logger.warning("At temperature 0, all the candidates after a step are the same.")
    model, load = _scorer(arguments, settings)
    judge = Judge(arguments.test_time_limit, arguments.memory_limit)
    plan = Plan(
        methods=methods, policy=policy, model=model, aggregate=arguments.aggregate, seed=arguments.seed, judge=judge
    )
    report = SearchReport()
    with ExitStack() as stack:
        results = stack.enter_context(searching(problems, plan, load, ledger, output=arguments.output))
        output = stack.enter_context(open_output(arguments.output))
        samples = arguments.samples_output and stack.enter_context(open_output(arguments.samples_output))
        for rows in results:
            report.add(rows)
            for row in rows:
                write_row(output, row)
            output.flush()
            for row in sample_rows(max(rows, key=lambda row: len(row[RECORD].get("samples", ())))) if samples else ():
                write_row(samples, row)
        if not counts["problems"]:
            raise InputError(f"{arguments.input} has no problem that the policy can read.")
        counts.update(report.counts)
        if arguments.report:
            stack.enter_context(open_output(arguments.report)).write(report.as_html(counts))
    logger.info("%s", f"{report.as_text()}\nFinished ({describe_counts(counts)}).".lstrip())


def _scorer(arguments: Namespace, settings: Recipe) -> tuple[dict[str, Any] | None, Callable[[], "Scorer | None"]]:
    """What tells the PRM from another, and how to load it."""
    if arguments.model is None:
        return None, lambda: None
    from prmtrain.runtime.digests import digest
    from prmtrain.scoring.cached import CachedScorer

    (saved,) = saved_prms([arguments.model], arguments, settings.model)
    tokens = CACHE_TOKENS if arguments.cache_tokens is None else arguments.cache_tokens

    def load() -> "Scorer":
        return CachedScorer(saved, load_scorer(saved, arguments, settings), tokens)

    reading = [saved.spec.model_dump(mode="json"), settings.model.revision, settings.model.dtype]
    return {"name": saved.name, "digest": digest([weights_digest(user_path(saved.name)), reading])[:16]}, load


def _check(arguments: Namespace, methods: list[Method]) -> None:
    if launch.size() > 1:
        raise InputError("`search` runs in one process. Start it without a launcher.")
    if arguments.model is None and (idle := [key for key in _NEED_A_MODEL if getattr(arguments, key) is not None]):
        raise InputError(f"--{idle[0].replace('_', '-')} has no effect without --model.")
    if arguments.samples_output and not any(isinstance(method, BestOfN) for method in methods):
        raise InputError("--samples-output needs whole samples: add best-of-n, majority or single to --method.")


def _check_outputs(arguments: Namespace, listing: Listing) -> None:
    """Before the work, which may take days."""
    taken = {str(table.file.resolve()): "INPUT" for table in listing.tables if table.file}
    for flag in ("--output", "--samples-output", "--report", "--rejects"):
        given = getattr(arguments, flag[2:].replace("-", "_"))
        if given is None and flag != "--output":
            continue
        if (given := given or "-").endswith("/") or user_path(given).is_dir():
            raise InputError(f"cannot write {given}: it is a folder. Name a file.")
        place = given if given == "-" else str(user_path(given).resolve())
        if place != os.devnull and taken.setdefault(place, flag) != flag:
            raise InputError(f"{taken[place]} and {flag} are the same file. Choose another for {flag}.")
