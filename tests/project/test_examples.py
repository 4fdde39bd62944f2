"""The examples run as a user would run them: as scripts, outside the checkout."""

import sys

import pytest

from tests.support import ROOT, runs

pytestmark = pytest.mark.slow

PRINTS = {
    "own_format": "homework.jsonl:3 What is half of 18? [('18 / 2 = 9', True)]",
    "own_head": "[0.",
    "own_labeller": "False",
    "own_loss": "AUROC",
    "own_ranking_loss": "Mean loss of a pair: 0.",
}


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_uses_only_public_names(script, tmp_path):
    assert PRINTS[script.stem] in runs.finish([sys.executable, script], tmp_path / "log", cwd=tmp_path)
    assert "from prmtrain." not in script.read_text()
