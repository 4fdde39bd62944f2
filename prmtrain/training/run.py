"""One training run, from a recipe to a saved PRM and its metrics."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from prmtrain import ranks
from prmtrain.config.recipe import Recipe
from prmtrain.config.section import flatten
from prmtrain.config.spec import PRMSpec
from prmtrain.errors import InputError
from prmtrain.model import demo, lora
from prmtrain.model.architecture import choose_layout
from prmtrain.model.check import checked_forward, checked_sharded
from prmtrain.model.forward import MarkerForward, compile_layers
from prmtrain.model.hardware import reuse_freed_memory
from prmtrain.model.load import ModelSource
from prmtrain.training import backend, checkpoints, fingerprint, run_folder, tracking
from prmtrain.training.arguments import RunArguments, training_arguments
from prmtrain.training.dataset import prepare_data
from prmtrain.training.fit import Hooks, build, fit
from prmtrain.training.prepare import Prepared
from prmtrain.training.report import describe_data, describe_example, example_table
from prmtrain.training.resolve import model_source, resolve
from prmtrain.training.trainer import PRMTrainer
from prmtrain.types import EVAL_METRICS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]
    example: str | None = None  # a held-out solution with its scores


def train(recipe: Recipe) -> Result | None:
    """Train and save. Only the main process of a run that finishes gets the result."""
    arguments = training_arguments(recipe.train, RunArguments, metrics=EVAL_METRICS if recipe.data.evaluates else ())
    if not recipe.data.train:
        raise InputError("data.train is required: a file, a glob, a Hub id or a list of them.")
    folder = Path(str(arguments.output_dir))
    ranks.on_main(lambda: run_folder.check_free(folder, resume=recipe.train.resume))
    source = model_source(recipe.model)
    recipe, spec = resolve(recipe, source)
    sharded = backend.shards_weights(arguments)
    if sharded and spec.base_in_4bit:
        raise InputError("4-bit weights cannot be sharded. Use one device, DDP, ZeRO-1 or ZeRO-2.")

    # Faults in the data show before the weights are loaded, which can take minutes.
    layout = choose_layout(source.config, recipe.packing.layout, recipe.model.attn_implementation)
    fill = ranks.on_main(lambda: checkpoints.fills_packs(folder))
    data = prepare_data(recipe, spec, source.tokenizer, layout, fill=fill)
    model, save_base = _load(source, spec, recipe, arguments)
    reuse_freed_memory(arguments.device)
    kernel = recipe.packing.kernel
    forward = MarkerForward(model, layout) if sharded else checked_forward(model, recipe.packing.layout, layout, kernel)
    if len(set(ranks.gather(forward.layout))) > 1:
        raise InputError("the start-up check passed on some devices and failed on others. Set packing.layout=rows.")
    if forward.layout != layout:
        data = prepare_data(recipe, spec, source.tokenizer, forward.layout, fill=fill)
    summary = _report_data(data, recipe.train.packs_per_step)
    if arguments.ddp_find_unused_parameters is None:
        arguments.ddp_find_unused_parameters = forward.layout != "tree" or backend.may_skip_weights(model.config)

    if arguments.torch_compile and forward.kernel != "dense" and backend.is_plain(arguments):
        compile_layers(model, arguments.torch_compile_backend, arguments.torch_compile_mode)
        arguments.torch_compile, arguments.torch_compile_backend = False, None  # Trainer would compile it whole

    parts: dict[str, Any] = {"spec": spec, "forward": forward, "train": data.train, "held_out": data.held_out}
    trainer = build(lambda: PRMTrainer(model, arguments, tokenizer=source.tokenizer, **parts))

    trainer.seal[checkpoints.FILLED] = fill

    def on_begin() -> None:
        ranks.on_main(save_base)
        if sharded:
            half = arguments.mixed_precision != "no"
            trainer.forward = checked_sharded(model, trainer.model_wrapped, layout, kernel, arguments.device, half)
        summary["kernel"] = trainer.forward.kernel if forward.layout == "tree" else None

    def on_end() -> None:
        if arguments.report_to:
            corpus, scores = trainer.scored_examples()
            tracking.log_table(trainer, example_table(corpus.traces, scores))

    metrics = fit(
        trainer, recipe, _fingerprint(recipe, spec, data, source, arguments), summary, Hooks(on_begin, on_end)
    )
    if metrics is None or ranks.index() != 0:
        return None
    if data.held_out is None or not trainer.eval_metrics:
        return Result(metrics)
    return Result(metrics, describe_example(data.held_out.traces, trainer.scored_examples()[1]))


def _load(
    source: ModelSource, spec: PRMSpec, recipe: Recipe, arguments: RunArguments
) -> tuple[PreTrainedModel, Callable[[], None]]:
    """The model, and a function that saves its base model in the run's folder if that is stored nowhere else."""
    options: dict[str, Any] = {
        "dtype": backend.weights_dtype(recipe.model, arguments),
        "attn_implementation": recipe.model.attn_implementation,
        "dropout": recipe.model.dropout,
        "seed": arguments.seed,
    }
    model = source.model(spec, **options, device=arguments.device, trainable=True)
    drawn = None
    if recipe.lora.r is not None:
        base, revision = source.address
        if source.name == demo.NAME:
            drawn, base = (
                source.model(spec, **options),
                str(Path(str(arguments.output_dir), lora.BASE_FOLDER).resolve()),
            )
        model = lora.add_adapter(model, spec, recipe.lora, base=base, revision=revision, seed=arguments.seed)
    if not backend.shards_weights(arguments):
        model.to(arguments.device)
    return model, lambda: drawn.save_pretrained(base) if drawn else None


def _report_data(data: Prepared, packs_per_step: int) -> dict[str, Any]:
    summary = data.train.summary
    steps = -(-summary["packs"] // packs_per_step)
    per_step = f"{summary['traces'] / steps:,.0f} traces and {summary['labelled_steps'] / steps:,.0f} labels"
    logger.info("Training data:\n%s\n  %d steps in an epoch, each of about %s", describe_data(summary), steps, per_step)
    if not summary["labels"]["wrong"] or not summary["labels"]["correct"]:
        logger.warning("The training labels are all on one side, so the model cannot learn to tell steps apart.")
    if data.held_out is None:
        return summary
    logger.info("Evaluation data:\n%s", describe_data(data.held_out.summary))
    return {**summary, "eval_data": data.held_out.summary, "overlapping_problems": data.overlapping_problems}


def _fingerprint(
    recipe: Recipe, spec: PRMSpec, data: Prepared, source: ModelSource, arguments: RunArguments
) -> fingerprint.Fingerprint:
    adapts = recipe.lora.r is not None or source.adapter is not None
    fixed = {
        fingerprint.PACKS: data.train.packs_digest,
        "the head or its loss": [spec.head, spec.loss, *spec.label_token_ids],
        "train.packs_per_step": recipe.train.packs_per_step,
        "the adapter": [recipe.lora.model_dump(), source.address[1], spec.base_in_4bit] if adapts else None,
    }
    if data.held_out is not None and arguments.metric_for_best_model is not None:
        fixed["the evaluation data, which chooses the best model,"] = data.held_out.digest
    keys = flatten(recipe.model_dump(mode="json", include={"data": True, "packing": True, "prm": {"class_weights"}}))
    causes = {key: value for key, value in keys.items() if key not in ("data.train", "data.eval", "data.cache")}
    causes |= {"the training data": data.train.digest, "the template": spec.template.model_dump()}
    return fingerprint.of_run(arguments, source, fixed, causes)
