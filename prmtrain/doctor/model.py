"""Checks of the recipe's model on this device: the gradient of a tree, and a few steps of real training.

Both use generated trees, since preparing a recipe's own data can take minutes.
"""

import json
import logging
import random
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, cast

import torch
from torch import Tensor

from prmtrain.config.load import LOG_FILE
from prmtrain.config.recipe import DEFAULT_MAX_TOKENS, DataSection, Recipe, TrainSection
from prmtrain.encoding.encoder import Encoder
from prmtrain.model.batch import make_batch
from prmtrain.model.check import Probe, checked_forward
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads.base import head_of
from prmtrain.model.load import open_model
from prmtrain.model.source import ModelSource
from prmtrain.objectives.base import Markers, as_objective
from prmtrain.packing.plan import make_packs
from prmtrain.runtime import ranks
from prmtrain.runtime.files import user_path
from prmtrain.training.resolve import model_source, resolve
from prmtrain.training.train import train
from prmtrain.types import Pack, Trace

_LAYERS = 2  # so that any model fits in fp32
_ALLOWED_IN_FP32 = 1e-3
_STEPS = 4
_CPU_PACK, _GPU_PACKS = 512, 8  # tokens in a pack, and packs for each rank, unless the recipe states them
# How the keys of `train` start that change what a step costs. The others would only report, evaluate or upload.
_KEPT = (
    "bf16",
    "fp16",
    "tf32",
    "use_cpu",
    "optim",
    "deepspeed",
    "fsdp",
    "torch_compile",
    "ddp_",
    "packs_per_pass",
    "activation_checkpointing",
    "gradient_checkpointing",
    "accelerator_config",
)


def gradient(recipe: Recipe, device: torch.device, half: torch.dtype | None) -> dict[str, Any]:
    """Compare the gradient of one packed tree, in the run's kernel and precision, with its single rows' in fp32.

    In half precision it may be off by three times as much as those same rows are in half precision.
    """
    source = model_source(recipe.model)
    head = head_of(resolve(recipe, source)[1].spec.model_copy(update={"base_in_4bit": False}))
    objective = as_objective(head.spec.loss, head.name)
    if source.adapter is not None:  # its layers are fixed, so its base stands in for it
        source = cast(ModelSource, source.base)
    if getattr(source.config.get_text_config(), "num_hidden_layers", 0) > _LAYERS:
        source = open_model(
            source.name,
            revision=(source.address or (None, None))[1],
            trust_remote_code=recipe.model.trust_remote_code,
            layers=_LAYERS,
        )
    # With no prior the head is random; one at zero would pass no gradient down.
    attention = recipe.model.attn_implementation
    model = source.model(head, dtype=torch.float32, attn_implementation=attention, device=device, trainable=True)
    model.to(device).get_input_embeddings().requires_grad_(False)
    rows = [*Encoder(source.tokenizer, head.spec).encode([*_trees(1, steps=3)], labelled_only=True)]

    def of(forward: MarkerForward, packs: Iterable[Pack], dtype: torch.dtype | None) -> Tensor:
        model.zero_grad()
        for batch in (make_batch(pack, forward.layout).to(device) for pack in packs):
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = objective.loss(Markers(forward(model, batch), batch.target_mass, batch.pack, head.class_logits))
            loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    singly = [*make_packs(rows, [0] * len(rows), layout="prefixes", max_tokens=1)]
    exact = of(MarkerForward(model, "prefixes"), singly, None)
    allowed = _ALLOWED_IN_FP32
    if half is not None:
        allowed += 3 * float((of(MarkerForward(model, "prefixes"), singly, half) - exact).norm() / exact.norm())
    probe = Probe(source.tokenizer, half)
    forward = checked_forward(model.eval(), recipe.packing.layout, "tree", recipe.packing.kernel, probe)
    packs = make_packs(rows, [0] * len(rows), layout=forward.layout, max_tokens=DEFAULT_MAX_TOKENS)
    error = float((of(forward, packs, half) - exact).norm() / exact.norm())
    return {"gradient_error": error, "allowed_gradient_error": allowed}


def trial(recipe: Recipe, device: torch.device) -> dict[str, Any]:
    """Load, wrap, train and save the model as `train` does, on the disk of its output. Every rank must call it."""
    on_cpu, output = device.type == "cpu", user_path(recipe.train.output_dir).resolve()
    tokens = recipe.packing.max_tokens or (_CPU_PACK if on_cpu else DEFAULT_MAX_TOKENS)
    packs = recipe.train.packs_per_step or ranks.count() * (1 if on_cpu else _GPU_PACKS)
    packs = min(packs, ranks.count() * max(recipe.train.packs_per_pass or 1, 1 if on_cpu else _GPU_PACKS))
    with ExitStack() as stack:
        disk = next(parent for parent in output.parents if parent.is_dir())
        folder = Path(
            ranks.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix=".doctor-", dir=disk)))
        )
        kept = {key: value for key, value in recipe.train.model_dump().items() if key.startswith(_KEPT)}
        kept |= {"max_steps": _STEPS, "packs_per_step": packs, "output_dir": str(folder / "run")}
        kept |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        sections = {
            "data": DataSection(neutral=recipe.data.neutral, max_length=recipe.data.max_length),
            "packing": recipe.packing.model_copy(update={"max_tokens": tokens}),
            "train": TrainSection(**kept),
        }
        advice = logging.getLogger("prmtrain.training.advice")  # which would warn that four steps learn nothing
        stack.callback(advice.setLevel, advice.level)
        advice.setLevel(logging.ERROR)
        traces = _trees(_STEPS * packs * tokens // 400 + 1, steps=8)  # each tree has more tokens than that
        result = train(recipe.model_copy(update=sections), data=traces)
        if ranks.index() != 0:
            return {}
        log = [json.loads(line) for line in (folder / "run" / LOG_FILE).read_text().splitlines()]
    speeds = [line["tokens_per_second"] for line in log if "tokens_per_second" in line]
    keys = ("strategy", "precision", "layout", "kernel", "packs_per_pass", "peak_memory_bytes")
    return {**{key: result.metrics[key] for key in keys}, "max_tokens": tokens, "tokens_per_second": median(speeds[1:])}


def _trees(problems: int, steps: int) -> Iterator[Trace]:
    """Generate solutions in which every step has a wrong sibling."""
    draw = random.Random(0)
    for problem in range(problems):
        total, path = draw.randrange(10, 99), list[str]()
        question = f"Shop {problem} opens with {total} boxes and gets more every day. How many are there in the end?"
        for day in range(1, steps + 1):
            step = f"On day {day} it gets {(more := draw.randrange(10, 99))} more boxes, which makes {total} + {more} ="
            total += more
            yield Trace(question, [*path, f"{step} {total + 10} boxes in the shop."], [*[None] * len(path), False])
            path.append(f"{step} {total} boxes in the shop.")
        yield Trace(question, path, [True] * steps)
