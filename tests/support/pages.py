"""Reading the code, commands, tables and headings out of the project's pages."""

import re
import shlex

from tests.support import ROOT


def blocks(page, language):
    """Return the text of each fenced code block in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """Return the words after `prmtrain`, in each line of shell that needs no variable."""
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", "").splitlines()
    found = (re.match(r"(?:\w+=\S+ )*(?:accelerate .* -m )?prmtrain ([^$|>]*)$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def first_column(page):
    """Return the names in backticks in the first column of the page's tables."""
    cells = re.findall(r"^\| (.*?) \|", (ROOT / page).read_text(), re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
