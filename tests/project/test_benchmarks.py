"""The benchmarks run, and their contenders do the same work. No time is asserted."""

import sys
from argparse import Namespace

import pytest

from benchmarks import cached, contenders, quality, recurrent, speed
from benchmarks.raw_rows import write_raw_rows
from benchmarks.workloads import WORKLOADS, as_trained, every_prefix, save_rows
from prmtrain import Trace, read_traces
from prmtrain.packing.forest import build_pack
from tests.support import ROOT, runs, tiny

pytestmark = pytest.mark.slow

ONLY_FOUR_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "jiter", "datasets", "trl", "pyarrow", "matplotlib", "wandb", "optuna"]))
from benchmarks import gpu
sys.exit(gpu.main("--device cpu --shape tiny --problems 4 --max-tokens 1024 --steps 1 --no-compile --peak 1".split()))
"""


def test_the_gpu_benchmark_needs_few_packages_and_no_network(tmp_path):
    environment = runs.environment(HF_HUB_OFFLINE=1)
    printed = runs.finish([sys.executable, "-c", ONLY_FOUR_PACKAGES], tmp_path / "log", cwd=ROOT, env=environment)
    assert "| tiles, bf16, LoRA |" in printed
    assert "| tiles | phase 1 |" in printed


def test_the_contenders_compute_the_tokens_that_they_should(base_model, trained, tmp_path):
    rows = save_rows(as_trained(read_traces(tiny.write_jsonl(tmp_path / "a", tiny.branching_rows()))), tmp_path / "b")
    job = contenders.Job(base_model("llama"), rows, tmp_path / "run", 1024, ("data.max_length=1024",), None)
    lengths = [len(row.input_ids) for row in contenders.encoded_rows(job)]
    tree, limit, padded = (contenders.CONTENDERS[name][1](job).tokens for name in ("tree", "limit", "rows"))
    assert tree <= limit <= tree + max(lengths) < sum(lengths) <= padded
    job = contenders.Job(trained(), rows, tmp_path, 1024, job.overrides, None)
    assert (
        contenders.score(job).tokens
        == tree
        < contenders.score_sorted(job).tokens
        < contenders.score_in_order(job).tokens
    )


def test_the_recurrent_benchmark_counts_each_layouts_tokens(base_model, tmp_path):
    rows = save_rows(as_trained(read_traces(tiny.write_jsonl(tmp_path / "a", tiny.branching_rows()))), tmp_path / "b")
    job = contenders.Job(base_model("qwen3_5"), rows, tmp_path / "run", 1024, ("data.max_length=1024",), None)
    encoded = contenders.encoded_rows(job)
    tree, padded = (recurrent.epoch(job, layout).tokens for layout in ("tree", "rows"))
    assert tree == len(build_pack(encoded).input_ids) < sum(len(row.input_ids) for row in encoded) <= padded


def test_a_slow_contender_is_not_repeated(monkeypatch, tmp_path):
    monkeypatch.setattr(speed, "apart", lambda _, name, job: (contenders.Epoch(700 if name == "trl" else 1, 1), 1))
    done = speed._race(WORKLOADS["unbranched"], contenders.Job(*[tmp_path] * 3, 1, (), None), 3, 600)
    assert {name: len(own) for name, own in done.items()} == {"tree": 3, "rows": 3, "trl": 1}


def test_a_search_is_scored_along_its_solution_with_four_candidates_a_step():
    steps = [*"abcdefghijk"]
    (rounds,) = cached.searches([Trace("P", ["a", "other"]), Trace("P", steps), Trace("Q", steps[:9])])
    assert [[trace.steps[-1] for trace in rounds[at]] for at in (1, 9)] == [["b", "other", "c", "d"], [*"jkab"]]
    assert [{trace.steps[:-1] for trace in each} for each in rounds] == [{tuple(steps[:at])} for at in range(10)]


def test_every_prefix_trains_its_last_step():
    rows = every_prefix([Trace("P", ["a", "b", "c"], [True, False, None])])
    assert [row.labels for row in rows] == [(True,), (None, False), (None, None, False)]


def test_generated_raw_rows_read_as_prm800k(tmp_path):
    path = write_raw_rows(tmp_path / "raw.jsonl", 200, ["So we add 2 and 3 to get 5.", "Then we halve it to get 2."])
    labels = sum(label is not None for trace in read_traces(path) for label in trace.labels)
    assert labels == path.read_text().count('"rating"') == pytest.approx(11 * 200, rel=0.15)


def test_quality_draws_its_curves(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(quality, "RATES", (1e-3,))
    quality.run(Namespace(problems=2, repeats=1, plot=tmp_path / "plot.png"), tmp_path)
    assert "| rows | 0.001 |" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
