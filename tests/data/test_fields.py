"""Field names, chat prompts and solutions in one string, for traces and for the rows of `sft` and `label`."""

import pytest

from prmtrain import InputError, Trace, read_traces
from prmtrain.config.recipe import Source
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import problem_texts
from prmtrain.data.sources import list_source
from prmtrain.labelling.rollouts import rollout_items
from prmtrain.labelling.rows import parse_rows
from prmtrain.training.sft_data import read_solutions
from tests.support.format_samples import AB, SAMPLES, chat
from tests.support.tiny import parse_jsonl, write_jsonl

LABELS = [True, False]
CLEAN = Trace("Q", AB, LABELS, id="rows.jsonl:1")
USER = [{"role": "user", "content": "Q"}]


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: read_traces(write_jsonl(tmp_path / "rows.jsonl", rows), **options)


@pytest.fixture
def listing(tmp_path):
    return lambda *rows, **keys: list_source(Source(path=str(write_jsonl(tmp_path / "rows.jsonl", rows)), **keys))


def recased(value, change):
    if isinstance(value, dict):
        return {key if key == "6b" else change(key): recased(item, change) for key, item in value.items()}
    return [recased(item, change) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("change", [str.upper, lambda key: key.replace("_", " ").title()])
@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_is_read_in_any_letter_case(read, name, change):
    row = SAMPLES[name][0]
    assert read(recased(row, change)) == read(row)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "steps": AB, "labels": LABELS},
        {"prompt": "Q", "steps": AB, "label": LABELS},
        {"Instruction": "Q", "completions": AB, "stepLabels": LABELS},
        {"input": "Q", "reasoning_steps": AB, "label": LABELS},
        {"query": "Q", "solution": AB, "ratings": [1, -1]},
        {"question": "Q", "solution_steps": AB, "error_labels": LABELS},
        {"question": "Q", "steps": AB, "label": 1},
        {"question": "Q", "steps": AB, "labels": None, "step_labels": LABELS},
        {"prompt": USER, "completions": AB, "labels": LABELS},
        {"prompt": [{"from": "human", "value": "Q"}], "steps": AB, "labels": LABELS},
        {"problem": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "steps": AB, "labels": LABELS},
        {"prompt": USER, "completions": chat(*AB, roles=["assistant"] * 2), "labels": LABELS},
    ],
)
def test_synonyms_and_chat_messages(read, row):
    assert read(row) == [CLEAN]


def test_our_own_spelling_wins_and_other_fields_keep_theirs(read):
    others = {"Problem": "x", "question": "y", "Score": 3, "Answer": [1], "messages": [], "step_labels": [0, 0]}
    (trace,) = read({"problem": "Q", "steps": AB, "labels": LABELS, **others})
    assert (trace.problem, trace.labels, trace.extra) == ("Q", (True, False), others)
    assert read({"problem": "Q", "steps": AB, "messages": chat("a", "+")})[0].labels == (None, None)


@pytest.mark.parametrize(
    ("row", "others", "labels"),
    [
        ({"problem": "Q", "steps": AB, "labels": LABELS}, {"Correct": 0.5, "Format Version": "v2"}, LABELS),
        ({"problem": "Q", "steps": AB}, {"mistake_index": None}, [None, None]),
        ({"question": "Q", "steps": AB}, {"ground_truth": "1", "meta": {}}, [None, None]),
        ({"question": "Q", "steps": AB, "step_labels": LABELS}, {"label": False}, LABELS),
        ({"problem": "Q", "steps": AB, "label": 1}, {"step_labels": [1, 0]}, LABELS),
        (SAMPLES["math_shepherd"][0], {"steps": 2}, LABELS),
        (SAMPLES["math_shepherd"][0], {"steps": AB}, LABELS),
    ],
)
def test_a_field_that_only_looks_like_ours_passes_through(read, row, others, labels):
    (trace,) = read(row | others)
    assert (list(trace.steps), list(trace.labels), trace.correct, trace.extra) == (AB, labels, None, others)


@pytest.mark.parametrize("wrong", [0, -1])
def test_outcomes_are_not_taken_for_first_errors_without_a_word(read, caplog, wrong):
    rows = [{"steps": list("abc"), "label": label} for label in (1, wrong) * 3]
    asked = [row | {"question": "Q"} for row in rows]
    with pytest.raises(InputError, match=r"never above 1.*--column correct=label"):
        read(*asked, on_invalid="skip")
    (trace,) = read(asked[0], columns={"correct": "label"})
    assert (trace.correct, trace.labels) == (True, (None,) * 3)
    assert read(*asked, format="processbench")[0].labels == (True, False, None)
    assert len(read(*asked, asked[0] | {"label": 2})) == 7
    assert "never above 1" not in caplog.text
    assert len(read(*(row | {"problem": "Q"} for row in rows))) == 6
    assert "never above 1" in caplog.text


