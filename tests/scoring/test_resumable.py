"""`score` and `eval --model` in chunks: what a stopped run keeps, and what the next one may take from it."""

import json
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prmtrain import PRM, InputError, Trace, evaluate, read_traces
from prmtrain.runtime.jobs import Outcome, Progress
from prmtrain.runtime.spool import Spool
from prmtrain.scoring.chunks import Backlog
from prmtrain.scoring.resumable import scoring_progress
from prmtrain.scoring.scorer import MarkerScorer
from tests.support import runs, tiny

pytestmark = pytest.mark.slow

SMALL = "packing.max_tokens=40"
SKIP = ("--on-invalid", "skip")
ROWS = tiny.branching_rows(20)
OVERLONG = {"problem": "Long", "steps": ["a b c " * 3000]}


@pytest.fixture
def scored(monkeypatch):
    """The traces that a model scores. The first chunk to start once it has `stop` of them is interrupted."""

    class Seen(list):
        stop = None

    seen, probabilities = Seen(), MarkerScorer.probabilities

    def counting(self, traces, ledger, progress):
        if seen.stop is not None and len(seen) >= seen.stop:
            seen.stop = None
            raise KeyboardInterrupt
        tables = probabilities(self, traces, ledger, progress)
        seen.extend(trace for trace, table in zip(traces, tables, strict=True) if table is not None and progress)
        return tables

    monkeypatch.setattr(MarkerScorer, "probabilities", counting)
    return seen


@pytest.fixture
def score(cli, trained, tmp_path, scored):
    def run(rows, *flags, name="out", stop=None):
        scored.clear()
        scored.stop, path = stop, tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        packing = [] if "--server" in flags else [SMALL]
        result = cli("score", path, "--model", trained(), *packing, "--output", tmp_path / name, *flags)
        result.scored = len(scored)
        result.text = (tmp_path / name).read_text() if result.code == 0 else None
        return result

    return run


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def test_a_stopped_run_scores_only_the_rest_and_writes_the_same(score, trained, tmp_path):
    rows = [OVERLONG, {"problem": "no steps"}, *shuffled(ROWS), OVERLONG]
    flags = (*SKIP, "--model", trained("data.neutral=class"))
    whole, stopped = score(rows, *flags, name="whole"), score(rows, *flags, stop=45)
    assert (stopped.code, sorted(path.name for path in tmp_path.glob("*out*"))) == (130, ["out.progress"])
    with (tmp_path / "out.progress").open("a") as progress:
        progress.write('{"index": 1, "sta')
    rest = score(rows, *flags)
    assert (rest.text, stopped.scored + rest.scored) == (whole.text, 60)
    assert 0 < rest.scored <= 15
    assert (tmp_path / "out.rejects").read_text() == (tmp_path / "whole.rejects").read_text()
    assert rest.err.partition("Scored 60")[2].splitlines()[0] == whole.err.partition("Scored 60")[2].splitlines()[0]
    assert not (tmp_path / "out.progress").exists()


def test_chunks_give_the_scores_of_one_pass_in_the_order_of_the_input(score, trained, tmp_path):
    got = tiny.parse_jsonl(score(shuffled(ROWS)).text)
    expected = PRM.from_pretrained(trained()).score_traces(read_traces(tmp_path / "rows.jsonl"))
    for row, same in zip(got, expected, strict=True):
        assert (row["id"], row["step_scores"]) == (same.trace.id, pytest.approx(same.step_scores, abs=1e-5))


def test_a_tree_that_is_cut_keeps_its_ties(score, monkeypatch):
    probabilities, rng = MarkerScorer.probabilities, random.Random(0)

    def rounded(*arguments):
        error = 1 - rng.random() * 1e-7
        return [table * error for table in probabilities(*arguments)]

    monkeypatch.setattr(MarkerScorer, "probabilities", rounded)
    rows = [{"problem": "P", "steps": [f"Way {n % 2}.", f"So {n} + 3 = {n + 3}. " * 9]} for n in range(40)]
    assert len({row["step_scores"][0] for row in tiny.parse_jsonl(score(rows).text)}) == 2


@pytest.mark.parametrize(("last", "flags"), [(ROWS[0] | {"problem": "Mended"}, ()), (OVERLONG, SKIP)])
def test_a_late_bad_row_loses_nothing_before_it(score, last, flags):
    failed = score([*ROWS, OVERLONG])
    assert (failed.code, "rows.jsonl, line 61: the trace has" in failed.err) == (2, True)
    rest = score([*ROWS, last], *flags)
    assert rest.scored < 10
    assert rest.text == score([*ROWS, last], *flags, name="afresh").text


