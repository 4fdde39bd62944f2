"""Where the problem ends, in formats that join it to the first step. No label moves, wherever the cut falls."""

import re

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.types import Label

MARKER = "ки"
_NUMBERING = re.compile(r"\A\s*[Ss]tep:? \d+:")
_HEADINGS = ("Step 1:", "step 1:", "Step: 1:")
_SENTENCE_END = re.compile(r"\.\$?(?=\s+\S)|\n(?=\S)")


def unnumbered(step: str) -> str:
    """Templates do the numbering."""
    return _NUMBERING.sub("", step).strip()


def separate_problem(
    parts: list[str], labels: list[Label], ledger: Ledger, *, guess: bool
) -> tuple[str, list[str], list[Label]]:
    """The problem, steps and labels of texts that each end at a label. `guess` lets any sentence end the problem."""
    stray, start = _first_heading(parts, guess) or (0, _end_of_problem(parts[0], ledger, guess))
    ledger.drop("stray_labels_in_question_dropped", stray)
    problem = "".join(parts[:stray]) + parts[stray][:start]
    return problem.strip(), [*map(unnumbered, (parts[stray][start:], *parts[stray + 1 :]))], labels[stray:]


def _first_heading(parts: list[str], guess: bool) -> tuple[int, int] | None:
    """The part and the offset at which the first step starts. Labels before it are stray.

    Where steps need no numbers, a later one may only mention step 1, so there a numbered step must follow.
    """
    for index, part in enumerate(parts):
        for heading in _HEADINGS:
            if heading in part and not (
                guess and index and not _NUMBERING.match("".join(parts[index + 1 : index + 2]))
            ):
                return index, part.rindex(heading)
        if index and _NUMBERING.match(part):
            break
    return None


def _end_of_problem(text: str, ledger: Ledger, guess: bool) -> int:
    searched = text.rstrip()[:-1] if guess else text  # something must be left for the step
    mark, blank = searched.rfind("?"), searched.rfind("\n\n") if guess else -1
    if mark > blank:
        ledger.count("questions_ended_at_question_mark")
        return mark + 1
    if blank > 0:
        ledger.count("questions_ended_at_blank_line")
        return blank
    if guess and (sentence := _SENTENCE_END.search(text)):
        ledger.count("questions_ended_after_first_sentence")
        return sentence.end()
    raise InputError("cannot tell where the question ends: it has neither 'Step 1:' nor a question mark")
