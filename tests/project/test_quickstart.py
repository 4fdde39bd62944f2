import json
import os
import re
import subprocess
import sys

import pytest

from prmtrain import PRM, read_traces

pytestmark = pytest.mark.slow


def test_the_labels_are_true_and_the_splits_apart():
    train, test = (read_traces("demo:arithmetic", split=split) for split in ("train", "test"))
    assert not {trace.problem for trace in train} & {trace.problem for trace in test}
    for trace in train + test:
        for step, label in zip(trace.steps, trace.labels, strict=True):
            left, sign, right, _, result = step.split()
            assert label in (None, int(left) + int(sign + right) == int(result))
        assert trace.labels[-1] is not None


def test_the_quickstart_learns_without_a_download(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "prmtrain", "train", "quickstart"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "runs/quickstart/metrics.json").read_text())
    assert metrics["eval_step_auroc"] >= 0.95
    assert metrics["overlapping_problems"] == 0
    assert re.findall(r"(\w+) +\d+ [-+] \d+ = \d+ +<-- scored as wrong", result.stdout) == ["wrong"]
    assert "demonstration" in result.stdout
    assert "PRM800K" in result.stdout
    prm = PRM.from_pretrained(tmp_path / "runs/quickstart")
    problem = "Start with 4. Add 3. Subtract 2. Add 1. What is the result?"
    assert prm.score(problem, ["4 + 3 = 7", "7 - 2 = 9", "9 + 1 = 10"]).first_error == 1