def test_an_answer_that_pandas_left_empty_is_none(read):
    (trace,) = read({"problem": "Q", "steps": AB, "answer": float("nan"), "gold_answer": float("nan")})
    assert (trace.answer, trace.gold_answer) == (None, None)


def test_a_step_that_mentions_step_1_is_no_heading(read):
    (trace,) = read({"input": "Q? a ки\nb ки\nFrom step 1: c ки", "value": ["+", "-", "+"]})
    assert (trace.problem, trace.steps, trace.labels) == ("Q?", ("a", "b", "From step 1: c"), (True, False, True))


@pytest.mark.parametrize(
    "row",
    [
        *(row for row, _ in SAMPLES.values()),
        SAMPLES["prmbench"][0] | {"question": "before it was modified"},
        {"question": "Q?", "ground_truth": "1"},
        {"input": "Q?", "label": "1"},
        {"problem": "Q?", "response": "in one string"},
        {"problem": "Q?", "steps": AB, "ratings": [1, 0]},
    ],
)
def test_the_problems_of_any_evaluation_set_are_found(listing, row):
    assert {*problem_texts(listing(row), Ledger())} == {"Q?"}


def test_openrlhfs_rows_are_no_bare_problems(listing):
    (item,) = rollout_items(listing(SAMPLES["openrlhf"][0] | {"gold_answer": "1"}), Ledger())
    assert [(trace.problem, list(trace.steps)) for trace in item.data] == [("Q?", AB)]


def test_stated_columns_win_and_are_reported(cli, tmp_path):
    row = {"prompt": "x", "completions": ["y"], "labels": ["tag"], "body": "Q", "cot": "a|b", "OK": LABELS, "label": 1}
    columns = [f"--column={each}" for each in ("problem=body", "steps=cot", "labels=ok", "correct=label")]
    run = cli("convert", write_jsonl(tmp_path / "rows.jsonl", [row]), *columns, "--step-separator", "|")
    kept = {"correct": True, "prompt": "x", "completions": ["y"], "input_labels": ["tag"]}
    assert parse_jsonl(run.out) == [CLEAN.to_dict() | kept]
    assert "'body' as 'problem'" in run.err


@pytest.mark.parametrize(
    ("text", "separator", "steps"),
    [
        ("a\n\nb\n\n", r"\n\n", AB),
        ("a\r\n\r\n\r\nb", "\n\n", AB),
        ("a ки\nb ки", "ки", AB),
        ("if a:\n    b", "\n", ["if a:", "    b"]),
    ],
)
def test_a_solution_in_one_string(read, text, separator, steps):
    (trace,) = read({"question": "Q", "response": text, "labels": LABELS}, step_separator=separator)
    assert (list(trace.steps), list(trace.labels)) == (steps, LABELS)


def test_a_system_message_and_a_solution_that_is_not_parted_are_counted(cli, tmp_path):
    row = {"prompt": [{"role": "system", "content": "Be brief."}, *USER], "solution": "ab", "is_correct": True}
    run = cli("convert", write_jsonl(tmp_path / "rows.jsonl", [row]), "--step-separator", r"\n")
    assert [(row["problem"], row["steps"]) for row in parse_jsonl(run.out)] == [("Q", ["ab"])]
    assert "solutions without the separator: 1, system messages dropped: 1" in run.err


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"problem": "Q", "solution": "ab", "labels": LABELS}, {}, "one string, 'ab'.*--step-separator"),
        ({"prompt": "Q", "completions": "ab", "labels": LABELS}, {}, "one string"),
        ({"problem": "Q", "steps": "['a', 'b']"}, {"step_separator": "|"}, "a list written as one string"),
        ({"problem": {"0": "Q"}, "steps": {"0": AB}}, {}, "orient='records'"),
        ({"question": "Q", "reasoning_steps": AB}, {}, "--column steps=reasoning_steps"),
        ({"problem": "Q", "steps": AB, "step_labels": [1, 1], "label": 1}, {}, "contradicts 'step_labels'"),
        ({"question": "Q", "steps": AB, "step_labels": [1, 0], "label": 0}, {}, "contradicts 'step_labels'"),
        ({"question": "Q", "steps": AB, "ratings": ["+", "-"], "label": -1}, {}, "contradicts 'ratings'"),
        ({"problem": "Q", "steps": AB, "labels": "+-"}, {}, r"step 0 is '\+-'"),
        ({"problem": "Q", "steps": AB, "step_labels": "+-"}, {}, "there is 'step_labels'"),
        ({"problem": "Q", "solution": "a|b", "label": 1}, {"step_separator": "|"}, "there is 'label'"),
        ({"problem": "Q", "steps": "a|b|c", "labels": LABELS}, {"step_separator": "|"}, "3 steps but 2 labels"),
        ({"question": "Q", "steps": AB, "error_labels": LABELS}, {}, "--column labels=error_labels"),
        ({"question": "Q", "completions": ["a whole solution", "another"]}, {}, "missing|no known format"),
        ({"instruction": "Add", "input": "1, 2", "steps": AB}, {}, "both 'instruction' and 'input' could be 'problem'"),
        ({"problem": "Q", "steps": AB, "Labels": LABELS, "LABELS": LABELS}, {}, "both 'Labels' and 'LABELS'"),
        ({"prompt": chat("Q", "A", "Q2"), "completions": AB}, {}, "must be one user message"),
        ({"prompt": [{"role": "user", "content": [{"type": "text"}]}], "completions": AB}, {}, "must be text"),
        (
            {"body": "Q", "steps": AB},
            {"columns": {"problem": "bdy"}},
            "'bdy', stated for 'problem'.*Did you mean 'body'",
        ),
        ({"body": "Q", "steps": AB}, {"columns": {"problme": "body"}}, "Did you mean 'problem'"),
        (SAMPLES["trl"][0], {"columns": {"truth": "prompt"}, "format": "trl"}, "trl format has no such field"),
    ],
)
def test_what_is_unclear_is_refused(read, row, options, cause):
    with pytest.raises(InputError, match=f"rows.jsonl.*({cause})"):
        read(row, **options)


