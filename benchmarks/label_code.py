"""Time `prmtrain label code` on a file of problems, and look for processes that it left behind."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil


def left_in(folder: Path) -> list[psutil.Process]:
    """Return the run's processes that are still alive, known by the TMPDIR under the folder that they inherit."""
    processes = psutil.process_iter(["environ"])
    return [
        process for process in processes if (process.info["environ"] or {}).get("TMPDIR", "").startswith(str(folder))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `prmtrain label code`.")
    parser.add_argument("input")
    parser.add_argument("--output", help="keep the traces here")
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (scratch := folder / "scratch").mkdir()
        output = Path(arguments.output or folder / "traces.jsonl")
        command = [sys.executable, "-m", "prmtrain", "label", "code", arguments.input, "--output", output, *others]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"TMPDIR": str(scratch)}, check=True)
        seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{seconds:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time.")
        print(f"Left behind: {len(left_in(scratch))} processes, {len(list(scratch.iterdir()))} scratch files.")
        records = [json.loads(line)["labelling"] for line in output.read_text().splitlines()]
    kinds = Counter((record.get("mutation", {}).get("kind", "original"), record.get("tests")) for record in records)
    for kind in sorted({kind for kind, _ in kinds}):
        print(f"{kind}:", ", ".join(f"{count} {status}" for (of, status), count in kinds.most_common() if of == kind))


if __name__ == "__main__":
    main()
