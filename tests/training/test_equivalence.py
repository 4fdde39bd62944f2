"""Packed training gives the loss and gradient of row-by-row training."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TrainerCallback

from prmtrain.config.recipe import TrainSection
from prmtrain.model import forward as forward_module
from prmtrain.model.attention import kernels, mask
from prmtrain.model.batch import make_batch
from prmtrain.model.check import checked_forward
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads.base import head_of
from prmtrain.objectives.base import as_objective
from prmtrain.training.arguments import RunArguments, training_arguments
from prmtrain.training.trainer import PackTrainer
from tests.support import oracle
from tests.support.forests import forests
from tests.support.models import FOREST, HEADS, errors, load, packs_of, sees_siblings

TOLERANCE = 1e-5
CASES = [
    (family, head)
    for family in ("llama", "qwen2", "qwen3", "mistral", "gemma3", "gpt2")
    for head in HEADS
    if family != "gemma3" or head.startswith("label-token")
]
# Two trees, the first deeper than the window, with forks, a repeated row and a conflict.


@pytest.mark.parametrize(("family", "head"), CASES)
@settings(max_examples=12)
@given(data=st.data(), max_tokens=st.sampled_from([1000, 20, 10]), tile=st.sampled_from([3, 7, 99, None]))
def test_trees_match_rows(base_model, family, head, data, max_tokens, tile):
    model, spec, _ = load(base_model(family), head)
    with patch.object(kernels, "CPU_TILE", tile):
        rows = data.draw(forests(len(spec.classes)))
        loss, gradient = errors(model, spec, rows, "tree", max_tokens, "tiles" if tile else "dense")
    print(f"relative error: loss {loss:.1e} gradient {gradient:.1e}")
    assert max(loss, gradient) < TOLERANCE


@pytest.mark.parametrize(("family", "head"), [("llama", "scalar"), ("mistral", "two-class"), ("gemma3", "label-token")])
def test_eager_attention_matches_rows(base_model, family, head):
    model, spec, _ = load(base_model(family), head, "eager")
    assert model.config._attn_implementation == "eager"
    assert max(errors(model, spec, FOREST)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "head"),
    [("llama", "two-class"), ("gpt2", "label-token"), ("lfm2", "label-token"), ("mamba", "label-token")],
)
@settings(max_examples=8)
@given(rows=forests(), max_tokens=st.sampled_from([1000, 30]))
def test_padded_rows_match_single_rows(base_model, family, head, rows, max_tokens):
    model, spec, _ = load(base_model(family), head)
    assert max(errors(model, spec, rows, "rows", max_tokens)) < TOLERANCE


def test_the_vocabulary_is_projected_at_markers_only(base_model):
    model, spec, _ = load(base_model("llama"), "label-token")
    (pack,), shapes = packs_of(FOREST, spec, "tree", 1000), []
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: shapes.append(logits.shape)):
        MarkerForward(model, "tree")(model, make_batch(pack, "tree"))
    assert shapes == [(1, len(pack.marker_index), model.config.vocab_size)]


def ignores_window(subtree_end, position_ids, windows, dtype):
    return mask.tree_masks(subtree_end, position_ids, dict.fromkeys(windows), dtype)


def window_by_index(subtree_end, position_ids, windows, dtype):
    return mask.tree_masks(subtree_end, torch.arange(len(subtree_end)), windows, dtype)


def window_off_by_one(subtree_end, position_ids, windows, dtype):
    return mask.tree_masks(subtree_end, position_ids, {k: size and size + 1 for k, size in windows.items()}, dtype)


@pytest.mark.parametrize(
    ("family", "wrong"),
    [(family, sees_siblings) for family in ("llama", "gpt2")]
    + [
        (family, wrong)
        for family in ("qwen2", "qwen3", "mistral", "gemma3")
        for wrong in (sees_siblings, ignores_window, window_by_index, window_off_by_one)
    ],
)
def test_a_wrong_mask_fails(base_model, monkeypatch, family, wrong):
    model, spec, _ = load(base_model(family), "label-token")
    assert max(errors(model, spec, FOREST)) < TOLERANCE
    monkeypatch.setattr(forward_module, "tree_masks", wrong)
    assert errors(model, spec, FOREST)[1] > 1000 * TOLERANCE


class KeepGradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradient = oracle.current_gradient(model).clone()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("max_tokens", "packs", "accumulation", "joined"),
    [(99, 1, 1, 1), (20, 2, 2, 1), (10, 4, 4, 1), (10, 4, 7, 1), (10, 4, 4, 3), (10, 4, 7, 7)],
)
def test_trainer_gradient_does_not_depend_on_accumulation(
    base_model, tmp_path, head, max_tokens, packs, accumulation, joined
):
    model, spec, _ = load(base_model("mistral"), head)
    expected = oracle.mean_loss(model, FOREST, spec)
    gradient = oracle.gradient(model, expected)
    own = packs_of(FOREST, spec, "tree", max_tokens)
    assert len(own) == packs
    section = TrainSection(
        output_dir=str(tmp_path),
        packs_per_step=accumulation,
        packs_per_pass=joined,
        learning_rate=0,
        num_train_epochs=1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
    )
    forward = checked_forward(model.eval(), "tree")
    arguments = training_arguments(section, RunArguments, metrics=())
    parts = {"forward": forward, "head": head_of(spec), "objective": as_objective(spec.loss, spec.head)}
    parts |= {
        "packs": own,
        "sizes": [len(pack.input_ids) for pack in own],
        "per_step": accumulation,
        "per_pass": joined,
    }
    trainer = PackTrainer(model=model, args=arguments, train_dataset=own, **parts)
    trainer.add_callback(kept := KeepGradient())
    result = trainer.train()
    assert result.global_step == 1
    assert result.training_loss == pytest.approx(expected.item(), rel=TOLERANCE)
    assert oracle.relative_error(kept.gradient, gradient) < TOLERANCE
