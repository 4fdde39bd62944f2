"""`PRMConfig` and `PRMTrainer`, for scripts that were written against those of TRL 1.13. `docs/trl.md` has the details.

The token ids, the number of optimiser steps, evaluation and the saved model are TRL's. Only training differs: each
device's batch is a run of neighbouring rows in depth-first order, merged so that shared tokens are computed once.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from transformers import DataCollatorForTokenClassification, EvalPrediction, Trainer, TrainerCallback, TrainingArguments

from prmtrain import compat
from prmtrain.config.spec import PRMSpec
from prmtrain.data.store import PACKS, Store
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.encoding.templates import as_in_trl
from prmtrain.errors import InputError, brief, counted
from prmtrain.model import cpu_linear
from prmtrain.model.architecture import choose_layout, is_causal
from prmtrain.model.check import Probe, checked_forward, checked_sharded
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads.classifier import ClassifierHead
from prmtrain.model.source import zero_dropout_rates
from prmtrain.objectives.cross_entropy import CrossEntropy
from prmtrain.packing.forest import build_pack, depth_first_key
from prmtrain.runtime import ranks
from prmtrain.training import distributed
from prmtrain.training.trainer import PackTrainer
from prmtrain.types import CLASSES, EncodedTrace, Layout, Pack

__all__ = ["PRMConfig", "PRMTrainer"]

logger = logging.getLogger(__name__)

_IGNORED = -100
_OWN_LOSS = "prmtrain.train(objective=...) takes a loss of your own"
_OWN_BATCHES = "training batches are trees, which the trainer makes itself"


@dataclass
class PRMConfig(TrainingArguments):
    """`TrainingArguments` with TRL's additions and defaults."""

    learning_rate: float = 1e-5
    logging_steps: float = 10
    gradient_checkpointing: bool = True
    bf16: bool | None = field(default=None, metadata={"help": "On by default, unless fp16 is."})  # type: ignore[assignment]
    max_length: int | None = field(default=1024, metadata={"help": "The most tokens in a row. The rest is cut."})
    max_completion_length: int | None = field(default=None, metadata={"help": "The most tokens in a row's steps."})
    disable_dropout: bool = field(
        default=True, metadata={"help": "With dropout, rows share it where they share tokens."}
    )
    step_separator: str = field(default="\n", metadata={"help": "Follows each step. Its last token has the label."})
    train_on_last_step_only: bool = field(
        default=False, metadata={"help": "Ignore the other steps' labels in training."}
    )
    dataset_num_proc: int | None = field(default=None, metadata={"help": "How many processes tokenise the data."})

    def __post_init__(self) -> None:
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        TrainingArguments.__post_init__(self)


