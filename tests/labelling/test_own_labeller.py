"""Labellers from outside the package, run from Python, and a new one inside it."""

import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas
import pytest

import prmtrain
from prmtrain import InputError, Labeller, Trace, read_traces
from prmtrain.labelling.numbers import Numbers
from tests.support import ROOT, stub_server, tiny

ROWS = [{"problem": "P", "steps": ["a", "long"], "level": 2}, {"problem": "Q", "steps": ["b"], "level": 3}]


def short_steps(**settings):
    """The class is local, so that the workers cannot import it, as in a notebook."""

    @dataclass(frozen=True)
    class Short(Labeller):
        name = "short"
        most: int = 1
        kept: object = field(default=None, compare=False)

        def label(self, item, seed):
            return replace(item, labels=[len(step) <= self.most for step in item.steps])

    return Short(**settings)


def python(*words, folder=ROOT):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    result = subprocess.run([sys.executable, *map(str, words)], cwd=folder, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_the_example_labels_with_a_class_in_a_script():
    assert python("examples/own_labeller.py").splitlines() == [
        "What is 3 * 4 + 5? (True, True, None)",
        "What is 6 * 7 - 2? (False, True, None)",
    ]


def test_the_traces_are_returned_or_written_and_record_their_labeller(tmp_path):
    traces = short_steps().run(pandas.DataFrame(ROWS), workers=1)
    assert [(trace.labels, trace.extra["level"]) for trace in traces] == [((True, False), 2), ((True,), 3)]
    assert traces[0].extra["labelling"] == {"format_version": 1, "method": "short", "seed": 0, "settings": {"most": 1}}
    assert short_steps().run(ROWS, output=tmp_path / "out.jsonl", workers=2) is None
    assert read_traces(tmp_path / "out.jsonl") == traces
    again = short_steps(most=4).run(traces, workers=1)
    assert (again[0].labels, again[0].extra["labelling"]["settings"]) == ((True, True), {"most": 4})


def test_rows_of_its_own_and_rejects_from_reading_and_from_labelling(tmp_path):
    @dataclass(frozen=True)
    class Sum:
        terms: list

    @dataclass(frozen=True)
    class Sums(Labeller):
        name = "sums"
        fields = ("terms",)

        def read(self, row):
            if not row.get("terms"):
                raise InputError("it has no terms")
            return Sum(row["terms"])

        def label(self, item, seed):
            assert isinstance(item, Sum)
            if min(item.terms) < 0:
                raise InputError("a term is negative")
            for slip in (0, 1):
                yield Trace(f"Add {item.terms}.", [str(sum(item.terms) + slip)], [not slip])

    rows, output = [{"id": "a", "Terms": [1, 2]}, {"terms": []}, {"terms": [-1]}], tmp_path / "out.jsonl"
    with pytest.raises(InputError, match="<data>, row 2: it has no terms"):
        Sums().run(rows, output=output)
    Sums().run(rows, output=output, workers=1, on_invalid="skip")
    assert [(t.id, t.steps, t.labels) for t in read_traces(output)] == [
        ("a/0", ("3",), (True,)),
        ("a/1", ("4",), (False,)),
    ]
    assert [row["row"] for row in tiny.parse_jsonl(Path(f"{output}.rejects").read_text())] == rows[1:]


def test_python_gives_what_the_command_gives(cli, tmp_path):
    path = tiny.write_jsonl(tmp_path / "in.jsonl", [{"question": "Q", "answer": "3*12=36\n#### 36"}])
    written = tiny.parse_jsonl(cli("label", "numbers", path, "--siblings", 3, "--seed", 5).out)
    assert [trace.to_dict() for trace in Numbers(3).run(path, seed=5)] == written and len(written) == 4


def test_a_label_that_is_no_trace_is_reported(caplog):
    @dataclass(frozen=True)
    class Bare(Labeller):
        name = "bare"

        def label(self, item, seed):
            return [True]

    assert Bare().run(ROWS[:1]) == []
    assert "row 1: crash (`label` must give Traces, not True)" in caplog.text


def test_mistakes_are_named(tmp_path):
    class Plain(Labeller):
        name = "plain"

        def label(self, item, seed): ...

    path = tiny.write_jsonl(tmp_path / "in.jsonl", ROWS)
    for labeller, data, options, message in [
        (Plain(), ROWS, {}, "Plain must be a dataclass"),
        (short_steps(kept=threading.Lock()), ROWS, {}, "cannot be sent to the worker processes .* in `start`"),
        (short_steps(), ROWS, {"workers": 0}, "workers is 0"),
        (short_steps(), ROWS, {"on_invalid": "drop"}, "on_invalid is 'drop'"),
        (short_steps(), 7, {}, "data is 7"),
        (short_steps(), path, {"output": path}, "is also an input"),
    ]:
        with pytest.raises(InputError, match=message):
            labeller.run(data, **options)


NEW_FILE = """
from dataclasses import dataclass, replace

from prmtrain.labelling.base import PolicyLabeller, setting
from prmtrain.policy import PolicySettings, Prompt


@dataclass(frozen=True)
class Ask(PolicyLabeller):
    "Ask a policy whether a solution is right."

    name = "ask"
    policy: PolicySettings
    yes_word: str = setting("yes", "the reply that accepts it")
    votes: int = setting(1, "replies to ask for", least=1)

    def label(self, item, seed):
        (replies,) = self.sampler.sample([Prompt(item.problem, n=self.votes, seed=seed)])
        return replace(item, labels=[all(reply.text == self.yes_word for reply in replies)] * len(item.steps))
"""


def test_one_new_file_in_the_package_is_a_command(tmp_path):
    package = shutil.copytree(Path(prmtrain.__file__).parent, tmp_path / "prmtrain")
    (package / "labelling/ask.py").write_text(NEW_FILE)
    command = ("-m", "prmtrain", "label", "ask")
    assert "replies to ask for (default: 1)" in python(*command, "--help", folder=tmp_path)
    path = tiny.write_jsonl(tmp_path / "in.jsonl", ROWS)
    with stub_server.serve(lambda text, seed: "ja" if text == "P" else "nein") as server:
        flags = ("--policy", server.url, "--yes-word", "ja", "--votes", 2, "--format", "trace", "--workers", 1)
        rows = list(map(json.loads, python(*command, path, *flags, folder=tmp_path).splitlines()))
    assert [row["labels"] for row in rows] == [[True, True], [False]]
    assert rows[0]["labelling"]["settings"]["votes"] == 2
