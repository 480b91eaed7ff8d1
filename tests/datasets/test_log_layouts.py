"""However a log is laid out and ordered, it gives the same transitions, or a refusal that names the cause."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from refusals import remedies

import cql
from reference_rl.datasets.formats import json_files


def made_up(episodes, seed=0):
    """A log of episodes, each a length and whether it terminates, and the transitions that it holds."""
    random, rows = np.random.default_rng(seed), []
    for episode, (length, terminates) in enumerate(episodes):
        obs = random.integers(1, 10**6, (length + 1, 2)) / 1024  # which float32 and text both hold exactly
        for step, is_last in enumerate(np.arange(length) == length - 1):
            flags = {"terminated": is_last and terminates, "truncated": is_last and not terminates}
            outcome = {"action": random.integers(1, 1000) / 1024, "reward": 1 + random.integers(9) / 8}
            pairs = {f"{name}_{i}": obs[step + k, i] for k, name in enumerate(("obs", "next_obs")) for i in range(2)}
            rows.append({"episode": episode, "step": step, **pairs, **outcome, **flags})
    return pd.DataFrame(rows)


def transitions_in(log, has_next_obs=False):
    log = log if has_next_obs else log[~log.truncated]
    after = log[["next_obs_0", "next_obs_1"]].mul(~log.terminated, axis=0)
    return sorted(np.column_stack([log[["obs_0", "obs_1", "action", "reward", "terminated"]], after]).tolist())


def read(path, columns=None):
    data = cql.Dataset(cql.Args(dataset=path, columns=json.dumps(columns or {}), action_low=(-1,), action_high=(1,)))
    x = data.columns
    after = x["next_obs"] * ~x["terminated"][:, None]
    rows = np.column_stack([x["obs"], x["action"], x["reward"], x["terminated"], after])
    return sorted(rows.tolist()), data.summary["episodes"]


def write(log, path="log.csv"):
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".npz"):
        np.savez(path, **{name: column.to_numpy() for name, column in log.items()})
    elif path.endswith(".jsonl"):
        log.to_json(path, orient="records", lines=True, double_precision=15, date_format="iso")
    else:
        log.to_parquet(path, index=False) if path.endswith(".parquet") else log.to_csv(path, index=False)
    return path


def interleaved(log):
    """As three envs that step side by side would log it, each counting its own episodes."""
    log = log.assign(env_id=log.episode % 3, episode=log.episode // 3)
    return log.iloc[np.argsort(log.groupby("env_id").cumcount().to_numpy(), kind="stable")]


def timed(log):
    return log.drop(columns="step").assign(
        timestamp=pd.Timestamp("2026-01-01") + pd.to_timedelta(10 * log.index + log.index % 3, "s")
    )


def padded(log):
    filler = pd.DataFrame(0, range(3), log.columns).astype(log.dtypes).assign(mask=False)
    return pd.concat([x for _, own in log.assign(mask=True).groupby("episode") for x in (own, filler)])


LAYOUTS = {  # each gives the log's files
    "as it is": lambda log: [log],
    "newest first": lambda log: [log[::-1]],
    "shuffled": lambda log: [log.sample(frac=1, random_state=0)],
    "shuffled, with times": lambda log: [timed(log).sample(frac=1, random_state=0)],
    "newest first, without ids": lambda log: [log.drop(columns="episode")[::-1]],
    "newest first, with times alone": lambda log: [timed(log).drop(columns="episode")[::-1]],
    "interleaved": lambda log: [interleaved(log)],
    "interleaved, without episodes": lambda log: [interleaved(log).drop(columns="episode")],
    "interleaved, without steps": lambda log: [interleaved(log).drop(columns="step")],
    "interleaved and shuffled": lambda log: [interleaved(log).sample(frac=1, random_state=0)],
    "one id for all": lambda log: [log.assign(episode=0)],
    "no time limits": lambda log: [log.drop(columns="truncated")],
    "counters alone": lambda log: [log.drop(columns=["episode", "truncated"])],
    "done beside truncated": lambda log: [log.assign(done=log.terminated | log.truncated).drop(columns="terminated")],
    "padded": lambda log: [padded(log)],
    "cut into files": lambda log: [log.drop(columns="truncated")[i : i + 5] for i in range(0, len(log), 5)],
    "ids that restart": lambda log: [x.assign(episode=0).drop(columns="truncated") for _, x in log.groupby("episode")],
    "ids that restart, without steps": lambda log: [
        x.assign(episode=x.episode % 2).drop(columns=["step", "truncated"]) for _, x in log.groupby(log.episode // 2)
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(2, 6), st.booleans()), min_size=1, max_size=7),
    st.sampled_from([".csv", ".jsonl", ".parquet", ".npz"]),
    st.booleans(),
)
def test_a_random_log_gives_the_same_transitions_in_any_layout(layout, episodes, suffix, has_next_obs):
    log = made_up(episodes)
    files = LAYOUTS[layout](log if has_next_obs else log.drop(columns=["next_obs_0", "next_obs_1"]))
    suffix = ".parquet" if suffix == ".npz" and len(files) > 1 else suffix  # each .npz is a dataset of its own
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for index, file in enumerate(files):
            write(file, f"{folder}/{index}{suffix}")
        assert read(folder) == (transitions_in(log, has_next_obs), len(episodes))


LOG = made_up([(4, True), (4, False), (4, True)])
PLAIN, RIGHT = LOG.drop(columns=["next_obs_0", "next_obs_1"]), (transitions_in(LOG), 3)


def test_pyarrow_reads_json_lines_as_json_does(monkeypatch):
    monkeypatch.setattr(json_files, "ARROW_BYTES", 0)
    monkeypatch.setattr(json_files, "BLOCK_BYTES", 300)
    rows = PLAIN.assign(obs=PLAIN[["obs_0", "obs_1"]].to_numpy().tolist()).drop(columns=["obs_0", "obs_1"])
    lines = [json.dumps({k: x for k, x in row.items() if x is not False}) for row in rows.to_dict("records")]
    Path("log.jsonl").write_text("\n\n".join(lines) + "\n" + lines[0][:20])
    assert read("log.jsonl") == RIGHT


@pytest.mark.parametrize("name", ["log.csv", "log.npz"])
@pytest.mark.parametrize("layout", ["Dreamer", "RLDS", "empty last cells"])
def test_episodes_with_a_row_more_than_steps_are_aligned(layout, name):
    rows = []
    for _, own in LOG.groupby("episode"):
        obs = np.vstack([own[["obs_0", "obs_1"]], own[["next_obs_0", "next_obs_1"]][-1:]])
        filler, place = np.nan if layout == "empty last cells" else 0, 0 if layout == "Dreamer" else 4
        steps = {x: np.insert(own[x].to_numpy(), place, filler) for x in ("action", "reward")}
        first, last = np.arange(5) == 0, np.arange(5) == 4
        ends = {"done": last} if layout == "empty last cells" else {"is_first": first, "is_last": last}
        rows.append(pd.DataFrame({"obs_0": obs[:, 0], "obs_1": obs[:, 1], **steps, **ends}))
        rows[-1]["is_terminal"] = last & own.terminated.any()
    assert read(write(pd.concat(rows), name)) == (transitions_in(LOG, has_next_obs=True), 3)


def test_the_row_before_a_missing_step_is_dropped():
    assert read(write(PLAIN.drop(index=2))) == (transitions_in(LOG.drop(index=[1, 2])), 3)


def test_a_role_may_take_several_columns():
    log = interleaved(PLAIN).rename(columns={"env_id": "line", "episode": "batch"})
    log = log.assign(day=log.step // 2, hour=log.step % 2).drop(columns="step")[::-1]
    assert read(write(log), {"episode": ["line", "batch"], "order": ["day", "hour"]}) == RIGHT


@pytest.mark.parametrize(
    "log",
    [
        PLAIN.rename(columns={"obs_1": "obs_temp"}),
        PLAIN.rename(columns={"terminated": "failed"}),
        interleaved(PLAIN).rename(columns={"env_id": "machine"}),
        interleaved(PLAIN).assign(line_id=lambda x: "line " + x.env_id.astype(str)).drop(columns="env_id"),
    ],
)
def test_an_unread_column_is_refused_with_the_columns_that_settle_it(log, capsys):
    ignored, named = remedies(lambda: read(write(log)), "could change the result")
    assert list(ignored) == ["ignore"] and read("log.csv", named) == RIGHT
    summary = capsys.readouterr().err
    assert all(name in summary for name in log.columns)


LAST = PLAIN.step == 3
FILLED = PLAIN.assign(action=PLAIN.action * (PLAIN.step > 0), reward=PLAIN.reward * (PLAIN.step > 0))
AMBIGUOUS = [
    ("interleaved", interleaved(PLAIN).drop(columns="env_id")),
    ("interleaved", interleaved(PLAIN).drop(columns=["env_id", "episode"]).rename(columns={"step": "time"})),
    ("column t should order", PLAIN.drop(columns="step").assign(t=20 + PLAIN.action)),
    ("no number or date", PLAIN.drop(columns="step").assign(date="early shift")),
    ("newest came first", PLAIN.drop(columns="step")[::-1]),
    ("comes again", PLAIN.assign(episode=PLAIN.episode % 2, terminated=False).drop(columns=["step", "truncated"])),
    ("most next observations", LOG.assign(next_obs_0=LOG.next_obs_1, next_obs_1=LOG.next_obs_0)),
    ("reward lies in the episodes' last rows", PLAIN.assign(reward=1.0 * LAST, done=LAST).iloc[:, [2, 3, 4, 5, 8]]),
    (
        "reward lies in the episodes' last rows",
        LOG.assign(reward=1.0 * LAST, done=LAST).iloc[:, [2, 3, 4, 5, 6, 7, 10]],
    ),
    ("reward lies in the episodes' last rows", PLAIN.assign(reward=9.0 * LAST - 0.1).iloc[:, :6]),
    ("padding", padded(PLAIN).drop(columns=["mask", "episode", "step"])),
    ("1 - terminated", PLAIN.assign(mask=~PLAIN.terminated)),
    ("filler", FILLED),
    ("float32 merges", PLAIN.assign(obs_0=1_790_000_000 + PLAIN.index)),
    ("line 7: column episode has no value", PLAIN.assign(episode=PLAIN.episode.mask(PLAIN.index == 5))),
    ("could change the result", PLAIN.assign(state=1)),
    ("could change the result", PLAIN.drop(columns="step").sample(frac=1, random_state=0).reset_index()),
]


@pytest.mark.parametrize(("cause", "log"), AMBIGUOUS)
def test_what_stays_ambiguous_is_refused(cause, log):
    with pytest.raises(cql.BadInput, match=cause):
        read(write(log))


def test_a_final_payoff_is_kept_where_the_file_says_that_the_episode_terminated():
    log = PLAIN.assign(reward=1.0 * LAST, terminated=LAST, truncated=False)
    right = transitions_in(LOG.assign(reward=log.reward, terminated=LAST, truncated=False)), 3
    log = log.rename(columns={"terminated": "done"})
    assert read(write(log)) == read(write(log.drop(columns="truncated")), {"terminated": "done"}) == right


@pytest.mark.parametrize(
    ("line", "change"),
    [
        (6, lambda lines: lines[5].rsplit(",", 3)[0]),
        (6, lambda lines: lines[5].rsplit(",", 1)[0]),
        (6, lambda lines: lines[5] + ",7"),
        (2, lambda lines: lines[1] + ",7"),
        (6, lambda lines: lines[0]),
        (13, lambda lines: lines[12][:12]),
    ],
)
def test_a_broken_line_is_named(line, change):
    lines = PLAIN.to_csv(index=False).splitlines()
    lines[line - 1] = change(lines)
    Path("log.csv").write_text("\n".join(lines))
    with pytest.raises(cql.BadInput, match=rf"line {line}\b"):
        read("log.csv")
