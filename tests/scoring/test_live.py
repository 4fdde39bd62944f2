"""`PRM` around a model in memory, a reward that travels by pickle, and `evaluate` from Python."""

import json
import pickle
import subprocess
import sys

import pandas as pd
import pytest
import torch
import transformers as hf

import prmtrain
from prmtrain import PRM, InputError, read_traces
from tests.support import runs, tiny


@pytest.mark.parametrize(
    ("head", "auto"),
    [(head, hf.AutoModelForTokenClassification) for head in ("classifier", "scalar")]
    + [("label_token", hf.AutoModelForCausalLM)],
)
def test_a_live_model_scores_as_its_folder_does_and_stays_in_training_mode(trained, head, auto):
    folder = trained(f"prm.head={head}")
    model, expected = auto.from_pretrained(folder, attention_dropout=0.5).train(), runs.scores(folder)
    assert PRM(model).score(*runs.SOLUTION).step_scores == expected
    model.name_or_path = ""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    assert PRM(model, tokenizer, template="plain").score(*runs.SOLUTION).step_scores == expected
    assert all(module.training for module in model.modules())
    with pytest.raises(InputError, match="Give `template`"):
        PRM(model, tokenizer)


def test_the_scores_follow_the_weights(trained):
    prm = PRM(model := hf.AutoModelForTokenClassification.from_pretrained(trained()))
    with torch.no_grad():
        model.score.weight.zero_(), model.score.bias.zero_()
    assert prm.score(*runs.SOLUTION).step_scores == [0.5, 0.5]


def test_a_format_must_fit_the_live_model(base_model):
    with pytest.raises(InputError, match="has no classifier head"):
        PRM(hf.AutoModelForCausalLM.from_pretrained(base_model("llama")), format="trl")


@pytest.mark.parametrize("overrides", [(), ("lora.r=2",), ("prm.head=label_token",)])
def test_a_reward_can_be_pickled(trained, overrides):
    reward = PRM.from_pretrained(trained(*overrides), dtype="bfloat16").reward_function(aggregate="mean")
    given = (["What is 1 + 3?"] * 2, ["1 + 3 = 4\n\nAdd.", ""])
    assert pickle.loads(pickle.dumps(reward))(*given) == reward(*given)


@pytest.mark.slow
def test_a_pickled_reward_works_in_a_new_process(trained):
    reward = PRM.from_pretrained(trained()).reward_function(splitter="line")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(['P'], ['a\\nb']))"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(reward), capture_output=True, check=True)
    assert json.loads(done.stdout) == pytest.approx(reward(["P"], ["a\nb"]))


def test_evaluate_gives_the_commands_figures_from_any_data_and_model(
    trained, rows_file, evaluate, tmp_path, monkeypatch
):
    command, rows = evaluate(rows_file, "--model", trained()), tiny.branching_rows()
    assert command.code == 0, command.err
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    assert prmtrain.evaluate(rows_file, model=trained(), resamples=50) == command.json
    live = hf.AutoModelForTokenClassification.from_pretrained(trained())
    for data, model in [(rows, PRM.from_pretrained(trained())), (pd.DataFrame(rows), live), (read_traces(rows), live)]:
        performance = prmtrain.evaluate(data, model=model, resamples=50)
        assert performance["performance"] == command.json["performance"]
        assert "AUROC" in performance.table
    scored = PRM(live).score_traces(read_traces(rows))
    assert prmtrain.evaluate(scored, resamples=50)["performance"] == command.json["performance"]
    assert not any(empty.iterdir())


def test_evaluate_names_inputs_and_models_and_keeps_rejects(trained, tmp_path):
    rows, bad = tiny.branching_rows(), {"problem": "P", "steps": []}
    performance = prmtrain.evaluate(
        {"first": rows[:6], "second": [*rows[6:], bad]},
        model={"two": trained(), "one": trained("prm.head=scalar")},
        recipe={"data.on_invalid": "skip"},
        tune_on="first",
        output_dir=tmp_path,
        resamples=10,
    )
    assert performance == json.loads((tmp_path / "performance.json").read_text())
    assert [*performance["performance"]["by_model"]["one"]["by_input"]] == ["first", "second"]
    assert json.loads((tmp_path / "rejects.jsonl").read_text())["row"] == bad
    assert (tmp_path / "scores/two/second.jsonl").is_file()
