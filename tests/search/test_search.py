"""`prmtrain search`, with a real PRM and a policy that is local or on a scripted server."""

import itertools
import json
import random
import subprocess
import sys
import threading
import time

import pytest

from prmtrain import PRM
from prmtrain.runtime import http
from tests.support import stub_server, tiny
from tests.support.stub_server import FAULTS

pytestmark = pytest.mark.slow

ALL = "greedy,beam,best-of-n,majority,single"
PROBLEMS = [{"id": n, "problem": f"What is {n} + {n}?", "gold_answer": str(2 * n), "level": n} for n in range(5)]


def adder(prompt, seed):
    """Two steps, of which the second is right half of the time."""
    n, rng = int(prompt.split()[2]), random.Random(seed)
    steps = [f"Add {n}{rng.choice('.!?')}", f"The answer is {2 * n + rng.randrange(2)}"]
    return "\n\n".join(steps["Add" in prompt :])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def search(cli, tmp_path):
    def run(rows, policy, *flags):
        output = tmp_path / "out.jsonl"
        file = tiny.write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        result = cli("search", file, "--policy", policy, "--output", output, *flags)
        result.rows = tiny.parse_jsonl(output.read_text()) if result.code == 0 else None
        return result

    return run


@pytest.fixture
def server():
    with stub_server.serve(adder) as running:
        yield running


def test_every_method_gives_scored_traces_in_input_order(search, server, trained, tmp_path):
    flags = ["--method", ALL, "--bandwidth", "2,3", "--samples", 4, "--samples-output", tmp_path / "samples.jsonl"]
    run, prm = search(PROBLEMS, server.url, "--model", trained(), *flags), PRM.from_pretrained(trained())
    methods = ["greedy", "greedy", "beam", "beam", "best-of-n", "majority", "single"]
    assert [(row["id"], row["search"]["method"]) for row in run.rows] == [*itertools.product(range(5), methods)]
    for row in run.rows:
        n = row["id"]
        assert row["step_scores"] == pytest.approx(prm.score(row["problem"], row["steps"]).step_scores, abs=1e-5)
        assert (row["steps"][0][:-1], row["level"], row["correct"]) == (f"Add {n}", n, row["answer"] == str(2 * n))
        assert row["search"]["tokens_scored"] > 0
    assert {row["correct"] for row in run.rows} == {True, False}
    generated = sum(
        len(adder(" ".join(t["content"] for t in r["messages"]), r["seed"]).split()) + 1 for r in server.requests
    )
    assert sum(row["search"]["tokens_generated"] for row in run.rows) == generated
    single = [row["correct"] for row in run.rows[6::7]]
    assert next(line for line in run.err.split("\n") if line.startswith("one")).split()[2] == f"{20 * sum(single):.1f}"


def test_samples_are_input_for_eval(search, server, trained, tmp_path, evaluate):
    samples = tmp_path / "samples.jsonl"
    flags = ["--method", "best-of-n", "--aggregate", "last", "--samples-output", samples]
    run = search(PROBLEMS, server.url, "--model", trained(), *flags)
    rows, judged = tiny.parse_jsonl(samples.read_text()), evaluate(samples)
    assert len(rows) == 40
    assert judged.at("best_of_n.min.1") == pytest.approx(sum(row["correct"] for row in rows) / 40)
    assert judged.at("best_of_n.last.8") == pytest.approx(sum(row["correct"] for row in run.rows) / 5)


def test_neither_select_nor_eval_picks_a_sample_that_was_cut_off(search, trained, tmp_path, cli, evaluate):
    replies = iter([("Add 1", "length"), "The answer is 3", "The answer is 2"])
    with stub_server.serve(lambda *_: next(replies)) as server:
        flags = ["--method", "best-of-n", "--samples", 3, "--samples-output", tmp_path / "samples.jsonl"]
        search(PROBLEMS[1:2], server.url, "--model", trained(), *flags)
    run = cli("select", tmp_path / "samples.jsonl", "--overall", 3)
    assert sorted(row["answer"] for row in tiny.parse_jsonl(run.out)) == ["2", "3"]
    assert "samples cut off dropped: 1" in run.err
    rows = tiny.parse_jsonl((tmp_path / "samples.jsonl").read_text())
    rows = [row | {"step_scores": [{None: 0.9, "2": 0.5, "3": 0.1}[row.get("answer")]]} for row in rows]
    assert evaluate(tiny.write_jsonl(tmp_path / "rescored.jsonl", rows)).at("best_of_n.min.3") == 1


def test_a_run_does_not_continue_with_the_prm_in_another_precision(search, server, trained):
    flags = ["--method", "single", "--model", trained(), "--concurrency", 1, "--retries", 0]
    server.faults = iter([None, FAULTS["status 500"]])
    assert "1 of 5 items are kept" in search(PROBLEMS, server.url, *flags).err
    assert "model.digest was" in search(PROBLEMS, server.url, *flags, "model.dtype=bfloat16").err


