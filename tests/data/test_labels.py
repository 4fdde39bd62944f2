"""Every way to write a label, and the one decision for a source on what 0 means."""

import io
import json

import pytest

from prmtrain import InputError, read_traces
from prmtrain.config.recipe import Source
from prmtrain.data.ledger import Ledger
from prmtrain.data.read import read_source
from prmtrain.data.sources import list_source
from prmtrain.training.sft_data import read_solutions
from tests.support.format_samples import SAMPLES
from tests.support.tiny import parse_jsonl, write_jsonl

N = "neutral"


def rows(*lists, key="labels"):
    return [
        {"problem": "Q", "steps": [f"{at}.{n}" for n in range(len(each))], key: each} for at, each in enumerate(lists)
    ]


def exactly(lists):
    """In Python, false equals 0.0."""
    return json.dumps(list(lists))


@pytest.fixture
def labels(tmp_path):
    def read(*lists, key="labels", **options):
        path = write_jsonl(tmp_path / "rows.jsonl", rows(*lists, key=key))
        return exactly(trace.labels for trace in read_traces(path, **options))

    return read


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([["True", "FALSE", " true"]], [[True, False, True]]),
        ([["+", "-", "\N{MINUS SIGN}"]], [[True, False, False]]),
        ([["correct", "Incorrect", "wrong", "Neutral"]], [[True, False, False, N]]),
        ([[1, 0], [0, -100, None]], [[True, False], [False, None, None]]),
        ([[True, -100, False]], [[True, None, False]]),
        ([[0, 0]], [[False, False]]),
        ([[1, -1]], [[True, False]]),
        ([[1, 0], [1, 1], [1, -1]], [[True, N], [True, True], [True, False]]),
        ([[0, -1, -1], [1, -1]], [[N, False, False], [True, False]]),
        ([[1, -1], [0, 0]], [[True, False], [N, N]]),
        ([[1.0, 0.0], [-1.0, -100.0]], [[True, N], [False, None]]),
        ([["1", "0"], ["+1", "-1", "-100"]], [[True, N], [True, False, None]]),
        ([[0.0, 1.0], [0.25, 0, 1, -100]], [[0.0, 1.0], [0.25, False, True, None]]),
        ([["0.5", ".25", "1e-3", "1.0"]], [[0.5, 0.25, 0.001, 1.0]]),
        ([[False, True], [1, 0, -1]], [[False, True], [True, N, False]]),
    ],
)
def test_labels(labels, given, expected):
    assert labels(*given) == exactly(expected)


@pytest.mark.parametrize(
    "label", [float("nan"), float("inf"), "nan", 2, -2, 1.5, -0.5, 100, 10**400, "2", "0_1", "", "yes", "None", [1], {}]
)
def test_a_label_out_of_range_names_its_row_and_step(labels, label):
    with pytest.raises(InputError, match=r"rows.jsonl, line 2: the label of step 1 is"):
        labels([1, 0], [1, label])


@pytest.mark.parametrize("beside", [True, False, "+", 0.5])
def test_minus_one_beside_another_kind_of_label_may_be_a_mask(labels, beside):
    with pytest.raises(InputError, match=r"line 1: the label of step 1 is -1.*wrong or unlabelled"):
        labels([beside, -1])


@pytest.mark.parametrize(
    ("given", "key", "cause", "if_wrong", "if_neutral"),
    [
        ([[0, -1]], "labels", "0 and -1 alone", [[False, False]], [[N, False]]),
        ([["+", "0", "-"]], "labels", "0 among . and -", [[True, False, False]], [[True, N, False]]),
        ([[1, 0]], "ratings", "neutral in PRM800K", [[True, False]], [[True, N]]),
        ([[0, -1, -1], [1]], "labels", "as a mask would", [[False] * 3, [True]], [[N, False, False], [True]]),
        ([[0.5, 0], [-1]], "labels", "line 2 has the label -1", [[0.5, False], [False]], [[0.5, N], [False]]),
    ],
)
def test_an_unclear_scale_cannot_be_skipped_but_can_be_stated(labels, given, key, cause, if_wrong, if_neutral):
    with pytest.raises(InputError, match=f"{cause}.*--zero-means"):
        labels(*given, key=key, on_invalid="skip")
    assert labels(*given, key=key, zero_means="wrong") == exactly(if_wrong)
    assert labels(*given, key=key, zero_means="neutral") == exactly(if_neutral)


