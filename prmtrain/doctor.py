"""`prmtrain doctor`: what a long run depends on, tried in about a minute.

It checks the software, the device and the links between processes, and then the recipe's model: the gradient of a tree,
and a few steps of real training. Both use generated trees, since preparing a recipe's own data can take minutes.
"""

import gc
import json
import logging
import os
import platform
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from importlib.metadata import distributions
from statistics import median
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

import prmtrain
from prmtrain.config.load import LOG_FILE
from prmtrain.config.recipe import DEFAULT_MAX_TOKENS, DataSection, Recipe, TrainSection
from prmtrain.encoding.encoder import Encoder
from prmtrain.errors import InputError, first_line
from prmtrain.model import demo
from prmtrain.model.batch import make_batch
from prmtrain.model.check import Probe, checked_forward
from prmtrain.model.forward import MarkerForward
from prmtrain.model.heads.base import head_of
from prmtrain.model.load import open_model
from prmtrain.model.source import ModelSource
from prmtrain.objectives.base import Markers, as_objective
from prmtrain.packing.plan import make_packs
from prmtrain.runtime import launch, ranks
from prmtrain.runtime.files import user_path
from prmtrain.runtime.hardware import device_name
from prmtrain.runtime.temporary import temporary_path
from prmtrain.training.arguments import RunArguments, checked_extras, mixed_precision, training_arguments
from prmtrain.training.defaults import model_source, resolve
from prmtrain.training.train import train
from prmtrain.types import Pack, Trace

_MEASURED = ("device", "kernel", "gradient_error", "tokens_per_second")  # None until their check has run
_LIBRARIES = ("transformers", "accelerate", "tokenizers", "numpy", "peft", "trl", "deepspeed", "bitsandbytes", "vllm")
_REDUCED = 2**24  # fp32 numbers: 64 MiB, a large bucket of gradients
_REPEATS = 3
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


def examine(recipe: Recipe) -> dict[str, Any]:
    """Run the checks and return the report that `doctor --json` prints.

    Its `faults` has the cause of each check that failed. The others still run, unless they depend on that one.
    """
    name = recipe.model.name_or_path or demo.NAME
    recipe = recipe.with_keys("model", name_or_path=name)
    given = checked_extras(recipe.train.model_extra or {})
    faults: dict[str, str] = {}
    report: dict[str, Any] = dict.fromkeys(_MEASURED) | {"processes": launch.size()}
    report["model"] = "a local folder" if user_path(name).is_dir() else name

    def passes(check: str, job: Callable[[], dict[str, Any]]) -> bool:
        try:
            report.update(job())
        except Exception as error:  # whatever a driver or a library raises is what the user came to see
            ours = isinstance(error, InputError)
            faults[check] = str(error) if ours else f"{type(error).__name__}: {first_line(error)}"
        return check not in faults

    def device() -> torch.device:
        return ranks.own_device(use_cpu=given.get("use_cpu", False))

    def join() -> dict[str, Any]:
        """Join the ranks as training does, by building its arguments, and check the links between them."""
        joining = {key: value for key, value in given.items() if key.startswith(("use_cpu", "ddp_", "deepspeed"))}
        training_arguments(type(recipe.train)(**joining), RunArguments, metrics=())
        return collectives(device())

    passes("software", software)
    if passes("device", lambda: hardware(device())):
        # This comes before the ranks join, after which ZeRO-3 and FSDP would shard the model as it loads.
        passes("gradient", lambda: gradient(recipe, device(), mixed_precision(given, device())))
        gc.collect()
        torch.cuda.empty_cache()
        if "gradient" not in faults and not report["gradient_error"] <= report["allowed_gradient_error"]:
            faults["gradient"] = "a tree's gradient differs from its rows'. Set packing.layout=rows, and report this."
        if passes("collectives", join):
            _merge_ranks(report, faults)
            passes("training", lambda: trial(recipe, device()))
    return report | {"faults": faults}


def _merge_ranks(report: dict[str, Any], faults: dict[str, str]) -> None:
    """Put the worst result of any rank into every rank's report, so that one bad device or odd node shows."""
    everyone = ranks.gather((dict(report), dict(faults)))
    for rank, (theirs, their_faults) in enumerate(everyone):
        for check, fault in their_faults.items():
            faults.setdefault(check, f"in process {rank}: {fault}")
        if theirs.get("versions") != everyone[0][0].get("versions"):
            faults.setdefault("software", f"process {rank} has other versions than process 0: {theirs.get('versions')}")
    report["device_name"] = ", ".join(sorted({theirs["device_name"] for theirs, _ in everyone}))
    report["free_memory_bytes"] = min(theirs["free_memory_bytes"] for theirs, _ in everyone)
    if "gradient" not in faults:
        report["gradient_error"] = max(theirs["gradient_error"] for theirs, _ in everyone)


