from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prmtrain.packing.forest import build_pack, filler_pack, single_trace
from prmtrain.packing.plan import make_packs
from tests.support.forests import encoded, forests


def visible(pack, token):
    return [j for j in range(token + 1) if token < pack.subtree_end[j]]


def row(*ids):
    return list(ids), [(len(ids) - 1, True, 1.0)]


def test_layout_of_a_small_forest():
    rows = [row(7, 8, 9), row(5), ([7, 8], [(1, False, 2.0)]), ([7, 8, 3, 4], [(1, 0.75, 1.0), (3, True, 1.0)])]
    pack = build_pack(encoded(rows))
    assert pack.input_ids.tolist() == [5, 7, 8, 3, 4, 9]
    assert pack.position_ids.tolist() == [0, 0, 1, 2, 3, 2]
    assert pack.subtree_end.tolist() == [1, 6, 6, 5, 5, 6]
    assert pack.marker_index.tolist() == [0, 2, 4, 5]
    assert pack.target_mass.tolist() == [[0, 1], [2.25, 0.75], [0, 1], [0, 1]]
    assert sorted(pack.owners.tolist()) == [[0, 0, 3], [1, 0, 0], [2, 0, 1], [3, 0, 1], [3, 1, 2]]


@given(
    rows=forests(),
    layout=st.sampled_from(["tree", "rows", "prefixes"]),
    max_tokens=st.integers(1, 60),
    fill=st.booleans(),
)
def test_every_label_is_packed_once_and_sees_only_its_own_history(rows, layout, max_tokens, fill):
    traces = encoded(rows)
    packs = [*make_packs(traces, [ids[0] for ids, _ in rows], layout=layout, max_tokens=max_tokens, fill=fill)]
    seen = Counter()
    for pack in packs:
        assert len(pack.input_ids) <= max(max_tokens, pack.position_ids.max() + 1)
        for trace, step, marker in pack.owners:
            seen[trace, step] += 1
            ids, steps = rows[trace]
            path = visible(pack, pack.marker_index[marker])
            assert pack.input_ids[path].tolist() == ids[: steps[step][0] + 1]
            assert pack.position_ids[path].tolist() == list(range(len(path)))
    assert seen == Counter((trace, step) for trace, (_, steps) in enumerate(rows) for step in range(len(steps)))
    np.testing.assert_allclose(
        sum(pack.target_mass.sum(axis=0) for pack in packs), sum(t.target_mass.sum(axis=0) for t in traces), rtol=1e-5
    )


@given(rows=forests())
def test_each_distinct_prefix_is_one_token(rows):
    prefixes = {tuple(ids[:length]) for ids, _ in rows for length in range(1, len(ids) + 1)}
    assert len(build_pack(encoded(rows)).input_ids) == len(prefixes)


def test_a_bushy_tree_larger_than_a_pack_is_split():
    rows = [row(1, 2, 3, leaf) for leaf in range(10, 20)]
    packs = make_packs(encoded(rows), ["p"] * 10, layout="tree", max_tokens=8)
    assert [len(pack.input_ids) for pack in packs] == [8, 8]


def test_filling_makes_fewer_and_fuller_packs_of_the_same_labels():
    rng = np.random.default_rng(0)
    problems = np.repeat(np.arange(300), 10).tolist()
    rows = encoded([row(*[problem] * 7, *rng.integers(99, size=rng.integers(10, 90))) for problem in problems])
    loose, full = ([*make_packs(rows, problems, layout="tree", max_tokens=200, fill=fill)] for fill in (False, True))
    sizes = [[len(pack.input_ids) for pack in packs] for packs in (loose, full)]
    assert len(full) < len(loose) and np.mean(sizes[0]) < 0.93 * 200 < 0.97 * 200 < np.mean(sizes[1])
    assert max(sizes[1]) <= 200
    assert sorted(np.concatenate([pack.owners[:, 0] for pack in full])) == list(range(3000))


def test_capped_branches_put_more_problems_in_a_pack():
    problems = np.repeat(np.arange(8), 40).tolist()
    rows = encoded([row(problem, problem, 100 + at) for at, problem in enumerate(problems)])

    def problems_in_a_pack(cap):
        packs = make_packs(rows, problems, layout="tree", max_tokens=42, branch_tokens=cap)
        return np.mean([len({problems[trace] for trace in pack.owners[:, 0]}) for pack in packs])

    assert problems_in_a_pack(None) == problems_in_a_pack(99) == 1
    assert problems_in_a_pack(10) > 3


def test_a_common_opening_is_paid_for_once_per_pack():
    rows = [row(*[9] * 20, problem, problem) for problem in range(10, 20)]
    packs = make_packs(encoded(rows), range(10), layout="tree", max_tokens=30)
    assert [len(pack.input_ids) for pack in packs] == [30, 30]


def test_deep_and_wide_trees_do_not_recurse():
    deep = [(list(range(5000)), [(at, True, 1.0) for at in range(5000)])]
    wide = [row(0, 10_000 + leaf) for leaf in range(2000)]
    (pack,) = make_packs(encoded(deep + wide), ["p"] * 2001, layout="tree", max_tokens=7000)
    assert len(pack.input_ids) == len(pack.marker_index) == 7000


def test_a_filler_holds_a_marker_and_no_weight():
    filler = filler_pack(build_pack(encoded([row(1, 2, 3)])))
    assert (len(filler.input_ids), len(filler.marker_index), len(filler.owners), filler.target_mass.sum()) == (
        1,
        1,
        0,
        0,
    )


@given(forests())
def test_a_trace_can_be_taken_out_of_its_pack(rows):
    traces = encoded(rows)
    pack = build_pack(traces)
    for trace in traces:
        got, expected = single_trace(pack, trace.trace), build_pack([trace.select(slice(None))])
        for name in ("input_ids", "position_ids", "subtree_end", "marker_index", "owners"):
            assert getattr(got, name).tolist() == getattr(expected, name).tolist()
