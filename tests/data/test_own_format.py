"""A format that is defined outside the package, and the errors for one that is defined wrongly."""

import pytest

from prmtrain import Format, InputError, read_traces
from prmtrain.config.registry import FORMATS

ROW = {"Answer": "Q", "myLines": ["a", "b"], "grades": [1, 0], "topic": "t"}


@pytest.fixture(autouse=True)
def forget_the_formats_of_a_test(monkeypatch):
    FORMATS.names()
    monkeypatch.setattr(FORMATS, "_classes", dict(FORMATS._classes))


def read_graded(self, row):
    return [self.trace(row, self.problem(row, "Answer"), self.steps(row, "myLines"), self.labels(row))]


def define(**changes):
    given = {"name": "graded", "fields": ("grades", "myLines", "Answer"), "label_field": "grades", "read": read_graded}
    return type("Graded", (Format,), {key: value for key, value in (given | changes).items() if value is not None})


def test_it_is_detected_or_named_whatever_the_order_and_spelling_of_its_fields():
    define()
    (trace,) = read_traces([ROW])
    assert (trace.problem, trace.steps, trace.labels, trace.extra) == ("Q", ("a", "b"), (True, False), {"topic": "t"})
    assert read_traces([ROW], format="graded") == [trace]
    assert read_traces([{"answer": "Q", "My Lines": ["a", "b"], "GRADES": [1, 0], "topic": "t"}]) == [trace]


def test_its_labels_are_on_the_scale_of_the_source():
    define()
    assert [trace.labels for trace in read_traces([ROW, ROW | {"grades": [1, -1]}])] == [
        (True, "neutral"),
        (True, False),
    ]


def test_it_may_have_a_constructor_of_its_own():
    define(__init__=lambda self: setattr(self, "seen", []))
    assert len(read_traces([ROW])) == 1


def test_its_bad_rows_are_named_or_skipped():
    define()
    rows = [ROW, ROW | {"myLines": 3}]
    with pytest.raises(InputError, match="row 2: 'myLines' must be a list"):
        read_traces(rows)
    assert len(read_traces(rows, on_invalid="skip")) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": None}, "needs a name"),
        ({"fields": None}, "needs a tuple of field names"),
        ({"fields": "grades"}, "needs a tuple of field names.*not 'grades'"),
        ({"read": None}, "needs a method `read"),
        ({"label_field": "marks"}, "'marks', which is not among its `fields`"),
        ({"label_field": None}, "must set `label_field`"),
        ({"read": lambda self, row: read_graded(self, row)[0]}, "must return a list of Traces"),
        ({"read": lambda self, row: [row.fields]}, "must return a list of Traces"),
    ],
)
def test_a_mistake_in_the_class_is_named_and_never_skipped(changes, message):
    with pytest.raises(TypeError, match=f"Graded.*{message}"):
        define(**changes)
        read_traces([ROW], on_invalid="skip")


def test_an_error_in_its_code_names_the_row():
    define(read=lambda self, row: row.fields["missing"])
    with pytest.raises(KeyError, match="row 1"):
        read_traces([ROW])


def test_it_cannot_take_the_name_of_one_of_ours():
    with pytest.raises(InputError, match="one of prmtrain's own"):
        define(name="trl")
