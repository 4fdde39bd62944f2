import ast
import json
import random
import sys
import time
from pathlib import Path

import psutil
import pytest

from prmtrain.data.programs import MAX_DEPTH, read_problem
from prmtrain.data.read import read_traces
from prmtrain.data.rows import file_rows
from prmtrain.errors import InputError
from prmtrain.labelling.code.labeller import Code
from prmtrain.labelling.code.mutations import mutants
from prmtrain.verify.execute import run_tests
from tests.support import tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits")]

LARGER = {
    "task_id": 1,
    "prompt": "Return the larger of two numbers.",
    "code": "def larger(a,b): \r\n\r\n\tif a>b :  # é > e\r\n\t\treturn (a) \r\n\treturn b",
    "test_imports": [],
    "test_list": ["assert larger(1, 2) == 2", "assert larger(5, 3) == 5"],
}
DOUBLE = {
    "task_id": "Own/0",
    "prompt": 'def double(n, times=2):\n    """Twice n."""\n',
    "canonical_solution": "    return n * times\n",
    "test": "def check(candidate):\n    assert candidate(4) == 8\n",
    "entry_point": "double",
}


def changed(source):
    return {mutant.text for mutant in mutants(source.split("\n"), 0, random.Random(0))}


def labelled(row, **settings):
    *_, result = Code(**settings).label(read_problem(row), 0)
    return result


def run(program, tests="", seconds=5):
    return run_tests("", program, tests, seconds=seconds, megabytes=256)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x  =(a )+( b)  # a+b", {"x  =(a )-( b)  # a+b", "x  =(a )*( b)  # a+b"}),
        ("x = a + b * c", {"x = a - b * c", "x = a + b / c", "x = a + b ** c"}),  # no swap that regroups
        ("x>>=y", {"x<<=y"}),
        ("x = 'é' not  in y", {"x = 'é' in y"}),
        ("x = a == b != c", {"x = a != b != c", "x = a == b == c"}),
        ("x = a or not b", {"x = a and not b", "x = a or b"}),
        ("if(a): pass", {"if(not a): pass"}),
        ("x = -a", {"x = a"}),
        (
            "x = [0, 2.50, 0xFF, True]",
            {
                f"x = [{new}]"
                for new in ("1, 2.50, 0xFF, True", "0, 3.50, 0xFF, True", "0, 1.50, 0xFF, True", "0, 2.50, 0xFF, False")
            },
        ),
        ("for x in y: break", {"for x in y: continue"}),
        ("x = min(y.lower(), max)", {"x = max(y.lower(), max)", "x = min(y.upper(), max)"}),
        ("def f(a, b): c = a", {"def f(a, b): c = b"}),  # not `c`, which is not yet bound
        ("x = f'{a + 1}' '1 + 1'", set()),
    ],
)
def test_a_mutant_keeps_every_other_character(line, expected):
    assert changed(line) == expected


def test_an_operator_is_found_past_a_comment():
    assert changed("x = (a  # 1 & 2\n  & b)") == {"  | b)", "  ^ b)"}


def test_a_few_mutants_are_spread_over_the_lines():
    lines = ["a = 1 + 2 + 3 + 4 + 5 + 6", "b = -a", "c = True"]
    drawn = mutants(lines, 0, random.Random(0))
    assert {next(drawn).line for _ in lines} == {0, 1, 2}


def differences(one, other):
    """How many places two trees differ in, a `not` or a sign being one."""
    if isinstance(one, list):
        return sum(map(differences, one, other)) if len(one) == len(other) else 2
    if not isinstance(one, ast.AST):
        return int(one != other)
    for outer, inner in ((one, other), (other, one)):
        if isinstance(outer, ast.UnaryOp) and ast.dump(outer.operand) == ast.dump(inner):
            return 1
    if type(one) is not type(other):
        return 2 if one._fields or other._fields else 1
    return sum(differences(getattr(one, name), getattr(other, name)) for name in one._fields)


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize(("name", "size"), [("mbpp_sanitized.json", 427), ("humaneval.jsonl", 164)])
def test_real_solutions_give_single_mutations_of_one_line(real_data, name, size):
    problems = [read_problem(row.fields) for row in file_rows(real_data / "problems" / name, name)]
    assert len(problems) == size
    checked = 0
    for problem in problems[::10]:
        lines = [*problem.given, *problem.steps]
        for mutant in mutants(lines, len(problem.given), random.Random(0)):
            assert mutant.line >= len(problem.given)
            program = "\n".join([*lines[: mutant.line], mutant.text, *lines[mutant.line + 1 :]])
            assert differences(ast.parse("\n".join(lines)), ast.parse(program)) == 1
            checked += 1
    assert checked > 200


