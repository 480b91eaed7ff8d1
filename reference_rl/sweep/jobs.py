"""One run of a sweep: start it, resume it or skip it. This happens in a thread of the sweep, or in a Ray worker."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import filelock

from reference_rl.command_lines import error_in, values_by_flag
from reference_rl.sweep.inputs import digest_of
from reference_rl.sweep.records import Record, cannot_resume, has_started, other_origin, read_record, write_record

POLL_SECONDS = 0.05
SCORING = Path(__file__).with_name("scoring.py").read_text()  # as text, which reaches a Ray node too


@dataclass
class Job:
    run_dir: Path
    record: Record  # the flags, and the digests of the script and the inputs as they were when the sweep began
    snapshot: Path  # the copy of the script that runs
    inputs: list[Path]
    script_dir: Path  # where the script itself lies, with the modules that it imports
    working_dir: Path  # where the sweep was started, so that relative paths and an env's module are found

    @property
    def log_path(self) -> Path:
        return self.run_dir.with_suffix(".log")


class JobFailed(Exception):
    """The run has no result that the sweep may count."""


def run(job: Job, interrupts: list[int]) -> str | None:
    """Returns what went wrong, if anything did. `interrupts` grows by each signal that the sweep gets."""
    if interrupts:
        return "interrupted"
    try:
        with wait_for_lock(job.run_dir.with_suffix(".lock"), interrupts):  # against another sweep
            take_over(job, interrupts)
            result = json.loads((job.run_dir / "result.json").read_bytes())
            if result.get("diverged"):
                return f"its critic has diverged (see {job.log_path})"
            if result["eval_return"] is not None:
                score_on_fresh_starts(job, interrupts)
    except (JobFailed, OSError) as error:
        return str(error)
    return None


def run_in_ray_worker(job: Job) -> str | None:
    """Ray cancels a task through Python's handler of SIGINT, which a cluster started in the background lacks."""
    interrupts: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
    try:
        return run(job, interrupts)
    finally:
        signal.signal(signal.SIGINT, usual)


def say(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # in one piece, as other jobs print too


def wait_for_lock(path: Path, interrupts: list[int]) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(path)
    for attempt in itertools.count():
        with suppress(filelock.Timeout):
            return lock.acquire(timeout=0)
        if attempt == 0:
            say(f"waiting for the process that holds {path}")
        if interrupts:
            break
        time.sleep(POLL_SECONDS)
    raise JobFailed("interrupted")


def take_over(job: Job, interrupts: list[int]) -> None:
    """A script may outlive its sweep or its Ray worker. It holds its folder's lock, but only once it has started up."""
    script_lock = job.run_dir / "lock"
    while True:
        if script_lock.exists():
            with wait_for_lock(script_lock, interrupts):
                pass
        try:
            return bring_to_an_end(job, interrupts)
        except JobFailed:
            if interrupts or not is_held(script_lock):
                raise


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    with suppress(filelock.Timeout), filelock.FileLock(path, timeout=0):
        return False
    return True


def bring_to_an_end(job: Job, interrupts: list[int]) -> None:
    args_path, result_path = job.run_dir / "args.json", job.run_dir / "result.json"
    earlier = None
    if has_started(job.run_dir):
        earlier = read_record(job.run_dir)
        if result_path.exists() and earlier == replace(job.record, result=digest_of(result_path)):
            return
        obstacle = other_origin(earlier, job.record)
        if earlier and not obstacle:
            obstacle = cannot_resume(job.run_dir, earlier, job.record)
        if obstacle:
            raise JobFailed(f"it {obstacle}: give another --out, or delete that folder")

    require_same_inputs(job)
    old_args, old_result = written_at(args_path), written_at(result_path)
    write_record(job.run_dir, job.record)
    say(f"{'resuming' if earlier else 'starting'} {job.run_dir}")
    words = [str(job.snapshot), *job.record.flags, "--resume" if earlier else "--run-dir", str(job.run_dir)]
    status, failure = run_python(job, words, interrupts)

    if status not in (0, 1) or written_at(result_path) in (None, old_result):  # a missed --as-test is 1, and a result
        if earlier and written_at(args_path) == old_args:  # the script did not take the new flags
            write_record(job.run_dir, earlier)
        raise JobFailed(failure)
    require_same_inputs(job)
    write_record(job.run_dir, replace(job.record, result=digest_of(result_path)))


def score_on_fresh_starts(job: Job, interrupts: list[int]) -> None:
    """Adds the record's fresh_return. Without one, the table shows the run's own evaluation, and says so."""
    record = read_record(job.run_dir)
    can_be_scored = (job.run_dir / "checkpoint.pt").exists() and b"make_env" in job.snapshot.read_bytes()
    if record is None or record.fresh_return is not None or not can_be_scored:
        return
    (seed,) = values_by_flag(record.flags)["seed"]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "score.json")
        words = ["-P", "-c", SCORING, str(job.snapshot), str(job.run_dir), seed, str(out)]  # -P: import nothing from .
        status, failure = run_python(job, words, interrupts)
        if status:
            raise JobFailed(f"its final evaluation ended with {failure}")
        require_same_inputs(job)
        write_record(job.run_dir, replace(record, fresh_return=json.loads(out.read_bytes())))


def require_same_inputs(job: Job) -> None:
    if digest_of(job.snapshot) != job.record.script or digest_of(*job.inputs) != job.record.inputs:
        raise JobFailed("its data or code changed while the sweep ran: undo that, or give another --out")


def written_at(path: Path) -> int | None:
    is_written = path.exists() and path.stat().st_size  # a full disk leaves an empty file
    return path.stat().st_mtime_ns if is_written else None


def run_python(job: Job, words: list[str], interrupts: list[int]) -> tuple[int, str]:
    """Returns the exit status, and what to say if the process has failed."""
    old_log_size = job.log_path.stat().st_size if job.log_path.exists() else 0
    status = wait_for(start(job, words), interrupts)
    with job.log_path.open("rb") as log:
        log.seek(old_log_size)
        output = log.read().decode(errors="replace")
    return status, f"exit status {status}: {error_in(output)} (see {job.log_path})"


def start(job: Job, words: list[str]) -> subprocess.Popen:
    import_path = [str(job.script_dir), os.environ.get("PYTHONPATH")]  # as if the script ran where it lies
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_path))
    environment["PYTHONIOENCODING"] = "utf-8"  # on Windows too, where tyro would draw its box in blanks
    with job.log_path.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, *words],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=job.working_dir,
            env=environment,
            start_new_session=True,  # or a Ctrl-C would reach it twice: from the terminal, and from the sweep
        )


def wait_for(script: subprocess.Popen, interrupts: list[int]) -> int:
    """Returns the exit status. Meanwhile, it passes each interrupt on, once."""
    passed_on = 0
    while script.poll() is None:
        if passed_on < len(interrupts):
            passed_on += 1
            ask_to_save(script)
        time.sleep(POLL_SECONDS)
    return script.returncode


def ask_to_save(script: subprocess.Popen) -> None:
    # Windows has no sessions, so there the console's Ctrl-C has reached the script. And terminate would kill it.
    if sys.platform != "win32":
        script.terminate()