def test_changed_rows_are_noticed(score):
    score(ROWS, stop=45)
    rows = [row | {"note": "new"} for row in ROWS]
    rows[30]["steps"] = [step.replace("+", "-") for step in rows[30]["steps"]]
    rest = score(rows)
    assert ("have changed" in rest.err, 15 < rest.scored < 30) == (True, True)
    assert rest.text == score(rows, name="afresh").text


def retrain_head(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["score.bias"][0] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit(name, **changes):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (retrain_head, (), "weights was"),
        (edit("prm.json", template={"prefix": "Q: {problem}\n"}), (), "template.prefix was"),
        (edit("config.json", rms_norm_eps=0.5), (), "config was"),
        (lambda _: None, ("model.dtype=bfloat16",), "dtype was 'float32' and is now 'bfloat16'"),
    ],
)
def test_another_model_is_noticed(score, trained, tmp_path, change, flags, named):
    folder = Path(shutil.copytree(trained(), tmp_path / "prm"))
    score(ROWS, "--model", folder, stop=45)
    change(folder)
    rest = score(ROWS, "--model", folder, *flags)
    assert (named in rest.err, rest.scored) == (True, 60)


def test_another_aggregate_or_pack_size_keeps_the_step_scores(score):
    score(ROWS, stop=45)
    rest = score(ROWS, "--aggregate", "last", "packing.max_tokens=20")
    assert rest.scored <= 15
    assert all(row["score"] == row["step_scores"][-1] for row in tiny.parse_jsonl(rest.text))


def test_a_server_is_part_of_the_model(score, serve, trained, tmp_path):
    rows = [{"problem": f"P{n} " + "correct " * 100, "steps": ["a"]} for n in range(30)]
    folder = Path(shutil.copytree(trained(), tmp_path / "prm"))
    served = ("--model", folder, "--server", serve(folder))
    score(rows, *served, stop=1)
    assert 0 < score(rows, *served).scored < 30
    score(rows, *served, stop=1)
    retrain_head(folder)
    assert score(rows, *served).scored == 30
    score(rows, *served, stop=1)
    assert "server was" in score(rows, "--model", folder).err


def test_only_the_first_rank_asks_a_server(cli, serve, trained, rows_file, tmp_path, monkeypatch):
    served = (rows_file, "--model", trained(), "--server", serve(trained()))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        assert cli("score", *served, "--output", tmp_path / "out").code == 0
        assert cli("eval", *served, "--perturb", 0, "--resamples", 0, "--output-dir", tmp_path / "report").code == 0
        assert (len(serve.server.keys), len([*tmp_path.iterdir()])) == (2 - 2 * rank,) * 2


def test_a_second_run_on_one_output_is_refused(score, evaluate, trained, tmp_path):
    with scoring_progress(tmp_path / "out"), scoring_progress(tmp_path / "report/scores.jsonl"):
        for result in (score(ROWS), evaluate(ROWS, "--model", trained())):
            assert (result.code, "another run is writing" in result.err) == (2, True)


def test_a_stream_gets_rows_before_the_end(score, cli, trained, scored, tmp_path):
    whole = score(ROWS).text
    scored.clear()
    scored.stop = 30
    early = cli("score", tmp_path / "rows.jsonl", "--model", trained(), SMALL).out
    assert (whole.startswith(early), early.count("\n")) == (True, len(scored))


def test_the_output_may_be_the_input_or_a_descriptor(score, cli, trained, tmp_path):
    whole = score(ROWS).text
    assert score(ROWS, name="rows.jsonl", stop=45).code == 130
    assert read_traces(tmp_path / "rows.jsonl")[0].extra == {}
    rest = score(ROWS, name="rows.jsonl")
    assert (rest.text, rest.scored <= 15) == (whole, True)
    with (tmp_path / "redirected").open("w") as stream:
        assert cli("score", tmp_path / "out", "--model", trained(), "--output", f"/dev/fd/{stream.fileno()}").code == 0
    assert len(read_traces(tmp_path / "redirected")) == 60


def test_a_failure_before_any_chunk_leaves_nothing(score, tmp_path):
    assert score([OVERLONG], name="new/folder/out").code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_named(monkeypatch):
    with Path("/dev/full").open("ab") as full, pytest.raises(InputError, match="cannot write /dev/full: No space"):
        Progress(full).add(Outcome(0))
    monkeypatch.setattr("tempfile.TemporaryFile", lambda buffering: Path("/dev/full").open("ab", buffering))  # noqa: SIM115
    with pytest.raises(InputError, match=r"No space left on device\. Set TMPDIR"):
        Spool().append("row")


