"""Writing TRL's and FoVer's rows: what survives the way there and back, and what is said of the rest."""

import pyarrow.json
import pytest

from prmtrain import read_traces
from tests.support.tiny import parse_jsonl, write_jsonl

HARD = [
    {"problem": "Is {x} 2?\n\nSay.", "steps": [" a\n", "Step 2: b", "c"], "labels": [True, False, True]},
    {"problem": "Q\u2028", "steps": ["ки"], "labels": [False]},
]
RICH = [
    {"id": 7, "problem": "Q", "steps": list("abcd"), "labels": ["neutral", 0.25, 0.75, None], "gold_answer": "1"},
    {"problem": "Q", "steps": list("ae"), "labels": [None, False]},
    {"problem": "Q", "steps": ["f"]},
]


@pytest.fixture
def convert(cli, tmp_path):
    def run(rows, *arguments):
        source = write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        result = cli("convert", source, *arguments, "--output", tmp_path / "out.jsonl")
        result.path = tmp_path / "out.jsonl"
        result.rows = parse_jsonl(result.path.read_text()) if result.code == 0 else None
        return result

    return run


def essence(path):
    return [{"problem": t.problem, "steps": list(t.steps), "labels": list(t.labels)} for t in read_traces(path)]


@pytest.mark.parametrize("to", ["trl", "fover"])
def test_hard_labels_round_trip(convert, to):
    assert essence(convert(HARD, "--to", to).path) == HARD


def test_fovers_conversation_alone_round_trips(convert, tmp_path):
    rows = [{"messages": row["messages"]} for row in convert(HARD, "--to", "fover").rows]
    assert essence(write_jsonl(tmp_path / "chat.jsonl", rows)) == HARD


def test_trl_gets_booleans_where_every_earlier_step_is_labelled(convert):
    run = convert(RICH[:1], "--to", "trl", "data.neutral=negative")
    assert run.path.read_text() == '{"prompt": "Q", "completions": ["a", "b", "c"], "labels": [false, false, true]}\n'


def test_what_trl_cannot_hold(convert):
    run = convert(RICH, "--to", "trl")
    assert pyarrow.json.read_json(run.path)["labels"].to_pylist() == [[1, 0, 1], [-100, 0]]
    assert [row["labels"] for row in essence(run.path)] == [[True, False, True], [None, False]]
    assert "Wrote 2 traces with 4 labelled steps" in run.err
    assert set(run.err.partition("cannot hold all of that: ")[2].rstrip(".\n").split(", ")) == {
        "neutral labels made correct: 1",
        "soft labels rounded: 2",
        "unlabelled last steps cut: 1",
        "unlabelled earlier steps written as minus 100: 1",
        "traces without labels dropped: 1",
        "'id' fields dropped: 2",
        "'gold answer' fields dropped: 1",
    }


def test_what_fover_cannot_hold(convert):
    run = convert(RICH, "--to", "fover", "data.neutral=ignore")
    assert [row["error_labels"] for row in run.rows] == [[None, False, True, None], [None, False], [None]]
    replies = [[turn["content"] for turn in row["messages"][1::2]] for row in run.rows]
    assert replies == [["correct", "incorrect", "correct"], ["correct", "incorrect"], []]
    assert [turn["content"] for turn in run.rows[0]["messages_for_prediction"][1::2]] == ["correct"] * 4
    for note in ("neutral labels ignored: 1", "left out of messages: 2", "called correct in messages: 2"):
        assert note in run.err


@pytest.mark.parametrize(
    ("rows", "overrides", "cause"), [(RICH, ["data.neutral=class"], "no neutral"), (RICH[2:], [], "no labelled step")]
)
def test_what_cannot_be_written_leaves_no_file(convert, rows, overrides, cause):
    run = convert(rows, "--to", "trl", *overrides)
    assert (run.code, cause in run.err, run.path.exists()) == (2, True, False)


def test_real_prm800k_keeps_each_rating_once_in_trl(convert, real_data):
    path = real_data / "prm800k/phase1_test_raw_head.jsonl"

    def rated(rows):
        return [(r["steps"][: at + 1], bool(x)) for r in rows for at, x in enumerate(r["labels"]) if x is not None]

    assert rated(essence(convert(path, "--to", "trl").path)) == rated(essence(path))
