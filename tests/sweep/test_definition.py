"""W&B's sweep format, and the choices made from it. No trial is run here."""

import math
from statistics import fmean

import pytest
import yaml

from prmtrain import InputError
from prmtrain.config.load import as_overrides, load_recipe
from prmtrain.sweep import search
from prmtrain.sweep.definition import base_recipe, load_sweep
from prmtrain.sweep.parameters import Parameter
from prmtrain.sweep.report import plot_sweep
from prmtrain.sweep.study import Study, Trial

RATE = {"train.learning_rate": {"values": [1, 2]}}


@pytest.fixture
def load(tmp_path):
    def run(**values):
        (tmp_path / "s.yaml").write_text(
            yaml.safe_dump({"method": "random", "parameters": RATE} | values, sort_keys=False)
        )
        return load_sweep(str(tmp_path / "s.yaml"))

    return run


def searched(sweep, count, objective, seed=0):
    trials = []
    for _ in range(count):
        trials.append(trial := search.next_trial(sweep, trials, seed))
        trial.state, trial.value = "complete", objective(*trial.parameters.values())
    return trials


@pytest.mark.parametrize(
    ("settings", "quartile", "median"),
    [
        ({"min": 0.0, "max": 8}, 2.0, 4.0),
        ({"min": 1, "max": 7}, 2, 4),
        ({"distribution": "q_uniform", "min": 0, "max": 90, "q": 8}, 24, 48),
        ({"distribution": "log_uniform_values", "min": 1e-4, "max": 1}, 1e-3, 1e-2),
        ({"distribution": "inv_log_uniform_values", "min": 1e-4, "max": 1}, 1e-3, 1e-2),
        ({"distribution": "q_log_uniform_values", "min": 1, "max": 10000, "q": 7}, 7, 98),
        ({"distribution": "log_uniform", "min": -8, "max": 0}, math.exp(-6), math.exp(-4)),
        ({"distribution": "inv_log_uniform", "min": 0, "max": 8}, math.exp(-6), math.exp(-4)),
        ({"distribution": "normal", "mu": 1, "sigma": 2}, 1 - 2 * 0.6744898, 1.0),
        ({"distribution": "q_log_normal", "mu": 3, "q": 0.1}, 10.2, 20.1),
        ({"values": ["a", "b", "c"], "probabilities": [0.3, 0.0, 0.7]}, "a", "c"),
    ],
)
def test_distributions(settings, quartile, median):
    got = [Parameter(**settings).quantile(share) for share in (0.25, 0.5)]
    assert got == pytest.approx([quartile, median])
    assert type(got[1]) is type(median)


def test_a_grid_visits_each_point_once(load):
    nested = {"lora": {"parameters": {"r": {"min": 1, "max": 3}}}, "prm.marker": {"value": None}}
    steps = {"train.weight_decay": {"distribution": "q_uniform", "min": 0, "max": 0.3, "q": 0.1}}
    sweep = load(method="grid", parameters=nested | steps)
    points = [tuple(t.parameters.items()) for t in searched(sweep, search.grid_size(sweep), lambda *_: 0)]
    assert points == [
        (("lora.r", r), ("prm.marker", None), ("train.weight_decay", decay))
        for r in (1, 2, 3)
        for decay in (0, 0.1, 0.2, 0.3)
    ]


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_bayes_homes_in_where_random_does_not(load, goal, sign):
    def distance(method):
        parameters = {"train.learning_rate": {"min": 0.0, "max": 1.0}, "train.optim": {"values": ["a", ["b"]]}}
        sweep = load(method=method, parameters=parameters, metric={"name": "eval/loss", "goal": goal})
        trials = searched(sweep, 40, lambda rate, _: sign * abs(rate - 0.8))
        assert trials == searched(sweep, 40, lambda rate, _: sign * abs(rate - 0.8))
        return fmean(abs(trial.value) for trial in trials[20:])

    assert distance("bayes") < distance("random") / 2


