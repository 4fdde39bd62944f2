import json
import math
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

from prmtrain import PRM, InputError, Trace, read_traces
from prmtrain.model.heads.base import Head
from tests.support import tiny

pytestmark = pytest.mark.slow

MODELS = {
    "scalar": ("llama", "prm.head=scalar", "prm.template=babelscape"),
    "classifier": ("qwen3", "prm.template=qwen"),
    "three-class": ("gpt2", "data.neutral=class"),
    "label-token": ("gemma3", "prm.head=label_token", "prm.template=fover"),
    "convolution": ("lfm2",),
    "encoder": ("bert",),
}
PROBLEM, STEPS = "What is 2 + 3 - 1?", ["2 + 3 = 5", "Subtract.", "5 - 1 = 3"]


def close(scores):
    return pytest.approx(scores, abs=1e-5)


@pytest.fixture(params=MODELS)
def folder(request, trained):
    family, *overrides = MODELS[request.param]
    return trained(*overrides, family=family)


def test_a_score_does_not_depend_on_later_steps(folder):
    prm = PRM.from_pretrained(folder)
    whole = prm.score(PROBLEM, STEPS).step_scores
    assert all(second != close(first) for first, second in pairwise(whole))
    assert [prm.score(PROBLEM, STEPS[:count]).step_scores[-1] for count in (1, 2, 3)] == close(whole)
    assert prm.score(PROBLEM, [*STEPS[:2], "other", "steps"]).step_scores[:2] == close(whole[:2])


def test_a_score_does_not_depend_on_its_neighbours_or_the_pack(folder, rows_file):
    traces = read_traces(rows_file)
    prm = PRM.from_pretrained(folder)
    alone = [score for trace in traces for score in prm.score(trace.problem, trace.steps).step_scores]
    for options in ({}, {"max_tokens": 60}, {"max_tokens": 1}, {"layout": "rows"}):
        scored = PRM.from_pretrained(folder, **options).score_traces(traces)
        assert [item.trace for item in scored] == traces
        assert [score for item in scored for score in item.step_scores] == close(alone)


@pytest.mark.parametrize("options", [{"max_tokens": 1}, {"layout": "rows"}])
def test_a_shared_step_ties_exactly_however_its_packs_round(folder, rows_file, monkeypatch, options):
    noise, probabilities = np.random.default_rng(0), Head.probabilities

    def rounded(head, outputs):
        exact = probabilities(head, outputs)
        return exact * noise.uniform(1, 1 + 1e-6, exact.shape)

    monkeypatch.setattr(Head, "probabilities", rounded)
    by_prefix = defaultdict(set)
    for item in PRM.from_pretrained(folder, **options).score_traces(read_traces(rows_file)):
        for at, score in enumerate(item.step_scores):
            by_prefix[item.trace.problem, *item.trace.steps[: at + 1]].add(score)
    assert [len(scores) for scores in by_prefix.values()] == [1] * 24  # of 28 steps
    assert len(set.union(*by_prefix.values())) == 24


def test_a_score_does_not_depend_on_labels(folder):
    prm = PRM.from_pretrained(folder)
    expected = prm.score(PROBLEM, STEPS).step_scores
    for labels in ([True, True, True], [False, "neutral", 0.3]):
        assert prm.score_traces([Trace(PROBLEM, STEPS, labels)])[0].step_scores == expected


def test_a_new_process_gives_the_same_scores(trained):
    folders = [str(trained(*overrides, family=family)) for family, *overrides in MODELS.values()]
    program = (
        "import json, sys; from prmtrain import PRM;"
        f"print(json.dumps([PRM.from_pretrained(f).score({PROBLEM!r}, {STEPS!r}).step_scores for f in sys.argv[1:]]))"
    )
    output = subprocess.run([sys.executable, "-c", program, *folders], capture_output=True, text=True, check=True)
    assert json.loads(output.stdout) == [PRM.from_pretrained(f).score(PROBLEM, STEPS).step_scores for f in folders]


@pytest.mark.parametrize(
    ("overrides", "read"),
    [
        (["prm.head=scalar"], lambda logits, ids: logits[0].sigmoid()),
        ([], lambda logits, ids: logits.softmax(0)[1]),
        (["data.neutral=class"], lambda logits, ids: 1 - logits.softmax(0)[0]),
        (["data.neutral=class", "prm.score_neutral_as=negative"], lambda logits, ids: logits.softmax(0)[1]),
        (["prm.head=label_token"], lambda logits, ids: (logits[ids["correct"]] - logits[ids["incorrect"]]).sigmoid()),
    ],
)
def test_scores_equal_a_reading_with_plain_transformers(trained, overrides, read):
    folder = trained(*overrides)
    auto = AutoModelForCausalLM if "prm.head=label_token" in overrides else AutoModelForTokenClassification
    model, tokenizer = auto.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode("P\n\na") + tokenizer.encode("\n\n")
    expected = read(model(torch.tensor([ids])).logits[0, -1], tokenizer.get_vocab()).item()
    assert PRM.from_pretrained(folder).score("P", ["a"]).step_scores == close([expected])


