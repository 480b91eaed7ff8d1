"""A historian's export: a clock in the local spelling, outages, cells with no reading, and no episodes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from refusals import remedies

import cql
from helpers import close, main, train
from reference_rl import convert, datasets

COLUMNS = {"obs": ["temp"], "action": "power"}


def made_up(rows=12, start="2026-03-04 22:30", step="15min"):
    """Row i has the temperature i + 0.5."""
    row = np.arange(rows)
    values = {"temp": row + 0.5, "power": 100.5 + row % 7, "reward": -1.5 - row % 3}
    return pd.DataFrame({"timestamp": pd.date_range(start, periods=rows, freq=step), **values})


def write(log, path="log.csv", **options):
    Path(path).parent.mkdir(exist_ok=True)
    log.to_csv(path, index=False, **options)
    return path


def steps(*paths, **columns):
    """The rows that start a step, each of which must lead to the next row."""
    arrays = datasets.read(paths, json.dumps(COLUMNS | columns))
    obs, next_obs = arrays["observations"][:, 0], arrays["next_observations"][:, 0]
    assert (next_obs == obs + 1).all() and not arrays["terminals"].any()
    assert arrays["timeouts"].tolist() == (next_obs != np.append(obs[1:], 0)).tolist()
    return sorted(obs.astype(int).tolist())


LOG, ALL = made_up(), list(range(11))
SPELLINGS = ["%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %H:%M", "%d/%m/%Y %H:%M:%S", "%d.%m.%y %H:%M", "%d-%b-%y %H:%M:%S"]
SPELLINGS += ["%m/%d/%Y %I:%M:%S %p", "%Y/%m/%d %H:%M:%S.%f", "%b %d, %Y %H:%M", "%H:%M:%S"]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("name", ["timestamp", "Zeit"])
def test_any_spelling_in_either_direction_with_an_outage(spelling, direction, name):
    log = LOG.drop(index=[2, 3]).rename(columns={"timestamp": name})[::direction]
    assert steps(write(log, date_format=spelling)) == [0, 4, 5, 6, 7, 8, 9, 10]


@settings(max_examples=30)
@given(st.sets(st.integers(0, 59), max_size=8), st.sets(st.integers(0, 59), max_size=8), st.integers(1, 3))
def test_outages_empty_cells_and_jitter_match_a_plain_walk(absent, empty, files):
    log = made_up(60)
    log["timestamp"] += pd.to_timedelta(np.random.default_rng(0).integers(-60, 60, 60), "s")
    log = log.assign(temp=log.temp.mask(log.index.isin(empty))).drop(index=list(absent))
    paths = [write(log.iloc[rows], f"{i}.csv") for i, rows in enumerate(np.array_split(range(len(log)), files))]
    assert steps(*paths[::-1]) == [row for row in range(59) if not {row, row + 1} & (absent | empty)]


def test_day_and_month_that_stay_ambiguous_are_refused():
    log = pd.concat([made_up(4, "2026-01-02 08:00"), made_up(8, "2026-02-01 08:00")[4:]])
    path = write(log, date_format="%d/%m/%Y %H:%M")
    with pytest.raises(datasets.DatasetError, match='line 2.*ambiguous.*"dates"'):
        steps(path)
    assert steps(path, dates="day first") == [0, 1, 2, 4, 5, 6]


AUTUMN = made_up(start=pd.Timestamp("2026-10-24 23:30", tz="UTC"))
AUTUMN["timestamp"] = AUTUMN.timestamp.dt.tz_localize(None) + pd.to_timedelta(2 - AUTUMN.index // 6, "h")
WHOLE = {
    "date and time": LOG.assign(Date=LOG.timestamp.dt.strftime("%d.%m.%Y"), Time=LOG.timestamp.dt.time).iloc[:, 1:],
    "summer time ends": AUTUMN,
    "summer time ends, newest first": AUTUMN[::-1],
    "a row twice": LOG.iloc[[0, 1, 2, 2, *range(3, 12)]],
    "a recipe's stage": LOG.assign(Step=1 + LOG.index // 4),
    "digits": LOG.assign(timestamp=LOG.timestamp.dt.strftime("%Y%m%d%H%M")),
    "a pump's status": LOG.assign(pump=LOG.index // 3 % 2, minute=LOG.timestamp.dt.minute),
    "units": pd.concat([pd.DataFrame([["", "degC", "W", "EUR"]], columns=LOG.columns), LOG]),
    "seconds": LOG.assign(timestamp=1_790_000_000 + 900 * LOG.index),
}


@pytest.mark.parametrize("case", WHOLE)
def test_what_loses_no_step(case):
    assert steps(write(WHOLE[case])) == ALL


def test_decimal_commas_beside_units_and_words():
    text = LOG.to_csv(sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M").replace(";4,5;", ";Bad;")
    Path("log.csv").write_text("```csv\n" + text.replace("\n", "\n;°C;W;EUR\n", 1) + "```\n", encoding="cp1252")
    assert steps("log.csv") == [0, 1, 2, 5, 6, 7, 8, 9, 10]


@pytest.mark.parametrize("cell", [None, "I/O Timeout", "[-11059] No Good Data", "#DIV/0!", np.inf])
@pytest.mark.parametrize(("column", "lost"), [("temp", [3, 4]), ("power", [4]), ("reward", [4])])
def test_the_steps_that_touch_a_cell_with_no_reading_are_left_out(cell, column, lost, capsys):
    log = LOG.astype({column: object})
    log.loc[4, column] = cell
    assert steps(write(log)) == [row for row in ALL if row not in lost]
    assert f"{len(lost)} steps touch a cell with no number" in capsys.readouterr().err


def test_masked_rows_are_a_break_with_or_without_a_clock():
    log = LOG.assign(valid=~LOG.index.isin([4, 5]), episode=0)
    for own in (log, log.drop(columns="timestamp")):
        assert steps(write(own), mask="valid") == [0, 1, 2, 6, 7, 8, 9, 10]


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("layout", ["by time", "by unit", "by file"])
def test_two_plants_are_kept_apart(layout, offset):
    other = LOG.assign(temp=LOG.temp + 100, timestamp=LOG.timestamp + pd.Timedelta(seconds=offset))
    both = pd.concat([LOG.assign(unit="north"), other.assign(unit="south")])
    files = {"by time": [both.sort_values("timestamp")], "by unit": [both], "by file": [LOG, other]}[layout]
    for index, log in enumerate(files):
        write(log, f"logs/{index}.csv")
    named = {} if layout == "by file" else remedies(lambda: steps("logs"), "column unit may tell plants apart")[0]
    assert steps("logs", **named) == ALL + [100 + row for row in ALL]


def test_plants_that_run_alike_are_not_taken_for_one():
    other = LOG.assign(timestamp=LOG.timestamp + pd.Timedelta(seconds=1), unit="south")
    path = write(pd.concat([LOG.assign(unit="north"), other]).sort_values("timestamp"))
    assert steps(path, **remedies(lambda: steps(path), "column unit may tell")[0]) == sorted(ALL * 2)


def test_exports_that_overlap_are_one_log():
    assert steps(write(LOG[:8], "a.csv"), write(LOG[5:], "b.csv")) == ALL


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("line 14 is a total", pd.concat([LOG, LOG[:1].assign(timestamp="Total")])),
        (
            "temp has no number in 75%",
            LOG.assign(temp=LOG.temp.astype(object).mask(LOG.index > 2, "Shutdown")),
        ),
        ("line 2: column reward holds '1.5-'", LOG.assign(reward=["1.5-", *LOG.reward[1:]])),
        ('line 6: column temp holds \\[1000000.0\\].*"missing"', LOG.assign(temp=LOG.temp.mask(LOG.index == 4, 1e6))),
        ("tripped.*could change the result", LOG.assign(tripped=LOG.index == 5)),
        ("--max-episode-steps", LOG.drop(columns="timestamp")),
    ],
)
def test_a_refusal_names_the_true_cause(cause, log):
    with pytest.raises(datasets.DatasetError, match=cause):
        steps(write(log))


def test_the_missing_values_can_be_named():
    assert steps(write(LOG.assign(temp=LOG.temp.mask(LOG.index == 0, 1e6))), missing=[1e6]) == ALL[1:]
    kept = datasets.read(
        [write(LOG.assign(power=LOG.power.mask(LOG.index == 0, -9999)))], json.dumps(COLUMNS | {"missing": []})
    )
    assert kept["actions"][0] == -9999


def test_inspect_shows_each_columns_range(capsys):
    status, output = main(cql, ["--dataset", write(LOG), "--columns", json.dumps(COLUMNS), "--inspect"], capsys)
    assert status == 0 and "temp: 0.5 to 10.5" in output.err and "power: 100.5 to 106.5" in output.err


@pytest.mark.parametrize("is_converted", [False, True])
def test_predict_goes_by_the_columns_names(is_converted):
    log = LOG.assign(flow=LOG.temp**2)
    data = {"dataset": write(log), "columns": json.dumps(COLUMNS | {"obs": ["temp", "flow"]})}
    if is_converted:
        convert.convert(convert.Args(("log.csv",), Path("log.npz"), data["columns"]))
        data = {"dataset": "log.npz"}
    agent, obs = cql.load(train(cql, 1, **data)["run_dir"]), log[["temp", "flow"]].to_numpy()
    shuffled, action = log[["reward", "flow", "power", "temp"]], agent.predict(obs)
    assert not np.allclose(agent.predict(obs[:, ::-1]), action)
    close(agent.predict(shuffled), action)
    close(agent.predict(shuffled.iloc[3]), action[3])
    close(agent.predict({"FLOW": 0.25, "temp": 0.5}), action[0])
    for logged in (shuffled, log.power):
        close(agent.q_values(shuffled, logged), agent.q_values(obs, log.power.to_numpy()))
    for cause, wrong in (("flow", log[["temp", "power"]]), ("NaN", log.assign(flow=np.nan)), ("NaN", [1, np.nan])):
        with pytest.raises(cql.BadInput, match=cause):
            agent.predict(wrong)
