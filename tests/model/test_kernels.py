"""The kernels against the dense mask, how one is chosen, and what a step must not do on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode

from prmtrain import InputError
from prmtrain.model import attention
from prmtrain.model.attention import kernels
from prmtrain.model.attention.mask import tree_masks
from prmtrain.model.batch import make_batch
from prmtrain.model.check import checked_forward, flash_fault
from prmtrain.model.forward import MarkerForward
from prmtrain.packing.forest import build_pack
from prmtrain.packing.spans import spans_of, tile_starts
from prmtrain.training import resumable
from tests.support.forests import encoded, forests
from tests.support.models import FOREST, HEADS, load, packs_of, random_model, summed_loss
from tests.support.oracle import relative_error
from tests.support.runs import logged, weights

CPU = torch.device("cpu")


def flash(query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size, shift=True, **_):
    """FlashAttention's contract in plain torch: each sequence's last query is level with its last key."""
    assert (query_starts.dtype, key_starts.dtype, window_size[1]) == (torch.int32, torch.int32, 0)
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)
    outputs, counts = [], key_starts.diff().tolist()
    for q, k, v in zip(query.split(query_starts.diff().tolist()), key.split(counts), value.split(counts), strict=True):
        behind = torch.arange(len(q))[:, None] + shift * (len(k) - len(q)) - torch.arange(len(k))
        visible = (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
        q, k, v = (part.transpose(0, 1) for part in (q, k, v))
        outputs.append(sdpa(q, k, v, visible, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@settings(max_examples=100)
@given(
    rows=forests(),
    window=st.sampled_from([None, 1, 4]),
    tile=st.sampled_from([1, 3, 7, 99, None]),
    kept=st.sampled_from([0, 6, 4096]),
)
def test_a_kernel_gives_the_values_and_gradients_of_the_dense_mask(rows, window, tile, kept):
    pack = build_pack(encoded(rows))
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(pack.input_ids), 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = tree_masks(torch.tensor(pack.subtree_end), torch.tensor(pack.position_ids), {"": window}, torch.float32)
    expected = sdpa(*inputs, mask, scale=0.7, enable_gqa=True).transpose(1, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "CPU_TILE", tile)
        patch.setattr(kernels, "KEPT_MASK_KEYS", kept)
        patch.setattr(kernels, "_CPU_BLOCK", 30)
        patch.setattr(kernels, "varlen_attn", flash)
        kernel = kernels.Tiles(pack, window, CPU, torch.float32) if tile else kernels.Runs(pack, window, CPU)
        got, direction = kernel(*inputs, 0.7, 0.0), torch.randn_like(expected)
    results = [
        torch.cat([each.flatten() for each in (out, *torch.autograd.grad(out, inputs, direction))])
        for out in (got, expected)
    ]
    assert relative_error(*results) < 1e-6


def test_what_a_long_path_keeps_for_the_backward_pass_grows_in_proportion(monkeypatch):
    def kept(tokens):
        pack, storages = build_pack(encoded([([1] * tokens, [(0, True, 1.0)])])), {}
        inputs = [torch.zeros(1, 1, len(pack.input_ids), 8, requires_grad=True) for _ in range(3)]

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            kernels.Tiles(pack, None, CPU, torch.float32)(*inputs, None, 0.0)
        return sum(storages.values())

    assert kept(2000) > 10 * kept(400)  # with every mask kept
    monkeypatch.setattr(kernels, "KEPT_MASK_KEYS", 200)
    assert kept(2000) < 5 * kept(400)


def test_the_pairs_that_tiles_compute_grow_with_the_pack_not_its_square():
    def pairs(trees):
        rows = [
            ([tree, *range(300 * branch), 9000 + branch], [(0, True, 1.0)])
            for tree in range(trees)
            for branch in range(3)
        ]
        pack = build_pack(encoded(rows))
        spans = spans_of(pack, tile_starts(pack, 64), None)
        return np.dot(spans.query_counts, spans.key_counts) / (pack.position_ids + 1).sum()

    assert 1 < pairs(3) < 1.6 and 1 < pairs(30) < 1.6


def test_a_long_path_is_not_copied_for_every_small_tile():
    pack = build_pack(encoded([(list(range(30_000)), [(0, True, 1.0)])]))
    assert len(spans_of(pack, tile_starts(pack, 64), None).keys) < 6 * 30_000
    assert len(spans_of(pack, tile_starts(pack, 64), 100).keys) < 1.1 * 30_000


def test_auto_takes_the_fastest_kernel_that_passes(monkeypatch, caplog):
    caplog.set_level("INFO", "prmtrain")
    assert checked_forward(random_model("llama"), None).kernel == "tiles"
    assert checked_forward(random_model("llama"), None, kernel="dense").kernel == "dense"
    assert checked_forward(random_model("llama", attn_implementation="eager"), None).kernel == "dense"
    with pytest.raises(InputError, match=r"packing\.kernel=flash cannot be used: FlashAttention does not run here"):
        checked_forward(random_model("llama"), None, kernel="flash")
    monkeypatch.setattr(kernels, "span_mask", lambda *_: None)
    assert checked_forward(random_model("llama"), "tree").kernel == "dense"
    assert "Not using the tiles kernel" in caplog.text


def test_flash_is_checked_on_its_own(monkeypatch):
    model = random_model("mistral", torch.bfloat16)
    monkeypatch.setattr(kernels, "varlen_attn", flash)
    with torch.inference_mode():
        assert checked_forward(model, None, kernel="flash").kernel == "flash"
    wrong = [
        lambda *given, **named: flash(*given, **named, shift=False),
        lambda *given, **named: flash(*given, **named | {"window_size": (-1, 0)}),
        lambda query, key, *given, **named: flash(query, key.detach() + 0 * key, *given, **named),
    ]
    for kernel in wrong:
        monkeypatch.setattr(kernels, "varlen_attn", kernel)
        assert "differs" in flash_fault(model.config, CPU)


@pytest.mark.parametrize(
    ("leaves", "dtype", "dropout", "used"),
    [
        (2, torch.bfloat16, 0, True),
        (40, torch.bfloat16, 0, False),
        (2, torch.float32, 0, False),
        (2, torch.bfloat16, 0.1, False),
    ],
)
def test_tiles_stand_in_where_flash_does_not_suit(monkeypatch, leaves, dtype, dropout, used):
    calls = []
    monkeypatch.setattr(kernels, "varlen_attn", lambda *given, **named: calls.append(1) or flash(*given, **named))
    pack = build_pack(encoded([([*range(50), 100 + leaf], [(50, True, 1.0)]) for leaf in range(leaves)]))
    states = torch.randn(1, 2, len(pack.input_ids), 8, dtype=dtype)
    attention.PackAttention(pack, [None], (2, 2, 8))(0, states, states, states, None, dropout)
    assert bool(calls) == used


@torch.no_grad()
def test_an_ordinary_padded_call_keeps_its_mask():
    model, inputs = (
        random_model("llama"),
        {"input_ids": torch.arange(6)[None], "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])},
    )
    before = model(**inputs).logits
    MarkerForward(model, "tree", "tiles")
    assert model.config._attn_implementation == attention.IMPLEMENTATION
    assert torch.equal(model(**inputs).logits, before)
    assert attention.IMPLEMENTATION not in model.config.to_json_string()


@pytest.mark.parametrize("head", HEADS)
def test_a_pass_reads_no_value_from_its_device(base_model, head):
    """The meta device has no values, so anything that would wait for a GPU fails there."""
    model, spec, _ = load.__wrapped__(base_model("qwen2"), head)
    batch = make_batch(packs_of(FOREST, spec, "tree", 99)[0], "tree").to(torch.device("meta"))
    summed_loss(MarkerForward(model, "tree", "tiles")(model.train().to("meta"), batch), batch, spec).backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize(("optimiser", "waits"), [("adamw_torch_fused", False), ("adamw_torch", True)])
def test_the_loop_reads_values_only_when_it_logs(train, monkeypatch, optimiser, waits):
    reads, at_step = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, given=(), named=None):
            reads.extend([function] * (function is torch.ops.aten._local_scalar_dense.default))
            return function(*given, **named or {})

    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tolist) or tolist(tensor))
    count = resumable.ResumableTrainer.count_step
    monkeypatch.setattr(resumable.ResumableTrainer, "count_step", lambda t: at_step.append(len(reads)) or count(t))
    with Watch():
        settings = ("train.max_steps=4", "train.packs_per_step=1", "packing.max_tokens=50", "train.logging_steps=4")
        assert train(*settings, f"train.optim={optimiser}").code == 0
    assert (at_step[2] > at_step[0], at_step[3] > at_step[2]) == (waits, True)


@pytest.mark.slow
def test_layers_are_compiled_once_for_packs_of_any_size(train):
    settings = ("train.max_steps=5", "train.packs_per_step=1", "packing.max_tokens=30", "train.logging_steps=1")
    frames, seen = torch._dynamo.utils.counters["frames"], []
    with pytest.MonkeyPatch.context() as patch:
        count = resumable.ResumableTrainer.compute_loss

        def counting(trainer, model, inputs, **named):
            loss = count(trainer, model, inputs, **named)
            seen.append((frames["total"], len(inputs["batch"].pack.input_ids)))
            return loss

        patch.setattr(resumable.ResumableTrainer, "compute_loss", counting)
        compiled = train(*settings, "train.torch_compile_backend=eager", name="compiled")
    counts, sizes = zip(*seen, strict=True)
    assert len(set(sizes)) > 1 and len(set(counts)) == 1 and counts[0] > 0
    plain = train(*settings)
    assert logged(compiled.folder, "loss") == logged(plain.folder, "loss")
    assert torch.allclose(weights(compiled.folder), weights(plain.folder), atol=1e-6)
