import json
import math
import random
import re
from collections import Counter

import pytest

from prmtrain.errors import InputError
from prmtrain.labelling.planning import bundled
from prmtrain.labelling.planning.labeller import Planning, read_instance
from prmtrain.labelling.planning.planner import RATINGS
from prmtrain.labelling.planning.task import read_action
from prmtrain.labelling.planning.text import MAX_DEPTH
from tests.support import tiny

pytest.importorskip("unified_planning")

from prmtrain.labelling.planning.parse import parse_task
from tests.support.plans import Exhaustive, compare_with_exhaustive_search, planbench_rows

pytestmark = pytest.mark.slow

BLOCKS, BRIDGES = bundled.domain_text("blocks"), bundled.domain_text("bridges")
SWAP = """(define (problem swap) (:domain blocks) (:objects a b)
  (:init (on a b) (ontable b) (clear a) (handempty)) (:goal (on b a)))"""
SWAP_PLAN = ["(unstack a b)", "(put-down a)", "(pick-up b)", "(stack b a)"]
# From s the goal is one stone bridge away. By x it is two, from y the way leads back, and from t there is none.
ISLANDS = """(define (problem islands) (:domain bridges) (:objects s g x y t - island)
  (:init (walker-on s) (stone s g) (stone s x) (stone x g) (stone s y) (stone y s) (rope s t) (rope t s))
  (:goal (walker-on g)))"""
# Conditional effects, quantifiers, equality, a constant, and costs that may be 0.
LAMPS = """(define (domain lamps) (:requirements :adl :action-costs) (:types lamp) (:constants main - lamp)
  (:predicates (lit ?l - lamp) (wired ?a ?b - lamp) (broken ?l - lamp) (done))
  (:functions (total-cost) (effort ?l - lamp))
  (:action flip :parameters (?l - lamp) :precondition (not (broken ?l))
    :effect (and (increase (total-cost) (effort ?l)) (when (lit ?l) (not (lit ?l))) (when (not (lit ?l)) (lit ?l))
                 (forall (?o - lamp) (when (wired ?l ?o) (not (lit ?o))))))
  (:action smash :parameters (?l - lamp) :precondition (and (not (= ?l main)) (exists (?o - lamp) (lit ?o)))
    :effect (and (broken ?l) (not (lit ?l))))
  (:action finish :parameters () :precondition (forall (?l - lamp) (imply (not (= ?l main)) (lit ?l)))
    :effect (and (done) (increase (total-cost) 2))))"""
HALL = """(define (problem hall) (:domain lamps) (:objects a b - lamp)
  (:init (wired a b) (= (total-cost) 0) (= (effort a) 1) (= (effort b) 3) (= (effort main) 0))
  (:goal (or (done) (and (broken a) (lit b) (lit main)))) (:metric minimize (total-cost)))"""


def results(domain, problem, steps=None, **settings):
    item = read_instance({"domain": domain, "problem": problem, "steps": steps}, None)
    return list(Planning(**settings).label(item, 0))


def rated(domain, problem, steps, **settings):
    (trace,) = results(domain, problem, steps, **settings)[-1].traces
    return trace


def test_ratings_agree_with_exhaustive_search(tmp_path):
    rng, pairs = random.Random(0), Counter()
    generated = [(bundled.domain_text(name), bundled.generate(name, 4, rng)) for name in bundled.GENERATORS]
    for domain, problem in [*generated, (BRIDGES, ISLANDS), (LAMPS, HALL)]:
        pairs += compare_with_exhaustive_search(domain, problem, tmp_path, rng, walks=3)
    assert set(pairs) == {(name, name) for name in RATINGS}


@pytest.mark.parametrize(
    ("steps", "labels", "correct"),
    [
        (["(cross-stone s g)"], [1.0], True),
        (["(cross-stone s x)", "(cross-stone x g)"], [0.75, 1.0], True),
        (["(cross-stone s y)", "(cross-stone y s)"], [0.5, 1.0], False),
        (["(cross-rope s t)", "(cross-rope t s)", "(cross-stone s g)"], [0.25, 0.0, None], False),
        (["(cross-stone s g)", "(cross-stone s g)"], [1.0, 0.0], False),  # the goal holds, but the plan goes on
    ],
)
def test_the_five_ratings(steps, labels, correct):
    trace = rated(BRIDGES, ISLANDS, steps)
    assert (list(trace.labels), trace.correct) == (labels, correct)


