"""Which models take the tree layout, and the start-up check that guards it."""

import pytest
import torch
import transformers as hf

from prmtrain import InputError
from prmtrain.model import architecture, check, forward
from prmtrain.model.architecture import layer_windows, length_limit
from prmtrain.model.attention import kernels
from prmtrain.model.check import checked_forward, layout_fault
from tests.support import tiny
from tests.support.models import random_model, sees_siblings


def fault_of(model):
    return layout_fault(model, forward.MarkerForward(model, "tree"), model, model.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "gpt2"])
def test_attention_models_take_trees(family, dtype):
    chosen = checked_forward(random_model(family, dtype), None)
    assert (chosen.layout, chosen.kernel) == ("tree", "tiles")


@pytest.mark.parametrize(
    ("family", "layout", "reason"),
    [
        ("mamba", "rows", "linear_attention layers"),
        ("bloom", "rows", "no position ids"),
        ("bert", "prefixes", "both directions"),
    ],
)
def test_other_models_run_in_rows_and_say_so(caplog, family, layout, reason):
    model = random_model(family)
    assert checked_forward(model, None).layout == layout
    assert reason in caplog.text
    assert "rows layout" in caplog.text
    with pytest.raises(InputError, match=f"{reason}.*packing.layout=rows"):
        checked_forward(model, "tree")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_catches_a_wrong_mask(monkeypatch, caplog, dtype):
    model = random_model("llama", dtype)
    monkeypatch.setattr(forward, "tree_masks", sees_siblings)
    monkeypatch.setattr(kernels, "span_mask", lambda *_: None)
    with pytest.raises(InputError, match="failed the start-up check"):
        checked_forward(model, "tree")
    assert checked_forward(model, None).layout == "rows"
    assert "failed the start-up check" in caplog.text


def test_the_check_catches_a_leak_between_siblings_on_its_own(monkeypatch):
    monkeypatch.setattr(forward, "tree_masks", sees_siblings)
    monkeypatch.setattr(check, "_FULL_PRECISION", (float("inf"), check._FULL_PRECISION[1]))
    assert "changing one branch moved" in fault_of(random_model("llama"))


def test_the_check_catches_layers_that_the_configuration_does_not_show():
    def convolve(module, inputs, hidden):
        return hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1))

    model = random_model("llama")
    model.get_input_embeddings().register_forward_hook(convolve)
    assert "differ" in fault_of(model)
    assert checked_forward(model, None).layout == "rows"


def test_the_check_catches_an_encoder_taken_for_a_decoder(monkeypatch):
    monkeypatch.setattr(architecture, "is_causal", lambda config: True)
    assert checked_forward(random_model("bert"), "rows").layout == "prefixes"


def test_flash_attention_runs_in_rows():
    assert architecture.choose_layout(tiny.config("llama", 50), None, "flash_attention_2") == "rows"


def test_settings_that_the_architecture_ignores_are_ignored():
    assert layer_windows(tiny.config("llama", 50, sliding_window=4)) == {"full_attention": None}
    assert layer_windows(tiny.config("qwen2", 50, layer_types=None, use_sliding_window=False)) == {
        "full_attention": None
    }


def test_windows_that_the_configuration_does_not_declare_or_the_model_does_not_apply():
    assert layer_windows(hf.ModernBertDecoderConfig(local_attention=32))["sliding_attention"] == 16
    assert architecture.choose_layout(hf.MoshiConfig(), None, "sdpa") == "rows"


def test_paths_stay_where_rope_does_not_depend_on_the_batch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    config = hf.Phi3Config(
        hidden_size=32,
        num_attention_heads=4,
        max_position_embeddings=256,
        original_max_position_embeddings=64,
        rope_parameters={"rope_type": "longrope", **factors},
    )
    assert length_limit(config, tiny.merging_tokenizer()) == 64


def test_roberta_can_read_a_path_of_its_limit():
    config = hf.RobertaConfig(vocab_size=50, hidden_size=8, num_attention_heads=2, max_position_embeddings=34)
    ids = torch.full((1, length_limit(config, tiny.wordpiece_tokenizer())), 7)
    assert hf.AutoModelForTokenClassification.from_config(config)(ids).logits.shape[1] == 32
