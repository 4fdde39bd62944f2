"""`Ballots`: which of one problem's answers vote together. They do where the grader calls them equal.

Each new answer is compared only with the few groups that are nearest to it in value, so the work is linear in the
number of different answers. It never depends on later answers, nor on the gold answer.
"""

from bisect import bisect_left, insort

from prmtrain.verify.answers import Grader, spelling_of
from prmtrain.verify.compare import NEAR
from prmtrain.verify.spelling import Spelling

_NEIGHBOURS = 4  # the groups on each side that an answer is compared with
_WITNESSES = 3  # the members of a group that it must equal: 50% is both 50 and 0.5, but those two must stay apart


class Ballots:
    """Gives each answer to one problem a ballot: the name of the first answer that it equals."""

    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self._ballots: dict[str, str] = {}  # by name
        self._members: dict[str, list[Spelling]] = {}  # by ballot
        self._by_text: dict[str, str] = {}
        self._by_value: list[tuple[float, str]] = []  # sorted

    def __call__(self, answer: str) -> str:
        spelling = spelling_of(answer)
        if spelling.name not in self._ballots:
            self._ballots[spelling.name] = self._join(spelling)
        return self._ballots[spelling.name]

    def _join(self, answer: Spelling) -> str:
        landmarks = self._grader.landmarks(answer)
        texts = [*filter(None, (answer.key, answer.written))]
        near = [self._by_text[text] for text in texts if text in self._by_text]
        near += [ballot for landmark in landmarks for ballot in self._near(landmark)]
        ballot = next((each for each in dict.fromkeys(near) if self._belongs(answer, each)), answer.name)
        members = self._members.setdefault(ballot, [])
        if len(members) < _WITNESSES:
            members.append(answer)
            self._by_text.update(dict.fromkeys(texts, ballot))
            for landmark in landmarks:
                if ballot not in self._near(landmark):
                    insort(self._by_value, (landmark, ballot))
        return ballot

    def _near(self, landmark: float) -> list[str]:
        """Return the ballots of the groups whose value is close to this one, the closest first."""
        at = bisect_left(self._by_value, (landmark, ""))
        around = self._by_value[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        gaps = sorted((abs(value - landmark), ballot) for value, ballot in around)
        return [ballot for gap, ballot in gaps if gap <= NEAR * abs(landmark)]

    def _belongs(self, answer: Spelling, ballot: str) -> bool:
        """Return whether the answer equals a group's members. Either may play the gold, as grading is not symmetric."""
        equal = self._grader.equal
        return all(equal(answer, each) is True or equal(each, answer) is True for each in self._members[ballot])
