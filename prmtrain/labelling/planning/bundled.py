"""The bundled domains, their templates, and generators whose problems are solvable and not yet solved."""

import random
import string
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path

from prmtrain.labelling.planning.sentences import Templates, read_templates
from prmtrain.labelling.planning.task import Atom, Task, written

SMALLEST, LARGEST = 3, len(string.ascii_lowercase)
_FOLDER = Path(__file__).with_name("domains")

_Parts = tuple[str, list[Atom], list[Atom]]  # objects, initial state, goal


def domain_text(name: str) -> str:
    return (_FOLDER / f"{name}.pddl").read_text(encoding="utf-8")


def generate(name: str, size: int, rng: random.Random) -> str:
    """Return a problem with `size` blocks, towns or islands. They get random letters, so that a name tells nothing."""
    objects, initial, goal = GENERATORS[name](rng.sample(string.ascii_lowercase, size), rng)
    return (
        f"(define (problem generated) (:domain {name})\n  (:objects {objects})\n"
        f"  (:init {' '.join(map(written, sorted(initial)))})\n  (:goal (and {' '.join(map(written, sorted(goal)))})))"
    )


def fitting_templates(task: Task) -> Templates:
    """Return the templates of the bundled domain with just the task's actions and predicates, or else empty ones."""
    for templates in map(_templates, GENERATORS):
        same = (set(templates.actions), set(templates.predicates)) == (set(task.schemas), set(task.predicates))
        if same and templates.fault(task) is None:
            return templates
    return Templates()


@cache
def _templates(name: str) -> Templates:
    return read_templates(_FOLDER / f"{name}.yaml")


def _blocks(blocks: list[str], rng: random.Random) -> _Parts:
    initial = goal = _towers(blocks, rng)
    while set(goal) <= set(initial):
        goal = [atom for atom in _towers(blocks, rng) if atom[0] == "on"]
    return " ".join(sorted(blocks)), [*initial, ("handempty",)], goal


def _towers(blocks: list[str], rng: random.Random) -> list[Atom]:
    """Return the atoms of a random arrangement of the blocks."""
    atoms: list[Atom] = []
    tops: list[str] = []
    for block in rng.sample(blocks, len(blocks)):
        at = rng.randrange(len(tops) + 1)
        atoms.append(("on", block, tops.pop(at)) if at < len(tops) else ("ontable", block))
        tops.append(block)
    return [*atoms, *(("clear", top) for top in tops)]


def _courier(towns: list[str], rng: random.Random) -> _Parts:
    roads = [(rng.choice(towns[:at]), towns[at]) for at in range(1, len(towns))]  # a tree, so all are connected
    roads += _other_pairs(towns, roads, len(towns) // 4, rng)
    trips = {f"p{n}": rng.sample(towns, 2) for n in range(1, len(towns) // 2 + 1)}
    initial = [*_both_ways("road", roads), ("van-in", rng.choice(towns)), ("van-empty",)]
    initial += [("parcel-in", parcel, start) for parcel, (start, _) in trips.items()]
    goal: list[Atom] = [("parcel-in", parcel, end) for parcel, (_, end) in trips.items()]
    return f"{' '.join(sorted(towns))} - town {' '.join(trips)} - parcel", initial, goal


def _bridges(islands: list[str], rng: random.Random) -> _Parts:
    """Make islands on which one route passes every gem and crosses no bridge twice. A rope bridge leads to a trap."""
    *route, trap = islands
    bridges = list(pairwise(route))
    bridges += _other_pairs(route, bridges, len(islands) // 3, rng)
    stone = rng.sample(bridges, len(bridges) // 3)
    rope = [*(bridge for bridge in bridges if bridge not in stone), (rng.choice(route[:-1]), trap)]
    gems = {f"g{n}": island for n, island in enumerate(rng.sample(route, len(islands) // 2), 1)}
    initial = [*_both_ways("stone", stone), *_both_ways("rope", rope), ("walker-on", route[0])]
    initial += [("gem-on", gem, island) for gem, island in gems.items()]
    goal: list[Atom] = [*(("gathered", gem) for gem in gems), ("walker-on", route[-1])]
    return f"{' '.join(sorted(islands))} - island {' '.join(gems)} - gem", initial, goal


def _other_pairs(
    places: Sequence[str], taken: Sequence[tuple[str, str]], most: int, rng: random.Random
) -> list[tuple[str, str]]:
    """Return up to `most` random pairs of places that are not yet taken."""
    free = [pair for pair in combinations(places, 2) if pair not in taken]
    return rng.sample(free, min(most, len(free)))


def _both_ways(predicate: str, pairs: Iterable[tuple[str, str]]) -> list[Atom]:
    return [(predicate, *ends) for pair in pairs for ends in (pair, pair[::-1])]


GENERATORS: dict[str, Callable[[list[str], random.Random], _Parts]] = {
    "blocks": _blocks,
    "courier": _courier,
    "bridges": _bridges,
}
