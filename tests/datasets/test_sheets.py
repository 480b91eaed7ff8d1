"""However a spreadsheet saves a log, it gives the same numbers, or a refusal that shows the option."""

import json
from datetime import time
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from refusals import remedies

from reference_rl import datasets

NAMED = {"obs": ["stock"], "action": ["ordered"], "reward": ["profit"]}
STOCK, PROFIT = [1250, 980, 1430, 12_000, 7], [1250.75, -120.5, 3, -1310.25, 0.5]
LOG = pd.DataFrame({"Date": pd.date_range("2026-03-13", periods=5), "stock": STOCK, "ordered": 4, "profit": PROFIT})


def read(path, columns=NAMED):
    arrays = datasets.read([path], json.dumps(columns))
    return arrays["observations"][:, 0].tolist(), arrays["rewards"].tolist()


def spelled(log, thousands, decimal):
    marks = str.maketrans({",": thousands, ".": decimal})
    return log.assign(**{name: [f"{x:,}".translate(marks) for x in log[name]] for name in ("stock", "profit")})


def write(log, **options):
    log.to_csv("log.csv", index=False, **options)
    return "log.csv"


CLEAN = STOCK[:-1], PROFIT[:-1]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("marks", [(",", "."), (".", ","), (" ", ","), ("\u202f", ","), ("'", "."), ("", ",")])
def test_one_clear_number_settles_the_marks(marks, separator):
    assert read(write(spelled(LOG, *marks), sep=separator)) == CLEAN


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("mark", ".,")
def test_a_mark_that_may_be_either_is_refused(mark, separator):
    path = write(spelled(LOG.assign(profit=5), mark, "").assign(version="2.5"), sep=separator)
    thousands, decimals = remedies(lambda: read(path), f"column stock holds 1{mark}250")
    assert read(path, thousands)[0] == STOCK[:-1]
    assert read(path, decimals)[0] == np.float32([1.25, 980, 1.43, 12]).tolist()


def test_a_mark_far_down_the_file_counts():
    log = pd.DataFrame({"step": range(1100), "stock": range(1100), "ordered": 4, "profit": 5})
    path = write(spelled(log, ".", ","), sep=";")
    assert read(path, remedies(lambda: read(path), "column stock holds 1.000")[0])[0] == list(range(1099))


def test_three_decimals_throughout_are_decimals_between_commas():
    log = LOG.assign(stock=np.arange(5) + 1.125, profit=2.5)
    assert read(write(log, float_format="%.3f")) == (log.stock[:-1].tolist(), [2.5] * 4)


@pytest.mark.parametrize(
    "spelling", ["%Y%m%d", "%y/%m/%d", "%d.%m.%y", "%a %d/%m/%Y", "%A, %B %d, %Y", "%d %b %Y", "%F %T UTC"]
)
def test_dates_run_on_over_the_end_of_a_month(spelling):
    log = LOG.assign(Date=pd.date_range("2026-03-29", periods=5))
    assert read(write(log, date_format=spelling)) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding):
    path, columns = write(LOG.rename(columns={"stock": "Vorräte"}), encoding=encoding), NAMED | {"obs": "Vorräte"}
    with pytest.raises(datasets.DatasetError, match='"encoding"'):
        read(path, columns)
    assert read(path, columns | {"encoding": encoding}) == CLEAN


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("line 7 is a total", pd.concat([LOG.assign(note=""), LOG[:1].assign(note="Total")]).drop(columns="Date")),
        ("line 4: in column ordered, '-' may be a number", LOG.assign(ordered=[4, 4, "-", 4, 4])),
        ("'OFF' may be a number", LOG.assign(ordered=[4, 4, "OFF", 4, 4])),
        ("'3 EUR' may be a number", LOG.assign(profit=[4, 4, "3 EUR", 4, 4])),
        ("several columns called stock", pd.concat([LOG, LOG.stock + 1], axis=1)),
        ("line 3: column profit holds '12,34,5'", LOG.assign(profit=[0.5, "12,34,5", 1, 1, 1])),
    ],
)
def test_what_is_no_plain_table_is_refused(cause, log):
    with pytest.raises(datasets.DatasetError, match=cause):
        read(write(log))


def workbook(path="log.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for name, log in sheets.items():
        sheet = book.create_sheet(name)
        for row in (["Shop report"], [], list(log), ["", "units"], *log.to_numpy(object).tolist()):
            sheet.append([None, *row])
    book.save(path)
    return path


@pytest.mark.parametrize(
    "log",
    [LOG, spelled(LOG, ".", ","), LOG.assign(Date=LOG.Date[0], Time=[time(hour) for hour in range(5)])],
    ids=["numbers", "numbers as text", "a date and a time"],
)
def test_a_workbook_with_a_cover_a_title_and_units(log):
    Path("logs").mkdir()
    Path("logs/~$log.xlsx").write_text("Excel's lock")
    workbook("logs/log.xlsx", March=log)
    assert read("logs") == CLEAN


def test_a_workbooks_numbers_need_no_marks_and_its_errors_are_no_readings():
    assert read(workbook(March=LOG.assign(stock=[1.125, 980, 2.375, "#N/A", 5], profit=5))) == ([1.125, 980], [5, 5])


def test_a_header_may_wrap():
    assert read(workbook(March=LOG.rename(columns={"stock": "Stock\n(kg)"})), NAMED | {"obs": "stock (kg)"}) == CLEAN


def test_several_sheets_of_data_are_chosen_by_name():
    path = workbook(First=LOG[:3], Second=LOG[3:])
    one, both = remedies(lambda: read(path), "several sheets")
    assert read(path, one) == (STOCK[:2], PROFIT[:2]) and read(path, both) == CLEAN