def test_a_program_without_its_reference_is_not_taken_for_a_question(search, server):
    run = search([{"prompt": "def f():\n", "test": "pass", "entry_point": "f"}], server.url, "--method", "single")
    assert (run.code, "canonical_solution" in run.err) == (2, True)


def test_a_local_policy_gives_the_same_results_in_any_batch(search, base_model, trained):
    flags = ["--model", trained(), "--method", ALL, "--max-tokens", 6, "--samples", 2, "--bandwidth", 2]
    runs = [search(PROBLEMS[:2], base_model("llama"), *flags, "--concurrency", n).rows for n in (1, 16)]
    first, second = ([[node["step"] for node in row["search"]["tree"]] for row in rows] for rows in runs)
    assert first == second
    assert first[0] != first[5]


def test_the_baselines_need_no_model_and_no_gold_answer(cli, server, tmp_path):
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"Question": "What is 2 + 2?"}])
    run = cli("search", file, "--policy", server.url, "--method", "majority")
    (row,) = tiny.parse_jsonl(run.out)
    assert row["answer"] in "45" and row.keys().isdisjoint({"correct", "step_scores"})
    assert "problems without gold answer: 1" in run.err


def test_gold_answers_as_gsm8k_and_math_give_them_and_never_a_solutions_own(search, server):
    rows = [
        {"question": "What is 1 + 1?", "answer": "1 + 1 = 2\n#### 2"},
        {"problem": "What is 2 + 2?", "solution": r"It is \boxed{4}."},
        {"problem": "What is 3 + 3?", "answer": 6},
        {"problem": "What is 4 + 4?", "ground_truth": "8", "answer": "9"},
    ]
    assert [row["gold_answer"] for row in search(rows, server.url, "--method", "single").rows] == [*"2468"]
    solved = [{"problem": "What is 1 + 1?", "steps": [step], "answer": "3", "score": 0.5} for step in "ab"]
    run = search(solved, server.url, "--method", "single")
    assert [row.keys() & {"gold_answer", "score"} for row in run.rows] == [set()]
    assert "solutions set aside: 2" in run.err


@pytest.mark.parametrize(
    "fault", ["status 429", "status 500", "the reply is empty", "cut off or not JSON", "more than 0.1 seconds"]
)
def test_a_failing_server_stops_the_run_and_finished_problems_are_kept(search, server, tmp_path, fault):
    flags = ["--method", "single", "--concurrency", 1, "--retries", 2]
    expected = search(PROBLEMS, server.url, *flags).rows
    (tmp_path / "out.jsonl").write_text("old")
    server.requests.clear()
    server.faults = itertools.chain([None] * 2, itertools.repeat(next(v for k, v in FAULTS.items() if fault in k)))
    run = search(PROBLEMS, server.url, *flags, *(["--request-timeout", 0.1] * ("than" in fault)))
    assert (run.code, len(server.requests), (tmp_path / "out.jsonl").read_text()) == (2, 5, "old")
    assert "in 3 tries" in run.err and fault in run.err and "2 of 5 items are kept" in run.err

    server.faults = iter(())
    assert "seed was 0 and is now 1" in search(PROBLEMS, server.url, *flags, "--seed", 1).err
    assert (search(PROBLEMS, server.url, *flags).rows, len(server.requests)) == (expected, 8)
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_results_of_an_earlier_grader_are_kept_and_counted(search, server, tmp_path):
    flags = ["--method", "single", "--concurrency", 1, "--retries", 0]
    server.faults = itertools.chain([None] * 2, itertools.repeat(FAULTS["status 500"]))
    assert "2 of 5 items are kept" in search(PROBLEMS, server.url, *flags).err
    progress = tmp_path / "out.jsonl.progress"
    progress.write_text(progress.read_text().replace('"grading_version": 2, ', ""))
    server.faults = iter(())
    run = search(PROBLEMS, server.url, *flags)
    assert [row["search"].get("grading_version") for row in run.rows] == [None, None, 2, 2, 2]
    assert "results graded by an earlier release: 2" in run.err


def test_a_killed_run_continues(search, server, tmp_path):
    flags = ["--method", "majority", "--samples", "2", "--concurrency", "1"]
    expected, reached, gone = search(PROBLEMS, server.url, *flags).rows, threading.Event(), threading.Event()
    server.faults = iter([*[None] * 6, lambda _: (reached.set(), gone.wait(60))])
    command = ["search", tmp_path / "in.jsonl", "--policy", server.url, "--output", tmp_path / "out.jsonl", *flags]
    with subprocess.Popen([sys.executable, "-m", "prmtrain", *command]) as process:
        deadline = time.monotonic() + 60
        while not reached.wait(0.1) and process.poll() is None and time.monotonic() < deadline:
            pass
        process.kill()
    gone.set()
    server.requests.clear()
    run = search(PROBLEMS, server.url, *flags)
    assert (run.rows, len(server.requests)) == (expected, 4)
    assert "3 of 5 searches are finished" in run.err


