"""A finished search as a row: a scored trace, with a record of how it was found."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from prmtrain.errors import InputError
from prmtrain.evaluation.searches import RECORD
from prmtrain.search.batch import Job
from prmtrain.search.methods import BestOfN
from prmtrain.search.problems import Judge
from prmtrain.search.tree import Node
from prmtrain.types import ScoredTrace, Trace

RECORD_FORMAT_VERSION = 1


def result_row(job: Job, judge: Judge, how: Mapping[str, Any]) -> dict[str, Any]:
    """`how` is what all the results of a command have in common."""
    if job.found is None:
        raise InputError(str(job.refusal))
    problem, chosen, is_right = job.problem, job.found.node, cache(partial(judge.is_right, job.problem))

    def outcome(node: Node) -> dict[str, Any]:
        answer = None if node.fault in ("cut_off", "empty") else problem.answer(job.text(node))
        return {"answer": answer, "correct": is_right(answer)}

    record = {
        "format_version": RECORD_FORMAT_VERSION,
        "method": job.method.name,
        "settings": asdict(job.method),
        **how,
        "flag": job.found.flag or chosen.fault,
        "tokens_generated": sum(node.tokens for node in job.nodes),
        "tokens_scored": job.tokens_scored,
        "tree": _tree(job.nodes, chosen),
    }
    if isinstance(job.method, BestOfN):
        record["samples"] = [
            {"node": at, **outcome(node), "ballot": job.ballot(node), "tokens": node.tokens}
            | {"score": None if node.scored is None else node.scored.score, "flag": node.fault}
            for at, node in enumerate(job.nodes[1:])
            if node.ends
        ]
    known = {"id": problem.id, "gold_answer": problem.gold_answer, "extra": problem.extra, **outcome(chosen)}
    trace = Trace(problem.text, chosen.steps() or [""], **known)
    if (scored := chosen.scored) is None:
        return trace.to_dict() | {RECORD: record}
    own = ScoredTrace(trace, scored.step_scores, scored.score, step_probabilities=scored.step_probabilities)
    return own.to_dict() | {RECORD: record}


def sample_rows(row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each sample of a result as a trace of its own, with its scores and its flag if it has them."""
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
    """In the order of sampling, without the root. A parent is a place in this list, or None for the problem."""
    places, solution = {node: at for at, node in enumerate(nodes[1:])}, set(chosen.path())
    scores: dict[Node, float] = {}
    for node in nodes:
        if node.scored is not None and node not in scores:
            scores |= zip([each for each in node.path() if each.step] or [node], node.scored.step_scores, strict=True)
    return [
        {
            "parent": node.parent and places.get(node.parent),
            "step": node.step,
            "score": scores.get(node),
            "state": _state(node, node in solution),
        }
        for node in nodes[1:]
    ]


def _state(node: Node, in_solution: bool) -> str:
    if in_solution:
        return "unguided" if node.unguided else "accepted"
    return "backtracked" if node.taken else "rejected"
