"""Read rows in a format of your own. Defining the class is enough for `read_traces` and `train` to detect it."""

import json
import tempfile
from pathlib import Path

import prmtrain

MARKS = {"ok": True, "slip": False, "unchecked": None}
ROWS = [
    {"task": "What is 2 + 3 * 4?", "working": [["3 * 4 = 12", "ok"], ["2 + 12 = 14", "ok"]]},
    {"task": "What is 2 + 3 * 4?", "working": [["2 + 3 = 5", "slip"], ["5 * 4 = 20", "unchecked"]]},
    {"task": "What is half of 18?", "working": [["18 / 2 = 9", "ok"]], "topic": "fractions"},
]


class Homework(prmtrain.Format):
    name = "homework"
    fields = ("task", "working")  # a row that has these is detected as this format

    def read(self, row):
        steps, labels = [], []
        for text, mark in row.fields["working"]:
            if mark not in MARKS:  # prmtrain adds the file and line, and can skip the row
                raise prmtrain.InputError(f"the mark {mark!r} is unknown")
            steps.append(text)
            labels.append(MARKS[mark])
        return [self.trace(row, row.fields["task"], steps, labels)]


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "homework.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for trace in prmtrain.read_traces(path):
        print(trace.id, trace.problem, list(zip(trace.steps, trace.labels, strict=True)), trace.extra)
