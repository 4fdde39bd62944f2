"""Runs many commands in one launch, since starting ranks takes longer than training a tiny model.

Usage: rank_worker.py JOBS. Beside JOBS, each rank writes what it saw of each job.
"""

import contextlib
import gc
import io
import json
import os
import sys
from pathlib import Path

import torch

from prmtrain.cli import main
from prmtrain.runtime import ranks
from prmtrain.training import cache, resumable
from tests.support import from_python, runs


def held(tensors):
    return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).numel() for tensor in tensors)


def observe(trainer):
    """Asked of the engines themselves, not of prmtrain."""
    model, wrapped = trainer.model, trainer.model_wrapped
    states = [state["exp_avg"] for state in trainer.optimizer.state.values() if "exp_avg" in state]
    return {
        "world_size": torch.distributed.get_world_size(),
        "wrapper": type(wrapped).__name__,
        "stage": int(wrapped.zero_optimization_stage()) if trainer.is_deepspeed_enabled else None,
        "offloads": trainer.is_deepspeed_enabled and bool(wrapped.zero_cpu_offload()),
        "weights": sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters()),
        "held_weights": held(getattr(weight, "ds_tensor", weight) for weight in model.parameters()),
        "held_moments": held(states),
        "dtype": str(model.dtype),
        "sums_in": str(wrapped.get_data_types()[1]) if trainer.is_deepspeed_enabled else None,
        "released": not all(getattr(weight, "ds_persist", True) for weight in model.parameters()),
    }


def spy(owner, name, note):
    real = getattr(owner, name)

    def call(*given, **named):
        note(*given)
        return real(*given, **named)

    setattr(owner, name, call)


jobs, results, seen = Path(sys.argv[1]), {}, {}
spy(resumable.ResumableTrainer, "count_step", lambda trainer: seen.update(observe(trainer)))
spy(resumable.ResumableTrainer, "training_step", lambda _, __, inputs, *___: seen["items"].extend(inputs["pass"].items))
spy(cache, "_cached_files", lambda *_: seen.update(prepared=True))
for name, job in json.loads(jobs.read_text()).items():
    if "cut" in job:
        ranks.on_main(lambda job=job: runs.as_if_killed(*job["cut"]) and None)
    gc.freeze()  # as in conftest.py
    seen = {"items": [], "prepared": False}
    with contextlib.redirect_stderr(io.StringIO()) as err:
        code = main(job["arguments"]) if "arguments" in job else getattr(from_python, name)(*job["call"]) or 0
    ranks.wait()
    results[name] = seen | {"code": code, "err": err.getvalue()}
jobs.with_name(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
