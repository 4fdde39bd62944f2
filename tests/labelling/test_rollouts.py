import json
import math
import subprocess
import sys
from dataclasses import dataclass, replace
from statistics import fmean

import pytest

from prmtrain.config.recipe import Source
from prmtrain.data.ledger import Ledger
from prmtrain.data.sources import list_source
from prmtrain.errors import InputError
from prmtrain.labelling.rollouts import Estimate, rollout_items
from prmtrain.policy import Completion
from prmtrain.types import Trace
from prmtrain.verify.answers import Grader
from tests.support import stub_server, tiny
from tests.support.known_policy import Known, label, reply, solution

pytestmark = pytest.mark.slow

NO_SERVER = ("--policy", "demo:tiny")


def test_soft_labels_converge_to_the_success_rates():
    chances, errors = [0.9, 0.5, 0.25, 0.05, 0], []
    for rollouts in (8, 64, 1024):
        results = [label(solution(chances, f"P{n}"), labels="soft", rollouts=rollouts) for n in range(4)]
        misses = [got - p for r in results for got, p in zip(r.traces[0].labels, chances, strict=True)]
        errors.append(math.sqrt(fmean(miss**2 for miss in misses)))
        assert errors[-1] < 1.5 * math.sqrt(fmean(p * (1 - p) for p in chances) / rollouts)
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 17])
def test_binary_search_finds_the_same_first_error_with_fewer_rollouts(length):
    for error in range(length + 1):
        trace = solution([0.8 if step < error else 0 for step in range(length)])
        every, binary = label(trace), label(trace, search="binary")
        assert list(every.traces[0].labels) == [step < error for step in range(length)]
        assert list(binary.traces[0].labels) == ([True] * error + [False] + [None] * length)[:length]
        assert every.counts["rollouts"] == 8 * (length - 1)
        assert binary.counts["rollouts"] <= 8 * math.ceil(math.log2(length)) * (error < length)


def test_a_soft_binary_search_labels_only_the_steps_that_it_measured():
    trace = solution([0.5] * 5 + [0] * 3)
    every, binary = (label(trace, labels="soft", search=search).traces[0] for search in ("all", "binary"))
    assert binary.labels == (None, None, None, *every.labels[3:6], None, None)
    assert 0 < binary.labels[3] < 1
    assert binary.extra["labelling"]["wrong"][5:] == [8, None, 1]


def test_shared_steps_are_rolled_out_once_and_an_unfinished_solution_to_its_end():
    first, second = solution([0.5, 0.5, 1]), replace(solution([0.5, 0.4]), correct=None, labels=[None, False])
    result = label(first, second, labels="soft", rollouts=32)
    assert result.counts["rollouts"] == 3 * 32
    assert result.traces[0].labels[0] == result.traces[1].labels[0]
    assert 0 < result.traces[1].labels[1] < 1
    assert result.traces[1] == label(second, labels="soft", rollouts=32).traces[0]
    assert result.traces[1].labels != label(second, labels="soft", rollouts=32, seed=1).traces[0].labels
    assert result.traces[1].extra["labelling"]["input_labels"] == [None, False]
    assert result.counts["traces_with_labels_replaced"] == 1


@pytest.mark.parametrize("doubt", ["The answer isn't 0 yet.", "The answer is not 0."])
def test_a_denied_answer_finishes_no_solution(doubt):
    (trace,) = label(Trace("P", [f"p=1. {doubt}"], gold_answer="1")).traces
    assert (trace.labels, trace.correct) == ((True,), None)


def test_a_step_that_ends_in_the_separator_gets_no_second_one():
    plain = solution([0.5, 0.5, 0.5, 0])
    ended = replace(plain, steps=[f"{step}\n\n" for step in plain.steps])
    assert label(ended, rollouts=64).traces[0].extra == label(plain, rollouts=64).traces[0].extra


def test_searches_that_share_steps_depend_on_no_batch_size_and_trust_a_success():
    traces = [solution([0.3] * length + [0]) for length in range(12, 3, -1)] + [solution([0.3] * 13 + [1])]
    one, many = (label(*traces, policy=Known(concurrency=n), search="binary", rollouts=2) for n in (1, 99))
    assert one == many
    assert 0 in one.traces[-1].extra["labelling"]["right"]
    assert one.traces[-1].labels == (True,) * 14


