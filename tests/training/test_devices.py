"""What a first run on a GPU depends on, as far as a CPU can show it."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from prmtrain import PRM, InputError, Trace
from prmtrain.config.load import load_recipe
from prmtrain.model import check, cpu_linear, forward
from prmtrain.model.attention import kernels
from prmtrain.model.check import Probe, checked_forward, layout_fault
from prmtrain.model.forward import MarkerForward
from prmtrain.runtime import hardware
from prmtrain.training import memory
from prmtrain.training.defaults import model_source, resolve
from prmtrain.training.run_trainer import RunTrainer
from tests.support import ROOT, runs, tiny
from tests.support.models import sees_siblings
from tests.support.oracle import relative_error

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def new_prm(name, dtype):
    recipe = load_recipe(None, [f"model.name_or_path={name}"])
    source = model_source(recipe.model)
    return source.model(resolve(recipe, source)[1], dtype=dtype, prior=[0.4, 0.6]), source.tokenizer


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["bf16 weights", "autocast"])
def test_on_real_weights_in_bf16_two_right_kernels_agree_and_a_wrong_mask_does_not(
    smollm2_tokenizer, monkeypatch, autocast
):
    model, tokenizer = new_prm(tiny.SMOLLM2, torch.float32 if autocast else torch.bfloat16)
    assert not model.score.weight.any()

    def rows_on_another_kernel(**inputs):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if "position_ids" in inputs else SDPBackend.MATH):
            return model(**inputs)

    def fault(kernel):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            packed = MarkerForward(model, "tree", kernel)
            return layout_fault(model, packed, rows_on_another_kernel, CPU, Probe(tokenizer, autocast))

    assert fault("dense") is None
    with monkeypatch.context() as patch:
        patch.setattr(forward, "tree_masks", sees_siblings)
        assert "hidden states" in fault("dense")
    assert fault("tiles") is None


def test_a_head_at_zero_hides_no_wrong_mask(train, monkeypatch):
    monkeypatch.setattr(forward, "tree_masks", sees_siblings)
    run = train("packing.layout=tree", "packing.kernel=dense")
    assert run.code == 2 and "start-up check" in run.err


def test_one_ranks_fault_moves_every_rank_to_the_next_kernel(base_model):
    model, tokenizer = new_prm(base_model("llama"), torch.float32)
    others = iter([None, "it failed on another rank", None])
    assert (
        checked_forward(model, "tree", probe=Probe(tokenizer, agree=lambda own: own or next(others))).kernel == "dense"
    )


def test_flash_is_not_reported_where_fp32_runs_tiles(base_model, monkeypatch):
    monkeypatch.setattr(check, "flash_fault", lambda *_: None)
    assert checked_forward(new_prm(base_model("llama"), torch.float32)[0], "tree", kernel="flash").kernel == "tiles"


def test_a_flash_kernel_with_other_arguments_is_passed_over(monkeypatch):
    monkeypatch.setattr(kernels, "varlen_attn", lambda query: query)
    assert "does not run here" in check.flash_fault(tiny.config("llama", 50), CPU)


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(hardware, "available_device", lambda: CPU)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "driver is too old")])
def test_a_gpu_that_torch_cannot_use_stops_with_the_cause(
    train, trained, cli, rows_file, unusable_gpu, monkeypatch, cuda, cause
):
    def init():
        raise RuntimeError("The NVIDIA driver is too old")

    model = trained("train.use_cpu=true")
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", cuda)
        patch.setattr(torch.cuda, "init", init)
        for result in (train(), cli("score", rows_file, "--model", model), cli("doctor")):
            assert result.code == 2 and cause in result.err and "CUDA_VISIBLE_DEVICES" in result.err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert train().code == 0


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "available_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert hardware.default_device() == torch.device("cuda", 3)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        (("train.packs_per_step=4", "packing.max_tokens=60"), "Lower train.packs_per_pass from 4"),
        (("train.packs_per_step=1",), "Lower packing.max_tokens, or set train.activation_checkpointing=true"),
    ],
)
def test_running_out_of_memory_names_the_keys(train, monkeypatch, keys, advice):
    monkeypatch.setattr(RunTrainer, "compute_loss", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    run = train(*keys, "train.use_cpu=true")
    assert run.code == 2 and f"out of memory. {advice}" in run.err


def test_a_pass_holds_what_fits_and_a_model_that_cannot_fit_is_refused(monkeypatch, caplog):
    parts = {"weights": 20e9, "gradients": 10e9, "optimiser": 10e9, "working_copy": 0, "activations": 4e9}
    estimate = {"bytes": parts, "total_bytes": sum(parts.values()), "pack_tokens": 2048}
    gpu = SimpleNamespace(
        device=torch.device("cuda"), deepspeed_plugin=None, fsdp=None, world_size=1, optim="adamw_torch"
    )
    fitting = {}
    for gigabytes in (45, 80, 400):
        monkeypatch.setattr(memory, "_capacity", lambda _, size=gigabytes: size * 1e9)
        memory.check_fit(estimate, gpu)
        fitting[gigabytes] = memory.packs_per_pass(estimate, 32, gpu)
    assert fitting == {45: 1, 80: 4, 400: 8}
    monkeypatch.setattr(memory, "_capacity", lambda _: 24e9)
    with pytest.raises(InputError, match=r"need about 40\.0 GB .* has 24\.0 GB\. Set lora\.r"):
        memory.check_fit(estimate, gpu)
    memory.check_fit(estimate, gpu, quantised=True)
    memory.check_fit(estimate, SimpleNamespace(**vars(gpu) | {"optim": "galore_adamw"}))
    assert caplog.text.count("may run out of memory") == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("head", ["classifier", "label_token"])
def test_scores_in_half_precision_do_not_tie(trained, head, dtype):
    traces, folder = [Trace("Q", [f"{n} + 1 = {n * n}"]) for n in range(200)], trained(f"prm.head={head}")
    half, full = (
        [each.score for each in PRM.from_pretrained(folder, dtype=d).score_traces(traces)] for d in (dtype, "float32")
    )
    assert len(set(half)) >= 0.98 * len(set(full)) > 190
    assert half == pytest.approx(full, abs=0.1)


@pytest.mark.parametrize("keys", [("packing.layout=rows",), ("packing.kernel=dense",), ()])
def test_cudnn_attention_is_off_in_a_run_and_only_there(train, monkeypatch, keys):
    seen, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*given, **named):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*given, **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    runs.scores(train(*keys).folder)
    assert set(seen) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_threads_stop_spinning_before_torch_is_imported(tmp_path):
    code = "import os, sys; from prmtrain.cli import main; main(['init']); print('torch' in sys.modules, os.environ)"
    environment = {key: value for key, value in runs.environment().items() if "SPIN" not in key and "WAIT" not in key}
    printed = runs.finish([sys.executable, "-c", code], tmp_path / "log", cwd=tmp_path, env=environment)
    assert "False environ(" in printed and "'OMP_WAIT_POLICY': 'PASSIVE'" in printed


def test_init_copies_what_a_launch_needs_and_keeps_edits(cli, tmp_path):
    assert cli("init", tmp_path).code == 0
    for shipped in [*ROOT.glob("configs/*"), *ROOT.glob("launch/*")]:
        copy = tmp_path / shipped.relative_to(ROOT)
        assert (copy.read_bytes(), copy.stat().st_mode & 0o100) == (
            shipped.read_bytes(),
            shipped.stat().st_mode & 0o100,
        )
    Path(tmp_path, "configs/ddp.yaml").write_text("mine")
    again = cli("init", tmp_path)
    assert (again.out, (tmp_path / "configs/ddp.yaml").read_text()) == ("", "mine") and "ddp.yaml" in again.err


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("keys", [(), ("lora.r=2",), ("train.activation_checkpointing=true", "packing.layout=rows")])
def test_onednn_gives_the_gradient_and_scores_of_torchs_own_linear_layers(train, trained, monkeypatch, keys):
    step = (f"model.name_or_path={trained(family='qwen2')}", *runs.ONE_SGD_STEP, "train.use_cpu=true", *keys)
    start, plain = runs.weights(train(*step, "train.max_steps=0", name="start").folder), train(*step, name="plain")
    expected, calls, product = runs.scores(plain.folder, device="cpu"), [], cpu_linear._times_transposed
    monkeypatch.setattr(cpu_linear, "is_faster", lambda: True)
    monkeypatch.setattr(cpu_linear, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(cpu_linear, "_times_transposed", lambda *given: calls.append(1) or product(*given))
    fast = train(*step)
    assert calls and relative_error(start - runs.weights(fast.folder), start - runs.weights(plain.folder)) < 1e-5
    calls.clear()
    assert runs.scores(plain.folder, device="cpu") == pytest.approx(expected, abs=1e-5) and calls
