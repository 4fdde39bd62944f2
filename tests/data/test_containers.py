"""Every container and every way of saving a file gives the clean file's traces, or a message that names the cause."""

import bz2
import csv
import gc
import gzip
import io
import json
import lzma
import os
import random
import sys
import tempfile
import threading
import tracemalloc
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prmtrain import InputError, Trace, read_traces
from prmtrain.data.containers import cells, json_text, table
from prmtrain.data.rows import file_rows
from tests.support.tiny import parse_jsonl, write_jsonl

ROWS = [
    {"id": "007", "problem": "42", "steps": ["it's a\u2028b", 'é, "q";\t\\frac\n😀'], "labels": [True, False]},
    {"id": "b", "problem": 'Is [0, 1] "closed",\nor not?', "steps": ["a", "b", "c"], "labels": [True, True, False]},
    {"id": "c", "problem": "[1, 2]", "steps": ["array(x)", "nan"], "labels": [False, False]},
]
for row, answer in zip(ROWS, ["1.50", "[0,1]", "True"], strict=True):
    row["gold_answer"] = answer
CLEAN = [Trace(**row) for row in ROWS]


def as_table(cell=json.dumps, **options):
    rows = [{key: cell(value) if isinstance(value, list) else value for key, value in row.items()} for row in ROWS]
    return pandas.DataFrame(rows).to_csv(**{"index": False, "lineterminator": "\n", **options})


def as_arrow(write, rows=ROWS):
    write(pyarrow.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {
    "jsonl": JSONL,
    "array": json.dumps(ROWS, ensure_ascii=False, indent=1) + "\n",
    "objects": "".join(json.dumps(row, indent=2) for row in ROWS) + "\n",
    "csv": as_table(),
    "tsv": as_table(sep="\t"),
    "semicolons": "sep=;\n" + as_table(sep=";", quoting=csv.QUOTE_ALL),
    "pandas": as_table(list, index=True),
    "numpy": as_table(np.array),
    "numpy-objects": as_table(lambda items: np.array(items, dtype=object)),
}
PARQUET = as_arrow(pyarrow.parquet.write_table)
SAVED = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text[:50].encode("utf-8-sig")) + gzip.compress(text[50:].encode()),
    "zstd": lambda text: pyarrow.compress(text.encode("utf-16"), "zstd", asbytes=True),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\x04\0\0\0size" + pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="data", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_traces(tmp_path / name, **options)

    return read


