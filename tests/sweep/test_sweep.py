"""Sweeps whose trials are real processes."""

import csv
import json
import os
import sys

import psutil
import pytest
import yaml
from matplotlib.image import imread

from prmtrain.config.load import load_recipe
from tests.support import ROOT, runs
from tests.support.runs import PRMTRAIN, metrics, wait_until, wandb_records

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")]


def write(path, **values):
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def trials(folder):
    return json.loads((folder / "sweep.json").read_text())["trials"]


def gpus_of(sweep):
    try:
        return {trial.environ().get("CUDA_VISIBLE_DEVICES") for trial in sweep.children()}
    except psutil.Error:  # one has just ended
        return set()


@pytest.fixture
def small(base_model, rows_file):
    return [f"model.name_or_path={base_model('llama')}", f"data.train={rows_file}", f"data.eval={rows_file}"]


def test_six_trials_survive_a_failure_and_a_kill_and_the_best_repeats(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rates = [1e-5, 3e38, 1e-3, 3e-3, -1, 1e-4]
    metric = {"name": "eval/loss", "goal": "minimize"}
    file = write(
        tmp_path / "s.yaml", method="grid", metric=metric, parameters={"train.learning_rate": {"values": rates}}
    )
    folder, shorter = tmp_path / "sweep", ["train.max_steps=80", "train.eval_steps=0.5"]
    command = ["sweep", file, "--recipe", "quickstart", "--output-dir", folder, *shorter, "--gpus", "90,91"]

    with runs.started([*PRMTRAIN, *command], tmp_path / "log") as sweep:
        wait_until((folder / "sweep.json").exists)
        assert "another sweep is running" in cli(*command).err
        log = folder / "trial-2/log.jsonl"
        wait_until(lambda: gpus_of(sweep) == {"90", "91"})
        wait_until(lambda: log.exists() and log.stat().st_size)
        sweep.kill()
        sweep.wait()  # else leaving the block would kill its trials, which are to save by themselves
    before = trials(folder)
    assert before[2]["state"] == "running"
    ended = {n: (folder / f"trial-{n}.log").read_bytes() for n in (0, 1) if before[n]["state"] != "running"}

    result = cli(*command)
    assert result.code == 0, result.err
    after = trials(folder)
    assert [trial["parameters"]["train.learning_rate"] for trial in after] == rates
    assert [trial["state"] for trial in after] == ["complete", "failed", "complete", "complete", "failed", "complete"]
    assert ended and ended == {n: (folder / f"trial-{n}.log").read_bytes() for n in ended}
    assert metrics(folder / "trial-2")["resumed_from_step"] > 0
    assert "not finite" in after[1]["error"]
    assert after[4]["error"].startswith("train.learning_rate is -1")

    table = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    losses = [float(row["eval/loss"]) for row in table[:4]]
    assert losses == sorted(metrics(folder / f"trial-{n}")["eval_loss"] for n in (0, 2, 3, 5))
    assert [line.split()[:2] for line in result.out.splitlines()[1:5]] == [[r["rank"], r["trial"]] for r in table[:4]]
    assert imread(folder / "sweep.png").std() > 0.01
    runs.finish([*PRMTRAIN, "train", folder / "best.yaml"], tmp_path / "best.log")
    assert metrics(folder / "best")["eval_loss"] == losses[0]

    assert "train.max_steps changed" in cli(*command, "train.max_steps=9").err
    again = cli(*command)
    assert again.out == result.out and "earlier release" not in again.err
    released = {key: value for key, value in metrics(folder / "trial-0").items() if key != "prior_loss"}
    (folder / "trial-0/metrics.json").write_text(json.dumps(released))
    assert "1 of the finished trials ran with an earlier release's" in cli(*command).err


def test_a_trial_is_pruned(cli, small, tmp_path):
    rule = {"type": "hyperband", "min_iter": 2, "eta": 2}
    parameters = {"train": {"parameters": {"learning_rate": {"values": [1e-2, 0]}}}}
    command = ["train", *small, "train.max_steps=100", "train.eval_steps=10", "${args}"]
    file = write(tmp_path / "s.yaml", method="grid", parameters=parameters, early_terminate=rule, command=command)
    assert cli("sweep", file, "--output-dir", tmp_path / "sweep").code == 0
    good, poor = trials(tmp_path / "sweep")
    assert (good["state"], len(good["history"]), poor["state"], len(poor["history"])) == ("complete", 10, "pruned", 2)
    assert not (tmp_path / "sweep/trial-1/metrics.json").exists()


def test_trials_run_under_accelerate_until_the_target_is_met(cli, small, tmp_path):
    metric = {"name": "eval_step_auroc", "goal": "maximize", "target": 0.01}
    file = write(tmp_path / "s.yaml", method="bayes", metric=metric, parameters={"train.seed": {"min": 1, "max": 99}})
    result = cli("sweep", file, "--output-dir", tmp_path / "sweep", "--launch", "cpu_ddp", *small)
    assert result.code == 0, result.err
    (trial,) = trials(tmp_path / "sweep")
    assert metrics(tmp_path / "sweep/trial-0")["world_size"] == 2
    assert load_recipe(str(tmp_path / "sweep/best.yaml")).train.seed == trial["parameters"]["train.seed"]


def test_a_sweep_with_no_result_says_why_and_can_be_retried(cli, small, tmp_path):
    file = write(tmp_path / "s.yaml", method="random", run_cap=2, parameters={"train.seed": {"values": [-1]}})
    command = ["sweep", file, "--output-dir", tmp_path / "sweep", *small]
    first = cli(*command)
    assert (first.code, first.err.count("Starting")) == (2, 2)
    assert "no trial finished" in first.err and "train.seed is -1" in first.err
    more = [cli(*command, *flags).err.count("Starting") for flags in ([], ["--retry-failed"], ["--count", "3"])]
    assert more == [0, 2, 1]
    assert cli(*command, "train.max_steps=1").err.count("Starting") == 2  # with no result to lose, it may change
    assert "and no sweep" in cli("sweep", file, "--output-dir", tmp_path, *small).err


def test_the_same_file_runs_under_wandbs_agent(tmp_path):
    """W&B's own agent starts the trial. Its server is left out: the test hands it one run's parameters."""
    command = yaml.safe_load((ROOT / "recipes/quickstart/sweep.yaml").read_text())["command"]
    chosen = {"train.learning_rate": 1e-05, "train.max_steps": 2, "prm.marker": None, "lora": {"r": 2}}
    job = {"run_id": "abc123", "program": "prmtrain", "args": {key: {"value": value} for key, value in chosen.items()}}
    script = f"""
import sys
from wandb.wandb_agent import Agent
agent = Agent(None, None, sweep_id="s1")
agent._sweep_command = {command!r}
agent._command_run({job!r})
sys.exit(agent._run_processes["abc123"].wait())
"""
    environment = runs.environment(WANDB_SWEEP_ID="s1", WANDB_DIR=tmp_path)
    runs.finish([sys.executable, "-c", script], tmp_path / "log", cwd=tmp_path, env=environment)
    recipe = load_recipe(str(tmp_path / "runs/quickstart/abc123"))
    assert (recipe.train.learning_rate, recipe.prm.marker, recipe.lora.r) == (1e-5, None, 2)
    (record,) = wandb_records(tmp_path)
    losses = [row["eval/loss"] for row in record["rows"] if "eval/loss" in row]
    assert (record["id"], losses[-1]) == ("abc123", metrics(tmp_path / "runs/quickstart/abc123")["eval_loss"])


def test_an_override_may_be_written_as_a_flag(train):
    assert train("--train.max_steps=1").metrics["steps"] == 1


def test_the_agent_script_gives_each_agent_its_gpus(tmp_path):
    stand_in = tmp_path / "bin/wandb"
    stand_in.parent.mkdir()
    stand_in.write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $*"\n')
    stand_in.chmod(0o755)
    environment = runs.environment(GPUS="0,1 2,3")
    environment["PATH"] = f"{stand_in.parent}{os.pathsep}{environment['PATH']}"
    lines = runs.finish([ROOT / "launch/sweep_agent.sh", "e/p/s1", "--count", 5], tmp_path / "log", env=environment)
    assert sorted(lines.splitlines()) == [f"{gpus} agent --forward-signals e/p/s1 --count 5" for gpus in ("0,1", "2,3")]
