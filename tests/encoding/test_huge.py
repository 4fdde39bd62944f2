"""A huge text reaches the tokenizer in parts, and gets the ids that it would get in one."""

import random

import pytest

from prmtrain import PRM, InputError, Trace
from prmtrain.config.load import load_recipe
from prmtrain.encoding import encoder, pieces
from prmtrain.model.demo import DemoModel, demo_tokenizer
from prmtrain.training.defaults import resolve
from tests.support import tiny

MOST = 2000
WORDS = ["The", "answer", "is", "correct.", "x = 2.", "\n\n", "1234567", "ки", "  ", "<|end|>", "</s>", "[SEP]"]
PROSE = " ".join(random.Random(0).choices(WORDS, [50] * 9 + [0.1] * 3, k=5000))
APART = ("prm.template.prefix='{problem}'", "prm.template.tokenise_apart=true")


def in_small_parts(monkeypatch):
    """Lower the size of a part, and return the list of the sizes that the tokenizer is then given."""
    sizes, ids = [], pieces.PieceTokenizer._ids
    for module in (pieces, encoder):
        monkeypatch.setattr(module, "MOST_CHARACTERS", MOST)
    monkeypatch.setattr(pieces, "_CONTEXT", 200)
    monkeypatch.setattr(
        pieces.PieceTokenizer, "_ids", lambda self, texts: sizes.append(sum(map(len, texts))) or ids(self, texts)
    )
    return sizes


def encoded(tokenizer, trace, overrides=()):
    source = DemoModel("tiny")
    source.tokenizer, source.whole_config = tokenizer, tiny.config("llama", len(tokenizer))
    (row,) = encoder.Encoder(tokenizer, resolve(load_recipe(None, overrides), source)[1].spec).encode([trace])
    return row.input_ids.tolist(), row.markers.tolist()


@pytest.mark.parametrize("overrides", [(), ("prm.template=qwen",), APART])
@pytest.mark.parametrize(
    "make", [demo_tokenizer, tiny.merging_tokenizer, tiny.sentencepiece_tokenizer, tiny.wordpiece_tokenizer]
)
def test_the_parts_have_the_ids_of_the_whole(monkeypatch, make, overrides):
    overrides = (*overrides, "prm.template.marker=ки") if overrides is APART else overrides
    tokenizer, trace = make(), Trace(PROSE, ["x = 2.", PROSE[::-1], *[f"Step {n} is short." for n in range(999)]])
    whole = encoded(tokenizer, trace, overrides)
    sizes = in_small_parts(monkeypatch)
    assert encoded(tokenizer, trace, overrides) == whole
    assert max(sizes) < 2 * MOST < len(PROSE) / 5


@pytest.mark.parametrize("text", ["a" * 9000, " " * 9000])
def test_a_huge_text_of_few_tokens_keeps_them(monkeypatch, text):
    tokenizer, trace = tiny.wordpiece_tokenizer(), Trace(f"Q {text} Q", ["a"])
    whole = encoded(tokenizer, trace)
    in_small_parts(monkeypatch)
    assert encoded(tokenizer, trace) == whole
    assert len(whole[0]) < 9


@pytest.mark.parametrize("unit", ["a", "1 + 1 "])
def test_scoring_stops_tokenising_at_the_limit(monkeypatch, trained, unit):
    prm = PRM.from_pretrained(trained())
    sizes = in_small_parts(monkeypatch)
    with pytest.raises(InputError, match=r"row 7: the trace has at least [\d,]+ tokens.* 1,024, which is 0 of its 1"):
        prm.score_traces([Trace(unit * 100_000, ["a"], origin="row 7")])
    assert max(sizes) < 2 * MOST
    assert sum(sizes) < len(unit) * 100_000 / 2
