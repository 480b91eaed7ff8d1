"""The sweep and its figures. Most tests sweep a mock script, which keeps the four's conventions and starts at once."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from torch.utils.tensorboard import SummaryWriter

import cql
import helpers
import ppo_lr_schedule
from helpers import ROOT, SCRIPTS, close, each, flags, run, small, wait_for
from reference_rl import plot, whole_files
from reference_rl.command_lines import error_in
from reference_rl.sweep import __main__ as sweep
from reference_rl.sweep import jobs, plan, report, scoring

ENVIRONMENT = helpers.ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
SWEEP = [sys.executable, "-m", "reference_rl.sweep"]
MOCK_SCRIPT = """
import json, pathlib, signal, sys, time
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
folder = pathlib.Path(sys.argv[-1])
if "--refuse" in flags:
    print("error: no such flag")
    sys.exit(2)
folder.mkdir(exist_ok=True)
(folder / "checkpoint.pt").touch()
(folder / "result.json").unlink(missing_ok=True)
steps = int(flags.get("--total-timesteps", 10))
(folder / "args.json").write_text(json.dumps({"exp_name": "mock", "total_timesteps": steps}))
more = {}
score = 1
exec(flags.get("--do", ""))
result = {"steps": steps, "eval_return": score, "train_seconds": time.time()}
(folder / "result.json").write_text(json.dumps(result | more))
"""


@pytest.fixture
def swept(capsys):
    """Sweeps mock.py in this process, and returns the exit status and the output."""
    Path("mock.py").write_text(MOCK_SCRIPT)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def sweep_mock(*words, script="mock.py"):
        return helpers.main(sweep, [script, "--out", "out", "--workers", "1", "--seeds", "1", *words], capsys)

    yield sweep_mock
    for number, handler in handlers.items():
        signal.signal(number, handler)


def scores():
    return json.loads(Path("out/summary.json").read_text())[0]["greedy return"]


def write_run(folder, values, tag="eval/episodic_return", **settings):
    with SummaryWriter(folder) as writer:
        for step, value in enumerate(values):
            writer.add_scalar(tag, value, step)
    Path(folder, "args.json").write_text(json.dumps({"exp_name": "mine", "env_id": "Env-v0", "seed": 1} | settings))
    return Path(folder)


# ---- Tables ----


def test_confidence_intervals():
    assert report.cell("greedy return", [1, 2, 3]) == f"2.00 ± {4.303 / 3**0.5:.2f}"
    assert [report.cell("greedy return", values) for values in ([5], [5, 5])] == ["5.00", "5.00 ± 0.00"]


def test_the_table_counts_the_episodes_and_says_if_the_seeds_share_them():
    run_dir = write_run("run", [], eval_episodes=2)
    (run_dir / "result.json").write_text(json.dumps({"steps": 1, "eval_return": -68, "train_seconds": 1}))
    table = report.table(report.summarize({"mine": [run_dir] * 3}, seeds=3))
    assert "| episodes | greedy return |" in table and "| 2 | -68.00 ± 0.00 |" in table
    assert "They leave out the luck of the evaluation episodes in mine" in table


LUCKY_SCRIPT = f"""
import random
from types import SimpleNamespace as Args

def make_env(args):
    return Args(reset=lambda seed: random.Random(seed).gauss())  # a return is the start's luck, and nothing else

def train(args):
    print("evaluated")
    return {{"eval_return": make_env(args).reset(seed=1000)}}

if __name__ == "__main__":
    exec({MOCK_SCRIPT!r})
