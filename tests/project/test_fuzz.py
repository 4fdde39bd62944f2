"""Our parsers at their limits, and on seeded mutations of good input: each reads a text or refuses it in our words."""

import io
import random
import re
import tracemalloc
from collections import Counter

import pytest
import z3

from prmtrain import InputError, Trace
from prmtrain.cli.options.values import given_text
from prmtrain.config import yaml_text
from prmtrain.config.load import bundled_recipes, load_recipe, read_yaml
from prmtrain.config.section import validate
from prmtrain.config.spec import PRMSpec
from prmtrain.encoding.encoder import Encoder
from prmtrain.labelling.isabelle import z3_engine
from prmtrain.labelling.isabelle.theory import ProofStep, Theorem, read_theory
from prmtrain.labelling.logic.proofs import Proof, read_problem
from prmtrain.labelling.planning import bundled
from prmtrain.labelling.planning.sentences import Templates, Writer
from prmtrain.labelling.planning.task import read_action
from prmtrain.labelling.planning.text import checked_pddl, read_pddl
from prmtrain.labelling.solvers.grammar import MAX_NESTING
from prmtrain.labelling.solvers.smt import Prover
from prmtrain.labelling.verdicts import VALID
from prmtrain.model.demo import demo_tokenizer
from prmtrain.runtime.text import MOST_TEXT_BYTES
from prmtrain.sweep import search
from prmtrain.sweep.definition import load_sweep
from prmtrain.training.arguments import checked_extras
from tests.support.proofs import CHAIN, THEORY

pytestmark = pytest.mark.slow

ODD = [
    "",
    " ",
    "\t",
    "\n",
    "\xa0",
    "é",
    "\0",
    "\ud800",
    "\\",
    "|",
    "²",
    "٣",
    "-",
    "0",
    "1e999",
    "9" * 400,
    "null",
    *"()[]{}\"'",
]
YAML = [
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!float ",
    "!!map ",
    "!!set ",
    "? ",
    ": ",
    "- ",
    "#",
    "true",
    "~",
    ".",
    "=",
    ",",
]


def mutations(texts, count, words=()):
    """Each is one of the texts with up to three of its tokens dropped, repeated or replaced."""
    rng = random.Random(0)
    for _ in range(count):
        tokens = re.findall(r"\w+|\s+|.", rng.choice(texts))
        for _ in range(rng.choice([1, 1, 2, 3])):
            at, new = rng.randrange(len(tokens)), rng.choice(rng.choice([tokens, ODD, words or tokens]))
            tokens[at] = rng.choice(["", new, new + tokens[at]])
        yield "".join(tokens)


def fuzz(read, texts):
    """Any other exception fails the test. So does a run that never gets past the first check, or never meets one."""
    outcomes = Counter()
    for text in texts:
        try:
            read(text)
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"on {text!a}")
            raise
    assert min(outcomes["read"], outcomes["refused"]) >= 0.03 * outcomes.total(), outcomes


def written(path, text):
    path.write_text(text, encoding="utf-8", errors="surrogatepass")
    return str(path)


def test_recipes_and_what_is_saved_of_them(tmp_path):
    def read(text):
        values = load_recipe(written(tmp_path / "r.yaml", text)).model_dump(mode="json")
        yaml_text.dump(values, stream := io.StringIO())
        assert yaml_text.parse(stream.getvalue(), "saved") == values

    texts = [re.sub("#.*", "", bundled_recipes()[name].read_text()) for name in ("lora-7b", "math-shepherd")]
    fuzz(read, mutations(texts, 120, YAML))


def test_overrides():
    texts = [
        "data.train=[a.jsonl, {path: b, weight: 0.5}]",
        "data.eval.split=test",
        'prm.template={step: "{n}. {step}", marker: "\\n"}',
        "train.lr_scheduler_kwargs={min_lr: 1e-6}",
        *("train.save_steps=1_000", "train.report_to=[wandb]", "train.run_name='1.10'", "lora.r=8"),
    ]
    fuzz(lambda text: checked_extras(load_recipe(None, [text]).train.model_extra), mutations(texts, 1500, YAML))


def test_sweep_files(tmp_path):
    parameters = "a: {min: 1, max: 8}, b: {distribution: q_uniform, min: 0, max: 1, q: 0.5}, c: {values: [1, no]}"
    drawn = "d: {distribution: q_log_normal, mu: 1, sigma: 2}, e: {distribution: log_uniform_values, min: 1, max: 2}"
    stopping = "early_terminate: {type: hyperband, max_iter: 9, s: 2}"
    texts = [f"method: grid\nparameters: {{{parameters}}}", f"method: random\nparameters: {{{drawn}}}\n{stopping}"]
    fuzz(lambda text: search.next_trial(load_sweep(written(tmp_path / "s", text)), [], 0), mutations(texts, 400, YAML))


def test_templates_fill_in_three_names_and_evaluate_nothing():
    tokenizer = demo_tokenizer()

    def read(text):
        template = dict(zip(("prefix", "step", "marker", "separator"), text.split("|"), strict=False))
        values = {"head": "scalar", "classes": ["wrong", "correct"], "loss": "cross_entropy", "template": template}
        marker_ids = tokenizer.encode(template.get("marker", "\n\n").encode(errors="replace").decode())
        spec = validate(PRMSpec, values | {"marker_ids": marker_ids}, "the template")
        (row,) = Encoder(tokenizer, spec).encode([Trace("P{step}", ["{problem}{n}"])])
        own = spec.template
        step = own.step.replace("{n}", "1").replace("{step}", "{problem}{n}")
        assert tokenizer.decode(row.input_ids) == own.prefix.replace("{problem}", "P{step}") + step + own.marker

    words = ["{problem}", "{step}", "{n}", "{step.__class__}", "{{ 7 * 7 }}", "{0}", "%s", "\\1"]
    fuzz(read, mutations(["Q: {problem}\n|Step {n}: {step}| ки|\n"], 300, words))


