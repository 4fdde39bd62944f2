"""Tiny models under each head, packs to run them on, and a mask that is wrong."""

import functools

import torch
import transformers as hf

from prmtrain.config.load import load_recipe
from prmtrain.model.attention import mask
from prmtrain.model.batch import make_batch
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads.base import head_of
from prmtrain.objectives.base import Markers, as_objective
from prmtrain.packing.plan import make_packs
from prmtrain.training.defaults import model_source, resolve
from tests.support import oracle, tiny
from tests.support.forests import encoded

HEADS = {
    "scalar": ("prm.head=scalar",),
    "scalar-squared": ("prm.head=scalar", "prm.loss=squared_error"),
    "two-class": ("prm.head=classifier",),
    "three-class": ("prm.head=classifier", "data.neutral=class"),
    "label-token": ("prm.head=label_token",),
    "label-token-vocabulary": ("prm.head=label_token", "prm.loss=full_vocabulary", "data.neutral=class"),
}
FOREST = [
    ([1, 2, 3, 4, 5, 1, 2, 3, 4], [(3, True, 1.0), (8, False, 1.0)]),
    ([1, 2, 3, 4, 5, 1, 5, 5, 5, 2], [(3, False, 2.0), (9, 0.7, 1.0)]),
    ([1, 2, 3, 4, 5, 1, 5, 5, 5, 2], [(9, 0.2, 0.5)]),
    ([1, 2, 4, 4, 3, 3, 2], [(6, True, 1.0)]),
    ([1, 2, 5], [(2, True, 3.0)]),
    ([3, 1, 1, 2, 2, 4], [(2, False, 1.0), (5, True, 1.0)]),
]


@functools.cache
def load(folder, head, kernel=None):
    recipe = load_recipe(None, [f"model.name_or_path={folder}", *HEADS[head]])
    source = model_source(recipe.model)
    _, own = resolve(recipe, source)
    # With no prior a new head is drawn. One at zero would pass no gradient down, and so hide a wrong mask.
    return source.model(own, dtype=torch.float32, attn_implementation=kernel), own.spec, source.tokenizer


def summed_loss(outputs, batch, spec, objective=None):
    markers = Markers(outputs, batch.target_mass, batch.pack, head_of(spec).class_logits)
    return as_objective(objective or spec.loss, spec.head).loss(markers)


def packs_of(rows, spec, layout, max_tokens):
    traces = encoded(rows, len(spec.classes))
    return [*make_packs(traces, [ids[0] for ids, _ in rows], layout=layout, max_tokens=max_tokens)]


def errors(model, spec, rows, layout="tree", max_tokens=1000, kernel="dense", stock=None):
    """The relative errors of the packed loss and gradient. Training mode shows any dropout that is left on.

    The reference is the same model row by row, or else `stock`, a copy of it.
    """
    stock = stock or model
    expected = oracle.mean_loss(stock.train(), rows, spec)
    forward = MarkerForward(model.train(), layout, kernel)
    batches = [make_batch(pack, layout) for pack in packs_of(rows, spec, layout, max_tokens)]
    loss = sum(summed_loss(forward(model, batch), batch, spec) for batch in batches)
    loss = loss / sum(batch.target_mass.sum() for batch in batches)
    gradients = oracle.gradient(model, loss), oracle.gradient(stock, expected)
    return oracle.relative_error(loss, expected), oracle.relative_error(*gradients)


def sees_siblings(subtree_end, position_ids, windows, dtype):
    return mask.tree_masks(torch.full_like(subtree_end, len(subtree_end)), position_ids, windows, dtype)


def random_model(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    auto = hf.AutoModelForTokenClassification if family == "bert" else hf.AutoModelForCausalLM
    return tiny.with_long_memory(auto.from_config(tiny.config(family, 50, **changes), dtype=dtype)).eval()