"""


def test_the_interval_covers_the_luck_of_the_episodes(swept):
    Path("mock.py").write_text(LUCKY_SCRIPT)
    status, output = swept(*map(str, range(2, 21)))
    assert status == 0 and "so the intervals cover their luck too" in output.out
    assert len(set(scores())) == 20 and np.std(scores(), ddof=1) == pytest.approx(1, abs=0.3)

    first = scores()[0]  # it is kept, so it needs no checkpoint
    Path("out/defaults/seed-1/checkpoint.pt").unlink()
    assert swept()[0] == 0 and scores() == [first]
    assert Path("out/defaults/seed-1.log").read_text() == "evaluated\n"


def test_a_run_that_goes_on_is_evaluated_again(swept):
    Path("mock.py").write_text(LUCKY_SCRIPT)
    assert swept()[0] == swept("--", "--eval-episodes", "5")[0] == 0
    assert Path("out/defaults/seed-1.log").read_text() == "evaluated\n" * 2


def test_an_evaluation_that_sets_no_seed_is_not_taken_for_one_on_fresh_starts(swept):
    Path("mock.py").write_text(LUCKY_SCRIPT.replace("seed=1000", "seed=None"))
    assert "They leave out the luck" in swept()[1].out and scores() == [1]


def test_an_agent_that_fails_on_fresh_starts_is_a_failure(swept):
    Path("mock.py").write_text(LUCKY_SCRIPT.replace(".gauss()", ".gauss() / 0"))
    status, output = swept()
    assert status == 1 and "its final evaluation ended with exit status 1: ZeroDivisionError" in output.err


def test_a_diverged_run_is_a_failure_every_time(swept):
    for _ in range(2):
        status, output = swept("2", "--", "--do", "more = {'diverged': flags['--seed'] == '2'}")
        assert status == 1 and "seed-2: its critic has diverged" in output.err
        assert "| seeds | failed seeds |" in output.out and "| defaults | 1 | 1 |" in output.out and scores() == [1]
    assert swept("--", "--do", "more = {'diverged': True}")[0] == 1 and not Path("out/summary.json").exists()


def test_without_scipy_the_results_are_kept(swept, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    status, output = swept("2")
    assert status == 0 and "pip install scipy" in output.err and scores() == [1, 1]


@pytest.mark.parametrize(("logged", "expected"), [(0, None), (4, 1.5), (100, 94.5), (1000, 989.5)])
def test_the_training_return_is_the_mean_of_the_last_two_percent_or_ten_values(logged, expected):
    run_dir = write_run("run", range(logged), tag="charts/episodic_return")
    (run_dir / "result.json").write_text(json.dumps({"steps": 1, "eval_return": None, "train_seconds": 1}))
    assert report.figures_of(run_dir)["training return"] == expected


def test_a_difference_has_welchs_interval_and_a_verdict():
    for values, verdict in (([2.0, 3, 7, 8], ", within the noise"), ([21.0, 22, 27, 28], "")):
        low, high = stats.ttest_ind(values, [1.0, 2, 3], equal_var=False).confidence_interval()
        expected = f"{np.mean(values) - 2:+.2f} ({low:+.2f} to {high:+.2f}){verdict}"
        assert report.difference(values, [1.0, 2, 3]) == expected


def test_the_interquartile_mean_resamples_within_each_env():
    scores = {"a env-id=x": [0, 0], "a env-id=y": [300, 300], "b env-id=x": [4, 4], "b env-id=y": [100, 500]}
    text = report.across_envs([{"setting": k, "env": k[-1], "score": x} for k, x in scores.items()], "score")
    assert "| a | 0.25 (0.25 to 0.25) |" in text  # of 0, 0, 1/2, 1/2; pooled, a resample could be all zeros
    assert "| b | 1.00 (0.50 to 1.00) | +0.75 (+0.25 to +0.75) |" in text


# ---- Figures ----


def test_the_mean_is_taken_where_all_seeds_have_points():
    curves = [(np.array([0, 10, 20]), np.array([0, 1.0, 1])), (np.array([5, 30]), np.array([3.0, 8]))]
    steps, values = plot.on_common_steps(curves)
    close(steps, [10, 20])
    close(values, [[1, 1], [4, 6]])


def test_a_band_is_the_confidence_interval_within_the_seeds_range():
    values = np.array([[1, 2, 3, 4, 5], [500, 500, 500, 500, 100]]).T
    close(plot.band(values), [[3 - 1.963, 420 - 222.116], [3 + 1.963, 500]], 1e-2)


@pytest.mark.parametrize(("seeds", "bands"), [(3, 0), (5, 1)])
def test_each_seed_has_its_own_line_and_few_seeds_have_no_band(seeds, bands):
    run_dirs = [write_run(f"runs/{seed}", [0, seed, 9]) for seed in range(seeds)]
    axes = Figure().add_subplot()
    plot.draw_curves(axes, {"mine": run_dirs}, "eval/episodic_return")
    assert [line.get_ydata()[1] for line in axes.lines] == [*range(seeds), (seeds - 1) / 2]
    assert len(axes.collections) == bands


def test_a_seed_counts_once_with_its_longest_run(capsys, monkeypatch):
    for name, values, seed in (("a", [1, 2, 3], 1), ("b", [1, 2, 3], 1), ("abandoned", [1], 1), ("c", [3, 4, 5], 2)):
        write_run(f"runs/{name}", values, seed=seed)
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    assert "seed 1 was run 3 times" in helpers.main(plot, ["runs"], capsys)[1].err
    (axes,) = figures[0].axes
    assert axes.get_legend().get_texts()[0].get_text() == "mine (2 seeds)"
    close(axes.lines[-1].get_ydata(), [2, 3, 4])


def test_the_legend_says_where_a_short_run_ends_the_mean():
    axes = Figure().add_subplot()
    plot.draw_curves(axes, {"a": [write_run("long", range(9)), write_run("short", range(3))]}, "eval/episodic_return")
    assert axes.get_legend().get_texts()[0].get_text() == "a (2 seeds; the mean ends with the shortest, at step 2)"


def test_another_programs_args_json_is_skipped(capsys, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    for number, text in enumerate([b'{"lr": 0.1}', b"[1]", b"lr: 0.1", b"\xff"]):
        Path(f"runs/{number}").mkdir(parents=True)
        Path(f"runs/{number}/args.json").write_bytes(text)
    status, output = helpers.main(plot, ["runs"], capsys)
    assert status == 2 and "there is no run in runs" in output.err
    write_run("runs/ours", [1, 2])
    assert helpers.main(plot, ["runs"], capsys)[0] == 0


def test_only_long_curves_are_thinned_and_a_nan_is_left_out():
    close(plot.thinned(np.arange(6), np.arange(6) ** 2, points=2), [[1, 4], [5 / 3, 50 / 3]])
    close(plot.thinned(np.arange(3), np.array([np.nan, 1, 2]), points=2), [[1, 2]] * 2)


@pytest.mark.parametrize("name", ["cost_$5_to_$10", "_draft"])
def test_a_label_stays_text_in_a_figure(name, capsys):
    run_dir = write_run("runs/a", [1, 2], exp_name=name, env_id=name)
    assert helpers.main(plot, ["runs"], capsys)[0] == 0
    axes = Figure().add_subplot()
    plot.draw_curves(axes, plot.grouped([run_dir])[name], "eval/episodic_return")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [f"{name} (1 seed)"]


def test_runs_of_two_versions_of_a_script_are_two_variants():
    run_dirs = [write_run(f"runs/{seed}", [1], seed=seed) for seed in range(3)]
    for run_dir, source in zip(run_dirs, ("old", "old", "new"), strict=True):
        (run_dir / "source_step_0.py").write_text(source)
    assert list(plot.grouped(run_dirs)["Env-v0"].values()) == [run_dirs[:2], run_dirs[2:]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["nowhere"], "no run in"), (["runs", "--tag", "x"], "has eval/"), (["runs", "--out", "a.doc"], "cannot write")],
)
def test_a_figure_that_cannot_be_drawn_is_refused(words, cause, capsys):
    write_run("runs/a", [1, 2])
    status, output = helpers.main(plot, words, capsys)
    assert status == 2 and cause in output.err


def test_reading_a_run_needs_neither_matplotlib_nor_scipy():
    code = "import sys, reference_rl.run_folders; print({'matplotlib', 'scipy', 'torch'} & set(sys.modules))"
    assert run([sys.executable, "-c", code], env=ENVIRONMENT).stdout == "set()\n"


# ---- Grids ----


def test_grid_values():
    def values(axis):
        return list(plan.parse_axis(axis).values())

    Path("my data.npz").touch()
    assert values("hidden_sizes=8 8,16") == [["--hidden-sizes", "8", "8"], ["--hidden-sizes", "16"]]
    assert values("norm-adv=true, false") == [["--norm-adv"], ["--no-norm-adv"]]
    assert values("dataset=my data.npz") == [["--dataset", "my data.npz"]]
    assert [x[1] for x in values('env-kwargs={"a": [{}, {}], "b": "},{"}, {}')] == ['{"a": [{}, {}], "b": "},{"}', "{}"]


def test_a_label_stays_text_in_a_folder_and_a_table(swept):
    long = [json.dumps({"a|b": "é" * 300, "last": last}, ensure_ascii=False) for last in (1, 2)]
    status, output = swept("--grid", f"env-kwargs={','.join(long)}")
    assert status == 0 and output.out.count(r"a\|b") == 2 and len(list(Path("out").glob("*/seed-1"))) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--grid", "tau"], "FLAG=A,B"),
        (["--grid", "env-kwargs={g: 1}"], "no JSON object"),
        (["--grid", "tau=1", "tau=2"], "twice"),
        (["--grid", "name=a/b,A:b"], "share a folder"),
        (["--grid", "seed=1,2"], "--seeds"),
        (["--", "--run_dir=x"], "--out"),
        (["--out", "mock.py"], "cannot set up"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_writes(swept, words, cause):
    status, output = swept(*words)
    assert status == 2 and cause in output.err and not Path("out").exists()


# ---- Which code runs, and which results count ----


def test_every_job_runs_the_script_as_it_was_at_the_start(swept):
    edit = "script = pathlib.Path('mock.py'); script.write_text(script.read_text().replace('score = 1', 'score = 2'))"
    assert swept("2", "--", "--do", edit)[0] == 0
    assert scores() == [1, 1] and "score = 2" in Path("mock.py").read_text()
    status, output = swept("--seeds", "3", "--", "--do", edit)  # a new seed must not join the old ones either
    assert status == 2 and "another version of the script" in output.err


def test_a_snapshot_imports_what_lies_beside_its_script(swept):
    Path("code").mkdir()
    Path("code/mock.py").write_text(MOCK_SCRIPT.replace("score = 1", "from nets import score"))
    Path("code/nets.py").write_text("score = 7")
    assert swept(script="code/mock.py")[0] == 0 and scores() == [7]
    Path("code/nets.py").write_text("score = 8")
    assert swept(script="code/mock.py")[0] == 2


@pytest.mark.parametrize(
    ("words", "changed"),
    [
        (["--dataset", "data/a.npz"], "data/a.npz"),
        (["--dataset", "data"], "data/b.npz"),
        (["--dataset", "data/*.npz"], "data/a.npz"),
        (["--dataset", "."], "data/a.npz"),
        (["--dataset", "walks-v0"], "minari/walks-v0/main.hdf5"),
        (["--init_from", "data"], "data/a.npz"),
        (["--env-id", "my_env:Homing-v0"], "my_env.py"),
        (["--env-id", "my_env"], "physics.py"),
    ],
)
def test_results_of_other_data_or_another_env_are_refused(swept, monkeypatch, words, changed):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
    for name in ("data/a.npz", "minari/walks-v0/main.hdf5", "my_env.py", "physics.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("import physics")
    assert swept("--", *words)[0] == 0
    status, output = swept("--", *words)
    assert status == 0 and "resuming" not in output.err
    Path(changed).write_text("changed")
    status, output = swept("--", *words)
    assert status == 2 and "other data" in output.err


def test_data_that_changes_in_mid_sweep_gives_no_result(swept):
    Path("a.npz").touch()
    status, output = swept("2", "--", "--dataset", "a.npz", "--do", "pathlib.Path('a.npz').write_text('new')")
    assert status == 1 and output.err.count("changed while") == 2 and output.err.count("starting") == 1


def test_a_run_without_its_checkpoint_counts_for_its_own_flags_only(swept):
    swept("--", "--gamma", "0.99")
    Path("out/defaults/seed-1/checkpoint.pt").unlink()
    status, output = swept("--", "--gamma", "0.5")
    assert status == 1 and "no checkpoint" in output.err and not output.out
    assert swept("--", "--gamma", "0.99")[0] == 0


def test_a_run_that_died_before_its_first_checkpoint_starts_afresh(swept):
    dies_once = "if not list(folder.glob('died')): (folder / 'checkpoint.pt').rename(folder / 'died'); sys.exit(9)"
    assert swept("--", "--do", dies_once)[0] == 1
    status, output = swept("--", "--do", dies_once)
    assert status == 0 and "starting" in output.err


def test_a_larger_budget_goes_on_and_a_smaller_one_is_refused(swept):
    swept("--", "--total-timesteps", "10")
    for _ in range(2):
        output = swept("--", "--total-timesteps", "20")[1].out
        assert "| defaults | 1 | 20 |" in output and "extended from --total-timesteps 10," in output
    status, output = swept("--", "--total-timesteps", "1e1")
    assert status == 1 and "gone past --total-timesteps" in output.err


@pytest.mark.parametrize("lost", ["seed-2", "seed-2/result.json"], ids=["fresh", "interrupted"])
@pytest.mark.parametrize("first_budget", [[], ["--total-timesteps", "10"]], ids=["default", "typed"])
def test_an_extended_run_is_compared_only_with_its_like(swept, lost, first_budget):
    swept("2", "--", *first_budget)
    shutil.move(f"out/defaults/{lost}", "elsewhere")
    before = helpers.contents("out")
    status, output = swept("2", "--", "--total-timesteps", "20")
    assert status == 2 and "seed-1 began with --total-timesteps 10" in output.err and helpers.contents("out") == before
    assert swept("2", "--", "--total-timesteps", "10")[0] == 0
    assert swept("2", "--", "--total-timesteps", "20")[0] == 0
    assert swept("2", "3", "--", "--total-timesteps", "20")[0] == 2


def test_a_flag_cannot_be_dropped_once_a_run_has_taken_it(swept):
    swept()
    status, output = swept("--", "--refuse", "it")  # although the old result is still there
    assert status == 1 and "exit status 2: no such flag" in output.err
    status, output = swept()
    assert status == 0 and "resuming" not in output.err
    assert "ZeroDivisionError" in swept("--", "--do", "1 / 0")[1].err
    assert "--do, which a resume would keep" in swept()[1].err


def test_a_result_that_the_sweep_did_not_see_made_is_not_taken_on_trust(swept):
    swept()
    Path("out/defaults/seed-1/result.json").write_text('{"eval_return": 99}')
    assert "resuming" in swept()[1].err and scores() == [1]
    shutil.copytree("out/defaults/seed-1", "out/defaults/seed-2")
    assert "not started by a sweep" in swept("2")[1].err


def test_a_sweep_of_version_0_2_goes_on_and_plots(swept, capsys):
    write_run("out/defaults/seed-1", [1, 2]).joinpath("checkpoint.pt").touch()
    record = {"script": hashlib.sha256(MOCK_SCRIPT.encode()).hexdigest(), "flags": ["--seed", "1"]}
    Path("out/defaults/seed-1.json").write_text(json.dumps(record))
    assert helpers.main(plot, ["out"], capsys)[0] == 0
    status, output = swept()
    assert status == 0 and "resuming" in output.err


# ---- Errors and interrupts ----


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ("Traceback:\n  File x\nKeyError: 'mine'\nException ignored\n  more\nclosing", "KeyError: 'mine'"),
        ("error: no such env\r\nwandb: done\r\n", "no such env"),
        ("Killed\n\n", "Killed"),
    ],
)
def test_a_failed_run_shows_its_real_error(output, error):
    assert error_in(output) == error


def test_a_mistyped_flag_is_named_whatever_the_consoles_encoding(swept, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # what Windows gives a redirected stream
    Path("mock.py").write_text("import tyro\ndef main(seed: int, run_dir: str, gamma: float = 1): ...\ntyro.cli(main)")
    assert "Unrecognized options: --gama" in swept("--", "--gama", "1")[1].err


COUNT_SIGNALS = """
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, frame: seen.append(number))
pathlib.Path("ready").touch()
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(f"saved after {len(seen)} signal")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_reaches_a_run_once_and_no_more_runs_start(number):
    Path("mock.py").write_text(MOCK_SCRIPT)
    words = [*SWEEP, "mock.py", "--out", "out", "--workers", "1", "--", "--do", COUNT_SIGNALS]
    undo_nohup = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with subprocess.Popen(words, env=ENVIRONMENT, start_new_session=True, **undo_nohup) as process:
        try:
            wait_for(Path("ready").exists)
        finally:
            os.killpg(process.pid, number)  # to the whole group, as a terminal sends it
    assert process.returncode == 130 and Path("out/defaults/seed-1.log").read_text() == "saved after 1 signal\n"
    assert not Path("out/defaults/seed-2").exists()


