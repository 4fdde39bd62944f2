"""Parquet, and the Arrow files that `datasets` saves. Both are read a few rows at a time."""

from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from prmtrain.data.containers.base import FETCH_AGAIN, MOST_ROW_BYTES, TOO_LARGE, Row
from prmtrain.errors import InputError, brief, first_line

_MOST_BATCH_ROWS = 1024
_BATCH_BYTES = 2**30  # at worst, since one stored value may stand in every row


def arrow_rows(stream: IO[bytes], name: str, kind: str) -> Iterator[Row]:
    """`kind` is "Parquet" or "Arrow"."""
    number = 0
    try:
        schema, batches = _parquet(stream, name) if kind == "Parquet" else _ipc(stream)
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"{name}: a column is repeated among {brief(schema.names)}.")
        decode = _decoder(schema)
        for batch in batches:
            batch.validate(full=True)
            for at in range(len(batch)) if batch.nbytes > MOST_ROW_BYTES else ():
                if batch.slice(at, 1).nbytes > MOST_ROW_BYTES:
                    raise InputError(f"{name}, row {number + at + 1}: {TOO_LARGE}.")
            for at in range(0, len(batch), _MOST_BATCH_ROWS):
                for fields in batch.slice(at, _MOST_BATCH_ROWS).to_pylist():
                    yield Row(decode(fields), name, number := number + 1, "row")
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        said = first_line(error).removesuffix(".")
        raise InputError(f"{name} is a damaged {kind} file, or was cut off ({said}). {FETCH_AGAIN}.") from None


def _parquet(stream: IO[bytes], name: str) -> tuple[Any, Iterator[Any]]:
    """Sizes are judged from the file's index, before anything is unpacked."""
    file, first, largest = pyarrow.parquet.ParquetFile(stream), 1, 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        size = group.total_byte_size  # asking for a damaged column's own figures would abort the process
        if size > MOST_ROW_BYTES * max(group.num_rows, 1):
            raise InputError(f"{name}, row {first} or one soon after it: {TOO_LARGE}.")
        first, largest = first + group.num_rows, max(largest, size)
    return file.schema_arrow, file.iter_batches(min(max(_BATCH_BYTES // largest, 1), _MOST_BATCH_ROWS))


def _ipc(stream: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file:
        return (reader := pyarrow.ipc.open_stream(stream)).schema, iter(reader)
    reader = pyarrow.ipc.open_file(stream)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _decoder(schema: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """`datasets` stores a field of mixed types, as our labels are, as JSON text."""
    if not (names := [field.name for field in schema if "arrow.json" in str(field.type)]):
        return lambda fields: fields
    from datasets import Features

    features = Features.from_arrow_schema(pyarrow.schema(map(schema.field, names)))
    return lambda fields: fields | features.decode_example({name: fields[name] for name in names})
