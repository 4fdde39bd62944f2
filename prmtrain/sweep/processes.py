"""Starting a trial's process, and reading its logs."""

import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from prmtrain.config.load import LOG_FILE, as_overrides, bundled_folder, read_yaml
from prmtrain.errors import InputError
from prmtrain.runtime.files import user_path
from prmtrain.runtime.locks import try_lock
from prmtrain.sweep.study import Trial

logger = logging.getLogger(__name__)

BASE_FILE = "base.yaml"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Launcher:
    """How trials are started: under which configuration of accelerate, if any, and on which GPUs."""

    config: Path | None
    slots: list[str | None]  # the GPUs of each trial that can run at a time

    @classmethod
    def from_options(cls, config: str | None, gpus: str | None, per_trial: int) -> Self:
        """Check the values of --launch, --gpus and --gpus-per-trial, and return their launcher."""
        bundled = {path.stem: path for path in sorted(bundled_folder("configs").glob("*.yaml"))}
        path = None if config is None else user_path(config) if user_path(config).is_file() else bundled.get(config)
        if config is not None and path is None:
            raise InputError(f"--launch {config} is neither a file nor one of {', '.join(bundled)}.")
        if per_trial > 1 and (config is None or gpus is None):
            raise InputError("--gpus-per-trial needs --gpus and --launch.")
        if gpus is None:
            return cls(path, [None])
        names = [name.strip() for name in gpus.split(",")]
        if not all(names) or len(set(names)) < len(names) or len(names) % per_trial:
            raise InputError(f"--gpus {gpus} must list different GPUs, in a multiple of --gpus-per-trial.")
        return cls(path, [",".join(names[at : at + per_trial]) for at in range(0, len(names), per_trial)])

    def start(self, folder: Path, trial: Trial, slot: str | None) -> subprocess.Popen[bytes]:
        """Start `prmtrain train` for a trial, which resumes from its checkpoint if it has one."""
        command, environment = [sys.executable, "-m"], dict(os.environ)
        environment.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # seconds to save after SIGTERM
        if self.config is not None and not self._is_one_plain_process(slot):
            command += ["accelerate.commands.launch", "--config_file", str(self.config), "--main_process_port", "0"]
            command += ["--quiet", *(["--num_processes", str(slot.count(",") + 1)] if slot else []), "-m"]
        if slot is not None:
            environment["CUDA_VISIBLE_DEVICES"] = slot
        own = {"train.output_dir": str(folder / trial.name), "train.resume": True, "train.push_to_hub": False}
        overrides = as_overrides(trial.parameters | own)
        with log_of(folder, trial).open("ab") as log:
            # The trial inherits this lock, so we wait here for any process of it that outlived a killed sweep.
            if not try_lock(log.fileno()):
                logger.info("Waiting for the earlier process of %s to end.", trial.name)
                try_lock(log.fileno(), wait=True)
            return subprocess.Popen(
                [*command, "prmtrain", "train", str(folder / BASE_FILE), *overrides],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_stop_with_parent if sys.platform == "linux" else None,
            )

    def _is_one_plain_process(self, slot: str | None) -> bool:
        """Return whether the trial is one process, and so is better started without accelerate.

        accelerate would refuse DDP on one GPU, and gives a lone process only 5 seconds to save.
        """
        assert self.config is not None
        kind = read_yaml(self.config).get("distributed_type")
        return kind == "NO" or (kind == "MULTI_GPU" and slot is not None and "," not in slot)


def was_killed(folder: Path, trial: Trial, code: int) -> bool:
    """Return whether the trial's process, or one of its ranks, was ended by a signal from outside."""
    return code < 0 or "Signal 9 (SIGKILL)" in log_of(folder, trial).read_text(errors="replace")[-4000:]


def log_of(folder: Path, trial: Trial) -> Path:
    return folder / f"{trial.name}.log"


def history(folder: Path, trial: Trial, metric: str) -> list[float]:
    """Return the metric at each step at which the trial has logged it so far."""
    name, path = {"train_loss": "loss"}.get(metric, metric), folder / trial.name / LOG_FILE
    by_step: dict[int, float] = {}
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():  # the last may be half written
        if (entry := json.loads(line)).get(name) is not None:
            by_step.setdefault(entry["step"], entry[name])
    return list(by_step.values())


def last_error(folder: Path, trial: Trial, code: int) -> str:
    """Return the line of a failed trial's log that best says why it failed."""
    if code < 0:
        return f"killed by {signal.Signals(-code).name}"
    lines = log_of(folder, trial).read_text(errors="replace").strip().splitlines()
    ours = [line.partition("prmtrain: error: ")[2] for line in lines if "prmtrain: error: " in line]
    others = [line for line in lines if "Error: " in line]
    return (ours or others or lines or [f"exit status {code}"])[-1].removeprefix(f"{folder / BASE_FILE}: ")


def _stop_with_parent() -> None:
    """Have Linux send this process SIGTERM when the sweep dies, so that the trial saves and frees its GPUs."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
