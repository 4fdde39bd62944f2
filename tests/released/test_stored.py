"""Models that a release saved load in every later one, and give the scores that they gave then.

A folder of `stored/` is never made again. Each MODEL.scores.jsonl is what `prmtrain score` wrote at the time.
"""

import shutil
from pathlib import Path

import pytest

from prmtrain.config.spec import PRMSpec
from tests.support import STORED, tiny

MODELS = ["v1/run", "0.1.0/classifier", "0.1.0/adapter"]


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_gives_its_stored_scores(cli, tmp_path, monkeypatch, name):
    release, model = name.split("/")
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / release))
    before = tiny.parse_jsonl(Path(f"{model}.scores.jsonl").read_text())
    after = tiny.parse_jsonl(cli("score", f"{model}.scores.jsonl", "--model", model, "model.dtype=float32").out)
    assert len({round(score, 2) for row in before for score in row["step_scores"]}) > 2
    for old, new in zip(before, after, strict=True):
        assert old.keys() <= new.keys()
        for key in ("step_scores", "score", "first_error"):
            assert new[key] == pytest.approx(old[key], abs=1e-5)


@pytest.mark.parametrize("model", ["classifier", "adapter"])
def test_a_stored_recipe_still_trains(cli, tmp_path, monkeypatch, model):
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0", tmp_path / "copy"))
    assert cli("train", f"{model}/recipe.yaml", "train.output_dir=again", "train.max_steps=1").code == 0
    old, new = (PRMSpec.load(Path(folder, "prm.json")) for folder in (model, "again"))
    assert new == old.model_copy(update={"temperature": 1.0})
