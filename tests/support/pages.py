"""Reading the commands out of the project's pages."""

import re
import shlex

from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The words after `prmtrain`, in each line of shell that needs no variable."""
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", "").splitlines()
    found = (re.match(r"(?:\w+=\S+ )*(?:accelerate .* -m )?prmtrain ([^$|>]*)$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]
