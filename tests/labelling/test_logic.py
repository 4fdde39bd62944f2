import itertools
import json
import random

import pytest

from prmtrain.labelling.logic import generate
from prmtrain.labelling.logic.formulas import entails, read_formula
from prmtrain.labelling.logic.labeller import Generation, Logic
from prmtrain.labelling.logic.proofs import read_problem
from prmtrain.labelling.solvers.grammar import MAX_NESTING, Unreadable
from prmtrain.labelling.solvers.smt import Prover
from prmtrain.types import Trace
from tests.support import stub_server, tiny
from tests.support.proofs import CHAIN, problem

pytestmark = pytest.mark.slow

CLASH = problem("¬{A}", "{A} -> {B}", "¬{B}")


def check(text, *steps, gold=None, **settings):
    *_, result = Logic(**settings).label(Trace(text, steps, gold_answer=gold), 0)
    return result.traces[0]


def labels(*arguments, **settings):
    return list(check(*arguments, **settings).labels)


def rows(result):
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_fovers_example(cli, real_data):
    path = real_data / "fover/readme_formal_logic_row.jsonl"
    (row,) = rows(cli("label", "logic", path))
    assert row["labels"] == [False, True, True]
    assert (row["answer"], row["gold_answer"], row["correct"]) == ("PROVED", "UNKNOWN", False)
    result = cli("label", "logic", path, "--verdict", "gold")
    assert rows(result)[0]["labels"] == [False, True, False]
    assert "input labels changed: 1" in result.err


def random_formula(rng, depth, atoms, variable=None):
    """Its text, and its truth in a world: a dict of atoms, the individuals, and the one that x stands for."""
    if depth == 0 or rng.random() < 0.15:
        atom = rng.choice(atoms)
        if variable is None:
            return atom, lambda world, things, x: world[atom]
        subject = "x" if variable and rng.random() < 0.8 else "{a}"
        return atom + subject, lambda world, things, x: world[atom + (x if subject == "x" else subject)]
    operator = rng.choice(["¬", "&", "v", "->", "<->", *([] if variable is None else ["(x)", "(Ex)"])])
    left, first = random_formula(rng, depth - 1, atoms, operator.startswith("(") or variable)
    if operator == "¬":
        return f"¬{left}", lambda *at: not first(*at)
    if operator.startswith("("):
        over = all if operator == "(x)" else any
        return f"({operator}: {left})", lambda world, things, x: over(first(world, things, each) for each in things)
    right, second = random_formula(rng, depth - 1, atoms, variable)
    table = {"&": min, "v": max, "->": lambda a, b: b or not a, "<->": lambda a, b: a == b}[operator]
    return f"({left} {operator} {right})", lambda *at: table(first(*at), second(*at))


def worlds(atoms, quantified):
    if not quantified:
        for values in itertools.product([False, True], repeat=len(atoms)):
            yield dict(zip(atoms, values, strict=True)), [], None
        return
    # Without equality, all that matters of a world is which kinds of individual it has.
    kinds = list(itertools.product([False, True], repeat=len(atoms)))
    for size in range(len(kinds)):
        for named, others in itertools.product(kinds, itertools.combinations(kinds, size)):
            things = {"{a}": named} | {f"#{at}": kind for at, kind in enumerate(others)}
            yield (
                {atom + name: kind[at] for name, kind in things.items() for at, atom in enumerate(atoms)},
                things,
                None,
            )


