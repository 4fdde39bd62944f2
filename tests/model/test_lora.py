import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForTokenClassification

from prmtrain import PRM, InputError, Trace, read_traces
from prmtrain.config.spec import PRMSpec
from prmtrain.encoding.encoder import Encoder
from prmtrain.model.load import open_model
from tests.support import oracle
from tests.support.runs import ONE_SGD_STEP, SOLUTION, scores, weights

pytestmark = pytest.mark.slow

LORA = ("lora.r=4", "train.learning_rate=0.02")
PRECISIONS = {"fp32": (), "bf16": ("model.dtype=bfloat16",), "4-bit": ("model.load_in_4bit=true",)}


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def labelled_part(trace):
    labels = [label for label in trace.labels if label is not None]
    return Trace(trace.problem, trace.steps[: len(labels)], labels)


def held_out_loss(folder, rows_file, **options):
    """Over the very pack that training evaluates: with more tokens in it, bf16 rounds otherwise on some CPUs."""
    traces = map(labelled_part, read_traces(rows_file))
    pairs = [
        (1.0 if label == "neutral" else float(label), score)
        for scored in PRM.from_pretrained(folder, device="cpu", **options).score_traces(traces)
        for label, score in zip(scored.trace.labels, scored.step_scores, strict=True)
    ]
    labels, got = torch.tensor(pairs, dtype=torch.float64).T
    return torch.nn.functional.binary_cross_entropy(got, labels).item()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("head", ["scalar", "classifier", "label_token"])
def test_every_head_is_trained_saved_and_reloaded(train, rows_file, head, precision):
    settings = (*LORA, *PRECISIONS[precision], f"prm.head={head}", f"data.eval={rows_file}", "train.use_cpu=true")
    settings += ("packing.max_tokens=2048",)  # as in scoring
    start, run = train(*settings, "train.max_steps=0", name="start"), train(*settings, "train.max_steps=4")
    before, after = adapter(start.folder), adapter(run.folder)
    assert any("score.weight" in name for name in after) == (head != "label_token")
    assert [name for name in after if torch.equal(after[name], before[name])] == []
    assert {tensor.dtype for tensor in after.values()} == {torch.float32}
    assert not (run.folder / "model.safetensors").exists()
    assert run.metrics["eval_loss"] < start.metrics["eval_loss"]
    reloaded = held_out_loss(run.folder, rows_file, dtype="bfloat16" if precision == "bf16" else "float32")
    assert reloaded == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_four_bit_weights_are_really_used(train):
    run = train(*LORA, "model.load_in_4bit=true")
    layers = {name: type(layer).__name__ for name, layer in PRM.from_pretrained(run.folder).model.named_modules()}
    assert {kind for name, kind in layers.items() if name.endswith("base_layer")} == {"Linear4bit"}
    assert layers["base_model.model.score.modules_to_save.default"] == "Linear"
    assert scores(run.folder) != pytest.approx(scores(train(*LORA, name="plain").folder), abs=1e-4)


@pytest.mark.parametrize("checkpointing", ["false", "true"])
def test_the_gradient_is_that_of_stock_peft_row_by_row(train, base_model, rows_file, checkpointing):
    start = train(*LORA, name="start").folder  # after some steps, so that no gradient is zero
    base = AutoModelForTokenClassification.from_pretrained(base_model("llama"))
    model = PeftModel.from_pretrained(base, start, is_trainable=True).eval()
    spec, traces, rows = PRMSpec.load(start / "prm.json"), read_traces(rows_file), []
    encoded = Encoder(open_model(str(start)).tokenizer, spec).encode(traces)
    for trace, row in zip(traces, encoded, strict=True):
        pairs = zip(row.markers, trace.labels, strict=True)
        rows.append((row.input_ids.tolist(), [(at, y == "neutral" or y, 1.0) for at, y in pairs if y is not None]))
    oracle.mean_loss(model, rows, spec).backward()
    gradient = torch.cat([p.grad.flatten() for _, p in sorted(model.named_parameters()) if p.requires_grad])
    run = train(
        f"model.name_or_path={start}",
        *ONE_SGD_STEP,
        "train.packs_per_step=8",
        f"train.activation_checkpointing={checkpointing}",
    )
    assert oracle.relative_error(weights(start) - weights(run.folder), gradient) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "bert", "gemma3", "mixtral"])
def test_other_architectures(train, base_model, rows_file, family):
    run = train(*LORA, f"model.name_or_path={base_model(family)}", f"data.eval={rows_file}")
    assert held_out_loss(run.folder, rows_file) == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_an_adapter_on_a_trained_prm_starts_from_its_scores(train, trained):
    run = train(*LORA, f"model.name_or_path={trained()}", "train.max_steps=0")
    assert scores(run.folder) == pytest.approx(scores(trained()), abs=1e-6)


def test_an_adapter_on_the_demonstration_model_keeps_its_base(train, rows_file, tmp_path):
    run = train(*LORA, "model.name_or_path=demo:tiny", f"data.eval={rows_file}")
    moved = run.folder.rename(tmp_path / "moved")
    assert held_out_loss(moved, rows_file) == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_the_base_is_found_from_another_directory_and_its_loss_is_explained(train, base_model, tmp_path, monkeypatch):
    shutil.copytree(base_model("llama"), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    run = train(*LORA, "model.name_or_path=model", "lora.target_modules=[q_proj]")
    monkeypatch.chdir(run.folder)
    assert PRM.from_pretrained(".").score(*SOLUTION).step_scores
    assert json.loads((run.folder / "adapter_config.json").read_text())["lora_alpha"] == 8
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(InputError, match=r"needs its base model.*correct base_model_name_or_path"):
        scores(run.folder)


@pytest.mark.parametrize("part", ["score.weight", "layers.1.mlp.up_proj.lora_B"])
def test_a_missing_weight_is_never_drawn_at_random(train, part):
    folder = train(*LORA).folder
    save_file({k: v for k, v in adapter(folder).items() if part not in k}, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match="does not fit its base model"):
        scores(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.alpha=4"], "without lora.r"),
        (["lora.rank=4"], "unknown key 'lora.rank'. Did you mean 'lora.r'"),
        (["model.load_in_4bit=true"], "Set lora.r"),
        (["lora.r=2", "lora.target_modules=[q_proj, v_prj]"], "no module named 'v_prj'"),
    ],
)
def test_mistakes(train, overrides, message):
    run = train(*overrides)
    assert (run.code, run.folder.exists()) == (2, False)
    assert message in run.err
