"""Label each step by how often a policy gets from it to the gold answer."""

import logging
from argparse import ArgumentParser, Namespace

from prmtrain.cli.label import options
from prmtrain.cli.options.values import at_least
from prmtrain.config.registry import FORMATS
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import Problem
from prmtrain.errors import InputError
from prmtrain.labelling.rollouts.labeller import Rollouts
from prmtrain.labelling.rollouts.read import rollout_items

logger = logging.getLogger(__name__)

_SEPARATORS = {"blank-line": "\n\n", "newline": "\n"}


def configure(parser: ArgumentParser) -> None:
    options.add_inputs(parser, "solutions with a gold_answer, or problems with their answers")
    add = parser.add_argument
    add("--format", choices=FORMATS.names(), metavar="F", help="the solutions' format (default: detected)")
    add(
        "--rollouts",
        type=at_least(1),
        default=Rollouts.rollouts,
        metavar="N",
        help="from a step (default: %(default)s)",
    )
    add(
        "--labels",
        choices=("hard", "soft"),
        default="hard",
        help="whether any rollout succeeds (default), or the share that do",
    )
    add(
        "--search",
        choices=("all", "binary"),
        default="all",
        help="roll out from every step (default), or only to find the first error",
    )
    add("--samples", type=at_least(1), metavar="N", help=f"solutions to a bare problem (default: {Rollouts.samples})")
    add("--separator", choices=_SEPARATORS, default="blank-line", help="what ends a step (default: blank-line)")
    options.add_run_options(parser, time_limit=3600)
    options.add_policy_options(parser, required=True)


def run(arguments: Namespace, ledger: Ledger) -> None:
    items = [item for each in options.listings(arguments) for item in rollout_items(each, ledger)]
    if arguments.samples and not any(isinstance(item.data, Problem) for item in items):
        raise InputError("--samples has no effect, since the input has its own solutions. Did you mean --rollouts?")
    policy = options.policy_settings(arguments)
    assert policy is not None
    if not policy.temperature and arguments.rollouts > 1:
        logger.warning("At temperature 0, all the rollouts from a step are the same.")
    labeller = Rollouts(
        policy,
        rollouts=arguments.rollouts,
        labels=arguments.labels,
        search=arguments.search,
        samples=arguments.samples or Rollouts.samples,
        separator=_SEPARATORS[arguments.separator],
        seed=arguments.seed,
    )
    options.label(labeller, items, arguments, ledger)
