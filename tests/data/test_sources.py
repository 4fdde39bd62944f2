import gzip
import json

import datasets
import pytest
from huggingface_hub import constants

from prmtrain import InputError, read_traces
from tests.support import local_hub
from tests.support.rows import ROWS, write_parquet
from tests.support.tiny import parse_jsonl, write_jsonl

LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def content(traces):
    return [{"problem": t.problem, "steps": list(t.steps), "labels": list(t.labels)} for t in traces]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
        json.dumps(ROWS),
        "\n" + json.dumps(ROWS, indent=2) + "\n",
        "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
        "\n".join(line.replace(', "steps"', ',\n "steps"') for line in LINES),
    ],
    ids=["jsonl", "windows", "array", "indented-array", "indented-objects", "wrapped-objects"],
)
def test_json_containers_are_told_by_content(tmp_path, text):
    (tmp_path / "data").write_bytes(text.encode())
    traces = read_traces(tmp_path / "data")
    assert content(traces) == ROWS
    assert len({trace.id for trace in traces}) == 3


def test_parquet_rows_are_numbered(tmp_path):
    assert content(read_traces(write_parquet(tmp_path / "good.parquet", ROWS))) == ROWS
    with pytest.raises(InputError, match=r"bad.parquet, row 2: 2 steps but 1 labels"):
        read_traces(write_parquet(tmp_path / "bad.parquet", [ROWS[0], ROWS[1] | {"labels": [True]}]))


def test_a_glob_reads_files_in_order(tmp_path):
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": "P2", "completions": ROWS[2]["steps"], "labels": [True, False]}])
    write_jsonl(tmp_path / "a.jsonl", ROWS[:2])
    assert content(read_traces(tmp_path / "*.jsonl")) == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"{LINES[0]}\n\n{LINES[1][:20]}".encode(), "data, line 3: not valid JSON"),
        (f"{LINES[0]}\n".encode() + LINES[1].replace("\u2028", "").encode("latin-1"), "data, line 2: not UTF-8"),
        (f"[\n{LINES[0]},\n{{}}\n]".encode(), r"data, line 3 \(row 2\): no known format"),
        (f"[\n{LINES[0]}\n{LINES[1]}]".encode(), "data, line 3: not valid JSON"),
        (f"[{LINES[0]}".encode(), "data, line 1: not valid JSON"),
        (f"[{LINES[0]}]\n[{LINES[1]}]".encode(), "data, line 2: .*Text follows the array"),
        (b'{"problem": "P", "steps": ["a"], "labels": [true], "labels": [false]}', "'labels' is repeated"),
        (b'{"problem": ' + b"[" * 100_000, "nested too deeply"),
        (b"", "data is empty"),
        (b"[]", "data is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PAR1 cut off", "damaged Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, data, message):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_traces(tmp_path / "data")


def test_a_missing_file_gets_its_nearest_neighbour(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(InputError, match=r"no such file. Did you mean 'train.jsonl'"):
        read_traces(tmp_path / "trian.jsonl")


def test_skipping_names_and_counts_each_row(cli, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(["{oops", LINES[0], '{"problem": "P"}', LINES[1]]))
    result = cli("convert", path, "--on-invalid", "skip")
    assert [row["problem"] for row in parse_jsonl(result.out)] == ["P0", "P1"]
    assert all(part in result.err for part in ("line 1: not valid JSON", "line 3:", "invalid rows skipped: 2"))


def test_a_failed_convert_leaves_the_old_output(cli, tmp_path):
    output = tmp_path / "out" / "traces.jsonl"
    write_jsonl(output, ROWS[:1])
    before = output.read_bytes()
    result = cli("convert", write_jsonl(tmp_path / "rows.jsonl", [*ROWS, {}]), "--output", output)
    assert result.code == 2
    assert "rows.jsonl, line 4" in result.err
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == before


def test_a_folder_in_the_hub_layout(tmp_path):
    write_parquet(tmp_path / "set/data/train-00000-of-00001.parquet", ROWS[:2])
    write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", ROWS[2:])
    assert content(read_traces(tmp_path / "set")) == ROWS[:2]
    assert content(read_traces(tmp_path / "set", split="test")) == ROWS[2:]
    with pytest.raises(InputError, match="no split 'dev'; it has train, test"):
        read_traces(tmp_path / "set", split="dev")


def test_a_folder_of_compressed_files(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    assert content(read_traces(tmp_path / "set")) == ROWS


def test_files_that_a_folder_leaves_out_are_named(cli, tmp_path):
    write_jsonl(tmp_path / "set/train.jsonl", ROWS)
    write_jsonl(tmp_path / "set/more.jsonl", ROWS)
    notes = cli("convert", tmp_path / "set").err
    assert all(part in notes for part in ("the train split", "['more.jsonl']", "files dropped as in no split: 1"))


def test_output_is_strict_json_and_a_dash_is_standard_output(cli, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [ROWS[0] | {"level": float("nan")}])
    assert json.loads(cli("convert", path, "--output", "-").out)["level"] is None


def test_a_file_has_no_splits(tmp_path):
    with pytest.raises(InputError, match="is a file, so it has no split"):
        read_traces(write_jsonl(tmp_path / "rows.jsonl", ROWS), split="test")


@pytest.mark.parametrize(
    "arguments",
    [
        ("planning", "--generate", 1, "--split", "test"),
        ("planning", "problem.pddl", "--domain", "blocks", "--split", "test"),
        ("logic", "--generate", 1, "--subset", "main"),
    ],
)
def test_input_without_rows_has_no_splits(cli, arguments):
    pytest.importorskip("unified_planning" if arguments[0] == "planning" else "z3")
    assert f"{arguments[-2]} is for rows of data, and has no effect" in cli("label", *arguments).err


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real clients, with a local server as their only Hub."""
    write_jsonl(tmp_path / "set/train.jsonl", ROWS)
    with local_hub.serve({"local/gated": tmp_path / "set"}, gated=["local/gated"]) as address:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield


def test_each_fault_of_the_hub_has_its_remedy(hub, cli, monkeypatch):
    assert "it is gated. Ask for access" in cli("convert", "local/gated").err
    assert "the Hub has no such data set. Check the name" in cli("convert", "local/missing").err
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert "the Hub cannot be reached" in cli("convert", "local/gated").err
