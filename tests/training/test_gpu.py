"""What only a GPU can show. Run these with `make test ARGS="-m gpu"`."""

import json

import pytest
import torch

from benchmarks import gpu
from prmtrain.model.batch import make_batch
from prmtrain.model.check import Probe, checked_forward
from prmtrain.packing.forest import build_pack
from prmtrain.training import resumable
from tests.support import oracle, runs
from tests.support.forests import encoded
from tests.support.models import random_model
from tests.support.runs import ONE_SGD_STEP, metrics, scores, weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
HEADS = ["scalar", "classifier", "label_token"]


@pytest.fixture
def bf16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")


def test_a_gpu_is_picked_and_scores_like_the_cpu(train):
    run = train()
    assert run.metrics["device"] == "cuda"
    on_cpu = scores(run.folder, device="cpu")
    assert scores(run.folder, dtype="float32") == pytest.approx(on_cpu, abs=1e-4)
    assert scores(run.folder) == pytest.approx(on_cpu, abs=0.05)


@pytest.mark.parametrize("head", HEADS)
def test_the_bf16_gradient_is_close_to_fp32(train, trained, bf16, head):
    step = (*ONE_SGD_STEP, f"model.name_or_path={trained(f'prm.head={head}')}", "train.activation_checkpointing=true")
    step += ("train.packs_per_step=8",)
    start = weights(train(*step, "train.max_steps=0", name="start").folder)
    full, half = train(*step, "train.bf16=false", name="full"), train(*step)
    assert (full.metrics["precision"], half.metrics["precision"]) == ("float32", "bfloat16")
    assert 0 < oracle.relative_error(start - weights(half.folder), start - weights(full.folder)) < 0.15


@pytest.mark.parametrize("head", HEADS)
def test_qlora_learns_and_reloads(train, rows_file, bf16, head):
    pytest.importorskip("bitsandbytes")
    qlora = (
        "lora.r=4",
        "model.load_in_4bit=true",
        "model.dtype=bfloat16",
        f"prm.head={head}",
        f"data.eval={rows_file}",
    )
    start = train(*qlora, "train.max_steps=0", name="start")
    run = train(*qlora, "train.max_steps=20", "train.learning_rate=0.01")
    again = train(f"model.name_or_path={run.folder}", *qlora[2:], "train.max_steps=0", name="again")
    assert run.metrics["eval_loss"] < 0.8 * start.metrics["eval_loss"]
    assert again.metrics["eval_loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-3)
    assert scores(run.folder) == pytest.approx(scores(run.folder, device="cpu"), abs=0.1)


def test_the_trainers_steps_do_not_wait(train, bf16, monkeypatch):
    """From the end of the first step to the end of the third; the fourth is logged."""
    count = resumable.ResumableTrainer.count_step

    def counted(trainer):
        torch.cuda.set_sync_debug_mode("error" if trainer.state.global_step < 3 else "default")
        count(trainer)

    monkeypatch.setattr(resumable.ResumableTrainer, "count_step", counted)
    try:
        assert (
            train("train.max_steps=4", "train.packs_per_step=1", "packing.max_tokens=30").metrics["kernel"] == "flash"
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_kernels_are_exact_and_no_step_waits_or_recompiles(bf16):
    assert gpu.passing_kernels(gpu.random_model("tiny", torch.device("cuda")))[0] == "flash"
    assert gpu.main(["--max-tokens", "2048", "--steps", "2"]) == 0


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("lfm2", {}),
        ("nemotron_h", {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 64}),
    ],
)
def test_recurrent_layers_give_the_gradient_of_rows(bf16, family, shape):
    """It uses flash-linear-attention, mamba-ssm and causal-conv1d where installed, so run it with and without them."""
    model = random_model(family, initializer_range=0.05, **shape)
    trunk = torch.randint(1, 40, (200,)).tolist()
    paths = [trunk, *(trunk[:fork] + [40] * 9 for fork in (1, 63, 64, 130, 195))]
    pack = build_pack(encoded([(ids, [(len(ids) - 1, True, 1.0)]) for ids in paths]))
    expected = oracle.gradient(model, sum(model(torch.tensor([ids])).logits[0, -1].logsumexp(0) for ids in paths))
    forward = checked_forward(model.cuda(), "tree", probe=Probe(autocast=torch.bfloat16))
    with torch.autocast("cuda", torch.bfloat16):
        loss = forward(model.train(), make_batch(pack, "tree").to(model.device)).logsumexp(1).sum()
    assert oracle.relative_error(oracle.gradient(model, loss).cpu(), expected) < 0.05


@pytest.mark.parametrize("config", ["ddp", "zero1", "zero2", "zero3", "zero3_offload", "fsdp2"])
def test_nccl_gives_the_gradient_of_one_process(train, trained, rows_file, tmp_path, config):
    """With one GPU, DeepSpeed and FSDP still run their collectives over NCCL, as one rank."""
    if config.startswith("zero"):
        pytest.importorskip("deepspeed")
    count = min(torch.cuda.device_count(), 2)
    if config == "ddp" and count == 1:
        pytest.skip("needs two GPUs")
    step = (*ONE_SGD_STEP, "train.bf16=false", "packing.max_tokens=50", f"data.eval={rows_file}")
    step += (f"model.name_or_path={trained()}", "train.packs_per_step=8")
    start, one = weights(train(*step, "train.max_steps=0", name="start").folder), train(*step)
    launch = runs.launcher(f"{config}.yaml", "--num_processes", count, "--main_process_port", 0, "-m", "prmtrain")
    command = [*launch, "train", one.folder, f"train.output_dir={tmp_path / 'ranks'}"]
    assert "NCCL version" in runs.finish(
        command, tmp_path / "log", env=runs.environment(gpus=True, NCCL_DEBUG="VERSION")
    )
    got = metrics(tmp_path / "ranks")
    assert (got["device"], got["world_size"]) == ("cuda", count)
    assert config.startswith(got["strategy"])
    assert oracle.relative_error(start - weights(tmp_path / "ranks"), start - weights(one.folder)) < 1e-4


def test_the_doctor_finds_flash_and_a_right_gradient(cli, bf16, tmp_path):
    result = cli("doctor", f"train.output_dir={tmp_path / 'run'}", "--json")
    assert {"device": "cuda", "kernel": "flash", "faults": {}}.items() <= json.loads(result.out).items()