def rows_of(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data")).write_bytes(data)
        return list(file_rows(path, "data"))


@pytest.mark.parametrize("container", TEXTS)
def test_varied_copies_give_the_clean_traces(read, container):
    for way, save in SAVED.items():
        assert read(save(TEXTS[container])) == CLEAN, way


def test_compression_is_told_by_content_and_not_by_suffix(read):
    assert read(JSONL, "data.jsonl.gz") == read(SAVED["xz"](JSONL), "data.jsonl.gz") == CLEAN


@pytest.mark.parametrize("form", ["{}\n", "[{}]", "{}{}"])
def test_what_python_writes_as_json_is_read(form):
    fields = {"nan": float("nan"), "inf": float("-inf"), "large": 10**30, "half": "\ud800 x", "pair": "😀"}
    text = json.dumps(fields, indent=None if form.endswith("\n") else 1)
    assert {repr(row.fields) for row in rows_of(form.format(text, text).encode())} == {repr(fields)}


def test_a_bad_row_of_an_array_is_skipped(read):
    bad = b'[{"a": 1, "a": 2},\n{"a": "\xff"},'
    assert read(bad + TEXTS["array"][1:].encode(), on_invalid="skip") == CLEAN


def test_a_carriage_return_in_a_cell_is_text_and_before_a_line_end_is_no_line(read):
    assert read("problem,steps\n\"a\r\nb\rc\",['x']\n")[0].problem == "a\r\nb\rc"
    assert [trace.id for trace in read('{"problem": "P", "steps": ["a"]}\r\r\n' * 2)] == ["data:1", "data:2"]


def test_a_comma_in_the_name_of_a_column_is_no_separator(read):
    assert read("problem;steps;score (a, b)\nP;['a', 'b'];1\n")[0].extra == {"score (a, b)": 1}


def test_a_long_cell_is_read_and_the_limit_of_csv_is_left_as_it_was(read):
    limit = csv.field_size_limit(1000)
    assert len(read(f"problem,steps\n{'P' * 2**18},['a']\n")[0].problem) == 2**18
    assert csv.field_size_limit(limit) == 1000


def test_arrow_containers(read):
    assert read(PARQUET) == read(as_arrow(pyarrow.feather.write_feather)) == CLEAN


def test_joined_files(read):
    for text in (JSONL, TEXTS["csv"], TEXTS["objects"]):
        assert read(text.encode("utf-8-sig") * 2) == CLEAN * 2


def test_tables_as_people_type_them(read):
    assert read(as_table(lineterminator="\r")) == read(as_table(lineterminator="\r\r\n")) == CLEAN
    (trace,) = read('instruction, responses, next_response, rating, is_preferred_response\n1, [], "2, 3", -1, True\n')
    assert (trace.problem, trace.steps, trace.labels) == ("1", ("2, 3",), (False,))


def test_a_stated_column_of_text_stays_text(read):
    (trace,) = read('body,steps,level\n3.0,"[""a""]",3\n', columns={"problem": "body"})
    assert (trace.problem, trace.extra, trace.id) == ("3.0", {"level": 3}, "data:1")


def test_a_saved_data_set(tmp_path):
    mixed = [ROWS[0] | {"labels": ["neutral", 0.25]}, *ROWS[1:]]
    train = datasets.Dataset.from_list(mixed, on_mixed_types="use_json")
    datasets.DatasetDict(train=train, test=train.select([2, 1])).save_to_disk(tmp_path, num_shards={"train": 2})
    assert read_traces(tmp_path) == [Trace(**row) for row in mixed]
    assert read_traces(tmp_path, split="test") == read_traces(tmp_path / "test") == CLEAN[:0:-1]
    with pytest.raises(InputError, match=r"no split 'tset'; it has train, test\. Did you mean 'test'"):
        read_traces(tmp_path, split="tset")
    with pytest.raises(InputError, match="one saved data set, so it has no split"):
        read_traces(tmp_path / "test", split="test")
    (tmp_path / "train/state.json").write_text("{")
    with pytest.raises(InputError, match="damaged saved data set"):
        read_traces(tmp_path)


def test_a_folder_of_tables(tmp_path):
    (tmp_path / "train.csv").write_text(TEXTS["numpy"], encoding="utf-8")
    assert read_traces(tmp_path) == CLEAN


@pytest.mark.parametrize("data", [JSONL.encode(), SAVED["zstd"](TEXTS["tsv"]), PARQUET], ids=range(3))
def test_standard_input(cli, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert parse_jsonl(cli("convert", "-").out) == [trace.to_dict() for trace in CLEAN]
    assert read_traces("-") == CLEAN  # as a recipe that names it twice does
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "cannot share standard input" in cli("convert", "-").err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_looked_through_for_the_meaning_of_zero(tmp_path, monkeypatch):
    rows = [{"problem": "P" * 1000, "steps": ["a"], "labels": [label]} for label in [0] * 200 + [-1, 1]]
    data = write_jsonl(tmp_path / "rows.jsonl", rows).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert [trace.labels[0] for trace in read_traces(pipe)] == ["neutral"] * 200 + [False, True]
    gc.collect()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pipe", "rows.jsonl"]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[ 1 -1  0]", [1, -1, 0]),
        ("[1.  0.5 1.e-05]", [1.0, 0.5, 1e-5]),
        ("[np.float64(0.5), np.True_, None]", [0.5, True, None]),
        (
            "[{'a': array(['x', 'y'], dtype=object), 'b': array([], dtype='<U1')}\n {}]",
            [{"a": ["x", "y"], "b": []}, {}],
        ),
        ("TRUE", True),
        (" ", None),
        ("['a'] is, well ... wrong", "['a'] is, well ... wrong"),
        *((text, text) for text in ("007", "[0,5 0,7]", "['a' 'b', 'c']", "[1-1]", r"['\sqrt']", "[open('x')]", "[a]")),
    ],
)
def test_cells(cell, value):
    assert cells.any_value(cell) == value


_PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
_VALUES = st.recursive(_PLAIN, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@settings(max_examples=30)
@given(st.lists(_VALUES, max_size=3), st.lists(st.text(st.characters(min_codepoint=1)), min_size=1, max_size=4))
def test_a_cell_comes_back_as_python_or_numpy_printed_it(values, texts):
    assert cells.any_value(repr(values)) == values
    assert cells.text_value(str(np.array(texts, dtype=object))) == texts


@settings(max_examples=40)
@given(st.lists(_VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_array_is_the_same_wherever_its_blocks_end(values, indent, block):
    text = json.dumps(values, indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_BLOCK", block)
        assert [row.fields for row in rows_of(f"[\n{text[1:]}".encode())] == values


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\ufeff\n<!DOCTYPE html>\n<html>", "is an HTML or XML page.*raw address"),
        ("404: Not Found", "server's error message.*download it again"),
        ('{"error":"Invalid username or password."}\n', "server's error message"),
        (JSONL[:-9], "line 3: .*was cut off. Download or write it again"),
        (JSONL.encode()[: JSONL.encode().index("😀".encode()) + 2], "line 1: .*was cut off"),
        (JSONL[:-9] + "\n", "line 3: .*ends before the row does"),
        (TEXTS["array"][:-30], "was cut off"),
        (TEXTS["csv"][:-15], "line 5: a quotation mark is not closed, or .*cut off"),
        (TEXTS["csv"][:-6], r"line 5 \(row 3\): the row has 4 cells for 5 columns: .*cut off"),
        (gzip.compress(JSONL.encode())[:-12], "damaged compressed file, or was cut off"),
        (SAVED["zstd"](JSONL)[:-12], "damaged compressed file, or was cut off"),
        *((SAVED[way](JSONL)[:40] + b"\xff" * 400, "damaged compressed") for way in ("gzip", "zstd", "bzip2", "xz")),
        (TEXTS["array"].replace("}\n]", "},\n]"), r"not valid JSON: Expecting value at '\]"),
        (JSONL.encode("utf-16")[:-1], "damaged or cut off"),
        (PARQUET[:-12], "damaged Parquet file, or was cut off"),
        (gzip.compress(PARQUET), "compressed Parquet file. Unpack"),
        (b"PK\x03\x04..[Content_Types].xml", "damaged or locked workbook"),
        (b"\x80\x04pickled", "pickle, which could run code"),
        (" \n\n", "is empty.*Check the download"),
        ("problem,steps\n,\n", "is empty"),
        (JSONL.replace("}\n", "}"), "a second object starts at column"),
        ("problem,labels,labels\n", "line 1: the column 'labels' is repeated"),
        ("problem,steps\nP,['a', 'b']\n", "line 2.*3 cells, but the header names 2"),
        ("problem,steps,\nP,['a'],x\n", "column 3 holds 'x', but has no name"),
        ('problem,steps\n"P" and Q,[]\n', "line 2: not valid CSV"),
        ("problem,steps\né,['a']\n".encode("latin-1"), "line 2.*not UTF-8"),
        (f"problem,steps,labels\nP,['a'],{np.ones(2000)}\n", "'labels', numpy shortened the list"),
    ],
    ids=lambda value: "",
)
def test_each_fault_has_its_message(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_a_damaged_copy_is_read_or_refused(read):
    """Seeded fuzzing: any other exception than InputError fails the test."""
    rng, outcomes = random.Random(0), Counter()
    seeds = [*map(str.encode, TEXTS.values()), *(save(JSONL) for save in SAVED.values()), PARQUET]
    noise = [
        b"",
        b"\0",
        b"\n",
        b"\r",
        b'"',
        b"'",
        b"\\",
        b",",
        b"[",
        b"]",
        b"{",
        b"}",
        b"\xff",
        b"\\ud800",
        b"9" * 5000,
    ]
    for _ in range(int(os.environ.get("PRMTRAIN_FUZZ", 600))):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 8, 10**6])] = rng.choice([*noise, rng.randbytes(1), data[:at]])
        try:
            outcomes[bool(read(bytes(data), on_invalid="skip"))] += 1
        except InputError:
            outcomes[False] += 1
    assert min(outcomes[True], outcomes[False]) > 50


