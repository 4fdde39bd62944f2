"""Copy the launch configurations and scripts, configs/ and launch/, into a folder of yours."""

import logging
from argparse import ArgumentParser, Namespace

from prmtrain.config.load import bundled_folder
from prmtrain.runtime.files import show, user_path, write_bytes

logger = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="default: the working directory")


def run(arguments: Namespace) -> None:
    for name in ("configs", "launch"):
        for shipped in sorted(bundled_folder(name).iterdir()):
            copy, content = user_path(arguments.folder) / name / shipped.name, shipped.read_bytes()
            if not copy.exists():
                write_bytes(copy, content)
                if name == "launch":
                    copy.chmod((mode := copy.stat().st_mode) | (mode & 0o444) >> 2)  # who may read it may run it
                show(str(copy))
            elif copy.read_bytes() != content:
                logger.warning("Keeping your %s, which differs from this release's.", copy)