def test_a_problem_too_long_for_the_policy_is_named_or_skipped(search, base_model, tmp_path):
    rows, flags = [PROBLEMS[0], {"problem": " 1" * 2000}], ["--method", "single", "--max-tokens", 2]
    assert "in.jsonl, line 2: the prompt has 2001 tokens" in search(rows, base_model("llama"), *flags).err
    run = search(rows, base_model("llama"), *flags, "--on-invalid", "skip")
    assert [row["id"] for row in run.rows] == [0]
    assert "line 2" in (tmp_path / "out.jsonl.rejects").read_text()


def replay(solutions):
    """Writes the known solution on from where the prompt ends, closes the block and chats."""

    def reply(prompt, seed):
        key = next(key for key in solutions if key in prompt)
        written = prompt.rpartition("```python\n")[2]
        assert solutions[key].startswith(written)
        return solutions[key][len(written) :] + "```\nThat is all."

    return reply


def test_code_is_searched_by_line_and_judged_by_its_tests(search, trained):
    given, test = 'def twice(x):\n    """Double."""\n', "def check(f):\n    assert f(2) == 4"
    rows = [
        {"task_id": "H/0", "prompt": given, "canonical_solution": "    return x", "test": test, "entry_point": "twice"},
        {"task_id": 1, "prompt": "Halve.", "code": "pass", "test_list": ["assert half(4) == 2", "assert half(2) == 1"]},
        {"task_id": 2, "prompt": "Loop.", "code": "pass", "test_list": ["assert True"]},
    ]
    solutions = {
        "Double": f"{given}    y = x\n\n    return x + y\n",
        "Halve": "def half(x):\n    return 2\n",
        "Loop": "while True:\n    pass\n",
    }
    with stub_server.serve(replay(solutions)) as server:
        flags = ["--method", "greedy,single", "--thresholds", "0,0", "--test-time-limit", 0.2]
        run = search(rows, server.url, "--model", trained(), *flags)
    assert [(row["id"], row["correct"]) for row in run.rows[::2]] == [("H/0", True), (1, False), (2, False)]
    assert run.rows[0]["steps"] == run.rows[1]["steps"] == ["    y = x", "    return x + y"]
    assert [row["answer"].rstrip() for row in run.rows] == [text.rstrip() for text in solutions.values() for _ in "ab"]
    assert "assert half(4) == 2" in json.dumps(server.requests) and "half(2)" not in json.dumps(server.requests)
    assert "programs failed by time-out: 2" in run.err


def test_the_public_sets_are_solved_by_their_own_solutions(search, real_data, tmp_path):
    folder = real_data / "problems"
    sets = [
        tiny.parse_jsonl((folder / f"{name}.jsonl").read_text())[:3] for name in ("gsm8k_test", "math500", "humaneval")
    ]
    sets.append(json.loads((folder / "mbpp_sanitized.json").read_text())[:3])
    maths = {row.get("question") or row["problem"]: row.get("solution") or row["answer"] for row in sets[0] + sets[1]}
    code = {row["prompt"]: row.get("code") or row["prompt"] + row["canonical_solution"] for row in sets[2] + sets[3]}
    programs = replay({key: f"{text}\n" for key, text in code.items()})
    with stub_server.serve(lambda prompt, seed: maths.get(prompt) or programs(prompt, seed)) as server:
        for rows in sets:
            assert [row["correct"] for row in search(rows, server.url, "--method", "single").rows] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method gredy", "Did you mean 'greedy'"),
        ("--method beam", "needs a PRM"),
        ("--method single --beams 2", "--beams has no effect with --method single"),
        ("--method majority --vote best", "--vote has no effect"),
        ("--method single --aggregate min", "no effect without --model"),
        ("--model m --thresholds 0.7,0.3", "the lower first"),
        ("--model m --samples-output s", "needs whole samples"),
        ("--method single --report {folder}", "it is a folder"),
        ("--method single --report {folder}/out.jsonl", "are the same file"),
        ("--method single --samples-output {folder}/in.jsonl", "INPUT and --samples-output are the same file"),
    ],
)
def test_a_mistake_is_refused_before_any_work(search, server, tmp_path, flags, message):
    run = search(PROBLEMS, server.url, *flags.format(folder=tmp_path).split())
    assert (run.code, server.requests) == (2, [])
    assert message in run.err
