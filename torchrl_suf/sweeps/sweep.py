"""The `sweep` command."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from torchrl_suf.config.settings import SweepSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.signals import handle_signals
from torchrl_suf.data.provenance import find_physical_envs
from torchrl_suf.errors import InputError, describe_error
from torchrl_suf.sweeps.grid import TomlTable, read_study, restore_legacy_names
from torchrl_suf.sweeps.jobs import JOBS_DIRECTORY, Job, plan_jobs
from torchrl_suf.sweeps.pools import Submit, open_local_pool, open_ray_pool
from torchrl_suf.sweeps.references import read_parent_config, require_trusted_code

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`.

    Attributes:
        folder: The output directory of the study.
        finished: The directories of the finished runs, including those that had finished earlier.
        failed: The error message of each failed run, by directory.
    """

    folder: Path
    finished: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)


def sweep(study: str | os.PathLike[str], **keywords: object) -> Sweep:
    """Start or resume the unfinished runs of a study.

    Args:
        study: The path of a TOML study file.
        **keywords: The fields of `SweepSettings`.

    Returns:
        The finished and the failed runs. A failed run raises no exception, and does not stop the others.

    Raises:
        InputError: The study file or a setting is invalid, or the file refers to untrusted code.
    """
    settings = create_settings(SweepSettings, study=Path(study), **keywords)
    grid = read_study(settings.study)
    require_trusted_code(grid, settings.study, settings.trust)
    result = Sweep(settings.out or grid.out)
    grid = restore_legacy_names(grid, result.folder)
    jobs = plan_jobs(grid, result.folder.resolve())
    worker_count = _resolve_worker_count(jobs, settings)
    pool = open_local_pool(worker_count) if settings.ray is None else open_ray_pool(settings.ray)
    with handle_signals(), pool as submit:
        (result.folder / JOBS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        for job, cause in _run_jobs(jobs, submit):
            if job.name not in grid.runs:
                continue
            if cause is None:
                result.finished.append(result.folder / job.name)
            else:
                result.failed[result.folder / job.name] = cause
            done_count = len(result.finished) + len(result.failed)
            logger.info("%d of %d: %s %s", done_count, len(grid.runs), job.name, "failed" if cause else "finished")
    return result


def _resolve_worker_count(jobs: list[Job], settings: SweepSettings) -> int:
    # Different ids or `env_kwargs` can refer to the same hardware, so no two physical jobs run concurrently.
    if (count := sum(_is_physical(job.settings) for job in jobs)) > 1:
        if settings.ray is not None or (settings.workers or 1) > 1:
            raise InputError(f"{count} jobs use a physical system, and run one at a time: omit --workers and --ray")
        return 1
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings.workers or max(1, core_count // max(job.thread_count for job in jobs))


def _is_physical(settings: TomlTable) -> bool:
    parent_config = read_parent_config(settings)
    if settings.get("physical") or (parent_config is not None and parent_config.settings.physical):
        return True
    physical_envs, env = find_physical_envs(settings.get("dataset", ())), settings.get("env")
    return bool(physical_envs) if env is None else env.rpartition(":")[2] in physical_envs


def _run_jobs(jobs: list[Job], submit: Submit) -> Iterator[tuple[Job, str | None]]:
    """Submit `jobs` in dependency order, and yield each as it ends, with its error message or `None`."""
    running: dict[Future[str | None], Job] = {}
    dependents: dict[str, list[Job]] = {job.pretraining_name: [] for job in jobs if job.pretraining_name}
    # Pre-trainings come last, so that one without unstarted dependents is skipped.
    for job in sorted(jobs, key=lambda job: job.name in dependents):
        try:
            if job.is_finished() or dependents.get(job.name) == []:
                yield job, None
                running |= {submit(run): run for run in dependents.pop(job.name, [])}
            elif job.pretraining_name is None or job.run.config.exists():
                running[submit(job)] = job
            else:
                dependents[job.pretraining_name].append(job)
        except InputError as error:
            yield from ((run, str(error)) for run in (job, *dependents.pop(job.name, [])))
    while running:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job = running.pop(future)
            cause = describe_error(exception) if (exception := future.exception()) else future.result()
            yield job, cause
            if cause is None:
                running |= {submit(run): run for run in dependents.pop(job.name, [])}
            yield from ((run, f"its pre-training failed: {cause}") for run in dependents.pop(job.name, []))
