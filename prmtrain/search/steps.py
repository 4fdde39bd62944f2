"""Where one step of a solution ends and the next begins."""

from dataclasses import dataclass
from typing import Literal

BoundaryName = Literal["blank-line", "newline", "code-line"]
FENCE = "```"


@dataclass(frozen=True)
class Boundary:
    """Lines of code keep their indentation, and the fence that closes their block ends the solution."""

    separator: str
    code: bool = False

    def step(self, text: str) -> str:
        """What the PRM reads of a piece of the policy's text. It is empty for white space."""
        return text.rpartition("\n")[2].rstrip() if self.code else text.strip()

    def pieces(self, text: str) -> list[str]:
        """One for each step, with the blank ones before it. A text without steps is one blank piece."""
        pieces, blanks = [], ""
        for piece in text.split(self.separator):
            if piece.strip():
                pieces.append(blanks + piece)
            blanks = "" if piece.strip() else blanks + piece + self.separator
        return pieces or [""]


BOUNDARIES: dict[BoundaryName, Boundary] = {
    "blank-line": Boundary("\n\n"),
    "newline": Boundary("\n"),
    "code-line": Boundary("\n", code=True),
}
