"""What a run chooses when its recipe is silent, how a new head starts, and what it says about both."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from benchmarks.gpu import random_trees
from prmtrain.config.load import load_recipe
from prmtrain.packing import sizes
from prmtrain.packing.plan import packed_tokens
from prmtrain.training import defaults, memory
from prmtrain.training.run_trainer import RunTrainer
from tests.support import STORED, oracle, tiny
from tests.support.runs import ONE_SGD_STEP, as_if_killed, logged, metrics, scores, weights

pytestmark = pytest.mark.slow

SILENT = ("train.max_steps=-1", "train.learning_rate=null")
# Of `tiny.branching_rows`: 3.9 of a problem's 6 labels count as correct, and one of those is neutral.
WRONG, NEUTRAL = 2.1 / 6, 1 / 6


def saved(run):
    return load_recipe(str(run.folder / "recipe.yaml"))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("keys", [("prm.head=scalar",), ("prm.head=classifier",), ("lora.r=2",)])
def test_a_new_head_starts_at_the_prior_however_large_the_hidden_states(train, tmp_path, keys, seed):
    base = tiny.save_base_model(tmp_path / "base", "llama", initializer_range=1.0)
    keys = (f"model.name_or_path={base}", f"train.seed={seed}", *keys)
    assert scores(train(*keys, "train.max_steps=0", name="start").folder) == pytest.approx([1 - WRONG] * 2)
    run = train(*keys, "train.max_steps=1", "train.packs_per_step=8")
    entropy = -WRONG * math.log(WRONG) - (1 - WRONG) * math.log(1 - WRONG)
    assert run.metrics["train_loss"] == pytest.approx(entropy) == run.metrics["prior_loss"]


def test_the_prior_has_every_class_as_the_loss_weights_it(train):
    run = train("data.neutral=class", "prm.class_weights.wrong=2", "train.max_steps=0")
    shares = np.array([2 * WRONG, 1 - WRONG - NEUTRAL, NEUTRAL])
    bias = load_file(run.folder / "model.safetensors")["score.bias"]
    assert bias.softmax(0).tolist() == pytest.approx(shares / shares.sum())


def test_the_choices_are_printed_and_saved_and_repeat_the_run(train, cli, tmp_path):
    run = train(*SILENT)
    recipe = saved(run)
    assert f"packing.max_tokens={recipe.packing.max_tokens} " in run.err
    assert f"train.learning_rate={recipe.train.learning_rate:g}" in run.err
    assert run.metrics["steps"] == recipe.train.num_train_epochs * run.metrics["packs"] / recipe.train.packs_per_step
    again = cli("train", run.folder, f"train.output_dir={tmp_path / 'again'}")
    assert "Chosen" not in again.err
    assert torch.equal(weights(tmp_path / "again"), weights(run.folder))


def test_stated_keys_are_kept(train):
    keys = {"packs_per_step": 3, "num_train_epochs": 2, "learning_rate": 0.002, "warmup_steps": 0}
    run = train(*SILENT, "packing.max_tokens=50", *(f"train.{key}={value}" for key, value in keys.items()))
    assert keys.items() <= saved(run).train.model_dump().items()
    assert (saved(run).packing.max_tokens, saved(run).packing.branch_tokens) == (50, None)
    assert run.metrics["steps"] == 2 * math.ceil(run.metrics["packs"] / 3)
    assert saved(train("train.packs_per_step=2", name="packs")).packing.max_tokens == 2048


@pytest.mark.parametrize("labels", [8, 40, 400])
def test_labels_per_step_states_the_batch(train, tmp_path, labels):
    rows = tiny.write_jsonl(tmp_path / "many.jsonl", tiny.branching_rows(400))
    run = train(f"data.train={rows}", f"train.labels_per_step={labels}", "train.max_steps=0")
    steps = run.metrics["packs"] / saved(run).train.packs_per_step
    assert run.metrics["labelled_steps"] / steps == pytest.approx(labels, rel=0.3)


def test_two_batches_that_differ_are_refused(train):
    run = train("train.labels_per_step=2", "train.packs_per_step=9")
    assert run.code == 2 and "Set one of the two to null" in run.err


def test_a_7b_model_on_prm800k_gets_about_the_papers_settings():
    """They train for an epoch or two at 1e-6 to 1e-5, on some hundreds of labels in a step."""
    rows, problems = random_trees(300, bushy=False)
    recipe, labels = load_recipe(None), 800_000
    packing = sizes.PackSettings("tree").fitted(rows, problems, labels)
    (tokens,) = packed_tokens(rows, problems, "tree", [packing.max_tokens])
    packs = round(tokens / len(rows) * labels / packing.max_tokens)
    limits = {"max_tokens": packing.max_tokens, "branch_tokens": packing.branch_tokens}
    data = SimpleNamespace(sizes=[1] * packs, summary={"labelled_steps": labels}, limits=limits)
    source = SimpleNamespace(config=hf.Qwen2Config(hidden_size=3584), adapter=None)
    chosen = defaults.complete(recipe, data, source).train
    assert limits == {"max_tokens": 2048, "branch_tokens": None}
    assert 512 <= labels / packs * chosen.packs_per_step <= 1200 and chosen.packs_per_step % 8 == 0
    assert chosen.num_train_epochs == 1 and 1e-6 <= chosen.learning_rate <= 1e-5
    assert defaults.complete(load_recipe(None, ["lora.r=8"]), data, source).train.learning_rate == 1e-4


def test_a_released_run_resumes_with_the_settings_that_it_began_with(cli, tmp_path, monkeypatch):
    """The release left every chosen key at its fixed default, and was stopped after two of four steps."""
    stored = STORED
    monkeypatch.chdir(shutil.copytree(stored / "0.1.0", tmp_path / "copy"))
    shutil.copytree(stored / "0.1.0-unfinished/run", "run")
    keys = ("model.name_or_path=base", "data.train=rows.jsonl", "train.max_steps=4", "train.save_steps=2")
    result = cli("train", *keys, "train.output_dir=run", "train.resume=true")
    assert metrics(Path("run"))["resumed_from_step"] == 2, result.err
    assert logged(Path("run"), "learning_rate") == [(4, pytest.approx(2.5e-6))]
    finished = stored / "0.1.0-unfinished/finished"
    assert (weights(Path("run")) - weights(finished)).abs().max() < 2e-7


def test_a_run_resumes_as_it_began_when_the_rule_has_changed(train, tmp_path, monkeypatch):
    keys = ("train.learning_rate=null", "train.max_steps=4", "train.save_steps=2")
    whole = train(*keys)
    as_if_killed(whole.folder, tmp_path / "cut", 2)
    monkeypatch.setattr(defaults, "learning_rate", lambda *_, **__: 0.5)
    monkeypatch.setattr(sizes, "_PACK_SIZES", (1024,))
    assert torch.equal(weights(train(*keys, "train.resume=true", name="cut").folder), weights(whole.folder))


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ((), "Raise train.max_steps"),
        ((*SILENT, "train.packs_per_step=8"), "Lower train.packs_per_step"),
        (SILENT, "Add data, or raise train.num_train_epochs"),
    ],
)
def test_a_run_of_few_steps_names_the_key(train, keys, advice):
    assert f"which is seldom enough to learn. {advice}" in train(*keys).err


def test_a_run_that_ends_at_the_prior_says_so(train, rows_file):
    keys = (f"data.eval={rows_file}", "train.max_steps=50", "train.eval_steps=50")
    idle, learning = train(*keys, "train.learning_rate=1e-9", name="idle"), train(*keys, "train.learning_rate=3e-3")
    assert "no better than guessing the labels' prior" in idle.err and "train.learning_rate" in idle.err
    assert "no better" not in learning.err and "seldom enough" not in learning.err


@pytest.mark.parametrize("keys", [(), ("lora.r=2",), ("train.lr_scheduler_type=constant",)])
def test_a_head_warms_up_alone(train, keys):
    def moved(steps):
        run = train(*keys, "train.head_warmup_steps=3", f"train.max_steps={steps}", name=f"steps{steps}")
        return load_file(next(run.folder.glob("*model.safetensors")))

    start = moved(0)
    heads = {name for name in start if ".score." in f".{name}"}
    assert {name for name, tensor in moved(3).items() if not torch.equal(tensor, start[name])} == heads
    assert {name for name, tensor in moved(6).items() if not torch.equal(tensor, start[name])} > heads


@pytest.mark.parametrize("step", [2, 4])
def test_a_run_resumes_in_and_after_its_warm_up(train, tmp_path, step):
    keys = ("train.head_warmup_steps=3", "train.max_steps=6", "train.save_steps=2")
    whole = train(*keys)
    as_if_killed(whole.folder, tmp_path / "cut", step)
    assert torch.equal(weights(train(*keys, "train.resume=true", name="cut").folder), weights(whole.folder))


def test_the_packs_of_a_step_join_and_the_gradient_stays(train, trained, monkeypatch):
    passes, collate = [], RunTrainer.collate
    keys = (f"model.name_or_path={trained()}", *ONE_SGD_STEP, "packing.max_tokens=50", "train.packs_per_step=16")
    start = weights(trained())
    monkeypatch.setattr(RunTrainer, "collate", lambda self, items: passes.append(items) or collate(self, items))
    joined = train(*keys)
    assert len(passes) == 1 and len(passes[0]) == joined.metrics["packs"] >= 4
    singly = train(*keys, "train.packs_per_pass=1", name="singly")
    assert oracle.relative_error(start - weights(joined.folder), start - weights(singly.folder)) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_the_first_layers_are_a_smaller_stock_model(train, base_model, family):
    run = train(f"model.name_or_path={base_model(family)}", "model.layers=1", "train.max_steps=0")
    cut, report = hf.AutoModelForTokenClassification.from_pretrained(run.folder, output_loading_info=True)
    assert cut.config.num_hidden_layers == 1 and not any(report.values())
    whole = hf.AutoModel.from_pretrained(base_model(family)).state_dict()
    assert all(torch.equal(tensor, whole[name]) for name, tensor in cut.base_model.state_dict().items())


def test_an_adapter_on_first_layers_keeps_its_own_base(train, rows_file):
    run = train("model.layers=1", "lora.r=2", f"data.eval={rows_file}")
    again = train(f"model.name_or_path={run.folder}", f"data.eval={rows_file}", "train.max_steps=0", name="again")
    assert again.metrics["eval_loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    assert "model.layers" in train("model.layers=3", name="deep").err


def test_long_traces_keep_their_labels_and_share_their_prefix(train, tmp_path, monkeypatch):
    base = tiny.save_base_model(tmp_path / "base", "llama", max_position_embeddings=6000)
    steps = ["1 + 1 = 2 " * 250] * 2
    rows = [{"problem": "Q", "steps": [*steps, str(n)], "labels": [None, None, n % 2 == 0]} for n in range(4)]
    rows.append({"problem": "R", "steps": ["a"], "labels": [True]})
    keys = (f"model.name_or_path={base}", f"data.train={tiny.write_jsonl(tmp_path / 'long.jsonl', rows)}")
    keys += ("packing.max_tokens=null", "train.max_steps=1")
    run = train(*keys)
    recipe, data = saved(run), metrics(run.folder)
    assert (recipe.data.max_length, data["labelled_steps"]) == (6000, 5)
    assert recipe.packing.max_tokens <= 2048 < recipe.packing.long_pack_tokens / 2 and data["sharing_ratio"] > 3.9

    begun = recipe.with_keys("data", max_length=2048).with_keys("packing", long_pack_tokens=None)
    resumed = defaults.as_begun(load_recipe(None, []), begun)
    assert (resumed.data.max_length, resumed.packing.long_pack_tokens) == (2048, None)

    monkeypatch.setattr(memory, "_capacity", lambda device: 1e6)
    run = train(*keys, name="small")
    assert (saved(run).data.max_length, saved(run).packing.long_pack_tokens) == (2048, None)
    assert metrics(run.folder)["labelled_steps"] == 1
