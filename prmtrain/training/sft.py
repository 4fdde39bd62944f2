"""Supervised tuning of a language model on worked solutions, with TRL's `SFTTrainer`. Only solutions carry loss."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import nn
from transformers import PreTrainedTokenizerBase
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from prmtrain import ranks
from prmtrain.config.recipe import SFTDataSection, SFTRecipe
from prmtrain.config.section import flatten
from prmtrain.data.read import describe_counts
from prmtrain.data.solutions import read_solutions
from prmtrain.data.split import hold_out, problem_key, problems_of
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.encoding.templates import chat_text
from prmtrain.errors import InputError
from prmtrain.model.architecture import available_heads
from prmtrain.model.hardware import explaining_memory
from prmtrain.training import backend, fingerprint, run_folder
from prmtrain.training.arguments import RunArguments, training_arguments, warn_of_idle_devices
from prmtrain.training.corpus import list_sources, overlapping_problems
from prmtrain.training.fit import Hooks, build, fit
from prmtrain.training.report import list_names
from prmtrain.training.resolve import max_length, model_source
from prmtrain.training.resumable import ResumableTrainer
from prmtrain.types import Trace

logger = logging.getLogger(__name__)

_NO_LOSS = -100


@dataclass(frozen=True)
class _Example:
    name: str
    prompt: list[int]
    solution: list[int]

    def row(self) -> dict[str, list[int]]:
        return {"input_ids": self.prompt + self.solution, "labels": [_NO_LOSS] * len(self.prompt) + self.solution}


@dataclass
class _Arguments(RunArguments, SFTConfig):
    pass


class _Trainer(ResumableTrainer, SFTTrainer):
    def __init__(self, train: list[_Example], held_out: list[_Example], **given: Any) -> None:
        sets = [Dataset.from_list([example.row() for example in part]) if part else None for part in (train, held_out)]
        sizes = [len(example.prompt) + len(example.solution) for example in train]
        super().__init__(sizes=sizes, train_dataset=sets[0], eval_dataset=sets[1], **given)
        self._examples = train

    def collate(self, items: list[int]) -> dict[str, Any]:
        filler = _Example("", self._examples[0].prompt[:1] * 2, [])
        inputs: dict[str, Any] = self.data_collator([e.row() for e in [self._examples[at] for at in items] or [filler]])
        return inputs

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *given: Any, **named: Any) -> Any:
        own = inputs.pop("pass", None)
        loss = SFTTrainer.compute_loss(self, model, inputs, *given, **named)
        if own is not None:
            self.watch(loss, own)
        return loss

    def evaluate(self, *given: Any, **named: Any) -> dict[str, float]:
        metrics: dict[str, float] = super().evaluate(*given, **named)
        self.eval_metrics = {"eval_loss": metrics["eval_loss"]}
        return metrics

    def blame(self, items: list[int]) -> str:
        return f", for {list_names([self._examples[item].name for item in items])}. Lower train.learning_rate."

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write one with every checkpoint."""


