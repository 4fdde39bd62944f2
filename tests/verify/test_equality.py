"""Which answers the grader calls equal, and that their votes join."""

# ruff: noqa: RUF001

from contextlib import closing

import pytest

from benchmarks import grading
from prmtrain.verify.answers import Grader
from prmtrain.verify.votes import Ballots

pytestmark = pytest.mark.slow

EQUAL = [
    *[("40,000", r"40,\!000"), ("2{,}400", "2400"), (r"1\,000\,000", "1000000"), ("3.0", "3"), ("007", "7")],
    *[("0.25", r"\frac14"), ("2/4", "1/2"), ("6/2", "3"), (r"\dfrac{-1}{2}", "-.5"), ("−7", "-7"), ("½", "0.5")],
    *[("7 3/4", "31/4"), (r"-1\frac{4}{5}", "-1.8"), ("2½", "2.5"), ("seven", "7"), ("1.5 million", "1,500,000")],
    *[("0.00004", "4e-05"), (r"2.5\times10^{20}", "2.5e20"), ("3 × 10⁸", "3E+8"), ("10^{-3}", "1e-3")],
    *[("0.333333", "1/3"), ("33.3333", "100/3"), ("3.33333e-20", r"\frac{1}{3\cdot10^{19}}"), ("3.14159", r"\pi")],
    *[("0.3", "0.30000000000000004"), ("(0.333333, 2)", "(1/3, 2)"), (r"\frac{2}{2^{71}}", r"\frac{1}{2^{70}}")],
    *[("50%", "0.5"), (r"12.5\%", "12.5"), ("25", r"25\%"), ("25 percent", r"\frac14"), (r"33\frac{1}{3}\%", "1/3")],
    *[("-$12", "-12"), (r"\$18.90", "18.9"), ("€5", "5"), ("**42**", "42"), ("$42$.", r"\textbf{42}")],
    *[("5 cm", "5"), ("5cm", "5 centimetres"), ("864", r"864 \mbox{ inches}^2"), ("12 red apples", "12")],
    *[(r"9.8\,\mathrm{m/s^2}", "9.8"), ("90°", r"90^\circ"), ("90 degrees", "90"), (r"12^{\text{th}}", "12")],
    *[(r"2\sqrt{3} \text{ cm}", r"\sqrt{12}"), (r"\text{5 apples}", "5"), (r"1.2 \text{ million}", "1200000")],
    *[("4:30 PM", r"\text{4:30 p.m.}"), ("04:30", "4:30 pm"), ("4 pm", "4:00 p.m."), ("3:4", "3/4")],
    *[("East", r"\text{east}"), ("(C)", "C"), ("c", r"\text{(C)}"), (r"\textbf{(B)}\ 42", "B"), ("(B) 42", "42")],
    *[("ABC", r"\text{ABC}"), ("No", "no"), ("A, C", "C and A"), ("212_3", "212_{3}"), ("52", "52_8")],
    *[("1+x", "x+1"), ("xy", "yx"), ("x=5", "5"), ("5", "x=5"), (r"\sqrt{8}", r"2\sqrt2"), ("2^10", "1024")],
    *[("12π", r"12\pi"), ("cot x", r"\cot x"), ("2√3", "sqrt(12)"), ("2e-1", "2e - 1"), ("2(3)", "6")],
    *[("0.1x + 0.2x", "0.3x"), ("(x+1)^2", "x^2+2x+1"), ("2x - y + 3 = 0", "y = 2x + 3"), ("5i + 6", "6+5i")],
    *[("3, 7, 5", "3, 5, 7"), ("1 or -2", "-2,1"), (r"1+\sqrt2, 1-\sqrt2", r"1 \pm \sqrt{2}"), ("5", r"\{5\}")],
    *[("(3, π/2)", r"\left( 3, \frac{\pi}{2} \right)"), ("[-2, 7]", r"x \in [-2,7]"), ("x > 2", r"(2,\infty)")],
    *[("(1,234)", "(1, 234)"), ("1 < x \\le 2", "(1,2]"), ("infinity", r"\infty"), ("0", "x - x")],
    (r"\begin{pmatrix} 0.333333 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1/3\\2\end{pmatrix}"),
    *[("16:30", "4:30 pm"), ("-7°C", "negative 7"), (r"1.6 \times 10^{-19} C", "1.6e-19"), ("yes", "So.\n#### yes")],
    ("24", "Each tray holds 6, so 4*6=<<4*6=24>>24 buns.\n#### 24"),
    ("0.5", r"Halving 1 gives $\boxed{\frac12}$, as 2 halves make 1."),
]
DIFFERENT = [
    *[("−7", "7"), ("0.333", "1/3"), ("0.333334", "1/3"), ("0.5", "0.500001"), ("123456.78", "123456.79")],
    *[("1000000", "1000001.0"), ("1e20", "100000000000000000001"), ("2^{64}", "2^{64}+1"), ("7 3/4", "73/4")],
    *[(r"1.6\times10^{-19}", r"4.8\times10^{-19}"), ("0.0000001", "0.0000003"), ("0.0000001", "0")],
    *[(r"\frac{1}{2^{70}}", r"\frac{1}{2^{71}}"), (r"\frac{1}{5\cdot 2^{301}}", r"\frac{2^{300}+1}{5\cdot 2^{301}}")],
    *[("(1, 1e-9)", "(1, 2e-9)"), (r"10^{-30}\sqrt2", r"10^{-30}\sqrt3"), ("10^{-30}x", r"2\cdot10^{-30}x")],
    *[("x = 0.0000001", "x = 0.0000002"), (r"10^{30}\pi", r"10^{30}\pi + 1"), ("1, 100", "1,100")],
    *[("BCA", "ABC"), ("silent", "listen"), ("on", "no"), ("x = BCA", "ABC"), ("(B)", "C"), ("No solution", "10")],
    *[("212_3", "212_5"), ("1A_{16}", "A1_{16}"), ("5 cm", "5 m"), (r"5 \text{ hours}", "5 minutes")],
    *[("4:30", "2:15"), ("4:30 am", "4:30 pm"), ("50%", "5000%"), ("0.5%", "50"), ("5 million", "5")],
    *[("2t", "2"), ("2", "2m"), ("2ab", "2"), ("5 or more", "5"), ("2 pi", "2"), ("2 or 3", "3"), ("2(3)", "5")],
    *[("2024-01-05", "2024-05-01"), ("1:2:3", "1:3:2"), ("H2O", "HO2"), (r"2 \pi h", r"2\pi"), ("x^2 h", "x^2")],
    *[("(1,2)", "[1,2]"), ("(2,1)", "(1,2)"), ("x=5", "y=5"), (r"3\mathrm{i}", "3"), ("", "0"), ("5!", "5")],
]


