import json
import random
from collections import Counter

import pyarrow.parquet
import pytest

from prmtrain import InputError, read_traces
from tests.support.rows import PHASE_2, raw, step
from tests.support.tiny import SMOLLM2, parse_jsonl, write_jsonl

LABELS = {1: True, 0: "neutral", -1: False, None: None}


def supervised(traces):
    return Counter(
        (trace.problem, trace.steps[: index + 1], label)
        for trace in traces
        for index, label in enumerate(trace.labels)
        if label is not None
    )


def convert(cli, tmp_path, rows, *overrides):
    result = cli("convert", write_jsonl(tmp_path / "raw.jsonl", rows), *overrides)
    assert result.code == 0, result.err
    return parse_jsonl(result.out), result.err


def test_every_rated_candidate_is_supervised_once(tmp_path):
    row = raw(
        step(("A", -1), ("B", 1), ("C", 0), chosen=1),
        step(("D", -1), ("unrated", None), human="H"),
        step(("E", 1), ("F", 1), chosen=0, human="spare"),
        {"completions": None, "human_completion": None, "chosen_completion": None},
    )
    traces = read_traces(write_jsonl(tmp_path / "raw.jsonl", [row]))
    assert [(trace.steps, trace.labels) for trace in traces] == [
        (("B", "H", "E"), (True, True, True)),
        (("A",), (False,)),
        (("C",), ("neutral",)),
        (("B", "D"), (None, False)),
        (("B", "unrated"), (None, None)),
        (("B", "H", "F"), (None, None, True)),
        (("B", "H", "spare"), (None, None, True)),
    ]
    assert len({trace.id for trace in traces}) == 7


def test_a_lone_candidate_is_followed_and_a_corrected_rating_is_counted(cli, tmp_path):
    row = raw(step(("A", 1)), step(human="H"))
    row["label"]["steps"][1]["human_completion"]["corrected_rating"] = 0
    (trace,), notes = convert(cli, tmp_path, [row])
    assert (trace["steps"], trace["labels"]) == (["A", "H"], [True, True])
    assert "corrected ratings not used: 1" in notes


def test_the_phase_2_error_step_is_kept(cli, tmp_path):
    traces, notes = convert(cli, tmp_path, [PHASE_2])
    assert [(t["steps"], t["labels"]) for t in traces] == [
        (["A", "bad"], ["neutral", False]),
        (["A", "good"], [None, True]),
    ]
    assert "unrated tail steps dropped: 2" in notes


@pytest.mark.parametrize(("gold", "outcome"), [("7", False), ("8", True)])
def test_the_unrated_tail_gives_the_whole_solution_and_its_outcome(cli, tmp_path, gold, outcome):
    row = PHASE_2 | {"question": PHASE_2["question"] | {"ground_truth_answer": gold}}
    (whole, alternative), _ = convert(cli, tmp_path, [row], "data.prm800k.unrated_tail=keep")
    assert (whole["labels"], whole["answer"], whole["correct"]) == (["neutral", False, None, None], "8", outcome)
    assert "correct" not in alternative


@pytest.mark.parametrize(
    ("kind", "change", "default"),
    [
        ("quality_control", {"is_quality_control_question": True}, "drop"),
        ("screening", {"is_initial_screening_question": True}, "drop"),
        ("bad_problem", {"finish": "bad_problem"}, "drop"),
        ("give_up", {"finish": "give_up"}, "keep"),
    ],
)
@pytest.mark.parametrize("choice", [None, "keep", "drop"])
def test_each_kind_of_row_has_an_option_a_default_and_a_count(cli, tmp_path, kind, change, default, choice):
    rows = [raw(step(("usual", 1), chosen=0)), raw(step(("special", 1), chosen=0), **change)]
    traces, notes = convert(cli, tmp_path, rows, *[f"data.prm800k.{kind}={choice}"] * bool(choice))
    kept = (choice or default) == "keep"
    assert len(traces) == 1 + kept
    assert f"{kind.replace('_', ' ')} rows {'kept' if kept else 'dropped'}: 1" in notes
    assert ("labels in dropped rows: 1" in notes) != kept


