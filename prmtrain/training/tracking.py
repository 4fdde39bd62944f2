"""Reporting a run to W&B, TensorBoard and other trackers beyond what Trainer sends them, and to `log.jsonl`.

The recipe reaches every tracker through `RunArguments.to_dict`.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import (
    MLflowCallback,
    TensorBoardCallback,
    TrackioCallback,
    WandbCallback,
    WandbLogModel,
)

from prmtrain import compat
from prmtrain.config.load import LOG_FILE
from prmtrain.errors import InputError, first_line
from prmtrain.runtime import ranks
from prmtrain.runtime.disk import naming_errors
from prmtrain.runtime.files import open_output, write_row

LOG_FORMAT_VERSION = 1
_TABLE = "scored_examples"


@contextmanager
def wandb_run(arguments: TrainingArguments, earlier: str | None) -> Iterator[str | None]:
    """Start a W&B run and yield its id, or yield None if W&B is not used. A resumed run passes its `earlier` id."""
    if "wandb" not in (arguments.report_to or ()):
        yield None
        return
    import wandb

    callers = wandb.run  # a run that the calling program began is used, and left open

    def start() -> str:
        if callers is not None:
            return str(callers.id)
        resumed: dict[str, Any] = {"id": earlier, "resume": "allow"} if earlier else {}
        project = os.environ.get("WANDB_PROJECT", arguments.project)
        try:
            return str(wandb.init(project=project, name=arguments.run_name, **resumed).id)
        except wandb.Error as error:
            raise InputError(f"cannot start W&B: {first_line(error)} WANDB_MODE=offline needs no account.") from error

    name = ranks.on_main(start)
    code = 1
    try:
        yield name
        code = 0
    except SystemExit:  # stopped, to be resumed
        code = 0
        raise
    finally:
        if callers is None:
            wandb.finish(exit_code=code)


def summarise(metrics: dict[str, Any], arguments: TrainingArguments) -> None:
    """Copy the numbers of `metrics.json` to W&B's summary, under the same names, so that a sweep can rank by them."""
    if "wandb" in (arguments.report_to or ()) and ranks.index() == 0:
        import wandb

        assert wandb.run is not None
        wandb.run.summary.update({name: value for name, value in metrics.items() if isinstance(value, int | float)})


class HoldBackModel(TrainerCallback):
    """Stops transformers from uploading the model to W&B. It must come before the trackers' callbacks.

    With WANDB_LOG_MODEL, transformers would upload a copy that has no `prm.json` and, if the model is sharded, only one
    rank's weights. `upload_model` sends the saved model instead.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for callback in compat.callbacks_of(self._trainer):
            if isinstance(callback, WandbCallback):
                compat.stop_wandb_upload(callback)


def upload_model(folder: Path, files: Sequence[Path], arguments: TrainingArguments) -> None:
    """Upload the saved model's files to W&B as an artefact, if WANDB_LOG_MODEL asks for that."""
    if "wandb" not in (arguments.report_to or ()) or ranks.index() != 0:
        return
    if WandbLogModel(os.environ.get("WANDB_LOG_MODEL", "false")).is_enabled:
        import wandb

        assert wandb.run is not None
        artifact = wandb.Artifact(f"model-{wandb.run.id}", type="model")
        for file in files:
            artifact.add_file(str(file), name=file.relative_to(folder).as_posix())
        wandb.run.log_artifact(artifact, aliases=["final_model"])


def log_table(trainer: Trainer, rows: Sequence[dict[str, Any]]) -> None:
    """Send a table of scored examples to each tracker that can show one."""
    if ranks.index() != 0:
        return
    columns, data, step = list(rows[0]), [list(row.values()) for row in rows], trainer.state.global_step
    for callback in compat.callbacks_of(trainer):
        if isinstance(callback, WandbCallback):
            import wandb

            wandb.log({_TABLE: wandb.Table(columns=[*columns], data=data), "train/global_step": step})
        elif isinstance(callback, TrackioCallback):
            import trackio

            trackio.log({_TABLE: trackio.Table(columns=columns, data=data), "train/global_step": step})
        elif isinstance(callback, MLflowCallback):
            import mlflow

            mlflow.log_dict({"columns": columns, "data": data}, f"{_TABLE}.json")
        elif isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            lines = [columns, ["---"] * len(columns), *data]
            callback.tb_writer.add_text(_TABLE, "\n".join(" | ".join(map(_cell, line)) for line in lines), step)


def _cell(value: Any) -> str:
    """Return a value as one cell of a Markdown table."""
    return " ".join(str(value).split()).replace("|", r"\|").replace("<", "&lt;")


class WriteLog(TrainerCallback):
    """Appends every log entry to `log.jsonl` in the run's folder. Resuming removes the lines after the checkpoint."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            with open_output(Path(str(args.output_dir), LOG_FILE)) as stream:
                for entry in state.log_history:
                    write_row(stream, {**entry, "format_version": LOG_FORMAT_VERSION})

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            path = Path(str(args.output_dir), LOG_FILE)
            with naming_errors(path), path.open("a", encoding="utf-8") as stream:
                write_row(stream, {**state.log_history[-1], "format_version": LOG_FORMAT_VERSION})
