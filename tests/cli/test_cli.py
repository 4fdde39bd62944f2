import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "command", [[], ["train"], ["convert"], ["inspect"], ["score"], ["eval"], ["export"], ["sft"], ["sweep"]]
)
def test_help_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "prmtrain", *command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, result.stdout[:15]) == (0, "usage: prmtrain")
    assert "prmtrain.cli" in imported
    assert not imported & {"torch", "transformers", "datasets"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["trian"], "Did you mean 'train'"),
        (["train"], "prmtrain train quickstart"),
        (["train", "quickstart", "data.nuetral=class"], "Did you mean 'data.neutral'"),
        (["convert", "missing.jsonl"], "no such file"),
        (["convert", "~no-such-user/rows.jsonl"], "no such file"),
        (["convert", "demo:arithmetic", "data.seed=1"], "no effect on `convert`"),
        (["convert", "demo:arithmetic", "--output", "."], "it is a folder"),
        (["inspect", "demo:arithmetic"], "give --model"),
    ],
)
def test_a_mistake_exits_2_with_a_message(cli, arguments, message):
    result = cli(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_closed_pipe_is_not_a_crash():
    command = [sys.executable, "-m", "prmtrain", "convert", "demo:arithmetic"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["steps"]
        process.stdout.close()
        assert process.stderr.read() == b""


def test_what_a_library_prints_is_kept_off_stdout(cli, rows_file, monkeypatch):
    """As transformers does on import, when WANDB_MODE is offline."""
    from prmtrain.data.read import Parser

    monkeypatch.setattr(Parser, "report", lambda _: print("a library's note"))
    rows, report = cli("convert", rows_file), cli("inspect", rows_file, "--model", "demo:tiny", "--json")
    assert json.loads(report.out)["traces"] == len([*map(json.loads, rows.out.splitlines())]) > 0
    assert "a library's note" in rows.err and "a library's note" in report.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert a --rejects r", "--rejects has no effect without --on-invalid skip"),
        ("label numbers a --rejects r", "--rejects has no effect without"),
        ("eval a --output-dir d --model-separator ;", "--model-separator has no effect without --model"),
        ("eval a --output-dir d --perturb=5", "--perturb has no effect without --model"),
        ("eval a packing.layout=rows --output-dir d", "packing.layout has no effect without --model"),
        ("search a --policy p --method single --cache-tokens 5", "--cache-tokens has no effect without --model"),
        ("search a --policy p --model m --server s --cache-tokens 5", "--cache-tokens has no effect with --server"),
        ("score a --model m --server s model.dtype=float16", "model.dtype has no effect with --server"),
        ("search a --policy p --temperature 0 --seed 1", "--seed has no effect at --temperature 0"),
        ("label rollouts a --policy p --temperature 0 --top-p 0.5", "--top-p has no effect at --temperature 0"),
        ("label logic a --seed 1", "--seed has no effect on given proofs"),
        ("inspect a --model m model.name_or_path=n", "model.name_or_path has no effect with --model"),
        ("sweep s --output-dir d --gpus-per-trial 1", "--gpus-per-trial has no effect without --gpus"),
        ("sweep fover-qwen --output-dir d --seed 1", "--seed has no effect on a grid"),
    ],
)
def test_a_flag_without_effect_is_an_error(cli, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*line.split())
    assert (result.code, message in result.err) == (2, True), result.err


def test_rejects_take_effect_by_the_recipe_key_too(cli, rows_file, tmp_path):
    assert cli("convert", rows_file, "data.on_invalid=skip", "--rejects", tmp_path / "rejects").code == 0
