"""Every key has its help beside it in the schema, and `--help` shows it."""

from argparse import ArgumentParser

import pytest

from prmtrain.cli.options import recipes
from prmtrain.config.load import RECIPE_FILE
from prmtrain.config.recipe import Recipe, SFTRecipe
from prmtrain.config.section import Section, dotted_keys
from prmtrain.config.spec import PRMSpec


@pytest.mark.parametrize("schema", [Recipe, SFTRecipe, PRMSpec])
def test_every_key_has_help(schema):
    assert [key for key, field in dotted_keys(schema).items() if not (field.description or "").endswith(".")] == []


@pytest.mark.parametrize(("command", "schema"), [("train", Recipe), ("sft", SFTRecipe)])
def test_the_commands_help_lists_the_keys_a_line_each(cli, command, schema):
    lines = cli(command, "--help").out.partition("recipe keys, with their defaults")[2].splitlines()
    listed = {line.split()[0].partition("=")[0] for line in lines if line.startswith("  ")}
    settable = {key for key, field in dotted_keys(schema).items() if not isinstance(field.default, Section)}
    assert listed == {key for key in settable if not key.startswith("data.eval.")}
    assert [line for line in lines if len(line) > 120] == []


def test_a_line_has_the_default_and_the_first_sentence_only(monkeypatch):
    class Example(Section):
        share: float = 0.5
        """At most 100% of `data.train`, in %s. The second sentence."""

    monkeypatch.setattr(recipes, "Recipe", Example)
    recipes.add_recipe_arguments(parser := ArgumentParser(), RECIPE_FILE)
    assert "share=0.5 At most 100% of `data.train`, in %s. Other fields" in " ".join(parser.format_help().split())