def test_eval_continues_over_several_inputs_and_models(evaluate, trained, scored):
    models = ("--model", trained(), "--model", trained("data.neutral=class"))
    command = (ROWS[:30], [OVERLONG, *ROWS[30:]], *models, SMALL, *SKIP, "--perturb", 3)
    whole, total = evaluate(*command, name="whole"), len(scored)
    scored.clear()
    scored.stop = 0.8 * total
    stopped = evaluate(*command)
    assert (stopped.code, [path.name for path in stopped.folder.iterdir()]) == (130, ["scores.jsonl.progress"])
    assert files(evaluate(*command).folder) == files(whole.folder)
    assert len(scored) == total


@pytest.mark.parametrize("change", ["none", "weights", "hook"])
def test_a_live_model_gets_only_its_own_scores(trained, scored, tmp_path, change):
    prm = PRM.from_pretrained(trained(), max_tokens=40)
    rows = [row | {"handle": lambda: None} for row in ROWS]  # which no pickle holds
    options = {"model": prm, "output_dir": tmp_path, "perturb": 0, "resamples": 0}
    scored.stop = 45
    with pytest.raises(KeyboardInterrupt):
        evaluate(rows, **options)
    done = len(scored)
    if change == "weights":
        with torch.no_grad():
            prm.model.get_input_embeddings().weight[prm.tokenizer.encode(" 19")[0], 0] += 1
    if change == "hook":
        prm.model.model.norm.register_forward_hook(lambda _, __, output: output * 2)
    evaluate(rows, **options)
    assert len(scored) == (60 if change == "none" else done + 60)


def test_a_chunk_holds_whole_problems_wherever_their_rows_are():
    traces = Backlog(read_traces(shuffled(tiny.branching_rows(200))))
    chunks = [*traces.chunks(40, 1)]
    assert sorted(place for chunk in chunks for place in chunk.places) == [*range(600)]
    assert {n for chunk in chunks for n in Counter(traces[place].problem for place in chunk.places).values()} == {3}
    assert len(chunks[0].places) < len(chunks[-2].places) < 60


@pytest.mark.parametrize("text", ["the same", "sample {}"])
def test_one_problem_with_many_samples_is_cut(text):
    traces = Backlog(Trace("P", [text.format(n) * 9]) for n in range(5000))
    assert max(len(chunk.places) for chunk in traces.chunks(10, 1)) < 1000


def test_long_traces_leave_no_rank_idle():
    traces = Backlog(Trace(f"P{n}", ["word " * 200]) for n in range(64))
    assert min(len(chunk.places) for chunk in traces.chunks(40, 8)) >= 8


# Each rank records how many packs it gets of each chunk. If asked to, both are killed as they start the fourth.
_WATCHED = """
import os, signal, sys
from prmtrain.cli import main
from prmtrain.runtime import ranks
from prmtrain.scoring.local import LocalScorer

run, shares = LocalScorer._run, []

def watched(self, packs, progress):
    if len(shares) == 3 and "KILL" in os.environ:
        ranks.wait()
        os.kill(os.getpid(), signal.SIGKILL)
    shares.append(len(packs))
    return run(self, packs, progress)

LocalScorer._run = watched
code = main()
with open(f"shares{ranks.index()}.json", "w") as file:
    print(shares, file=file)
sys.exit(code)
"""


def test_two_ranks_share_each_chunk_and_continue_after_a_kill(score, trained, tmp_path):
    rows = tiny.branching_rows(40)
    alone = tiny.parse_jsonl(score(rows, name="alone").text)
    (tmp_path / "watched.py").write_text(_WATCHED)
    launch = runs.launcher("cpu_ddp.yaml", "--main_process_port", runs.free_port())
    command = [*launch, "watched.py", "score", tmp_path / "rows.jsonl", "--model", trained(), SMALL, "--output", "out"]
    with runs.started(command, tmp_path / "log", cwd=tmp_path, env=runs.environment(KILL=1)) as process:
        assert process.wait(300) != 0
    shutil.copy(tmp_path / "out.progress", tmp_path / "one.progress")
    assert "Continuing" in runs.finish(command, tmp_path / "log", cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"shares{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == len([*Backlog(read_traces(rows)).chunks(40, 2)]) - 3 > 1
    assert all(0 <= own - other <= 1 and other for own, other in zip(first[:-1], second[:-1], strict=True))
    on_one = score(rows, name="one")
    assert on_one.scored < 90
    for text in ((tmp_path / "out").read_text(), on_one.text):
        for row, same in zip(tiny.parse_jsonl(text), alone, strict=True):
            assert (row["id"], row["step_scores"]) == (same["id"], pytest.approx(same["step_scores"], abs=1e-5))
