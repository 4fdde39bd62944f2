"""What a killed writer leaves is cleared by the next one, and a live writer is left alone."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from prmtrain import InputError
from prmtrain.runtime.files import atomic_folder, new_folder, write_json

WRITER = """
import pathlib, sys
from prmtrain.runtime.files import *
def wait():
    print(flush=True)
    sys.stdin.read()
kind, path = sys.argv[1], pathlib.Path(sys.argv[2])
if kind == "file":
    with open_output(path):
        wait()
    sys.exit()
with atomic_folder(path) if kind == "folder" else new_folder(path, last="a") as staged:
    for name in "ab":
        (staged / name).write_text("first")
    if kind == "moving":
        rename = pathlib.Path.rename
        pathlib.Path.rename = lambda *given: (rename(*given), wait())
    else:
        wait()
"""


@contextmanager
def writer(kind, path):
    """A process that is in the middle of writing. It finishes when the block ends, unless it was killed."""
    with subprocess.Popen([sys.executable, "-c", WRITER, kind, path], stdin=-1, stdout=-1) as process:
        assert process.stdout.readline()
        yield process


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_only_a_dead_writers_files_are_removed(tmp_path, kind):
    target = tmp_path / "a" if kind == "file" else tmp_path
    with writer(kind, target) as alive:
        with writer(kind, target) as dead:
            dead.kill()
        assert len([*tmp_path.glob(".*")]) == 2
        with atomic_folder(tmp_path):
            write_json(tmp_path / "b", {})
        assert len([*tmp_path.glob(".*")]) == 1
    assert (alive.returncode, names(tmp_path)) == (0, ["a", "b"])


@pytest.mark.parametrize(("kind", "exists"), [("new", False), ("new", True), ("moving", True)])
def test_a_new_folder_can_be_written_again_after_a_kill(tmp_path, kind, exists):
    if exists:
        (tmp_path / "out").mkdir()
    with writer(kind, tmp_path / "out") as process:
        process.kill()
    assert [*tmp_path.rglob(".*")]
    with new_folder(tmp_path / "out", last="c") as staged:
        (staged / "c").touch()
    assert names(tmp_path) == ["out", "out/c"]


def test_a_folder_that_another_process_is_filling_is_refused(tmp_path):
    with writer("new", tmp_path), pytest.raises(InputError, match="another process"), new_folder(tmp_path, last="c"):
        pass
    assert names(tmp_path) == ["a", "b"]
