"""Time `prmtrain eval` on generated samples in the shape of PRM800K's scored ones, beside parsing the same file."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def samples(problems: int, each: int, steps: int, formulas: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for problem in range(problems):
        ease, text = rng.random(), f"Problem {problem}. " + "Find the value of the expression. " * 5
        for _ in range(each):
            right = rng.random() < ease
            answer = "7" if right else str(8 + int(rng.expovariate(0.05)))
            if formulas and not right:
                answer = rng.choice([r"\frac{{\sqrt{{{}}}}}{{7}}", "x + {}", "{} + x", "(1, {})"]).format(
                    rng.randrange(formulas)
                )
            row = {"problem": text, "answer": None if rng.random() < 0.02 else answer, "is_correct": right}
            row |= {name: (rng.random() + 0.3 * right) / 1.3 for name in ("prm_score", "orm_score")}
            if steps:
                ratings = [rng.random() ** (0.2 if right else 0.5) for _ in range(steps)]
                row["steps"] = [f"So the next value is {rng.random()}, and we can go on from it." for _ in ratings]
                row["rating_probs"] = [{"1": 0.9 * p, "0": 0.1 * p, "-1": 1 - p} for p in ratings]
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--samples", type=int, default=1860)
    parser.add_argument("--steps", type=int, default=8, help="in each sample; 0 leaves only the solution's scores")
    parser.add_argument(
        "--formulas", type=int, default=0, help="wrong answers are formulas, this many of each of 4 shapes"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "samples.jsonl")
        with path.open("w") as stream:
            stream.writelines(
                json.dumps(row) + "\n"
                for row in samples(arguments.problems, arguments.samples, arguments.steps, arguments.formulas)
            )
        start = time.perf_counter()
        with path.open("rb") as stream:
            rows = sum(bool(json.loads(line)) for line in stream)
        parsed = time.perf_counter()
        subprocess.run([sys.executable, "-m", "prmtrain", "eval", path, "--output-dir", folder], check=True)
        parsing, seconds = parsed - start, time.perf_counter() - parsed
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"\n{rows:,} samples, {path.stat().st_size / 1e6:,.0f} MB: {seconds:.1f} s and {peak / 1e9:.2f} GB at most."
        )
        print(f"That is {seconds / parsing:.1f}x the {parsing:.1f} s that json.loads takes over the file.")


if __name__ == "__main__":
    main()
