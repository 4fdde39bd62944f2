"""`train` from Python: the same run as the command's, from any kind of data, model and objective."""

import json
import logging
import os
import random
import signal
import threading
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset, DatasetDict
from peft import LoraConfig, get_peft_model

import prmtrain
from examples.own_ranking_loss import RankSteps
from prmtrain import PRM, InputError, read_traces
from prmtrain.config.registry import HEADS
from tests.support import oracle, runs, tiny

pytestmark = pytest.mark.slow

ROWS = [row | {"labels": [label is not False for label in row["labels"]]} for row in tiny.branching_rows()]
SHORT = {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no"}


def cross_entropy(logits):
    return -logits.log_softmax(-1)


def focal(logits):
    log_p = logits.log_softmax(-1)
    return -((1 - log_p.exp()) ** 2) * log_p


@pytest.fixture
def run(base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(overrides=None, **given):
        return prmtrain.train({"train": SHORT}, overrides, **{"data": ROWS, "model": base_model("llama"), **given})

    return run


@pytest.fixture
def live(base_model):
    return lambda auto, **options: auto.from_pretrained(base_model("llama"), **options)


def test_a_function_as_the_objective_gives_the_commands_run_bit_for_bit(run, train, rows_file):
    command = train("data.eval_fraction=0.25", *(f"train.{key}={value}" for key, value in SHORT.items()))
    result = run({"data.eval_fraction": 0.25}, data=tiny.branching_rows(), objective=cross_entropy)
    assert torch.equal(runs.weights(result.output_dir), runs.weights(command.folder))
    assert runs.logged(result.output_dir, "loss") == runs.logged(command.folder, "loss")
    varying = {"train_runtime": 0, "peak_memory_bytes": 0}
    assert result.metrics | varying == command.metrics | varying
    assert result.metrics == runs.metrics(result.output_dir)
    assert result.prm.score(*runs.SOLUTION).step_scores == runs.scores(command.folder)


def focal_by_hand(logits, labels):
    p = logits.softmax(-1)[range(len(labels)), [int(label) for label in labels]]
    return (-((1 - p) ** 2) * p.log()).sum(), len(labels)


def ranking_by_hand(logits, labels):
    score = logits[:, 1] - logits[:, 0]
    pairs = [(right, wrong) for right, a in enumerate(labels) for wrong, b in enumerate(labels) if a and not b]
    return sum(-(score[right] - score[wrong]).sigmoid().log() for right, wrong in pairs), len(pairs)


@pytest.mark.parametrize(("objective", "by_hand"), [(focal, focal_by_hand), (RankSteps, ranking_by_hand)])
@pytest.mark.parametrize(
    "packing", [{"max_tokens": 999}, {"max_tokens": 40}, {"layout": "rows", "max_tokens": 40}], ids=str
)
def test_trees_equal_rows_under_an_objective_of_ones_own(run, trained, objective, by_hand, packing):
    """One SGD step at a rate of 1 subtracts the gradient from the weights."""
    start = PRM.from_pretrained(trained())
    model, traces = start.model, read_traces([*ROWS, ROWS[1] | {"labels": [False, True, False]}])
    terms = [
        by_hand(model(torch.from_numpy(row.input_ids).long()[None]).logits[0, row.markers.tolist()], trace.labels)
        for trace, row in zip(traces, start.scorer._encoder.encode(traces), strict=True)
    ]
    expected = sum(loss for loss, _ in terms) / sum(count for _, count in terms)
    gradient = oracle.gradient(model, expected)
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "packs_per_step": 99}
    result = run(
        {"train": step | {"packs_per_pass": 2}, "packing": packing}, data=traces, model=trained(), objective=objective
    )
    moved = torch.cat(
        [(a - b).flatten() for a, b in zip(model.parameters(), result.prm.model.parameters(), strict=True)]
    )
    assert result.metrics["train_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert oracle.relative_error(moved, gradient) < 1e-5
    assert result.metrics["sharing_ratio"] > 1 or packing.get("layout")


def test_every_kind_of_data_gives_the_same_model(run, tmp_path):
    table, path = Dataset.from_list(ROWS), tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    renamed = [
        {"body": row["problem"], "steps": tuple(row["steps"]), "labels": np.array(row["labels"])} for row in ROWS
    ]
    kinds = [
        path,
        iter(ROWS),
        read_traces(path),
        table.with_format("torch"),
        DatasetDict(train=table, test=table.select([0])),
        table.to_pandas(),
        {"rows": renamed, "columns": {"problem": "body"}},
        [pd.DataFrame(ROWS[:6]), {"rows": ROWS[6:]}],
    ]
    first, *others = (runs.weights(run(data=data).output_dir) for data in kinds)
    assert [torch.equal(first, other) for other in others] == [True] * 7


def test_calls_without_a_folder_get_one_each(run, tmp_path):
    assert [run().output_dir for _ in range(2)] == [tmp_path / "runs/prm", tmp_path / "runs/prm-2"]
    with pytest.raises(InputError, match="holds a finished run"):
        run({"train.output_dir": tmp_path / "runs/prm"})


def test_rejects_are_kept_whatever_is_logged_and_from_the_cache(run, train, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "prmtrain")
    rows = [*ROWS, bad := {"problem": "P", "steps": ["a"], "labels": [True, False]}]
    path, skip = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), {"data.on_invalid": "skip"}
    results = [run(skip, data=data).output_dir for data in (rows, path, path)]
    results.append(train(f"data.train={path}", "data.on_invalid=skip").folder)
    kept = [json.loads((folder / "rejects.jsonl").read_text()) for folder in results]
    assert [each["row"] for each in kept] == [bad] * 4
    assert kept[0]["reason"].startswith("<data>, row 13: ") and kept[1] == kept[2] == kept[3]
    with pytest.raises(InputError, match="<data>, row 13"):
        run(data=rows)


@pytest.mark.parametrize("head", ["classifier", "scalar", "label_token"])
def test_a_live_language_model_trains_in_place_as_its_folder_would(run, live, head):
    model = live(hf.AutoModelForCausalLM)
    before = model.model.norm.weight.clone()
    named, given = (run({"prm.head": head}, **options) for options in ({}, {"model": model}))
    assert torch.equal(runs.weights(named.output_dir), runs.weights(given.output_dir))
    assert torch.equal(model.model.norm.weight, given.prm.model.model.norm.weight)
    assert not torch.equal(model.model.norm.weight, before)


@pytest.mark.parametrize(("labels", "head"), [(1, "scalar"), (2, "classifier")])
def test_a_live_classifier_keeps_its_head_and_loses_its_dropout(run, live, labels, head):
    model = live(hf.AutoModelForTokenClassification, num_labels=labels)
    weight = model.score.weight.clone()
    result = run({"train.learning_rate": 0}, model=model)
    assert json.loads((result.output_dir / "prm.json").read_text())["head"] == head
    assert torch.equal(result.prm.model.score.weight, weight) and model.dropout.p == 0
    saved = result.prm.score(*runs.SOLUTION).step_scores
    assert PRM(model).score(*runs.SOLUTION).step_scores == pytest.approx(saved, abs=1e-6)


def test_a_live_model_is_not_left_in_mixed_precision_nor_kept_alive(run, live):
    class Watch(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            self.optimiser, self.scores = weakref.ref(optimizer), PRM(model).score(*runs.SOLUTION).step_scores

    model = live(hf.AutoModelForTokenClassification)
    result = run({"train.bf16": True}, model=model, callbacks=[watch := Watch()])
    exact = result.prm.score(*runs.SOLUTION).step_scores
    assert PRM(model).score(*runs.SOLUTION).step_scores == exact == pytest.approx(watch.scores, abs=0.05)
    assert watch.optimiser() is None


def test_a_live_model_that_an_earlier_call_changed_is_not_misread(run, live):
    run(model=(language_model := live(hf.AutoModelForCausalLM)))
    with pytest.raises(InputError, match=r"Use `result\.prm`"):
        PRM(language_model, template="plain")
    with pytest.raises(InputError, match="stored nowhere"):
        run({"lora.r": 2}, model=language_model)
    run({"lora.r": 2}, model=(adapted := live(hf.AutoModelForTokenClassification)))
    with pytest.raises(InputError, match="LoRA layers but is no PeftModel"):
        run(model=adapted)


def test_a_live_classifiers_labels_must_be_ours(run, live):
    three = live(hf.AutoModelForTokenClassification, num_labels=3)
    with pytest.raises(InputError, match="with 3 labels, which has no classifier head over wrong, correct"):
        run(model=three)
    assert run({"data.neutral": "class"}, model=three).prm.model.score.out_features == 3
    with pytest.raises(InputError, match="0 must be wrong"):
        run(model=live(hf.AutoModelForTokenClassification, id2label={0: "correct", 1: "wrong"}))


def test_a_null_label_survives_pandas():
    table = Dataset.from_list([{"problem": "P", "steps": list("abc"), "labels": [1, 0, None]}])
    assert read_traces(table.to_pandas())[0].labels == read_traces(table)[0].labels == (True, False, None)


def test_a_model_from_nowhere_needs_a_tokenizer_and_cannot_be_a_base(run):
    tokenizer = tiny.merging_tokenizer()
    model = hf.AutoModel.from_config(tiny.config("llama", len(tokenizer)))
    with pytest.raises(InputError, match="give its tokenizer too"):
        run(model=model)
    with pytest.raises(InputError, match="stored nowhere"):
        run({"lora.r": 2}, model=model, tokenizer=tokenizer)
    assert run(model=model, tokenizer=tokenizer).prm.tokenizer.get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("wrapped", [True, False])
def test_an_adapter_on_a_live_model_is_saved_as_it_was_trained(run, live, wrapped):
    model = live(hf.AutoModelForTokenClassification)
    model = get_peft_model(model, LoraConfig(task_type="TOKEN_CLS", r=2)) if wrapped else model
    result = run({} if wrapped else {"lora.r": 2}, model=model)
    assert (result.output_dir / "adapter_model.safetensors").is_file()
    assert result.prm.score(*runs.SOLUTION).step_scores == pytest.approx(PRM(model).score(*runs.SOLUTION).step_scores)


@pytest.mark.parametrize("overrides", [{}, {"lora.r": 2}])
def test_a_head_from_outside_is_trained_saved_and_loaded(run, cli, rows_file, monkeypatch, overrides):
    monkeypatch.setattr(HEADS, "_classes", dict(HEADS._classes))

    class Deep(prmtrain.Head):
        name = "deep"

        def module(self, width, classes):
            return torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.Tanh(), torch.nn.Linear(8, classes))

    class Scores(hf.TrainerCallback):
        def on_train_end(self, args, state, control, model, processing_class, **_):
            self.live = PRM(model, processing_class).score(*runs.SOLUTION).step_scores

    result = run({"prm.head": "deep", **overrides}, callbacks=[seen := Scores()])
    assert runs.logged(result.output_dir, "loss")[0][1] == pytest.approx(result.metrics["prior_loss"], abs=0.15)
    assert result.prm.score(*runs.SOLUTION).step_scores == pytest.approx(seen.live, abs=1e-6)
    assert len(set(seen.live)) == 2
    assert "head of its own layers" in cli("export", result.output_dir, "--output-dir", "out").err
    del HEADS._classes["deep"]
    assert "importing the file that defines" in cli("score", rows_file, "--model", result.output_dir).err
    with pytest.raises(InputError, match="one of prmtrain's own"):
        type("Mine", (prmtrain.Head,), {"name": "scalar"})


def test_a_run_with_its_own_objective_resumes_only_with_it(run, cli):
    settings = {"train": {"output_dir": "run", "save_strategy": "steps", "save_steps": 1}}
    whole = run(settings, objective=focal).output_dir
    copy = runs.as_if_killed(whole, whole.with_name("copy"), 1)
    again = {"train": settings["train"] | {"output_dir": copy, "resume": True}}
    with pytest.raises(InputError, match="the head or its loss changed"):
        run(again)
    assert torch.equal(runs.weights(run(again, objective=focal).output_dir), runs.weights(whole))
    refused = cli("train", "model.name_or_path=run", "data.train=demo:arithmetic", "train.output_dir=more")
    assert "prm.loss is python:focal" in refused.err


def test_a_loss_takes_options_from_the_recipe_and_resumes_only_with_them(run):
    class Scaled(prmtrain.Objective):
        def __init__(self, factor):
            self.factor = factor

        def loss(self, markers):
            return self.factor * (markers.targets * cross_entropy(markers.logits)).sum()

    settings = {"train": {"output_dir": "run", "save_strategy": "steps"}, "prm.loss_options.factor": 2}
    scaled, plain = run(settings, objective=Scaled), run()
    assert runs.logged(scaled.output_dir, "loss")[0][1] == pytest.approx(
        2 * runs.logged(plain.output_dir, "loss")[0][1]
    )
    with pytest.raises(InputError, match=r"prm\.loss_options changed"):
        run(settings | {"prm.loss_options.factor": 3, "train.resume": True}, objective=Scaled)
    for objective, message in [(None, "does not suit cross_entropy"), (focal, "is not a class")]:
        with pytest.raises(InputError, match=message):
            run({"prm.loss_options.factor": 2}, objective=objective)


def test_sigterm_saves_and_ends_the_program(run, tmp_path):
    class Kill(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        run(callbacks=[Kill()])
    assert not stop.value.code and (tmp_path / "runs/prm/checkpoint-1/checkpoint.json").is_file()


def process_state():
    return {
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "warnings": list(warnings.filters),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cuda.cudnn_sdp_enabled()),
        "bars": hf.logging.is_progress_bar_enabled(),
        "logging": [(each.level, [*each.handlers], [*each.filters]) for each in map(logging.getLogger, LOGGERS)],
        "signal": signal.getsignal(signal.SIGTERM),
        "accelerate": (dict(PartialState._shared_state), dict(AcceleratorState._shared_state)),
        "threads": {thread for thread in threading.enumerate() if not thread.daemon},
    }


LOGGERS = ("", "prmtrain", "transformers", "accelerate.accelerator")


def test_a_call_leaves_the_process_as_it_was(run):
    run()  # whatever importing does
    hf.logging.enable_progress_bar()
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    before = process_state()
    result = run({"train": {"full_determinism": True, "log_level": "error", "bf16": True}, "lora.r": 2})
    prmtrain.evaluate(ROWS, model=result.prm, output_dir="report", resamples=10)
    prmtrain.evaluate(ROWS, model=result.output_dir, resamples=10)
    assert [name for name, value in process_state().items() if value != before[name]] == []


def test_a_thread_can_train(run):
    results = []
    thread = threading.Thread(target=lambda: results.append(run()))
    thread.start()
    thread.join()
    assert results[0].metrics["steps"] == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"objective": lambda logits: logits.sum()}, "a loss for each marker and class"),
        ({"objective": lambda logits: logits.detach()}, "has no gradient"),
        ({"objective": torch.nn.Linear(2, 2)}, "weights of its own"),
        ({"objective": 3}, "Give a function of the logits"),
        ({"objective": "squared_error"}, "needs prm.head=scalar"),
        ({"data": {"problem": ["P"], "steps": [["a"]]}}, "Give a path, a Dataset"),
        ({"data": []}, "<data> is empty"),
        ({"model": torch.nn.Linear(1, 1)}, "a model of transformers"),
        ({"overrides": {"train.lr": 1}}, "train.learning_rate"),
        ({"overrides": {"data.train": pd.DataFrame()}}, "a recipe cannot hold"),
    ],
)
def test_mistakes_are_named(run, given, message):
    with pytest.raises(InputError, match=message):
        run(**given)


def test_keys_for_loading_are_refused_with_a_live_model(run, live):
    with pytest.raises(InputError, match=r"model\.layers says how to load"):
        run({"model.layers": 1}, model=live(hf.AutoModelForCausalLM))


def test_a_loss_over_traces_is_refused_where_steps_run_alone(run, base_model):
    with pytest.raises(InputError, match="needs a trace's steps in one pass"):
        run(model=base_model("bert"), objective=RankSteps)