@dataclass(frozen=True)
class Troubled(Known):
    def sample(self, prompts):
        if any(prompt.prefix.endswith("long\n\n") for prompt in prompts):
            raise InputError("too long")
        cut = [Completion("The answer is 0", "length", 9)] * 8
        return [cut if p.prefix.endswith("cut\n\n") else Known.sample(self, [p])[0] for p in prompts]


@pytest.mark.parametrize(
    ("trouble", "count"), [("cut", "rollouts_cut_off"), ("long", "prefixes_too_long_for_the_policy")]
)
def test_an_undecided_step_gets_no_label(trouble, count):
    def labels(steps, **settings):
        result = label(Trace("P", steps, gold_answer="1", correct=False), policy=Troubled(), **settings)
        assert result.counts[count]
        return list(result.traces[0].labels)

    assert labels(["p=1", trouble, "p=0", "end"]) == [True, None, False, False]
    assert labels(["p=1", trouble, "p=0", "end"], search="binary") == [True, None, None, None]
    assert labels(["p=1", trouble, "p=1", "end"], search="binary") == [True, True, True, False]


def test_a_label_needs_half_of_its_rollouts_decided_or_one_success():
    estimates = [Estimate(1, 3, 4), Estimate(1, 2, 5), Estimate(0, 4, 4), Estimate(0, 3, 5), Estimate(0, 0)]
    assert [(e.soft, e.hard) for e in estimates] == [(0.25, True), (None, True), (0, False), (None, None), (None, None)]


@pytest.mark.parametrize("cause", ["in_time", "as_unreadable"])
def test_an_answer_that_cannot_be_graded_decides_nothing(monkeypatch, cause):
    monkeypatch.setattr(Grader, "_ask", lambda *_: cause)
    result = label(Trace("P", ["p=1", r"\boxed{y^2}"], gold_answer="x^2"))
    assert result.traces[0].labels == (None, None)
    assert (result.counts[f"rollouts_not_graded_{cause}"], result.counts[f"solutions_not_graded_{cause}"]) == (16, 1)


@pytest.mark.parametrize(
    ("last", "fields", "correct"),
    [
        ("The answer is 1. That took 4 steps.", {"gold_answer": "Half of 2.\n#### 1"}, True),
        (r"So \boxed{2}.", {"gold_answer": "1", "answer": "1"}, False),
    ],
)
def test_a_finished_solution_is_graded_on_what_it_states(last, fields, correct):
    (trace,) = label(Trace("P", ["p=1", last], **fields)).traces
    assert (trace.correct, trace.labels) == (correct, (True, correct))


