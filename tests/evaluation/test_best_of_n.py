"""Best-of-N equals an enumeration of the subsets."""

import json
import math
import random
from collections import defaultdict
from itertools import combinations
from statistics import fmean

import pytest

from prmtrain import read_traces
from prmtrain.evaluation import best_of_n
from prmtrain.verify.answers import spelling_of
from tests.support.sampled_rows import generated, shuffled

pytestmark = pytest.mark.slow

AGGREGATES = {"min": min, "product": math.prod, "mean": fmean, "last": lambda scores: scores[-1]}


def best_by(score):
    def choose(subset):
        top = max(map(score, subset))
        return fmean(sample["correct"] for sample in subset if score(sample) == top)

    return choose


def vote_by(weight):
    def choose(subset):
        totals, right = defaultdict(float), {}
        for sample in (sample for sample in subset if sample["answer"] is not None):
            totals[sample["answer"]] += weight(sample)
            right[sample["answer"]] = sample["correct"]
        return fmean([right[a] for a in totals if math.isclose(totals[a], max(totals.values()))] or [0])

    return choose


def enumerated(problems, size, n, choose):
    def expected(samples):
        subsets = ([s for s in subset if s] for subset in combinations([*samples, *[None] * (size - len(samples))], n))
        return fmean(choose(subset) if subset else 0 for subset in subsets)

    return fmean(map(expected, problems))


METHODS = {name: best_by(lambda sample, f=f: f(sample["step_scores"])) for name, f in AGGREGATES.items()} | {
    "oracle": best_by(lambda sample: sample["correct"]),
    "majority": vote_by(lambda _: 1),
    "weighted": vote_by(lambda sample: min(sample["step_scores"])),
}


@pytest.mark.parametrize("seed", range(3))
def test_every_method_at_every_n(evaluate, seed):
    problems = generated(seed=seed)
    run = evaluate(shuffled(problems))
    assert run.json["performance"].keys() == {"best_of_n"}
    for name, choose in METHODS.items():
        expected = {str(n): enumerated(problems, 6, n, choose) for n in range(1, 7)}
        assert run.at(f"best_of_n.{name}") == pytest.approx(expected, abs=1e-12), name
    assert list(run.json["intervals"]["performance"]["best_of_n"]["min"]) == ["1", "2", "4", "6"]
    assert "missing samples: 5" in run.err


def test_estimated_votes_are_close_to_the_exact_ones(evaluate, monkeypatch):
    rows = shuffled(generated([12] * 19 + [7]))
    exact = evaluate(rows)
    monkeypatch.setattr(best_of_n, "EXACT_UP_TO", 4)
    estimated = evaluate(rows)
    assert "random orders for votes: 2,000" in estimated.err
    for path in ("best_of_n.majority", "best_of_n.weighted"):
        assert estimated.at(path) == pytest.approx(exact.at(path), abs=0.008)
        assert [estimated.at(f"{path}.{n}") for n in (1, 12)] == pytest.approx(
            [exact.at(f"{path}.{n}") for n in (1, 12)]
        )


@pytest.mark.parametrize("with_steps", [True, False])
def test_prm800ks_missing_and_answerless_samples_are_blanks(evaluate, with_steps):
    problems, rng, rows = generated(), random.Random(1), []
    for sample in (sample for samples in problems for sample in samples):
        sample |= {"prm_score": min(sample["step_scores"]), "orm_score": rng.random()}
        row = {key: sample[key] for key in ("problem", "prm_score", "orm_score")}
        row |= {"is_correct": sample["correct"], rng.choice(["answer", "given_answer"]): sample["answer"]}
        ratings = [{"1": score / 2, "0": score / 2, "-1": 1 - score} for score in sample["step_scores"]]
        rows.append(row | ({"steps": sample["steps"], "rating_probs": ratings} if with_steps else {}))
    run = evaluate(rows, "--samples", 7)
    answered = [[sample for sample in samples if sample["answer"]] for samples in problems]
    ready = {name: best_by(lambda sample, name=name: sample[name]) for name in ("prm_score", "orm_score")}
    methods = ready | (METHODS if with_steps else {name: METHODS[name] for name in ("oracle", "majority", "weighted")})
    assert run.at("best_of_n").keys() == methods.keys()
    for name, choose in methods.items():
        assert run.at(f"best_of_n.{name}") == pytest.approx(
            {str(n): enumerated(answered, 7, n, choose) for n in range(1, 8)}
        )
    assert "--samples is 3, but" in evaluate(rows, "--samples", 3).err


