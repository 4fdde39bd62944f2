"""A search whose policy and scores a test scripts."""

from collections import Counter
from contextlib import closing

from prmtrain import ScoredTrace
from prmtrain.policy import Completion
from prmtrain.search.batch import Search, advance
from prmtrain.search.problems import BOUNDARIES, AnswerChecker, SearchProblem
from prmtrain.search.run import result_row
from prmtrain.types import AGGREGATES

SCORES = {"+": 0.9, "~": 0.5, "^": 0.6, "-": 0.1}


class Script:
    """`after` lists the texts that follow each step, in turn. A step's first sign is its score, and "." ends it all."""

    def __init__(self, after, classes=None):
        self.after, self.classes = {step: iter(texts) for step, texts in after.items()}, classes
        self.calls, self.scored = [], Counter()

    def sample(self, prompts):
        self.calls.append(prompts)
        lasts = [prompt.prefix.strip().rpartition("\n\n")[2].strip() or prompt.problem for prompt in prompts]
        return [[self.reply(last, each) for _ in range(each.n)] for last, each in zip(lasts, prompts, strict=True)]

    def reply(self, last, prompt):
        if isinstance(text := next(self.after[last]), Completion):
            return text
        return Completion(text, "end" if text.endswith(".") or not prompt.stop else "stop", len(text))

    def score(self, traces, aggregate=None):
        return [None if "long" in trace.steps[-1] else self.one(trace, aggregate or "min") for trace in traces]

    def one(self, trace, aggregate):
        self.scored[trace.id] += 1
        scores = [SCORES.get(step[:1], 0.99) for step in trace.steps]
        classes = {"wrong": [1 - score for score in scores], "correct": scores}
        if self.classes:
            columns = zip(*(self.classes[step] for step in trace.steps), strict=True)
            classes = dict(zip(("wrong", "correct", "neutral"), map(list, columns), strict=True))
        return ScoredTrace(trace, scores, AGGREGATES[aggregate](scores), step_probabilities=classes)

    def release(self, owner):
        return self.scored.pop(owner, 0)


def search(method, after, problems=("P",), width=4, boundary="blank-line", gold=None, **options):
    script = after if isinstance(after, Script) else Script(after)
    checker = AnswerChecker()
    searches = [
        Search(at, SearchProblem(text, text, BOUNDARIES[boundary], gold), method, at, checker.grader)
        for at, text in enumerate(problems)
    ]
    with closing(checker.grader):
        done = sorted(advance(searches, script, script, width=width, **options), key=lambda each: each.index)
        rows = [result_row(each, checker, {"model": "scripted"}) for each in done]
    return rows if len(rows) > 1 else rows[0]