def test_a_run_that_loses_its_server_continues_on_another(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-do-not-show")
    path = tiny.write_jsonl(tmp_path / "in.jsonl", [solution([0.5, 0.5, 0], f"P{n}").to_dict() for n in range(3)])
    command = ("label", "rollouts", "--labels", "soft", path, "--retries", 0, "--policy")
    output = ("--output", tmp_path / "out.jsonl")
    faults = [None] * 16 + [lambda handler: handler.send(500, {"error": handler.headers["Authorization"]})] * 99
    with stub_server.serve(reply, faults) as server:
        failed = cli(*command, server.url, *output, "--workers", 1)
    assert failed.code == 2
    assert "1 of 3 items are kept" in failed.err and "status 500" in failed.err
    assert "sk-do-not-show" not in failed.err + (tmp_path / "out.jsonl.progress").read_text()
    with stub_server.serve(reply) as server:
        assert "policy.temperature was 1.0" in cli(*command, server.url, *output, "--temperature", 0.5).err
        assert "Wrote 3 traces" in cli(*command, server.url, *output, "--workers", 1).err
        assert len(server.requests) == 32
        assert cli(*command, server.url, "--workers", 2, "--concurrency", 3).out == output[1].read_text()


def test_bare_problems_are_solved_first(cli, tmp_path):
    rows = [{"question": "Q", "answer": "So.\n#### 1", "level": 2}, {"problem": "Cut", "solution": r"\boxed{1}"}]

    def solve(text, seed):
        return (
            ("A", "length") if text == "Cut" else "Go. p=1\n\nSlip. p=0\n\nSo 0." if text == "Q" else reply(text, seed)
        )

    with stub_server.serve(solve) as server:
        path = tiny.write_jsonl(tmp_path / "in.jsonl", rows)
        result = cli("label", "rollouts", path, "--policy", server.url, "--samples", 2, "--workers", 1)
    first, second = tiny.parse_jsonl(result.out)
    assert {"labels": [True, False, False], "answer": "0", "correct": False, "level": 2}.items() <= first.items()
    assert (first["id"], second["id"]) == ("in.jsonl:1/0", "in.jsonl:1/1")
    assert "solutions dropped as cut off: 2" in result.err


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        ({"problem": "P", "steps": ["a"], "answer": "1"}, NO_SERVER, "line 1: rollouts need the problem's answer"),
        ({"problem": "P", "steps": ["a"]}, (*NO_SERVER, "--on-invalid", "skip"), "invalid traces skipped: 1"),
        ({"problem": "P", "steps": [" "], "gold_answer": 1}, NO_SERVER, "has no text"),
        ({"problem": "P", "steps": ["a"], "gold_answer": 1}, (*NO_SERVER, "--samples", 2), "no effect"),
        ({"problem": "P"}, NO_SERVER, "line 1: rollouts need the problem's answer"),
        ({"problem": 3, "answer": 1}, NO_SERVER, "'problem' must be a string"),
        ([1], NO_SERVER, "must be an object"),
        (None, (), "--policy"),
        (None, (*NO_SERVER, "--rollouts", 0), "whole number of 1 or more"),
        (None, (*NO_SERVER, "--time-limit", "nan"), "not a number above 0"),
        (None, (*NO_SERVER, "--retries", 1), "--retries has no effect"),
        (None, (*NO_SERVER, "--prompt", "Solve it."), "must hold {problem}"),
        (None, (*NO_SERVER, "--output", "in.jsonl"), "is also an input"),
        (None, (*NO_SERVER, "--output", "."), "it is a folder"),
    ],
)
def test_a_mistake_exits_2(cli, tmp_path, monkeypatch, row, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(json.dumps(row or {"problem": "P", "answer": 0}))
    result = cli("label", "rollouts", "in.jsonl", *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later releases pickle deeper")
def test_a_row_too_deep_is_skipped_and_a_worked_answer_gives_its_box(cli, tmp_path):
    row = json.dumps({"problem": "P p=1", "answer": r"Half of 2 is \boxed{1}."})
    (tmp_path / "in.jsonl").write_text(f'{row[:-1]}, "deep": {"[" * 800}{"]" * 800}}}\n{row}')
    with stub_server.serve(reply) as server:
        how = ("--policy", server.url, "--samples", 1, "--workers", 1, "--on-invalid", "skip")
        result = cli("label", "rollouts", tmp_path / "in.jsonl", *how)
    assert "line 1: nested too deeply" in result.err
    assert [(row["gold_answer"], row["labels"]) for row in tiny.parse_jsonl(result.out)] == [("1", [True])]


def test_bad_rows_and_empty_files_are_skipped_and_counted(tmp_path):
    rows = [{"problem": "P", "answer": 1}, {"problem": "Q"}, {"problem": "R", "answer": 1, "steps": ["a"]}]
    (tmp_path / "a.jsonl").write_text("\n".join(["{broken", *map(json.dumps, rows)]))
    (tmp_path / "b.jsonl").touch()
    ledger = Ledger("skip")
    (item,) = rollout_items(list_source(Source(path=f"{tmp_path}/*.jsonl")), ledger)
    assert (item.id, item.data.gold_answer) == ("a.jsonl:2", "1")
    assert +ledger.counts == {"rows_read": 4, "invalid_rows_skipped": 3, "empty_files_skipped": 1}


def test_help_imports_no_model_and_no_solver():
    command = [sys.executable, "-X", "importtime", "-m", "prmtrain", "label", "rollouts", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--rollouts" in result.stdout and "prmtrain.cli" in imported
    assert not imported & {"torch", "transformers", "datasets", "z3", "lark", "unified_planning"}


def test_the_recipe_trains_on_rollouts(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stub_server.serve(reply) as server:
        path = tiny.write_jsonl(tmp_path / "in.jsonl", [solution([0.9, 0, 0], f"P{n}").to_dict() for n in range(2)])
        assert (
            cli("label", "rollouts", path, "--policy", server.url, "--output", "rows.jsonl", "--workers", 1).code == 0
        )
    assert cli("train", "label-rollouts", "data.train=rows.jsonl", "data.eval=null", "train.max_steps=1").code == 0
    labels = json.loads((tmp_path / "runs/label-rollouts/metrics.json").read_text())["labels"]
    assert (labels["correct"], labels["wrong"]) == (2, 4)
