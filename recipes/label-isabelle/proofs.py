"""Write small arithmetic theorems with unlabelled proofs, some of which slip, as train.jsonl and test.jsonl."""

import argparse
import json
import random
from itertools import pairwise
from pathlib import Path

LARGEST = 12
MOST = 10_000
NAMES = "abcd"
OPERATIONS = {"+": lambda a, b: a + b, "-": lambda a, b: max(a - b, 0), "div": lambda a, b: a // b}


def theorem(rng: random.Random) -> tuple[str, str]:
    """Return a theorem's assumptions and its whole text. After a slip, the proof carries the wrong number on."""
    value = rng.randint(1, LARGEST)
    assumptions, claims = [f"(a::nat) = {value}"], []
    for old, new in pairwise(NAMES[: rng.randint(3, 4)]):
        moves = [(sign, n) for sign in OPERATIONS for n in range(2, 6) if OPERATIONS[sign](value, n) <= LARGEST]
        sign, operand = rng.choice(moves)
        assumptions.append(f"({new}::nat) = {old} {sign} {operand}")
        claims.append(f"{new} = {value} {sign} {operand}")
        value = rng.randint(0, LARGEST) if rng.random() < 0.4 else OPERATIONS[sign](value, operand)
        claims.append(f"{new} = {value}")
    assumed = " and ".join(f'"{assumption}"' for assumption in assumptions)
    proof = "then ".join(f'have "{claim}" sledgehammer\n' for claim in claims)
    return assumed, f'theorem assumes {assumed} shows "{claims[-1]}"\nproof -\n{proof}thus ?thesis sledgehammer\nqed\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=880, help=f"of theorems, up to {MOST:,}")
    arguments, rng = parser.parse_args(), random.Random(0)
    theories: dict[str, str] = {}  # by their assumptions, so that no problem is in both files
    while len(theories) < min(arguments.count, MOST):
        theories.setdefault(*theorem(rng))
    lines = [json.dumps({"theory": text}) + "\n" for text in theories.values()]
    rng.shuffle(lines)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (arguments.folder / "test.jsonl").write_text("".join(lines[: len(lines) // 11]))
    (arguments.folder / "train.jsonl").write_text("".join(lines[len(lines) // 11 :]))


if __name__ == "__main__":
    main()
