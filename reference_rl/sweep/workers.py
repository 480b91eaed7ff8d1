"""Spreads jobs over the local cores, or over a Ray cluster. Both ways return each job's error, or None."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

from reference_rl import command_lines, whole_files
from reference_rl.command_lines import refuse
from reference_rl.sweep import inputs, records
from reference_rl.sweep import jobs as jobs_module
from reference_rl.sweep.jobs import POLL_SECONDS, Job, run, run_in_ray_worker


def run_locally(jobs: list[Job], workers: int | None) -> list[str | None]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    interrupts = collect_interrupts()
    with ThreadPoolExecutor(workers or cores) as pool:
        tasks = [pool.submit(run, job, interrupts) for job in jobs]
        while wait(tasks, POLL_SECONDS).not_done:  # in short waits, as Windows handles no signal during one
            pass
    exit_if_interrupted(interrupts)
    return [task.result() for task in tasks]


def run_on_ray(jobs: list[Job], address: str) -> list[str | None]:
    try:
        import ray
    except ImportError:
        refuse("--ray-address needs pip install ray")
    try:
        ray.init(address=address)
    except (ConnectionError, ValueError) as error:
        refuse(f"cannot reach Ray at {address}: {error}")
    for module in (
        command_lines,
        whole_files,
        inputs,
        records,
        jobs_module,
    ):  # so that the nodes need not have this package
        ray.cloudpickle.register_pickle_by_value(module)

    interrupts = collect_interrupts()
    remote_run = ray.remote(num_cpus=1, max_retries=10)(run_in_ray_worker)  # a job whose worker dies is resumed
    tasks = [remote_run.options(num_gpus=int("--cuda" in job.record.flags)).remote(job) for job in jobs]
    unfinished, passed_on = tasks, 0
    while unfinished:
        if passed_on < len(interrupts):
            passed_on += 1
            for task in reversed(unfinished):  # the waiting ones first, or they would take the freed CPUs
                ray.cancel(task)
        _, unfinished = ray.wait(unfinished, num_returns=len(unfinished), timeout=POLL_SECONDS)
    exit_if_interrupted(interrupts)

    errors = []
    for task in tasks:
        try:
            errors.append(ray.get(task))
        except ray.exceptions.RayError as error:  # the other runs still count
            errors.append(f"Ray could not run it: {error}")
    return errors


def collect_interrupts() -> list[int]:
    """From now on, Ctrl-C, SIGTERM and a closed terminal only add their number to the list that this returns."""
    interrupts: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup must still work
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda number, frame: interrupts.append(number))
    return interrupts


def exit_if_interrupted(interrupts: list[int]) -> None:
    if interrupts:
        print("interrupted: run the same command again to go on", file=sys.stderr)
        sys.exit(130)