def describe(report: dict[str, Any]) -> str:
    """Return the report of `examine` as text, leaving out what was not measured."""
    lines = {"model": report["model"]}
    if "versions" in report:
        lines["system"] = report["system"]
        lines["versions"] = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
        lines["driver"] = f"{report['driver'] or 'no NVIDIA driver'}; torch is for CUDA {report['cuda'] or 'none'}"
    if report["device"] is not None:
        lines["device"] = "{device_name}; visible GPUs: {visible_gpus}, threads: {threads}".format(**report)
        lines["device"] += f", cores: {report['cores']}"
        lines["memory"] = f"{report['free_memory_bytes'] / 1e9:,.1f} GB free of {report['memory_bytes'] / 1e9:,.1f}"
    lines["processes"] = str(report["processes"])
    if links := report.get("collectives"):
        lines["collectives"] = f"{links['backend']} sums {links['bytes_per_second'] / 1e9:,.2f} GB a second"
    if report["gradient_error"] is not None:
        lines["gradient error"] = "{gradient_error:.1e}, of {allowed_gradient_error:.1e} allowed".format(**report)
    if report["tokens_per_second"] is not None:
        lines["training"] = "{strategy}, {precision}; tokens in a pack: {max_tokens:,}".format(**report)
        lines["training"] += f", packs in a pass: {report['packs_per_pass']}"
        lines["kernel"] = report["kernel"] or "none, since the layout is rows"
        lines["speed"] = f"{report['tokens_per_second']:,.0f} tokens a second, over all processes"
        if report["peak_memory_bytes"] is not None:
            lines["memory"] += f"; training took {report['peak_memory_bytes'] / 1e9:,.1f} GB"
    verdicts = [f"FAILED, {check}: {fault}" for check, fault in report["faults"].items()] or ["All checks passed."]
    return "\n".join([*(f"{name:<16}{text}" for name, text in lines.items()), "", *verdicts])


def software() -> dict[str, Any]:
    """Return the versions of the system and the libraries. No user, host or path is named, so they can be shared."""
    installed = {name: each.version for name in _LIBRARIES for each in distributions(name=name)}
    own = {"prmtrain": prmtrain.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return {"system": platform.platform(), "versions": own | installed, "cuda": torch.version.cuda, "driver": _driver()}


def _driver() -> str | None:
    """Return the NVIDIA driver's version. It comes from nvidia-smi, which answers even when torch cannot use it."""
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip().partition("\n")[0] or None


def hardware(device: torch.device) -> dict[str, Any]:
    """Return the device's name and memory, and the numbers of GPUs, cores and threads."""
    total, free = psutil.virtual_memory()[:2]
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
    return {
        "device": device.type,
        "device_name": device_name(device),
        "visible_gpus": torch.cuda.device_count(),
        "memory_bytes": total,
        "free_memory_bytes": free,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }


def collectives(device: torch.device) -> dict[str, Any]:
    """Check and time a sum over the ranks, like that of a step's gradients. Every rank must call this."""
    if (count := ranks.count()) == 1:
        return {"collectives": None}
    seconds, right = [], True
    for _ in range(1 + _REPEATS):  # the first opens the connections
        numbers = torch.full((_REDUCED,), ranks.index() + 1.0, device=device)
        ranks.wait()
        start = time.perf_counter()
        dist.all_reduce(numbers)
        right &= bool((numbers == count * (count + 1) / 2).all())
        seconds.append(time.perf_counter() - start)
    if not all(ranks.gather(right)):
        raise InputError("a sum over the processes came out wrong, so gradients would too.")
    return {"collectives": {"backend": str(dist.get_backend()), "bytes_per_second": 4 * _REDUCED / min(seconds[1:])}}


def gradient(recipe: Recipe, device: torch.device, half: torch.dtype | None) -> dict[str, Any]:
    """Compare the gradient of one packed tree, in the run's kernel and precision, with its single rows' in fp32.

    In half precision it may be off by three times as much as those same rows are in half precision.
    """
    source = model_source(recipe.model)
    head = head_of(resolve(recipe, source)[1].spec.model_copy(update={"base_in_4bit": False}))
    objective = as_objective(head.spec.loss, head.name, recipe.prm.loss_options)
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
        folder = ranks.on_main(lambda: stack.enter_context(temporary_path(disk)))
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
