"""Skipped rows reach the rejects file, and a command that fails leaves its outputs as they were."""

import io
import json
import re
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.tiny import branching_rows, parse_jsonl, write_jsonl

GOOD = {"problem": "P", "steps": ["a", "b"], "labels": [True, False], "step_scores": [0.9, 0.2]}
BAD = GOOD | {"labels": [True]}
SKIP = ("--on-invalid", "skip")


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def mixed(tmp_path):
    (path := tmp_path / "mixed.jsonl").write_text(f"{json.dumps(GOOD)}\n{json.dumps(BAD)}\n{{oops\n")
    return path


def rejected(path):
    return [row["row"] for row in parse_jsonl(path.read_text())]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_rejects_lie_beside_the_output_until_a_clean_run(cli, mixed, tmp_path):
    assert cli("convert", mixed, *SKIP, "--output", tmp_path / "out.jsonl").code == 0
    first, second = parse_jsonl((rejects := tmp_path / "out.jsonl.rejects").read_text())
    assert (first["format_version"], first["row"], second["row"]) == (1, BAD, "{oops")
    assert first["reason"].startswith(f"{mixed}, line 2: 2 steps but 1 labels")
    assert cli("convert", write_jsonl(mixed, [GOOD]), "--output", tmp_path / "out.jsonl").code == 0
    assert not rejects.exists()


def test_standard_output_has_a_temporary_or_a_stated_file(cli, mixed, tmp_path):
    assert rejected(Path(re.search(r"is in (\S+),", cli("convert", mixed, *SKIP).err)[1])) == [BAD, "{oops"]
    assert cli("convert", mixed, *SKIP, "--rejects", tmp_path / "own").code == 0
    assert rejected(tmp_path / "own") == [BAD, "{oops"]


def test_rejects_replace_nothing_else(cli, mixed, tmp_path):
    assert "not a rejects file" in cli("convert", mixed, *SKIP, "--rejects", mixed).err
    assert "of its own" in cli("convert", mixed, "--rejects", tmp_path / "out", "--output", tmp_path / "out").err
    (notes := tmp_path / "out.rejects").write_text("my notes")
    assert "prmtrain-rejects-" in cli("convert", mixed, *SKIP, "--output", tmp_path / "out").err
    assert notes.read_text() == "my notes"


def test_the_output_may_be_the_input(cli, mixed, tmp_path):
    mixed.chmod(0o600)
    before = contents(tmp_path)
    assert (cli("convert", mixed, "--output", mixed).code, contents(tmp_path)) == (2, before)
    for _ in range(2):  # the second run must not clear the only copy of the bad rows
        assert cli("convert", mixed, *SKIP, "--output", mixed).code == 0
        assert rejected(tmp_path / "mixed.jsonl.rejects") == [BAD, "{oops"]
    assert [row["labels"] for row in parse_jsonl(mixed.read_text())] == [GOOD["labels"]]
    assert sys.platform == "win32" or stat.S_IMODE(mixed.stat().st_mode) == 0o600


def test_a_failure_leaves_no_folder_and_no_rejects(cli, tmp_path):
    path = write_jsonl(tmp_path / "bad.jsonl", [BAD])
    assert cli("convert", path, *SKIP, "--output", tmp_path / "new/deep/out").code == 2
    assert cli("eval", path, *SKIP, "--output-dir", tmp_path / "new/deep").code == 2
    assert list(tmp_path.iterdir()) == [path]


def test_only_the_first_rank_touches_the_file(cli, mixed, tmp_path, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert cli("convert", mixed, *SKIP, "--rejects", tmp_path / "own").code == 0
        assert rejected(tmp_path / "own") == [BAD, "{oops"]


def test_a_run_has_the_same_rejects_from_the_cache(train, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [*branching_rows(), BAD])
    runs = [train(f"data.train={path}", "data.on_invalid=skip", name=name) for name in ("fresh", "cached")]
    assert ["Using the prepared data" in run.err for run in runs] == [False, True]
    assert [rejected(run.folder / "rejects.jsonl") for run in runs] == [[BAD], [BAD]]
    assert not list(tmp_path.glob("prmtrain-rejects-*"))


def test_tuning_and_inspecting(cli, base_model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "P", "solution": "S"}, {"problem": "Q"}])
    keys = [f"model.name_or_path={base_model('llama')}", f"data.train={rows}", f"train.output_dir={tmp_path / 'run'}"]
    assert cli("sft", *keys, "data.on_invalid=skip", "train.max_steps=1").code == 0
    assert rejected(tmp_path / "run/rejects.jsonl") == [{"problem": "Q"}]
    write_jsonl(rows, [GOOD, BAD])
    assert cli("inspect", rows, "--model", base_model("llama"), *SKIP, "--rejects", tmp_path / "own").code == 0
    assert rejected(tmp_path / "own") == [BAD]


def test_scoring_rejects_a_trace_that_is_too_long(cli, trained, tmp_path):
    long = {"problem": "P", "steps": ["a b c " * 3000]}
    rows = write_jsonl(tmp_path / "rows.jsonl", [GOOD, BAD, long])
    assert cli("score", rows, "--model", trained(), *SKIP, "--output", tmp_path / "out").code == 0
    assert [row["steps"] for row in rejected(tmp_path / "out.rejects")] == [BAD["steps"], long["steps"]]


def test_eval_replaces_its_files_together_or_not_at_all(evaluate, trained):
    first = evaluate([GOOD, BAD], "--model", trained(), *SKIP, "--perturb", 0)
    before = contents(first.folder)
    assert {path.name for path in before} == {"scores.jsonl", "report.html", "performance.json", "rejects.jsonl"}
    assert rejected(first.folder / "rejects.jsonl") == [BAD]
    late = evaluate([GOOD | {"correct": True}] * 2, "--model", trained(), "--samples", 1, "--perturb", 0)
    (first.folder / "scores.jsonl.progress").unlink()  # the scoring is kept
    assert (late.code, "--samples is 1" in late.err, contents(first.folder)) == (2, True, before)


def test_a_labeller_rejects_rows(cli, mixed, tmp_path):
    pytest.importorskip("z3")
    assert cli("label", "logic", "--generate", 1, "--workers", 1, "--output", mixed).code == 0
    mixed.write_text(mixed.read_text() + "{oops\n")
    assert cli("label", "logic", mixed, *SKIP, "--workers", 1, "--output", tmp_path / "out").code == 0
    assert rejected(tmp_path / "out.rejects") == ["{oops"]


def test_training_from_standard_input(train, monkeypatch):
    text = "".join(json.dumps(row) + "\n" for row in [BAD, *branching_rows()])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    run = train("data.train=-", "data.on_invalid=skip")
    assert (run.metrics["traces"], rejected(run.folder / "rejects.jsonl")) == (12, [BAD])