def test_without_answers_there_is_no_vote(evaluate):
    run = evaluate([{key: value for key, value in row.items() if key != "answer"} for row in shuffled(generated())])
    assert set(run.at("best_of_n.majority").values()) == {None}
    assert run.json["undefined"]["performance.best_of_n.majority.6"] == "no sample has an answer"


@pytest.mark.parametrize("steps", [{}, {"steps": []}, {"steps": [""]}])
def test_samples_without_steps_cannot_be_scored(evaluate, trained, steps):
    rows = [{"problem": "P", "is_correct": True, "prm_score": 1, **steps}]
    assert evaluate(rows).at("best_of_n.prm_score.1") == 1
    assert "without steps" in evaluate(rows, "--model", trained()).err


def pool(problem, outcomes, **fields):
    return [
        {"problem": problem, "steps": [rf"\boxed{{{right:d}}}"], "step_scores": [0.5], "correct": right, **fields}
        for right in outcomes
    ]


@pytest.mark.parametrize("stated", [(None, None), (True, False)])
def test_a_box_is_read_whatever_is_correct_holds(evaluate, stated):
    common = {"problem": "P", "gold_answer": "1/2"}
    right = common | {"steps": [r"\boxed{\frac{1}{2}}"], "step_scores": [0.9], "is_correct": stated[0]}
    run = evaluate([right, common | {"steps": ["3"], "answer": "3", "step_scores": [0.1], "is_correct": stated[1]}])
    assert [run.at(f"best_of_n.{name}.2") for name in ("min", "oracle", "majority")] == [1, 1, 0.5]


def test_a_sample_without_step_scores_is_named(evaluate):
    row = {"problem": "P", "steps": ["a"], "is_correct": True}
    assert "line 1: the row has no step scores" in evaluate([row, row | {"step_scores": [0.5]}]).err


def test_a_mean_curve_ends_with_its_shortest_input(evaluate):
    run = evaluate(pool("P", [True, False]), pool("Q", [True] * 4))
    assert run.at("best_of_n.min") == {"1": 0.75, "2": 0.75}


def test_uneven_pools_get_a_warning_and_groups_keep_the_pool(evaluate):
    rows = [*pool("P", [True] * 2, subject="x"), *pool("Q", [True] * 2, subject="x")]
    assert "given twice" not in evaluate(rows).err
    assert "given twice" in evaluate(rows + pool("R", [True] * 4)).err
    run = evaluate(rows, "--samples", 4, "--by", "subject")
    assert run.at("best_of_n.min.1") == run.at("by_field.subject.x.best_of_n.min.1") == 0.5


def test_absurd_values_are_refused_and_odd_text_is_written(evaluate, trained):
    rows = pool("P", [True, False], id="\ud83d", kind="\ud83d")
    assert [*evaluate(rows, "--by", "kind").at("by_field.kind")] == ["\ud83d"]
    assert "no problem has more than 2" in evaluate(rows, "--samples", 10**12).err
    assert "finite number" in evaluate(pool("P", [True], prm_score=10**400)).err
    run = evaluate(rows, "--model", trained(), "--by", "knid", name="early")
    assert ("Did you mean 'kind'" in run.err, run.folder.exists()) == (True, False)


def test_a_model_scores_samples_that_are_then_graded(evaluate, trained):
    texts = [r"So $\boxed{\frac{2}{4}}$.", "First.\n\n" + r"\boxed{3}", "No idea."]
    run = evaluate(
        [{"problem": "P", "answer": "0.5", "completions": texts, "scores": [[1], [1, 1], [1]]}], "--model", trained()
    )
    scored = [json.loads(line) for line in (run.folder / "scores.jsonl").read_text().splitlines()]
    assert run.at("best_of_n.min.3") == (max(scored, key=lambda row: row["score"]) is scored[0])
    assert (run.at("best_of_n.oracle.1"), run.at("best_of_n.oracle.3")) == pytest.approx((1 / 3, 1))
    assert {"filler_steps", "repeated_step", "reformatted", "corrupted_number"} <= run.json["robustness"].keys()


