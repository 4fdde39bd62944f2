import re

import pytest
from sklearn.metrics import roc_auc_score

from prmtrain import read_traces
from tests.support import tiny
from tests.support.pages import commands
from tests.support.runs import metrics

pytestmark = pytest.mark.slow

EGGS = {
    "question": "Ann has 3 boxes of 12 eggs and breaks 5. How many are left?",
    "answer": "She has 3*12=<<3*12=36>>36 eggs.\nSome break.\nSo 36-5 = <<36-5=31>>31 are left.\n#### 31",
}


@pytest.fixture
def label(cli, tmp_path):
    def run(rows, *flags):
        source = tiny.write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        result = cli("label", "numbers", source, "--output", tmp_path / "out.jsonl", "--workers", 1, *flags)
        result.traces = read_traces(tmp_path / "out.jsonl") if result.code == 0 else None
        return result

    return run


def test_each_calculating_step_gets_siblings_that_differ_in_its_result(label):
    result = label([EGGS], "--siblings", 3)
    given, *siblings = result.traces
    assert given.steps == ("She has 3*12=36 eggs.", "Some break.", "So 36-5 = 31 are left.")
    assert (given.labels, given.gold_answer) == ((True, None, True), "31")
    assert [trace.labels for trace in siblings] == [(False,)] * 3 + [(None, None, False)] * 3
    assert len({trace.steps for trace in siblings}) == 6
    for trace in siblings:
        record, at = trace.extra["labelling"], len(trace.steps) - 1
        assert trace.steps == (
            *given.steps[:at],
            re.sub(rf"(?<=[= ]){record['from']} ", f"{record['to']} ", given.steps[at]),
        )
        assert record["to"] != record["from"] and re.fullmatch(r"[1-9]\d", record["to"])
    assert "steps without a calculation: 1" in result.err


@pytest.mark.parametrize(
    ("step", "number"),
    [
        ("It costs $1,200 x 2 = $2,400.", "2,400"),
        ("Each gets 10/3=<<10/3=3.33>>3.33 cups.", "3.33"),
        ("Half: (4 + 6) / 2 = 5", "5"),
        ("Then 2+2=<<2+2=4>>4 and 4*3=<<4*3=12>>12.", "12"),
        ("Left: 1-0.75 = <<1-0.75=0.25>>0.25", "0.25"),
        ("Then 2+2=<<2+2=5>>5.", None),
        ("Then 1/0 = 1.", None),
        ("She has <<7=7>>7.", None),
    ],
)
def test_only_a_calculation_that_checks_out_is_labelled(label, step, number):
    given, *siblings = label([{"problem": "P", "solution": [step]}]).traces
    assert given.labels == (True if number else None,)
    assert [trace.extra["labelling"]["from"] for trace in siblings] == [number] * 2 * bool(number)
    assert all(len(trace.steps[0]) == len(given.steps[0]) for trace in siblings)


def test_a_row_without_a_solution_is_named(label):
    result = label([EGGS, {"question": "Why?"}])
    assert result.code == 2 and "in.jsonl" in result.err and "no worked solution" in result.err


def test_on_gsm8k_length_and_position_predict_nothing(label, real_data):
    traces = label(real_data / "problems/gsm8k_test.jsonl").traces
    steps = [(y, len(t.steps[at]), at) for t in traces for at, y in enumerate(t.labels) if y is not None]
    labels, lengths, places = zip(*steps, strict=True)
    assert len(labels) > 12_000
    assert [roc_auc_score(labels, cue) for cue in (lengths, places)] == pytest.approx([0.5, 0.5])
    kinds = [t.extra["labelling"].get("kind") for t in traces]
    assert kinds.count("slip") == pytest.approx(kinds.count("swap"), rel=0.1)


def test_the_laptop_recipe_runs_as_its_page_says(cli, base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "gsm8k.jsonl", [EGGS | {"question": f"Day {day}."} for day in range(20)])
    making, training = commands("recipes/laptop/README.md")
    assert cli(*making).code == 0
    result = cli(*training, f"model.name_or_path={base_model('llama')}")
    assert "A held-out solution" in result.out, result.err
    assert metrics(tmp_path / "runs/laptop")["labels"] == {"wrong": 76, "correct": 38, "neutral": 0}