class PRMTrainer(PackTrainer):
    """A `Trainer` for a token classifier, on rows of `prompt`, `completions` and `labels`, with TRL's arguments."""

    def __init__(
        self,
        model: Any = None,
        args: PRMConfig | None = None,
        data_collator: Any = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: Any = None,
        model_init: Any = None,
        compute_metrics: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Any = None,
        peft_config: Any = None,
    ) -> None:
        compat.check(compat.FOR_TRAINING)
        args = args or PRMConfig()
        self._check_options(args, data_collator, model_init)
        if not isinstance(model, nn.Module) or not isinstance(train_dataset, Dataset) or processing_class is None:
            raise InputError("PRMTrainer needs a loaded model, a datasets.Dataset and a tokenizer as processing_class.")
        distributed.save_whole_model(args)
        distributed.keep_optimiser(args)
        model = _prepared_model(model, args, peft_config)
        template = as_in_trl(processing_class, args.step_separator) if args.step_separator else None
        # prm.json lets prmtrain score the saved model. It cannot describe rows that someone else tokenised.
        self._saves_spec = bool(template) and "input_ids" not in train_dataset.column_names
        self._saves_spec &= model.config.num_labels == 2 and is_causal(model.config)
        template = template or as_in_trl(processing_class, "\n")
        marker_ids = tuple(PieceTokenizer(processing_class).marker_ids(template))
        spec = PRMSpec(
            head="classifier", classes=CLASSES[:2], loss="cross_entropy", template=template, marker_ids=marker_ids
        )
        with args.main_process_first():
            train_dataset = self._tokenised(train_dataset, processing_class, args, is_eval=False)
            eval_dataset = self._tokenised(eval_dataset, processing_class, args, is_eval=True)
        probe = Probe(processing_class, distributed.half_precision(args), ranks.first_fault)
        forward = _forward(model, args, probe)
        packs, sizes = _packs(train_dataset, args.per_device_train_batch_size, model.config.num_labels, forward.layout)
        super().__init__(
            packs=packs,
            sizes=sizes,
            per_step=args.gradient_accumulation_steps * args.world_size,
            forward=forward,
            head=ClassifierHead(spec),
            objective=CrossEntropy(),
            model=model,
            args=args,
            data_collator=data_collator or DataCollatorForTokenClassification(processing_class),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_metrics=compute_metrics or _accuracy,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        if distributed.shards_weights(args) and is_causal(model.config):
            self.add_callback(_CheckWhenWrapped(self, probe))

    @staticmethod
    def tokenize_row(
        features: Mapping[str, Any],
        tokenizer: Any,
        step_separator: str,
        max_length: int | None,
        max_completion_length: int | None,
        train_on_last_step_only: bool,
        is_eval: bool,
    ) -> dict[str, list[int]]:
        """Return a row's `input_ids`, and `labels` that are -100 except at the last token of each step."""
        texts, given = features["completions"], features["labels"]
        if len(texts) != len(given) or any(label is not None and label != int(label) for label in given):
            raise InputError(
                f"the row for {brief(features['prompt'])} has {counted(len(texts), 'step')} and the labels "
                f"{brief(given)}. Each step needs a class or -100; for soft labels, use prmtrain.train."
            )
        separator, prompt, *steps = tokenizer([step_separator, features["prompt"], *texts], add_special_tokens=False)[
            "input_ids"
        ]
        ids = prompt if tokenizer.bos_token_id is None else [tokenizer.bos_token_id, *prompt]
        limits = [max_length, None if max_completion_length is None else len(ids) + max_completion_length]
        labels = [_IGNORED] * len(ids)
        for place, (step, label) in enumerate(zip(steps, given, strict=True), 1):
            masked = label is None or (train_on_last_step_only and not is_eval and place < len(steps))
            ids += step + separator
            labels += [_IGNORED] * (len(ids) - len(labels))
            labels[-1] = _IGNORED if masked else int(label)
        end = min((limit for limit in limits if limit is not None), default=None)
        return {"input_ids": ids[:end], "labels": labels[:end]}

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *given: Any, **named: Any) -> Any:
        if "batch" in inputs:
            return super().compute_loss(model, inputs)
        return Trainer.compute_loss(self, model, inputs, *given, **named)  # evaluation runs on padded rows

    def save_model(self, output_dir: str | None = None, *given: Any, **named: Any) -> None:
        if self._saves_spec and self.args.should_save:
            self.head.spec.save(Path(str(output_dir or self.args.output_dir)))
        super().save_model(output_dir, *given, **named)

    def create_model_card(  # type: ignore[override]
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None
    ) -> None:
        super().create_model_card(model_name=model_name, dataset_tags=dataset_name, dataset=dataset_name, tags=tags)

    def _check_options(self, args: PRMConfig, data_collator: Any, model_init: Any) -> None:
        """Refuse an option that training would not honour, and warn of one that only changes the order of rows."""
        own_collator = data_collator is not None and type(data_collator) is not DataCollatorForTokenClassification
        for name, given, reason in [
            ("label_smoothing_factor", args.label_smoothing_factor, _OWN_LOSS),
            ("overriding compute_loss", type(self).compute_loss is not PRMTrainer.compute_loss, _OWN_LOSS),
            ("auto_find_batch_size", args.auto_find_batch_size, _OWN_BATCHES),
            ("data_collator", own_collator, _OWN_BATCHES),
            ("model_init", model_init, "pass the model itself"),
        ]:
            if given:
                raise InputError(f"{name} does not carry over from TRL: {reason}.")
        if args.dataloader_drop_last or args.train_sampling_strategy != "random":
            logger.warning("dataloader_drop_last and train_sampling_strategy have no effect: %s.", _OWN_BATCHES)
        if args.n_gpu > 1:
            logger.warning("Training on 1 of the %d GPUs; start with `accelerate launch` to use more.", args.n_gpu)
            compat.use_one_gpu(args)

    def _tokenised(self, rows: Any, tokenizer: Any, args: PRMConfig, *, is_eval: bool) -> Any:
        if isinstance(rows, dict):
            return {name: self._tokenised(each, tokenizer, args, is_eval=is_eval) for name, each in rows.items()}
        if rows is None or "input_ids" in rows.column_names:
            return rows
        keys = ("step_separator", "max_length", "max_completion_length", "train_on_last_step_only")
        return rows.map(
            self.tokenize_row,
            fn_kwargs={"tokenizer": tokenizer, "is_eval": is_eval, **{key: getattr(args, key) for key in keys}},
            num_proc=args.dataset_num_proc,
            remove_columns=rows.column_names,
            features=Features(dict.fromkeys(("input_ids", "labels"), List(Value("int64")))),  # else -100 becomes True
            desc="Tokenising",
        )


