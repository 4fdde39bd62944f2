"""Whole runs of models with recurrent or convolutional layers: saving, exporting and resuming."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import Qwen3_5ForConditionalGeneration

from prmtrain import PRM, read_traces
from prmtrain.model.demo import demo_tokenizer
from tests.support import STORED, tiny
from tests.support.runs import as_if_killed, metrics, weights

pytestmark = pytest.mark.slow


def scores(folder, layout, rows_file):
    scored = PRM.from_pretrained(folder, layout=layout).score_traces(read_traces(rows_file))
    return [score for each in scored for score in each.step_scores]


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_a_saved_model_scores_trees_as_the_stock_model_scores_rows(trained, rows_file, family):
    folder = trained(family=family)
    assert metrics(folder)["layout"] == "tree"
    expected = scores(folder, "rows", rows_file)
    assert max(expected) - min(expected) > 1e-3
    assert scores(folder, "tree", rows_file) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", ["qwen3_next", "published_qwen3_5"])
def test_an_export_scores_the_same(cli, trained, rows_file, tmp_path, family):
    """The other families have no stock token classifier to export to."""
    if family == "qwen3_next":
        folder = trained(family=family)
    else:
        tokenizer = demo_tokenizer()
        tokenizer.save_pretrained(tmp_path / "base")
        torch.manual_seed(0)
        model = Qwen3_5ForConditionalGeneration(tiny.published_qwen3_5(len(tokenizer)))
        tiny.with_long_memory(model).save_pretrained(tmp_path / "base")
        folder = trained(f"model.name_or_path={tmp_path / 'base'}", "lora.r=2", "train.activation_checkpointing=true")
    assert metrics(folder)["layout"] == "tree"
    assert cli("export", folder, "--output-dir", tmp_path / "exported").code == 0
    expected = scores(folder, "rows", rows_file)
    assert max(expected) - min(expected) > 1e-3
    assert scores(tmp_path / "exported", "tree", rows_file) == pytest.approx(expected, abs=1e-5)


def test_a_run_in_trees_resumes_in_trees(train, base_model, tmp_path):
    keys = (f"model.name_or_path={base_model('qwen3_5')}", "train.max_steps=4", "train.save_steps=2")
    whole = train(*keys)
    as_if_killed(whole.folder, tmp_path / "cut", 2)
    resumed = train(*keys, "train.resume=true", name="cut")
    assert (resumed.metrics["layout"], resumed.metrics["resumed_from_step"]) == ("tree", 2)
    assert torch.equal(weights(resumed.folder), weights(whole.folder))


def test_a_released_run_in_rows_resumes_in_rows(cli, tmp_path, monkeypatch):
    """Release 0.1.0 had no trees for Qwen3.5. Its run was stopped after two of four steps."""
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0-recurrent", tmp_path / "copy"))
    shutil.copy(STORED / "0.1.0/rows.jsonl", ".")
    command = ("train", "run/recipe.yaml", "train.output_dir=run", "train.resume=true")
    assert "packing.layout changed" in cli(*command, "packing.layout=tree").err
    assert "began in the rows layout" in cli(*command).err
    assert (metrics(Path("run"))["layout"], metrics(Path("run"))["resumed_from_step"]) == ("rows", 2)
    assert torch.allclose(weights(Path("run")), weights(Path("finished")), atol=1e-5)
    assert not torch.allclose(weights(Path("run")), weights(Path("run/checkpoint-2")), atol=1e-3)
    assert cli(*command, "train.max_steps=5").code == 0  # now from a checkpoint of this release
    assert (metrics(Path("run"))["layout"], metrics(Path("run"))["resumed_from_step"]) == ("rows", 4)
