import json
import random
import shutil
import sys
from fractions import Fraction

import pytest

from prmtrain.data.ledger import Ledger
from prmtrain.data.rows import Row
from prmtrain.labelling.isabelle import formalise, program
from prmtrain.labelling.isabelle.labeller import Isabelle, formal_items
from prmtrain.labelling.isabelle.theory import read_theory
from tests.support import stub_server, tiny
from tests.support.proofs import THEORY

pytestmark = pytest.mark.slow

STATEMENT = """theorem example:
    assumes "(boxes::nat) = 3"
        and "(pens::nat) = boxes * 4"
    shows "pens = 13\""""
STEPS = ['have "pens = 3 * 4" using assms', 'then have "pens = 13"', "thus ?thesis"]


def check(fields, **settings):
    (item,) = formal_items(Row(fields, "rows", 1), Ledger())
    *_, result = Isabelle(**settings).label(item.data, 0)
    return result.traces[0]


def labels(statement, *steps, **settings):
    steps = [step if '"' in step or step.startswith(("thus", "proof", "qed")) else f'have "{step}"' for step in steps]
    return list(check({"problem": f"theorem {statement}", "solution_steps": steps}, **settings).labels)


def rows(result):
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_fovers_proofs(cli, real_data):
    found = rows(cli("label", "isabelle", real_data / "fover/isabelle"))
    assert all(None not in row["labels"] for row in found)
    wrong = {row["id"][-5:]: [s for s, ok in zip(row["steps"], row["labels"], strict=True) if not ok] for row in found}
    assert {name: [step.split()[2] for step in steps] for name, steps in wrong.items()} == {
        "03332": [],
        "05322": [],
        "05521": [],
        "00063": ['"goal'],  # 30 - 12 - 19 is 0 in nat, not 1
        "00310": ['"warehouse_workers'],  # 4 * 200 * 15 is 12000, not 3000
        "02871": ['"After_paying_Alfonso'],  # 350, not 200
    }
    assert [row["labels"].index(False) for row in found[3:]] == [1, 1, 6]


def test_files_and_rows_give_the_same_trace(cli, tmp_path):
    (tmp_path / "bare.thy").write_text(THEORY)
    whole = f"\ufefftheory Whole imports Main begin\ntext \\<open>A lemma.\\<close>\n{THEORY}end\n"
    (tmp_path / "whole.thy").write_bytes(whole.replace("\n", "\r\n").encode())
    task = f"Prove the following theorem in Isabelle.\n\n{STATEMENT}"
    given = [{"theory": THEORY}, {"problem": task, "solution_steps": STEPS}, {"problem": STATEMENT, "steps": STEPS}]
    found = rows(cli("label", "isabelle", tmp_path / "*.thy", tiny.write_jsonl(tmp_path / "rows.jsonl", given)))
    assert [row["id"] for row in found] == ["bare", "whole", "rows.jsonl:1", "rows.jsonl:2", "rows.jsonl:3"]
    assert [row["problem"] for row in found] == [STATEMENT] * 3 + [task, STATEMENT]
    for row in found:
        assert (row["steps"], row["labels"]) == (STEPS, [True, False, True])
        assert row["labelling"]["steps"][1]["counter_model"] == {"boxes": "3", "pens": "12"}


VALUES = 'fixes i :: int and r :: "real" assumes "(m::nat) = 3" "(n::nat) = 5" and h: "i = -7" "r = 2.5" shows "True"'


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ("m - n = 0", True),
        ("m - n + n = 3", False),
        ("int m - n = -2", True),
        ("r + (m - n) = r", True),
        ("r + m - n = 0.5", True),
        ("real (m - n) = -2", False),
        ("(m - n :: real) = 0", True),
        ("n / 2 = r", True),
        ("n div 2 = 2 & n mod 2 = 1", True),
        ("i div 2 = -4 & i mod 2 = 1 & 7 div (-2::int) = -4 & 7 mod (-2::int) = -1", True),
        ("n div 0 = 0 & n mod 0 = n & r / 0 = 0", True),
        ("m = 7 / 2", False),
        ("r ^ 2 = 6.25 & m\\<^sup>2 = 9 & m ^ 0 = 1", True),
        ("\\<lfloor>r\\<rfloor> = 2 \\<and> \u2308r\u2309 = 3 \u2227 round r = 3 & nat i = 0 & ¦i¦ = 007", True),
        ("min m n \\<le> 3 \\<longrightarrow> max r m \\<noteq> 3", False),
        ("(if m < n then 1 else 2) = Suc 0 & odd m & ~ m dvd n & of_nat n = 2 * r", True),
        ("m > n ==> False", True),
        ("7 * 8 = 56", True),
        ("7 * 8 = 54", False),
        ("7 div 2 = 3", True),
        ("1 / 3 = 0.33", False),
        ("3 - 5 = 0", None),
        ("fresh = m", False),
        ("sqrt r > 1", None),
        ("pi > 3", None),
        ("2 ^ m = 8", None),
        ("((m ^ 200) ^ 200) > 0", None),
        ("r div 2 = 1", None),
        ("(r::nat) = 2", None),
        ("(q::rat) = 2", None),
        ("\\<forall>k. k + m > 0", None),
        ("m = 1,000", None),
        ("m + n", None),
        ("m" + " + 0" * 99 + " = 3", True),
        ("m" + " + 0" * 100 + " = 3", None),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_the_meaning_of_terms(claim, expected):
    assert labels(VALUES, claim) == [expected]