class _CheckWhenWrapped(TrainerCallback):
    """Runs the start-up check on a sharded model, which cannot run until `Trainer` has wrapped it."""

    def __init__(self, trainer: PRMTrainer, probe: Probe) -> None:
        self._trainer, self._probe = trainer, probe

    def on_train_begin(self, args: TrainingArguments, *_: Any, **given: Any) -> None:
        wrapped, layout = self._trainer.model_wrapped, self._trainer.forward.layout
        self._trainer.forward = checked_sharded(given["model"], wrapped, layout, "auto", args.device, self._probe)


def _prepared_model(model: Any, args: PRMConfig, peft_config: Any) -> Any:
    if peft_config is not None:
        if isinstance(model, PeftModel):
            raise InputError("the model already has an adapter. Merge it, or give no peft_config.")
        if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
            model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
            compat.keep_trainable_layout(model)
        model = get_peft_model(model, peft_config)
    for module in model.modules() if args.disable_dropout else ():
        zero_dropout_rates(module)
    return model


def _forward(model: Any, args: PRMConfig, probe: Probe) -> MarkerForward:
    """Return the fastest way to run the model that gives TRL's loss."""
    if not is_causal(model.config):
        logger.warning("This model reads in both directions, so its rows share nothing and are padded as in TRL.")
        return MarkerForward(model, "prefixes")  # the layout that masks padding
    if (attention := compat.attention_implementation(model.config)) == "eager":
        logger.warning(
            "With eager attention a tree would need more memory than its rows, so rows are padded as in TRL."
        )
        return MarkerForward(model, "rows")
    if distributed.shards_weights(args):
        return MarkerForward(model, choose_layout(model.config, None, attention))
    if getattr(model, "hf_device_map", None) is None and not getattr(model, "is_quantized", False):
        model.to(args.device)
    if distributed.is_plain(args):
        cpu_linear.speed_up(model)
    return checked_forward(model.eval(), None, probe=probe)


def _packs(table: Dataset, batch_size: int, classes: int, layout: Layout) -> tuple[Store[Pack], list[int]]:
    """Return as many packs as TRL would have batches, and their sizes in tokens."""
    rows = []
    for index, row in enumerate(table.with_format("numpy", columns=["input_ids", "labels"])):
        at = np.flatnonzero(row["labels"] != _IGNORED).astype(np.int32)
        labels, ids = row["labels"][at], row["input_ids"].astype(np.int32)
        if len(odd := labels[(labels < 0) | (labels >= classes)]):
            raise InputError(f"row {index} has the label {odd[0]}, but the model's classes are 0 to {classes - 1}.")
        if len(at):
            ids = ids if layout == "prefixes" else ids[: at[-1] + 1]  # a causal model does not see what follows
            steps, targets = np.arange(len(at), dtype=np.int32), np.eye(classes, dtype=np.float32)[labels]
            rows.append(EncodedTrace(index, ids, steps, at, at + 1, targets))
    if not rows:
        raise InputError("no row of train_dataset has a label within max_length.")
    if len(rows) < len(table):
        logger.warning("Left out %s with no label within max_length.", counted(len(table) - len(rows), "row"))
    rows.sort(key=lambda row: depth_first_key(row.input_ids))
    groups = np.array_split(range(len(rows)), min(math.ceil(len(table) / batch_size), len(rows)))
    packs = Store(PACKS, (build_pack([rows[at] for at in group], merge=layout == "tree") for group in groups))
    return packs, [len(pack.input_ids) for pack in packs]


def _accuracy(evaluated: EvalPrediction) -> dict[str, float]:
    logits, labels = np.asarray(evaluated.predictions), np.asarray(evaluated.label_ids)
    predicted = logits.argmax(axis=-1) if logits.ndim > labels.ndim else logits
    return {"accuracy": float((predicted == labels)[labels != _IGNORED].mean())}
