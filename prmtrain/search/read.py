from collections import Counter
from prmtrain.search.problems import Problem
from prmtrain.search.steps import BOUNDARIES


def read_problems(listing, counts, on_invalid, boundary):
    seen = {}
    for row in listing.tables[0].rows():
        f = row.fields
        t = f.get("problem") or f["question"]
        seen.setdefault(
            t,
            Problem(
                f.get("id") or row.default_id,
                t,
                boundary or BOUNDARIES["blank-line"],
                f.get("gold_answer") or f["answer"].rpartition("####")[2].strip(),
                {},
                row.origin,
            ),
        )
    return list(seen.values())
