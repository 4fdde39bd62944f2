"""The grader's process. Which answers count as equal is in test_equality.py."""

import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from prmtrain.verify.answers import Grader

UNGUARDED = """
import resource
from concurrent.futures import ThreadPoolExecutor
from prmtrain.verify.answers import Grader
from prmtrain.verify.execute import run_tests
resource.setrlimit(resource.RLIMIT_DATA, (3_000_000_000, 3_000_000_000))
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 2**30))
check = "assert resource.getrlimit(resource.RLIMIT_FSIZE)[0] == 500_000"
print(run_tests("import resource", "", check, seconds=10, megabytes=4096).status)
print(ThreadPoolExecutor().submit(Grader().verdict, "1 + x", "x + 1").result())
"""


@pytest.mark.slow
def test_a_stuck_grading_ends_quietly_and_an_idle_process_stays(capfd, caplog):
    with closing(Grader(seconds=2)) as grader:
        assert grader.verdict("1 + x", "x + 1") is True
        first = psutil.Process(grader._process.pid)
        if sys.platform == "linux":
            assert first.rlimit(psutil.RLIMIT_DATA)[0] == 4 * 2**30
        time.sleep(2.2)
        assert grader.verdict("2", "3") is False
        assert [grader.verdict("9^{9^{9^{9}}}", "1") for _ in range(2)] == [None, None]
        assert not first.is_running()
        assert grader.verdict("2 + x", "x + 2") is True
    assert grader.counts == {
        "answers_graded": 5,
        "answers_not_graded_in_time": 2,
        "distinct_answers_not_graded_in_time": 1,
    }
    assert ["too much time" in record.message for record in caplog.records] == [True]
    assert "Timeout" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_script_without_a_main_guard_can_grade_from_a_thread_under_lower_limits(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    assert (
        subprocess.check_output([sys.executable, "-B", tmp_path / "script.py"], text=True, timeout=120)
        == "passed\nTrue\n"
    )


def test_a_process_that_cannot_start_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(OSError, match=r"did not start.*installed"):
        Grader().verdict("1 + x", "x + 1")
