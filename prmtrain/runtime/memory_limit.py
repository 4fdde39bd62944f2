"""Naming the cause when a command runs out of memory, above all under `ulimit -v` or `ulimit -d`.

Under such a limit the failure takes many forms: a library cannot be mapped, a thread cannot start, or native code ends
the process at once or retries for ever. Only another process can explain those last two, so under a limit the command
runs in a child.
"""

import ctypes
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from prmtrain.errors import InputError, chain, first_line

_OUT_OF_MEMORY = re.compile(r"can(no|')t allocate memory|out of memory|bad_alloc|malloc of size \d+ failed", re.I)
# These have other causes too, so they count only under a limit.
_UNDER_A_LIMIT = re.compile(
    r"failed to map segment|cannot map zero-fill|can't start new thread|Resource temporarily unavailable|"
    r"could not create a primitive|ThreadPoolBuildError|without (setting an )?exception|unable to mmap"
)
_PR_SET_PDEATHSIG = 1
_NEAR_BYTES, _NEAR_SECONDS = 64 * 2**20, 5  # OpenBLAS asks for 32 MiB at a time


def explain_memory(error: BaseException) -> str | None:
    """Return a message if an error came from a lack of memory, and otherwise None."""
    limits = _described(_limits())
    for cause in reversed([*chain(error)]):
        text = "" if isinstance(cause, InputError) else str(cause)  # ours may quote the user's data
        if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(text) or (limits and _UNDER_A_LIMIT.search(text)):
            message = str(error) if isinstance(error, InputError | OSError) else text and first_line(cause)[:300]
            if not message.startswith("out of memory"):
                message = f"out of memory: {message.rstrip('.') or 'an allocation failed'}."
            return message + f"\n  This process is limited to {limits}. Raise the limit." * bool(limits)
    return None


def watch_if_limited() -> None:
    """Under a memory limit, go on in a child process. This one waits, explains a sudden end, and exits.

    Call it before any thread has started.
    """
    if sys.platform != "linux" or not (limits := _described(_limits())):
        return
    ending = {signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL}
    passed_on = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*passed_on, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # so that killing the command kills the work
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    seconds_near, interrupted = 0, False
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (received := signal.sigtimedwait({*passed_on, signal.SIGCHLD}, 1)) is None:
            seconds_near += (near := _is_near_limit(child))
            if near and seconds_near == _NEAR_SECONDS:
                _say(f"nearly out of memory: the command is limited to {limits}. If it hangs, raise the limit.")
        elif received.si_signo in passed_on:
            interrupted |= received.si_signo == signal.SIGINT
            if received.si_pid:  # a terminal sends its own to the child too
                os.kill(child, received.si_signo)
    status = os.waitstatus_to_exitcode(ended[1])
    # Our own failures exit 2. The dynamic loader exits 127, and OpenBLAS interrupts itself if a thread cannot start.
    if status in (1, 127) or -status in ending or (status == 130 and not interrupted):
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        _say(f"error: ended with {how}, probably out of memory: the command is limited to {limits}. Raise the limit.")
        status = 2
    os._exit(status if status >= 0 else 128 - status)


def _say(message: str) -> None:
    with suppress(OSError):
        print(f"prmtrain: {message}", file=sys.stderr, flush=True)


def _is_near_limit(process: int) -> bool:
    with suppress(OSError):
        pages = Path(f"/proc/{process}/statm").read_text().split()
        used = {"v": int(pages[0]), "d": int(pages[5])}
        return any(size - used[flag] * os.sysconf("SC_PAGE_SIZE") < _NEAR_BYTES for flag, size in _limits().items())
    return False


def _limits() -> dict[str, int]:
    """Return this process's limits on memory in bytes, by their flag of `ulimit`."""
    if sys.platform == "win32":
        return {}
    import resource

    limits = {"v": resource.getrlimit(resource.RLIMIT_AS)[0], "d": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {flag: size for flag, size in limits.items() if size != resource.RLIM_INFINITY}


def _described(limits: dict[str, int]) -> str:
    return " and ".join(f"{size >> 20:,} MiB by `ulimit -{flag}`" for flag, size in limits.items())