@explaining_memory("Lower train.rows_per_pass or data.max_length, or set train.activation_checkpointing=true.")
def tune(recipe: SFTRecipe) -> dict[str, Any] | None:
    """Tune and save. Only the main process of a run that finishes gets the metrics."""
    fixed = {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None, "prediction_loss_only": True}
    metrics = ["loss"] if recipe.data.evaluates else []
    arguments = training_arguments(recipe.train, _Arguments, metrics=metrics, schema=SFTRecipe, **fixed)
    if not recipe.data.train:
        raise InputError("data.train is required: a file, a glob, a Hub id or a list of them.")
    ranks.on_main(lambda: run_folder.check_free(Path(str(arguments.output_dir)), resume=recipe.train.resume))
    source = model_source(recipe.model)
    if source.spec is not None or "label_token" not in available_heads(source.config):
        raise InputError(f"{source.name} is not a plain causal language model, which supervised tuning needs.")
    data = recipe.data.model_copy(update={"max_length": max_length(recipe.data.max_length, source)})
    recipe, tokenizer = recipe.model_copy(update={"data": data}), source.tokenizer
    train, held_out, summary = ranks.on_main(lambda: _prepare(data, tokenizer))
    logger.info("Training data: %d solutions (%s).", len(train), describe_counts(summary["counts"]))

    rows = source.config.get_text_config().vocab_size
    for example in (*train, *held_out):
        if (token := max(example.prompt + example.solution)) >= rows:
            word = tokenizer.convert_ids_to_tokens(token)
            raise InputError(f"{example.name}: {word!r} was added to {source.name}'s tokenizer but not to its model.")
    warn_of_idle_devices(arguments, recipe.train.BATCH_KEY)

    options = recipe.model.model_dump(include={"attn_implementation", "dropout"})
    options["device"] = None if backend.shards_weights(arguments) else arguments.device
    model = source.model(None, dtype=backend.weights_dtype(recipe.model, arguments), seed=arguments.seed, **options)
    if arguments.ddp_find_unused_parameters is None:
        arguments.ddp_find_unused_parameters = backend.may_skip_weights(model.config)
    same = {
        fingerprint.ROWS: fingerprint.digest(repr((e.prompt, e.solution)).encode() for e in train),
        "train.rows_per_step": recipe.train.rows_per_step,
        "model.layers": recipe.model.layers,
    }
    causes = flatten(recipe.model_dump(include={"data": {"chat", "max_length", "eval_fraction", "seed"}}))
    run = fingerprint.of_run(arguments, source, same, causes)
    trainer = build(lambda: _Trainer(train, held_out, model=model, args=arguments, processing_class=tokenizer))
    result = fit(trainer, recipe, run, summary, Hooks())
    return result if ranks.index() == 0 else None


def _prepare(
    data: SFTDataSection, tokenizer: PreTrainedTokenizerBase
) -> tuple[list[_Example], list[_Example], dict[str, Any]]:
    if tokenizer.eos_token is None:
        raise InputError("the tokenizer has no end-of-text token, so the model could not learn to stop.")
    if data.chat and not tokenizer.chat_template:
        raise InputError("data.chat is set, but the tokenizer has no chat template.")
    counts: Counter[str] = Counter()
    train, held = (
        [trace for listing in listings for trace in read_solutions(listing, counts, data.on_invalid)]
        for listings in list_sources(data.train, data.eval)
    )
    moved = hold_out(problems_of(train), data.eval_fraction, data.seed)
    held += [trace for trace in train if problem_key(trace) in moved]
    train = [trace for trace in train if problem_key(trace) not in moved]

    start = [] if data.chat else PieceTokenizer(tokenizer).bos_ids()

    def fitting(traces: list[Trace], name: str) -> list[_Example]:
        examples = [_example(trace, tokenizer, start, chat=data.chat) for trace in traces]
        # A solution that is cut would teach the model not to finish.
        kept = [e for e in examples if len(e.prompt) + len(e.solution) <= (data.max_length or 0)]
        counts[f"overlong_{name}_solutions_dropped"] += len(examples) - len(kept)
        if traces and not kept:
            raise InputError(f"every {name} solution is longer than data.max_length, {data.max_length} tokens.")
        return kept

    examples, held_examples = fitting(train, "training"), fitting(held, "evaluation")
    summary = {
        "problems": len(problems_of(train)),
        "solutions": len(examples),
        "supervised_tokens": sum(len(example.solution) for example in examples),
        "overlapping_problems": overlapping_problems(problems_of(train), problems_of(held)),
        "counts": dict(+counts),
    }
    return examples, held_examples, summary


def _example(trace: Trace, tokenizer: PreTrainedTokenizerBase, start: list[int], *, chat: bool) -> _Example:
    """The prompt is tokenised alone, as it is when the model generates."""
    solution = "\n\n".join(trace.steps)
    prompt, answer = f"{trace.problem}\n\n", f"{solution}{tokenizer.eos_token}"
    if chat:
        turns = [("user", trace.problem), ("assistant", solution)]
        prompt, whole = chat_text(tokenizer, turns[:1], prompt=True), chat_text(tokenizer, turns)
        answer = whole.removeprefix(prompt) if whole.startswith(prompt) else answer
    ids = tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
    return _Example(f"{trace.id} ({trace.origin})", start + ids[0], ids[1])
