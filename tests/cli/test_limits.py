"""A full disk and a low memory limit. The kernel itself refuses, by a limit or through /dev/full."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import runs, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /dev/full")


@contextmanager
def file_limit(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("command", ["convert", "score", "eval", "label"])
def test_a_refused_write_is_named_and_the_earlier_output_stays(cli, trained, rows_file, tmp_path, command):
    worked = [{"problem": f"Add {n}.", "solution": f"{n} + 1 = {n + 1}"} for n in range(9)]
    worked, out = tiny.write_jsonl(tmp_path / "worked.jsonl", worked), tmp_path / "out"
    arguments = {
        "convert": [rows_file, "--output", out],
        "score": [rows_file, "--model", trained(), "--output", out],
        "eval": [rows_file, "--model", trained(), "--perturb", 0, "--resamples", 0, "--output-dir", out],
        "label": ["numbers", worked, "--workers", 1, "--output", out],
    }[command]
    assert cli(command, *arguments).code == 0
    before = contents(tmp_path)
    with file_limit(1000):
        run = cli(command, *arguments)
    message = run.err.splitlines()[-1]
    place = "Set TMPDIR" if command in ("score", "eval") else f"cannot write {out}"  # those first copy their input
    assert (run.code, place in message, "File too large" in message) == (2, True, True), run.err
    assert {path: each for path, each in contents(tmp_path).items() if "progress" not in str(path)} == before
    assert ".prmtrain" not in message


@pytest.mark.parametrize("fails_at", ["config.json", "model.safetensors"])
def test_an_export_without_room_leaves_nothing(cli, trained, tmp_path, fails_at):
    with file_limit((trained() / fails_at).stat().st_size // 2):
        run = cli("export", trained(), "--output-dir", tmp_path / "out")
    assert (run.code, contents(tmp_path)) == (2, {})
    assert f"cannot write {tmp_path / 'out'}: File too large" in run.err


def test_a_full_device_is_named(cli, rows_file):
    assert "cannot write /dev/full: No space left" in cli("convert", rows_file, "--output", "/dev/full").err
    with Path("/dev/full").open("wb") as full:
        run = subprocess.run([*runs.PRMTRAIN, "convert", rows_file], stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.returncode == 2
    assert run.stderr == "prmtrain: error: cannot write standard output: No space left on device.\n"


def limited(limit, *command):
    return ["bash", "-c", f'ulimit {limit}; exec "$@"', "bash", *map(str, command)]


@pytest.mark.parametrize("limit", ["-v 60000", "-v 300000", "-d 60000"])
def test_a_low_memory_limit_is_named(trained, rows_file, limit):
    command = limited(limit, *runs.PRMTRAIN, "score", rows_file, "--model", trained())
    run = subprocess.run(command, capture_output=True, text=True, env=runs.environment(), timeout=60)
    assert (run.returncode, "Traceback" in run.stderr) == (2, False), run.stderr
    assert "out of memory" in run.stderr and f"`ulimit {limit[:2]}`" in run.stderr


@pytest.mark.parametrize(
    ("sent", "to_child", "status"), [("SIGINT", False, 130), ("SIGKILL", False, -9), ("SIGABRT", True, 2)]
)
def test_under_a_limit_signals_reach_the_work_and_an_abort_is_explained(sent, to_child, status):
    command = limited("-v 8000000 -c 0", *runs.PRMTRAIN, "convert", "demo:arithmetic")
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=runs.environment()) as process:
        process.stdout.readline()
        (child,) = process.children()
        (child if to_child else process).send_signal(getattr(signal, sent))
        _, err = process.communicate(timeout=60)
    assert (process.returncode, b"probably out of memory" in err, b"Wrote" in err) == (status, to_child, False)
