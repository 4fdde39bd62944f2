"""The rows that a search writes: a scored trace, with a record of how it was found. This is a stored format."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from prmtrain.evaluation.searches import RECORD
from prmtrain.search.batch import Search
from prmtrain.search.methods import BestOfN, Node
from prmtrain.search.problems import AnswerChecker
from prmtrain.types import ScoredTrace, Trace

RECORD_FORMAT_VERSION = 1


def result_row(search: Search, checker: AnswerChecker, shared: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row of a finished search. `shared` holds the settings that all rows of a run record."""
    assert search.found is not None
    problem, chosen = search.problem, search.found.node
    is_right = cache(partial(checker.is_right, problem))

    def outcome(node: Node) -> dict[str, Any]:
        answer = problem.answer(search.text(node)) if node.can_answer else None
        return {"answer": answer, "correct": is_right(answer)}

    record = {
        "format_version": RECORD_FORMAT_VERSION,
        "method": search.method.name,
        "settings": asdict(search.method),
        **shared,
        "flag": search.found.flag or chosen.flag,
        "tokens_generated": sum(node.tokens for node in search.nodes),
        "tokens_scored": search.tokens_scored,
        "tree": _tree(search.nodes, chosen),
    }
    if isinstance(search.method, BestOfN):
        record["samples"] = [
            {"node": at, **outcome(node), "ballot": search.ballot(node), "tokens": node.tokens}
            | {"score": None if node.scored is None else node.scored.score, "flag": node.flag}
            for at, node in enumerate(search.nodes[1:])
            if node.ends
        ]
    known = {"id": problem.id, "gold_answer": problem.gold_answer, "extra": problem.extra, **outcome(chosen)}
    trace = Trace(problem.text, chosen.steps() or [""], **known)
    return (trace if chosen.scored is None else replace(chosen.scored, trace=trace)).to_dict() | {RECORD: record}


def sample_rows(row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each sample of a result row as a trace of its own, with its scores and its flag if it has them."""
    record = row[RECORD]
    for place, sample in enumerate(record["samples"]):
        path, at = [], sample["node"]
        while at is not None:
            path.append(node := record["tree"][at])
            at = node["parent"]
        path.reverse()
        known = {"answer": sample["answer"], "gold_answer": row.get("gold_answer"), "correct": sample["correct"]}
        known["extra"] = {RECORD: {"flag": sample["flag"]}} if sample["flag"] else {}
        if sample["answer"] is None and sample["correct"] is not None:
            known["extra"]["is_correct"] = False  # as PRM800K marks an answerless sample, which `eval` passes over
        trace = Trace(row["problem"], [node["step"] for node in path], id=f"{row['id']}/{place}", **known)
        scores = [node["score"] for node in path]
        yield (trace if sample["score"] is None else ScoredTrace(trace, scores, sample["score"])).to_dict()


def _tree(nodes: list[Node], chosen: Node) -> list[dict[str, Any]]:
    """Describe the nodes in the order of sampling. A parent is an index in this list, or None for the problem."""
    places, solution = {node: at for at, node in enumerate(nodes[1:])}, set(chosen.path())
    scores: dict[Node, float] = {}
    for node in nodes:
        if node.scored is not None and node not in scores:
            scores |= zip([each for each in node.path() if each.step] or [node], node.scored.step_scores, strict=True)

    def describe(node: Node) -> dict[str, Any]:
        if node in solution:
            state = "unguided" if node.unguided else "accepted"
        else:
            state = "backtracked" if node.taken else "rejected"
        parent = node.parent and places.get(node.parent)
        return {"parent": parent, "step": node.step, "score": scores.get(node), "state": state}

    return [describe(node) for node in nodes[1:]]
