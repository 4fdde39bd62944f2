"""Checkpoints: resuming, kills, signals, a full disk, infinite losses and the best model."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
from transformers import AutoTokenizer

from prmtrain.cli import main
from prmtrain.runtime.locks import locked
from prmtrain.training import checkpoints
from prmtrain.training.resumable import ResumableTrainer
from tests.support import STORED, runs, tiny
from tests.support.runs import ROOT, as_if_killed, logged, metrics, scores, wait_until, weights, zero_a_fifth

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
# Four packs, so that six steps cross an epoch.
SHORT = ("train.max_steps=6", "train.save_steps=1", "packing.max_tokens=60", "train.packs_per_step=1")
RESUME = (*SHORT, "train.resume=true")


def steps_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("family", "step", "extra"),
    [
        ("llama", 2, ()),
        ("llama", 4, ()),
        ("llama", 5, ("train.data_seed=3",)),
        ("llama", 6, ()),
        ("mixtral", 2, ()),  # its weights have other names on disk than in memory
        ("gpt2", 3, ("model.dropout=true",)),
        ("gpt2", 4, ("model.dropout=true",)),
        ("llama", 3, ("lora.r=2", "lora.dropout=0.3", "model.dtype=bfloat16")),
        ("llama", 3, ("lora.r=2", "model.load_in_4bit=true")),
    ],
)
def test_resuming_is_exact(train, base_model, rows_file, tmp_path, family, step, extra):
    settings = (*RESUME, f"model.name_or_path={base_model(family)}", f"data.eval={rows_file}", *extra)
    whole = train(*settings, "train.logging_steps=1", name="whole")
    folder = as_if_killed(whole.folder, tmp_path / "run", step)
    resumed = train(*settings, "train.logging_steps=1")
    assert [(run.metrics["resumed_from_step"], run.metrics["steps"]) for run in (whole, resumed)] == [(0, 6), (step, 6)]
    assert torch.equal(weights(folder), weights(whole.folder))
    assert logged(folder, "loss") == logged(whole.folder, "loss")
    assert resumed.metrics["train_loss"] == pytest.approx(whole.metrics["train_loss"], rel=1e-6)
    assert resumed.metrics["eval_loss"] == whole.metrics["eval_loss"]
    assert scores(folder) == scores(folder / "checkpoint-6")


def test_a_checkpoint_and_a_model_of_the_first_release_still_open(cli, tmp_path, monkeypatch):
    """`stored/v1` was written by format version 1: a run of nine steps, and its checkpoint after five."""
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1"))
    run, before = tmp_path / "v1/run", contents(tmp_path / "v1/run")
    assert "already finished.\n" in cli("train", "run", "train.resume=true").err
    assert contents(run) == before
    copy = as_if_killed(run, tmp_path / "copy", 5)
    assert cli("train", "run", f"train.output_dir={copy}", "train.resume=true").code == 0
    assert metrics(copy)["resumed_from_step"] == 5
    assert torch.allclose(weights(copy), weights(run), atol=1e-4)
    assert not torch.allclose(weights(copy), weights(run / "checkpoint-5"), atol=1e-3)
    assert scores(copy) == pytest.approx(scores(run), abs=1e-4)
    assert (checkpoints.fills_packs(copy), checkpoints.fills_packs(tmp_path / "new")) == (False, True)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.json", os.remove),
        ("checkpoint.json", lambda path: os.truncate(path, 20)),
        ("optimizer.pt", os.remove),
        ("model.safetensors", lambda path: os.truncate(path, 1000)),
    ],
)
def test_a_checkpoint_that_is_not_whole_is_passed_over(train, tmp_path, name, damage):
    whole = train(*RESUME, name="whole")
    folder = as_if_killed(whole.folder, tmp_path / "run", 3)
    damage(folder / "checkpoint-3" / name)
    (folder / "checkpoint-9").mkdir()
    assert train(*RESUME).metrics["resumed_from_step"] == 2
    assert torch.equal(weights(folder), weights(whole.folder))
    assert steps_in(folder) == [1, 2, 3, 4, 5, 6]


def test_damage_to_any_file_is_named_and_the_checkpoint_before_is_used(train, tmp_path, caplog):
    whole = train(*RESUME, name="whole")
    folder = as_if_killed(whole.folder, tmp_path / "run", 3)
    for file in sorted((folder / "checkpoint-3").iterdir()):
        content = file.read_bytes()
        flip_a_bit(file)
        assert checkpoints.newest_complete(folder).step == 2
        assert f"{file.name} is damaged" in caplog.messages[-1]
        file.write_bytes(content)
    assert checkpoints.newest_complete(folder).step == 3
    zero_a_fifth(folder / "checkpoint-3/model.safetensors")
    resumed = train(*RESUME)
    assert "checkpoint-3: model.safetensors is damaged: its checksum has changed" in resumed.err
    assert resumed.metrics["resumed_from_step"] == 2
    assert torch.equal(weights(folder), weights(whole.folder))


def test_a_damaged_checkpoint_takes_no_place_among_those_kept(train, tmp_path):
    folder = as_if_killed(train(*SHORT, "train.max_steps=3", name="whole").folder, tmp_path / "run", 3)
    zero_a_fifth(folder / "checkpoint-3/optimizer.pt")
    assert train(*RESUME, "train.max_steps=4", "train.save_steps=2", "train.save_total_limit=2").code == 0
    assert steps_in(folder) == [2, 4]


def test_a_run_with_only_damaged_checkpoints_does_not_start_again(train, tmp_path):
    folder = as_if_killed(train(*SHORT, "train.max_steps=2", name="whole").folder, tmp_path / "run", 2)
    zero_a_fifth(folder / "checkpoint-1/optimizer.pt")
    zero_a_fifth(folder / "checkpoint-2/rng_state.pth")
    before, run = contents(folder), train(*RESUME)
    assert (run.code, contents(folder)) == (2, before)
    assert "every checkpoint is damaged (checkpoint-1, checkpoint-2)" in run.err


@pytest.mark.parametrize("extra", [(), ("lora.r=2", "train.save_only_model=true")])
def test_a_damaged_checkpoint_is_refused_as_a_model(cli, train, rows_file, tmp_path, extra):
    checkpoint = train(*extra, name="whole").folder / "checkpoint-2"
    (checkpoint / "optimizer.pt").unlink(missing_ok=True)  # which a model does not need
    assert scores(checkpoint) == scores(checkpoint.parent)
    flip_a_bit(file := next(checkpoint.glob("*.safetensors")))
    for run in (cli("score", rows_file, "--model", checkpoint), train(f"model.name_or_path={checkpoint}")):
        assert (run.code, f"{file.name} is damaged: its checksum has changed" in run.err) == (2, True)


@pytest.mark.parametrize("release", ["v1/run/checkpoint-5", "0.1.0-unfinished/run/checkpoint-2"])
def test_damage_to_a_checkpoint_without_checksums_is_found_by_structure(tmp_path, caplog, release):
    for place, (name, damage) in enumerate(
        [
            ("optimizer.pt", zero_a_fifth),
            ("optimizer.pt", os.remove),
            ("rng_state.pth", flip_a_bit),
            ("trainer_state.json", zero_a_fifth),
            ("model.safetensors", lambda path: os.truncate(path, 9000)),
        ]
    ):
        folder = shutil.copytree(STORED / release, tmp_path / str(place) / "checkpoint-1")
        assert checkpoints.newest_complete(folder.parent).step == 1
        damage(folder / name)
        assert checkpoints.newest_complete(folder.parent) is None
        assert name in caplog.messages[-1] or "lacks the optimiser's state" in caplog.messages[-1]


def test_a_change_refuses_to_resume_and_is_named(train, base_model, rows_file, tmp_path):
    rows = shutil.copy(rows_file, tmp_path / "rows.jsonl")
    folder = as_if_killed(train(*SHORT, f"data.train={rows}", name="whole").folder, tmp_path / "run", 2)
    other = shutil.copytree(base_model("llama"), tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.backend_tokenizer.normalizer = tiny.normalizers.Lowercase()
    tokenizer.save_pretrained(other)
    edited = tmp_path / "edited.jsonl"
    edited.write_text(rows.read_text().replace("false", "true", 1))
    before = contents(folder)
    assert "set train.resume=true" in train(*SHORT).err
    for change, name in [
        (f"data.train={edited}", "the training data"),
        (f"model.name_or_path={other}", "the tokenizer"),
        ("packing.max_tokens=200", "packing.max_tokens"),
        ("packing.layout=rows", "packing.layout"),
        ("prm.marker=;", "the template"),
        ("data.neutral=negative", "data.neutral"),
        (f"data.train={tiny.write_jsonl(tmp_path / 'few', tiny.branching_rows(3))}", "the training data"),
        ("prm.head=scalar", "the head or its loss"),
        ("lora.r=2", "the adapter"),
        (
            f"model.name_or_path={tiny.save_base_model(tmp_path / 'same', 'llama', initializer_range=0.1)}",
            "the base model",
        ),
        ("train.packs_per_step=2", "train.packs_per_step"),
        ("train.learning_rate=1", "train.learning_rate"),
        ("train.data_seed=1", "train.data_seed"),
    ]:
        run = train(*RESUME, change)
        assert run.code == 2
        assert f"checkpoint-2: {name} changed." in run.err
    assert contents(folder) == before
    moved = train(*RESUME, "train.save_steps=3")  # the same rows under another name
    assert "with data.train and train.save_steps changed" in moved.err
    assert steps_in(folder) == [1, 2, 3, 6]


def test_a_finished_run_is_left_alone_unless_it_is_made_longer(train):
    constant = (*SHORT, "train.lr_scheduler_type=constant")
    first = train(*constant, "train.max_steps=3")
    before = contents(first.folder)
    assert "finished run" in train(*constant).err
    again = train(*constant, "train.max_steps=3", "train.resume=true")
    assert (again.code, "already finished" in again.err, "Trained for 3 steps" in again.out) == (0, True, True)
    assert contents(first.folder) == before
    longer = train(*constant, "train.resume=true")
    assert longer.metrics["resumed_from_step"] == 3
    assert torch.equal(weights(longer.folder), weights(train(*constant, name="whole").folder))


def test_a_finished_run_without_checkpoints_is_not_taken_for_another(train):
    train("train.save_strategy=no")
    assert train("train.save_strategy=no", "train.resume=true").code == 0
    assert "finished run" in train("train.save_strategy=no", "train.resume=true", "train.seed=1").err


@posix
def test_two_runs_cannot_share_a_folder(train, tmp_path):
    (tmp_path / "run").mkdir()
    with locked(tmp_path / "run", ""):
        assert "another run is writing" in train().err


@pytest.fixture(scope="module")
def spawn():
    """Runs a command in a real process, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["prmtrain.training.train", __name__, "deepspeed"])

    def start(*arguments, file_limit=None):
        process = context.Process(target=run_command, args=([*map(str, arguments)], file_limit), daemon=True)
        process.start()
        return process

    return start


