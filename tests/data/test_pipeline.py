"""Which labels reach the loss, and the counts of those that do not."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from prmtrain import InputError
from prmtrain.config.load import load_recipe
from prmtrain.data import pipeline
from prmtrain.data.holdout import problems_of
from prmtrain.data.ledger import Ledger
from prmtrain.data.sources import list_source
from prmtrain.encoding.encoder import Encoder
from prmtrain.training.defaults import model_source, resolve
from tests.support.rows import PHASE_2
from tests.support.tiny import write_jsonl


def trace(*labels, problem="P", **fields):
    """With the demonstration tokenizer, the problem "P" takes three tokens and each step two."""
    return {"problem": problem, "steps": list("abcdefgh"[: len(labels)]), "labels": list(labels), **fields}


@pytest.fixture
def prepare(tmp_path):
    def run(rows, *overrides):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        recipe = load_recipe(None, ["model.name_or_path=demo:tiny", f"data.train={path}", *overrides])
        source = model_source(recipe.model)
        (recipe, head), ledger = resolve(recipe, source), Ledger()
        sources, held = pipeline.choose([*map(list_source, recipe.data.train)], recipe.data, ledger)
        encoder = Encoder(source.tokenizer, head.spec)
        encoded = pipeline.encode(sources, encoder, recipe.data, recipe.prm.class_weights, ledger)
        targets = [dict(zip(row.steps.tolist(), row.target_mass.tolist(), strict=True)) for row in encoded.rows]
        held_out = SimpleNamespace(traces=[trace for each in held for trace in each.traces])
        return targets, SimpleNamespace(traces=encoded.traces, counts=ledger.counts), held_out

    return run


@pytest.mark.parametrize(
    ("policy", "expected", "count"),
    [
        (None, {0: [0, 1], 1: [1, 0]}, "neutral_labels_made_correct"),
        ("negative", {0: [1, 0], 1: [1, 0]}, "neutral_labels_made_wrong"),
        ("ignore", {1: [1, 0]}, "neutral_labels_ignored"),
        ("class", {0: [0, 0, 1], 1: [1, 0, 0]}, None),
    ],
)
def test_neutral(prepare, policy, expected, count):
    targets, corpus, _ = prepare([trace("neutral", False, None)], *[f"data.neutral={policy}"] * bool(policy))
    assert targets == [expected]
    assert +corpus.counts == Counter(["rows_read", *[count] * bool(count)])


def test_last_step_only_never_falls_back_to_an_earlier_step(prepare):
    targets, corpus, _ = prepare([trace(True, True, False), trace(False, None)], "data.last_step_only=true")
    assert targets == [{2: [1, 0]}]
    masked = [corpus.counts[f"{name}_labels_masked_before_last_step"] for name in ("correct", "wrong")]
    assert (masked, corpus.counts["traces_without_labels"]) == ([2, 1], 1)


@pytest.mark.parametrize(("limit", "steps"), [(11, 4), (10, 3), (9, 3), (8, 2)])
def test_a_cut_is_at_a_step_boundary(prepare, limit, steps):
    targets, _, _ = prepare([trace(True, True, True, True)], f"data.max_length={limit}")
    assert list(targets[0]) == list(range(steps))


@pytest.mark.parametrize(
    ("overrides", "kept", "counts"),
    [
        ([], [[0]], {"overlong_traces_cut": 1, "wrong": 1, "correct": 1, "neutral": 1}),
        (["data.on_overlong=drop"], [], {"overlong_traces_dropped": 1, "wrong": 1, "correct": 2, "neutral": 1}),
        (["data.last_step_only=true"], [], {"overlong_traces_dropped": 1, "wrong": 1}),
    ],
)
def test_labels_lost_to_length_are_counted_by_class(prepare, overrides, kept, counts):
    rows = [trace(True, 0.8, "neutral", False)]
    targets, corpus, _ = prepare(rows, "data.max_length=5", "data.neutral=class", *overrides)
    assert [list(steps) for steps in targets] == kept
    about_length = {
        name.removesuffix("_labels_lost_to_length"): count
        for name, count in corpus.counts.items()
        if name.startswith("overlong") or name.endswith("length")
    }
    assert about_length == counts


def test_an_unlabelled_tail_does_not_make_a_trace_too_long(prepare):
    targets, _, _ = prepare([trace(False, None, None)], "data.max_length=5", "data.on_overlong=drop")
    assert targets == [{0: [1, 0]}]


def test_source_and_class_weights_multiply(prepare, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Q", "completions": ["a"], "labels": [0.75]}])
    sources = f"data.train=[{tmp_path / 'rows.jsonl'}, {{path: {other}, weight: 4}}]"
    targets, _, _ = prepare([trace(True, False)], sources, "prm.class_weights.wrong=2")
    assert targets == [{0: [0, 1], 1: [2, 0]}, {0: [2, 3]}]


def test_conflicting_labels_are_counted_and_both_kept(prepare):
    targets, corpus, _ = prepare([trace(True, True), trace(True, False), trace(False, problem="Q")])
    assert corpus.counts["steps_with_conflicting_labels"] == 1
    assert np.add(targets[0][1], targets[1][1]).tolist() == [1, 1]


BALANCE = ("data.balance_last_step=true", "data.last_step_only=true")
UNBALANCED = [trace(True, n % 3 > 0, None, True, n % 4 > 0, problem=f"P{n}") for n in range(12)]


def test_last_step_balanced(prepare):
    targets, corpus, _ = prepare(UNBALANCED, *BALANCE)
    last = Counter((len(t.steps) == 5, t.labels[-1]) for t in corpus.traces)
    assert last == {(False, False): 4, (False, True): 4, (True, False): 3, (True, True): 3}
    assert all(len(steps) == 1 for steps in targets)
    assert len({(t.problem, t.steps) for t in corpus.traces}) == 14
    assert corpus.counts["correct_prefixes_dropped_for_balance"] == 48 - 14
    assert prepare(UNBALANCED, *BALANCE)[1].traces[:] == corpus.traces[:]
    assert prepare(UNBALANCED, *BALANCE, "data.seed=1")[1].traces[:] != corpus.traces[:]


def test_balanced_prefixes_keep_their_true_labels_unless_masked(prepare):
    _, corpus, _ = prepare(UNBALANCED, "data.balance_last_step=true")
    source = {row["problem"]: row["labels"] for row in UNBALANCED}
    assert all(list(t.labels) == source[t.problem][: len(t.steps)] for t in corpus.traces)


def test_evaluation_data_is_neither_balanced_nor_masked(prepare):
    _, _, held_out = prepare(UNBALANCED, *BALANCE, "data.eval_fraction=0.25")
    assert [sum(label is not None for label in t.labels) for t in held_out.traces] == [4, 4, 4]


def test_outcome_only_uses_the_outcome_and_skips_unfinished_solutions(prepare):
    rows = [trace(False, None, correct=True), trace(None, None, None, correct=False), trace(True)]
    targets, corpus, _ = prepare(rows, "data.outcome_only=true")
    assert targets == [{1: [0, 1]}, {2: [1, 0]}]
    assert corpus.counts["traces_without_outcome"] == 1


def test_outcomes_are_inferred_where_a_source_has_none(prepare):
    rows = [trace(False, True), trace(True, True), trace(0.5, 0.25), trace(True, None)]
    targets, corpus, _ = prepare(rows, "data.outcome_only=true")
    assert targets == [{1: [1, 0]}, {1: [0, 1]}, {1: [0.75, 0.25]}]
    assert corpus.counts["outcomes_inferred_from_step_labels"] == 3


def test_inferred_outcomes_read_zero_as_wrong_and_follow_the_neutral_policy(prepare):
    rows = [trace(1.0, 0.0, 1.0), trace(0.0, None), trace("neutral", True)]
    assert prepare(rows, "data.outcome_only=true")[0] == [{2: [1, 0]}, {1: [1, 0]}, {1: [0, 1]}]
    assert prepare(rows, "data.outcome_only=true", "data.neutral=negative")[0][2] == {1: [1, 0]}
    with pytest.raises(InputError, match="never neutral"):
        prepare(rows, "data.outcome_only=true", "data.neutral=class")


def test_outcome_only_judges_the_whole_generated_prm800k_solution(prepare):
    assert prepare([PHASE_2], "data.outcome_only=true")[0] == [{3: [1, 0]}]


def test_balancing_keeps_earlier_steps_when_errors_are_always_last(prepare, caplog):
    _, corpus, _ = prepare([trace(True, True, False, problem=f"P{n}") for n in range(5)], *BALANCE)
    assert Counter(t.labels[-1] for t in corpus.traces) == {True: 5, False: 5}
    assert "balanced together" in caplog.text


def test_a_source_without_labels_is_named(prepare, tmp_path, caplog):
    other = write_jsonl(tmp_path / "other.jsonl", [trace(None)])
    prepare([trace(True)], f"data.train=[{tmp_path / 'rows.jsonl'}, {other}]")
    assert "other.jsonl has no labelled step" in caplog.text


def test_nothing_is_held_out_unless_asked(prepare):
    assert len(prepare(UNBALANCED)[2].traces) == 0


def test_the_split_is_by_problem_and_ignores_row_order(prepare):
    rows = [trace(True, problem=f"P{n}{space}") for n in range(10) for space in ("", " ", "\n")]
    _, corpus, held_out = prepare(rows, "data.eval_fraction=0.2")
    assert (len(corpus.traces), len(held_out.traces)) == (24, 6)
    assert problems_of(corpus.traces).isdisjoint(problems_of(held_out.traces))
    again = prepare(rows[::-1], "data.eval_fraction=0.2")[2]
    assert {t.problem for t in again.traces} == {t.problem for t in held_out.traces}


def test_one_problem_cannot_be_split(prepare):
    with pytest.raises(InputError, match="at least two problems"):
        prepare([trace(True), trace(False)], "data.eval_fraction=0.5")