@pytest.fixture(scope="module")
def grader():
    with closing(Grader(seconds=30)) as grader:
        yield grader


@pytest.mark.parametrize(("answer", "gold", "right"), [(*p, True) for p in EQUAL] + [(*p, False) for p in DIFFERENT])
def test_answers_are_graded_and_vote_alike(grader, answer, gold, right):
    assert grader.verdict(answer, gold) is right
    ballots = Ballots(grader)
    assert (ballots(gold) == ballots(answer)) is right


def test_a_letter_is_a_unit_only_where_a_number_is_wanted(grader):
    assert [grader.verdict("5m", gold) for gold in ("5", "5 m", "5 km", r"m \cdot 5")] == [True, True, False, True]


@pytest.mark.parametrize("bad", [r"\frac{1}{", "3 +* 4", "She has 24 buns in 4 trays", "1" * 5000])
def test_what_cannot_be_read_is_counted_unless_it_is_the_same_text(grader, bad):
    grader.counts.clear()
    assert [grader.verdict(*pair) for pair in ((bad, "4"), ("4", bad), (bad, bad))] == [None, None, True]
    assert grader.counts == {"answers_graded": 3, "answers_not_graded_as_unreadable": 2}


@pytest.mark.parametrize("gold", ["", " ", "$$", "N/A", r"\text{}"])
def test_an_empty_gold_answer_grades_nothing(grader, gold):
    assert [grader.verdict(answer, gold) for answer in ("4", gold)] == [None, None]


def test_an_answer_with_two_meanings_does_not_join_them(grader):
    assert [*map(Ballots(grader), ["50%", "50", "0.5", "1/2"])] == ["1/2 (50)", "1/2 (50)", "1/2", "1/2"]


def test_joining_votes_asks_about_each_answer_once_or_twice(grader, monkeypatch):
    asked, ask = [], grader._ask
    monkeypatch.setattr(grader, "_ask", lambda *formulas: asked.append(formulas) or ask(*formulas))
    answers = [form.format(n) for form in ("x+{}", "{}+x", "{}", "(0,{})") for n in range(1, 21)]
    assert len({*map(Ballots(grader), answers)}) == 60
    assert len(asked) <= 2 * len(answers)


def test_public_gold_answers_equal_their_spellings_and_differ_from_near_misses(grader, real_data):
    golds = [gold for own in grading.gold_answers(real_data).values() for gold in own[::25]]
    trials = [trial for gold in golds for trial in grading.trials(*gold)]
    assert len(trials) > 1000
    assert [text for _, text, gold, right in trials if grading.verdict(text, gold, grader) != right] == []


def test_an_answer_is_not_run(grader, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert not any(grader.is_right(form.format(code), "1") for form in ("{}", r"\text{{{}}}", "x = {}", "1, {}"))
    assert not (tmp_path / "ran").exists()