def test_the_three_labels():
    result = labelled(LARGER)
    original, *others = result.traces
    assert original.steps == ("def larger(a,b): ", "\tif a>b :  # é > e", "\t\treturn (a) ", "\treturn b")
    assert (original.labels, original.correct, result.counts["blank_lines_left_out"]) == ((True,) * 4, True, 1)
    assert {trace.steps[-1].partition("  #")[0]: trace.labels[-1] for trace in others} == {
        "\tif a>=b :": "neutral",
        **dict.fromkeys(
            ["\tif a<b :", "\tif a<=b :", "\tif b>b :", "\tif a>a :", "\t\treturn (b) ", "\treturn a"], False
        ),
    }
    for trace in others:
        assert trace.steps[:-1] == original.steps[: len(trace.steps) - 1]
        assert set(trace.labels[:-1]) == {None}
        assert trace.correct is (trace.labels[-1] == "neutral")


def test_humanevals_prompt_is_the_problem_and_is_not_mutated():
    traces = labelled(DOUBLE).traces
    assert {(trace.problem, len(trace.steps)) for trace in traces} == {(DOUBLE["prompt"], 1)}
    assert [trace.labels for trace in traces] == [(True,), *[(False,)] * 5]


def test_full_mbpp_sets_up_after_the_solution_and_keeps_a_strings_blank_line():
    code = 'class Note:\n\n    text = """a\n\nb"""'
    row = {"text": "A note.", "code": code, "test_setup_code": "n = Note()", "test_list": ["assert len(n.text) == 4"]}
    result = labelled(row)
    assert [(trace.steps, trace.correct) for trace in result.traces] == [
        (("class Note:", '    text = """a', "", 'b"""'), True)
    ]
    assert result.counts["solutions_with_nothing_to_mutate"] == 1


def test_a_solution_that_fails_its_own_tests_is_not_labelled():
    result = labelled(LARGER | {"test_list": ["assert larger(1, 2) == 1"]})
    assert [(set(trace.labels), trace.correct) for trace in result.traces] == [({None}, False)]
    assert result.counts["solutions_failing_their_tests"] == 1


