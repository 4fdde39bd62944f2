"""Which text of a solution is its answer."""

# ruff: noqa: RUF001

import random

import pytest

from prmtrain.verify.answers import spelling_of
from prmtrain.verify.extract import concludes, final_answer, last_box, stated_answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{1} or \boxed{\frac{1}{2}}. Check: 4", r"\frac{1}{2}"),
        (r"\boxed{\{1\}}", r"\{1\}"),
        (r"So \boxed {15} fit in the 3 bags.", "15"),
        (r"So $\boxed 9$, in 2 ways.", "9"),
        (r"\fbox{7}, which goes in \boxed{}.", "7"),
        (r"\boxed{1", None),
        (r"So $x = \boxed{2}$ and $x = \boxed{3}$.", "2, 3"),
        ("1", None),
    ],
)
def test_the_last_box_is_the_answer(text, answer):
    assert last_box(text) == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("So 3 + 4 = 7\n#### 1,200", "1,200"),
        ("4*6 = 24 buns.\n#### 24\nThat fills 4 trays.", "24"),
        ("#### 24 buns\nThat fills 4 trays.", "24 buns"),
        ("So.\n#### -$3.50", "-$3.50"),
        ("The answer is 24. That fills 4 trays.", "24"),
        ("The answer is 24, since 4 trays hold 6.", "24"),
        ("The answer is 24 (4 trays of 6).", "24"),
        ("The answer is 24 (6 * 4).", "24"),
        ("The answer is 24 buns in 4 trays.", "24"),
        ("The answer is 24! That fills 4 trays.", "24"),
        ("The answer is $18 a day.", "$18"),
        ("The answer is $18 for 2 days at $9.", "$18"),
        ("The answer is $1,200.50.", "$1,200.50"),
        ("The answer is about 1.5 million people in 2 towns.", "1.5 million"),
        ("The answer is 25% of the 80.", "25%"),
        ("The answer is 3 * 4 = 12", "12"),
        ("The answer is 3 bags * 4 = 12 apples.", "12"),
        ("The answer is that she keeps 7 of them.", "7"),
        ("Answer: $5!$", "5!"),
        ("The answer is 2 (x + 1).", "2 (x + 1)"),
        ("The answer is x = 5.", "x = 5"),
        ("The answer is A because 3 sink.", "A"),
        ("The answer is (a)(b + 1).", "(a)(b + 1)"),
        ("The answer is 24, 4 trays of 6.", "24"),
        ("The answer is 24 — 4 trays.", "24"),
        ("The answer is 24<|im_end|>", "24"),
        ("Final answer: She has 24 buns.\nThey fill 4 trays.", "24"),
        ("The answer is negative 7.", "negative 7"),
        ("The answer is 3 hours and 20 minutes.", "3 hours and 20 minutes"),
        ("The answer is (A), (B), or (D).", "(A), (B), or (D)"),
        ('The answer is "yes". 3 divides 9.', "yes"),
        ("The answer is the United States of America.", "the United States of America"),
        ("The answer is 2 or 3.", "2 or 3"),
        ("The answer is 24 and it fills 4 trays.", "24"),
        ("The answer is 4:30 p.m. That is 2 hours on.", "4:30 p.m."),
        ("The answer is 5 hours. She rests for 2.", "5 hours"),
        ("A first answer: $x=3$ does not fit.\nThe answer is 5.", "5"),
        ("The answer is 5. Let me check that the answer is correct: 5 + 1 = 6.", "5"),
        (r"The answer is $\pi$, after 3 steps.", r"\pi"),
        (r"The answer is: \frac{1}{2}", r"\frac{1}{2}"),
        ("The answer is $x+1$ here.", "x+1"),
        ("The answer is $ x+1 $ for 2 reasons.", "x+1"),
        ("The answer is $abc$, for 2 reasons.", "abc"),
        ("The answer is $1$ and $2$.", "1 and 2"),
        ("The answer is $y = 2x + 3$.", "y = 2x + 3"),
        ("The answer is $2x + 3y = 6$.", "2x + 3y = 6"),
        ("The answer is:\n\\[\n\\frac{3}{4}\n\\]\nIt took 2 steps.", r"\frac{3}{4}"),
        ("The answer is (3, 4), at distance 5.", "(3, 4)"),
        ("The answer is [0, 1).", "[0, 1)"),
        ("Final Answer: The final answer is $7$. I hope it is correct.", "7"),
        ("**Final answer:** 42\n\nChecked in 2 ways.", "42"),
        ("**Answer**: **42** (from step 3)", "42"),
        ("FINAL ANSWER: 42\nConfidence: 90%", "42"),
        ("### Final Answer\n\n42\n\nChecked in 2 ways.", "42"),
        ("**The answer is 42.** It took 3 steps.", "42"),
        ("<answer>42</answer> after 3 tries", "42"),
        ("So 2.\n\n# Answer\n\n(3, \\pi)", "(3, \\pi)"),
        ("2 + 2 = 4\nA: 4", "4"),
        ("Step 2: 9 - 2 = 7. The answer is: 7 ки", "7"),
        ("Only 2 float, so the answer is (C).", "(C)"),
        ("Answer: B\nThe other 3 sink.", "B"),
        ("The correct answer is option D because 3 sink.", "D"),
        ("The answer is B) 42.", "B) 42"),
        ("The answer is (B) 42 apples.", "(B) 42"),
        ("The answer is B. 3 of them sink.", "B"),
        ("Of the 5, the answer is **Evelyn**.", "Evelyn"),
        ("The answer is yes, since 3 divides 9.", "yes"),
        ("The answer is no. 4 is even.", "no"),
        ("The answer is No solution.", "No solution"),
    ],
)
def test_a_stated_answer_comes_before_the_last_number(text, answer):
    assert stated_answer(text) == final_answer(text) == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("#### 2. Add up\nWe get 9.", "9"),
        ("A: 5\nNo, 6 - 9 = -3", "-3"),
        ("The answer is not 5. It is 6.", "6"),
        ("The answer is 3 times what she had. So 12.", "12"),
        ("Answer: 16 - 7 = 9 eggs are left.\nShe makes 9 * 2 = 18.", "18"),
        ("Answer: Let's see.\nShe makes 18.", "18"),
        ("To see what the answer is, add 5 and 7 to get 12.", "12"),
        ("It cools to −7.", "−7"),
        ("The balance is -$12.", "-$12"),
        ("It costs $5 and then $7.", "7"),
        ("The bike costs $2{,}400$.", "2{,}400"),
        ("The bike costs 2,400 dollars.", "2,400"),
        (r"So the chance is $\frac{2}{9}$.", r"\frac{2}{9}"),
        (r"So the chance is \frac{2}{9}.", r"\frac{2}{9}"),
        (r"So \(x = 2\sqrt{3}\).", r"2\sqrt{3}"),
        ("So\n\n$$\nx = 2^{10}\n$$", "2^{10}"),
        ("x = -3/4.", "-3/4"),
        ("She needs 2 1/2 cups.", "2 1/2"),
        ("She needs 2½ cups.", "2½"),
        ("The area is 12 cm^2.", "12"),
        ("The area is 12 m².", "12"),
        ("It weighs 2.5e-3 kg.", "2.5e-3"),
        ("That is 3 × 10^8 m/s.", "3 × 10^8"),
        ("It rose by 12.5%.", "12.5%"),
        ("So it is .75", ".75"),
        ("They meet at 4:30 pm.", "4:30 pm"),
        ("Since the answer is positive, we take 5.", "5"),
        ("#### Step 2", "2"),
        ("So the point is (3, 4).", "(3, 4)"),
        ("So it is 3√2.", "3√2"),
        ("9-2", "2"),
        ("I give up.", None),
    ],
)
def test_without_a_stated_answer_the_last_number_is_taken_whole(text, answer):
    assert (stated_answer(text), final_answer(text)) == (None, answer)


def test_a_solution_concludes_with_a_box_or_a_short_stated_number():
    over = [r"so \boxed{x}", "the answer is 12 apples", "#### 12", r"the answer is $\frac{1}{2} + x + y$"]
    going_on = ["the answer is simple", "the answer is 3 times what she had", "answer: 3\nbut wait", "#### 2. Add"]
    assert [*map(concludes, over + going_on)] == [True] * 4 + [False] * 4


def test_no_text_raises_an_error():
    pieces = [*"0179 .,:;$%{}()^_-/e\nAx²½−٣", r"\frac", r"\text{", r"\boxed{", r"\times10^", "**", " cm", "####"]
    pieces += ["The answer is ", "Answer: ", r"\(", r"\)", " million", " and ", "\ud83d"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 9))) for _ in range(1500)]
    for text in [*texts, "A. " * 600, "9" * 1990 + "e999"]:
        assert final_answer(text) != ""
        assert isinstance(spelling_of(text).name, str)
