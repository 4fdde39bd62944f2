"""The loop of a sweep: keep every slot busy, record each trial as it ends, then report."""

import json
import logging
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prmtrain.config.load import METRICS_FILE, write_yaml
from prmtrain.errors import InputError
from prmtrain.runtime.locks import locked
from prmtrain.sweep import processes, search
from prmtrain.sweep.definition import Sweep
from prmtrain.sweep.processes import Launcher
from prmtrain.sweep.report import describe_parameters, write_report
from prmtrain.sweep.study import Study, Trial

logger = logging.getLogger(__name__)

_DEFAULT_COUNT = 20
_POLL_SECONDS = 0.2


def run_sweep(
    sweep: Sweep,
    recipe: dict[str, Any],
    folder: Path,
    launcher: Launcher,
    *,
    count: int | None,
    seed: int,
    retry_failed: bool,
) -> str | None:
    """Run or continue the sweep in `folder`. Return the ranked table, or None if SIGTERM stopped the sweep first."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output-dir.")
    count = count or sweep.run_cap
    if sweep.method == "grid":
        count = min(count or search.grid_size(sweep), search.grid_size(sweep))
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, f"another sweep is running in {folder}."), _sigterm() as stop:
        study = Study.open(folder, {"search": sweep.search_settings(), "recipe": recipe, "seed": seed})
        for trial in study.trials:
            if trial.state == "failed" and (retry_failed or trial.killed):
                trial.state, trial.error, trial.killed = "running", None, False
        study.save()
        write_yaml(folder / processes.BASE_FILE, recipe, "# What every trial of this sweep starts from.\n")
        _Scheduler(sweep, study, launcher, count or _DEFAULT_COUNT, seed).run(stop)
        if stop.is_set():
            logger.warning("Stopped. The same command continues the sweep.")
            return None
        return write_report(sweep, study)


class _Scheduler:
    """Starts a trial in each free slot and follows the running ones, until none is left."""

    def __init__(self, sweep: Sweep, study: Study, launcher: Launcher, count: int, seed: int) -> None:
        self._sweep, self._study, self._launcher = sweep, study, launcher
        self._count, self._seed = count, seed
        self._waiting = [trial for trial in study.trials if trial.state == "running"]  # to be continued
        self._busy: dict[str | None, tuple[Trial, subprocess.Popen[bytes]]] = {}  # by slot

    def run(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                for slot, (trial, process) in list(self._busy.items()):
                    if not self._follow(trial, process):
                        del self._busy[slot]
                for slot in self._launcher.slots:
                    if slot not in self._busy and (ready := self._next()) is not None:
                        self._start(ready, slot)
                if not self._busy:
                    return
                time.sleep(_POLL_SECONDS)
        finally:
            for _, process in self._busy.values():
                process.terminate()
            for _, process in self._busy.values():
                process.wait()

    def _next(self) -> Trial | None:
        """Return the trial to start next, or None once there are enough or one has reached the target."""
        if self._waiting:
            return self._waiting.pop(0)
        trials, metric = self._study.trials, self._sweep.metric
        values = [trial.value for trial in trials if trial.state == "complete" and trial.value is not None]
        reached = metric.target is not None and any(metric.signed(v) >= metric.signed(metric.target) for v in values)
        if reached or len(trials) >= self._count:
            return None
        trials.append(search.next_trial(self._sweep, trials, self._seed))
        self._study.save()
        return trials[-1]

    def _start(self, trial: Trial, slot: str | None) -> None:
        where = "" if slot is None else f" on GPU {slot}"
        logger.info("Starting %s of %d%s: %s", trial.name, self._count, where, describe_parameters(trial))
        self._busy[slot] = trial, self._launcher.start(self._study.folder, trial, slot)

    def _follow(self, trial: Trial, process: subprocess.Popen[bytes]) -> bool:
        """Record the trial's progress, and prune it if it is poor. Return whether its process is still running."""
        code = process.poll()
        if trial.state == "pruned":
            return code is None
        history = processes.history(self._study.folder, trial, self._sweep.metric.key)
        if code is not None:
            trial.history = history
            self._record(trial, code)
        for value in history[len(trial.history) :]:
            trial.history.append(value)
            if search.should_prune(self._sweep, trial, self._study.trials):
                trial.state, trial.value = "pruned", value
                self._study.save()
                process.terminate()
                logger.info("Pruned %s at %s %.6g.", trial.name, self._sweep.metric.name, value)
                break
        return code is None

    def _record(self, trial: Trial, code: int) -> None:
        """Record how a trial ended, from its exit code and its metrics."""
        folder, metric = self._study.folder, self._sweep.metric
        path = folder / trial.name / METRICS_FILE
        if code == 0 and not path.exists():  # someone stopped it, and it saved
            self._waiting.append(trial)
            return
        if code == 0 and (value := json.loads(path.read_bytes()).get(metric.key)) is not None:
            trial.state, trial.value = "complete", value
            logger.info("Finished %s: %s %.6g.", trial.name, metric.name, value)
        else:
            trial.error = processes.last_error(folder, trial, code) if code else f"{metric.name} is undefined"
            trial.state, trial.killed = "failed", processes.was_killed(folder, trial, code)
            logger.warning("Failed %s: %s (see %s)", trial.name, trial.error, processes.log_of(folder, trial))
        self._study.save()


@contextmanager
def _sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets, in place of ending the process."""
    stop = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        yield stop
    finally:
        signal.signal(signal.SIGTERM, before)