def test_what_is_known_before_any_search_comes_first():
    first = results(BLOCKS, SWAP, ["(unstack a b)", "(pick-up b)"])[0].traces[0]
    assert (first.labels, first.correct) == ((None, 0.0), False)
    assert first.extra["labelling"]["not_executable"] == "it needs (handempty)"


def test_a_planner_that_fails_gives_no_label(monkeypatch):
    monkeypatch.setattr("prmtrain.labelling.planning.planner._program", lambda: "false")
    with pytest.raises(RuntimeError, match="ended with code 1"):
        rated(BLOCKS, SWAP, SWAP_PLAN)


def test_effects_and_costs_beyond_strips():
    assert rated(LAMPS, HALL, ["(flip a)", "(flip b)", "(finish)"]).correct
    assert rated(LAMPS, HALL, ["(flip b)", "(flip a)", "(finish)"]).labels[-1] == 0  # flipping a puts b out
    cheapest = rated(LAMPS, HALL, ["(flip main)", "(smash a)", "(flip b)"])
    assert (cheapest.labels, cheapest.correct) == ((1.0,) * 3, True)
    assert "lit(?o) for every lamp ?o if wired(?l, ?o). Costs effort(?l)." in cheapest.problem


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("(fly a)", "the domain has no action fly"),
        ("(unstack a)", "unstack takes 2 arguments"),
        ("(unstack a z)", "there is no object z"),
        ("(unstack a b", "it is not written as an action"),
        ("", "it is not written as an action"),
    ],
)
def test_a_malformed_action_is_not_executable(step, reason):
    task = parse_task(BLOCKS, SWAP)
    assert task.obstacle(task.initial, read_action(step)) == reason


@pytest.mark.parametrize(
    "text", ["(Stack A  b)", " stack a b ", "3: (stack a b) [1]", "( stack a b ) ; (done)", "; next\n(stack a b)"]
)
def test_spellings_of_an_action(text):
    assert read_action(text) == ("stack", "a", "b")


def test_comments_are_no_steps_and_prose_is_a_wrong_one():
    result = results(BLOCKS, SWAP, ["", *SWAP_PLAN, "; cost = 4"])[-1]
    assert (result.traces[0].correct, result.counts["blank_or_comment_steps_left_out"]) == (True, 2)
    trace = rated(BLOCKS, SWAP, ["Let me think."])
    assert (trace.steps, trace.labels) == (("Let me think.",), (0.0,))


def test_a_comment_hides_only_its_own_line():
    assert rated(BLOCKS, SWAP, ["; first\n(unstack a b)", "(put-down a) ; then\n(fly)"]).labels == (1.0, 0.0)


def test_a_misspelt_action_does_not_read_like_the_real_one():
    trace = rated(BLOCKS, SWAP, ["(put_down a)", "(put-down a)"], templates={})
    assert trace.steps == ("Put_down a.", "Put down a.")


def test_every_object_is_of_type_object_and_names_may_be_shared():
    domain = """(define (domain d) (:requirements :typing) (:types cup - thing) (:predicates (wash ?x))
      (:action wash :parameters (?x) :precondition () :effect (wash ?x)))"""
    problem = "(define (problem p) (:domain d) (:objects cup - cup mug) (:init) (:goal (wash mug)))"
    assert rated(domain, problem, ["(wash mug)"]).correct


def test_an_empty_list_is_a_plan():
    unsolved, solved = rated(BLOCKS, SWAP, []), rated(BLOCKS, SWAP.replace("(on b a)", "(on a b)"), [])
    assert [(trace.labels, trace.correct) for trace in (unsolved, solved)] == [((0.0,), False), ((1.0,), True)]


def test_an_unsolvable_problem_has_only_dead_ends_and_no_tree():
    for goal in ("(and (on a b) (on b a))", "(on a a)"):
        problem = SWAP.replace("(on b a)", goal)
        assert rated(BLOCKS, problem, SWAP_PLAN[:2]).labels == (0.25, 0.25)
    (result,) = results(BRIDGES, ISLANDS.replace("(walker-on g)", "(stone g s)"))
    assert (list(result.traces), result.counts) == ([], {"problems_dropped_as_unsolvable": 1})