def test_a_module_that_is_not_installed_gives_no_verdict():
    result = labelled(LARGER | {"test_imports": ["import no_such_module"]})
    assert [(set(trace.labels), trace.correct) for trace in result.traces] == [({None}, None)]
    assert result.counts["solutions_unable_to_import"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS")
def test_catching_does_not_turn_the_memory_limit_into_a_verdict():
    program = "def f(n):\n try: return len(bytearray(n))\n except Exception: return 0"
    tests = ["assert f(2**30)", "assert not f(2**30)", "assert f(-1)", "assert f(1)"]
    assert [run(program, test).status for test in tests] == ["memory", "memory", "failed", "passed"]


def test_an_endless_loop_is_counted_and_not_labelled():
    row = LARGER | {"code": "def f():\n    while True:\n        break", "test_list": ["f()"]}
    result = labelled(row, test_time_limit=0.2)
    endless = result.traces[-1]
    assert (endless.steps[-1], endless.labels[-1], endless.correct) == ("        continue", None, None)
    assert result.counts["mutants_out_of_time"] == 1


@pytest.mark.parametrize(
    ("program", "status", "error"),
    [
        ("print('failed')", "passed", None),
        ("import sys; print('passed'); sys.exit(0)", "failed", "SystemExit"),
        ("input()", "failed", "EOFError"),
        ("def f(): f()\nf()", "failed", "RecursionError"),
        ("import os; os._exit(0)", "crash", None),
        ("while True: print('x' * 999)", "output", None),
        ("open('f', 'w').write('x' * 2**21)", "output", None),
        pytest.param(
            "x = bytearray(2**30)",
            "memory",
            None,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS"),
        ),
    ],
)
def test_how_a_run_ends(program, status, error):
    outcome = run(program)
    assert (outcome.status, outcome.error) == (status, error)


@pytest.mark.parametrize("program", ["while 1:\n try:\n  while 1: pass\n except: pass", "import time; time.sleep(99)"])
def test_neither_catching_nor_sleeping_escapes_the_time_limit(program):
    assert run(program, seconds=0.05).status == "time-out"


def test_a_run_has_a_scratch_folder_and_none_of_the_users_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OWN_VARIABLE", "1")
    program = f"import os; open('left', 'w'); print(os.getcwd(), end='', file=open({str(tmp_path / 'cwd')!r}, 'w'))"
    assert run(program, "assert 'OWN_VARIABLE' not in os.environ").status == "passed"
    assert [file.name for file in tmp_path.iterdir()] == ["cwd"]
    assert not Path((tmp_path / "cwd").read_text()).exists()


def test_random_tests_draw_the_same_inputs():
    assert run("import random", f"assert random.random() == {random.Random(0).random()}").status == "passed"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can find a process that left its session")
def test_no_process_is_left_behind(cli, tmp_path):
    start = "subprocess.Popen(['sleep', '60'], start_new_session=own).pid"
    tests = [f"for own in (False, True): print({start}, file=open({str(tmp_path / 'pids')!r}, 'a'))"]
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [LARGER | {"code": "import subprocess", "test_list": tests}])
    assert cli("label", "code", rows).code == 0
    pids, deadline = list(map(int, (tmp_path / "pids").read_text().split())), time.monotonic() + 10
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"code": "def f(:"}, "the solution is not valid Python"),
        ({"code": "break"}, "outside loop"),
        ({"code": "x = '\0'"}, "not valid Python"),
        ({"code": "\n \n"}, "the solution is empty"),
        ({"code": None}, "'code' must be a string"),
        ({"code": "x = " + "-" * 100_000 + "1"}, f"more than {MAX_DEPTH} deep"),
        ({"code": "x = " + "1+" * MAX_DEPTH + "1"}, f"more than {MAX_DEPTH} deep"),
        ({"test_list": []}, "no mutant could fail"),
        ({"test_list": [1]}, "a list of strings"),
        ({"test_list": ["assert ("]}, "the test code is not valid Python"),
    ],
)
def test_a_bad_row_names_its_cause(change, cause):
    with pytest.raises(InputError, match=cause):
        read_problem(LARGER | change)


@pytest.mark.parametrize(
    "shape", ["x = {}1{}".format("[" * (MAX_DEPTH - 4), "]" * (MAX_DEPTH - 4)), "x = 1" + ".real" * (MAX_DEPTH - 4)]
)
def test_a_tree_just_below_the_limit_is_mutated(shape):
    assert len(changed(shape.replace("1.", "(1)."))) == 2


def test_the_command_stops_at_a_bad_row_or_skips_it(cli, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "?"}, DOUBLE])
    stopped = cli("label", "code", rows)
    assert stopped.code == 2 and "rows.jsonl, line 1: the row is neither MBPP's" in stopped.err
    skipped = cli("label", "code", rows, "--on-invalid", "skip", "--mutants", 1)
    assert "invalid rows skipped: 1" in skipped.err
    assert [json.loads(line)["id"] for line in skipped.out.splitlines()] == ["Own/0/0", "Own/0/1"]


def test_the_seed_alone_decides_the_output(cli, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [LARGER, DOUBLE])
    one, two, other = (
        cli("label", "code", rows, "--mutants", 3, *flags).out
        for flags in (["--workers", 1], ["--workers", 2], ["--seed", 1])
    )
    assert one == two
    assert [json.loads(line)["steps"] for line in one.splitlines()] != [
        json.loads(line)["steps"] for line in other.splitlines()
    ]
    record = json.loads(one.splitlines()[1])["labelling"]
    assert record["method"] == "code" and set(record["mutation"]) == {"kind", "from", "to"}


def test_the_recipe_labels_trains_and_evaluates(cli, evaluate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, data = tiny.write_jsonl(tmp_path / "rows.jsonl", [LARGER, DOUBLE]), "runs/label-code-data/train.jsonl"
    assert cli("label", "code", rows, "--output", data).code == 0
    assert {label for trace in read_traces(data) for label in trace.labels} == {True, False, "neutral", None}
    assert cli("train", "label-code", "train.max_steps=2").code == 0
    assert 0 <= evaluate(data, "--model", "runs/label-code").at("step_level.auroc") <= 1
