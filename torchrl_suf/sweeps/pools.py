"""Runs each job in a subprocess, locally or on a Ray cluster. A job's result is its error message, or `None`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from torchrl_suf.errors import InputError, format_exception, import_extra
from torchrl_suf.sweeps.jobs import Job

type Submit = Callable[[Job], Future[str | None]]

MAX_RETRIES = 3  # after a node failure


@contextmanager
def open_local_pool(worker_count: int) -> Iterator[Submit]:
    """Yield a function that submits a job to this machine. On exit, running jobs save a checkpoint and stop."""
    pool, (read_descriptor, write_descriptor) = ThreadPoolExecutor(worker_count), os.pipe()
    try:
        yield lambda job: pool.submit(_run_in_subprocess, job, ".", read_descriptor)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        os.close(write_descriptor)  # the workers stop at the end of their stdin
        pool.shutdown()
        os.close(read_descriptor)


@contextmanager
def open_ray_pool(address: str) -> Iterator[Submit]:
    """Yield a function that submits a job to the Ray cluster at `address`."""
    ray = import_extra("ray", "--ray", "ray")
    try:
        session = ray.init(address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot connect to a Ray cluster at {address}: {format_exception(error)}") from error

    def submit_job(job: Job) -> Future[str | None]:
        gpu_count = int(str(job.settings.get("device")).startswith("cuda"))
        task = ray.remote(num_cpus=job.thread_count, num_gpus=gpu_count, max_retries=MAX_RETRIES)(_run_in_subprocess)
        return task.remote(job, os.getcwd(), subprocess.PIPE).future()  # noqa: PTH109

    with session:
        yield submit_job


def _run_in_subprocess(job: Job, working_directory: str, stdin: int) -> str | None:
    error_path = job.get_file_path("error")
    error_path.unlink(missing_ok=True)
    thread_variables = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(job.thread_count))
    command = [sys.executable, "-m", "torchrl_suf.sweeps.worker", json.dumps(asdict(job))]
    env = {"RL_LOGGING_LEVEL": "WARNING", **os.environ, **thread_variables}
    # Without a new session, Ctrl-C would send a second signal, which aborts the checkpoint.
    spawn = partial(subprocess.Popen, command, stdin=stdin, cwd=working_directory, env=env, start_new_session=True)
    with job.get_file_path("log").open("ab") as log, spawn(stdout=log, stderr=log) as process:
        status = process.wait()
    if error_path.exists():
        return error_path.read_text("utf-8")
    return f"its process ended with status {status}" if status else None
