"""The commands in the READMEs of the two proof recipes, cut down."""

import json
import re
import runpy
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

SMALLER = {"logic": ["--generate", 10], "isabelle": [], "train": ["train.max_steps=2"], "eval": ["--resamples", 20]}


@pytest.mark.parametrize("name", ["label-logic", "label-isabelle"])
def test_a_recipe_labels_trains_and_evaluates(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "recipes" / name / "README.md").read_text()
    for program, *words in map(str.split, re.findall(r"^(?:python|prmtrain) .*", page, re.MULTILINE)):
        if program == "python":
            monkeypatch.setattr(sys, "argv", [*words, "--count", "33"])
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
        else:
            result = cli(*words, *SMALLER[words[words[0] == "label"]])
            assert result.code == 0, result.err
    performance = json.loads((tmp_path / f"runs/{name}-report/performance.json").read_text())["performance"]
    assert 0 <= performance["step_level"]["auroc"] <= 1
