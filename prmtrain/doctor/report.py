"""Running the doctor's checks in order, and showing their results as text."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from prmtrain.config.recipe import Recipe
from prmtrain.doctor import machine, model
from prmtrain.errors import InputError, first_line
from prmtrain.model import demo
from prmtrain.runtime import launch, ranks
from prmtrain.runtime.files import user_path
from prmtrain.training.arguments import RunArguments, checked_extras, mixed_precision, training_arguments

_MEASURED = ("device", "kernel", "gradient_error", "tokens_per_second")  # None until their check has run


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
        return machine.collectives(device())

    passes("software", machine.software)
    if passes("device", lambda: machine.hardware(device())):
        # This comes before the ranks join, after which ZeRO-3 and FSDP would shard the model as it loads.
        passes("gradient", lambda: model.gradient(recipe, device(), mixed_precision(given, device())))
        gc.collect()
        torch.cuda.empty_cache()
        if "gradient" not in faults and not report["gradient_error"] <= report["allowed_gradient_error"]:
            faults["gradient"] = "a tree's gradient differs from its rows'. Set packing.layout=rows, and report this."
        if passes("collectives", join):
            _merge_ranks(report, faults)
            passes("training", lambda: model.trial(recipe, device()))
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