@pytest.mark.parametrize("rule", [{"min_iter": 2}, {"max_iter": 8, "s": 2}])
def test_a_poor_trial_is_pruned_at_a_rung_and_not_before(load, rule):
    sweep = load(early_terminate={"type": "hyperband", "eta": 2, **rule})
    others = [Trial(n, {}, {}, "complete", history=[loss] * 5) for n, loss in enumerate([0.2, 0.4, 0.6])]
    for history, pruned in [
        ([9], False),
        ([9, 0.7], True),
        ([9, 0.1], False),
        ([9, 0.1, 9], False),
        ([9, 0.1, 9, 9], True),
    ]:
        assert search.should_prune(sweep, Trial(3, {}, {}, history=history), others) == pruned, history
    assert not search.should_prune(load(), Trial(3, {}, {}, history=[9] * 5), others)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"method": "bayesian"}, "'grid', 'random' or 'bayes'"),
        ({"metrics": {}}, "Did you mean 'metric'"),
        ({"metric": {"name": "eval/auroc"}}, "Did you mean 'eval_step_auroc'"),
        ({"parameters": {}}, "must map recipe keys"),
        ({"parameters": {"train.seed": [1, 2]}}, "Write `value"),
        ({"parameters": {"train.seed": {"min": 2}}}, "train.seed: a uniform parameter needs max"),
        ({"parameters": {"train.seed": {"min": 2, "max": 1}}}, "min is above max"),
        ({"parameters": {"train.seed": {"values": [1], "max": 1}}}, "takes no max"),
        ({"parameters": {"a.b": {"distribution": "log_uniform", "min": 1e-5, "max": 1e-3}}}, "use log_uniform_values"),
        ({"parameters": {"learning_rate": {"value": 1}}}, "Did you mean 'train.learning_rate'"),
        ({"parameters": {"train.warmup_step": {"value": 1}}}, "Did you mean 'train.warmup_steps'"),
        ({"parameters": {"train.output_dir": {"value": "a"}}}, "cannot be swept"),
        ({"method": "grid", "parameters": {"train.seed": {"min": 0.0, "max": 1.0}}}, "a grid cannot cover train.seed"),
        ({"early_terminate": {"type": "hyperband"}}, "needs min_iter"),
        ({"command": ["train", "quickstart", "data.eval=null"]}, "needs data.eval"),
        ({"command": ["train", "quickstart", "--verbose"]}, "no recipe and no override"),
        ({"command": ["sft", "quickstart"]}, "runs `train` only"),
        ({"command": []}, "no base recipe"),
    ],
)
def test_mistakes(load, values, message):
    with pytest.raises(InputError, match=message):
        base_recipe(load(**{"command": ["train", "quickstart"]} | values), None, [])


def test_the_command_is_read_as_the_agent_would_pass_it(load, monkeypatch):
    monkeypatch.setenv("ROWS", "mine.jsonl")
    command = ["train", "quickstart", "--train.max_steps=2", "data.train=${envvar:ROWS}", "lora.alpha=4", "${args}"]
    values = base_recipe(load(command=command, parameters={"lora": {"values": [{"r": 2}]}}), None, [])
    assert (values["train"]["max_steps"], values["data"]["train"]) == (2, "mine.jsonl")
    assert load_recipe(None, ["lora.alpha=4", *as_overrides({"lora": {"r": 2}})]).lora.model_dump(
        exclude_defaults=True
    ) == {"r": 2, "alpha": 4}
    with pytest.raises(InputError, match="is swept"):
        base_recipe(load(command=command), None, ["train.learning_rate=1"])


def test_a_grid_in_another_order_is_another_sweep(load, tmp_path):
    def opened(parameters):
        definition = {"search": load(method="grid", parameters=parameters).search_settings(), "recipe": {}, "seed": 0}
        return Study.open(tmp_path / "sweep", definition)

    (tmp_path / "sweep").mkdir()
    study = opened(RATE | {"train.seed": {"values": [1, 2]}})
    study.trials.append(Trial(0, {}, {}, "complete", 1.0))
    study.save()
    with pytest.raises(InputError, match="order changed"):
        opened({"train.seed": {"values": [1, 2]}} | RATE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("last", ["complete", "failed"])
def test_the_plot_lays_itself_out(load, tmp_path, last):
    sweep = load(parameters={"train.learning_rate": {"min": 0.0, "max": 1.0}, "prm.marker": {"values": ["$", "b"]}})
    trials = searched(sweep, 6, lambda rate, _: rate)
    trials[-1].state = last
    plot_sweep(sweep, trials, trials[0], tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("{lora.r: {value: 1}, lora: {parameters: {r: {value: 2}}}}", "lora.r is among the parameters twice"),
        ("{train.seed: {min: 0, max: 1000000000000}}", "more than 100,000 values"),
        ("{train.seed: {distribution: log_normal, mu: 1e4}}", "too large"),
        ("{lora_rank: {values: [4, 8]}}", "Use 'lora.r'"),
    ],
)
def test_parameters_that_cannot_be_meant(tmp_path, parameters, message):
    (tmp_path / "s.yaml").write_text(f"method: grid\nparameters: {parameters}")
    with pytest.raises(InputError, match=message):
        base_recipe(load_sweep(str(tmp_path / "s.yaml")), "quickstart", [])


def test_a_value_reaches_its_trial_as_it_was_written(tmp_path):
    parameters = "{train.learning_rate: {value: 1e-5}, train.save_strategy: {value: no}, train.run_name: {value: 1.10}}"
    (tmp_path / "s.yaml").write_text(f"method: grid\nparameters: {parameters}")
    trial = search.next_trial(load_sweep(str(tmp_path / "s.yaml")), [], 0)
    expected = ["train.learning_rate=1e-5", 'train.save_strategy="no"', "train.run_name=1.10"]
    assert as_overrides(trial.parameters) == expected
