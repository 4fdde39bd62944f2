"""Solve problems with a policy that a PRM steers, or with the baselines to compare that with."""

import logging
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

from prmtrain.commands.inputs import add_input_arguments, input_settings
from prmtrain.commands.models import add_model_arguments, model_sources
from prmtrain.commands.numbers import above_zero, at_least, number
from prmtrain.commands.policies import add_policy_options, policy_settings
from prmtrain.config.recipe import Recipe
from prmtrain.data.read import describe_counts
from prmtrain.data.sources import list_source
from prmtrain.errors import InputError, suggest
from prmtrain.evaluation.searches import RECORD, Vote
from prmtrain.files import open_output, user_path, weights_digest, write_row
from prmtrain.search.methods import THRESHOLDS, Beam, BestOfN, Greedy, Majority, Method, Single
from prmtrain.search.steps import BOUNDARIES
from prmtrain.types import AGGREGATES

if TYPE_CHECKING:
    from prmtrain.search.batch import Scorer

logger = logging.getLogger(__name__)

CACHE_TOKENS = 32_768
_KEYS = ("packing", *(f"model.{key}" for key in ("dtype", "revision", "attn_implementation", "trust_remote_code")))
_METHODS: dict[str, type[Method]] = {method.name: method for method in (Greedy, Beam, BestOfN, Majority, Single)}
_FIXED: dict[str, dict[str, Any]] = {"majority": {"vote": "plain"}, "single": {"vote": "plain", "samples": 1}}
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

    add = parser.add_argument_group("the method").add_argument
    some, one = {"action": "extend", "metavar": "M,..."}, {"type": at_least(1), "metavar": "N"}
    add("--method", type=_several(_method_name), **some, help=f"some of {', '.join(_METHODS)} (default: greedy)")
    add(
        "--bandwidth",
        type=_several(at_least(1)),
        metavar="B,...",
        help=f"greedy, beam: the candidates after a step; each value is a run (default: {Greedy.bandwidth})",
    )
    add("--iterations", **one, help=f"greedy: the candidates in all (default: {Greedy.iterations})")
    add(
        "--thresholds",
        type=_thresholds,
        metavar="LOW,HIGH",
        help="greedy: a score below LOW is negative, and from HIGH on positive "
        f"(default: {THRESHOLDS[0]},{THRESHOLDS[1]}, or the likeliest of a PRM's three classes)",
    )
    add("--beams", **one, help=f"beam: the solutions that are kept (default: {Beam.beams})")
    add("--max-steps", **one, help=f"beam: the steps that are searched (default: {Beam.max_steps})")
    add("--samples", **one, help=f"best-of-n, majority: whole solutions (default: {BestOfN.samples})")
    add("--vote", choices=get_args(Vote), help="best-of-n: the best score (default), or a plain or score-weighted vote")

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
    from prmtrain.report.searches import SearchReport
    from prmtrain.search.problems import Judge
    from prmtrain.search.read import read_problems
    from prmtrain.search.results import sample_rows
    from prmtrain.search.run import Plan, searching

    settings, methods, counts = input_settings(arguments), _methods(arguments), Counter[str]()
    listing, on_invalid = list_source(settings.data.train[0]), settings.data.on_invalid
    _check_outputs(arguments, [table.file for table in listing.tables if table.file])
    problems = read_problems(listing, counts, on_invalid, BOUNDARIES.get(arguments.separator))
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
        results = stack.enter_context(
            searching(problems, plan, load, counts, output=arguments.output, on_invalid=on_invalid)
        )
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


def _methods(arguments: Namespace) -> list[Method]:
    """A flag that none of the methods reads is a mistake."""
    names = list(dict.fromkeys(arguments.method or ["greedy"]))
    takes = {name: {each.name for each in fields(_METHODS[name])} - {*_FIXED.get(name, ())} for name in _METHODS}
    given = {key: value for key in set().union(*takes.values()) if (value := getattr(arguments, key)) is not None}
    if idle := sorted(given.keys() - set().union(*(takes[name] for name in names))):
        raise InputError(f"--{idle[0].replace('_', '-')} has no effect with --method {','.join(names)}.")
    if arguments.model is None:
        if guided := [name for name in names if name not in _FIXED]:
            raise InputError(f"--method {guided[0]} needs a PRM. Name one with --model.")
        if idle := [key for key in _NEED_A_MODEL if getattr(arguments, key) is not None]:
            raise InputError(f"--{idle[0].replace('_', '-')} has no effect without --model.")
    methods: list[Method] = []
    for name in names:
        own = {key: given[key] for key in takes[name] & given.keys()} | _FIXED.get(name, {})
        runs = [own | {"bandwidth": each} for each in dict.fromkeys(own["bandwidth"])] if "bandwidth" in own else [own]
        methods += [_METHODS[name](**each) for each in runs]
    if arguments.samples_output and not any(isinstance(method, BestOfN) for method in methods):
        raise InputError("--samples-output needs whole samples: add best-of-n, majority or single to --method.")
    return methods


def _scorer(arguments: Namespace, settings: Recipe) -> tuple[dict[str, Any] | None, Callable[[], "Scorer | None"]]:
    """What tells the PRM from another, and how to load it."""
    if arguments.model is None:
        return None, lambda: None
    from prmtrain.labelling.runner.contract import digest
    from prmtrain.search.scorer import CachingPRM

    (source,) = model_sources([arguments.model], arguments, settings)
    tokens = CACHE_TOKENS if arguments.cache_tokens is None else arguments.cache_tokens

    def load() -> "Scorer":
        with redirect_stdout(sys.stderr):
            return CachingPRM(source, settings, arguments.server, tokens)

    reading = [source.scoring_spec.model_dump(mode="json"), settings.model.revision]
    return {"name": source.name, "digest": digest([weights_digest(user_path(source.name)), reading])[:16]}, load


def _check_outputs(arguments: Namespace, inputs: list[Any]) -> None:
    """Before the work, which may take days."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("`search` runs in one process. Start it without a launcher.")


def _several(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(word.strip()) for word in text.split(",")]


def _method_name(name: str) -> str:
    if name not in _METHODS:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(_METHODS)}.{suggest(name, _METHODS)}")
    return name


def _thresholds(text: str) -> tuple[float, float]:
    values = _several(number("from 0 to 1", lambda value: 0 <= value <= 1))(text)
    if len(values) != 2 or values[0] > values[1]:
        raise ArgumentTypeError(f"{text!r} is not two numbers, the lower first, such as 0.3,0.7")
    return values[0], values[1]
