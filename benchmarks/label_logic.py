"""Time `prmtrain label logic` with one worker, start-up included, on proofs that it generates first."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LABEL = [sys.executable, "-m", "prmtrain", "label", "logic"]


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", default="1000")
    parser.add_argument("--distractors", default="14", help="14 gives about as many facts as FoVer's example has")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        proofs, output = Path(folder, "proofs.jsonl"), Path(folder, "labelled.jsonl")
        made = ["--generate", arguments.problems, "--distractors", arguments.distractors, "--output", proofs]
        subprocess.run([*LABEL, *made], check=True)
        # As in FoVer's rows there is no gold answer, so Z3 has to find it too.
        rows = [json.loads(line) for line in proofs.read_text().splitlines()]
        proofs.write_text("".join(json.dumps({key: row[key] for key in ("problem", "steps")}) + "\n" for row in rows))
        start, before = time.perf_counter(), cpu_seconds()
        subprocess.run([*LABEL, proofs, "--workers", "1", "--output", output], check=True)
        seconds, used = time.perf_counter() - start, cpu_seconds() - before
        labels = [label for line in output.read_text().splitlines() for label in json.loads(line)["labels"]]
    steps = len(labels) - labels.count(None)
    print(f"{steps:,} of {len(labels):,} steps labelled in {seconds:.1f} s: {steps / seconds:.0f} a second")
    print(f"CPU time of all processes: {used:.1f} s, or {steps / used:.0f} steps a second a core")


if __name__ == "__main__":
    main()