def nested(depth):
    return "[" * depth + "1" + "]" * depth


@pytest.mark.parametrize("form", ['{{"a": {}}}\n', '[{{"a": {}}}]', '{{"a": {}, "b": "\\ud800"}}'], ids=range(3))
def test_the_limit_on_depth(form):
    assert rows_of(form.format(nested(199)).encode())[0].error is None
    assert "limit is 200 levels" in rows_of(form.format(nested(200)).encode())[0].error


@pytest.mark.parametrize(
    "data", [nested(10**5), f"a,b\n1,{nested(10**5)}", f"a,b\n1,['x' {nested(10**5)}]"], ids=range(3)
)
def test_great_depth_is_no_recursion_error(read, data):
    with pytest.raises(InputError, match="nested too deeply"):
        read(data)


def test_long_traces_and_many_samples_are_evaluated(evaluate):
    steps = range(5000)
    long = {"problem": "L", "steps": [*map(str, steps)], "labels": [n % 2 == 0 for n in steps]}
    assert evaluate([long | {"step_scores": [0.9 - n % 2 / 2 for n in steps]}]).at("step_level.auroc") == 1
    wide = [{"problem": "W", "steps": [str(n)], "step_scores": [n / 2000], "correct": n >= 1500} for n in range(2000)]
    curve = evaluate(wide).at("best_of_n.min")
    assert (curve["1"], curve["2000"]) == pytest.approx((0.25, 1))


def test_the_limit_on_steps(read):
    assert len(read(json.dumps({"problem": "P", "steps": ["a"] * 50_000}))[0].steps) == 50_000
    with pytest.raises(InputError, match="line 1: there are 50,001 steps, and the limit is 50,000"):
        read(json.dumps({"problem": "P", "steps": ["a"] * 50_001}))


@pytest.fixture
def small_limits(monkeypatch):
    for module in (json_text, table):
        monkeypatch.setattr(module, "MOST_ROW_CHARACTERS", 2**16)
    monkeypatch.setattr(json_text, "_BLOCK", 2**10)


@pytest.mark.parametrize(
    ("start", "then"),
    [('{"problem": "', "a"), ('[{"problem": "', "a"), ('{\n"steps": [', '"a",\n'), ("a,b\n1,", "a"), ("[", " ")],
)
def test_a_row_without_an_end_is_refused(small_limits, read, start, then):
    with pytest.raises(InputError, match=r"line \d: the row is larger than the limit"):
        read(start + then * 2**18)


def test_a_large_row_is_skipped(small_limits, read):
    large = ROWS[0] | {"problem": "P" * 2**18}
    assert read(f"{json.dumps(large)}\n{JSONL}", on_invalid="skip") == CLEAN


def test_a_small_file_cannot_unpack_into_all_the_memory(read):
    bomb = b"".join(pyarrow.compress(part, "zstd", asbytes=True) * n for part, n in [(b'{"', 1), (b"a" * 2**24, 1000)])
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 1: the row is larger than the limit of 64 MiB"):
            read(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()
