"""The script that runs one program and its tests. It imports almost nothing, as it starts once for every mutant.

Usage: harness.py DESCRIPTOR SECONDS MEMORY OUTPUT FILE...
The verdict goes to the descriptor, so neither printing nor an early exit can pass for success.
"""

import os
import resource
import signal
import sys
import types


def _limit(seconds: float, memory: int, output: int) -> None:
    """The time and output limits end the process by a signal, which `except:` in the program cannot catch."""
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, output), (resource.RLIMIT_AS, memory)):
        try:  # noqa: SIM105 - contextlib is slow to import
            resource.setrlimit(kind, (most, most))
        except ValueError:  # the inherited limit is lower, or the system has none of this kind
            pass
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _run(sources: dict[str, str]) -> str:
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        for name, source in sources.items():
            exec(compile(source, name, "exec"), vars(module))
    except MemoryError:
        return "memory"
    except BaseException as error:
        return f"failed {type(error).__name__}"
    return "passed"


def _main(descriptor: str, seconds: str, memory: str, output: str, *files: str) -> None:
    sources = {}
    for name in files:
        with open(name, encoding="utf-8") as stream:  # noqa: PTH123 - pathlib is slow to import
            sources[name] = stream.read()
    if any("random" in source for source in sources.values()):  # some of HumanEval's tests draw their inputs
        import random

        random.seed(0)
    sys.argv, process = ["solution"], os.getpid()
    _limit(float(seconds), int(memory), int(output))
    verdict = _run(sources)
    if os.getpid() == process:  # and not a fork that the program made
        os.write(int(descriptor), verdict.encode())
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
