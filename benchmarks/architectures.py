"""Write `docs/backbones.md`: how prmtrain runs each causal architecture of the installed transformers.

    python -m benchmarks.architectures              # all of them; rewrites the page
    python -m benchmarks.architectures gemma4 lfm2  # only prints these

Each is built tiny with random weights, saved, and loaded under each kind of head as `train` would. Our scores on a
branching forest are then compared with the stock model's, one row at a time. The exit status is 1 if any differ.
"""

import argparse
import gc
import logging
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from benchmarks.tiny_configs import REACH, VOCABULARY, tiny_config
from prmtrain import compat
from prmtrain.config.spec import PRMSpec, Template
from prmtrain.errors import InputError, first_line
from prmtrain.model.architecture import is_causal, length_limit, stock_class
from prmtrain.model.backbone import text_model
from prmtrain.model.batch import make_batch
from prmtrain.model.check import checked_forward
from prmtrain.model.demo import demo_tokenizer
from prmtrain.model.heads.base import Head, head_modules, head_of
from prmtrain.model.load import open_model
from prmtrain.packing.forest import build_pack
from prmtrain.types import CLASSES, EncodedTrace

PAGE = Path(__file__).parent.parent / "docs/backbones.md"
TOLERANCE = 1e-4  # on a step's score
MOST_WEIGHTS = 20_000_000
_LAYOUTS = {"tree": "trees", "rows": "rows", "prefixes": "a row for each step"}
_WRONG, _REFUSED, _UNBUILT = "WRONG", "refused", "not built"
_OPENING = """\
# Backbones

How prmtrain runs each causal language model and vision-language model of transformers {version}, by the `model_type`
in its `config.json`. [Models](models.md#architectures) explains the layouts. `python -m benchmarks.architectures`
writes this page.

Each architecture is built with four small layers of random weights, in fp32 on a CPU, then saved and loaded under a
classifier head and a label-token head. Its scores on a branching forest, deeper than its windows, are compared with the
stock model's, row by row. They must agree to {tolerance:.0e}; the largest difference was {gap:.0e}. A real checkpoint
may have other kinds of layers than the default configuration, so the start-up check still decides for each model.

With `indexed_attention` layers, a token attends to the keys that score highest. Where they tie, the choice among
them depends on the row's length, padding included, in the stock model too. The tiny models have enough indexer heads
that none tie.

{counts}.

| Runs as | Why | Architectures |
|---|---|---|
"""


@dataclass(frozen=True)
class Verdict:
    """How an architecture runs under one head, why not on trees, and the largest error in a score."""

    runs_as: str
    why: str = ""
    gap: float = 0.0


def model_types() -> list[str]:
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(names)


def tiny_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the stock model with random weights. It is first built without any, to refuse one that is not small."""
    kind = stock_class(config)
    with torch.device("meta"):
        outline = compat.from_config(kind, config)
    if sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers())) > MOST_WEIGHTS:
        raise ValueError(f"it has over {MOST_WEIGHTS:,} weights")
    torch.manual_seed(0)
    model: PreTrainedModel = compat.from_config(kind, config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():  # a gate or a projection that starts at zero would hide its layer
                weight.normal_(std=0.1)
    return model


def forest(config: PreTrainedConfig) -> list[list[int]]:
    """Return rows that fork before and after `REACH` tokens, and a second tree, as long as the model may read."""
    draw = np.random.default_rng(0)
    trunk, early, late, other = (draw.integers(3, VOCABULARY - 1, REACH + more).tolist() for more in (27, 9, 3, -5))
    limit = length_limit(config, demo_tokenizer())
    return [row[:limit] for row in (trunk, trunk[:7] + early, trunk[: REACH + 5] + late, other)]


@torch.no_grad()
def examine(model_type: str) -> Verdict:
    """Return how the architecture runs. Where the heads differ, the reason says so."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = tiny_config(CONFIG_MAPPING[model_type])
            if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is config:
                config.is_encoder_decoder = False  # as in a checkpoint of the decoder alone
            if not is_causal(config) or stock_class(config) is None:
                return Verdict(_REFUSED, "it has no causal text model that runs alone")
            stock = tiny_model(config)
            states, logits = _stock_outputs(stock)
            stock.save_pretrained(folder)
        except Exception as error:  # a shrunken configuration can fail in any way
            return Verdict(_UNBUILT, f"{type(error).__name__}: {first_line(error)}")
        first, second = _under("classifier", folder, states), _under("label_token", folder, logits)
    gap = max(first.gap, second.gap)
    if first.runs_as == second.runs_as:
        return Verdict(first.runs_as, first.why, gap)
    why = "; ".join(filter(None, [first.why, f"with label tokens, {second.runs_as}: {second.why}".rstrip(": ")]))
    return Verdict(_WRONG if second.runs_as == _WRONG else first.runs_as, why, gap)


