"""Starting runs in other processes, and reading what runs leave."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from prmtrain import PRM
from tests.support import ROOT, tiny

SOLUTION = ("What is 1 + 3?", ["1 + 3 = 4", "Add."])
# One plain gradient step over all the data, so that the weights show the gradient and its scale. Start it from a
# trained PRM: a new head is zero, and passes no gradient down.
ONE_SGD_STEP = ("train.max_steps=1", "train.optim=sgd", "train.learning_rate=1", "train.max_grad_norm=0")
PRMTRAIN = (sys.executable, "-m", "prmtrain")


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return torch.cat([tensor.float().flatten() for _, tensor in sorted(load_file(file).items())])


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def scores(folder, **options):
    return PRM.from_pretrained(folder, **options).score(*SOLUTION).step_scores


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launcher(config, *options):
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "configs" / config, *options]


def environment(*, gpus=False, **extra):
    """This interpreter's programs first, one thread for each rank, and no GPU unless asked for."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", **hidden} | {k: str(v) for k, v in extra.items()}


@contextmanager
def started(command, log, **options):
    """A process that ends with the block, along with all that it started."""
    options.setdefault("env", environment())
    with log.open("ab") as stream:
        process = psutil.Popen([*map(str, command)], stdout=stream, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [process, *process.children(recursive=True)]:
                each.kill()
            process.wait()


def finish(command, log, timeout=600, **options):
    with started(command, log, **options) as process:
        assert process.wait(timeout) == 0, log.read_text()[-6000:]
    return log.read_text()


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def as_if_killed(run, copy, step):
    """A copy of a finished run, as a kill soon after `step` would have left it."""
    copy = Path(shutil.copytree(run, copy))
    for path in copy.iterdir():
        if path.name.startswith("checkpoint-") and int(path.name.partition("-")[2]) > step:
            shutil.rmtree(path)
        elif path.name in ("metrics.json", "prm.json") or path.suffix == ".safetensors":
            path.unlink()
    return copy


def zero_a_fifth(file):
    """Damage a file without changing its size."""
    size = file.stat().st_size
    with file.open("rb+") as stream:
        stream.seek(size * 2 // 5)
        stream.write(bytes(size // 5))


def logged(folder, name):
    return [(row["step"], row[name]) for row in tiny.parse_jsonl((folder / "log.jsonl").read_text()) if name in row]


def wandb_records(folder):
    """For each offline run: its id, configuration, logged rows and summary."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        run = {"config": {}, "rows": [], "summary": {}, "artifacts": {}, "folder": path.parent}
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            run["config"] |= values(record.config.update) | values(record.run.config.update)
            run["summary"] |= values(record.summary.update)
            run["rows"] += [values(record.history.item)] if record.history.item else []
            for alias in record.artifact.aliases:
                run["artifacts"].setdefault(alias, []).append({each.path for each in record.artifact.manifest.contents})
            run |= {"id": record.run.run_id} if record.run.run_id else {}
        found.append(run)
    return found


def leveldb_records(data, block=32768, header=7):
    at, record = header, b""
    while at + header <= len(data):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + header : at + header + size], at + header + size
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""
