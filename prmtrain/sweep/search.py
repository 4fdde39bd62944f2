"""Choosing the next trial and pruning a poor one, with Optuna.

Optuna's study is rebuilt from the trials for each decision, so a sweep that was killed goes on as it would have.
"""

import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from prmtrain.sweep.definition import Sweep
from prmtrain.sweep.study import Trial

_RANDOM_TRIALS = 5  # before a Bayesian search has something to model

optuna.logging.set_verbosity(optuna.logging.WARNING)


def grid_size(sweep: Sweep) -> int:
    return math.prod(len(parameter.grid() or ()) for parameter in sweep.parameters.values())


def next_trial(sweep: Sweep, earlier: Sequence[Trial], seed: int) -> Trial:
    """Choose the next trial's parameters. The choice depends only on the seed and on the earlier trials."""
    number = len(earlier)
    if sweep.method == "grid":
        return Trial(number, _grid_point(sweep, number), {})
    space: dict[str, BaseDistribution] = {
        key: CategoricalDistribution(range(len(parameter.choices))) if parameter.choices else FloatDistribution(0, 1)
        for key, parameter in sweep.parameters.items()
    }
    own_seed = hash((seed, number)) % 2**32
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(own_seed)
    if sweep.method == "bayes":
        sampler = optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in earlier:
        if trial.state != "running":  # one that failed or was pruned counts as the worst, so that its region is left
            value = sweep.metric.signed(trial.value or 0) if trial.state == "complete" else -math.inf
            study.add_trial(optuna.trial.create_trial(params=trial.draws, distributions=space, value=value))
    draws = study.ask(space).params
    return Trial(number, {key: parameter.value_of(draws[key]) for key, parameter in sweep.parameters.items()}, draws)


def should_prune(sweep: Sweep, trial: Trial, others: Sequence[Trial]) -> bool:
    """Return whether to stop a trial. By successive halving, it goes on from a rung only among the best 1 / eta."""
    if (rule := sweep.early_terminate) is None or rule.first_rung is None:
        return False
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=rule.first_rung, reduction_factor=rule.eta)
    study, pruned = optuna.create_study(direction="maximize", pruner=pruner), False
    for replayed in [*(other for other in others if other is not trial), trial]:
        twin, pruned = study.ask(), False
        for iteration, value in enumerate(replayed.history, 1):
            twin.report(sweep.metric.signed(value), iteration)
            pruned = twin.should_prune()
        study.tell(twin, state=TrialState.PRUNED)
    return pruned


def _grid_point(sweep: Sweep, number: int) -> dict[str, Any]:
    """Return the grid's point with this number, where the last parameter varies fastest."""
    point = {}
    for key, parameter in reversed(sweep.parameters.items()):
        values = parameter.grid() or []
        number, place = divmod(number, len(values))
        point[key] = values[place]
    return {key: point[key] for key in sweep.parameters}
