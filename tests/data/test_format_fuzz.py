"""Whatever a row holds, reading it gives traces or an InputError."""

import copy
import json
import random
from contextlib import suppress

import pytest

from prmtrain import InputError
from prmtrain.config.recipe import Source
from prmtrain.data.detect import known_fields
from prmtrain.data.fields import LABELS, PROBLEMS, SOLUTIONS, STEPS
from prmtrain.data.ledger import Ledger
from prmtrain.data.read import read_source
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing, Table
from prmtrain.labelling.rollouts import rollout_items
from prmtrain.training.sft_data import read_solutions
from tests.support.format_samples import SAMPLES, chat

pytestmark = pytest.mark.slow

ROUNDS = 250
_NUMBERS = [0, 1, -1, 2, -100, 0.5, 1.0, 10**400, float("nan"), float("inf")]
_TEXTS = ["", " ", "+", "0", "ки", "a ки b", "Step 1:", "?", "\n\n", "a|b", "\ud800", "user", "# Answer"]
VALUES = [None, True, False, *_NUMBERS, *_TEXTS, [], {}, [[]], [{}], [None], ["a"], [0, -1], chat("Q"), chat("Q", "+")]
KEYS = sorted({*known_fields(), *LABELS, *PROBLEMS, *SOLUTIONS, *STEPS, "", "step", "step_1", "step_number"})
OPTIONS = {
    "step_separator": ["|", "\n"],
    "zero_means": ["wrong", "neutral"],
    "format": list(SAMPLES),
    "columns": [
        {"problem": "question"},
        {"labels": "label"},
        {"steps": "process"},
        {"solution": "input"},
        {"solutions": "steps"},
        {"steps": "numbered(steps)"},
    ],
    "first_step": [0, 1],
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(row, rng):
    row = copy.deepcopy(row)
    for _ in range(rng.randint(1, 3)):
        holder, key = rng.choice([*places(row)] or [(row, "")])
        old, kind = holder.get(key) if isinstance(holder, dict) else holder[key], rng.randrange(5)
        if kind == 0 and row:
            del holder[key]
        elif kind == 1:
            row[rng.choice([str, str.upper])(rng.choice(KEYS))] = copy.deepcopy(rng.choice([old, *VALUES]))
        elif kind == 2 and isinstance(old, str):
            holder[key] = old[: rng.randint(0, len(old))] + rng.choice(_TEXTS) + old[rng.randint(0, len(old)) :]
        else:
            holder[key] = copy.deepcopy(rng.choice(VALUES))
    return row


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_row_gives_traces_or_an_input_error(name):
    rng, read = random.Random(name), 0
    for _ in range(ROUNDS):
        rows = [Row(mutated(SAMPLES[name][0], rng), "rows", 1)]
        options = {key: rng.choice(choices) for key, choices in OPTIONS.items() if rng.random() < 0.15}
        if rng.random() < 0.2:
            options["format"] = name
        listing = Listing(Source(path="rows", **options), [Table("rows", rows.__iter__)])
        with suppress(InputError):  # a quiet ledger spares the search for flags
            for trace in read_source(listing, Ledger(quiet=rng.random() > 0.05)):
                json.dumps(trace.to_dict())
            read += 1
        for reader in (read_solutions, rollout_items):
            with suppress(InputError):
                list(reader(listing, Ledger(quiet=True)))
    assert 0 < read < ROUNDS