def test_with_no_steps_candidates_branch_off_an_optimal_plan():
    plan, *branches = results(BLOCKS, SWAP, candidates=2)[-1].traces
    assert (plan.extra["labelling"]["actions"], plan.labels, plan.correct) == (SWAP_PLAN, (1.0,) * 4, True)
    assert Counter(len(trace.steps) for trace in branches) == {1: 2, 2: 2, 3: 2, 4: 2}
    assert len({trace.steps for trace in branches}) == 8
    for trace in branches:
        *prefix, last = trace.steps
        assert tuple(prefix) == plan.steps[: len(prefix)] and last != plan.steps[len(prefix)]
        assert not any(label is not None for label in trace.labels[:-1])
    assert {(trace.labels[-1], trace.correct) for trace in branches} == {(0.0, False), (0.5, None)}


def test_sentences_come_from_bundled_given_or_plain_templates():
    trace = rated(BLOCKS, SWAP, ["(pick-up b)", "(STACK b a)"], rules=False)
    assert trace.steps == ("Pick up b from the table.", "Stack b on a.")
    assert trace.problem == (
        "Objects: a, b.\nAt the start: a is clear; the hand is empty; a is on b; b is on the table.\n"
        "Goal: b is on a.\nFind the shortest plan."
    )
    own = {"actions": {"Stack": "On {lower} goes {0}."}}
    trace = rated(BLOCKS, SWAP, ["(pick-up b)", "(stack b a)"], templates=own)
    assert trace.steps == ("Pick up b.", "On a goes b.")
    assert "- On ?lower goes ?block. Needs: holding(?block); clear(?lower). Makes true: handempty;" in trace.problem


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        ({"stack": "Stack {0}."}, "must use the parameters of stack"),
        ({"stack": "{0} {1} {2}"}, "must use the parameters of stack"),
        ({"stak": "{0} {1}"}, "the domain lacks; it has 'stack'"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(actions, cause):
    with pytest.raises(InputError, match=cause):
        rated(BLOCKS, SWAP, [], templates={"actions": actions})


@pytest.mark.parametrize("name", bundled.GENERATORS)
def test_generated_problems_are_solvable_and_only_bridges_has_dead_ends(name):
    rng = random.Random(0)
    for size in (3, 4, 4):
        task = parse_task(bundled.domain_text(name), bundled.generate(name, size, rng))
        distance = Exhaustive(task).distance
        assert 0 < distance[task.initial] < math.inf
        assert (math.inf in distance.values()) == (name == "bridges")
    assert bundled.fitting_templates(task).actions.keys() == task.schemas.keys()


def test_correct_agrees_with_val(real_data):
    """A sample, since parsing is slow; the benchmark runs all 500."""
    rows = [row for at, row in enumerate(planbench_rows(real_data)) if at % (4 if row["correct"] else 20) == 0]
    verdicts = [parse_task(row["domain"], row["problem"]).valid(list(map(read_action, row["steps"]))) for row in rows]
    assert verdicts == [row["correct"] for row in rows]
    assert 0 < sum(verdicts) < len(verdicts)


def test_a_domain_with_subtypes_and_capitals(real_data):
    domain, problem = ((real_data / f"pddl/depots/{name}.pddl").read_text() for name in ("domain", "instance-2"))
    trace = rated(
        domain,
        problem,
        ["(Drive truck2 distributor0 depot0)", "(drive truck2 depot0 depot0)", "(drive hoist0 depot0 depot1)"],
    )
    assert (trace.labels, trace.steps[0]) == ((1.0, 0.5, 0.0), "Drive truck2, distributor0, depot0.")
    assert trace.extra["labelling"]["not_executable"] == "hoist0 is not of type truck"


def nested(depth):
    return SWAP.replace("(on b a)", "(or (holding a) (and (clear b) " * (depth // 2) + "(on b a)" + "))" * (depth // 2))


@pytest.mark.parametrize(
    ("domain", "problem", "cause"),
    [
        (SWAP, SWAP, "the domain must be PDDL text"),
        (BLOCKS, "problem.pddl", "the problem must be PDDL text"),
        (BLOCKS, SWAP[:-1], "never closes the `(` at its line 1"),
        (BLOCKS, SWAP + ")", "a `)` too many at its line 2"),
        (BLOCKS, SWAP.replace(" a b", " é b"), "PDDL is ASCII"),
        (BLOCKS, nested(100_000), f"nested more than {MAX_DEPTH} deep"),
        (BRIDGES, SWAP, "is for the domain 'blocks'"),
        (BLOCKS, SWAP.replace("(on b a)", "(on b z)"), "the problem cannot be read (Found invalid expression: z"),
        (BLOCKS.replace(":effect", ":efect"), SWAP, "the domain cannot be read"),
        (LAMPS.replace("(not (broken ?l))", "(> (effort ?l) 1)"), HALL, "numeric conditions"),
        (LAMPS.replace("main - lamp", "main - (either lamp)"), HALL, "uses `either`"),
        (LAMPS, HALL.replace("minimize", "maximize"), "a metric other than"),
        (LAMPS, HALL.replace("(effort a) 1", "(effort a) 1.5"), "not a whole number"),
        (LAMPS.replace("(and (done) ", "(and (done) (increase (total-cost) 1) "), HALL, "total-cost twice"),
        (LAMPS.replace("(not (lit ?o))", "(WHEN (lit ?o) (not (lit ?o)))"), HALL, "a `when` inside a `when`"),
    ],
    ids=range(15),
)
def test_bad_pddl_names_its_cause(domain, problem, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        rated(domain, problem, [])


def test_nesting_just_below_the_limit_is_read():
    assert rated(BLOCKS, nested(MAX_DEPTH - 3), ["(unstack a b)"]).labels == (1.0,)


def test_the_command_takes_rows_and_problem_files(cli, tmp_path):
    (domain := tmp_path / "domain.pddl").write_bytes(f"\ufeff; é\n{BLOCKS}".replace("\n", "\r\n").encode())
    (tmp_path / "swap.pddl").write_text(SWAP)
    (tmp_path / "torn.pddl").write_text(SWAP[:-1])
    row = {"id": 7, "problem": SWAP, "steps": SWAP_PLAN, "correct": False, "model": "m"}
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row, {"problem": SWAP.replace("(on b a)", "(under b a)")}])
    command = ["label", "planning", rows, tmp_path / "*.pddl", "--domain", domain, "--candidates", 1, "--workers", 1]
    stopped = cli(*command)
    assert stopped.code == 2 and "torn.pddl: the problem never closes" in stopped.err
    done = cli(*command, "--on-invalid", "skip")
    assert "rows.jsonl, line 2: the problem cannot be read" in done.err
    plan, *tree = map(json.loads, done.out.splitlines())
    assert {"id": 7, "labels": [1.0] * 4, "correct": True, "input_correct": False, "model": "m"}.items() <= plan.items()
    assert [trace["id"] for trace in tree] == [f"swap.pddl/{n}" for n in range(5)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give INPUT, or --generate"),
        (["a.pddl"], "Give --domain FILE"),
        (["a.pddl", "--domain", "block"], "not one of blocks, courier, bridges"),
        (["a.pddl", "--domain", "blocks"], "a.pddl: no such file"),
        (["a.pddl", "--generate", 1], "not both"),
        (["--generate", 1, "--domain", "own.pddl"], "no generator"),
        (["--generate", 1, "--size", 2], "from 3 to 26"),
        (["--generate", 1, "--templates", "absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_arguments(cli, arguments, cause):
    result = cli("label", "planning", *arguments)
    assert result.code == 2 and cause in result.err


@pytest.mark.parametrize("output", ["domain.txt", "words.yaml", "swap.pddl"])
def test_the_output_may_not_replace_an_input(cli, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    files = {"domain.txt": BLOCKS, "words.yaml": "actions: {}", "swap.pddl": SWAP}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = cli(
        "label", "planning", "*.pddl", "--domain", "domain.txt", "--templates", "words.yaml", "--output", output
    )
    assert result.code == 2 and "is also an input" in result.err
    assert (tmp_path / output).read_text() == files[output]


def test_the_recipe_labels_trains_and_evaluates(cli, evaluate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, data = (
        ["label", "planning", "--generate", 3, "--size", 3, "--no-rules"],
        "runs/label-planning-data/train.jsonl",
    )
    assert cli(*command, "--output", data, "--workers", 1).code == 0
    assert cli(*command, "--workers", 1).out == (tmp_path / data).read_text()
    assert cli("train", "label-planning", "train.max_steps=2").code == 0
    assert 0 <= evaluate(data, "--model", "runs/label-planning").at("step_level.auroc") <= 1
