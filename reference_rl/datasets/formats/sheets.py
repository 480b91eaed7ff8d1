"""CSV and TSV, gzipped or not, and Excel's workbooks. pandas reads the cells; this finds the table and its marks."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import extra, require
from ..options import Options
from ..roles import NUMBERS, assign, has_reward
from ..table import Chunk
from .texts import require_decoded, unpacked_from

NUMBER = {  # by its decimal mark. The other mark, a space or an apostrophe may group the thousands.
    ".": "[-+−]?([1-9][0-9]{0,2}(,[0-9]{2})*([, '’\xa0\u202f][0-9]{3})+|[0-9]*)([.][0-9]*)?([eE][-+]?[0-9]+)?",
    ",": "[-+−]?([1-9][0-9]{0,2}([. '’\xa0\u202f][0-9]{3})+|[0-9]*)(,[0-9]*)?([eE][-+]?[0-9]+)?",
}
MAY_BE_NUMBER = r"(?i)[-–—]|off|closed|nil|[-+]?\d[\d.,]* ?[a-z]{3}.*"  # other words mean that there is no reading
TOTAL = r"(?i)\W*(grand |sub)?(totals?|totaal|totale|sum|summe|somme|gesamt|average|avg|mean|mittelwert|min|max|std)\W*"


def chunks(path: Path, options: Options) -> Iterator:
    if ".xls" not in path.suffix.lower():
        for _, text in unpacked_from(path, options.columns.get("encoding")):
            yield from chunks_in(text, path, options)
        return
    extra("openpyxl")
    book = extra("pandas").read_excel(path, options.columns.get("sheet"), header=None, dtype=object)
    names = [name for name, sheet in book.items() if has_reward(sheet[:100].to_numpy(str).ravel(), options)]
    if len(names) > 1 and "sheet" not in options.columns:
        options.doubt("it has several sheets of data; to read one, or all", {"sheet": names[:1]}, {"sheet": names})
    for name in names or list(book)[:1]:
        # With an exponent, a fraction's point is beyond doubt. So only the cells of text are a matter of marks.
        sheet = book[name].map(lambda x: f"{x:.17e}" if isinstance(x, float) else x, "ignore")
        text = io.StringIO(sheet.to_csv(sep="\t", header=False, index=False))
        yield from chunks_in(text, f"{path}, sheet {name}", options)


def chunks_in(text: Any, source: Any, options: Options) -> Iterator:
    pd = extra("pandas")
    header, separator = header_in(list(islice(text, 100)), options)

    def read(**settings: Any) -> Any:
        text.seek(0)
        layout = {"sep": separator, "skiprows": header, "skipinitialspace": True, "skip_blank_lines": False}
        return pd.read_csv(text, **layout, low_memory=False, **settings)

    names = {name.strip(): name for name in read(nrows=0)}
    roles = assign(tuple(names), options)
    used = [names[name] for role in (*NUMBERS, "order") for name in roles.get(role, [])]
    ignored = dict.fromkeys(roles.get("ignore", []), ())  # their cells have no say in anything
    names = {name: x for name, x in names.items() if name not in ignored}
    for name in used:
        if f"{name}.1" in names:  # as pandas calls the second
            options.doubt(f"it has several columns called {name}: rename one, or to read the first", [f"{name}.1"])
    mark = options.columns.get("decimal") or decimal_mark(read, used, separator, options)

    for frame in read(decimal=mark, chunksize=32_768, dtype_backend="numpy_nullable"):
        require(isinstance(frame.index, pd.RangeIndex), f"line {header + 2} has more cells than the header")
        frame.index += header + 2  # the lines' numbers
        frame = frame[list(names.values())].dropna(how="all")
        for edge, rest in ((0, slice(1, None)), (-1, slice(-1))):  # a row of units, or a footer
            while len(frame) and not any(re.match(r"\W*\d(?!/[a-z])", str(x)) for x in frame.iloc[edge][used]):
                frame = frame[rest]
        if len(frame):
            for name, cell in frame.iloc[-1].items():
                if re.fullmatch(TOTAL, str(cell)):
                    options.doubt(
                        f"line {frame.index[-1]} is a total, by its column {name}: delete it; or if it is none", [name]
                    )
            columns = dict(frame.items())
            for x in used:
                columns[x] = with_points(columns[x], mark, x.strip() in roles.get("order", []), options)
            columns = {name: as_array(columns[x]) for name, x in names.items()}
            yield Chunk(columns | ignored, lambda row, lines=frame.index: f"{source}, line {lines[row]}")


def header_in(lines: list, options: Options) -> tuple:
    """Its index and separator. It names the reward, and what stands above it is a title."""
    require("".join(lines).strip(), "it is empty")
    require_decoded(lines[0])
    fits = {
        (index, separator): (sum(map(bool, cells)) > 2, has_reward(cells, options), -index)
        for separator in "\t;,|"
        for index, cells in enumerate(csv.reader(lines, delimiter=separator))
    }
    return max(fits, key=fits.__getitem__)


def decimal_mark(read: Any, names: list, separator: str, options: Options) -> str:
    """That of most numbers which only one mark can explain, as in 22,5. But 1,250 may be either."""
    for rows in (100, None):
        frame = read(nrows=rows, dtype=object, usecols=set(names))
        cells = {name: list(map(str.strip, column.dropna().unique())) for name, column in frame.items()}
        marked = [x for own in cells.values() for x in own if "e" not in x]
        points, commas = (sum(bool(re.fullmatch(NUMBER[mark], x)) for x in marked) for mark in ".,")
        if points != commas:
            return "." if points > commas else ","
    for name, own in cells.items():
        unclear = next((x for x in own if re.fullmatch(r"\W?[1-9]\d{0,2}[.,]\d{3}", x)), None)
        # Between commas, a point is for decimals, unless whole numbers stand beside those with three of them.
        if unclear and (separator != "," or "," in unclear or any(x.lstrip("-").isdigit() for x in own)):
            problem = f"column {name} holds {unclear}; to read its mark as for thousands, or as for decimals"
            mark = unclear[-4]
            options.doubt(problem, {"decimal": "," if mark == "." else "."}, {"decimal": mark})
            return mark
    return "."


def with_points(column: Any, mark: str, may_be_date: bool, options: Options) -> Any:
    """Writes the numbers in a column of text as Python reads them."""
    if column.dtype.kind in "biuf":
        return column
    column = column.astype("string").str.strip()
    if not may_be_date:
        for line, cell in column[column.str.fullmatch(MAY_BE_NUMBER, na=False)][:1].items():
            options.doubt(f"line {line}: in column {column.name}, {cell!r} may be a number: write that, or nothing")
        for line in column.index[column.isin([column.name])][:1]:
            options.doubt(f"line {line} repeats the header: put each recording in its own file")
    bare = column.str.replace(f"[^-−+0-9eE{mark}]", "", regex=True).str.replace(mark, ".").str.replace("−", "-")
    return column.mask(column.str.fullmatch(NUMBER[mark], na=False), bare).replace("", None)


def as_array(column: Any) -> np.ndarray:
    if column.dtype.kind not in "biuf":
        return column.to_numpy(object, na_value=None)
    return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy(column.dtype.numpy_dtype)
