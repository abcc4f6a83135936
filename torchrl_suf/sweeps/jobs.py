"""Plans and runs the jobs of a study. A job is idempotent: any machine can start, resume or skip it."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock

from torchrl_suf.commands.decorate import decorate
from torchrl_suf.commands.finetune import finetune
from torchrl_suf.commands.finetune_task import apply_defaults
from torchrl_suf.commands.imitate import imitate
from torchrl_suf.commands.resume import resume
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.core.storage import write_atomically
from torchrl_suf.errors import InputError
from torchrl_suf.methods import AlgorithmConfig
from torchrl_suf.methods.presets import NO_BACKBONE
from torchrl_suf.runs.directory import PRETRAININGS, Run
from torchrl_suf.simulation.env_factory import NO_ENV
from torchrl_suf.sweeps.grid import Study, TomlTable, compute_digest
from torchrl_suf.sweeps.references import get_code_settings

logger = logging.getLogger(__name__)

JOBS_DIRECTORY = "jobs"
COMMANDS: dict[str, Callable[..., Run]] = {"finetune": finetune, "imitate": imitate, "decorate": decorate}
BUDGET_SETTINGS = {"steps": "env_steps", "decisions": "decisions"}  # each with its counter in summary.json
# The defaults of `AlgorithmConfig` that the names of pre-trainings omit.
IMPLICIT_SETTINGS = ("batch_size", "gamma", "tau", "critic_lr")
ONLINE_SETTINGS = (
    *("method", "steps", "critic_utd", "actor_utd", "update_every", "offline_ratio", "warmup_steps", "envs"),
    *("actor_ramp_steps", "eval_every", "early_eval_every", "checkpoint_every", "logger", "out", "hyperparameters"),
)


@dataclass(frozen=True)
class Job:
    """One run or shared pre-training of a study. It is passed to the worker process as JSON.

    Attributes:
        command: The training command.
        study_directory: The output directory of the study.
        name: The run directory, relative to `study_directory`.
        settings: The keyword arguments of `command`.
        pretraining_name: The name of the job that must finish first.
    """

    command: str
    study_directory: str
    name: str
    settings: TomlTable
    pretraining_name: str | None = None

    @property
    def run(self) -> Run:
        """The run directory, which may not exist yet."""
        return Run(Path(self.study_directory, self.name))

    @property
    def thread_count(self) -> int:
        """The number of CPU threads of the worker process."""
        return self.settings.get("threads", 1)

    def get_file_path(self, extension: Literal["json", "lock", "log", "error"]) -> Path:
        """Return the path of the job's settings, lock, output or error message."""
        return Path(self.study_directory, JOBS_DIRECTORY, f"{Path(self.name).name}.{extension}")

    def is_finished(self) -> bool:
        """Return whether the run has reached its budget.

        Raises:
            InputError: The directory holds a run that differs in anything but a smaller budget.
        """
        if not self.run.config.exists():
            return False
        if not self.get_file_path("json").exists():
            raise InputError(f"{self.run.path} holds a run that this study did not create")
        stored_settings = json.loads(self.get_file_path("json").read_bytes())
        budgets = {} if self.command == "imitate" else BUDGET_SETTINGS
        for key in sorted(stored_settings.keys() | self.settings.keys()):
            old, new = stored_settings.get(key), self.settings.get(key)
            if old != new and not (key in budgets and new is not None and 0 < self._read_budget(key) <= new):
                raise InputError(f"{self.run.path} was run with {key} = {old}, not {new}: delete it, or change out")
        return self.run.summary_file.exists() and all(
            (self.run.summary.get(counter) or 0) >= (self.settings.get(key) or self._read_budget(key))
            for key, counter in budgets.items()
        )

    def _read_budget(self, key: str) -> int:
        return getattr(self.run.read_config().settings, key, None) or 0


def plan_jobs(study: Study, directory: Path) -> list[Job]:
    """Return the shared pre-trainings of `study` followed by its runs, with their output in `directory`."""
    pretrainings, runs = {}, []
    for name, settings in study.runs.items():
        job = Job(study.command, os.fspath(directory), name, settings)
        if study.command == "finetune" and (pretraining := _create_pretraining_job(job)) is not None:
            pretrainings[pretraining.name] = pretraining
            job = replace(job, pretraining_name=pretraining.name)
        runs.append(job)
    return [*pretrainings.values(), *runs]


def _create_pretraining_job(job: Job) -> Job | None:
    if "pretrained" in job.settings or job.settings.get("steps") == 0 or job.settings.get("env") == NO_ENV:
        return None
    with suppress(InputError):  # the run itself reports invalid settings
        requested = FinetuneSettings(**job.settings, out=Path())
        values, defaults = asdict(apply_defaults(requested, None)), asdict(FinetuneSettings(out=Path()))
        defaults |= {key: getattr(AlgorithmConfig, key) for key in IMPLICIT_SETTINGS}
        # Default values are omitted, so that adding a setting does not rename the existing pre-trainings.
        offline = {key: values[key] for key in values if key not in ONLINE_SETTINGS and values[key] != defaults[key]}
        if offline["backbone"] != NO_BACKBONE:
            settings = json.loads(json.dumps(offline)) | {"method": "constrained", "steps": 0}
            name = f"{PRETRAININGS}/{offline['backbone']}-{compute_digest(settings)}"
            return Job(job.command, job.study_directory, name, settings)
    return None


def run_job(job: Job) -> None:
    """Start or resume `job` in this process, unless it is finished."""
    with FileLock(job.get_file_path("lock")):  # an earlier attempt may still be saving its checkpoint
        if job.is_finished():
            return
        if job.run.config.exists():
            budget = next((job.settings[key] for key in BUDGET_SETTINGS if key in job.settings), None)
            logger.info("resuming")
            references = get_code_settings(job.settings)  # passed again, because each node has its own trust records
            resume(job.run, steps=budget, env=references.get("env"), base=references.get("base"))
            return
        Run.new(job.run.path)  # rejects a non-empty directory before the settings file assigns it to this study
        write_atomically(job.get_file_path("json"), json.dumps(job.settings, indent=2).encode())
        pretrained = {"pretrained": Path(job.study_directory, job.pretraining_name)} if job.pretraining_name else {}
        settings = {"threads": job.thread_count, "progress": False} | job.settings | pretrained
        COMMANDS[job.command](**settings, out=job.run.path)