@pytest.mark.parametrize("has_started_up", [True, False])
def test_a_script_that_outlives_its_sweep_is_waited_for(swept, monkeypatch, has_started_up):
    Path("out/defaults/seed-1").mkdir(parents=True)
    survivor, said = filelock.FileLock("out/defaults/seed-1/lock", thread_local=False), []

    def say(message):
        said.append(message.split()[0])
        if said == ["starting"]:  # it gets to the lock just before the new script does
            survivor.acquire()
        elif said[-1] == "waiting":
            survivor.release()

    monkeypatch.setattr(jobs, "say", say)
    if has_started_up:
        survivor.acquire()
    assert swept("--", "--do", "import filelock; filelock.FileLock(folder / 'lock').acquire(timeout=0)")[0] == 0
    assert said == (["waiting", "starting"] if has_started_up else ["starting", "waiting", "resuming"])


def test_a_failed_write_leaves_the_old_file():
    Path("a.json").write_text("old")
    with pytest.raises(OSError), whole_files.replacing(Path("a.json")) as file:
        file.write(b"half")
        raise OSError("the disk is full")
    assert helpers.contents(".") == {Path("a.json"): b"old"}


def test_on_windows_an_interrupted_run_is_left_to_save(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(0.3)"]) as script:
        monkeypatch.setattr(sys, "platform", "win32")
        assert jobs.wait_for(script, interrupts=[signal.SIGINT]) == 0


# ---- The real scripts ----


@each(SCRIPTS)
def test_a_script_plays_the_starts_that_its_seed_is_given(script):
    """In this env, the reward is the action times a sign that the start draws."""
    run_dir = helpers.train(script, **helpers.probe(script, "Offset"), eval_episodes=8)["run_dir"]
    agent, before = script.load(run_dir), helpers.contents(run_dir)
    for seed in ("1", "2"):
        starts = [random.Random(f"{seed} {1000 + episode}").getrandbits(31) for episode in range(8)]
        signs = [np.random.default_rng(start).choice([-1, 1]) for start in starts]
        expected = np.mean([sign * helpers.predict(script, agent, [1000 + sign])[0] for sign in signs])
        close(scoring.score(Path(script.__file__), run_dir, seed), expected)
    assert helpers.contents(run_dir) == before


def ppo_sweep(*words, units=2, **settings):
    shutil.copy(ppo_lr_schedule.__file__, "original.py")
    common = flags(small(ppo_lr_schedule, units, eval_every=1) | settings)
    return [*SWEEP, "original.py", *words, "--out", "out", "--", *common]


@pytest.mark.slow
def test_a_changed_copy_gets_a_figure_beside_the_original(capsys):
    shutil.copy(ROOT / "tests/probe_envs.py", "my_env.py")  # an env of one's own lies in the current folder
    words = ppo_sweep("mine.py", "--seeds", "1", "2", env_id="my_env:Walk-v0")
    Path("mine.py").write_text(Path("original.py").read_text().replace("gamma: float = 0.99", "gamma: float = 0.5"))
    table = run(words, env=ENVIRONMENT).stdout
    assert "| mine | 2 | 80 | 1 |" in table and "cover their luck too" in table
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    (runs,) = plot.grouped(sorted(Path("out").glob("*/seed-?"))).values()
    assert {label: len(run_dirs) for label, run_dirs in runs.items()} == {"mine": 2, "original": 2}
    assert helpers.main(plot, ["out", "--tag", "losses/entropy", "--out", "entropy.svg"], capsys)[0] == 0

    Path("out/mine/seed-2/result.json").unlink()
    errors = run(words, env=ENVIRONMENT).stderr
    assert "seed-1" not in errors and errors.count("resuming") == 1


@pytest.mark.slow
def test_a_snapshot_of_cql_finds_the_package_beside_the_script(swept, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("log.csv").write_text("obs,action,reward,terminated\n0,0.5,1,0\n1,-0.5,2,1\n")
    data = ["--dataset", "log.csv", "--action-low", "-1", "--action-high", "1"]
    status, output = swept("--", *data, "--stop-iters", "1", "--updates-per-iter", "2", script=cql.__file__)
    assert status == 0 and "| defaults | 1 | 2 |" in output.out, output.err
    assert "| Q on the data | Q on the policy | action distance |" in output.out  # as there is no env


LIVES = """
import os
seen = []
signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
print("began with", sys.argv[-2], flush=True)
life = folder.with_suffix(".log").read_text().count("began")
if life == 1:  # lasts until the interrupt, however late it comes
    pathlib.Path("ready").touch()
    while not seen:
        time.sleep(0.01)
    time.sleep(0.5)
    sys.exit(f"saved after {len(seen)} signal")
if life == 2:  # dies with its Ray worker, as when a node goes down
    os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_sweep_on_ray_saves_when_interrupted_and_survives_a_killed_worker():
    pytest.importorskip("ray")
    # A network namespace with loopback only; and one for processes, so that nothing of Ray outlives the test.
    isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    Path("mock.py").write_text(MOCK_SCRIPT)
    words = [*SWEEP, "mock.py", "--out", "out", "--seeds", "1", "--ray-address", "127.0.0.1:6399", "--", "--do", LIVES]
    done = run([*isolated, sys.executable, ROOT / "tests/ray_cluster.py", *words], env=ENVIRONMENT)
    assert "interrupted with status 130, after 1 save" in done.stdout and "| defaults | 1 | 10 |" in done.stdout
    log = Path("out/defaults/seed-1.log").read_text().splitlines()
    assert log == ["began with --run-dir", "saved after 1 signal", "began with --resume", "began with --resume"]
