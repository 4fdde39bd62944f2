import json
import subprocess
import sys

import pytest
import tiny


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
        (["convert", "demo:arithmetic", "data.neutral=class"], "no effect on `convert`"),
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


def test_inspect_counts_and_renders(cli, tmp_path):
    rows = [{"problem": "P", "steps": ["a", last], "labels": [True, last == "b"]} for last in "bc"]
    command = ("inspect", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--model", "demo:tiny")
    report = json.loads(cli(*command, "--json").out)
    expected = {"traces": 2, "labelled_steps": 4, "row_tokens": 14, "packed_tokens": 9, "sharing_ratio": 14 / 9}
    assert expected.items() <= report.items()
    assert [mark["position"] for mark in report["example"]["supervised"]] == [4, 6]
    text = cli(*command).out
    assert "sharing 1.56x" in text
    assert "P\n\na\n\n<<step 0, token 4: correct>>b\n\n<<step 1, token 6: correct>>" in text


def test_inspect_predicts_training(cli, train, rows_file):
    run = train("packing.max_tokens=45", "data.max_length=33", "prm.template=plain")
    report = json.loads(cli("inspect", rows_file, "--recipe", run.folder / "recipe.yaml", "--json").out)
    assert report["counts"]["overlong_traces_cut"] > 0
    for key in ("traces", "labelled_steps", "packs", "row_tokens", "packed_tokens", "counts"):
        assert report[key] == run.metrics[key]


def test_inspect_on_unlabelled_data(cli, tmp_path):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "P", "steps": ["a"]}])
    result = cli("inspect", path, "--model", "demo:tiny")
    assert result.code == 0
    assert "No step is supervised" in result.out
