"""JSON, gzipped, zipped or not: lines of rows or of batches, an array of rows, or an object of columns."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DatasetError, explained, extra, require, say
from ..options import SPELLINGS, Options
from ..table import Chunk, row_in
from .packed_arrays import unpacked
from .parquet_files import arrays_of
from .texts import require_decoded, unpacked_from

BLOCK_BYTES = 2**22
ARROW_BYTES = 2**20  # from this size on, a block of rows goes to pyarrow, which is many times quicker
RLLIB = ["obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "dones", "eps_id", "agent_index", "t"]


def chunks(path: Path, options: Options) -> Iterator:
    for name, text in unpacked_from(path, options.columns.get("encoding")):
        source = f"{path}:{name}" if path.suffix.lower() == ".zip" else path
        opening, first = next(filter(str.strip, text), "{}"), 1
        require_decoded(opening)
        text.seek(0)
        try:
            has_rows = is_row(json.loads(opening))
        except ValueError:
            with explained(ValueError, "its first line is not JSON, nor is the whole file"):
                value = json.load(text)
            yield from joined(items_in(value, source, 1, options))
        while lines := text.readlines(BLOCK_BYTES):
            numbered = {number: line for number, line in enumerate(lines, first) if line.strip()}
            first += len(lines)
            chunk = has_rows and sum(map(len, lines)) >= ARROW_BYTES and by_pyarrow(numbered, source)
            yield from [chunk] if chunk else joined(by_json(numbered, source, options))


def by_pyarrow(lines: dict, source: Any) -> Chunk | None:
    """None if pyarrow is missing, or fails, as for a word in a column of numbers."""
    with suppress(ValueError):
        library, text, numbers = extra("pyarrow.json"), "".join(lines.values()).encode(), np.array(list(lines))
        table = library.read_json(io.BytesIO(text), library.ReadOptions(block_size=len(text)))
        return Chunk(arrays_of(table), lambda row: f"{source}, line {numbers[row]}")
    return None


def by_json(lines: dict, source: Any, options: Options) -> Iterator:
    for number, line in lines.items():
        try:
            yield from items_in(json.loads(line), source, number, options)
        except json.JSONDecodeError as error:
            is_cut_off = not line.endswith("\n") and line.count("{") > line.count("}")  # as when a recorder is killed
            require(is_cut_off, f"line {number} is not JSON ({error})")
            say(f"{source} ends in half a line, line {number}, which is left out")


def is_row(value: Any) -> bool:
    """As opposed to a batch of columns: it does not say that it is one, and has a single number, or only text."""
    if not isinstance(value, dict) or is_rllib(value):
        return False
    kinds = {type(x[0] if isinstance(x, list) and len(x) == 1 else x) for x in value.values()}
    return bool(kinds & {int, float, bool}) or kinds == {str}


def is_rllib(value: dict) -> bool:
    return value.get("type") in ("SampleBatch", "MultiAgentBatch") or "policy_batches" in value


def items_in(value: Any, source: Any, line: int, options: Options) -> Iterator:
    """Chunks for large batches, and else single rows, each as its about, its place and its fields."""
    value = from_pandas(value) if isinstance(value, dict) and value and not is_rllib(value) else value
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        require(isinstance(item, dict), f"line {line} is not a JSON object, or an array of them")
        place = f"{source}, row {index}" if isinstance(value, list) else f"{source}, line {line}"
        if is_row(item):
            yield {}, place, flat(item)
            continue
        about = {"action_units": "rllib"} if is_rllib(item) else {}
        with explained((DatasetError, AttributeError), f"line {line}"):
            batch, *others = item.get("policy_batches", {"": item}).values()
            require(not others, "it holds several policies: keep only one")
            if about and not options.columns.keys() & SPELLINGS:  # its many other columns are slow to unpack
                batch = {key: x for key, x in batch.items() if key in RLLIB and (key != "t" or "eps_id" in batch)}
            fields = {key: unpacked(x) for key, x in flat(batch).items()}
        columns = {key: x for key, x in fields.items() if isinstance(x, list | np.ndarray)}
        lengths = set(map(len, columns.values()))
        if about and isinstance(fields.get("rewards"), int | float):  # a single step
            yield about, place, fields
        elif len(lengths) == 1 and max(lengths) < 20:
            for row, cells in enumerate(zip(*columns.values(), strict=True)):
                yield about, row_in(place, row), dict(zip(columns, cells, strict=True))
        else:
            yield Chunk(columns, partial(row_in, place), about)


def from_pandas(value: dict) -> Any:
    """What DataFrame.to_json writes, by its orient, as rows or as columns. Any other object stays."""
    if value.keys() >= {"columns", "data"}:  # split
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if value.keys() == {"schema", "data"}:  # table
        return value["data"]
    if not all(isinstance(x, dict) for x in value.values()):
        return value
    if all(map(str.isdigit, value)):  # index
        return list(value.values())
    return {key: list(x.values()) for key, x in value.items()}  # columns


def joined(items: Any) -> Iterator:
    """Neighbouring rows make one chunk."""
    for are_chunks, group in groupby(items, lambda item: isinstance(item, Chunk)):
        if are_chunks:
            yield from group
        else:
            abouts, places, rows = zip(*group, strict=True)
            names = dict.fromkeys(key for row in rows for key in row)
            yield Chunk({key: [row.get(key) for row in rows] for key in names}, places.__getitem__, abouts[0])


def flat(value: dict, prefix: str = "") -> dict:
    """A nested object's fields become name.field."""
    fields: dict = {}
    for key, x in value.items():
        fields |= flat(x, f"{prefix}{key}.") if isinstance(x, dict) else {prefix + key: x}
    return fields