def random_term(rng, kind, depth):
    if depth == 0:
        value = rng.randint(0 if kind == "nat" else -4, 6)
        return f"({value}::{kind})", Fraction(value)
    (left, a), (right, b) = random_term(rng, kind, depth - 1), random_term(rng, kind, rng.randrange(depth))
    results = {"+": a + b, "*": a * b, "-": max(a - b, 0) if kind == "nat" else a - b}
    results |= {"/": a / b if b else 0} if kind == "real" else {"div": a // b if b else 0, "mod": a % b if b else a}
    operator = rng.choice(list(results))
    return f"({left} {operator} {right})", Fraction(results[operator])


@pytest.mark.parametrize("kind", ["nat", "int", "real"])
def test_z3_agrees_with_exact_arithmetic(kind):
    rng = random.Random(kind)
    for _ in range(15):
        term, value = random_term(rng, kind, 3)
        right, wrong = (f"x * {value.denominator} = {value.numerator + slip}" for slip in (0, 1))
        assert labels(f'assumes "x = {term}" shows "True"', right, wrong) == [True, False], term


@pytest.mark.parametrize(
    ("statement", "steps", "expected"),
    [
        ('assumes "(x::nat) + y = 4" shows "x <= 4"', ["x = 1", "y = 3", "thus ?thesis"], [False, True, True]),
        ('assumes "x = 4" "y = x - 6" shows "True"', ["x + 1 = 5", "y = 0"], [True, None]),
        ('assumes "y = x - 6" "x = z" "(z::nat) = 4" shows "True"', ["y = 0"], [True]),
        ('assumes "(x::real) = sqrt 4" "(y::nat) = 1" shows "x = 2"', ["x = 2", "y = 1", "y = 2"], [None, True, False]),
        ('fixes x y :: real assumes "x = 4" shows "True"', ["y = sqrt x", "y = 2", "x = 5"], [None, None, False]),
        (VALUES, ["m + n = 3 + 5", 'also have "\\<dots> = 8"', 'also have "... = 9"'], [True, True, False]),
        (VALUES, ["n > m", "... = 5"], [True, None]),
        ('assumes "(m::nat) = 3" shows "m = 3"', ["m + 1 = 4", "thus ?thesis", "... = 3"], [True, True, True]),
        ('assumes "(x::int) = hd [-9]" "(m::nat) = 3" shows "True"', ["x + m >= m"], [None]),
        (VALUES, ["(x::int) = hd [-9]", "x + m >= m"], [None, None]),
        (VALUES, ['have "m = 3"\nthen have "n = 4"', 'have a: "m = 3" and "n = 4"'], [False, True]),
        (VALUES, ['define k :: nat where "k = m + n"', "k = 8", "k = 9"], [None, True, False]),
        (VALUES, ['obtain m :: nat where "m = 9"', "m = 3"], [None, None]),
        (VALUES, ["m = 3", 'assume "m = 4"', "m = 4"], [True, None, None]),
        (VALUES, ["proof -", "m = 3", "proof -", "m = 4", "qed"], [None, True, None, None, None]),
        (VALUES, ['have "m = 3" proof - have "n = 1" sorry show ?thesis sorry qed', "n = 1"], [None, False]),
        (VALUES, ["m = 3", 'have "m = 4'], [True, None]),
    ],
)
def test_what_a_claim_may_assume(statement, steps, expected):
    assert labels(statement, *steps) == expected


def test_a_misspelt_claim_is_not_lost():
    trace = check({"theory": THEORY.replace("then have", "then hav")})
    assert trace.labels == (True, None, None) and "then hav" in trace.steps[1]
    trace = check({"theory": THEORY.replace("then have", "hav").replace("sledgehammer", "by auto")})
    assert trace.labels == (None, None) and 'hav "pens = 13"' in trace.steps[0]
    trace = check({"theory": THEORY.replace("thus ?thesis", 'thuss "pens = 14"')})
    assert trace.labels == (True, None) and "pens = 14" in trace.steps[1]


def test_a_defined_name_is_not_taken_for_a_variable():
    text = 'definition dozen :: nat where "dozen = 12"\nlemma "dozen = (12::nat)" proof - show ?thesis sorry qed'
    trace = check({"theory": text})
    assert trace.labels == (None,) and trace.problem.startswith("definition dozen")


@pytest.mark.parametrize(
    ("before", "claim"),
    [
        ('definition debt :: int where "debt = -5"', "debt + m >= m"),
        ('lemma "True" by simp\nlocale shop = fixes k :: nat assumes "k = 2" begin', "k + m = 5"),
        ('lemma "True" by simp\nlocale shop = fixes k :: int assumes "k = -2" begin', "k + m >= m"),
    ],
)
def test_what_comes_before_a_theorem_is_not_guessed_at(before, claim):
    text = f'{before}\nlemma assumes "(m::nat) = 3" shows "True" proof - have "{claim}" sorry qed'
    assert check({"theory": text}).labels == (None,)


def test_claims_that_hold_only_by_contradiction_are_marked():
    steps = ["m + n = 9", "m + n + 1 = 10", "m = 3", "n = 100"]
    assert labels(VALUES, *steps) == [False, True, True, True]
    assert labels(VALUES, *steps, vacuous="unknown") == [False, True, True, None]


def test_a_claim_that_z3_cannot_decide_in_time_is_unlabelled():
    hard = "x * x * x + y * y * y ~= z * z * z"
    assert labels('fixes x y z :: nat assumes "x > 0" "y > 0" shows "True"', "x >= 1", hard, seconds=1) == [True, None]


def test_a_file_may_hold_several_theorems(cli, tmp_path):
    (tmp_path / "many.thy").write_text(f'{THEORY}lemma "1 < (2::nat)" by simp\n{THEORY}')
    result = cli("label", "isabelle", tmp_path)
    assert [(row["id"], row["problem"]) for row in rows(result)] == [("many:1", STATEMENT), ("many:14", STATEMENT)]
    assert "theorems skipped as without steps: 1" in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "there is no `theorem` or `lemma`"),
        (f"(* é *) {THEORY}".encode("latin-1"), "it is not UTF-8 text"),
        (THEORY.removesuffix("qed\n").encode(), "the proof that opens on line 6 has no `qed`"),
        (b"(*" * 100_000, "the comment that opens on line 1 is never closed"),
        (b'\nlemma "x', "the quotation that opens on line 2 is never closed"),
        (b"lemma shows x = 1 proof - qed", "the theorem on line 1 must be"),
        (THEORY.replace("assumes", "assume").encode(), "the theorem on line 1 must be"),
        (STATEMENT.encode(), "no theorem has a `proof ... qed`"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(cli, tmp_path, content, message):
    (tmp_path / "bad.thy").write_bytes(content)
    result = cli("label", "isabelle", tmp_path / "bad.thy")
    assert result.code == 2 and f"bad.thy: {message}" in result.err
    assert "invalid files skipped: 1" in cli("label", "isabelle", tmp_path, "--on-invalid", "skip").err


def test_a_policy_formalises_informal_solutions(cli, tmp_path):
    row = {"id": "q", "question": "How many pens?", "response": "3 * 4 = 13", "gold_answer": 12}
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [row])
    assert "To formalise an informal solution, give --policy" in cli("label", "isabelle", path).err
    continued = THEORY.removeprefix(formalise.OPENING)
    replies = iter([f"{continued}\nThat's it", f"Sure:\n```\n{THEORY}```", (continued[:90], "length"), "No."])
    with stub_server.serve(lambda prompt, seed: next(replies)) as server:
        result = cli("label", "isabelle", path, "--policy", server.url, "--samples", 4, "--workers", 1)
    assert server.requests[-1]["messages"][0]["content"].endswith("Problem: How many pens?\nSolution: 3 * 4 = 13")
    found = rows(result)
    assert [(row["problem"], row["steps"], row["labels"]) for row in found] == [
        (STATEMENT, STEPS, [True, False, True])
    ] * 2
    assert (found[0]["informal_solution"], found[0]["gold_answer"]) == ("3 * 4 = 13", "12")
    assert "dropped as cut off: 1" in result.err and "dropped as no proof: 1" in result.err


