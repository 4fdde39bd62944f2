"""The quickstart on two cores, alone and beside four busy processes: `python -m benchmarks.busy`. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from benchmarks.measure import print_table


def seconds(neighbours: int) -> float:
    """Of the whole command, with the thread settings that a user would have: none."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "GOMP_", "MKL_"))}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for _ in range(neighbours):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        command = [sys.executable, "-m", "prmtrain", "train", "quickstart", f"train.output_dir={folder}/run"]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr, env=environment | {"PRMTRAIN_CACHE": folder})
        return time.perf_counter() - start


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    alone, beside = seconds(0), seconds(4)
    print_table(("Alone, s", "Beside four, s", "Ratio"), [(f"{alone:.0f}", f"{beside:.0f}", f"{beside / alone:.1f}")])
