"""One training run, from a recipe to a saved PRM and its metrics."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from prmtrain import ranks
from prmtrain.config.recipe import Recipe, TrainSection
from prmtrain.config.section import flatten
from prmtrain.config.spec import PRMSpec
from prmtrain.errors import InputError
from prmtrain.model import cpu_linear, demo, lora
from prmtrain.model.architecture import choose_layout
from prmtrain.model.check import Probe, checked_forward, checked_sharded
from prmtrain.model.forward import MarkerForward, compile_layers
from prmtrain.model.hardware import explaining_memory, reuse_freed_memory
from prmtrain.model.load import ModelSource
from prmtrain.model.saving import make_saveable
from prmtrain.training import advice, backend, checkpoints, defaults, fingerprint, memory, run_folder, tracking
from prmtrain.training.arguments import RunArguments, training_arguments, warn_of_idle_devices
from prmtrain.training.dataset import prepare_data
from prmtrain.training.fit import Hooks, build, fit
from prmtrain.training.prepare import Prepared
from prmtrain.training.report import describe_data, describe_example, example_table
from prmtrain.training.resolve import model_source, resolve
from prmtrain.training.trainer import PRMTrainer
from prmtrain.types import EVAL_METRICS, Layout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]
    example: str | None = None  # a held-out solution with its scores


@dataclass(frozen=True)
class Plan:
    """All that is settled before the weights are loaded."""

    recipe: Recipe  # with no key left open but `train.packs_per_pass`, which depends on the machine
    data: Prepared
    arguments: RunArguments
    memory: dict[str, Any]
    fill: bool  # whether the packs were filled evenly


def train(recipe: Recipe) -> Result | None:
    """Train and save. Only the main process of a run that finishes gets the result."""
    launch = _arguments(recipe.train, recipe)  # which joins the ranks, and finds any fault in the `train` section
    if not recipe.data.train:
        raise InputError("data.train is required: a file, a glob, a Hub id or a list of them.")
    folder = Path(str(launch.output_dir))
    ranks.on_main(lambda: run_folder.check_free(folder, resume=recipe.train.resume))
    if recipe.train.resume and (stored := ranks.on_main(lambda: run_folder.begun_recipe(folder, Recipe))):
        recipe = defaults.as_begun(recipe, stored)
    source = model_source(recipe.model)
    recipe, spec = resolve(recipe, source)
    if backend.shards_weights(launch) and spec.base_in_4bit:
        raise InputError("4-bit weights cannot be sharded. Use one device, DDP, ZeRO-1 or ZeRO-2.")
    if backend.shards_weights(launch) and source.is_cut and recipe.lora.r is not None:
        raise InputError("model.layers with lora.r cannot be sharded. Use one device, DDP, ZeRO-1 or ZeRO-2.")

    # Faults in the data show before the weights are loaded, which can take minutes.
    layout = choose_layout(source.config, recipe.packing.layout, recipe.model.attn_implementation)
    dense = recipe.packing.kernel == "dense" or recipe.model.attn_implementation == "eager"
    plan = _plan(recipe, spec, source, launch, layout, joins=not dense)
    memory.check_fit(plan.memory, plan.arguments, quantised=bool(getattr(source.config, "quantization_config", None)))
    with explaining_memory(_memory_advice(plan)):
        return _run(recipe, spec, source, plan, layout)


def _run(given: Recipe, spec: PRMSpec, source: ModelSource, plan: Plan, layout: Layout) -> Result | None:
    model, save_base = _load(source, spec, plan)
    reuse_freed_memory(plan.arguments.device)
    sharded, kernel = backend.shards_weights(plan.arguments), given.packing.kernel
    probe = Probe(source.tokenizer, backend.half_precision(plan.arguments), ranks.first_fault)
    forward = MarkerForward(model, layout)
    if not sharded:
        forward = checked_forward(model, given.packing.layout, layout, kernel, probe)
        if forward.layout != layout or (forward.kernel == "dense" and plan.arguments.items_per_pass > 1):
            plan = _plan(given, spec, source, plan.arguments, forward.layout, joins=False)
    recipe, data, arguments = plan.recipe, plan.data, plan.arguments
    summary = _report_data(data, spec, arguments)
    if arguments.ddp_find_unused_parameters is None:
        arguments.ddp_find_unused_parameters = forward.layout != "tree" or backend.may_skip_weights(model.config)

    if arguments.torch_compile and forward.kernel != "dense" and backend.is_plain(arguments):
        compile_layers(model, arguments.torch_compile_backend, arguments.torch_compile_mode)
        arguments.torch_compile, arguments.torch_compile_backend = False, None  # Trainer would compile it whole

    parts: dict[str, Any] = {"spec": spec, "forward": forward, "train": data.train, "held_out": data.held_out}
    parts |= {"tokenizer": source.tokenizer, "head_warmup_steps": recipe.train.head_warmup_steps}
    trainer = build(lambda: PRMTrainer(model, arguments, **parts))
    trainer.seal[checkpoints.FILLED] = plan.fill
    advice.announce(given, recipe, data.train, trainer.planned_steps)
    warn_of_idle_devices(arguments, recipe.train.BATCH_KEY if given.train.packs_per_step else "train.labels_per_step")

    def on_begin() -> None:
        ranks.on_main(save_base)
        if sharded:
            trainer.forward = checked_sharded(model, trainer.model_wrapped, layout, kernel, arguments.device, probe)
            if trainer.forward.kernel == "dense" and arguments.items_per_pass > (given.train.packs_per_pass or 1):
                logger.warning("Joined packs are costly under the dense mask. Set train.packs_per_pass=1.")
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
    advice.judge(metrics, trainer.state.log_history, advice.prior_loss(data.train.prior, data.train, spec), recipe)
    if data.held_out is None or not trainer.eval_metrics:
        return Result(metrics)
    return Result(metrics, describe_example(data.held_out.traces, trainer.scored_examples()[1]))


def _arguments(section: TrainSection, recipe: Recipe) -> RunArguments:
    return training_arguments(section, RunArguments, metrics=EVAL_METRICS if recipe.data.evaluates else ())


def _plan(
    recipe: Recipe, spec: PRMSpec, source: ModelSource, launch: RunArguments, layout: Layout, *, joins: bool
) -> Plan:
    """`joins` is false for the dense mask, whose cost grows with the square of a pass."""
    fill = ranks.on_main(lambda: checkpoints.fills_packs(Path(str(launch.output_dir))))
    data = prepare_data(recipe, spec, source.tokenizer, layout, fill=fill)
    recipe, sizes = defaults.complete(recipe, data.train, source), data.train.sizes
    estimate = memory.estimate_memory(recipe, spec, source, [data.train.packs[sizes.index(max(sizes))]], layout)
    fitting = memory.packs_per_pass(estimate, recipe.train.batch()[0], launch) if joins and layout == "tree" else 1
    section = recipe.train.model_copy(update={"packs_per_pass": recipe.train.packs_per_pass or fitting})
    return Plan(recipe, data, _arguments(section, recipe), estimate, fill)


def _memory_advice(plan: Plan) -> str:
    per_pass, longest = plan.arguments.items_per_pass, max(plan.data.train.sizes)
    size = "data.max_length" if longest > (plan.recipe.packing.max_tokens or longest) else "packing.max_tokens"
    lower = f"train.packs_per_pass from {per_pass}, which changes no gradient" if per_pass > 1 else size
    recompute = "" if plan.memory["activation_checkpointing"] else ", or set train.activation_checkpointing=true"
    return (
        f"Lower {lower}{recompute}; a pack has up to {longest:,} tokens. If that is not enough: {memory.SMALLER_MODEL}"
    )


def _load(source: ModelSource, spec: PRMSpec, plan: Plan) -> tuple[PreTrainedModel, Callable[[], None]]:
    """The model, and a function that saves its base model in the run's folder if that is stored nowhere else."""
    recipe, arguments = plan.recipe, plan.arguments
    device = None if backend.shards_weights(arguments) else arguments.device
    options: dict[str, Any] = {
        "dtype": backend.weights_dtype(recipe.model, arguments),
        "attn_implementation": recipe.model.attn_implementation,
        "dropout": recipe.model.dropout,
        "seed": arguments.seed,
        "prior": plan.data.train.prior,
    }
    model = source.model(spec, **options, device=device, trainable=True)
    own_base = recipe.lora.r is not None and (source.name == demo.NAME or source.is_cut)
    base, revision = source.address
    if own_base:
        base, revision = str(Path(str(arguments.output_dir), lora.BASE_FOLDER).resolve()), None
    if recipe.lora.r is not None:
        model = lora.add_adapter(model, spec, recipe.lora, base=base, revision=revision, seed=arguments.seed)
    if device is not None:
        model.to(device)
    if backend.is_plain(arguments):
        cpu_linear.speed_up(model)

    def save_base() -> None:
        if own_base:
            with torch.random.fork_rng(devices=[]):
                whole = source.model(spec.model_copy(update={"base_in_4bit": False}), **options)
            make_saveable(whole)
            whole.save_pretrained(base)

    return model, save_base


def _report_data(data: Prepared, spec: PRMSpec, arguments: RunArguments) -> dict[str, Any]:
    summary = {
        **data.train.summary,
        "packs_per_pass": arguments.items_per_pass,
        "prior_loss": advice.prior_loss(data.train.prior, data.held_out or data.train, spec),
    }
    steps = -(-summary["packs"] // arguments.items_per_step)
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
        "model.layers": recipe.model.layers,
        "train.head_warmup_steps": recipe.train.head_warmup_steps > 0,  # it divides the optimiser's state
        "the adapter": [recipe.lora.model_dump(), source.address[1], spec.base_in_4bit] if adapts else None,
    }
    if data.held_out is not None and arguments.metric_for_best_model is not None:
        fixed["the evaluation data, which chooses the best model,"] = data.held_out.digest
    keys = flatten(recipe.model_dump(mode="json", include={"data": True, "packing": True, "prm": {"class_weights"}}))
    causes = {key: value for key, value in keys.items() if key not in ("data.train", "data.eval", "data.cache")}
    causes |= {"the training data": data.train.digest, "the template": spec.template.model_dump()}
    return fingerprint.of_run(arguments, source, fixed, causes)
