"""This process's place in a launch, from the launcher's environment variables. It needs no torch."""

import os


def size() -> int:
    """Return how many processes the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def size_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_first() -> bool:
    """Return whether this is the process that reports and writes files."""
    return os.environ.get("RANK", "0") == "0"
