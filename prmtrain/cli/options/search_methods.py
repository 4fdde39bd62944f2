"""The arguments that choose the methods of a search, and their sizes."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args

from prmtrain.cli.options.values import at_least, number
from prmtrain.errors import InputError, suggest
from prmtrain.evaluation.searches import Vote
from prmtrain.search.methods import THRESHOLDS, Beam, BestOfN, Greedy, Majority, Method, Single

_METHODS: dict[str, type[Method]] = {method.name: method for method in (Greedy, Beam, BestOfN, Majority, Single)}
_FIXED: dict[str, dict[str, Any]] = {"majority": {"vote": "plain"}, "single": {"vote": "plain", "samples": 1}}


def add_method_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the method").add_argument
    one: dict[str, Any] = {"type": at_least(1), "metavar": "N"}
    add(
        "--method",
        type=_several(_method_name),
        action="extend",
        metavar="M,...",
        help=f"some of {', '.join(_METHODS)} (default: greedy)",
    )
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


def given_methods(arguments: Namespace) -> list[Method]:
    """A flag that none of the methods reads is a mistake."""
    names = list(dict.fromkeys(arguments.method or ["greedy"]))
    takes = {name: {each.name for each in fields(_METHODS[name])} - {*_FIXED.get(name, ())} for name in _METHODS}
    given = {key: value for key in set().union(*takes.values()) if (value := getattr(arguments, key)) is not None}
    if idle := sorted(given.keys() - set().union(*(takes[name] for name in names))):
        raise InputError(f"--{idle[0].replace('_', '-')} has no effect with --method {','.join(names)}.")
    if arguments.model is None and (guided := [name for name in names if name not in _FIXED]):
        raise InputError(f"--method {guided[0]} needs a PRM. Name one with --model.")
    methods: list[Method] = []
    for name in names:
        own = {key: given[key] for key in takes[name] & given.keys()} | _FIXED.get(name, {})
        runs = [own | {"bandwidth": each} for each in dict.fromkeys(own["bandwidth"])] if "bandwidth" in own else [own]
        methods += [_METHODS[name](**each) for each in runs]
    return methods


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
