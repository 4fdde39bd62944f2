"""Locks on a run's folder and on a progress file."""

import errno
import subprocess
import sys

import pytest

from prmtrain.errors import InputError
from prmtrain.runtime.jobs import open_progress
from prmtrain.runtime.locks import locked, try_lock

fcntl = pytest.importorskip("fcntl")

HOLD = """
import sys
from prmtrain.runtime.locks import locked
with locked(sys.argv[1], ""):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_process_releases_its_lock_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="busy"), locked(tmp_path, "busy"):
            pass
        holder.kill()
    with locked(tmp_path, "busy"):
        assert list(tmp_path.iterdir()) == []


def test_a_child_keeps_the_lock_on_its_log_until_it_ends(tmp_path):
    with (tmp_path / "log").open("ab") as log:
        assert try_lock(log.fileno())
        child = subprocess.Popen(
            [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE, stdout=log
        )
    with child, (tmp_path / "log").open("ab") as log:
        assert not try_lock(log.fileno())
        child.stdin.close()
        assert try_lock(log.fileno(), wait=True)


def test_two_runs_cannot_share_a_progress_file(tmp_path):
    path = tmp_path / "out.progress"
    with open_progress(path, {}), pytest.raises(InputError, match="another run is writing"), open_progress(path, {}):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EBADF])
def test_a_file_system_without_locks_stops_nothing(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with locked(tmp_path, "busy"), open_progress(tmp_path / "out.progress", {}) as progress:
        assert len(progress) == 0
