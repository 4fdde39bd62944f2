"""The docs stay true: their links resolve, their commands parse, the quick ones run, and every key is listed."""

import functools
import re
import shutil
from pathlib import Path

import pytest
import yaml

from prmtrain import cli as command_line
from prmtrain.config.load import is_override, load_recipe, load_sft_recipe
from prmtrain.config.recipe import PRM800KOptions, Recipe, SFTRecipe, Source
from prmtrain.config.registry import FORMATS
from prmtrain.config.section import dotted_keys, key_advice
from tests.support import ROOT, known_policy, stub_server, tiny
from tests.support.format_samples import SAMPLES
from tests.support.pages import anchors, blocks, commands, first_column

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/**/README.md")]
# Their `prmtrain` commands and their Python run as written, in order.
QUICK = [
    "README.md",
    "docs/commands.md",
    "docs/data.md",
    "docs/inspecting.md",
    "docs/packing.md",
    "docs/selecting.md",
    "docs/python.md",
]


def test_the_key_reference_matches_the_schema():
    listed = yaml.safe_load(blocks("docs/recipes.md", "yaml")[0])
    assert listed.keys() == Recipe.model_fields.keys()
    documented = {f"{section}.{key}" for section in listed.keys() - {"format_version"} for key in listed[section]}
    assert documented == {key for key in dotted_keys(Recipe) if key.count(".") == 1}
    assert {*dotted_keys(SFTRecipe)} - {*dotted_keys(Recipe)} <= first_column("docs/sft.md")
    assert set(Source.model_fields) <= first_column("docs/files.md")
    assert set(PRM800KOptions.model_fields) <= first_column("docs/formats.md")


def test_the_stated_defaults_are_the_schemas(tmp_path):
    (tmp_path / "defaults.yaml").write_text(blocks("docs/recipes.md", "yaml")[0])
    assert load_recipe(str(tmp_path / "defaults.yaml")).model_dump() == Recipe().model_dump()


def test_every_format_is_listed():
    ours = {name for name in FORMATS.names() if FORMATS[name].__module__.startswith("prmtrain.")}  # not other tests'
    assert len(ours) > 15
    assert ours <= first_column("docs/formats.md")


def test_every_command_is_listed():
    _, parsers = command_line.parsers()
    assert first_column("docs/commands.md") == set(parsers)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(.+?\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_command_parses_and_its_keys_exist(monkeypatch):
    monkeypatch.setattr(command_line, "parsers", functools.cache(command_line.parsers))
    found = [words for page in PAGES for words in commands(page) if "--help" not in words]
    assert len(found) > 80
    for words in found:
        arguments = command_line._parse(words)
        overrides = [word for word in getattr(arguments, "overrides", ()) if is_override(word)]
        (load_sft_recipe if words[0] == "sft" else load_recipe)(None, overrides)


@pytest.mark.parametrize("page", QUICK)
def test_the_quick_examples_run(cli, base_model, trained, tmp_path, monkeypatch, capsys, page):
    """A tiny model stands in for the README's, and a scripted server for the policy."""
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(blocks("README.md", "json")[0])
    Path("mine.yaml").write_text(blocks("README.md", "yaml")[0].replace(tiny.SMOLLM2, str(base_model("llama"))))
    tiny.write_jsonl(Path("held-out.jsonl"), tiny.branching_rows())
    tiny.write_jsonl(Path("samples.jsonl"), [known_policy.solution([1, end]).to_dict() for end in (0, 1)])
    if page != "README.md":
        shutil.copytree(trained(), "runs/mine")
    with stub_server.serve(known_policy.reply) as server:
        for words in commands(page):
            result = cli(*(server.url if word == "URL" else word for word in words))
            assert result.code == 0, result.err
    names = {}
    for code in blocks(page, "python"):
        exec(code.replace(tiny.SMOLLM2, str(base_model("llama"))), names)
    if page == "README.md":
        assert re.search(r"^\[0\.\d+, 0\.\d+\]$", capsys.readouterr().out, re.MULTILINE)
    assert commands(page) or blocks(page, "python")


def test_the_keys_for_moving_are_those_that_the_messages_advise():
    rows = re.findall(r"^\| (`.*?) \| `(.*?)` \|", (ROOT / "docs/moving.md").read_text(), re.MULTILINE)
    pairs = [(name.lstrip("-"), ours) for theirs, ours in rows for name in re.findall(r"`(.+?)`", theirs)]
    assert len(pairs) > 30
    assert [name for name, ours in pairs if repr(ours) not in key_advice(name, dotted_keys(Recipe))] == []


@pytest.mark.parametrize(("place", "format"), list(enumerate(["trl", "openrlhf", "fover_conversation"])))
def test_the_recipes_for_moving_train_on_that_tools_rows(cli, base_model, tmp_path, monkeypatch, place, format):
    monkeypatch.chdir(tmp_path)
    Path("recipe.yaml").write_text(blocks("docs/moving.md", "yaml")[place])
    tiny.write_jsonl(Path("rows.jsonl"), [SAMPLES[format][0]])
    small = (f"model.name_or_path={base_model('llama')}", "data.train=rows.jsonl", "data.max_length=1024")
    result = cli("train", "recipe.yaml", *small, "train.num_train_epochs=1")
    assert re.search(r"Trained for 1 step\b", result.out), result.err
