"""The grader's process. Which answers count as equal is tested with the evaluation."""

import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from prmtrain.verify.answers import Grader

UNGUARDED = """
from concurrent.futures import ThreadPoolExecutor
from prmtrain.verify.answers import Grader
print(ThreadPoolExecutor().submit(Grader().verdict, "1 + x", "x + 1").result())
"""


@pytest.mark.slow
def test_a_stuck_grading_ends_quietly_and_an_idle_process_stays(capfd):
    with closing(Grader(seconds=2)) as grader:
        assert grader.verdict("1 + x", "x + 1") is True
        first = psutil.Process(grader._process.pid)
        if sys.platform == "linux":
            assert first.rlimit(psutil.RLIMIT_DATA)[0] == 4 * 2**30
        time.sleep(2.2)
        assert grader.verdict("2", "3") is False
        assert grader.verdict("9^{9^{9^{9}}}", "1") is None
        assert not first.is_running()
        assert grader.verdict("2 + x", "x + 2") is True
    assert grader.counts == {"answers_graded": 4, "distinct_answers_not_graded_in_time": 1}
    assert capfd.readouterr().err == ""


def test_a_script_without_a_main_guard_can_grade_from_a_thread(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=120) == "True\n"


def test_a_process_that_cannot_start_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(OSError, match="did not start"):
        Grader().verdict("1 + x", "x + 1")
