"""Recurrent and convolutional layers over a tree, against the stock model one row at a time."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from prmtrain import InputError, compat
from prmtrain.config.recipe import LoraSection
from prmtrain.model import lora, recurrent
from prmtrain.model.architecture import choose_layout, first_layers
from prmtrain.model.batch import make_batch
from prmtrain.model.check import checked_forward
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads.base import head_of
from prmtrain.model.recurrent import tree
from prmtrain.packing import segments
from prmtrain.packing.forest import build_pack, filler_pack
from tests.support import tiny
from tests.support.forests import encoded, forests
from tests.support.models import FOREST, errors, load, packs_of, random_model, summed_loss

TOLERANCE = 1e-5
RECURRENCES = ["qwen3_5", "qwen3_next", "nemotron_h", "granite"]


def fresh(base_model, family):
    """A model that no tree has touched. Of these families, only Qwen3-Next's text model has a stock classifier."""
    return load.__wrapped__(base_model(family), "two-class" if family == "qwen3_next" else "label-token")[:2]


def with_adapter(model, spec):
    model = lora.add_adapter(model, head_of(spec), LoraSection(r=2, alpha=4), base="base", revision=None, seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # at zero, the adapter would change nothing
            torch.nn.init.normal_(weight, std=0.1)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["plain", "checkpointing", "lora", "lora and checkpointing"])
@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_trees_match_rows(base_model, monkeypatch, family, setting):
    stock, spec = fresh(base_model, family)
    stock = with_adapter(stock, spec) if "lora" in setting else stock
    model, calls = copy.deepcopy(stock), []
    if "checkpointing" in setting:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    (layer,) = recurrent.layers_of(model)
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert any("lora_B" in name for name, _ in layer.named_parameters()) == ("lora" in setting)

    @settings(max_examples=8 if setting == "plain" else 3)
    @given(
        rows=forests(),
        max_tokens=st.sampled_from([1000, 20]),
        kernel=st.sampled_from(["tiles", "dense"]),
        stride=st.sampled_from([2, 1, 3, 5]),
        batch=st.sampled_from([(99, 99), (2, 2)]),
    )
    def check(rows, max_tokens, kernel, stride, batch):
        for name, value in {"CPU_STRIDE": stride, "_CPU_BATCH": batch, "CHUNK": 4}.items():
            monkeypatch.setattr(tree, name, value)
        calls.clear()
        rows = [*rows, *FOREST[1:4]]  # so that even the first, simplest example forks
        loss, gradient = errors(model, spec, rows, "tree", max_tokens, kernel, stock)
        print(f"relative error: loss {loss:.1e} gradient {gradient:.1e}")
        assert max(loss, gradient) < TOLERANCE
        assert len(calls) == len(packs_of(rows, spec, "tree", max_tokens)) * (1 + ("checkpointing" in setting))

    check()


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_long_paths_match_rows_in_a_gpus_batches(base_model, monkeypatch, family):
    monkeypatch.setattr(tree, "CPU_STRIDE", tree.GPU_STRIDE)
    monkeypatch.setattr(tree, "_CPU_BATCH", tree._GPU_BATCH)
    trunk = np.random.default_rng(0).integers(1, 9, 200).tolist()
    paths = [trunk, *(trunk[:fork] + [9] * own for fork, own in [(1, 70), (63, 1), (64, 5), (65, 9), (195, 3)])]
    rows = [(ids, [(len(ids) - 1, at % 2 == 0, 1.0)]) for at, ids in enumerate(paths)]
    assert max(errors(*fresh(base_model, family), rows, kernel="tiles")) < TOLERANCE


def from_the_last_state(batch, states):
    return None if batch[0].parent == segments.NO_TOKEN else torch.stack([[*states.values()][-1]] * len(batch))


def without_gradient(batch, states, initial=tree._initial):
    return initial(batch, {token: state.detach() for token, state in states.items()})


def taps_by_index(pack, size):
    return segments.with_context(replace(pack, position_ids=np.arange(len(pack.input_ids))), size)


@pytest.mark.parametrize(
    ("family", "name", "wrong"),
    [(family, "_initial", wrong) for family in RECURRENCES for wrong in (from_the_last_state, without_gradient)]
    + [(family, "with_context", taps_by_index) for family in ("qwen3_5", "lfm2", "granite")],
)
def test_a_wrong_parent_fails_here_and_in_the_start_up_check(base_model, monkeypatch, caplog, family, name, wrong):
    model, spec = fresh(base_model, family)
    monkeypatch.setattr(tree, "CPU_STRIDE", 2)
    assert max(errors(model, spec, FOREST)) < TOLERANCE
    monkeypatch.setattr(tree, name, wrong)
    assert errors(model, spec, FOREST)[1] > 1000 * TOLERANCE
    assert checked_forward(model.eval(), None).layout == "rows"
    assert "failed the start-up check" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_each_family_passes_the_start_up_check_and_is_stock_afterwards(family, dtype):
    model = random_model(family, dtype)
    inputs = {"input_ids": torch.arange(1, 7)[None], "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])}

    def behaviour(model):
        written = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        return torch.cat([model(**inputs).logits[0], *written.logits])

    before, names, random_state = behaviour(model), [*model.state_dict()], torch.get_rng_state()
    chosen = checked_forward(model, None)
    assert (chosen.layout, chosen.kernel) == ("tree", "tiles")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(behaviour(model), before)
    assert [*model.state_dict()] == names


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_runs_its_own_weights(duplicate):
    model = random_model("qwen3_5")
    MarkerForward(model, "tree")
    layer, hidden = model.model.layers[0].linear_attn, torch.ones(1, 3, 32)
    other = duplicate(layer)
    torch.nn.init.zeros_(other.out_proj.weight)
    assert layer(hidden).any() and not other(hidden).any()


def test_another_librarys_forward_is_kept_for_ordinary_calls():
    model = random_model("lfm2")
    layer = model.model.layers[0].conv
    layer.forward = lambda hidden: "theirs"
    for _ in range(2):
        MarkerForward(model, "tree")
    assert layer(torch.ones(1, 3, 32)) == "theirs"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("fault", "reason"), [("ignores", "gradients differ by"), ("raises", "does not run here")])
