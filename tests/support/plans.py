"""What the planning labels are checked against: exhaustive search, and VAL's verdicts."""

import json
import math
from collections import Counter, deque
from itertools import product

from prmtrain.labelling.planning.parse import parse_task
from prmtrain.labelling.planning.planner import Planner, rate


class Exhaustive:
    """The ratings by their definitions, over the whole state space and with no planner."""

    def __init__(self, task):
        self.task, self.edges, queue = task, {}, deque([task.initial])
        self.actions = [
            (name, *arguments)
            for name, schema in task.schemas.items()
            for arguments in product(*(task.members[kind] for _, kind in schema.parameters))
        ]
        while queue:
            if (state := queue.popleft()) not in self.edges:
                self.edges[state] = {a: task.apply(state, a) for a in self.actions if not task.obstacle(state, a)}
                queue += self.edges[state].values()
        self.distance = self.distances(without=())

    def distances(self, without):
        found = {s: 0 if self.task.solved(s) and s not in without else math.inf for s in self.edges}
        before = None
        while found != before:
            before = dict(found)
            for state in self.edges.keys() - without:
                found[state] = min(
                    [found[state], *(self.task.cost(a) + found[s] for a, s in self.edges[state].items())]
                )
        return found

    def rate(self, visited, action):
        if (after := self.edges[visited[-1]].get(action)) is None:
            return "not executable"
        if self.distance[after] == math.inf:
            return "dead end"
        if self.task.cost(action) + self.distance[after] == self.distance[visited[-1]]:
            return "optimal"
        return "backtracking" if self.distances(set(visited))[after] > self.distance[after] else "suboptimal"


def compare_with_exhaustive_search(domain, problem, scratch, rng, walks, length=6):
    """Every action in every state of some random walks. Counts (our rating, exhaustive search's) pairs."""
    task, pairs = parse_task(domain, problem), Counter()
    planner, oracle = Planner(task, domain, problem, scratch), Exhaustive(task)
    for _ in range(walks):
        visited = [task.initial]
        while len(visited) <= length and oracle.edges[visited[-1]]:
            pairs.update((rate(planner, visited, a), oracle.rate(visited, a)) for a in oracle.actions)
            visited.append(rng.choice(list(oracle.edges[visited[-1]].values())))
    return pairs


def planbench_rows(real_data):
    """PlanBench's plans by GPT-4, with VAL's verdict as `correct`."""
    folder = real_data / "pddl/blocksworld"
    domain = (folder / "domain.pddl").read_text()
    for row in json.loads((folder / "gpt4_plans.json").read_text())["instances"]:
        problem = row["query"].partition("[QUERY PROBLEM]")[2]
        yield {"domain": domain, "problem": problem, "steps": row["extracted_llm_plan"], "correct": row["correct"]}
