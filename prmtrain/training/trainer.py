"""The PRM trainer: a stock model, with one item = one finished pack. A pass joins some of a step's packs.

A step's loss is the sum over its packs, on all ranks, divided once by their total target mass. So it does not depend
on how the traces are divided among packs, accumulation steps or ranks.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput

from prmtrain import ranks
from prmtrain.config.spec import PRMSpec
from prmtrain.errors import InputError
from prmtrain.evaluation.steps import step_metrics, step_scores
from prmtrain.model.batch import Batch, make_batch
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads import class_probabilities, summed_loss
from prmtrain.packing.forest import filler_pack, join_packs, single_trace
from prmtrain.training.arguments import RunArguments
from prmtrain.training.head_warmup import HeadWarmup
from prmtrain.training.loader import StepLoader
from prmtrain.training.prepare import PackedCorpus
from prmtrain.training.report import list_names
from prmtrain.training.resumable import ResumableTrainer
from prmtrain.types import Pack, class_of

Scores = dict[tuple[int, int], float]  # by trace and step

_MOST_RERUNS = 500  # of single traces, to find those that make a loss infinite


class PRMTrainer(ResumableTrainer):
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: PreTrainedModel,
        args: RunArguments,
        *,
        tokenizer: PreTrainedTokenizerBase,
        spec: PRMSpec,
        forward: MarkerForward,
        train: PackedCorpus,
        held_out: PackedCorpus | None,
        head_warmup_steps: int = 0,
    ) -> None:
        super().__init__(
            sizes=train.sizes,
            model=model,
            args=args,
            train_dataset=train.packs,
            eval_dataset=held_out and held_out.packs,
            processing_class=tokenizer,
        )
        self._spec, self.forward, self._train, self._held_out = spec, forward, train, held_out
        self._eval_scores: Scores = {}
        self._head_warmup = HeadWarmup(model, head_warmup_steps) if head_warmup_steps else None
        if self._head_warmup is not None:
            self.add_callback(self._head_warmup)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new, optimiser = self.optimizer is None, super().create_optimizer(model)
        if is_new and self._head_warmup is not None:
            self._head_warmup.split_groups(optimiser)
        return optimiser

    def collate(self, items: list[int]) -> dict[str, Any]:
        return self._inputs(self._train.packs, items)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs  # Trainer's copy would wait for the device; `compute_loss` makes one that does not

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], **_: Any) -> Tensor:  # type: ignore[override]
        batch: Batch = inputs["batch"].to(self.args.device)
        loss = summed_loss(self.forward(model, batch), batch, self._spec)
        self.watch(loss, inputs["pass"])
        mass = math.fsum(self._train.masses[item] for item in inputs["pass"].step)
        return loss * (ranks.count() / mass)  # the ranks average their gradients

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs["sharing_ratio"] = self._train.summary["sharing_ratio"]
        super().log(logs, start_time)

    def complete_model(self, folder: Path) -> None:
        self._spec.save(folder)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return None  # `evaluation_loop` has the packs

    def evaluation_loop(self, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> EvalLoopOutput:
        """The stock loop averages means and pads dimension 1, neither of which fits ragged markers."""
        assert self._held_out is not None
        losses, pairs, table = self._predict(self._held_out.packs)
        if faulty := [pack for pack, loss in zip(self._held_out.packs, losses, strict=True) if not math.isfinite(loss)]:
            step = self.state.global_step
            raise InputError(f"eval_loss is not finite at step {step}{self._blame(faulty, self._held_out)}")
        labels = [trace.labels for trace in self._held_out.traces]
        classes = np.array([class_of(labels[trace][step]) for trace, step in pairs])  # type: ignore[arg-type]
        loss = math.fsum(losses) / math.fsum(self._held_out.masses)
        metrics = {"loss": loss, **step_metrics(table, classes, self._spec.score_neutral_as)}
        self._eval_scores = self._scores(pairs, table)
        self.eval_metrics = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        if (best := self.args.metric_for_best_model) is not None and metrics.get(best) is None:
            raise InputError(f"train.metric_for_best_model is {best}, which this evaluation data leaves undefined.")
        defined = {name: value for name, value in self.eval_metrics.items() if value is not None}
        return EvalLoopOutput(predictions=table, label_ids=classes, metrics=defined, num_samples=len(pairs))

    def scored_examples(self) -> tuple[PackedCorpus, Scores]:
        """The held-out traces as last evaluated; without any, the traces of one training pack."""
        if self._held_out is not None:
            return self._held_out, self._eval_scores
        return self._train, self._scores(*self._predict(self._train.packs[:1])[1:])

    def blame(self, items: list[int]) -> str:
        return self._blame([self._train.packs[item] for item in items], self._train)

    def _blame(self, packs: list[Pack], corpus: PackedCorpus) -> str:
        """Attention spreads one NaN over a whole pack, so each trace is run again alone."""
        owners = [(pack, trace) for pack in packs for trace in np.unique(pack.owners[:, 0]).tolist()]
        rerun = owners[:_MOST_RERUNS]
        losses = self._predict([single_trace(pack, trace) for pack, trace in rerun])[0] if rerun else []
        alone = [trace for (_, trace), loss in zip(rerun, losses, strict=True) if not math.isfinite(loss)]
        suspects = sorted(set(alone or (trace for _, trace in owners)))
        names = list_names([f"{trace.id} ({trace.origin})" for trace in map(corpus.traces.__getitem__, suspects)])
        if 0 < len(alone) < len(rerun):
            return f", for {names}. The other traces of their packs are fine."
        return f", for {names}. Lower train.learning_rate."

    @torch.no_grad()
    def _predict(self, packs: Sequence[Pack]) -> tuple[list[float], list[tuple[int, int]], NDArray[np.float64]]:
        """Over all ranks: each pack's summed loss, and each (trace, step) with its class probabilities."""
        self.model_wrapped.eval()
        sizes, own = [len(pack.input_ids) for pack in packs], []
        for inputs in StepLoader(sizes, lambda items: self._inputs(packs, items), per_step=len(packs)):
            batch: Batch = inputs["batch"].to(self.args.device)
            logits = self.forward(self.model_wrapped, batch)
            loss, table = summed_loss(logits, batch, self._spec).item(), class_probabilities(logits, self._spec)
            own += [(item, loss, table[batch.pack.owners[:, 2]]) for item in inputs["pass"].items]
        _, losses, tables = zip(*sorted(result for share in ranks.gather(own) for result in share), strict=True)
        pairs = [(trace, step) for pack in packs for trace, step, _ in pack.owners.tolist()]
        return list(losses), pairs, np.concatenate(tables)

    def _scores(self, pairs: list[tuple[int, int]], table: NDArray[np.float64]) -> Scores:
        return dict(zip(pairs, step_scores(table, self._spec.score_neutral_as).tolist(), strict=True))

    def _inputs(self, packs: Sequence[Pack], items: list[int]) -> dict[str, Any]:
        pack = join_packs([packs[item] for item in items]) if items else filler_pack(packs[0])
        batch = make_batch(pack, self.forward.layout)
        return {"input_ids": batch.input_ids, "batch": batch}  # Trainer counts tokens and FLOPs from input_ids