@pytest.mark.parametrize(("atoms", "quantified", "cases"), [("ABCD", False, 400), ("AB", True, 100)])
def test_the_checker_agrees_with_truth_tables_and_its_counter_models_hold(atoms, quantified, cases):
    rng, atoms, prover, valid = random.Random(0), [f"{{{atom}}}" for atom in atoms], Prover(600), 0
    for _ in range(cases):
        formulas = [random_formula(rng, 3, atoms, False if quantified else None) for _ in range(rng.randint(1, 4))]
        *premises, conclusion = [read_formula(text) for text, _ in formulas]

        def refutes(world, formulas=formulas):
            return all(truth(*world) for _, truth in formulas[:-1]) and not formulas[-1][1](*world)

        verdict = entails(prover, premises, conclusion)
        assert verdict.valid == (not any(map(refutes, worlds(atoms, quantified)))), formulas
        valid += verdict.valid
        if not verdict.valid:
            things = {atom[3:] for atom in verdict.counter_model}
            assert refutes((verdict.counter_model, things, None)), formulas
    assert 0.15 < valid / cases < 0.85


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("¬{A} & {B} v {C} -> {D}", "(((¬{A}) & {B}) v {C}) -> {D}"),
        ("{A} v {B} & {C}", "{A} v ({B} & {C})"),
        ("{A} -> {B} -> {C}", "{A} -> ({B} -> {C})"),
        ("(x): {A}x -> {B}x", "(y): ({A}y -> {B}y)"),
        ("¬(x): {A}x v {B}x", "(Ex): (¬{A}x & ¬{B}x)"),
        ("{C} & (Ex): {A}x v {B}x", "{C} & ((Ex): ({A}x v {B}x))"),
        ("((Ex): {A}x) -> {B}", "(x): ({A}x -> {B})"),
        ("~{A}\u2227{B}\u2192#F#", "{A}v¬{B}"),
    ],
)
def test_priorities_and_scopes(text, meant):
    assert entails(Prover(60), [], read_formula(f"({text}) <-> ({meant})")).valid


def test_nesting_has_a_limit():
    assert entails(Prover(60), [read_formula("¬" * MAX_NESTING + "{A}")], read_formula("{A}")).valid
    assert read_formula("(" * 4000 + "{A}" + ")" * 4000) == read_formula("{A}")
    for text in ("¬" * (MAX_NESTING + 1) + "{A}", "{A} -> " * 1000 + "{A}", "(" * 10**6):
        with pytest.raises(Unreadable, match=r"nest more than 100|longer than"):
            read_formula(text)
    doubling = [f"int{at} -> int{at + 1}: int{at} & int{at}" for at in range(1, 40)]
    assert labels(CHAIN, "fact1 -> int1: {A}", *doubling)[-1] is None


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["fact1 & fact2 -> int1: {B};", "int1 & fact3 -> hypothesis"], [True, True]),
        (["fact2 -> int1: {B}", "int1 & fact3 -> hypothesis"], [False, True]),
        (["fact1 & fact2 & fact3 -> ¬hypothesis"], [False]),
        (["fact12 -> int1: {A}"], [False]),
        (["fact1 & fact12 -> int1: {A}"], [False]),
        (["int1 -> int1: {A}"], [False]),
        (["int2 -> int1: {A}", "fact1 -> int2: {A}"], [False, True]),
        (["hypothesis -> hypothesis"], [False]),
        (["fact1 -> int1: int7"], [False]),
        (
            ["fact1 & fact2 -> int1: {B}; int1 & fact3 -> int2: {C}", "int2 -> int3: {C}; int3 -> int4: {D}"],
            [True, False],
        ),
        (["fact1 & fact2 -> int1: {B}\nint1 & fact3 -> int2: {D}\nv {C}"], [True]),
        (["void -> int1: {Z} v ¬{Z}", "void -> int2: {Z}"], [True, False]),
        (["fact1 -> int1: {A} &", "int1 -> int2: {A}", "int2 -> int3: {A}"], [None, None, True]),
        (["So int1: {B} holds", "int1 -> int2: {B}", ""], [None, None, None]),
    ],
)
def test_a_step_has_only_the_premises_that_it_cites(steps, expected):
    assert labels(CHAIN, *steps) == expected


ASSUMED = ["void -> assump1: {A}", "assump1 & fact1 -> int1: {B}"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["int1 & fact2 -> int2: #F#", "[assump1] & int2 -> hypothesis", "The final answer is PROVED"], [True] * 3),
        (["[assump1] & int1 & fact2 -> hypothesis"], [True]),
        (["[assump1] & int1 -> int2: {A} -> {B}", "int2 & fact2 -> hypothesis"], [True, True]),
        (["[assump1] & int1 -> int2: {B}"], [False]),
        (["[assump1] & int1 -> hypothesis"], [False]),
        (["[assump2] & int1 -> int2: {A} -> {B}"], [False]),
        (["int1 -> int2: #F#"], [False]),
        (["int1 & fact2 -> hypothesis"], [False]),
        (["int1 & fact2 -> int2: ¬{A}", "The final answer is PROVED"], [True, False]),
        (["[assump1] & int1 -> int2: {A} -> {B}", "int1 -> int3: {B}", "int3 -> int4: {B}"], [True, False, True]),
        (
            [
                "void -> assump2: {C}",
                "assump2 & int1 -> int2: {B} & {C}",
                "[assump2] & int2 -> int3: {C} -> ({B} & {C})",
                "[assump1] & int3 -> int4: {C} -> {B}",
            ],
            [True, True, True, False],
        ),
    ],
)
def test_assumptions(steps, expected):
    assert labels(CLASH, *ASSUMED, *steps) == [True, True, *expected]


