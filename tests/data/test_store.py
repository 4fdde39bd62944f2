"""Data on disk reads back as it was written."""

import tempfile
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings

from prmtrain import InputError, Trace
from prmtrain.data.store import PACKS, ROWS, TRACES, Store
from prmtrain.packing.forest import build_pack
from tests.support.forests import encoded, forests


@pytest.mark.parametrize("count", [0, 1, 256, 600])
def test_traces_in_any_order_and_from_a_copy(count):
    traces = [
        Trace(f"P{n // 3}", ["ки", f"{n}"], ["neutral", n / 600], id=n, answer="4", correct=False, origin=f"line {n}")
        for n in range(count)
    ]
    store, copy = Store(TRACES, traces), tempfile.TemporaryFile()  # noqa: SIM115
    store.file.seek(0)
    copy.write(store.file.read())
    copy.flush()
    assert [*store.where([n % 5 == 0 for n in range(count)])] == traces[::5]
    for each in (store, Store(TRACES, file=copy)):
        assert (len(each), list(each), each[::-7]) == (count, traces, traces[::-7])
        assert [trace.origin for trace in each] == [trace.origin for trace in traces]
        with pytest.raises(IndexError):
            each[count]


@settings(max_examples=20)
@given(forests(3))
def test_rows_and_packs(rows):
    rows = encoded(rows, 3)
    for codec, items in [(ROWS, rows), (PACKS, [build_pack(rows), build_pack(rows[:1])])]:
        for got, expected in zip(Store(codec, items), items, strict=True):
            for field in fields(got):
                np.testing.assert_array_equal(getattr(got, field.name), getattr(expected, field.name), strict=True)


def test_labels_keep_their_types():
    (trace,) = Store(TRACES, [Trace("P", list("abcd"), [True, 1.0, 0.0, None])])
    assert repr(trace.labels) == "(True, 1.0, 0.0, None)"


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: PTH123, SIM115
    with pytest.raises(InputError, match="Set TMPDIR"):
        Store(TRACES, [Trace("P", ["a"])] * 300)
