"""What the trackers get, read back from their own files."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from prmtrain import PRM, read_traces
from tests.support import runs, tiny
from tests.support.runs import as_if_killed, metrics, wandb_records

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def test_wandb_gets_the_loss_metrics_speed_recipe_and_examples(train, rows_file, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    settings = ("train.report_to=wandb", f"data.eval={rows_file}", "train.logging_steps=1", "train.save_steps=1")
    run = train(*settings, "packing.max_tokens=60")
    (record,) = wandb_records(tmp_path)
    steps = [row for row in record["rows"] if "train/loss" in row]
    assert sum(row["train/loss"] for row in steps) / 2 == pytest.approx(run.metrics["train_loss"])
    assert [row["train/sharing_ratio"] for row in steps] == [run.metrics["sharing_ratio"]] * 2
    seconds = sum(run.metrics["packed_tokens"] / row["train/tokens_per_second"] for row in steps)
    assert 0 < seconds < run.metrics["train_runtime"]
    last = [row for row in record["rows"] if "eval/loss" in row][-1]
    assert (last["eval/loss"], last["eval/step_auroc"]) == (run.metrics["eval_loss"], run.metrics["eval_step_auroc"])
    assert record["summary"]["eval_loss"] == run.metrics["eval_loss"]
    resolved = {"prm.head": "classifier", "data.neutral": "positive", "packing.max_tokens": 60, "data.max_length": 1024}
    assert resolved.items() <= record["config"].items()
    (model,) = record["artifacts"]["final_model"]
    assert {"prm.json", "model.safetensors", "tokenizer.json"} <= model

    (file,) = record["folder"].rglob("scored_examples*.table.json")
    table = json.loads(file.read_text())
    scored = {each.trace.id: each for each in PRM.from_pretrained(run.folder).score_traces(read_traces(rows_file))}
    assert len(table["data"]) == run.metrics["eval_data"]["labelled_steps"]
    for row in (dict(zip(table["columns"], line, strict=True)) for line in table["data"]):
        assert row["text"] == scored[row["id"]].trace.steps[row["step"]]
        assert row["score"] == pytest.approx(scored[row["id"]].step_scores[row["step"]], abs=1e-5)

    as_if_killed(run.folder, tmp_path / "again", 1)
    assert train(*settings, "packing.max_tokens=60", "train.resume=true", name="again").code == 0
    assert {each["id"] for each in wandb_records(tmp_path)} == {record["id"]}


def test_nothing_is_reported_unless_asked_for(train, tmp_path):
    run = train("train.logging_steps=1")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    rows = tiny.parse_jsonl((run.folder / "log.jsonl").read_text())
    assert [(row["step"], row["format_version"]) for row in rows if "tokens_per_second" in row] == [(1, 1), (2, 1)]


def test_other_trackers_get_the_same(base_model, rows_file, tmp_path):
    """With no evaluation data, the examples are from the training data."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    local = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TRACKIO_DIR": tmp_path / "trackio",
        "HF_HUB_OFFLINE": 1,
    }
    settings = [f"model.name_or_path={base_model('llama')}", f"data.train={rows_file}", "train.output_dir=run"]
    command = [*runs.PRMTRAIN, "train", *settings, "train.report_to=[tensorboard, mlflow, trackio]"]
    runs.finish(command, tmp_path / "log", env=runs.environment(**local))
    ratio = metrics(tmp_path / "run")["sharing_ratio"]

    (file,) = tmp_path.rglob("events.out.*")
    events = EventAccumulator(str(file)).Reload()
    assert events.Scalars("train/sharing_ratio")[0].value == pytest.approx(ratio)
    assert {"train/loss", "train/tokens_per_second"} <= set(events.Tags()["scalars"])
    args, table = (
        events.Tensors(f"{n}/text_summary")[0].tensor_proto.string_val[0] for n in ("args", "scored_examples")
    )
    assert json.loads(args)["prm.head"] == "classifier"
    assert b"| 0 + 3 = 3 | correct | 0." in table

    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        assert dict(database.execute("select key, value from metrics"))["sharing_ratio"] == ratio
        assert dict(database.execute("select key, value from params"))["prm.head"] == "classifier"
    assert "0 + 3 = 3" in next(tmp_path.rglob("scored_examples.json")).read_text()

    stored = b"".join(path.read_bytes() for path in (tmp_path / "trackio").rglob("*") if path.is_file())
    assert [text for text in (b"train/sharing_ratio", b"prm.head", b"0 + 3 = 3") if text not in stored] == []