def test_the_prompts_examples_get_the_labels_that_they_teach():
    examples = formalise.prompt("p", "s").split(formalise.OPENING)[1:]
    found = [check({"theory": formalise.OPENING + text.partition("Problem:")[0]}).labels for text in examples]
    assert found == [(True, True, True), (False, True, True)]


def test_the_theory_that_isabelle_is_given():
    text = THEORY.replace("by simp", "ML_val \\<open>OS.Process.exit\\<close> sorry").replace("= 3 * 4", "\u2264 12")
    text = text.replace('"pens = 13" ML', '"pens = 13" using assms ML')
    files = program.session(read_theory(f'theory T imports "HOL-Number_Theory.Cong" begin {text} end')[0], "S", 2000)
    assert files["ROOT"].splitlines() == [
        "session S = HOL +",
        "  options [quick_and_dirty, document = false, threads = 1]",
        '  sessions "HOL-Library" "HOL-Number_Theory"',
        "  theories Claims",
    ]
    assert files["Claims.thy"].splitlines() == [
        "theory Claims",
        '  imports "Judge" "HOL-Number_Theory.Cong"',
        "begin",
        "",
        "theorem",
        '  assumes "(boxes::nat) = 3" "(pens::nat) = boxes * 4"',
        '  shows "pens = 13"',
        "proof -",
        '  have step_0_0: "pens \\<le> 12" using assms',
        '    ML_val \\<open>Judge.run "verdict_0_0" 2000 @{Isar.state}\\<close>',
        "    sorry",
        '  have step_1_0: "pens = 13" using assms step_0_0',
        '    ML_val \\<open>Judge.run "verdict_1_0" 2000 @{Isar.state}\\<close>',
        "    sorry",
        '  have step_2_0: "?thesis" using assms step_0_0 step_1_0',
        '    ML_val \\<open>Judge.run "verdict_2_0" 2000 @{Isar.state}\\<close>',
        "    sorry",
        "  oops",
        "end",
    ]


