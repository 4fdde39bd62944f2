"""Supervised tuning of a language model on worked solutions, with TRL's `SFTTrainer`. Only solutions carry loss."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from prmtrain.config.recipe import SFTDataSection, SFTRecipe
from prmtrain.config.section import flatten
from prmtrain.data.holdout import hold_out, overlap, problems_of, text_key
from prmtrain.data.ledger import Ledger, describe_counts
from prmtrain.data.sources import TRAINING_SPLITS, VALIDATION_SPLITS, list_source
from prmtrain.encoding.pieces import PieceTokenizer
from prmtrain.encoding.templates import chat_text
from prmtrain.errors import InputError, counted
from prmtrain.model.architecture import is_language_model
from prmtrain.runtime import ranks
from prmtrain.runtime.digests import digest_of_bytes
from prmtrain.runtime.hardware import explaining_memory
from prmtrain.training import checkpoints, distributed, run_folder
from prmtrain.training.arguments import RunArguments, training_arguments, warn_of_idle_devices
from prmtrain.training.checkpoints import Fingerprint
from prmtrain.training.defaults import max_length, model_source
from prmtrain.training.process import process_restored
from prmtrain.training.resumable import ResumableTrainer
from prmtrain.training.run_folder import build, fit
from prmtrain.training.sft_data import read_solutions
from prmtrain.training.summaries import list_names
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

    def evaluate(self, *given: Any, **named: Any) -> dict[str, float]:
        metrics: dict[str, float] = super().evaluate(*given, **named)
        self.eval_metrics = {"eval_loss": metrics["eval_loss"]}
        return metrics

    def blame(self, items: list[int]) -> str:
        return f", for {list_names([self._examples[item].name for item in items])}. Lower train.learning_rate."

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Write no card. TRL would write one with every checkpoint."""


@explaining_memory("Lower train.rows_per_pass or data.max_length, or set train.activation_checkpointing=true.")
@process_restored()
def tune(recipe: SFTRecipe) -> dict[str, Any]:
    """Tune a language model and save it. Returns the content of `metrics.json`."""
    fixed = {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None, "prediction_loss_only": True}
    metrics = ["loss"] if recipe.data.evaluates else []
    arguments = training_arguments(recipe.train, _Arguments, metrics=metrics, schema=SFTRecipe, **fixed)
    if not recipe.data.train:
        raise InputError("data.train is required: a file, a glob, a Hub id or a list of them.")
    ranks.on_main(lambda: run_folder.check_free(Path(str(arguments.output_dir)), resume=recipe.train.resume))
    source = model_source(recipe.model)
    if source.spec is not None or not is_language_model(source.config):
        raise InputError(f"{source.name} is not a plain causal language model, which supervised tuning needs.")
    data = recipe.data.model_copy(update={"max_length": max_length(recipe.data.max_length, source)})
    recipe, tokenizer = recipe.model_copy(update={"data": data}), source.tokenizer
    ledger = Ledger(data.on_invalid)
    train, held_out, summary = ranks.on_main(lambda: _prepare(data, tokenizer, ledger))
    logger.info("Training data: %s (%s).", counted(len(train), "solution"), describe_counts(summary["counts"]))

    rows = source.config.get_text_config().vocab_size
    for example in (*train, *held_out):
        if (token := max(example.prompt + example.solution)) >= rows:
            word = tokenizer.convert_ids_to_tokens(token)
            raise InputError(f"{example.name}: {word!r} was added to {source.name}'s tokenizer but not to its model.")
    warn_of_idle_devices(arguments, recipe.train.BATCH_KEY)

    options = recipe.model.model_dump(include={"attn_implementation", "dropout"})
    options["device"] = None if distributed.shards_weights(arguments) else arguments.device
    model = source.model(
        None, dtype=distributed.weights_dtype(recipe.model, source, arguments), seed=arguments.seed, **options
    )
    if arguments.ddp_find_unused_parameters is None:
        arguments.ddp_find_unused_parameters = distributed.may_skip_weights(model.config)
    same = {
        checkpoints.ROWS: digest_of_bytes(repr((e.prompt, e.solution)).encode() for e in train),
        "train.rows_per_step": recipe.train.rows_per_step,
        "model.layers": recipe.model.layers,
    }
    causes = flatten(recipe.model_dump(include={"data": {"chat", "max_length", "eval_fraction", "seed"}}))
    run = Fingerprint.of(arguments, source, same, causes)
    trainer = build(lambda: _Trainer(train, held_out, model=model, args=arguments, processing_class=tokenizer))
    trainer.summary = summary
    return fit(trainer, recipe, run, ledger.rejects)


def _prepare(
    data: SFTDataSection, tokenizer: PreTrainedTokenizerBase, ledger: Ledger
) -> tuple[list[_Example], list[_Example], dict[str, Any]]:
    if tokenizer.eos_token is None:
        raise InputError("the tokenizer has no end-of-text token, so the model could not learn to stop.")
    if data.chat and not tokenizer.chat_template:
        raise InputError("data.chat is set, but the tokenizer has no chat template.")
    train, held = (
        [trace for source in sources for trace in read_solutions(list_source(source, splits), ledger)]
        for sources, splits in ((data.train, TRAINING_SPLITS), (data.eval, VALIDATION_SPLITS))
    )
    moved = hold_out(problems_of(train), data.eval_fraction, data.seed)
    held += [trace for trace in train if text_key(trace.problem) in moved]
    train = [trace for trace in train if text_key(trace.problem) not in moved]

    start = [] if data.chat else PieceTokenizer(tokenizer).bos_ids()

    def fitting(traces: list[Trace], name: str) -> list[_Example]:
        examples = [_example(trace, tokenizer, start, chat=data.chat) for trace in traces]
        # A solution that is cut would teach the model not to finish.
        kept = [e for e in examples if len(e.prompt) + len(e.solution) <= (data.max_length or 0)]
        ledger.drop(f"overlong_{name}_solutions_dropped", len(examples) - len(kept))
        if traces and not kept:
            raise InputError(f"every {name} solution is longer than data.max_length, {data.max_length} tokens.")
        return kept

    examples, held_examples = fitting(train, "training"), fitting(held, "evaluation")
    summary = {
        "problems": len(problems_of(train)),
        "solutions": len(examples),
        "supervised_tokens": sum(len(example.solution) for example in examples),
        "overlapping_problems": overlap(problems_of(train), problems_of(held), ledger),
        "counts": dict(+ledger.counts),
    }
    return examples, held_examples, summary


def _example(trace: Trace, tokenizer: PreTrainedTokenizerBase, start: list[int], *, chat: bool) -> _Example:
    """Tokenise a problem and its solution. The prompt is tokenised alone, as it is when the model generates."""
    solution = "\n\n".join(trace.steps)
    prompt, answer = f"{trace.problem}\n\n", f"{solution}{tokenizer.eos_token}"
    if chat:
        turns = [("user", trace.problem), ("assistant", solution)]
        prompt, whole = chat_text(tokenizer, turns[:1], prompt=True), chat_text(tokenizer, turns)
        answer = whole.removeprefix(prompt) if whole.startswith(prompt) else answer
    ids = tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
    return _Example(f"{trace.id} ({trace.origin})", start + ids[0], ids[1])