@pytest.mark.parametrize("flags", [["--column", "problem"], ["--column", "problem=a", "--column", "problem=b"]])
def test_a_column_flag_names_one_pair(cli, rows_file, flags):
    run = cli("convert", rows_file, *flags)
    assert (run.code, "--column" in run.err) == (2, True)


def test_eval_takes_the_same_flags(evaluate):
    rows = [{"body": "Q", "steps": "a|b", "Labels": [1, 0], "Step Scores": [0.9, 0.2]}]
    run = evaluate(rows, "--column", "problem=body", "--step-separator", "|", "--zero-means", "wrong")
    assert run.at("step_level.auroc") == 1


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"Problem": "Q", "SOLUTION": "S", "Answer": "1"}, {}),
        ({"instruction": "Q", "input": "", "output": "S"}, {}),
        ({"query": "Q", "response": "S"}, {}),
        ({"prompt": USER, "completion": [{"role": "assistant", "content": "S"}]}, {}),
        ({"messages": chat("Q", "S")}, {}),
        ({"question": "x", "answer": "y", "q": "Q", "s": "S"}, {"columns": {"problem": "q", "solution": "s"}}),
        ({"conversations": chat("Q Step 1: S", "+")}, {}),
        ({"problem": "Q", "solution": "S", "labels": ["+"]}, {"step_separator": "|"}),
    ],
)
def test_sft_finds_the_problem_and_its_solution(listing, row, keys):
    (trace,) = read_solutions(listing(row, **keys), Ledger())
    assert (trace.problem, trace.steps) == ("Q", ("S",))


def test_sft_does_not_overlook_the_step_labels_of_a_solution_in_one_string(listing):
    row = {"problem": "Q", "solution": "a\nb"}
    assert len(read_solutions(listing(row | {"labels": ["algebra"]}), Ledger())) == 1
    with pytest.raises(InputError, match="step_separator"):
        read_solutions(listing(row | {"labels": ["+", "-"]}), Ledger())


def test_sft_knows_a_wrong_solution_by_any_label(listing):
    rows = [{"problem": "Q", "solution": str(said), "Correct": said} for said in (True, "False", "-", "incorrect", 0)]
    assert [trace.steps for trace in read_solutions(listing(*rows), Ledger())] == [("True",)]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"Question": "Q", "Answer": "7"}, {}),
        ({"prompt": USER, "goldAnswer": 7}, {}),
        ({"q": "Q", "ground_truth": "7"}, {"columns": {"problem": "q", "gold_answer": "ground_truth"}}),
    ],
)
def test_rollouts_find_a_bare_problem(listing, row, keys):
    (item,) = rollout_items(listing(row, **keys), Ledger())
    assert (item.data.text, item.data.gold_answer, item.data.extra) == ("Q", "7", {})


def test_a_labeller_gets_its_rows_under_our_names(listing):
    rows = listing({"Prompt": USER, "Steps": "a|b|c", "Labels": [1, 0, -1], "DOMAIN": "d"}, step_separator="|")
    (fields,) = parse_rows(rows, lambda row: row.fields, ("steps", "domain"), Ledger())
    assert fields == {"problem": "Q", "steps": list("abc"), "labels": [True, "neutral", False], "domain": "d"}
