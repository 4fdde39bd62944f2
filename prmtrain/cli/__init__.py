"""The command line. Results go to stdout and notes to stderr; a user's mistake exits 2 without a traceback."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module

import prmtrain
from prmtrain.cli import label
from prmtrain.cli.options.recipes import refuse_flags
from prmtrain.config.load import without_dashes
from prmtrain.errors import InputError, suggest
from prmtrain.runtime import launch
from prmtrain.runtime.files import reserved_stdout

# In the order of --help. Each is a module here, with `configure(parser)`, `run(arguments)` and its help as docstring.
_NAMES = "train convert inspect score eval export sft sweep label search select doctor init"
_COMMANDS = {name: import_module(f"prmtrain.cli.{'evaluate' if name == 'eval' else name}") for name in _NAMES.split()}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Read when torch is imported. Threads that spin while they wait starve each other beside any other busy process.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _notes_on_stderr():
            with reserved_stdout():
                _COMMANDS[arguments.command].run(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"prmtrain: error: {error}", file=sys.stderr)
        return 2
    except SystemExit as stop:  # a run that was stopped, and has saved
        return int(stop.code or 0)
    except KeyboardInterrupt:
        print("prmtrain: interrupted", file=sys.stderr)
        return 130
    return 0


def parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """Return the parser of the whole command line, and that of each command by name."""
    parser = argparse.ArgumentParser(
        prog="prmtrain",
        description="Train process reward models, computing each shared token once.",
        epilog="Start with: prmtrain train quickstart",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"prmtrain {prmtrain.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(command=name)
        command.configure(subparser)
    return parser, subparsers.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    parser, commands = parsers()
    if argv[:1] == ["label"]:
        return label.parse(commands["label"], argv[1:])
    if argv and argv[0] in _COMMANDS:  # only a subparser can take overrides on both sides of its options
        subparser, words = commands[argv[0]], [*map(without_dashes, argv[1:])]
        refuse_flags(subparser, argv[0], words)
        return subparser.parse_intermixed_args(words)
    if argv and (advice := suggest(argv[0], _COMMANDS)):
        parser.error(f"unknown command {argv[0]!r}.{advice}")
    return parser.parse_args(argv)


@contextmanager
def _notes_on_stderr() -> Iterator[None]:
    """Show the package's log for the length of a command. In a launch, only the first process shows its notes."""
    logger = logging.getLogger("prmtrain")
    handler = logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.setLevel(logging.INFO if launch.is_first() else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