def test_a_faulty_fast_kernel_is_not_used(monkeypatch, dtype, fault, reason):
    kernel = compat.gated_delta_rule

    def faulty(*given):
        *inputs, state, chunk = given
        if fault == "raises" and state is not None:
            raise AssertionError("no initial state")
        return kernel(*inputs, state if state is None else state.detach(), chunk)

    monkeypatch.setattr(compat, "gated_delta_rule", faulty)
    with pytest.raises(InputError, match=f"{reason}.*packing.layout=rows"):
        checked_forward(random_model("qwen3_5", dtype), "tree")


def test_a_name_that_transformers_has_dropped_means_rows(monkeypatch, caplog):
    monkeypatch.setitem(compat.SHORT_CONVOLUTION_LAYERS, "lfm2", "AnotherName")
    assert checked_forward(random_model("lfm2"), None).layout == "rows"
    assert "conv layers are not of the class" in caplog.text
    monkeypatch.setattr(compat, "_is_present", lambda file, name: name != "mamba2_chunk_scan")
    assert checked_forward(random_model("granite"), None).layout == "rows"
    assert "no longer has mamba2_chunk_scan" in caplog.text


def test_an_unknown_layer_means_rows_even_in_a_known_family(caplog):
    assert choose_layout(hf.OlmoHybridConfig(), None, "sdpa") == "rows"
    assert "it has linear_attention layers" in caplog.text
    assert choose_layout(tiny.config("qwen3_5", 50, layer_types=["linear_attention", "conv"]), None, "sdpa") == "rows"
    assert "it has conv layers" in caplog.text


def test_a_model_that_is_cut_before_its_first_attention_takes_trees():
    model = hf.AutoModelForCausalLM.from_config(first_layers(tiny.config("qwen3_5", 50), 1)).eval()
    assert [checked_forward(model, "tree", kernel=kernel).kernel for kernel in ("dense", "auto")] == ["dense", "tiles"]


def test_the_classifier_of_a_published_qwen3_5_matches_rows(base_model, monkeypatch):
    monkeypatch.setattr(tree, "CPU_STRIDE", 2)
    config = tiny.published_qwen3_5(50)
    config.classifier_dropout = 0.0
    torch.manual_seed(0)
    model = tiny.with_long_memory(hf.AutoModelForTokenClassification.from_config(config))
    assert checked_forward(model.eval(), None).layout == "tree"
    assert max(errors(model, fresh(base_model, "qwen3_next")[1], FOREST, kernel="tiles")) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h"])
@pytest.mark.parametrize("idle", [False, True])
def test_a_pass_reaches_every_weight_and_reads_no_value_from_its_device(base_model, monkeypatch, family, idle):
    """The meta device has no values, and takes a GPU's path. An idle rank's one token must keep it in step."""
    monkeypatch.setattr(tree, "GPU_STRIDE", 6)
    model, spec = fresh(base_model, family)
    (pack,) = packs_of(FOREST, spec, "tree", 99)
    batch = make_batch(filler_pack(pack) if idle else pack, "tree").to(torch.device("meta"))
    summed_loss(MarkerForward(model, "tree", "tiles")(model.train().to("meta"), batch), batch, spec).backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron_h", {"mamba_head_dim": 64, "ssm_state_size": 128}),
    ],
)
def test_the_memory_estimate_counts_what_a_recurrence_saves(family, shape):
    model, saved = random_model(family, **shape), {}
    paths = [[1] * 200, *([1] * fork + [2] * 20 for fork in range(20, 200, 10))]
    pack = build_pack(encoded([(ids, [(len(ids) - 1, True, 1.0)]) for ids in paths]))
    recurrent.adapt(model)

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = torch.ones(1, len(pack.input_ids), 32)
        recurrent.layers_of(model)[0](hidden, pack_recurrence=tree.PackRecurrence(pack, model.device))
    (estimate,) = recurrent.saved_bytes(model, pack, model.device)
    assert estimate == pytest.approx(sum(storage.nbytes() for storage in saved.values()), rel=0.25)


def test_calls_grow_with_the_depth_and_not_with_the_forks():
    paths = [[1] * 256, *([1] * fork + [2] * 10 for fork in range(1, 256))]
    pack = build_pack(encoded([(ids, [(len(ids) - 1, True, 1.0)]) for ids in paths]))
    cut = segments.segments_of(pack, 64)
    assert max(segment.replayed for segment in cut) == 63
    assert sum(len(segment.tokens) - segment.replayed for segment in cut) == len(pack.input_ids)
    assert len(segments.in_batches(cut, 10**6, 10**6)) == 4
    for batch in segments.in_batches(cut, 20, 8):
        assert len(batch) <= 8
        assert sum(len(batch[0].tokens) - len(segment.tokens) for segment in batch) <= 20