def run_command(arguments, file_limit):
    if file_limit is not None:
        import resource

        size, log = file_limit
        sys.stderr = open(log, "w")  # noqa: PTH123, SIM115
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    sys.exit(main(arguments))


@pytest.fixture
def command(base_model, rows_file):
    model = f"model.name_or_path={base_model('gpt2')}"
    return ["train", model, "model.dropout=true", f"data.train={rows_file}", "train.learning_rate=1e-3", *RESUME]


@posix
def test_ten_kills_end_in_the_weights_of_an_unbroken_run(spawn, command, tmp_path):
    command += ["train.max_steps=150", "train.save_total_limit=1"]
    whole, folder = tmp_path / "whole", tmp_path / "run"
    unbroken = spawn(*command, f"train.output_dir={whole}")
    unbroken.join(300)
    per_step, rng, newest, in_a_save = metrics(whole)["train_runtime"] / 150, random.Random(0), 0, 0
    for kill in range(10):
        process = spawn(*command, f"train.output_dir={folder}")
        wait_until(lambda: (folder / f"checkpoint-{newest + 2}").exists() or not process.is_alive())  # noqa: B023
        time.sleep(rng.uniform(0, 4 * per_step))
        if kill % 3 == 0:  # some kills are sure to hit a save
            wait_until(lambda: any(folder.glob("checkpoint-*/.saving")) or not process.is_alive())  # noqa: B023
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert checkpoints.newest_complete(folder).step > newest
        newest = checkpoints.newest_complete(folder).step
        in_a_save += max(steps_in(folder)) > newest
    print(f"{in_a_save} of the 10 kills hit a save")
    last = spawn(*command, f"train.output_dir={folder}")
    last.join(300)
    assert (last.exitcode, metrics(folder)["resumed_from_step"]) == (0, newest)
    assert in_a_save
    assert torch.equal(weights(folder), weights(whole))
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in whole.iterdir())