def test_discharging_an_assumption_that_could_not_be_read_is_unknown():
    steps = ["Suppose assump1: {A}", "assump1 & fact1 -> int1: {B}", "[assump1] & int1 -> int2: {B}"]
    assert labels(CLASH, *steps) == [None, None, None]


@pytest.mark.parametrize(
    ("steps", "following"),
    [
        (["fact1 -> hypothesis"], [True, False, False]),
        (["fact1 -> int1: ¬{C} & {D}"], [False, True, False]),
        (["fact1 & fact2 -> int1: {B}"], [False, False, True]),
        ([], [False, False, True]),
        (["fact1 -> int1: {C}", "fact1 -> ¬hypothesis"], [False, True, False]),
        (["fact1 -> hypothesis", "fact1 -> int1: {D}", "fact1 -> int2: ¬{D}"], [True, False, False]),
        (["fact1 -> int1: ?"], [None, None, None]),
    ],
)
def test_the_final_answer(steps, following):
    endings = [f"The final answer is {answer}" for answer in ("PROVED", "DISPROVED", "UNKNOWN")]
    assert [labels(CHAIN, *steps, end)[-1] for end in endings] == following
    assert [labels(CHAIN, *steps, end, verdict="gold")[-1] for end in endings] == [True, False, False]
    assert [labels(CHAIN, *steps, end, verdict="gold", gold="UNKNOWN")[-1] for end in endings] == [False, False, True]


def test_contradictory_facts_have_no_gold_answer():
    trace = check(
        problem("{B}", "{A}", "¬{A}"), "fact1 & fact2 -> hypothesis", "The final answer is PROVED", verdict="gold"
    )
    assert (trace.labels, trace.gold_answer, trace.correct) == ((True, None), None, None)


def test_a_step_that_runs_out_of_time_is_unlabelled_and_the_next_is_checked():
    holes = range(13)
    housed = [f"({' v '.join(f'{{{bird}_{hole}}}' for hole in holes)})" for bird in range(14)]
    alone = [
        " & ".join(f"¬({{{a}_{hole}}} & {{{b}_{hole}}})" for a, b in itertools.combinations(range(14), 2))
        for hole in holes
    ]
    text, cited = problem("{Z}", " & ".join(housed), *alone), " & ".join(f"fact{at}" for at in range(1, 15))
    trace = Trace(text, [f"{cited} -> int1: #F#", "int1 -> hypothesis"], gold_answer="PROVED")
    *_, result = Logic(seconds=1).label(trace, 0)
    assert result.traces[0].labels == (None, True)
    assert result.counts == {"steps_unknown_time_out": 1}


@pytest.mark.parametrize(("depth", "error_rate"), [(1, 0.5), (4, 0.0), (6, 0.4), (30, 0.2)])
def test_generated_proofs_are_wrong_exactly_where_an_error_was_put(depth, error_rate):
    labeller, answers, kinds = Logic(generation=Generation((depth, depth), error_rate, 3)), set(), set()
    for seed in range(30 if depth < 30 else 8):
        *_, result = labeller.label(seed, seed)
        (trace,) = result.traces
        errors = {error["step"]: error["kind"] for error in trace.extra["labelling"]["injected_errors"]}
        assert list(trace.labels) == [step not in errors for step in range(depth + 1)]
        assert trace.gold_answer is not None and (errors or trace.correct)
        answers.add(trace.answer)
        kinds.update(errors.values())
    assert len(answers) == 3 or depth == 30
    assert len(kinds) >= 6 if error_rate else not kinds


def test_the_output_depends_on_the_seed_and_not_on_the_workers(cli):
    def run(seed, workers):
        return rows(cli("label", "logic", "--generate", 20, "--seed", seed, "--workers", workers))

    first = run(1, 1)
    assert first == run(1, 2)
    assert not {row["problem"] for row in first} & {row["problem"] for row in run(2, 1)}


