"""How a step's items are dealt to ranks."""

from hypothesis import given
from hypothesis import strategies as st

from prmtrain.training.steps import StepLoader, passes_per_step

SIZES = st.lists(st.integers(1, 5000), min_size=1, max_size=60)


def dealt(loader, count):
    """By step, then by rank: the items that the rank computes."""
    per_rank = [list(loader.passes(rank, count)) for rank in range(count)]
    width = passes_per_step(loader.per_step, loader.per_pass, count)
    assert {len(passes) for passes in per_rank} == {loader.steps * width}
    return [
        [[item for own in passes[start : start + width] for item in own.items] for passes in per_rank]
        for start in range(0, loader.steps * width, width)
    ]


@given(sizes=SIZES, per_step=st.integers(1, 20), per_pass=st.integers(1, 3), count=st.integers(1, 9))
def test_steps_do_not_depend_on_the_ranks_and_hold_each_item_once(sizes, per_step, per_pass, count):
    loader = StepLoader(sizes, dict, per_step, per_pass, seed=3)
    alone, shared = ([sorted(sum(step, [])) for step in dealt(loader, n)] for n in (1, count))  # noqa: RUF017
    assert alone == shared
    assert sorted(item for step in shared for item in step) == list(range(len(sizes)))
    assert all(0 < len(step) <= per_step for step in shared)


@given(sizes=SIZES, per_step=st.integers(1, 40), count=st.integers(2, 9))
def test_no_rank_has_more_than_one_pack_of_extra_work(sizes, per_step, count):
    for step in dealt(StepLoader(sizes, dict, per_step), count):
        loads = [sum(sizes[item] for item in share) for share in step]
        assert max(loads) - min(loads) <= max(sizes[item] for share in step for item in share)


def test_each_epoch_has_its_own_order():
    orders = [dealt(StepLoader([1] * 20, dict, 2, epoch=epoch), 1) for epoch in (0, 1, 0)]
    assert orders[0] == orders[2] != orders[1]
