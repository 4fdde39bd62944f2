import os
import shutil
import sys
import threading

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.runs import weights

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRMTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def hit(run):
    assert run.code == 0, run.err
    assert ("Using the prepared data" in run.err) != ("Preparing the data." in run.err)
    return "Using the prepared data" in run.err


def test_a_second_run_is_the_same_and_repeats_the_warnings(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.branching_rows(), {"problem": "P", "steps": []}])
    settings = (f"data.train={path}", "data.on_invalid=skip", "data.eval_fraction=0.25", "packing.max_tokens=50")
    first, second = train(*settings, name="first"), train(*settings, name="second")
    assert (hit(first), hit(second)) == (False, True)
    assert torch.equal(weights(first.folder), weights(second.folder))
    varying = {"train_runtime": 0, "peak_memory_bytes": 0}
    assert first.metrics | varying == second.metrics | varying
    assert first.out.partition("Held out")[2] == second.out.partition("Held out")[2]
    assert f"Skipped: {path}, line 13" in second.err
    assert hit(train(*settings, "train.learning_rate=0.1", "train.seed=1", "train.max_steps=3", name="third"))


def test_whatever_changes_the_packs_is_a_miss(train, base_model, rows_file, tmp_path):
    path = shutil.copy(rows_file, tmp_path / "rows.jsonl")
    assert not hit(train(f"data.train={path}"))
    other = shutil.copytree(base_model("llama"), tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.backend_tokenizer.normalizer = tiny.normalizers.Lowercase()
    tokenizer.save_pretrained(other)
    changes = ["data.neutral=negative", "data.train.weight=2", "prm.class_weights.wrong=2", "prm.marker=;"]
    changes += [
        "packing.max_tokens=50",
        "packing.layout=rows",
        "packing.branch_tokens=20",
        "data.max_length=30",
        f"model.name_or_path={other}",
    ]
    for number, change in enumerate(changes):
        assert not hit(train(f"data.train={path}", change, name=str(number))), change
    before = path.stat()
    path.write_text(path.read_text().replace("0.9", "0.1"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = train(f"data.train={path}", name="edited")
    assert (hit(edited), edited.metrics["labels"]["wrong"]) == (False, 12)


@pytest.mark.parametrize(
    ("name", "damage"),
    [("train.packs", lambda data: data[: len(data) // 2]), ("facts", lambda data: data.replace(b"traces", b"trices"))],
)
def test_a_damaged_entry_is_prepared_again(train, cache, name, damage):
    first = train(name="first")
    (entry,) = cache.iterdir()
    (entry / name).write_bytes(damage((entry / name).read_bytes()))
    second = train(name="second")
    assert (hit(second), "is damaged" in second.err, hit(train())) == (False, True, True)
    assert torch.equal(weights(first.folder), weights(second.folder))


def test_training_needs_no_cache(train, cache):
    assert not hit(train("data.cache=false", name="off"))
    cache.write_text("a file, so nothing can be stored under it")
    run = train()
    assert (hit(run), "is not cached" in run.err) == (False, True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_read_once(train, rows_file, tmp_path, cache):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[rows_file.read_bytes()], daemon=True).start()
    assert train(f"data.train={pipe}").metrics["traces"] == 12
    assert not cache.exists()