def test_an_old_checkpoint_goes_only_after_the_new_one_is_whole(train, tmp_path, monkeypatch):
    seal, present = checkpoints.write_manifest, []
    monkeypatch.setattr(
        checkpoints, "write_manifest", lambda *given: (present.append(steps_in(tmp_path / "run")), seal(*given))
    )
    run = train(*SHORT, "train.save_total_limit=1")
    assert present == [[1], [1, 2], [2, 3], [3, 4], [4, 5], [5, 6]]
    assert steps_in(run.folder) == [6]


@posix
@pytest.mark.parametrize("extra", ["train.save_strategy=no", "train.save_only_model=true", "train.save_steps=1"])
def test_sigterm_saves_and_exits_cleanly(cli, command, tmp_path, monkeypatch, extra):
    assert cli(*command, extra, f"train.output_dir={tmp_path / 'whole'}").code == 0
    folder, step = tmp_path / "run", ResumableTrainer.training_step

    def signalled(trainer, *given):
        if trainer.state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *given)

    monkeypatch.setattr(ResumableTrainer, "training_step", signalled)
    stopped = cli(*command, extra, f"train.output_dir={folder}")
    assert (stopped.code, stopped.out) == (0, "")
    assert "Stopped after step 3, and saved" in stopped.err
    assert not (folder / "metrics.json").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert cli(*command, extra, f"train.output_dir={folder}").code == 0
    assert metrics(folder)["resumed_from_step"] == 3
    assert torch.equal(weights(folder), weights(tmp_path / "whole"))


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
def test_sigterm_to_one_rank_stops_all_at_the_same_step(command, tmp_path):
    folder = tmp_path / "run"
    command += [
        f"train.output_dir={folder}",
        "train.max_steps=100000",
        "train.save_strategy=no",
        "train.logging_steps=1",
    ]
    with runs.started(
        [ROOT / "launch/local.sh", ROOT / "configs/cpu_zero3.yaml", *command], tmp_path / "log"
    ) as launch:
        wait_until(lambda: (folder / "log.jsonl").exists() and (folder / "log.jsonl").stat().st_size)
        next(rank for rank in launch.children() if rank.environ().get("RANK") == "1").terminate()
        assert launch.wait(120) == 0, (tmp_path / "log").read_text()
    files = checkpoints.newest_complete(folder).manifest["files"]
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= set(files)
    assert sum(name.endswith("optim_states.pt") for name in files) == 2


