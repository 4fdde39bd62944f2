"""The commands, flags, recipe keys and Python names in surface.txt keep working."""

import pytest

import prmtrain
from prmtrain.cli import select
from tests.released.surface import pinned, surface


def test_nothing_public_is_removed():
    assert sorted(pinned() - surface()) == [], "users rely on these; bring them back"


def test_all_that_is_public_is_pinned():
    assert sorted(surface() - pinned()) == [], (
        "if these are meant to stay for ever, run `python -m tests.released.surface`"
    )


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "missed"),
    [
        (select, "configure", lambda parser: None, "prmtrain select --strategy = uncertain"),
        (prmtrain.PRM, "score", lambda self, steps, problem: None, "python PRM.score(0: problem)"),
        (prmtrain, "__all__", ["PRM"], "python read_traces"),
    ],
)
def test_a_removal_shows(monkeypatch, owner, name, replacement, missed):
    monkeypatch.setattr(owner, name, replacement)
    assert missed in pinned() - surface()