def test_a_term_cannot_end_its_quotes():
    (theorem,) = read_theory('lemma "True" proof - have \\<open>x" ML "1\\<close> sorry qed')
    assert 'have step_0_0: "x ?  ML  ? 1"' in program.session(theorem, "S", 1)["Claims.thy"]


@pytest.mark.parametrize(
    ("written", "status", "output", "expected"),
    [
        (
            ["valid auto\n", "invalid quickcheck\n", "unknown\n"],
            0,
            "",
            [(True, None), (False, "does_not_follow"), (None, "undecided")],
        ),
        (["valid (auto simp: field_simps)\n", "inva"], 0, "", [(True, None), (None, "crash"), (None, "crash")]),
        (["valid auto\n"], 1, "S FAILED\n*** Type unification failed\n", [(None, "rejected_by_isabelle")] * 3),
        (["invalid auto\n"], 137, "", [(None, "crash")] * 3),
    ],
)
def test_reading_isabelles_output(tmp_path, written, status, output, expected):
    for step, text in enumerate(written):
        (tmp_path / f"verdict_{step}_0").write_text(text)
    verdicts = program.read_verdicts(read_theory(THEORY)[0], tmp_path, status, output)
    assert [(verdict.valid, verdict.cause) for verdict in verdicts] == expected
    assert ("Type unification failed" in verdicts[-1].detail) == (status == 1)


STAND_IN = """
import pathlib, re, sys, time
if sys.argv[1] == "version":
    sys.exit(print("Stand-in"))
folder = pathlib.Path(sys.argv[sys.argv.index("-D") + 1])
theory = (folder / "Claims.thy").read_text()
time.sleep(600 * ("slow" in theory))
for name, verdict in zip(re.findall(r"verdict_\\w+", theory), ["valid simp", "invalid arith", "unknown"]):
    (folder / name).write_text(verdict + "\\n")
"""


def test_the_isabelle_engine_with_a_stand_in_for_the_program(cli, tmp_path, monkeypatch):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"theory": THEORY}, {"theory": THEORY.replace("pens", "slow")}])
    monkeypatch.setenv("PATH", str(tmp_path))
    words = ["label", "isabelle", path, "--engine", "isabelle", "--time-limit", 3, "--workers", 2]
    assert "needs the `isabelle` program on the PATH" in cli(*words).err
    (tmp_path / "isabelle").write_text(f"#!{sys.executable}{STAND_IN}")
    (tmp_path / "isabelle").chmod(0o755)
    result = cli(*words)
    quick, slow = rows(result)
    assert (quick["labels"], quick["labelling"]["isabelle"]) == ([True, False, None], "Stand-in")
    assert slow["labels"] == [None] * 3 and "items timed out: 1" in result.err


@pytest.mark.skipif(shutil.which("isabelle") is None, reason="Isabelle is not installed")
def test_the_real_isabelle(cli, tmp_path):
    (tmp_path / "pens.thy").write_text(THEORY)
    (row,) = rows(cli("label", "isabelle", tmp_path, "--engine", "isabelle"))
    assert row["labels"] == [True, False, True], row["labelling"]