@posix
@pytest.mark.parametrize("fails_at", ["model.safetensors", "optimizer.pt"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, spawn, command, tmp_path, fails_at):
    """The kernel refuses the write, through a limit on the size of a file."""
    command += ["train.save_total_limit=1"]
    assert cli(*command, "train.save_total_limit=9", f"train.output_dir={tmp_path / 'whole'}").code == 0
    folder = as_if_killed(tmp_path / "whole", tmp_path / "run", 1)
    before = contents(folder / "checkpoint-1")
    limit = (folder / "checkpoint-1" / fails_at).stat().st_size - 1000
    process = spawn(*command, f"train.output_dir={folder}", file_limit=(limit, tmp_path / "log"))
    process.join(120)
    message = (tmp_path / "log").read_text()
    assert process.exitcode == 2, message
    assert "File too large" in message and "cannot save" in message and "checkpoint-1 is complete" in message
    assert (steps_in(folder), contents(folder / "checkpoint-1")) == ([1], before)
    assert cli(*command, f"train.output_dir={folder}").code == 0
    assert torch.equal(weights(folder), weights(tmp_path / "whole"))


@pytest.mark.parametrize("layout", ["tree", "rows"])
@pytest.mark.parametrize("key", ["train", "eval"])
def test_an_infinite_loss_names_its_trace_among_those_of_the_pack(train, base_model, tmp_path, layout, key):
    rows = [*tiny.branching_rows(), {"id": "odd", "problem": "What is 1 + 3 - 1?", "steps": ["~"], "labels": [True]}]
    model = tiny.poison(base_model("llama"), tmp_path / "poisoned", "~")
    path = tiny.write_jsonl(tmp_path / "odd.jsonl", rows)
    run = train(
        f"model.name_or_path={model}", f"data.{key}={path}", f"packing.layout={layout}", "train.packs_per_step=8"
    )
    assert run.code == 2
    assert f"loss is not finite at step 1, for odd ({path}, line 13). The other traces" in run.err
    assert not list(run.folder.rglob("*.safetensors"))


def test_a_loss_that_is_checked_steps_later_has_not_reached_the_weights(train, base_model, tmp_path):
    odd = {"id": "odd", "problem": "Another " * 4, "steps": ["~"], "labels": [True]}
    path = tiny.write_jsonl(tmp_path / "odd.jsonl", [*tiny.branching_rows(), odd])
    given = [f"model.name_or_path={tiny.poison(base_model('llama'), tmp_path / 'poisoned', '~')}", f"data.train={path}"]
    given += ["packing.max_tokens=50", "train.packs_per_step=1", "train.max_steps=15", "train.logging_strategy=no"]
    late, at_once = (
        train(*given, f"train.optim={name}", name=name).err for name in ("adamw_torch_fused", "adamw_torch")
    )
    assert f"for odd ({path}, line 13)." in late
    assert late.partition("not finite")[2] == at_once.partition("not finite")[2]


def test_a_diverged_run_keeps_its_last_good_checkpoint(train, trained):
    run = train(*SHORT, f"model.name_or_path={trained()}", "train.learning_rate=1e30", "train.save_total_limit=1")
    assert run.code == 2
    assert "not finite" in run.err and "Lower train.learning_rate" in run.err
    assert not (run.folder / "prm.json").exists()
    assert weights(checkpoints.newest_complete(run.folder).folder).isfinite().all()


def test_infinite_weights_are_never_saved(train):
    run = train(*SHORT, "prm.head=label_token", "train.optim=sgd", "train.max_grad_norm=0", "train.learning_rate=3e38")
    assert "the weights are not finite after step 1" in run.err
    assert steps_in(run.folder) == []


@pytest.fixture
def worsening(rows_file, tmp_path):
    """Settings under which the held-out loss is lowest early, since the held-out labels are turned round."""
    rows = [row | {"labels": [label is False for label in row["labels"]]} for row in tiny.branching_rows()]
    return (*RESUME, f"data.eval={tiny.write_jsonl(tmp_path / 'turned.jsonl', rows)}", "train.max_steps=12")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("saving", ["train.save_steps=5", "train.save_strategy=no"])
def test_the_best_model_is_kept(train, base_model, worsening, family, saving):
    best = ("train.load_best_model_at_end=true", "train.eval_steps=2", "train.save_total_limit=1")
    run = train(*worsening, *best, saving, f"model.name_or_path={base_model(family)}")
    step, loss = min(logged(run.folder, "eval_loss"), key=lambda pair: pair[1])
    assert (run.metrics["best_step"], run.metrics["eval_loss"]) == (step, loss)
    assert step < 12 == run.metrics["steps"]
    assert steps_in(run.folder) == ([step] if "no" in saving else [step, 12])
    assert scores(run.folder) == scores(run.folder / f"checkpoint-{step}")


def test_a_damaged_best_model_gives_way_to_the_next_best(train, worsening, tmp_path):
    settings = (*worsening, "train.load_best_model_at_end=true", "train.eval_steps=1", "train.max_steps=5")
    whole = train(*settings, name="whole")
    (best, _), (second, loss), *_ = sorted(logged(whole.folder, "eval_loss")[:5], key=lambda pair: pair[1])
    assert max(best, second) < 5
    folder = as_if_killed(whole.folder, tmp_path / "run", 5)
    zero_a_fifth(folder / f"checkpoint-{best}/model.safetensors")
    run = train(*settings)
    assert f"checkpoint-{best} as the best model: model.safetensors is damaged" in run.err
    assert (run.metrics["best_step"], run.metrics["eval_loss"]) == (second, loss)
    assert torch.equal(weights(folder), weights(folder / f"checkpoint-{second}"))


@pytest.mark.parametrize("before_the_end", [0, 1, 2])
def test_early_stopping_survives_a_resume(train, worsening, tmp_path, before_the_end):
    settings = (*worsening, "train.early_stopping_patience=3", "train.eval_steps=1")
    whole = train(*settings, name="whole")
    assert whole.metrics["steps"] == whole.metrics["best_step"] + 3 < 12
    expected = weights(whole.folder)
    as_if_killed(whole.folder, tmp_path / "run", whole.metrics["steps"] - before_the_end)
    shutil.rmtree(whole.folder)
    resumed = train(*settings)
    assert [resumed.metrics[key] == whole.metrics[key] for key in ("steps", "best_step", "eval_loss")] == [True] * 3
    assert torch.equal(weights(resumed.folder), expected)
    assert "already finished" in train(*settings).err


@pytest.mark.parametrize("length", ["train.max_steps=8", "train.max_steps=7"])
def test_an_epochs_evaluation_counts_at_a_step_that_is_saved_anyway(train, rows_file, tmp_path, length):
    settings = (*RESUME, length, f"data.eval={rows_file}", "train.eval_strategy=epoch", "train.save_strategy=steps")
    whole = train(*settings, "train.load_best_model_at_end=true", name="whole")
    last = whole.metrics["steps"]
    assert (whole.metrics["best_step"], steps_in(whole.folder)) == (last, list(range(1, last + 1)))
    assert torch.equal(weights(whole.folder), weights(whole.folder / f"checkpoint-{last}"))
    folder = as_if_killed(whole.folder, tmp_path / "run", 4)
    train(*settings, "train.load_best_model_at_end=true")
    assert logged(folder, "eval_loss") == logged(whole.folder, "eval_loss")


def test_a_gain_below_the_threshold_does_not_count(train, rows_file):
    settings = (*SHORT, f"data.eval={rows_file}", "train.eval_steps=1", "train.early_stopping_patience=2")
    assert train(*settings, name="any").metrics["steps"] == 6
    assert train(*settings, "train.early_stopping_threshold=1").metrics["steps"] == 3


def test_a_checkpoint_from_a_later_release_is_refused(train, tmp_path):
    folder = as_if_killed(train(*SHORT, name="whole").folder, tmp_path / "run", 1)
    (folder / "checkpoint-1/checkpoint.json").write_text(json.dumps({"format_version": 99, "fingerprint": {}}))
    assert "newer prmtrain" in train(*RESUME).err
