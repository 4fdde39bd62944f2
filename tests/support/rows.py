"""Rows in public formats, written for the tests."""

import pyarrow
import pyarrow.parquet


def step(*candidates, chosen=None, human=None):
    return {
        "completions": [{"text": text, "rating": rating, "flagged": "flag" in text} for text, rating in candidates],
        "human_completion": human and {"text": human, "rating": None, "source": "human", "flagged": False},
        "chosen_completion": chosen,
    }


def raw(*steps, finish="solution", generated=None, **top):
    question = {"problem": "P", "ground_truth_answer": "7"} | ({"pre_generated_steps": generated} if generated else {})
    flags = {"is_quality_control_question": False, "is_initial_screening_question": False}
    return {**flags, "question": question, "label": {"steps": list(steps), "finish_reason": finish}, **top}


PHASE_2 = raw(
    step(("A", 0), chosen=0),
    step(("bad", -1), ("good", 1)),
    finish="found_error",
    generated=["A", "bad", "so", "# Answer\n\n8"],
)


def shepherd(label):
    """Signs in angle brackets are the labels."""
    text = label.replace("<+>", "ки").replace("<->", "ки")
    return {"input": text, "label": label.replace("<+>", "+").replace("<->", "-"), "task": "GSM8K"}


ROWS = [{"problem": f"P{n}", "steps": ["a\u2028b", "é"], "labels": [True, n == 1]} for n in range(3)]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path
