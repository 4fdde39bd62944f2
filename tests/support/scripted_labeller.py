"""A labeller that does what each item says. Workers import it, so it must stay light."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from prmtrain.errors import InputError
from prmtrain.labelling.base import Item, Labelled, Labeller
from prmtrain.policy import PolicyError
from prmtrain.types import Trace


@dataclass(frozen=True)
class Action:
    text: str
    id: str = field(compare=False)


@dataclass(frozen=True)
class Scripted(Labeller):
    name = "scripted"

    folder: str  # where it notes what it does, and finds the file `mended`
    flavour: str = "plain"

    def describe(self):
        return {"meaning": "a random number"}

    def start(self):
        if self.flavour == "refuses":
            raise InputError("no such flavour.")
        if self.flavour == "dies":
            os._exit(3)

    def label(self, item, seed):
        action, folder = item.text.split()[0], Path(self.folder)
        with (folder / "started").open("a") as started:
            started.write(f"{item.id}\n")
        if action == "nothing":
            return
        yield Labelled([Trace(item.text, ["a", "b"], [True, None])], {"unknown": 1})
        if not (folder / "mended").exists():
            _misbehave(action, folder)
        label, order = random.Random(seed).random(), "".join(set("abcdefgh"))
        trace = Trace(item.text, ["a", "b"], [True, label], extra={"labelling": {"order": order}})
        yield Labelled([trace] * (2 if action == "twice" else 1), {"decided": 1})


def _misbehave(action, folder):
    if action == "breed":  # an orphan in a session of its own, and a temporary file
        shell = subprocess.run("sleep 60 >/dev/null & echo $!", shell=True, stdout=-1, start_new_session=True)
        (folder / "draft").write_text(f"{os.getppid()} {os.getpid()} {int(shell.stdout)} {tempfile.mkstemp()[1]}")
        (folder / "draft").rename(folder / "bred")
    if action in ("hang", "breed"):
        ctypes.PyDLL(None).sleep(60)  # in C, holding the interpreter's lock
    if action == "slow":
        time.sleep(0.2)
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "print":
        print("noise", flush=True)
    if error := {"raise": KeyError("k"), "invalid": InputError("it is bad"), "down": PolicyError("down")}.get(action):
        raise error


def items(*actions):
    return [Item(f"i{place}", Action(action, f"i{place}"), f"line {place + 1}") for place, action in enumerate(actions)]


def run(folder, *actions, flavour="plain", **options):
    """Run the items, and return the ledger's counts."""
    from prmtrain.data.ledger import Ledger
    from prmtrain.labelling.runner import RunOptions, run_labeller

    options = RunOptions(**{"output": f"{folder}/out.jsonl", "workers": 1, "time_limit": 60} | options)
    ledger = Ledger(options.on_invalid)
    run_labeller(Scripted(str(folder), flavour), items(*actions), options, ledger)
    return ledger.counts


if __name__ == "__main__":
    from tests.support import scripted_labeller

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    scripted_labeller.run(*sys.argv[1:])