def _stock_outputs(stock: PreTrainedModel) -> tuple[list[Tensor], list[Tensor]]:
    """Return each row's last hidden states and its logits, as the stock model computes them for that row alone."""
    states, logits = [], []
    backbone = text_model(stock)
    backbone = backbone.decoder if isinstance(getattr(backbone, "decoder", None), PreTrainedModel) else backbone
    with backbone.register_forward_hook(lambda _, inputs, outputs: states.append(outputs[0][0])):
        for row in forest(stock.config):
            logits.append(stock(input_ids=torch.tensor([row]), use_cache=False).logits[0])
    if len(states) != len(logits) or not all(each.isfinite().all() for each in logits):
        raise ValueError("the stock model gives no finite outputs")
    return states, logits


def _under(name: str, folder: str, outputs: list[Tensor]) -> Verdict:
    """Load the saved model under a head, and compare its scores with those that the stock model's outputs give."""
    fields: dict[str, Any] = {"loss": "cross_entropy", "template": Template(), "marker_ids": (3,)}
    head = head_of(PRMSpec(head=name, classes=CLASSES[:2], label_token_ids=(4, 5), **fields))
    try:
        with _warnings() as said:
            model = open_model(folder).model(head, dtype=torch.float32)
            ours, layout = _scores(model, head)
    except InputError as error:
        return Verdict(_REFUSED, _plain(str(error).replace(folder, "it")))
    except Exception as error:
        return Verdict(_WRONG, f"{type(error).__name__}: {first_line(error)}")
    why = _plain(said[-1].getMessage()) if layout != "tree" else ""
    if layout == "prefixes":  # such a model reads ahead, so a whole row is no reference for any step but its last
        ours, outputs = ([row[-1:] for row in rows] for rows in (ours, outputs))
    *_, last = head_modules(model).values()
    expected = [head.probabilities(last(row) if head.adds_weights else row) for row in outputs]
    gap = float(np.abs(np.concatenate(ours) - np.concatenate(expected)).max())
    if not gap <= TOLERANCE:
        return Verdict(_WRONG, f"on {_LAYOUTS[layout]}, scores differ by {gap:.1e}", gap)
    return Verdict(_LAYOUTS[layout], why, gap)


def _scores(model: PreTrainedModel, head: Head) -> tuple[list[Any], str]:
    """Return each row's [tokens, classes] probabilities from one pack, and the layout that the start-up check chose."""
    forward, traces = checked_forward(model, None), []
    for index, row in enumerate(forest(model.config)):
        at = np.arange(len(row), dtype=np.int32)[-1 if forward.layout == "prefixes" else 0 :]
        traces.append(EncodedTrace(index, np.array(row, np.int32), at, at, at + 1, np.zeros((len(at), 2), np.float32)))
    pack = build_pack(traces, merge=forward.layout == "tree")
    table = head.probabilities(forward(model, make_batch(pack, forward.layout)))
    return [table[pack.owners[pack.owners[:, 0] == row, 2]] for row in range(len(traces))], forward.layout


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("prmtrain"), BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _plain(message: str) -> str:
    """Return the reason in a message of ours, without its figures and its advice."""
    reason = message.removeprefix("This model cannot take a tree mask: ").partition(". Using the")[0]
    if "start-up check" in reason:
        return reason.partition("start-up check")[0] + "start-up check"
    return "its stored weights do not load under this head" if "are missing" in reason else reason.rstrip(".")


def page(verdicts: dict[str, Verdict]) -> str:
    """Return the page, with a line for each outcome and reason."""
    order, groups = [_WRONG, *_LAYOUTS.values(), _REFUSED, _UNBUILT], defaultdict(list)
    for name, verdict in verdicts.items():
        why = "unchecked: no tiny model of it ran on text alone" if verdict.runs_as == _UNBUILT else verdict.why
        groups[order.index(verdict.runs_as), why].append(f"`{name}`")
    counts = Counter(verdict.runs_as for verdict in verdicts.values())
    opening = _OPENING.format(
        version=transformers.__version__,
        tolerance=TOLERANCE,
        gap=max(verdict.gap for verdict in verdicts.values()),
        counts=f"Of {len(verdicts)} architectures: " + "; ".join(f"{k}, {counts[k]}" for k in order if counts[k]),
    )
    return opening + "".join(f"| {order[at]} | {why} | {', '.join(groups[at, why])} |\n" for at, why in sorted(groups))


def survey(names: Iterable[str]) -> dict[str, Verdict]:
    verdicts = {}
    for name in names:
        verdicts[name] = verdict = examine(name)
        print(f"{name}: {verdict.runs_as} {verdict.gap:.0e} {verdict.why[:200]}", flush=True)
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    names = parser.parse_args().names
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    gc.freeze()  # else much of the time goes to walking the imported libraries
    verdicts = survey(names or model_types())
    if not names:
        PAGE.write_text(page(verdicts), encoding="utf-8")
    return int(any(verdict.runs_as == _WRONG for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