def test_sampling_from_a_policy(cli, tmp_path):
    replies = iter(
        [
            "fact1 & fact2 -> int1: {B};\nint1 -> hypothesis;\n\n$proof_label$: PROVED\n\n$hypothesis$: {Q}",
            ("fact1 & fact2 -> in", "length"),
            "I would rather not.",
        ]
    )
    row = {"hypothesis_formula": "{C}", "facts_formula": "fact1: {A} fact2: {A} -> {B}", "proof_label": "UNKNOWN"}
    path = tiny.write_jsonl(tmp_path / "fld.jsonl", [row])
    with stub_server.serve(lambda prompt, seed: next(replies)) as server:
        result = cli("label", "logic", path, "--policy", server.url, "--samples", 3, "--workers", 1)
    (trace,) = rows(result)
    assert trace["problem"] == problem("{C}", "{A}", "{A} -> {B}")
    assert trace["problem"] in server.requests[-1]["messages"][0]["content"]
    assert trace["steps"] == ["fact1 & fact2 -> int1: {B}", "int1 -> hypothesis", "The final answer is PROVED"]
    assert (trace["labels"], trace["correct"]) == ([True, False, True], False)
    assert "dropped as cut off: 1" in result.err and "dropped with no proof label: 1" in result.err


def test_the_prompts_examples_are_right():
    _, *examples, asked = generate.prompt(f"Some task.\n\n{CHAIN}").split("$hypothesis$")
    assert f"$hypothesis${asked}" == CHAIN and len(examples) == 3
    for example in examples:
        text, _, reply = f"$hypothesis${example}".partition(generate.OPENING)
        assert all(labels(text, *generate.read_reply(reply), verdict="gold"))


def test_a_problem_may_be_laid_out_freely():
    assert read_problem(
        "$facts$: fact1: {A} fact2 : {A} -> {B}\r\nfact3:{B}->{C}\r\n$hypothesis$: {C}"
    ) == read_problem(CHAIN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": "What is 2 + 2?"}, "must have one `$hypothesis$:`"),
        ({"problem": problem("{A}", "it rains")}, "fact1, 'it rains', is not an FLD formula"),
        ({"problem": problem("{A}", "{A}") + "\nfact1: {B}"}, "has fact1 twice"),
        ({"problem": problem("fact1", "{A}")}, "the hypothesis, 'fact1', is not an FLD formula"),
        ({"solution_steps": None}, "give --policy"),
        ({"solution_steps": []}, "there are no steps"),
        ({"solution_steps": [7]}, "step 0 must be a string"),
        ({"gold_answer": "maybe"}, "it must be PROVED"),
    ],
)
def test_a_bad_row_is_named(cli, tmp_path, change, message):
    good = {"problem": CHAIN, "solution_steps": ["fact1 -> int1: {A}"]}
    result = cli("label", "logic", tiny.write_jsonl(tmp_path / "rows.jsonl", [good, good | change]))
    assert result.code == 2 and "rows.jsonl, line 2: " in result.err and message in result.err


def test_bad_rows_can_be_skipped_and_other_fields_pass_through(cli, tmp_path):
    good = {"id": 7, "problem": CHAIN, "steps": ["fact1 -> int1: {A}", "hm"], "source": "mine", "messages": []}
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "?"}, good])
    result = cli("label", "logic", path, "--on-invalid", "skip")
    (row,) = rows(result)
    assert (row["id"], row["labels"], row["source"], "messages" in row) == (7, [True, None], "mine", False)
    assert "invalid rows skipped: 1" in result.err and "steps unknown unreadable: 1" in result.err


@pytest.mark.parametrize(
    "words", ["", "x.jsonl --generate 1", "x.jsonl --depth 2", "--generate 1 --samples 2", "--generate 1 --depth 3-2"]
)
def test_flags_that_do_not_fit(cli, words):
    result = cli("label", "logic", *words.split())
    assert result.code == 2 and "no such file" not in result.err


def test_a_missing_solver_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("prmtrain.labelling.base.find_spec", lambda name: None)
    for words in (["logic", "--generate", 1], ["isabelle", "a.thy"]):
        result = cli("label", *words)
        assert result.code == 2 and 'pip install ".[z3]"' in result.err
