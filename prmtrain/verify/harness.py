"""The script that runs one program and its tests. It imports almost nothing, as it starts once for every mutant.

Usage: harness.py DESCRIPTOR SECONDS MEMORY OUTPUT FILE...
The verdict goes to the descriptor, so neither printing nor an early exit can pass for success.
"""

import os
import resource
import signal
import sys
import types

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any


def _limit(seconds: float, memory: int, output: int) -> None:
    """Limit this process. The time and output limits end it by a signal, which the program's `except:` cannot catch."""
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, output), (resource.RLIMIT_AS, memory)):
        inherited = resource.getrlimit(kind)[0]
        lowest = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
        try:  # noqa: SIM105 - contextlib is slow to import
            resource.setrlimit(kind, (lowest, lowest))
        except ValueError:  # the system has no limit of this kind
            pass
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _watch(events: list[str]) -> None:
    """Append to `events` at each `MemoryError`, even one that the program catches: our limit decided its result."""

    def trace(frame: types.FrameType, event: str, argument: "Any") -> "Any":
        frame.f_trace_lines = False
        if event == "exception" and issubclass(argument[0], MemoryError):
            events.append(event)
        return trace

    sys.settrace(trace)


def _run(sources: dict[str, str]) -> str:
    """Run the sources in one module, and return the verdict, followed by the name of the exception if there is one."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        for name, source in sources.items():
            exec(compile(source, name, "exec"), vars(module))
    except MemoryError:
        return "memory"
    except ImportError as error:  # says what is installed here, or that a library does not fit the memory limit
        return f"import {type(error).__name__}"
    except BaseException as error:
        return f"failed {type(error).__name__}"
    return "passed"


def _main(descriptor: str, seconds: str, memory: str, output: str, *files: str) -> None:
    sources = {}
    for name in files:
        with open(name, encoding="utf-8") as stream:  # noqa: PTH123 - pathlib is slow to import
            sources[name] = stream.read()
    if any("random" in source for source in sources.values()):  # some of HumanEval's tests use random inputs
        import random

        random.seed(0)
    sys.argv, process = ["solution"], os.getpid()
    _limit(float(seconds), int(memory), int(output))
    memory_errors: list[str] = []
    if any(word in source for source in sources.values() for word in ("except", "finally", "suppress")):
        _watch(memory_errors)  # only then, as it slows every call
    verdict = _run(sources)
    if memory_errors:
        verdict = "memory"
    if os.getpid() == process:  # and not a fork that the program made
        os.write(int(descriptor), verdict.encode())
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