def test_formulas_and_proofs():
    prover = Prover(600)
    steps = "void -> assump1: (x): {A}x v ¬{B}{c};assump1 & fact1 -> int1: #F#;[assump1] & int1 -> hypothesis"

    def read(text):
        problem, _, proof = text.partition("\nProof:")
        checker = Proof(read_problem(problem), prover)
        for step in [*proof.split(";"), "The final answer is PROVED"]:
            checker.check(step)

    words = ["->", "<->", "&", "v", "¬", "(Ex)", "{A}", "{0}", "int1", "[assump1]", "hypothesis", "fact9:"]
    fuzz(read, mutations([f"{CHAIN}\nProof:{steps}"], 400, words))


class _Reader:
    """In place of the prover: Z3 must be able to read every query, and need not solve it."""

    def refute(self, declarations, facts, describe=None):
        z3.parse_smt2_string("\n".join([*declarations, *(f"(assert {fact})" for fact in facts)]))
        return VALID


def test_isabelle_theories():
    terms = ["(if x < 2 then -x^2 else x div 3) = floor (y / 1.5)", "... <= min (real x) ¦y¦ & ~ even (Suc n)"]
    claims = " ".join(f'have "{term}" sorry' for term in terms)
    other = f'lemma fixes x :: int assumes "x > 0" shows "x dvd 4" proof - obtain n where "n = 1" by simp {claims} qed'

    def read(text):
        for theorem in read_theory(text):
            assert len(list(z3_engine.check(theorem, _Reader()))) == len(theorem.steps)

    words = ["::real", "::nat", " mod ", "^", "...", "-->", "True", "(*", "\\<open>", "\\<^sub>", " proof ", " of_nat "]
    fuzz(read, mutations([THEORY, other], 200, words))


def test_pddl_and_plans():
    parse = pytest.importorskip("prmtrain.labelling.planning.parse")
    domain = checked_pddl(bundled.domain_text("bridges"), "domain")
    problem = bundled.generate("bridges", 3, random.Random(0))

    def read(text):
        own_domain, own_problem, plan = [*text.split("%"), "", ""][:3]
        task = parse.parse_task(checked_pddl(own_domain, "domain"), checked_pddl(own_problem, "problem"))
        task.valid([read_action(step) for step in plan.split("\n")])
        Writer(task, Templates()).problem(rules=True)

    words = ["(not ", "(forall (?z) ", "(when ", "?z", " - object", "(= ", "(and)", "(increase (total-cost) 1)", ";"]
    fuzz(read, mutations([f"{domain}%{problem}%1: (cross a b) [1]\n(x)"], 30, words))


def aliases(lines, width):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]\n" for n in range(lines))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- " * 500_000, "nested more than 50 deep"),
        (aliases(60, 1), "nested more than 50 deep"),
        (aliases(30, 9), "more than 100,000 values"),
        (aliases(30, 9).replace("[x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}"), "more than 100,000 values"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 100}]", "1,048,576 characters"),
        ("a: &a [*a]", "inside its own anchor"),
        ("#" * 2**25, "longer than 1,048,576 bytes"),
    ],
    ids=range(7),
)
def test_yaml_past_a_limit_is_refused_in_little_memory(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_yaml(tmp_path / "r.yaml")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_yaml_at_its_depth_is_read_and_written():
    depth = yaml_text.MOST_LEVELS - 1
    values = yaml_text.parse("{a: " * depth + "1" + "}" * depth, "deep")
    yaml_text.dump(values, stream := io.StringIO())
    assert yaml_text.parse(stream.getvalue(), "again") == values
    with pytest.raises(InputError, match="nested more than"):
        load_recipe(None, ["train" + ".a" * 5000 + "=1"])


@pytest.mark.parametrize(
    "nest",
    [
        lambda n: "x" + " + 0" * n + " = x",
        lambda n: "abs (" * n + "x" + ")" * n + " = x",
        lambda n: "(if True then " * n + "x" + " else 0)" * n + " = x",
        lambda n: "True --> " * n + "x = x",
    ],
)
def test_an_isabelle_term_is_decided_up_to_its_depth(nest):
    steps = tuple(ProofStep("", "claim", (nest(depth),)) for depth in (MAX_NESTING - 1, MAX_NESTING + 1, 100_000))
    theorem = Theorem("", (("x", "int"),), ("x = 2",), ("True",), steps)
    below, above, far = z3_engine.check(theorem, Prover(600, arithmetic=True))
    assert (below.valid, above.valid, far.valid) == (True, None, None)
    assert "nest more than" in str(above) and "longer than" in str(far)


def test_text_files_in_any_usual_form_and_up_to_a_size(tmp_path):
    path, domain = tmp_path / "text", bundled.domain_text("blocks")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(domain.replace("\n", "\r\n").encode(encoding))
        assert (given_text(f"@{path}"), read_pddl(path, "domain")) == (domain, checked_pddl(domain, "domain"))
    with path.open("wb") as stream:
        stream.truncate(MOST_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="larger than 16 MiB"):
        read_pddl(path, "domain")
    with pytest.raises(InputError, match="names a file, but it cannot be read"):
        given_text(f"@{tmp_path / 'absent'}")
