"""Run a program's tests in a subprocess, within limits that contain accidents. This is no security sandbox."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

OUTPUT_BYTES = 2**20  # of what is printed, and of any one file
_HARNESS = Path(__file__).with_name("harness.py")
_CLOCK_FACTOR = 5  # the limit is on CPU time, which a busy machine does not use up; the clock stops a sleeper


@dataclass(frozen=True)
class Outcome:
    """The result of a program's tests.

    `status` is passed or failed, or says why there is no verdict: time-out, memory, output, import or crash.
    """

    status: str
    error: str | None  # the exception that ended the tests
    seconds: float  # of CPU time


def run_tests(imports: str, program: str, tests: str, *, seconds: float, megabytes: int) -> Outcome:
    """Run the three sources in order, as one module, in an empty folder. `seconds` limits the CPU time."""
    with tempfile.TemporaryDirectory(prefix="prmtrain-code-", ignore_cleanup_errors=True) as scratch:
        files = {Path(scratch, "imports"): imports, Path(scratch, "program"): program, Path(scratch, "tests"): tests}
        for file, source in files.items():
            file.write_text(source, encoding="utf-8")
        (folder := Path(scratch, "work")).mkdir()
        arguments = [seconds, megabytes * 2**20, OUTPUT_BYTES, *files]
        verdict, code, used = _supervise(list(map(str, arguments)), folder, _CLOCK_FACTOR * seconds + 1)
    if verdict:
        status, _, error = verdict.partition(" ")
        return Outcome(status, error or None, used)
    if verdict is None or code == -signal.SIGPROF:
        return Outcome("time-out", None, used)
    return Outcome("output" if code == -signal.SIGXFSZ else "crash", None, used)


def _supervise(arguments: list[str], folder: Path, clock: float) -> tuple[str | None, int, float]:
    """Run the harness, and kill all that it started. Return its verdict, its exit code and its CPU time.

    The verdict is empty if the harness died, and None if it gave none within `clock` seconds.
    """
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb", buffering=0) as verdicts, folder.with_name("output").open("wb") as output:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-B", "-W", "ignore", _HARNESS, str(writing), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=_environment(folder),
                pass_fds=[writing],
                process_group=0,
            )
        finally:
            os.close(writing)
        try:
            ready = select.select([verdicts], [], [], clock)[0]
            verdict = verdicts.read(256).decode(errors="replace") if ready else None
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has only just ended
                os.killpg(process.pid, signal.SIGKILL)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
    return verdict, process.returncode, usage.ru_utime + usage.ru_stime


def _environment(folder: Path) -> dict[str, str]:
    """Return what Python needs to start, without the user's secrets, and with the same hash seed in every run."""
    kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    fixed = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return kept | fixed | {"HOME": str(folder), "TMPDIR": str(folder)}