def rows_of(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def test_search_and_learn(evaluate, real_data):
    from math_verify import parse, verify

    path = real_data / "best_of_n/sal_math500_llama3.1-8b_n16.jsonl"
    run = evaluate(path)
    naive = [verify(parse(f"${row['answer']}$"), parse(row["pred_naive@16"])) for row in rows_of(path)]
    assert run.at("best_of_n.last.16") == pytest.approx(fmean(naive)) == pytest.approx(0.30)
    assert run.at("best_of_n.oracle.16") == pytest.approx(0.41)


def test_qwens_samples(evaluate, real_data):
    path = real_data / "best_of_n/qwen_math_cot_100_n8.jsonl"
    problems = [
        [
            {"answer": spelling_of(answer).name if answer else None, "correct": correct, "reward": reward}
            for answer, correct, (reward,) in zip(row["pred"], row["score"], row["pred_score"], strict=True)
        ]
        for row in rows_of(path)
    ]
    run = evaluate(path, "--by", "level")
    methods = {
        "pred_score": best_by(lambda s: s["reward"]),
        "majority": METHODS["majority"],
        "oracle": METHODS["oracle"],
    }
    assert run.at("best_of_n").keys() == methods.keys()
    for name, choose in methods.items():
        assert run.at(f"best_of_n.{name}") == pytest.approx(
            {str(n): enumerated(problems, 8, n, choose) for n in range(1, 9)}
        )
    assert len(run.at("by_field.level")) == 5


def test_gsm8ks_model_solutions(evaluate, real_data):
    path = real_data / "best_of_n/gsm8k_example_model_solutions.jsonl"
    problems = [[{"correct": s["is_correct"]} for s in row.values() if isinstance(s, dict)] for row in rows_of(path)]
    expected = {str(n): enumerated(problems, 4, n, METHODS["oracle"]) for n in range(1, 5)}
    run = evaluate(path, "--by", "generator")
    assert run.at("best_of_n.oracle") == pytest.approx(expected)
    assert run.at("by_field.generator.175b_verification.best_of_n.oracle") == pytest.approx(
        {"1": fmean(p[3]["correct"] for p in problems)}
    )
    assert [(trace.answer, trace.gold_answer) for trace in read_traces(path)[:4]] == [
        (a, "18") for a in ("26", "224", "4", "18")
    ]


def test_prm800ks_scored_sample(evaluate, real_data):
    curves = evaluate(real_data / "best_of_n/prm800k_scored_sample_one.jsonl", "--samples", 4).at("best_of_n")
    assert [curves[name] for name in ("prm_score", "orm_score", "product")] == [
        {"1": 0.25, "2": 0.5, "3": 0.75, "4": 1}
    ] * 3


def samples_of(texts, **fields):
    return [{"problem": "P", "steps": [text], "step_scores": [0.5], **fields} for text in texts]


def test_votes_join_where_the_answers_are_equal(evaluate):
    texts = [rf"\boxed{{{answer}}}" for answer in (r"\frac12", "0.5", r"x=\frac{1}{2}", "2", "2")]
    run = evaluate(samples_of(texts, gold_answer=r"\frac{1}{2}"))
    assert [run.at(f"best_of_n.{name}") for name in ("majority.5", "weighted.5", "oracle.1")] == pytest.approx(
        [1, 1, 0.6]
    )


@pytest.mark.parametrize("known", ["correct", "gold_answer", "nothing"])
@pytest.mark.parametrize("ending", [r"So \boxed{%d}.", "The answer is %d. It took 2 steps."])
def test_an_answer_field_that_holds_the_gold_is_noticed(evaluate, known, ending):
    rows = samples_of([ending % n for n in (42, 42, 48)], answer="42")
    fields = {"correct": [True, True, False], "gold_answer": ["42"] * 3, "nothing": [None] * 3}[known]
    run = evaluate([row | {known: value} for row, value in zip(rows, fields, strict=True)])
    assert (run.at("best_of_n.majority.3"), run.at("best_of_n.oracle.1")) == pytest.approx((1, 2 / 3))
    assert "--column gold_answer=answer" in run.err


def test_samples_that_agree_are_not_taken_for_the_gold(evaluate):
    run = evaluate(samples_of([r"\boxed{0.5}", r"\boxed{1/2}", "It is a half, in 3 ways."], answer="0.5", correct=True))
    assert "gold_answer=answer" not in run.err


def test_answers_that_cannot_be_graded_are_reported(evaluate):
    texts = [r"\boxed{4}", r"\boxed{She has 24 buns in 4 trays}"]
    run = evaluate(samples_of(texts, gold_answer="4") + samples_of(texts, gold_answer=" ", problem="Q"))
    assert run.at("best_of_n.oracle.1") == 0.5
    for words in ("Cannot grade 'She has 24", "answers not graded as unreadable: 1", "traces without outcome: 2"):
        assert words in run.err


def test_working_in_parts_changes_no_figure(evaluate, monkeypatch):
    rows = shuffled(generated([20] * 5))
    whole = evaluate(rows).at("best_of_n")
    monkeypatch.setattr(best_of_n, "_CELLS", 150)
    for name, curve in evaluate(rows).at("best_of_n").items():
        assert curve == pytest.approx(whole[name], abs=0.03 if name in ("majority", "weighted") else 1e-12), name