@pytest.mark.parametrize(
    ("given", "flags", "notes"),
    [
        ([[1, 0, 0]], [], ["0 is read as wrong, since no label is -1", "zero labels read as wrong: 2"]),
        ([[1, 0], [-1, -100]], [], ["since -1 occurs", "line 2", "read as neutral: 1", "read as unlabelled: 1"]),
        ([[1, 0, -1]], ["--zero-means", "wrong"], ["both 0 and -1 are read as wrong", "stated as wrong: 1"]),
        ([[1]], ["--zero-means", "wrong"], ["no label there is a 0"]),
        ([[1, 0], [2, 0]], ["--on-invalid", "skip"], ["line 2 suggests another scale"]),
        ([[1.0, 0.0], [-1.0, float("nan")]], ["--on-invalid", "skip"], ["line 2 suggests another scale"]),
    ],
)
def test_the_decision_is_reported(cli, tmp_path, given, flags, notes):
    run = cli("convert", write_jsonl(tmp_path / "rows.jsonl", rows(*given)), *flags, "--output", tmp_path / "out")
    assert (run.code, [note for note in notes if note not in run.err]) == (0, [])


def test_all_the_files_of_a_source_share_the_decision(cli, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", rows([1, 0]))
    write_jsonl(tmp_path / "b.jsonl", rows([1, -1], key="step_labels"))
    run = cli("convert", tmp_path / "*.jsonl")
    assert [row["labels"] for row in parse_jsonl(run.out)] == [[True, N], [True, False]]
    assert "a.jsonl too, with 0 but no -1" in run.err
    solutions = read_solutions(list_source(Source(path=str(tmp_path / "*.jsonl"))), Ledger())
    assert [trace.labels for trace in solutions] == [(True, N)]


def test_standard_input_is_decided_as_a_whole(cli, monkeypatch, tmp_path):
    text = write_jsonl(tmp_path / "rows.jsonl", rows(*[[1, 0]] * 2000, [-1])).read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert [row["labels"] for row in parse_jsonl(cli("convert", "-").out)] == [[True, N]] * 2000 + [[False]]


def test_labels_in_csv_cells(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "Question,Steps,Labels\nQ,\"['a', 'b']\",\"['1', '0']\"\nQ,\"['c', 'd']\",\"[-1, None]\"\n"
    )
    assert exactly(trace.labels for trace in read_traces(path)) == exactly([[True, N], [False, None]])


def test_sources_that_decide_differently_are_pointed_out(tmp_path, caplog, evaluate):
    signed, binary = ([row | {"step_scores": [0.5] * 3} for row in rows(each)] for each in ([1, 0, -1], [1, 0, 1]))
    train, held = (str(write_jsonl(tmp_path / name, each)) for name, each in (("a.jsonl", signed), ("b.jsonl", binary)))
    warning = "0 was read as neutral in one source"
    for stated in ("neutral", None):
        ledger = Ledger()
        list(read_source(list_source(Source(path=train)), ledger))
        list(read_source(list_source(Source(path=held, zero_means=stated)), ledger.part()))
        assert (warning in caplog.text) == (stated is None)
    assert warning in evaluate(signed, binary).err


@pytest.mark.parametrize(("stated", "zero"), [(None, N), ("neutral", N), ("wrong", False)])
def test_prm800k_needs_no_minus_one_to_be_neutral(tmp_path, stated, zero):
    raw = json.loads(json.dumps(SAMPLES["prm800k"][0]).replace('"rating": -1', '"rating": 0'))
    flat = {"problem": "Q", "steps": ["a"], "ratings": [0], "first_error": None}
    for row in (raw, flat, SAMPLES["prm800k_candidates"][0] | {"rating": 0}):
        (trace,) = read_traces(write_jsonl(tmp_path / "rows.jsonl", [row]), zero_means=stated)
        assert trace.labels[-1] == zero