def test_a_dropped_flagged_step_loses_its_label_but_stays_in_the_history(cli, tmp_path):
    rows = [raw(step(("flagged", 1), chosen=0), step(("next", -1), chosen=0))]
    (kept,), notes = convert(cli, tmp_path, rows)
    assert kept["labels"] == [True, False]
    assert "flagged steps kept: 1" in notes
    (dropped,), notes = convert(cli, tmp_path, rows, "data.prm800k.flagged=drop")
    assert (dropped["steps"], dropped["labels"]) == (["flagged", "next"], [None, False])
    assert "flagged steps unlabelled: 1" in notes


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (raw(step(("A", 2), chosen=0)), r"rating of label.steps\[0\].completions\[0\] is 2"),
        (raw(step(("A", True), chosen=0)), "must be an integer"),
        (raw(step(("A", 1), chosen=3)), "chosen_completion is 3"),
        (raw(step(("A", 1), chosen=-1)), "chosen_completion is -1"),
        (raw(step(("A", 1), ("B", 1)), step(("C", 1), chosen=0)), "no chosen completion"),
        (raw("text"), r"label.steps\[0\] must be an object"),
    ],
)
def test_bad_raw_rows(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"raw.jsonl, line 1: .*{cause}"):
        read_traces(write_jsonl(tmp_path / "raw.jsonl", [row]))


def candidate(history, text, rating, preferred=False, human=False):
    return {
        "instruction": "P",
        "responses": history,
        "next_response": text,
        "rating": rating,
        "is_preferred_response": preferred,
        "is_human_response": human,
    }


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_candidate_rows_count_once_in_any_order(tmp_path, seed):
    rows = [
        candidate([], "A", 1, preferred=True),
        candidate([], "B", 0),
        candidate(["A"], "C", -1),
        candidate(["A"], "unrated", None),
        candidate(["A"], "H", None, preferred=True, human=True),
        candidate(["A", "H"], "D", 1.0, preferred=True),
    ]
    if seed is not None:
        random.Random(seed).shuffle(rows)
    traces = read_traces(write_jsonl(tmp_path / "flat.jsonl", rows))
    expected = {"A": True, "B": "neutral", "AC": False, "AH": True, "AHD": True}
    assert supervised(traces) == Counter(("P", tuple(path), label) for path, label in expected.items())
    assert seed is not None or len(traces) == 4


@pytest.mark.parametrize("name", ["phase1_test_raw_head", "phase1_raw_examples", "phase2_test_raw_head"])
def test_real_raw_rows(real_data, name):
    path, expected = real_data / "prm800k" / f"{name}.jsonl", Counter()
    for row in parse_jsonl(path.read_text()):
        history = ()
        for level in row["label"]["steps"]:
            rated = [(item["text"], LABELS[item["rating"]]) for item in level["completions"] or []]
            if level["human_completion"]:
                rated.append((level["human_completion"]["text"], True))
            problem = row["question"]["problem"]
            expected.update((problem, (*history, text), label) for text, label in rated if label is not None)
            history += (rated[-1 if level["chosen_completion"] is None else level["chosen_completion"]][0],)
    assert supervised(read_traces(path)) == expected


def test_real_candidate_rows(real_data):
    path = real_data / "prm800k/phase1_test.stepwise-critic.parquet"
    rows = pyarrow.parquet.read_table(path).to_pylist()
    expected = Counter(
        (
            row["instruction"],
            (*row["responses"], row["next_response"]),
            row["is_human_response"] or LABELS[row["rating"]],
        )
        for row in rows
        if row["is_human_response"] or row["rating"] is not None
    )
    assert supervised(read_traces(path)) == expected
    assert expected.total() == 5449 - (367 - 257)


def test_phase_1_shares_tenfold(cli, real_data, smollm2_tokenizer):
    path = real_data / "prm800k/phase1_test.stepwise-critic.parquet"
    report = json.loads(cli("inspect", path, "--model", SMOLLM2, "--json", "packing.max_tokens=16384").out)
    assert report["labelled_steps"] == 5339
    assert report["row_tokens"] >= 10 * report["packed_tokens"]