def test_saturated_logits_keep_one_score_per_step(trained, tmp_path):
    folder = shutil.copytree(trained(), tmp_path / "prm")
    tensors = load_file(folder / "model.safetensors") | {"score.bias": torch.tensor([900.0, -900.0])}
    save_file(tensors, folder / "model.safetensors")
    scored = PRM.from_pretrained(folder).score(PROBLEM, STEPS)
    assert (scored.step_scores, scored.first_error) == ([0, 0, 0], 0)


@pytest.mark.parametrize(
    ("name", "aggregate"),
    [(None, min), ("min", min), ("product", math.prod), ("mean", statistics.mean), ("last", lambda s: s[-1])],
)
def test_the_score_command(cli, trained, rows_file, name, aggregate):
    result = cli("score", rows_file, "--model", trained(), *["--aggregate", name] * bool(name))
    for row, scored in zip(tiny.branching_rows(), tiny.parse_jsonl(result.out), strict=True):
        assert row.items() <= scored.items()
        scores = scored["step_scores"]
        assert len(scores) == len(row["steps"])
        assert scored["score"] == pytest.approx(aggregate(scores))
        assert scored["first_error"] == min((i for i, score in enumerate(scores) if score < 0.5), default=-1)


def test_scoring_again_replaces_the_old_scores(cli, trained, rows_file, tmp_path):
    cli("score", rows_file, "--model", trained("data.neutral=class"), "--output", tmp_path / "three.jsonl")
    first = tiny.parse_jsonl((tmp_path / "three.jsonl").read_text())[0]
    assert [sum(step) for step in zip(*first["step_probabilities"].values(), strict=True)] == close([1, 1, 1])
    again, fresh = (cli("score", path, "--model", trained()).out for path in (tmp_path / "three.jsonl", rows_file))
    assert tiny.parse_jsonl(again) == tiny.parse_jsonl(fresh)


def test_gold_fields_with_our_names_are_kept(cli, trained, tmp_path):
    path = tiny.write_jsonl(tmp_path / "gold.jsonl", [{"problem": "P", "steps": ["a"], "first_error": 7, "score": "A"}])
    (row,) = tiny.parse_jsonl(cli("score", path, "--model", trained()).out)
    assert (row["input_first_error"], row["input_score"], row["score"]) == (7, "A", row["step_scores"][0])


def test_scoring_never_truncates(cli, trained, tmp_path):
    rows = [{"problem": "P", "steps": ["a" * size] * 3} for size in (50, 100)]
    command = ("score", tiny.write_jsonl(tmp_path / "long.jsonl", rows), "--model")
    model = trained("data.max_length=40", family="gpt2")
    refused, skipped = cli(*command, model), cli(*command, model, "--on-invalid", "skip")
    assert (refused.code, refused.out) == (2, "")
    assert "long.jsonl, line 2: the trace has 306 tokens, but the model reads at most 256" in refused.err
    assert [len(row["step_scores"]) for row in tiny.parse_jsonl(skipped.out)] == [3]
    assert "overlong traces skipped: 1" in skipped.err


def test_bad_arguments(trained):
    prm = PRM.from_pretrained(trained())
    assert prm.score_traces([]) == []
    for steps, options, message in [
        ("abc", {}, "list of strings"),
        ([], {}, "no steps"),
        (["a"], {"aggregate": "max"}, "min"),
    ]:
        with pytest.raises(InputError, match=message):
            prm.score(PROBLEM, steps, **options)


def test_a_plain_language_model_is_refused(base_model):
    with pytest.raises(InputError, match="not a trained PRM"):
        PRM.from_pretrained(base_model("llama"))


def test_a_missing_head_is_never_replaced_by_a_random_one(trained, base_model, tmp_path):
    folder = shutil.copytree(trained(), tmp_path / "prm")
    shutil.copy(base_model("llama") / "model.safetensors", folder)
    with pytest.raises(InputError, match=r"score.bias"):
        PRM.from_pretrained(folder)


@pytest.mark.parametrize(("text", "message"), [('{"format_version": 2}', "newer prmtrain"), ("{", "not valid JSON")])
def test_an_unreadable_spec(trained, tmp_path, text, message):
    folder = shutil.copytree(trained(), tmp_path / "prm")
    (folder / "prm.json").write_text(text)
    with pytest.raises(InputError, match=message):
        PRM.from_pretrained(folder)
