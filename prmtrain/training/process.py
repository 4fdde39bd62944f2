"""Leaving the process as it was found. `Trainer`, accelerate and DeepSpeed all set process-wide state."""

import logging
import os
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import transformers

from prmtrain import compat


@contextmanager
def process_restored() -> Iterator[None]:
    """Silence the libraries' noise for a training run, and undo that and whatever they change when it ends.

    The process group of a launch stays, since a second run needs it too.
    """
    with ExitStack() as stack:
        undo, backends = stack.callback, torch.backends
        undo(_set_environment, dict(os.environ))
        undo(random.setstate, random.getstate())
        undo(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        undo(torch.set_num_threads, torch.get_num_threads())
        undo(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        for owner, name in [
            (backends, "fp32_precision"),
            (backends.cudnn, "deterministic"),
            (backends.cudnn, "benchmark"),
        ]:
            undo(setattr, owner, name, getattr(owner, name))
        stack.enter_context(compat.own_accelerate_state())
        undo(transformers.logging.set_verbosity, transformers.logging.get_verbosity())

        if transformers.logging.is_progress_bar_enabled():
            undo(transformers.logging.enable_progress_bar)
        stack.enter_context(warnings.catch_warnings())
        # A user could act on none of these, and they would repeat at every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated|FSDP2-wrapped module .* a view")
        accelerate = logging.getLogger("accelerate.accelerator")
        accelerate.addFilter(compat.is_not_accumulation_warning)
        undo(accelerate.removeFilter, compat.is_not_accumulation_warning)
        yield


def _set_environment(values: Mapping[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)
