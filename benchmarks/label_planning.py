"""Compare `prmtrain label planning` with VAL's verdicts on PlanBench, and its ratings with exhaustive search."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from prmtrain.labelling.planning import bundled
from prmtrain.labelling.planning.parse import parse_task
from prmtrain.labelling.planning.planner import RATINGS
from prmtrain.labelling.planning.task import read_action
from tests.support.plans import Exhaustive, compare_with_exhaustive_search, planbench_rows


def verdicts(data: Path) -> None:
    """Compare the check that sets `correct` with VAL's verdicts. It needs no planner."""
    pairs = Counter(
        (parse_task(row["domain"], row["problem"]).valid(list(map(read_action, row["steps"]))), row["correct"])
        for row in planbench_rows(data)
    )
    print(f"(correct, VAL): {dict(pairs)}")


def planbench(data: Path, folder: Path) -> None:
    rows = list(planbench_rows(data))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = time.perf_counter()
    command = [sys.executable, "-m", "prmtrain", "label", "planning", folder / "rows.jsonl"]
    traces = list(map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()))
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    pairs = Counter((trace["correct"], row["correct"]) for trace, row in zip(traces, rows, strict=True))
    print(f"{seconds:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time. (correct, VAL): {dict(pairs)}")
    same = []
    for trace, row in zip(traces, rows, strict=True):
        task, actions = parse_task(row["domain"], row["problem"]), list(map(read_action, row["steps"]))
        oracle, states = Exhaustive(task), task.run(actions)
        for at, action in enumerate(actions[: len(states)]):
            same.append(trace["labels"][at] == RATINGS[oracle.rate(states[: at + 1], action)])
    print(f"{sum(same):,} of their {len(same):,} ratings equal those of exhaustive search.")


def generated(problems: int, folder: Path) -> None:
    rng, pairs = random.Random(0), Counter()
    for name in bundled.GENERATORS:
        for size in [4, 5] * (problems // 2):
            problem = bundled.generate(name, size, rng)
            pairs += compare_with_exhaustive_search(bundled.domain_text(name), problem, folder, rng, walks=3)
    for (ours, theirs), count in pairs.most_common():
        print(f"{count:,} rated {ours}, and by exhaustive search {theirs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds pddl/blocksworld/gpt4_plans.json")
    parser.add_argument("--problems", type=int, default=6, help="to generate for each bundled domain")
    parser.add_argument("--verdicts-only", action="store_true", help="check PlanBench's plans without rating them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.data and arguments.verdicts_only:
            verdicts(arguments.data)
        elif arguments.data:
            planbench(arguments.data, Path(folder))
        generated(arguments.problems, Path(folder))


if __name__ == "__main__":
    main()
