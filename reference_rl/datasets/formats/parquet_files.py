"""Parquet, with a row for each step, through pyarrow."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..errors import extra, require, require_size
from ..table import Chunk, row_in


def chunks(path: Path, root: str) -> Iterator:
    file = extra("pyarrow.parquet").ParquetFile(path, buffer_size=2**16, pre_buffer=False)  # or it reads all at once
    is_packed = file.schema_arrow.names == ["item"]
    require(not is_packed, "it holds RLlib's packed episodes: record it with output_write_episodes=False")
    # Only the row groups' sizes are safe to ask for: on damaged metadata of a column, pyarrow aborts the process.
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    require_size(sum(max(x.total_byte_size, 4 * x.num_rows * x.num_columns) for x in groups))
    # partition_cols moves a column into folders called name=value. Those above the dataset's own do not count.
    partitions = dict(unquote(x).split("=", 1) for x in path.parent.relative_to(root).parts if "=" in x)
    first = 0
    for batch in file.iter_batches(32_768):
        columns = {name: np.full(len(batch), x) for name, x in partitions.items()} | arrays_of(batch)
        yield Chunk(columns, partial(row_in, path, first=first), {"are_shards": True})
        first += len(batch)
    require(first == file.metadata.num_rows, f"it is damaged: only {first} of its rows are left")


def arrays_of(batch: Any) -> dict:
    """An Arrow table's columns, without a Python object for each number. A struct's fields become name.field."""
    table = extra("pyarrow").table(batch)
    while (flat := table.flatten()).column_names != table.column_names:
        table = flat
    return {name: array_of(table[name].combine_chunks()) for name in table.column_names}


def array_of(column: Any) -> Any:
    values = column
    while hasattr(values, "value_lengths"):  # lists
        if values.null_count or len(values.value_lengths().unique()) > 1:
            return column.to_pylist()
        values = values.flatten()
    if values.null_count and hasattr(values, "dictionary"):
        return column.to_pylist()
    x = values.to_numpy(zero_copy_only=False)
    return x if values is column else x.reshape(len(column), -1)
