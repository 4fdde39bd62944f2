import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from prmtrain.data.read import read_traces
from prmtrain.errors import InputError
from prmtrain.labelling.base import require
from prmtrain.policy import PolicyError
from tests.support import ROOT, scripted_labeller, tiny
from tests.support.scripted_labeller import run

pytestmark = pytest.mark.slow


def rows(folder):
    return tiny.parse_jsonl((folder / "out.jsonl").read_text())


def started(folder):
    return (folder / "started").read_text().split()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_output_depends_on_the_seed_and_not_on_the_workers(tmp_path, capfd, caplog):
    caplog.set_level("INFO", "prmtrain")
    actions = ["slow", "ok", "ok", "twice", "nothing", "print"]
    counts = run(tmp_path, *actions)
    text, first = (tmp_path / "out.jsonl").read_text(), rows(tmp_path)
    assert [row["id"] for row in first] == ["i0", "i1", "i2", "i3/0", "i3/1", "i5"]
    assert first[1]["labels"] != first[2]["labels"]  # equal items draw apart
    assert "Wrote 6 traces" in caplog.text
    assert {"items": 6, "decided": 5, "items_without_traces": 1}.items() <= counts.items()
    assert "unknown" not in counts
    assert {"format_version": 1, "method": "scripted", "seed": 0}.items() <= first[0]["labelling"].items()
    assert first[0]["labelling"]["settings"]["flavour"] == "plain"
    assert [trace.to_dict() for trace in read_traces(tmp_path / "out.jsonl")] == first
    assert {path.name for path in tmp_path.iterdir()} == {"out.jsonl", "started"}

    run(tmp_path, *actions, workers=3, output="-")
    assert capfd.readouterr().out == text
    run(tmp_path, "print")
    assert rows(tmp_path)[0]["labels"] == first[-1]["labels"]  # whatever its neighbours
    run(tmp_path, "print", seed=1)
    assert rows(tmp_path)[0]["labels"] != first[-1]["labels"]


def test_a_hang_or_a_crash_leaves_a_step_unlabelled_and_no_process(tmp_path, caplog):
    caplog.set_level("INFO", "prmtrain")
    before = psutil.Process().children(recursive=True)
    counts = run(tmp_path, "breed", "die", "raise", "ok", time_limit=2)
    assert [row["labelling"].get("unfinished") for row in rows(tmp_path)] == ["time-out", "crash", "crash", None]
    assert [row["labels"] for row in rows(tmp_path)[:3]] == [[True, None]] * 3
    assert {"items_timed_out": 1, "items_crashed": 2, "unknown": 3}.items() <= counts.items()
    assert " 3 unlabelled" in caplog.text
    assert "line 2: crash (killed by SIGKILL)" in caplog.text
    assert "line 3: crash (KeyError: 'k')" in caplog.text
    *pids, file = (tmp_path / "bred").read_text().split()
    assert all(map(is_gone, pids if sys.platform == "linux" else pids[:2]))
    assert not Path(file).exists()
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_leaves_no_process_and_continues(tmp_path, kill):
    actions = ["ok 1", "ok 2", "breed", "ok 3"]
    command = [sys.executable, "-m", scripted_labeller.__name__, tmp_path, *actions]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "bred").exists)
            wait_until(lambda: (tmp_path / "out.jsonl.progress").read_text().count("\n") == 3)
            with pytest.raises(InputError, match="another run is writing"):
                run(tmp_path, *actions)
        finally:
            process.send_signal(kill)
    *pids, file = (tmp_path / "bred").read_text().split()
    wait_until(lambda: all(map(is_gone, pids if sys.platform == "linux" else pids[:2])))
    assert not Path(file).exists()
    assert {path.name for path in tmp_path.iterdir()} == {"out.jsonl.progress", "started", "bred"}

    with (tmp_path / "out.jsonl.progress").open("a") as progress:
        progress.write('{"index": 2, "sta')
    (tmp_path / "mended").touch()
    counts, continued = run(tmp_path, *actions, workers=2), rows(tmp_path)
    assert sorted(started(tmp_path)) == ["i0", "i1", "i2", "i2", "i3"]
    assert (run(tmp_path, *actions), rows(tmp_path)) == (counts, continued)


def test_a_continued_run_tries_a_crashed_item_again(tmp_path):
    actions = ["die", "ok", "down"]
    with pytest.raises(PolicyError):
        run(tmp_path, *actions)
    (tmp_path / "mended").touch()
    assert "items_crashed" not in run(tmp_path, *actions)
    assert [(row["id"], None in row["labels"]) for row in rows(tmp_path)] == [(f"i{n}", False) for n in range(3)]
    assert started(tmp_path).count("i1") == 1


def test_a_changed_run_is_refused_and_the_progress_kept(tmp_path):
    with pytest.raises(PolicyError, match="down"):
        run(tmp_path, "ok", "down")
    path = tmp_path / "out.jsonl.progress"
    kept = path.read_text()
    for actions, options, message in [
        (["ok", "down now"], {}, "the input has changed"),
        (["down", "ok"], {}, "the input has changed"),
        (["ok", "down"], {"seed": 1}, "seed was 0 and is now 1"),
        (["ok", "down"], {"time_limit": 5}, "time_limit was 60.0 and is now 5.0"),
        (["ok", "down"], {"flavour": "mint"}, "flavour was 'plain' and is now 'mint'"),
    ]:
        with pytest.raises(InputError, match=f"{message}. To start afresh, delete"):
            run(tmp_path, *actions, **options)
        assert path.read_text() == kept
    header, line = kept.splitlines(keepends=True)
    for text, message in [
        (json.dumps(json.loads(header) | {"format_version": 2}) + "\n" + line, "format version 2"),
        (header + "\0\0\n" + line, "line 2: this is damaged"),
        ("my notes", "line 1: this is damaged, or no progress file"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            run(tmp_path, "ok", "down")
        assert path.read_text() == text


def test_an_invalid_item_stops_the_run_or_is_skipped(tmp_path):
    with pytest.raises(InputError, match=r"^line 2: it is bad\.$"):
        run(tmp_path, "ok", "invalid", "ok")
    assert not (tmp_path / "out.jsonl").exists()
    assert run(tmp_path, "ok", "invalid", "ok", on_invalid="skip")["invalid_items_skipped"] == 1
    assert [row["id"] for row in rows(tmp_path)] == ["i0", "i2"]
    assert started(tmp_path).count("i0") == 1


@pytest.mark.parametrize(
    ("flavour", "error", "message"), [("refuses", InputError, "no such flavour"), ("dies", OSError, "exit status 3")]
)
def test_a_worker_that_cannot_start_stops_the_run(tmp_path, flavour, error, message):
    with pytest.raises(error, match=message):
        run(tmp_path, "ok", flavour=flavour)
    assert not list(tmp_path.iterdir())


def test_a_missing_solver_names_its_extra():
    require("z3", "json")
    with pytest.raises(InputError, match=r'needs no_such_solver, .* pip install "\.\[z3\]"'):
        require("z3", "json", "no_such_solver")
