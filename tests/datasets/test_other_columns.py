"""A clean log stays what it is, whatever stands beside it. A pattern in the values is only a reason to refuse."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from refusals import remedies

import cql
from reference_rl import datasets

ROWS = 70
ROW, RANDOM = np.arange(ROWS), np.random.default_rng(0)
DAYS = pd.date_range("2026-01-05", periods=ROWS)
SHOP = pd.DataFrame({"Date": DAYS, "stock": 50.5 + 9 * (ROW % 7) + RANDOM.integers(3, size=ROWS)})  # by the weekday
SHOP = SHOP.assign(ordered=RANDOM.integers(1, 99, ROWS) / 4, profit=RANDOM.integers(1, 99, ROWS) / 4)
NAMED = {"obs": ["stock"], "action": ["ordered"], "reward": ["profit"]}
STANDARD = {"stock": "obs", "ordered": "action", "profit": "reward"}
LOGS = {
    "daily": (SHOP, NAMED),
    "newest first, with an outage": (
        SHOP.assign(Date=DAYS[0] + pd.to_timedelta(ROW + 5 * (ROW > 30), "h"))[::-1],
        NAMED,
    ),
    "a clock of any name": (SHOP.rename(columns={"Date": "Tag"}), NAMED),
    "standard names": (SHOP.rename(columns=STANDARD), {}),
    "episodes": (SHOP.drop(columns="Date").assign(episode=ROW // 10, step=ROW % 10), NAMED),
}
NAMES = ["Day", "Crew", "Holiday", "Count", "Code", "Note", "Due", "stock/day", "State", "next_state"]
NAMES += ["Terminal", "Filled", "Valid", "Done", "Timeout", "Agent", "worker_id", "Env", "Step", "T", "Time"]
CONTENTS = {
    "weekdays": lambda random: DAYS.day_name(),
    "crews": lambda random: np.array(list("ABC"))[ROW // random.integers(1, 30) % 3],
    "numbered crews": lambda random: ROW // random.integers(1, 30) % random.integers(2, 8) + 1,
    "counts": lambda random: random.poisson(2, ROWS),
    "a running total": lambda random: random.poisson(2, ROWS).cumsum(),
    "flags": lambda random: (random.random(ROWS) < random.choice([0.03, 0.5, 0.95])).astype(int),
    "a constant": lambda random: random.choice([0, 1, 3]),
    "codes": lambda random: random.choice(["1.250", "7,5", "-9999", "A-17", "", "n/a"], ROWS),
    "measurements": lambda random: random.normal(20, 3, ROWS),
    "deadlines": lambda random: DAYS + pd.to_timedelta(random.integers(0, 9999, ROWS), "D"),
    "times of day": lambda random: [f"{x // 60:02}:{x % 60:02}" for x in random.integers(0, 1440, ROWS)],
}


def read(log, columns, path="log.csv"):
    log.to_csv(path, index=False)
    arrays = datasets.read([path], json.dumps(columns))
    return [arrays[name].tolist() for name in cql.ARRAYS]


@pytest.mark.parametrize("kind", LOGS)
@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(list(CONTENTS)), min_size=1, max_size=2), st.integers(0, 99)
)
def test_other_columns_change_nothing_or_are_named(kind, others, seed):
    log, columns = LOGS[kind]
    others = {name: x for name, x in others.items() if name.lower() not in log}
    assume(kind in ("daily", "a clock of any name") or "Done" not in others)  # beside standard names, it is one
    random, clean = np.random.default_rng(seed), read(log, columns)
    log = log.assign(**{name: CONTENTS[x](random) for name, x in others.items()})
    try:
        assert read(log, columns) == clean
    except datasets.DatasetError as refusal:
        assert any(re.search(rf"\b{name}\b", str(refusal)) for name in others), refusal
        assert read(log, columns | {"ignore": list(others)}) == clean


CLEAN_OBS = SHOP.stock.to_numpy()[:, None].tolist()


def assert_one_shop(arrays):
    obs, _, _, next_obs, terminals, _ = arrays
    assert (obs, next_obs) == (CLEAN_OBS[:-1], CLEAN_OBS[1:]) and not any(terminals)


def test_weekdays_do_not_split_a_shop():
    assert_one_shop(read(SHOP.assign(Day=DAYS.day_name(), Weekday=DAYS.weekday), NAMED))


@pytest.mark.parametrize(
    ("cause", "other"),
    [
        ("line 2: column Terminal.*not 0 or 1", {"Terminal": 3}),
        ("column Filled.*not 0 or 1", {"Filled": ROW % 5}),
        ("column Terminal has the role terminated only by its name", {"Terminal": 1}),
        ("column Agent has the role agent only by its name", {"Agent": np.array(["Ann", "Bo"])[ROW // 3 % 2]}),
        ("Holiday.*could change the result", {"Holiday": (ROW % 30 == 7).astype(int)}),
        ("Date and T disagree", {"T": RANDOM.integers(18, 24, ROWS)}),
    ],
)
def test_the_first_remedy_for_an_everyday_column_is_to_leave_it_out(cause, other):
    log = SHOP.assign(**other)
    assert_one_shop(read(log, remedies(lambda: read(log, NAMED), cause)[0]))


def test_a_column_that_one_file_lacks_does_not_part_the_files():
    SHOP[:30].assign(Note="ok").to_csv("a.csv", index=False)
    SHOP[30:].to_csv("b.csv", index=False)
    assert datasets.read(["a.csv", "b.csv"], json.dumps(NAMED))["observations"].tolist() == CLEAN_OBS[:-1]


def test_names_that_differ_only_in_case():
    SHOP[:30].assign(terminated=0).to_csv("a.csv", index=False)
    SHOP[30:].assign(terminated=0).rename(columns=str.upper).to_csv("b.csv", index=False)
    assert datasets.read(["a.csv", "b.csv"], json.dumps(NAMED))["observations"].tolist() == CLEAN_OBS[:-1]
    assert_one_shop(read(SHOP.drop(columns="Date").assign(t=ROW, T=ROW % 3 + 0.5), NAMED | {"order": "t"}))


def test_a_named_column_can_still_be_ignored():
    assert_one_shop(read(SHOP.assign(Crew=ROW % 3), NAMED | {"stream": "Crew", "ignore": "Crew"}))


def test_business_days():
    log = SHOP.assign(Date=pd.bdate_range("2026-01-05", periods=ROWS))
    spanned, broken, _ = remedies(lambda: read(log, NAMED), "line 6: column Date skips so often")
    assert_one_shop(read(log, spanned))
    assert read(log, broken)[0] == [x for row, x in enumerate(CLEAN_OBS) if row % 5 != 4]
    for order in ("day", ["Date", "day"]):
        assert_one_shop(read(log.assign(day=ROW), NAMED | {"order": order}))


def test_a_date_and_an_hour():
    log = SHOP.assign(Date=DAYS[ROW // 10], Hour=ROW % 10)
    assert_one_shop(read(log, remedies(lambda: read(log, NAMED), "column Hour")[2]))
    with pytest.raises(datasets.DatasetError, match="line 4: column Hour skips after this row"):
        read(log.drop(index=3), NAMED | {"order": ["Date", "Hour"]})


def test_a_time_that_is_mostly_gaps_is_not_taken_for_a_clock():
    log = SHOP.drop(columns="Date").assign(episode=0, Time=np.cumsum(1 + 8 * (ROW % 3 == 0)))
    assert_one_shop(read(log, remedies(lambda: read(log, NAMED), "column Time skips so often")[2]))


def test_a_full_scale_value_is_no_error_code_unless_the_user_says_so():
    log = SHOP.assign(ordered=np.where(ROW % 4 == 1, 32767.0, 0))
    blanked, kept = remedies(lambda: read(log, NAMED), r"line 3: column ordered holds \[32767.0\]")
    assert_one_shop(read(log, kept))
    assert read(log, blanked)[0] == [x for row, x in enumerate(CLEAN_OBS[:-1]) if row % 4 != 1]


def test_rows_that_share_a_time_are_left_out_only_on_request():
    log = pd.DataFrame({"Date": pd.date_range("2026-01-05", periods=200), "stock": np.arange(200.0)})
    log = pd.concat([log, log[9:10].assign(stock=9.5)]).assign(ordered=0.5, profit=1.5)
    (dropped,) = remedies(lambda: read(log, NAMED), "line 11: column Date has this time twice")
    assert read(log, dropped)[0] == [[row] for row in range(199) if row not in (8, 9)]
