import re
from pathlib import Path

import pytest

from prmtrain.config.recipe import PRM800KOptions, Recipe, SFTRecipe, Source
from prmtrain.config.section import dotted_keys
from prmtrain.data.formats import READERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/**/README.md")]


def first_column(page):
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}


def test_the_key_reference_matches_the_schema():
    documented = first_column("recipes.md")
    assert {key for key in documented if "." in key} == {key for key in dotted_keys(Recipe) if key.count(".") == 1}
    assert {*dotted_keys(SFTRecipe)} - {*dotted_keys(Recipe)} <= first_column("sft.md")
    assert set(Source.model_fields) <= documented
    assert {*PRM800KOptions.model_fields, *READERS} <= first_column("data.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_examples_run(cli, trained, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/commands.md").read_text().replace("runs/quickstart", str(trained()))
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^prmtrain (.*)", page, re.MULTILINE)
    assert [cli(*command.split()).code for command in commands] == [0] * 5
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "step_scores" in capsys.readouterr().out
